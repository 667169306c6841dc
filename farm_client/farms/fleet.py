"""The farms behind an address, and which of them a lease should come from."""

import dataclasses
import logging
import os
import secrets
import socket
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from farm_client.core.effects import LACKING
from farm_client.farms import address as addressing
from farm_client.farms.address import Address, Addresses
from farm_client.farms.connection import FIRST_CONTACT_SECONDS, Connection, attempts
from farm_client.farms.farm import FAILOVER_SECONDS, PROBE_SECONDS, Farm
from farm_client.farms.farm import Granted as Granted
from farm_client.farms.uploads import Archive
from farm_client.protocol.errors import (
    FarmError,
    FarmFull,
    FarmUnavailable,
    LeaseLost,
    OutOfDescriptors,
    ProtocolError,
)
from farm_client.protocol.messages import Grant, Offer, parse
from farm_client.protocol.text import printable
from farm_client.support.parallel import in_parallel

log = logging.getLogger("farm_client")

Offers = dict[Farm, Offer]
T = TypeVar("T")


class Need(NamedTuple):
    """What a worker is wanted for. A farm that cannot build one env of a vector may have another."""

    env: str | None  # as the daemon calls it
    recipes: frozenset[bytes] = frozenset()  # none: any env of that name


class Fleet:
    """One farm is a fleet too, with one difference: its daemon keeps the queue of those who wait."""

    def __init__(
        self, addresses: Addresses = None, token: str | None = None, code: Archive | None = None
    ) -> None:
        self.code = code  # the user's, for each farm that lacks it
        self._entries = [addressing.anchored(entry) for entry in addressing.entries(addresses)]
        self._has_file = any(entry.startswith("@") for entry in self._entries)
        self._token = token
        self._known: dict[Address, Farm] = {}  # all that were ever listed
        self._listed: list[Farm] = []
        self._was_read = self._was_empty = False
        # By need, or None for all, and then by daemon, so that a restarted one is tried anew.
        self._lacking: dict[Need | None, dict[str | None, Exception]] = {}
        self._warned: set[object] = set()

    @property
    def key(self) -> tuple[tuple[str, ...], str | None]:
        """The same for fleets that were named alike."""
        return tuple(self._entries), self._token

    @property
    def has_one_queue(self) -> bool:
        """Whether it was a single farm at the last look."""
        return self._only(self._listed) is not None

    def sibling(self, code: Archive | None) -> "Fleet":
        """For another env. Both have the same farms, and so each knows when the other has found one down."""
        fleet = Fleet(self._entries, self._token, code)
        fleet._known, fleet._warned = self._known, self._warned
        fleet._listed = list(self._known.values())
        return fleet

    def carry(self, code: Archive | None) -> None:
        self.code = code

    def farms(self) -> Sequence[Connection]:
        """Those that are listed now."""
        try:
            addresses = addressing.resolve(self._entries, [farm.address for farm in self._listed])
        except ValueError as error:
            if not (self._known or self._was_read):
                raise
            self._warn(str(error), f"Keeping the farms that were listed before. {error}")
        else:
            listed = dict(map(self._entry, addresses))
            self._listed, self._was_read = list(listed), True
            for farm in list(self._known.values()):
                farm.update(listed.get(farm, farm.address), dispensable=self._only(self._listed) is not farm)
        return self._listed

    def without_tokens(self) -> str | list[str]:
        return addressing.without_tokens(self._entries)

    def alone(self) -> Connection | None:
        """The farm, if there is no other to turn to."""
        return self._only(self.farms())

    def patience(self, farm: Connection, seconds: float) -> float:
        """Until when to wait for `farm` to answer, out of the `seconds` that the caller allows."""
        if farm.down_since:
            self.farms()  # others may have joined
        now = time.monotonic()
        if isinstance(farm, Farm) and farm.dispensable:
            return min(now + seconds, (farm.down_since or now) + FAILOVER_SECONDS)
        return now + seconds

    def lacking(self, need: Need | None) -> dict[str | None, Exception]:
        """The daemons that are known to be of no use for it, and why."""
        scopes = (None, need and Need(need.env), need)
        return {
            daemon: why for scope in scopes for daemon, why in self._lacking.get(scope, {}).copy().items()
        }

    def pass_over(self, farm: Connection, reason: Exception, need: Need | None = None) -> bool:
        """Notes that `farm` cannot build that env. False if no other farm that answers is left."""
        if not isinstance(farm, Farm) or not farm.dispensable:
            return False
        self._lacking.setdefault(need, {})[farm.identity or farm.name] = reason
        lacking = self.lacking(need)
        others = [one for one in self._listed if one is not farm and one.identity not in lacking]
        if left := any(one.identity or not (one.failure or one.silent) for one in others):
            cause = str(reason).partition("\n")[0]  # without the env's traceback
            self._warn(
                (farm, type(reason), need and need.env),
                f"Passing over a farm that cannot build the env. {cause}",
            )
        return left

    def free(self, timeout: float) -> tuple[int, int]:
        """How many workers would keep the free cores busy, and how many there is room for."""
        deadline = time.monotonic() + timeout
        if farm := self.alone():
            offers = [parse(farm.insist("offer", deadline), Offer)]
        else:
            lacking = self._lacking_any(self._lacking)
            rounds = (
                [one for one in each.values() if one.farm not in lacking]
                for each in self._rounds(1, deadline)
            )
            if not (offers := next(filter(None, rounds), [])):
                raise self._shortfall({}, 1)
        cores = sum(min(offer.cores, offer.room) for offer in offers)
        cores = cores or sum(min(offer.cores, offer.capacity) for offer in offers)
        return max(cores, 1), sum(offer.room for offer in offers)

    def acquire(self, env: str | None, count: int, timeout: float) -> list[Granted]:
        """`count` leases, or none."""
        return self.place([Need(env)] * count, timeout)

    def place(
        self, needs: Sequence[Need], timeout: float, avoid: Collection[Connection] = ()
    ) -> list[Granted]:
        """A lease for each, or none."""
        deadline, count = time.monotonic() + timeout, len(needs)
        if (farm := self.alone()) and farm not in avoid:
            try:
                return lease_on(farm, needs[0].env, count, deadline)
            except (FarmFull, FarmUnavailable):
                if self.alone() is farm:  # or else its name has gained records meanwhile
                    raise
        for offers in self._rounds(count, deadline, avoid):
            likely, possible = self._choices(offers, needs)
            offers = {farm: one for farm, one in offers.items() if any(farm in own for own in possible)}
            if granted := self._lease_shares(spread(offers, likely) or spread(offers, possible), needs):
                return granted
            everyone_answered = not any(farm.failure for farm in self._listed)
            emptied = {farm: replace(offer, room=offer.capacity) for farm, offer in offers.items()}
            if everyone_answered and not self._may_grow() and not spread(emptied, possible):
                break
        error = self._shortfall(offers, count)
        raise FarmFull(*error.args) if avoid else error

    def sample(self, env: str | None, timeout: float) -> list[Granted]:
        """A lease from every farm that has room, or else the first to come free."""
        if not self.alone():
            for offers in self._rounds(1, time.monotonic()):
                lacking = self.lacking(Need(env))
                farms = [farm for farm, offer in offers.items() if offer.room and offer.farm not in lacking]
                if granted := self._lease_shares(farms, [Need(env)] * len(farms), all_or_none=False):
                    return granted
        return self.acquire(env, 1, timeout)

    def find(self, lease_id: str, timeout: float) -> Granted:
        """The farm that has this lease."""
        deadline = time.monotonic() + timeout
        if farm := self.alone():
            return farm, parse(farm.insist("connect", deadline, id=lease_id), Grant)
        answers = self.ask_about(lease_id, "connect", deadline)
        for farm, answer in answers.items():
            if not isinstance(answer, Exception):
                return farm, parse(answer, Grant)
        errors = list(answers.values())
        kind = next((type(error) for error in errors if not isinstance(error, LeaseLost)), LeaseLost)
        raise kind(f"No farm of the fleet can hand over this lease.{_lines(errors)}")

    def ask_about(self, id: str, method: str, deadline: float) -> dict[Connection, Any]:
        """Each farm's answer or error. If all fail and one is out of reach, it asks again for a while."""
        for _ in attempts(min(deadline, time.monotonic() + FAILOVER_SECONDS)):
            farms = self.farms()
            answers = in_parallel(lambda farm: farm.call(method, PROBE_SECONDS, id=id), farms)
            found = any(not isinstance(answer, Exception) for answer in answers)
            if found or not any(isinstance(answer, FarmUnavailable) for answer in answers):
                break
        return dict(zip(farms, answers, strict=True))

    def _only(self, farms: Sequence[T]) -> T | None:
        # What has been several farms, or is a file, may be several again at any moment.
        return farms[0] if len(farms) == 1 and len(self._known) <= 1 and not self._has_file else None

    def _may_grow(self) -> bool:
        return self._has_file or any(farm.address.one_of_several for farm in self._listed)

    def _entry(self, address: Address) -> tuple[Farm, Address]:
        key = dataclasses.replace(address, max_workers=None)
        address = dataclasses.replace(address, token=self._token or address.token)
        return self._known.get(key) or self._known.setdefault(key, Farm(address)), address

    def _rounds(self, wanted: int, deadline: float, avoid: Collection[Connection] = ()) -> Iterator[Offers]:
        """Fresh offers, at least once. If no farm has ever answered, the address is taken to be wrong.

        But a farm file that was empty is still being written, perhaps before its farms have started.
        """
        first_contact = time.monotonic() + FIRST_CONTACT_SECONDS
        for _ in attempts(deadline):
            self.farms()
            due = [farm for farm in self._listed if not farm.resting and farm not in avoid]
            doubtful = [farm for farm in due if farm.silent]
            offers = self._ask([farm for farm in due if farm not in doubtful])
            if sum(offer.room for offer in offers.values()) < wanted:
                offers |= self._ask(doubtful)
            by_daemon = {offer.farm: (farm, offer) for farm, offer in reversed(offers.items())}
            yield dict(reversed(by_daemon.values()))
            if not self._listed:
                self._was_empty = True
                self._warn("empty", f"{self._files} lists no farm yet.")
            reached = any(farm.identity or farm.wires for farm in list(self._known.values()))
            if not (reached or self._was_empty) and time.monotonic() > first_contact:
                return

    @property
    def _files(self) -> str:
        return ", ".join(entry[1:] for entry in self._entries)

    def _lacking_any(self, needs: Collection[Need | None]) -> dict[str | None, Exception]:
        return {daemon: why for need in list(needs) for daemon, why in self.lacking(need).items()}

    def _choices(self, offers: Offers, needs: Sequence[Need]) -> tuple[list[list[Farm]], list[list[Farm]]]:
        """For each need, the farms that are likely to have it, and those that may.

        A farm that lacks one env is unlikely to have another of its name, and each try costs a build.
        """
        failed = [need for need in list(self._lacking) if need]
        doubtful = {
            env: self._lacking_any([need for need in failed if need.env == env])
            for env in {need.env for need in needs}
        }
        likely, possible = {}, {}
        for need in set(needs):
            lacking = self.lacking(need)
            possible[need] = [farm for farm in offers if offers[farm].farm not in lacking]
            likely[need] = [farm for farm in possible[need] if offers[farm].farm not in doubtful[need.env]]
        return [likely[need] for need in needs], [possible[need] for need in needs]

    def _ask(self, farms: list[Farm]) -> Offers:
        offers: Offers = {}
        for farm, answer in zip(farms, in_parallel(Farm.offer, farms), strict=True):
            if isinstance(answer, Exception):
                self._back_off(farm, answer)
            else:
                offers[farm] = answer
        for farm in farms if offers else ():  # with no offer at all, the error will tell
            if farm.failure:
                self._warn((farm, type(farm.failure)), f"Passing over a farm for now. {farm.failure}")
        return offers

    def _back_off(self, farm: Farm, error: Exception) -> None:
        if not isinstance(error, FarmError) or isinstance(error, OutOfDescriptors):
            raise error
        farm.back_off(error)

    def _lease_shares(
        self, farms: Sequence[Farm], needs: Sequence[Need], *, all_or_none: bool = True
    ) -> list[Granted]:
        """A lease on each farm, for its need. Farms share no transaction: on a shortfall give all back."""
        shares: defaultdict[tuple[Farm, str | None], list[int]] = defaultdict(list)
        for number, farm in enumerate(farms):
            shares[farm, needs[number].env].append(number)

        def take(share: tuple[Farm, str | None]) -> list[Granted]:
            count = len(shares[share])
            return share[0].within_limit(count, lambda: lease_on(*share, count, time.monotonic()))

        granted: dict[int, Granted] = {}
        refusals = {}
        for share, answer in zip(shares, in_parallel(take, list(shares)), strict=True):
            if isinstance(answer, Exception):
                refusals[share] = answer
            else:
                granted.update(zip(shares[share], answer, strict=True))
        if refusals and all_or_none:
            in_parallel(give_back, list(granted.values()))  # the grace time frees what we cannot
            granted = {}
        for (farm, env), error in refusals.items():
            if not isinstance(error, LACKING):
                self._back_off(farm, error)
            elif not self.pass_over(farm, error, Need(env)):
                raise error
        return [granted[number] for number in sorted(granted)]

    def _shortfall(self, offers: Offers, count: int) -> FarmError:
        failures = [farm.failure for farm in self._listed if farm.failure]
        reasons = _lines([*failures, *self._lacking_any(self._lacking).values()])
        if offers:
            free = ", ".join(
                f"{farm.name} has {o.room} of {o.capacity} free{o.reason and f' ({printable(o.reason)})'}"
                for farm, o in offers.items()
            )
            return FarmFull(
                f"The fleet has no room for {count} more: {free}. "
                f"Add farms, pack more envs with envs_per_worker, or raise acquire_timeout.{reasons}"
            )
        if not self._listed:
            return FarmUnavailable(f"{self._files} lists no farm. Write one address a line.")
        kinds = {type(error) for error in failures}
        kind = kinds.pop() if len(kinds) == 1 else FarmUnavailable
        return kind(f"No farm of the fleet can be used.{reasons}")

    def _warn(self, topic: object, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", text)


def spread(offers: Mapping[T, Offer], choices: Sequence[Sequence[T]]) -> list[T]:
    """For each worker one of its choices, or nothing if they don't fit.

    One worker goes where there is the most room; several go by free cores.
    """
    if sum(offer.room for offer in offers.values()) < len(choices):
        return []
    shares: dict[T, list[int]] = {farm: [] for farm in offers}

    def load(farm: T) -> float:
        offer = offers[farm]
        if len(choices) == 1:
            return -offer.room
        return (offer.capacity - offer.room + len(shares[farm]) + 1) / max(offer.cores, 1)

    def put(worker: int, tried: set[T]) -> bool:
        """If its farms are full, it takes the place of a worker that can go elsewhere."""
        if free := [farm for farm in choices[worker] if len(shares[farm]) < offers[farm].room]:
            shares[min(free, key=load)].append(worker)
            return True
        full = [farm for farm in choices[worker] if farm not in tried]
        tried.update(full)
        for farm in full:
            for at, other in enumerate(shares[farm]):
                if put(other, tried):
                    shares[farm][at] = worker
                    return True
        return False

    if not all(put(worker, set()) for worker in range(len(choices))):
        return []
    homes = {worker: farm for farm, share in shares.items() for worker in share}
    return [homes[worker] for worker in range(len(choices))]


def lease_on(farm: Connection, env: str | None, count: int, deadline: float, **more: Any) -> list[Granted]:
    request: dict[str, Any] = {
        "env": env,
        "count": count,
        "key": secrets.token_hex(16),  # so that a retry takes the same leases
        "holder": f"{socket.gethostname()}:{os.getpid()}",
    }
    grants = parse(farm.insist("lease", deadline, waits=True, **request, **more), list[Grant])
    if len(grants) != count:
        raise ProtocolError(f"Farm {farm.name} granted {len(grants)} leases where {count} were asked for.")
    return [(farm, grant) for grant in grants]


def give_back(granted: Granted) -> None:
    farm, grant = granted
    farm.unopened.pop(grant.ticket, None)
    farm.call("leave", PROBE_SECONDS, id=grant.lease, worker=grant.worker)


def _lines(errors: Sequence[object]) -> str:
    return "".join(f"\n  {error}" for error in errors)
