"""Procedures that make a lease live again: after a broken stream, a crash, a restore, a restart or a move."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from farm_client.core import acquiring, workers
from farm_client.core.bringing_up import MOST_CRASHES, START_ATTEMPTS, bring_up
from farm_client.core.calls import Call
from farm_client.core.effects import NOW, Procedure
from farm_client.core.lease import Lease
from farm_client.core.states import Event, State
from farm_client.core.stream import SLACK_SECONDS, Crashed
from farm_client.protocol.errors import FarmError, LeaseLost
from farm_client.protocol.messages import RESETS, STEPS, Op
from farm_client.protocol.text import printable

log = logging.getLogger("farm_client")

_AFRESH = " An env that is not replayed is built anew, and keeps only the attributes that you set."


def recover(lease: Lease, call: Call) -> Procedure[None]:
    """Makes the lease live again, or else fails `call`, its oldest.

    If this raises, as when no daemon answers, the call stays queued, and recovery can be run anew.
    """
    while lease.needs_procedure and call.results is None:
        with _outcomes(lease, call):
            if call.saved or len(call.restarts) == lease.size:
                yield from _replace_envs(lease, call)
            else:
                yield from _PROCEDURES[lease.state](lease, call)


def hold_reservation(lease: Lease) -> Procedure[None]:
    """While no call waits: shows the farm that the holder lives, so that it keeps the reservation."""
    with _outcomes(lease, None):
        if lease.state is State.RECONNECTING:
            yield from _reconnect(lease, None)
        else:
            yield from workers.ask_for_ticket(lease.streams[0], 0)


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
            yield from workers.connect(stream)
    lease.fire(Event.CONNECTED)


def _rebuild(lease: Lease, call: Call) -> Procedure[None]:
    if (crashed := lease.take_unreported()) and _report(lease, call, crashed):
        return
    lease.journal.drop_snapshots(call.suspended)
    try:
        yield from bring_up(lease, suspended=call.suspended)
    except FarmError as error:
        if isinstance(error, LeaseLost) or call.persistent:
            raise
        lease.fail(call, error)  # no worker has the call, so it can fail for good
    lease.move(call)  # the newest worker is a new one, so suspended envs need no successor


def _replace_envs(lease: Lease, call: Call) -> Procedure[None]:
    """For a restore or a restart.

    If the farm refuses, the envs stay as they were. Once their worker is gone, a failure loses them.
    """
    worker = lease.streams[0]
    try:
        yield from bring_up(lease, call.saved, restart=not call.saved)
    except LeaseLost:
        raise
    except FarmError as error:
        if lease.streams[0] is worker:
            lease.disconnect()  # if the daemon did act and its answer was lost, reconnecting tells
        else:
            lease.journal.forget(range(lease.size))
            verb = "Restore" if call.saved else "Restart"
            error.add_remark(f"The env's earlier state is gone too. {verb} again, or reset.")
        return lease.fail(call, error)
    return call.note_done_by_procedure()


def _restart_some(lease: Lease, call: Call) -> Procedure[None]:
    """Those of a packed worker. They get a new one, and the others go on where they are."""
    lease.fire(Event.SUSPENDED)
    chosen, newest = sorted(call.restarts), lease.streams[0]
    try:
        new = lease.switch(*(yield from acquiring.replacement(lease, newest, "split", None)), overlap=True)
        yield from workers.build(lease, vacant=True, anew=True)
        lease.journal.forget(chosen)
        each = {index: (lease.attributes.get(index, {}), None) for index in chosen}
        yield from workers.ask(lease, new.timeout, Op.LOSE, each, "", False)
    except LeaseLost:
        raise
    except (FarmError, Crashed) as error:
        failure = error.to_error(lease.where()) if isinstance(error, Crashed) else error
        failure.add_remark(
            "The envs are as they were. A restart of some that are packed with others takes one more worker: "
            "restart all of that worker's, or set envs_per_worker=1."
        )
        if lease.streams[0] is not newest:
            yield from workers.close_one(lease, lease.streams[0])
        call.note_crash(lease.size, blame=isinstance(error, Crashed) and error.died)
        if isinstance(error, FarmError) or call.blamed >= START_ATTEMPTS or call.crashes >= MOST_CRASHES:
            lease.fail(call, failure)  # or else it is tried again
    else:
        for old in lease.streams[1:]:
            request = lease.request(Op.DROP, chosen)
            if notes := (yield from workers.exchange(old, request, old.timeout))[1]:
                lease.note(notes, request.number)
        lease.hand_to_newest(chosen)
        for old in lease.emptied():
            yield from workers.close_one(lease, old)
            with contextlib.suppress(Crashed, FarmError):  # the next call will find that out
                yield from workers.end_other_snapshots(lease)
        call.note_done_by_procedure()
    lease.fire(Event.MOVED)


def _move(lease: Lease, call: Call) -> Procedure[None]:
    """Gives the suspended envs a successor if one can be had. Otherwise they go on where they are."""
    began, worker = (yield NOW), lease.streams[0]
    if lease.wants_successor(call, began) and not (yield from _start_successor(lease, call)):
        now = yield NOW  # ask again at a later reset, but spend little of the run on asking
        lease.postpone_moving(now + max(10 * (now - began), 0.05))
    lease.move(call)
    for old in (emptied := lease.emptied()):
        yield from workers.close_one(lease, old)
    if emptied or worker not in lease.streams:
        with contextlib.suppress(Crashed, FarmError):  # the call will find that out
            yield from workers.end_other_snapshots(lease)
    lease.fire(Event.MOVED)


def _start_successor(lease: Lease, call: Call) -> Procedure[bool]:
    old = lease.streams[0]
    if not (granted := (yield from acquiring.successor(lease))):
        return False
    overlap = lease.size > 1 or granted[0] is not old.farm
    new = lease.switch(*granted, overlap=overlap)
    if not overlap:
        yield from workers.await_close(lease, old, SLACK_SECONDS)
    lease.reseed()
    try:
        exact = (yield from workers.build(lease, vacant=True)).exact
    except (FarmError, Crashed) as error:
        if isinstance(error, LeaseLost):
            raise
        failure = error.to_error(lease.where()) if isinstance(error, Crashed) else error
        log.warning("A successor could not build the env. %s", failure)
        if not overlap:
            raise Crashed(new, "could not build the env") from None
        if new.farm is not old.farm:
            yield from lease.fleet.pass_over(new.farm, failure, lease.need)
        yield from workers.close_one(lease, new)  # the envs are still whole where they were
        return False
    lease.forget_changed_spaces()
    lease.journal.drop_snapshots(call.suspended)
    if not exact:
        lease.warn_once(
            "moved to a new worker at a reset. Its np_random and the attributes that you set came along; "
            "whatever else it or its wrappers keep across episodes starts afresh."
        )
    return True


def _apply_on_crash(lease: Lease, call: Call | None, crashed: Crashed) -> None:
    """Decides whether the call fails, and which episodes are given up so that it cannot crash for ever."""
    stream, journal = crashed.stream, lease.journal
    lease.crashed(call, printable(crashed.crash.cause), blame=stream.waiting and crashed.died)
    culprit = _culprit(lease, crashed)
    running = set(range(lease.size)) - set(call.suspended if call else ())
    if not (call or lease.options.recovers):
        return lease.keep_for_next_call(crashed)
    if call:
        if call.blamed > 1 and journal.fall_back():
            call.discount_crash()  # it may have come from a leak, which the next replay sheds
        # A step gets two more tries than other calls, since giving up episodes (below) may save it.
        hopeless = call.blamed >= (4 if call.op in STEPS else 2) or call.crashes >= MOST_CRASHES
        if hopeless or (running and not lease.options.recovers):
            _report(lease, call, crashed)
            return None
        if call.blamed > 1:  # first give up the episode of the env that was stepping, then all
            journal.forget([culprit] if call.blamed == 2 and culprit is not None else range(lease.size))
    lost = sorted((lease.first or 0) + index for index in running - journal.bases.keys())
    if not lost:
        outlook = "A new worker replays its episodes." if running else "A new worker runs its next reset."
    elif len(lost) == len(running):
        outlook = "Its episodes end, and a new worker takes over." + _AFRESH
    else:
        outlook = f"The episodes of envs {lost} end, and a new worker replays the others." + _AFRESH
    return log.warning("%s", crashed.to_error(lease.where(culprit), outlook))


def _report(lease: Lease, call: Call, crashed: Crashed) -> bool:
    """Fails the call, unless it is a reset of an env that only lay unused. True if it has failed."""
    if crashed.crash.taken_back and call.op in RESETS:
        lease.warn_once(f"has a new worker, since its last one {lease.cause}." + _AFRESH)
        return False
    where = lease.where(_culprit(lease, crashed))
    log.warning("%s", error := crashed.to_error(where, "The next reset starts a new worker." + _AFRESH))
    lease.fail(call, error)
    return True


def _culprit(lease: Lease, crashed: Crashed) -> int | None:
    return crashed.crash.index if crashed.crash.index in range(lease.size) else None


_PROCEDURES: dict[State, Callable[[Lease, Call], Procedure[None]]] = {
    State.LIVE: _restart_some,  # nothing else is left that a live lease needs a procedure for
    State.RECONNECTING: _reconnect,
    State.MOVING: _move,
    State.REBUILDING: _rebuild,
}
