"""A user's snapshots of leases: the calls that take them, and the procedures that copy and free them."""

import logging
import secrets
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from farm_client.core import acquiring, workers
from farm_client.core.bringing_up import bring_up
from farm_client.core.calls import Call
from farm_client.core.effects import FAILURES, NOW, Procedure, Together
from farm_client.core.fleet import Fleet, Listing, Need, each, find_snapshot
from farm_client.core.journal import Saved
from farm_client.core.lease import Lease
from farm_client.core.options import Options
from farm_client.protocol import limits
from farm_client.protocol.errors import CannotCopy, CannotSnapshot, FarmError
from farm_client.protocol.messages import Build, Op, parse, snapshot_id
from farm_client.protocol.values import decode, encode

log = logging.getLogger("farm_client")

_FREE_SECONDS = 3.0


def ids(parts: Sequence[Saved]) -> list[str]:
    return [snapshot for saved in parts for snapshot, _ in saved.workers]


def snapshot_call(lease: Lease, keep: float | None, portable: bool = False) -> Call:
    if not isinstance(portable, bool):
        raise ValueError(f"portable must be True or False, not {portable!r}.")
    if portable and not lease.build.track:
        raise CannotSnapshot(
            "A portable snapshot holds the env's history, and none is recorded with "
            f"on_crash={lease.options.on_crash!r}. Make the env with on_crash='replay'."
        )
    return Call(lease, Op.SNAPSHOT, encode((keep, "" if portable else secrets.token_hex(16))))


def parts_of(calls: Sequence[Call]) -> Procedure[list[Saved]]:
    """One for each of these finished calls. If it raises, `discard` them."""
    if error := next(filter(None, map(_refusal, calls)), None):
        raise error
    # A lease that is saved as its history has no use for a snapshot that holds only some of its envs.
    parts = [replace(one, workers=[]) if one.history else one for call in calls for one in call.results]
    doubtful = _possible_ids([call for call in calls if call.crashes or call.errors])
    yield from free(calls[0].lease.fleet.listing, doubtful.difference(ids(parts)))
    return parts


def discard(calls: Sequence[Call]) -> Procedure[None]:
    """Frees whatever these calls have taken."""
    return free(calls[0].lease.fleet.listing, _possible_ids(calls))


def free(listing: Listing, snapshots: Collection[str]) -> Procedure[None]:
    """It never raises. A farm that is out of reach is told in the background, once it is back."""
    try:
        farms = (yield from listing.look()) if snapshots else []
    except ValueError:  # a farm file that cannot be read
        return
    closing = [farm.tell("close_snapshots", _FREE_SECONDS, ids=list(snapshots)) for farm in farms]
    for failure in filter(None, (yield from each(closing, shielded=True))):
        log.warning("A snapshot may not have been closed. %s", failure)


def check_all_there(listing: Listing, parts: Sequence[Saved], seconds: float) -> Procedure[None]:
    """Before a restore, so that no part is restored if another is gone."""
    if len(every := ids(parts)) > 1:
        yield Together([find_snapshot(listing, one, seconds) for one in every])


def copy(fleet: Fleet, parts: Sequence[Saved], options: Options, count: int) -> Procedure[list[Lease]]:
    """`count` times a lease for every part: all of them, or none. `options` are a lease's."""
    limits.check("The number of workers for these copies", len(parts) * count, limits.ENVS, "Ask for fewer.")
    wanted, began, seconds = [*parts] * count, (yield NOW), options.acquire_timeout
    envs = {saved.workers[0][0]: saved.env for saved in parts if saved.workers}
    snapshots = [saved.workers[0][0] for saved in wanted if saved.workers]
    needs = [Need(saved.env, frozenset(saved.build["recipes"])) for saved in parts if not saved.workers]
    forked = (yield from acquiring.copies(fleet, envs, snapshots, seconds)) if snapshots else []
    try:
        left = max(fleet.deadline(began, seconds) - (yield NOW), 0)
        new = (yield from acquiring.place(fleet, needs * count, left, urgent=True)) if needs else []
    except FAILURES:
        yield from acquiring.give_back(forked)
        raise
    leases = [
        Lease(
            fleet, (forked if saved.workers else new).pop(0), parse(saved.build, Build), options, saved.first
        )
        for saved in wanted
    ]
    yield from workers.all_or_none(leases, [*map(bring_up, leases, wanted)])
    return leases


def _possible_ids(calls: Sequence[Call]) -> set[str]:
    """Of all that these calls may have taken. A worker may die after its fork, and before its reply."""
    return {
        snapshot_id(short, worker, decode(call.message)[1])
        for call in calls
        for _, worker, short in list(call.lease.workers)
    }


def _refusal(call: Call) -> FarmError | None:
    """Why the lease has neither a snapshot nor a history to stand in for one."""
    lease, error = call.lease, next(iter(call.errors), None)
    if not (error or call.results[0].workers or call.results[0].history):
        return CannotSnapshot(f"{lease.where()} has no history for a portable snapshot: {_why_none(lease)}")
    if not isinstance(error, CannotSnapshot):
        return error
    if isinstance(error, CannotCopy):
        return CannotSnapshot(*error.args)
    if call.results and call.results[0].history:
        return None
    remedy = "Raise journal_bytes" if lease.build.track else "Make it with on_crash='replay'"
    return CannotSnapshot(
        f"{error}. The env is unharmed. {remedy}, so that a copy can be rebuilt from its history."
    )


def _why_none(lease: Lease) -> str:
    if lease.journal.starts_at_fork:
        return (
            "it goes on from a fork, or from a snapshot that was not portable. Make copies with "
            "snapshot(portable=True) and resume, or take the snapshot of the original. `evaluate` restores "
            "a vector in that way too, so give it tasks or another vector."
        )
    return (
        f"that has outgrown its share of journal_bytes ({lease.journal.limit:,} bytes). Raise journal_bytes."
    )
