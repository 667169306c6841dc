"""The farms behind an address, and which of them a lease should come from."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from farm_client import address as addressing
from farm_client.address import Address, Addresses
from farm_client.connection import Connection, attempts
from farm_client.parallel import in_parallel
from farm_client.protocol import VERSION
from farm_client.protocol.errors import FarmError, FarmFull, FarmUnavailable
from farm_client.protocol.messages import Grant, Offer, parse

log = logging.getLogger("farm_client")

FAILOVER_SECONDS = 5.0  # longer than a daemon's restart
_PROBE_SECONDS = 2.0
_FIRST_CONTACT_SECONDS = 2.5

Granted = tuple[Connection, Grant]
Offers = dict[Connection, Offer]


class Fleet:
    """One farm is a fleet too, with one difference: its daemon keeps the queue of those who wait."""

    def __init__(self, addresses: Addresses = None, token: str | None = None) -> None:
        self._entries = addressing.entries(addresses)
        self._token = token
        self._connections: dict[Address, Connection] = {}
        self._farms: list[Connection] = []
        self._failures: dict[Connection, tuple[float, FarmError]] = {}  # when to try again, and why not now
        self._lacking: dict[Connection, FarmError] = {}
        self._answered = False

    def farms(self) -> list[Connection]:
        try:
            addresses = addressing.resolve(self._entries)
        except ValueError as error:
            if not self._farms:
                raise
            log.warning("Keeping the farms that were listed before. %s", error)  # a slip must not end a run
        else:
            self._farms = [self._connection(address) for address in addresses]
        return self._farms

    def alone(self) -> Connection | None:
        """The farm, if there is no other to turn to."""
        farms = self.farms()
        return farms[0] if len(farms) == 1 and not self._entries[0].startswith("@") else None

    def patience(self, farm: Connection, seconds: float) -> float:
        """Until when to wait for `farm` to answer, out of the `seconds` that the caller allows."""
        now = time.monotonic()
        if self.alone() is farm:
            return now + seconds
        return min(now + seconds, (farm.down_since or now) + FAILOVER_SECONDS)

    def pass_over(self, farm: Connection, reason: FarmError) -> bool:
        """Notes that `farm` cannot build our env. False if no other farm is left."""
        self._lacking[farm] = reason
        return any(other not in self._lacking for other in self.farms())

    def free(self, timeout: float) -> tuple[int, int]:
        """How many workers would keep the free cores busy, and how many there is room for."""
        if farm := self.alone():
            offers = [parse(farm.insist("offer", time.monotonic() + timeout), Offer)]
        else:
            offers = list(self._offers().values())
        cores = sum(min(offer.cores, offer.room) for offer in offers)
        cores = cores or sum(min(offer.cores, offer.capacity) for offer in offers)
        return max(cores, 1), sum(offer.room for offer in offers)

    def acquire(
        self, env: str | None, count: int, timeout: float, avoid: Collection[Connection] = ()
    ) -> list[Granted]:
        """`count` leases, or none."""
        start = time.monotonic()
        if (farm := self.alone()) and farm not in avoid:
            return self._lease(farm, env, count, start + timeout)
        for _ in attempts(start + timeout):
            offers = {farm: offer for farm, offer in self._offers().items() if farm not in avoid}
            if granted := self._lease_shares(_spread(offers, count), env):
                return granted
            everyone_answered = len(offers) + len(self._lacking) >= len(self._farms)
            fixed = not any(entry.startswith("@") for entry in self._entries)
            if fixed and everyone_answered and sum(offer.capacity for offer in offers.values()) < count:
                break
            if not self._answered and time.monotonic() > start + _FIRST_CONTACT_SECONDS:
                break
        raise self._shortfall(offers, count)

    def _connection(self, address: Address) -> Connection:
        key = dataclasses.replace(address, max_workers=None)
        address = dataclasses.replace(address, token=self._token or address.token)
        if key not in self._connections:
            self._connections[key] = Connection(address)
        self._connections[key].address = address
        return self._connections[key]

    def _offers(self) -> Offers:
        now = time.monotonic()
        resting = {farm for farm, (until, _) in list(self._failures.items()) if now < until}
        farms = [farm for farm in self.farms() if farm not in resting and farm not in self._lacking]
        answers = in_parallel(lambda farm: parse(farm.call("offer", _PROBE_SECONDS), Offer), farms)
        offers: dict[str, tuple[Connection, Offer]] = {}
        for farm, answer in zip(farms, answers, strict=True):
            if isinstance(answer, Exception):
                self._back_off(farm, answer)
                continue
            self._answered = True
            self._failures.pop(farm, None)
            if (limit := farm.address.max_workers) is not None:
                room = max(0, min(answer.room, limit - len(farm.streams)))
                answer = Offer(answer.farm, answer.cores, min(answer.capacity, limit), room)
            offers.setdefault(answer.farm, (farm, answer))
        return dict(offers.values())

    def _back_off(self, farm: Connection, error: Exception) -> None:
        if not isinstance(error, FarmError):
            raise error
        now = time.monotonic()
        self._failures[farm] = now + min(max(now - (farm.down_since or now), 0.25), 10.0), error

    def _lease_shares(self, shares: Counter[Connection], env: str | None) -> list[Granted]:
        """Farms share no transaction: take without waiting, and on a shortfall give all back."""
        granted: list[Granted] = []
        for farm, count in shares.items():
            try:
                granted += self._lease(farm, env, count, time.monotonic())
            except (FarmFull, FarmUnavailable) as error:
                self._back_off(farm, error)
            except FarmError as error:
                if not self.pass_over(farm, error):
                    raise
            else:
                continue
            give_back(granted)
            return []
        return granted

    def _lease(self, farm: Connection, env: str | None, count: int, deadline: float) -> list[Granted]:
        request: dict[str, Any] = {
            "env": env,
            "count": count,
            "key": secrets.token_hex(16),  # so that a retry takes the same leases
            "holder": f"{socket.gethostname()}:{os.getpid()}",
            "protocol": VERSION,
        }
        grants = parse(farm.insist("lease", deadline, waits=True, **request), list[Grant])
        return [(farm, grant) for grant in grants]

    def _shortfall(self, offers: Offers, count: int) -> FarmError:
        failures = [error for _, error in self._failures.values()] + list(self._lacking.values())
        reasons = "".join(f"\n  {error}" for error in failures)
        if offers:
            rooms = ", ".join(f"{farm.name} has {o.room} of {o.capacity} free" for farm, o in offers.items())
            return FarmFull(
                f"The fleet has no room for {count} workers: {rooms}. "
                f"Add farms, pack more envs with envs_per_worker, or raise acquire_timeout.{reasons}"
            )
        kind: Callable[[str], FarmError] = FarmUnavailable
        if len({type(error) for error in failures}) == 1:
            kind = type(failures[0])
        return kind(f"None of the {len(self._farms)} farms that the address lists can be used.{reasons}")


def _spread(offers: Offers, count: int) -> Counter[Connection]:
    """One worker goes where there is the most room; several go by free cores. Empty if they don't fit."""
    shares: Counter[Connection] = Counter()
    if sum(offer.room for offer in offers.values()) < count:
        return shares

    def load(farm: Connection) -> float:
        offer = offers[farm]
        if count == 1:
            return -offer.room
        return (offer.capacity - offer.room + shares[farm] + 1) / max(offer.cores, 1)

    for _ in range(count):
        shares[min((farm for farm in offers if shares[farm] < offers[farm].room), key=load)] += 1
    return shares


def give_back(granted: Collection[Granted]) -> None:
    for farm, grant in granted:
        with contextlib.suppress(FarmError):  # the grace time frees what we cannot
            farm.call("leave", _PROBE_SECONDS, id=grant.lease, worker=grant.worker)
