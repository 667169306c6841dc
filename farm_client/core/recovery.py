"""The procedures of a lease: those that start it, those that make it live again, and those that end it."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from farm_client.core import connecting
from farm_client.core.connecting import Crashed
from farm_client.core.effects import (
    LACKING,
    NOW,
    AskSuccessor,
    AskTicket,
    PassOver,
    Procedure,
    Replace,
    Sleep,
)
from farm_client.core.lease import Call, Lease
from farm_client.core.states import Event, State
from farm_client.core.stream import Stream
from farm_client.protocol.errors import Closed, EnvCrashed, EnvError, FarmError, LeaseLost
from farm_client.protocol.messages import STEPS, Description, Op, fields, parse

log = logging.getLogger("farm_client")

_START_ATTEMPTS = 3
_CRASHES_PER_CALL = 10  # whatever their causes
_REPLAY_CHUNK = 256
_AFRESH = " An env that is not replayed is built anew, and keeps only the attributes that you set."


def start(lease: Lease) -> Procedure[None]:
    lease.describe((yield from _build(lease, vacant=False)))
    lease.fire(Event.BUILT)


def attach(lease: Lease) -> Procedure[None]:
    """Takes over envs that another holder has built."""
    if lease.grant.crash:
        raise Crashed(lease.streams[0], lease.grant.crash)
    lease.describe((yield from _describe(lease, lease.streams[0].timeout, Op.DESCRIBE)), adopt=True)
    lease.fire(Event.BUILT)


def prepare(lease: Lease) -> Procedure[bool]:
    """Has the worker load the env, and tells whether that may share a process with others."""
    seconds = lease.streams[0].start_timeout + lease.grant.call_timeout
    return (yield from _ask(lease, seconds, Op.PREPARE, lease.grant.env)) == [True]


def recover(lease: Lease, call: Call) -> Procedure[None]:
    """Makes the lease live again, or else fails `call`, its oldest.

    If this raises, as when no daemon answers, the call stays queued, and recovery can be run anew.
    """
    while lease.state in PROCEDURES and (call.results is None or call.suspended):
        with _outcomes(lease, call):
            yield from PROCEDURES[lease.state](lease, call)


def hold_reservation(lease: Lease) -> Procedure[None]:
    """While no call waits: shows the farm that the holder lives, so that it keeps the reservation."""
    with _outcomes(lease, None):
        if lease.state is State.RECONNECTING:
            yield from _reconnect(lease, None)
        else:
            yield AskTicket(lease.streams[0].farm, lease.grant, 0)


def close(lease: Lease) -> Procedure[None]:
    """Waits for envs that are closing, and warns if one did not finish."""
    lease.end(Closed())
    for stream in reversed(lease.streams):
        request = lease.request(Op.CLOSE, True)
        if reply := (yield from connecting.release(stream, request)):
            for error in lease.note(reply[1], request.number) if reply[1] else ():
                lease.warn_once(f"failed to close. {error}")
        elif stream.request is request:
            lease.warn_once(
                "did not report the end of its close(), so files that it writes there may be incomplete. "
                f"`farm logs {stream.grant.worker}` tells why; raise call_timeout if closing is only slow."
            )


def abandon(lease: Lease) -> Procedure[None]:
    """As `close`, for a lease whose connections another procedure is using."""
    lease.end(Closed())
    for stream in reversed(lease.streams):
        yield from connecting.leave(stream)


@contextlib.contextmanager
def _outcomes(lease: Lease, call: Call | None) -> Iterator[None]:
    try:
        yield
    except Crashed as crashed:
        _apply_on_crash(lease, call, crashed)
    except LeaseLost as error:
        lease.end(error)


def _reconnect(lease: Lease, call: Call | None) -> Procedure[None]:
    for stream in lease.streams:
        if not stream.connected:
            yield from connecting.connect(stream)
    lease.fire(Event.CONNECTED)


def _move(lease: Lease, call: Call) -> Procedure[None]:
    """Runs the resets of the suspended envs: on a successor if one can be had, and else where they are."""
    if call.continuation is None:
        began = yield NOW
        if lease.wants_successor(call, began) and not (yield from _start_successor(lease)):
            now = yield NOW  # ask again at a later reset, but spend little of the run on asking
            lease.postpone_moving(now + max(10 * (now - began), 0.05))
        lease.plan_continuation(call)
    assert call.continuation
    stream = lease.streams[0]
    reply = yield from connecting.exchange(stream, call.continuation, stream.timeout * len(call.suspended))
    lease.continued(call, reply)
    for old in lease.emptied():
        yield from _let_go(lease, old)


def _start_successor(lease: Lease) -> Procedure[bool]:
    old = lease.streams[0]
    if not (granted := (yield AskSuccessor(old.farm, old.grant, lease.size > 1))):
        return False
    overlap = lease.size > 1 or granted[0] is not old.farm
    new = lease.switch(*granted, overlap=overlap)
    if not overlap:
        yield from connecting.disconnect(old)
    try:
        exact = (yield from _build(lease, vacant=True)).exact
    except (FarmError, Crashed) as error:
        if isinstance(error, LeaseLost):
            raise
        failure = error.to_error(lease.where()) if isinstance(error, Crashed) else error
        log.warning("A successor could not build the env. %s", failure)
        if not overlap:
            raise Crashed(new, "could not build the env") from None
        if new.farm is not old.farm:
            yield PassOver(new.farm, failure)
        yield from _let_go(lease, new)  # the envs are still whole where they were
        return False
    lease.forget_changed_spaces()
    if not exact:
        lease.warn_once(
            "moved to a new worker at a reset. Its np_random and the attributes that you set came along; "
            "whatever else it or its wrappers keep across episodes starts afresh."
        )
    return True


def _let_go(lease: Lease, stream: Stream) -> Procedure[None]:
    """Gives back one of several workers."""
    shares_id = sum(other.grant.lease == stream.grant.lease for other in lease.streams) > 1
    yield from connecting.release(stream, lease.request(Op.CLOSE), keep_lease=shares_id)
    lease.drop(stream)


def _apply_on_crash(lease: Lease, call: Call | None, crashed: Crashed) -> None:
    """Decides whether the call fails, and which episodes are given up so that it cannot crash for ever."""
    crash, stream, journal = crashed.crash, crashed.stream, lease.journal
    lease.crashed(call, blame=stream.waiting and crashed.died)
    culprit = crash.index if crash.index in range(lease.size) else None
    running = set(range(lease.size)) - set(call.suspended if call else ())
    if call:
        hopeless = call.blamed >= (4 if call.op in STEPS else 2) or call.crashes >= _CRASHES_PER_CALL
        if hopeless or (running and not lease.options.recovers):
            error = crashed.to_error(lease.where(culprit), "The next reset starts a new worker." + _AFRESH)
            log.warning("%s", error)
            return lease.fail(call, error)
        if call.blamed > 1:  # first give up the episode of the env that was stepping, then all
            journal.forget([culprit] if call.blamed == 2 and culprit is not None else range(lease.size))
    lost = sorted((lease.first or 0) + index for index in running - journal.checkpoints.keys())
    if not lost:
        outlook = "A new worker replays its episodes." if running else "A new worker runs its next reset."
    elif len(lost) == len(running):
        outlook = "Its episodes end, and a new worker takes over." + _AFRESH
    else:
        outlook = f"The episodes of envs {lost} end, and a new worker replays the others." + _AFRESH
    return log.warning("%s", crashed.to_error(lease.where(culprit), outlook))


def _rebuild(lease: Lease, call: Call) -> Procedure[None]:
    """A new worker, with each env replayed if the journal allows, and otherwise marked as lost."""
    for old in lease.streams[1:]:  # if envs were moving, one new worker takes them all
        if old.grant.lease != lease.grant.lease:
            yield from _let_go(lease, old)
        yield from connecting.disconnect(old)
        lease.drop(old)
    try:
        yield from _try_workers(lease, [i for i in range(lease.size) if i not in call.suspended])
    except FarmError as error:
        if isinstance(error, LeaseLost) or call.persistent:
            raise
        return lease.fail(call, error)  # no worker has the call, so it can fail for good
    if call.suspended:
        lease.plan_continuation(call)  # this worker is new, so they need no successor
    return lease.fire(Event.BUILT)


def _try_workers(lease: Lease, indices: list[int]) -> Procedure[None]:
    failures = failed_replays = 0
    for attempt in range(1, _CRASHES_PER_CALL + 1):
        replaying = False
        try:
            yield from _restart(lease)
            replaying = True
            return (yield from _restore(lease, indices))
        except (Crashed, EnvError) as error:
            failure = error.to_error(lease.where()) if isinstance(error, Crashed) else error
            blame = not isinstance(error, Crashed) or error.died
        log.warning("Attempt %d to rebuild failed. %s", attempt, failure)
        failures, failed_replays = failures + blame, failed_replays + (blame and replaying)
        if failures == _START_ATTEMPTS:
            break
        if failed_replays == 2 and lease.journal.checkpoints:
            log.warning("%s: the replay has failed twice, so its episodes end.", lease.where())
            lease.journal.forget(indices)
        yield Sleep(0.1 * 2**failures)
    raise EnvCrashed(f"The env failed to start {attempt} times in a row. Last: {failure}")


def _restart(lease: Lease) -> Procedure[None]:
    while True:
        old = lease.streams[0]
        yield from connecting.disconnect(old)
        new = lease.switch(*(yield Replace(old.farm, old.grant, old.released, lease.options.acquire_timeout)))
        try:
            yield from _build(lease, vacant=True)
            return
        except LACKING as error:
            if not (yield PassOver(new.farm, error)):
                raise
        yield from connecting.release(new, lease.request(Op.CLOSE))


def _restore(lease: Lease, indices: list[int]) -> Procedure[None]:
    journal, stream = lease.journal, lease.streams[0]
    saved = {index: journal.checkpoints[index] for index in indices if index in journal.checkpoints}
    same, combined = set[int](), max if stream.hears_progress else sum
    if saved:
        request = lease.request(Op.RESTORE, {index: state for index, (_, state) in saved.items()})
        _, notes = yield from connecting.exchange(stream, request, stream.timeout * len(saved))
        starts, entries = {index: first for index, (first, _) in saved.items()}, list(journal.entries)
        for at in range(0, len(entries), _REPLAY_CHUNK):
            frames, seconds, _ = zip(*entries[at : at + _REPLAY_CHUNK], strict=True)
            request = lease.request(Op.REPLAY, starts, [(f.number, f.op, *f.message) for f in frames])
            _, notes = yield from connecting.exchange(stream, request, combined(seconds))
        pairs = enumerate(zip(notes.digests if notes else (), journal.digests, strict=False))
        same = saved.keys() & {index for index, (replayed, seen) in pairs if replayed == seen}
    for index in saved.keys() - same:
        log.warning("%s: the replay differs from what was seen, so its episode ends.", lease.where(index))
    if lost := [index for index in indices if index not in same]:
        journal.forget(lost)
        lease.forget_changed_spaces()
        seen, space = lease.last_seen, lease.as_built.observation_space
        each = {index: (lease.attributes.get(index, {}), seen and seen.of(index, space)) for index in lost}
        yield from _ask(lease, stream.timeout, Op.LOSE, each)


def _build(lease: Lease, *, vacant: bool) -> Procedure[Description]:
    stream = lease.streams[0]
    build = replace(lease.build, vacant=vacant, timeout=stream.start_timeout)
    seconds = stream.start_timeout * lease.size + (0 if stream.hears_progress else stream.grant.call_timeout)
    return (yield from _describe(lease, seconds, Op.BUILD, fields(build)))


def _ask(lease: Lease, seconds: float, op: int, *args: Any) -> Procedure[list[Any]]:
    """The results of a request to the newest worker. Raises if an env did."""
    request = lease.request(op, *args)
    results, notes = yield from connecting.exchange(lease.streams[0], request, seconds)
    if notes and (errors := lease.note(notes, request.number)):
        raise errors[0]
    return results


def _describe(lease: Lease, seconds: float, op: int, *args: Any) -> Procedure[Description]:
    return parse(next(iter((yield from _ask(lease, seconds, op, *args))), None), Description)


PROCEDURES: dict[State, Callable[[Lease, Call], Procedure[None]]] = {
    State.RECONNECTING: _reconnect,
    State.MOVING: _move,
    State.REBUILDING: _rebuild,
}
