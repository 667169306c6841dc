"""The procedures that give a lease the state in a snapshot, by a fork of it or by a replay of its history."""

import math
from typing import Any

from msgspec.structs import replace

from farm_client.core import asking, connecting, rebuilding
from farm_client.core.connecting import Crashed
from farm_client.core.effects import NOW, Fork, Procedure, Replace, Sleep
from farm_client.core.lease import Call, Lease
from farm_client.core.saved import Saved
from farm_client.core.states import Event
from farm_client.protocol.errors import CannotSnapshot, FarmError, LeaseLost
from farm_client.protocol.messages import SPACES, Description, Op, parse

_ATTEMPTS = 3
_PAUSE_SECONDS = 0.2


def resume(lease: Lease, saved: Saved) -> Procedure[None]:
    """Starts a new lease. Its first worker is a copy of the oldest in `saved`, if that has any."""
    try:
        yield from _take_up(lease, saved)
    except Crashed:
        yield from _replace_and_take_up(lease, saved)
    lease.fire(Event.BUILT)


def restore(lease: Lease, call: Call) -> Procedure[None]:
    """If the farm refuses, the envs stay as they were. Once their worker is gone, a failure loses them."""
    assert call.saved
    worker = lease.streams[0]
    try:
        yield from _replace_and_take_up(lease, call.saved)
    except Crashed as crashed:
        failure: FarmError = crashed.to_error(lease.where())
    except LeaseLost:
        raise
    except FarmError as error:
        failure = error
    else:
        lease.fire(Event.BUILT)
        return lease.finish(call)
    if lease.streams[0] is worker:
        lease.disconnect()  # if the daemon did act and its answer was lost, reconnecting tells
    else:
        lease.journal.forget(range(lease.size))
        failure.add_remark("The env's earlier state is gone too. Restore again, or reset.")
    return lease.fail(call, failure)


def _replace_and_take_up(lease: Lease, saved: Saved) -> Procedure[None]:
    for attempt in range(1, _ATTEMPTS + 1):
        yield from _replace(lease, saved)
        try:
            return (yield from _take_up(lease, saved))
        except Crashed:
            if attempt == _ATTEMPTS:
                raise


def _replace(lease: Lease, saved: Saved) -> Procedure[None]:
    olds, seconds = lease.streams, lease.options.acquire_timeout
    farm, grant = olds[0].farm, olds[0].grant
    if saved.workers:
        lease.switch(*(yield Fork(farm, grant, saved.workers[0][0], "restore", seconds)))
    else:
        lease.switch(*(yield Replace(farm, grant, olds[0].released, seconds, "restore")))
    lease.fire(Event.REPLACED)
    for old in olds:
        yield from connecting.disconnect(old)
        if old.grant.lease != lease.grant.lease:
            yield from connecting.leave(old)


def _take_up(lease: Lease, saved: Saved) -> Procedure[None]:
    # An exact env leaves its spaces alone, and describing it again would be much of a restore's time.
    known = lease.description is not None and lease.description.exact
    describe = not known or lease.build.recipes != saved.build["recipes"]
    lease.take_up(saved)
    if not saved.workers:
        return (yield from _replay_history(lease))
    for number, (snapshot, _) in enumerate(saved.workers):
        stream = lease.streams[0]
        if number:
            effect = Fork(stream.farm, stream.grant, snapshot, "overlap", lease.options.acquire_timeout)
            stream = lease.switch(*(yield effect), overlap=True)
        results = yield from _ask_to_resume(lease, describe, snapshot=len(saved.workers) == 1)
    lease.spread([indices for _, indices in saved.workers])
    if describe:
        now, spaces = parse(next(iter(results), None), tuple[Description, tuple[Any, Any] | None])
        lease.describe(now, as_built=spaces and replace(now, **dict(zip(SPACES, spaces, strict=True))))
    return None


def _ask_to_resume(lease: Lease, describe: bool, *, snapshot: bool) -> Procedure[list[Any]]:
    """A replay has no other base than that snapshot, so wait while the farm has no room for it."""
    give_up = (yield NOW) + lease.options.acquire_timeout
    while True:
        try:
            return (
                yield from asking.ask(lease, lease.streams[0].start_timeout, Op.RESUME, describe, snapshot)
            )
        except CannotSnapshot as error:
            if (yield Sleep(_PAUSE_SECONDS)) > give_up:
                error.add_remark("Under on_crash='replay' each copy needs a snapshot of its own.")
                raise


def _replay_history(lease: Lease) -> Procedure[None]:
    as_built = yield from asking.build(lease, vacant=True)
    same = yield from rebuilding.replay_from_checkpoints(lease, lease.journal.checkpoints, math.inf)
    if differing := set(range(lease.size)) - same:
        raise CannotSnapshot(
            f"{lease.where(min(differing))} cannot be forked, and a replay of its history came out "
            "differently. Seed all of its randomness from the seed of `reset`."
        )
    lease.describe(
        (yield from asking.describe(lease, lease.streams[0].timeout, Op.DESCRIBE)), as_built=as_built
    )
