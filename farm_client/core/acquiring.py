"""The procedures that get workers: for new envs, for copies of snapshots, and in place of others.

Where only one farm will do, a request waits in its daemon's queue. Farms share no queue, so where there is
a choice the client polls them, and takes only the room that none of their queues wants.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from farm_client.core.effects import FAILURES, NOW, Enqueue, InTurn, Procedure, Sleep
from farm_client.core.fleet import (
    CALL_SECONDS,
    FIRST_CONTACT_SECONDS,
    LACKING,
    PROBE_SECONDS,
    Farm,
    Fleet,
    Granted,
    Listing,
    Need,
    as_lines,
    each,
    find_snapshot,
    pauses,
)
from farm_client.core.lease import Lease
from farm_client.core.stream import Stream
from farm_client.protocol.errors import (
    AuthError,
    FarmError,
    FarmFull,
    FarmUnavailable,
    OutOfDescriptors,
    ProtocolError,
    SnapshotLost,
)
from farm_client.protocol.messages import Offer, parse
from farm_client.protocol.text import printable

T = TypeVar("T")
Offers = dict[Farm, Offer]

_MOVE_SECONDS = 20.0  # a worker with one env must be gone before its successor starts
_REPLACE_SECONDS = 5.0  # the least wait for a successor, even with acquire_timeout=0
_REFUSALS = (FarmUnavailable, FarmFull, AuthError)


def place(
    fleet: Fleet, needs: Sequence[Need], seconds: float, *, urgent: bool = False, avoid: Farm | None = None
) -> Procedure[list[Granted]]:
    """A lease for each, or none. `urgent` ones are for a trainer's running episodes, so its new envs wait."""
    listing, began = fleet.listing, (yield NOW)
    if (farm := (yield from listing.alone())) and farm is not avoid:
        try:
            return (yield from _lease(fleet, farm, needs[0].env, len(needs), seconds, urgent=urgent))
        except (FarmFull, FarmUnavailable):
            if not (yield from farm.has_others()):  # its name may have gained records meanwhile
                raise
    polling = _poll(fleet, needs, began, seconds, urgent, avoid)
    try:
        if urgent:
            listing.urgent.add(polling)
        least = max(seconds, CALL_SECONDS)  # those in front may be waiting for an answer, and not for room
        granted: list[Granted] = yield InTurn(
            (listing, urgent), polling, lambda: fleet.deadline(began, least)
        )
    finally:
        listing.urgent.discard(polling)
    if not granted:
        offers = {farm: farm.offer for farm in listing.farms if farm.offer and not farm.failure}
        raise _shortfall(fleet, offers, len(needs))
    return granted


def sample(fleet: Fleet, need: Need, seconds: float) -> Procedure[list[Granted]]:
    """A lease from every farm that has room, or else the first to come free."""
    if not (yield from fleet.listing.alone()):
        offers, lacking = (yield from _offers(fleet.listing, 1)), fleet.lacking(need)
        farms = [farm for farm, offer in offers.items() if offer.room and offer.farm not in lacking]
        if granted := (yield from _lease_shares(fleet, farms, [need] * len(farms), all_or_none=False)):
            return granted
    return (yield from place(fleet, [need], seconds))


def copies(
    fleet: Fleet, envs: Mapping[str, str], snapshots: Sequence[str], seconds: float
) -> Procedure[list[Granted]]:
    """For each snapshot a lease whose worker is a copy of it: all, or none. `envs` is by snapshot."""
    began, alone = (yield NOW), (yield from fleet.listing.alone())
    homes: dict[str, Farm] = {}
    for snapshot in dict.fromkeys(snapshots):
        homes[snapshot] = alone or (yield from find_snapshot(fleet.listing, snapshot, seconds))
    granted: dict[Farm, list[Granted]] = {}
    try:
        # In one order, so that two callers cannot deadlock.
        for farm in sorted(set(homes.values()), key=lambda farm: farm.name):
            own = [one for one in snapshots if homes[one] is farm]
            left = max(fleet.deadline(began, seconds) - (yield NOW), 0)
            granted[farm] = yield from _lease(
                fleet, farm, envs[own[0]], len(own), left, snapshots=_period(own), urgent=True
            )
    except FAILURES:
        yield from give_back([one for share in granted.values() for one in share])
        raise
    return [granted[homes[one]].pop(0) for one in snapshots]


def replacement(lease: Lease, old: Stream, reason: str, snapshot: str | None) -> Procedure[Granted]:
    """For a crash or a restore: under the same id if `old`'s farm can, and else on another farm."""
    fleet, farm, seconds = lease.fleet, old.farm, lease.options.acquire_timeout
    lost = SnapshotLost("The snapshot is gone, or its farm is out of reach.")
    if snapshot or not old.released:
        deadline = yield from farm.patience((yield NOW) + max(seconds, _REPLACE_SECONDS))
        extension = seconds if fleet.sliding and not farm.dispensable else 0
        try:
            if granted := (yield from _replace(old, reason, deadline, snapshot, extension=extension)):
                return granted
        except (*_REFUSALS, SnapshotLost) as error:
            if not (yield from farm.has_others()):
                raise
            lost = error if isinstance(error, SnapshotLost) else lost
    if not snapshot:
        return (yield from place(fleet, [lease.need], seconds, urgent=True))[0]
    if reason == "crash":  # an automatic snapshot stays with its lease
        raise lost
    return (yield from copies(fleet, {snapshot: old.grant.env}, [snapshot], seconds))[0]


def successor(lease: Lease) -> Procedure[Granted | None]:
    """For a move. The envs can go on where they are, so it waits neither for a daemon nor for room."""
    old, reason = lease.streams[0], "overlap" if lease.size > 1 else "move"
    with contextlib.suppress(*_REFUSALS):
        try:
            return (yield from _replace(old, reason, (yield NOW) + _MOVE_SECONDS, retry=False))
        except FarmFull:  # it is draining
            return (yield from place(lease.fleet, [lease.need], 0, urgent=True, avoid=old.farm))[0]
    return None


def give_back(granted: Sequence[Granted]) -> Procedure[None]:
    """Workers that have no stream yet. It never raises: the grace time frees what it cannot."""
    for farm, grant in granted:
        farm.note_ticket_spent(grant.ticket)
    leaving = [
        farm.tell("leave", PROBE_SECONDS, id=grant.lease, worker=grant.worker) for farm, grant in granted
    ]
    yield from each(leaving, shielded=True)


def free_workers(fleet: Fleet, seconds: float) -> Procedure[tuple[int, int]]:
    """How many workers would keep the free cores busy, and how many there is room for."""
    listing, began = fleet.listing, (yield NOW)
    if farm := (yield from listing.alone()):
        offers = [parse((yield from farm.call("offer", seconds)), Offer)]
    else:
        for pause in pauses():
            offers = [
                one
                for one in (yield from _offers(listing, 1)).values()
                if one.farm not in fleet.lacking_any()
            ]
            if offers:
                break
            if not (yield from _wait_for_next_round(listing, pause, began, began + seconds)):
                raise _shortfall(fleet, {}, 1)
    cores = sum(min(offer.cores, offer.room) for offer in offers)
    cores = cores or sum(min(offer.cores, offer.capacity) for offer in offers)
    return max(cores, 1), sum(offer.room for offer in offers)


# In one farm's queue


def _lease(
    fleet: Fleet, farm: Farm, env: str | None, count: int, seconds: float, **more: Any
) -> Procedure[list[Granted]]:
    arguments, deadline = {"env": env, "count": count, **more}, (yield NOW) + seconds
    grants = yield from farm.attempt(
        Enqueue(farm.daemon, "lease", arguments, deadline, seconds * fleet.sliding)
    )
    if len(grants) != count:
        raise ProtocolError(f"Farm {farm.name} granted {len(grants)} leases where {count} were asked for.")
    fleet.listing.note_served((yield NOW))
    return [(farm, grant) for grant in grants]


def _replace(
    old: Stream, reason: str, deadline: float, snapshot: str | None = None, **how: Any
) -> Procedure[Granted | None]:
    """None if the farm has forgotten the lease."""
    arguments = {"id": old.grant.lease, "worker": old.grant.worker, "reason": reason, "snapshot": snapshot}
    grants = yield from old.farm.attempt(Enqueue(old.farm.daemon, "replace", arguments, deadline, **how))
    return (old.farm, grants[0]) if grants else None


def _period(ids: list[str]) -> list[str]:
    """The farm takes them in turn, so a request for many copies stays small."""
    once = list(dict.fromkeys(ids))
    return once if ids == once * (len(ids) // len(once)) else ids


# Among several farms


def _poll(
    fleet: Fleet, needs: Sequence[Need], began: float, seconds: float, urgent: bool, avoid: Farm | None
) -> Procedure[list[Granted]]:
    listing = fleet.listing
    for pause in pauses():
        while listing.urgent and not urgent and (yield NOW) < fleet.deadline(began, seconds):
            yield Sleep(pause)
        offers = yield from _offers(listing, len(needs), avoid)
        likely, possible = _choices(fleet, offers, needs)
        offers = {farm: one for farm, one in offers.items() if any(farm in own for own in possible)}
        farms = spread(offers, likely) or spread(offers, possible)
        if granted := (yield from _lease_shares(fleet, farms, needs)):
            return granted
        emptied = {farm: replace(offer, room=offer.capacity) for farm, offer in offers.items()}
        may_fit = listing.may_grow or any(farm.failure for farm in listing.farms) or spread(emptied, possible)
        deadline = fleet.deadline(began, seconds)
        if not (may_fit and (yield from _wait_for_next_round(listing, pause, began, deadline))):
            break
    error = _shortfall(fleet, offers, len(needs))
    raise FarmFull(*error.args) if avoid else error


def _offers(listing: Listing, wanted: int, avoid: Farm | None = None) -> Procedure[Offers]:
    """Fresh ones, one for each daemon. Farms that have been silent are asked only if the rest lack room."""
    farms, now = (yield from listing.look()), (yield NOW)
    due = [farm for farm in farms if now >= farm.rest_until and farm is not avoid]
    silent = [farm for farm in due if farm.is_silent(now)]
    offers = yield from _ask_for_offers([farm for farm in due if farm not in silent])
    if sum(offer.room for offer in offers.values()) < wanted:
        offers |= yield from _ask_for_offers(silent)
    listing.note_answers()
    by_daemon = {offer.farm: (farm, offer) for farm, offer in reversed(offers.items())}
    return dict(reversed(by_daemon.values()))


def _ask_for_offers(farms: list[Farm]) -> Procedure[Offers]:
    offers: Offers = {}
    for farm, answer in zip(farms, (yield from each(map(Farm.ask_for_offer, farms))), strict=True):
        if isinstance(answer, Exception):
            yield from _back_off(farm, answer)
        else:
            offers[farm] = answer
    for farm in farms if offers else ():  # with no offer at all, the error will tell
        if farm.failure:
            farm.listing.warn_once((farm, type(farm.failure)), f"Passing over a farm for now. {farm.failure}")
    return offers


def _wait_for_next_round(listing: Listing, pause: float, began: float, deadline: float) -> Procedure[bool]:
    """False at the deadline. If no farm has ever answered, the address is soon taken to be wrong.

    But a farm file that was empty is still being written, perhaps before its farms have started.
    """
    if not listing.farms:
        listing.note_empty()
    if not (listing.has_answered or listing.was_empty):
        deadline = min(deadline, began + FIRST_CONTACT_SECONDS)
    if (left := deadline - (yield NOW)) <= 0:
        return False
    yield Sleep(min(pause, left))
    return True


def _choices(
    fleet: Fleet, offers: Offers, needs: Sequence[Need]
) -> tuple[list[list[Farm]], list[list[Farm]]]:
    """For each need, the farms that are likely to have it, and those that may.

    A farm that lacks one env is unlikely to have another of its name, and each try costs a build.
    """
    doubtful = {env: fleet.lacking_any([env]) for env in {need.env for need in needs}}
    likely, possible = {}, {}
    for need in set(needs):
        lacking = fleet.lacking(need)
        possible[need] = [farm for farm in offers if offers[farm].farm not in lacking]
        likely[need] = [farm for farm in possible[need] if offers[farm].farm not in doubtful[need.env]]
    return [likely[need] for need in needs], [possible[need] for need in needs]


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


def _lease_shares(
    fleet: Fleet, farms: Sequence[Farm], needs: Sequence[Need], *, all_or_none: bool = True
) -> Procedure[list[Granted]]:
    """A lease on each farm, for its need. Farms share no transaction: on a shortfall give all back."""
    shares: defaultdict[tuple[Farm, str | None], list[int]] = defaultdict(list)
    for number, farm in enumerate(farms):
        shares[farm, needs[number].env].append(number)
    granted: dict[int, Granted] = {}

    def take(farm: Farm, env: str | None) -> Procedure[None]:
        count = len(shares[farm, env])
        share = yield from farm.within_limit(count, _lease(fleet, farm, env, count, 0))
        granted.update(zip(shares[farm, env], share, strict=True))

    try:
        errors = yield from each(take(*share) for share in shares)
        for (farm, env), error in zip(shares, errors, strict=True):
            if isinstance(error, LACKING):
                if not (yield from fleet.pass_over(farm, error, Need(env))):
                    raise error
            elif error:
                yield from _back_off(farm, error)
    except FAILURES:
        yield from give_back(list(granted.values()))
        raise
    if all_or_none and any(errors):
        yield from give_back(list(granted.values()))
        return []
    return [granted[number] for number in sorted(granted)]


def _back_off(farm: Farm, error: Exception) -> Procedure[None]:
    if not isinstance(error, FarmError) or isinstance(error, OutOfDescriptors):
        raise error
    farm.back_off(error, (yield NOW))


def _shortfall(fleet: Fleet, offers: Offers, count: int) -> FarmError:
    failures = [farm.failure for farm in fleet.listing.farms if farm.failure]
    reasons = as_lines([*failures, *fleet.lacking_any().values()])
    if offers:
        free = ", ".join(
            f"{farm.name} has {o.room} of {o.capacity} free{o.reason and f' ({printable(o.reason)})'}"
            for farm, o in offers.items()
        )
        return FarmFull(
            f"The fleet has no room for {count} more: {free}. "
            f"Add farms, pack more envs with envs_per_worker, or raise acquire_timeout.{reasons}"
        )
    if not fleet.listing.farms:
        return FarmUnavailable(f"{fleet.listing.files} lists no farm. Write one address a line.")
    kinds = {type(error) for error in failures}
    kind = kinds.pop() if len(kinds) == 1 else FarmUnavailable
    return kind(f"No farm of the fleet can be used.{reasons}")
