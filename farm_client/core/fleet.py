"""What a client knows of its farms, and the procedures that call one daemon or search them all."""

from __future__ import annotations

import dataclasses
import logging
import random
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from gymnasium.error import DependencyNotInstalled
from msgspec.structs import replace

from farm_client.core.effects import (
    NOW,
    Ask,
    AskLater,
    Cancelled,
    Effect,
    ListFarms,
    Procedure,
    Sleep,
    Together,
)
from farm_client.protocol.errors import (
    FarmError,
    FarmFull,
    FarmUnavailable,
    LeaseLost,
    NotAllowed,
    SnapshotLost,
    UnknownEnv,
)
from farm_client.protocol.messages import Grant, Offer, parse

log = logging.getLogger("farm_client")

T = TypeVar("T")

CALL_SECONDS, PROBE_SECONDS = 5.0, 2.0
FAILOVER_SECONDS = 5.0  # longer than a daemon's restart
FIRST_CONTACT_SECONDS = 2.5  # spans a restart, yet a mistyped address fails quickly
_SHORTEST_REST, _LONGEST_REST = 0.25, 5.0
_SLOW_FAILURE_SECONDS = 1.0

# How a farm tells that it lacks an env which another may have. An `EnvError` can be of the last two.
LACKING = (UnknownEnv, NotAllowed, ImportError, DependencyNotInstalled)


def pauses(longest: float = 0.25) -> Iterator[float]:
    """For between attempts: ever longer, and with jitter."""
    pause, jitter = 0.005, random.SystemRandom()  # spares the trainer's seed
    while True:
        yield pause * jitter.uniform(0.5, 1)
        pause = min(2 * pause, longest)


def each(procedures: Iterable[Procedure[T]], *, shielded: bool = False) -> Procedure[list[T | Exception]]:
    """As `Together`, but one that raises gives its exception, and the others go on."""

    def outcome(procedure: Procedure[T]) -> Procedure[T | Exception]:
        try:
            return (yield from procedure)
        except Exception as error:
            return error

    outcomes: list[T | Exception] = yield Together([outcome(one) for one in procedures], shielded)
    return outcomes


@dataclasses.dataclass
class _Location:
    """What all the fleets of a process know of one host and port. Each `make` may have its own fleet."""

    connections: weakref.WeakSet[Any] = dataclasses.field(default_factory=weakref.WeakSet)  # to workers
    unopened: dict[object, float] = dataclasses.field(default_factory=dict)  # by ticket: until when it counts
    silent_until: float = 0.0


_locations: dict[Hashable, _Location] = {}


class Farm:
    """One farm of a listing: what it has offered, and how long to leave it alone after it has failed."""

    def __init__(self, listing: Listing, daemon: Any) -> None:
        self.listing, self.daemon = listing, daemon
        self.name: str = daemon.name
        self.limit: int | None = None  # the most workers that the farm file lets this process take
        self.offer: Offer | None = None  # the latest, within that limit
        self.failure: FarmError | None = None
        self.down_since: float | None = None
        self.rest_until = 0.0
        self._location = _locations.setdefault(daemon.location, _Location())

    @property
    def identity(self) -> str | None:
        return self.offer.farm if self.offer else None

    @property
    def dispensable(self) -> bool:
        """At the last look there were other farms to turn to."""
        return self.listing.only is not self

    @property
    def has_answered(self) -> bool:
        return bool(self.offer or self._location.connections)

    def is_silent(self, now: float) -> bool:
        """A call has lately waited for it in vain, so asking again is likely to be slow."""
        return now < self._location.silent_until

    def set_limit(self, limit: int | None) -> None:
        self.limit = limit

    def has_others(self) -> Procedure[bool]:
        return (yield from self.listing.alone()) is not self

    def ask(self, method: str, seconds: float = CALL_SECONDS, /, **arguments: Any) -> Procedure[Any]:
        """One attempt."""
        return (yield from self.attempt(Ask(self.daemon, method, arguments, seconds, (yield NOW))))

    def attempt(self, call: Effect) -> Procedure[Any]:
        """Performs an effect that calls the daemon, and notes whether that answered."""
        start = yield NOW
        given_up = start > (self.down_since or start) + FAILOVER_SECONDS
        if given_up and self.dispensable and self.is_silent(start) and self.failure:
            raise FarmUnavailable(*self.failure.args)  # or each lease on a lost box would wait in turn
        try:
            result = yield call
        except FarmUnavailable as error:
            now = yield NOW
            self.down_since = self.down_since or now
            self.back_off(error, now)
            if isinstance(call, Ask) and now - start > _SLOW_FAILURE_SECONDS:
                self.rest_until = self._location.silent_until = now + 5 * min(now - start, CALL_SECONDS)
            raise
        except FarmError:
            self.down_since = None
            raise
        self.failure = self.down_since = None
        self.rest_until = self._location.silent_until = 0.0
        return result

    def retry(self, seconds: float, attempt: Callable[[], Procedure[T]]) -> Procedure[T]:
        """Makes attempts until the daemon answers, for `seconds` or until it is time to fail over."""
        began, each_pause = (yield NOW), pauses()
        while True:
            try:
                return (yield from attempt())
            except FarmUnavailable:
                allowed = seconds if self.daemon.reached else min(seconds, FIRST_CONTACT_SECONDS)
                if (left := (yield from self.patience(began + allowed)) - (yield NOW)) <= 0:
                    raise
            yield Sleep(min(next(each_pause), left))

    def call(self, method: str, seconds: float, /, **arguments: Any) -> Procedure[Any]:
        """With retries, for a call that is quick and harmless to repeat."""
        return self.retry(seconds, lambda: self.ask(method, min(max(seconds, 1), CALL_SECONDS), **arguments))

    def tell(self, method: str, seconds: float, /, **arguments: Any) -> Procedure[None]:
        """Now if the daemon answers in time, and otherwise later."""
        try:
            yield from self.call(method, seconds, **arguments)
        except (FarmUnavailable, Cancelled, KeyboardInterrupt) as error:
            yield AskLater(self.daemon, method, arguments)
            if not isinstance(error, FarmUnavailable):
                raise

    def patience(self, deadline: float) -> Procedure[float]:
        """Until when to wait for this farm, if the caller allows until the deadline."""
        if self.down_since:
            yield from self.listing.look()  # others may have joined
        since: float = self.down_since or (yield NOW)
        return min(deadline, since + FAILOVER_SECONDS) if self.dispensable else deadline

    def back_off(self, error: FarmError, now: float) -> None:
        """Each rest is as long as the farm has been down, so they double."""
        rest = min(max(now - (self.down_since or now), _SHORTEST_REST), _LONGEST_REST)
        self.failure, self.rest_until = error, max(self.rest_until, now + rest)

    # The farm file's limit. A lease counts by its ticket at first, and then by its connection.

    def ask_for_offer(self) -> Procedure[Offer]:
        offer = parse((yield from self.ask("offer", PROBE_SECONDS)), Offer)
        if (limit := self.limit) is not None:
            room = max(0, min(offer.room, limit - self._taken((yield NOW))))
            offer = replace(
                offer, cores=min(offer.cores, limit), capacity=min(offer.capacity, limit), room=room
            )
        self.offer = offer
        return offer

    def within_limit(self, count: int, leasing: Procedure[list[Granted]]) -> Procedure[list[Granted]]:
        """Runs `leasing`, unless other threads or tasks have used up the limit since the offer."""
        if (limit := self.limit) is None:
            return (yield from leasing)
        now, unopened = (yield NOW), self._location.unopened
        claims = dict.fromkeys((object() for _ in range(count)), now + 2 * CALL_SECONDS)
        unopened.update(claims)  # before counting, so that two threads cannot both take the last
        try:
            if self._taken(now) > limit:
                raise FarmFull(f"Farm {self.name}: this process has the {limit} that the farm file allows.")
            granted = yield from leasing
            unopened.update(dict.fromkeys((grant.ticket for _, grant in granted), (yield NOW) + CALL_SECONDS))
            return granted
        finally:
            for claim in claims:
                unopened.pop(claim, None)

    def note_ticket_spent(self, ticket: str, connection: Any = None) -> None:
        if connection:
            self._location.connections.add(connection)
        self._location.unopened.pop(ticket, None)

    def _taken(self, now: float) -> int:
        unopened = self._location.unopened
        for key, until in unopened.copy().items():
            if until < now:
                unopened.pop(key, None)
        return len(unopened) + sum(not one.closed for one in list(self._location.connections))


Granted = tuple[Farm, Grant]


class Listing:
    """The farms behind an address. Envs that share a listing know what the others have learnt of them."""

    def __init__(self, *daemons: Any) -> None:
        self.farms = [Farm(self, daemon) for daemon in daemons]  # at the last look
        self.only = self.farms[0] if len(daemons) == 1 else None  # the farm, if there is no other to turn to
        self.fixed = True  # it has no file and no DNS name, so a look tells nothing new
        self.may_grow = self.has_answered = self.was_empty = False
        self.address: str | list[str] = []  # without tokens
        self.files = ""  # their paths, for a message
        self.served = 0.0  # when one of its envs was last granted a lease
        self.urgent: set[object] = set()  # the copies and recoveries that poll its farms for room
        self._warned: set[object] = set()

    def look(self) -> Procedure[list[Farm]]:
        if not self.fixed:
            yield ListFarms(self, (yield NOW))
        return self.farms

    def alone(self) -> Procedure[Farm | None]:
        yield from self.look()
        return self.only

    def note_served(self, now: float) -> None:
        self.served = now

    def note_answers(self) -> None:
        self.has_answered |= any(farm.has_answered for farm in self.farms)

    def note_empty(self) -> None:
        self.was_empty = True
        self.warn_once("empty", f"{self.files} lists no farm yet.")

    def warn_once(self, topic: object, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", text)


class Need(NamedTuple):
    """What a worker is wanted for. A farm that cannot build one env of a vector may have another."""

    env: str | None  # as the daemon calls it
    recipes: frozenset[bytes] = frozenset()  # none: any env of that name


Lacking = dict[str | None, Exception]  # by the daemon's identity, so that a restarted one is tried anew


class Fleet:
    """A listing, as one env or vector and its copies use it. One farm is a fleet too."""

    def __init__(self, listing: Listing, code: Any = None, *, sliding: bool = False) -> None:
        self.listing = listing
        self.code = code  # the archive of the user's, for each farm that lacks it
        self.sliding = sliding  # a wait for room starts anew whenever an env of the listing gets some
        self._lacking: dict[Need, Lacking] = {}

    def use_code_of(self, other: Fleet) -> None:
        self.code = other.code

    def deadline(self, began: float, seconds: float) -> float:
        return max(began, self.listing.served if self.sliding else began) + seconds

    def lacking(self, need: Need) -> Lacking:
        """The daemons that are known to be of no use for it, and why."""
        return self._lacking.get(Need(need.env), {}) | self._lacking.get(need, {})

    def lacking_any(self, envs: Collection[str | None] = ()) -> Lacking:
        """Those that lack some env of these names, or of any name."""
        needs = [need for need in list(self._lacking) if need.env in envs or not envs]
        return {daemon: why for need in needs for daemon, why in self.lacking(need).items()}

    def pass_over(self, farm: Farm, reason: Exception, need: Need) -> Procedure[bool]:
        """Notes that `farm` cannot build that env. False if no other farm that answers is left."""
        if not farm.dispensable:
            return False
        self._lacking.setdefault(need, {})[farm.identity or farm.name] = reason
        lacking, now = self.lacking(need), (yield NOW)
        others = [one for one in self.listing.farms if one is not farm and one.identity not in lacking]
        if left := any(one.identity or not (one.failure or one.is_silent(now)) for one in others):
            cause = str(reason).partition("\n")[0]  # without the env's traceback
            text = f"Passing over a farm that cannot build the env. {cause}"
            self.listing.warn_once((farm, type(reason), need.env), text)
        return left


def find_lease(listing: Listing, lease_id: str, seconds: float) -> Procedure[Granted]:
    farm, answer = yield from _find(listing, "connect", lease_id, seconds)
    if farm:
        return farm, parse(answer, Grant)
    kind = next((type(error) for error in answer if not isinstance(error, LeaseLost)), LeaseLost)
    raise kind(f"No farm of the fleet can hand over this lease.{as_lines(answer)}")


def find_snapshot(listing: Listing, snapshot: str, seconds: float) -> Procedure[Farm]:
    farm, answer = yield from _find(listing, "check_snapshot", snapshot, seconds)
    if farm:
        return farm
    raise SnapshotLost(f"No farm of the fleet has the snapshot.{as_lines(answer)}")


def _find(listing: Listing, method: str, id: str, seconds: float) -> Procedure[tuple[Farm | None, Any]]:
    """The farm that knows the id, and its answer. Or else None, and each farm's error."""
    if farm := (yield from listing.alone()):
        return farm, (yield from farm.call(method, seconds, id=id))
    deadline, each_pause = (yield NOW) + min(seconds, FAILOVER_SECONDS), pauses()
    while True:
        farms = yield from listing.look()
        answers = yield from each(farm.ask(method, PROBE_SECONDS, id=id) for farm in farms)
        for farm, answer in zip(farms, answers, strict=True):
            if not isinstance(answer, Exception):
                return farm, answer
        if (yield NOW) >= deadline or not any(isinstance(one, FarmUnavailable) for one in answers):
            return None, answers
        yield Sleep(next(each_pause))


def as_lines(errors: Sequence[object]) -> str:
    return "".join(f"\n  {error}" for error in errors)
