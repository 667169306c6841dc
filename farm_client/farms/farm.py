"""One farm of a fleet, and how long to leave it alone after it has failed."""

import time
import weakref
from collections.abc import Callable
from typing import Any

from farm_client.farms.address import Address
from farm_client.farms.connection import CALL_SECONDS, Connection
from farm_client.protocol.errors import FarmError, FarmFull, FarmUnavailable
from farm_client.protocol.messages import Grant, Offer, parse

Granted = tuple[Connection, Grant]

FAILOVER_SECONDS = 5.0  # longer than a daemon's restart
PROBE_SECONDS = 2.0
_SHORTEST_REST, _LONGEST_REST = 0.25, 5.0
_SLOW_FAILURE_SECONDS = 1.0

# Every `make` has a fleet of its own. All the fleets of a process share these, by host and port.
_wires: dict[tuple[str, int], weakref.WeakSet[Any]] = {}
_unopened: dict[tuple[str, int], dict[object, float]] = {}
_silent_until: dict[tuple[str, int], float] = {}


class Farm(Connection):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.wires = _wires.setdefault(self.location, weakref.WeakSet())
        self.unopened = _unopened.setdefault(self.location, {})
        self.dispensable = False  # there are other farms to turn to
        self.identity: str | None = None  # of the daemon that last made an offer
        self.room = 0  # in that offer
        self.failure: FarmError | None = None
        self._rest_until = self._down_at = 0.0

    def update(self, address: Address, *, dispensable: bool) -> None:
        """The farm file may have changed its limit, or the farms beside it."""
        self.address, self.dispensable = address, dispensable

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rest_until

    @property
    def silent(self) -> bool:
        """A call has lately waited for it in vain, so asking again is likely to be slow."""
        return time.monotonic() < _silent_until.get(self.location, 0)

    def call(self, method: str, seconds: float = CALL_SECONDS, /, **kwargs: Any) -> Any:
        start = time.monotonic()
        given_up = start > (self.down_since or start) + FAILOVER_SECONDS
        if given_up and self.dispensable and self.silent and self.failure:
            raise FarmUnavailable(*self.failure.args)  # or each lease on a lost box would wait in turn
        try:
            result = super().call(method, seconds, **kwargs)
        except FarmUnavailable as error:
            self.back_off(error)
            self._down_at = time.monotonic()
            if (cost := time.monotonic() - start) > _SLOW_FAILURE_SECONDS:
                rest = 5 * min(cost, CALL_SECONDS)
                self._rest_until = _silent_until[self.location] = time.monotonic() + rest
            raise
        self.failure, self._rest_until = None, 0.0
        _silent_until.pop(self.location, None)
        return result

    def check_up_since(self, start: float) -> None:
        """Raises if another call has found it down since then, so that a queue need not try one by one."""
        if self.down_since and self._down_at > start and (failure := self.failure):
            raise FarmUnavailable(*failure.args)

    def offer(self) -> Offer:
        """What the farm has to give, within what the farm file lets this process take."""
        offer = parse(self.call("offer", PROBE_SECONDS), Offer)
        self.identity, self.room = offer.farm, offer.room
        if (limit := self.address.max_workers) is None:
            return offer
        self.room = room = max(0, min(offer.room, limit - self._taken()))
        capacity = min(offer.capacity, limit)
        return Offer(offer.farm, min(offer.cores, limit), capacity, room, offer.reason)

    def within_limit(self, count: int, lease: Callable[[], list[Granted]]) -> list[Granted]:
        """Calls `lease`, unless other threads have used up the farm file's limit since the offer."""
        if (limit := self.address.max_workers) is None:
            return lease()
        claims = dict.fromkeys((object() for _ in range(count)), time.monotonic() + 2 * CALL_SECONDS)
        self.unopened.update(claims)  # before counting, so that two threads cannot both take the last
        try:
            if self._taken() > limit:
                raise FarmFull(f"Farm {self.name}: this process has the {limit} that the farm file allows.")
            granted = lease()
            self.unopened.update({grant.ticket: time.monotonic() + CALL_SECONDS for _, grant in granted})
            return granted
        finally:
            for claim in claims:
                self.unopened.pop(claim, None)

    def _taken(self) -> int:
        for key, until in self.unopened.copy().items():
            if until < time.monotonic():
                self.unopened.pop(key, None)
        return len(self.unopened) + sum(not wire.closed for wire in list(self.wires))

    def back_off(self, error: FarmError) -> None:
        """Each rest is as long as the farm has been down, so they double."""
        now = time.monotonic()
        rest = min(max(now - (self.down_since or now), _SHORTEST_REST), _LONGEST_REST)
        self.failure, self._rest_until = error, max(self._rest_until, now + rest)
