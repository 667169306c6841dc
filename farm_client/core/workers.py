"""Procedures on a lease's workers: connect to one, make requests of our own to it, and give it back."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from farm_client.core.effects import FAILURES, NOW, Exchange, HangUp, Open, Procedure, Sleep, Together, Upload
from farm_client.core.fleet import each, pauses
from farm_client.core.lease import Lease
from farm_client.core.states import State
from farm_client.core.stream import SLACK_SECONDS, Crashed, Stream
from farm_client.protocol.errors import (
    AuthError,
    Closed,
    FarmError,
    FarmUnavailable,
    ProtocolError,
    UnknownEnv,
)
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import Description, Grant, Op, fields, parse
from farm_client.protocol.replies import Reply
from farm_client.protocol.text import printable

T = TypeVar("T")
Versions = Mapping[str, str]  # by a name that starts with a module's

_HELLO_SECONDS = 2.0
_CLOSE_SECONDS = 3.0  # for a worker to say that it has begun to close, and for its daemon to answer
_UPLOADS = 3  # others' uploads may push ours out of the farm's cache before the worker has it


# Requests


def ask(lease: Lease, seconds: float, op: int, *args: Any) -> Procedure[list[Any]]:
    """The results of a request to the newest worker. Raises if an env did."""
    request = lease.request(op, *args)
    results, notes = yield from exchange(lease.streams[0], request, seconds)
    if notes and (errors := lease.note(notes, request.number)):
        raise errors[0]
    return results


def set_up(lease: Lease) -> Procedure[None]:
    """Gives the newest worker the user's code, which is sent only if its farm lacks it."""
    stream, options = lease.streams[0], lease.options
    surroundings = options.surroundings and fields(options.surroundings)
    farm, upload = stream.farm, Upload(stream.farm.daemon, options.code or "", lease.fleet.code)
    for _ in range(_UPLOADS if options.set_up else 0):
        seconds = stream.start_timeout + stream.grant.call_timeout
        if (yield from ask(lease, seconds, Op.SET_UP, options.code, surroundings)) == [True]:
            return
        yield from farm.retry(options.acquire_timeout, lambda: farm.attempt(upload))
    if options.set_up:
        raise ProtocolError(
            f"{lease.where()}: the farm loses py_modules once it has them. Check its state directory."
        )


def build(lease: Lease, *, vacant: bool, anew: bool = False) -> Procedure[Description]:
    yield from set_up(lease)
    stream = lease.streams[0]
    wanted = replace(
        lease.build,
        vacant=vacant,
        anew=anew,
        timeout=stream.start_timeout,
        journal_bytes=lease.journal.limit,
        crash_on=list(lease.options.crash_on),
        fetch=bool(lease.options.fetch_to),
    )
    results = yield from ask(lease, stream.start_timeout * lease.size, Op.BUILD, fields(wanted))
    description = parse(next(iter(results), None), Description)
    yield from _keep_versions(lease, description)
    lease.note_modules(description.modules)
    return description


def end_other_snapshots(lease: Lease) -> Procedure[None]:
    """Those that earlier workers took for a replay, and that are no env's base any more."""
    if lease.build.track:
        yield from ask(lease, lease.streams[0].timeout, Op.KEEP_SNAPSHOTS, sorted(lease.journal.snapshots))


def clashes(found: Versions, wanted: Versions) -> list[str]:
    return [name for name, version in found.items() if wanted.get(name, version) != version]


def version_error(lease: Lease, found: Versions, wanted: Versions) -> UnknownEnv | None:
    if not (names := clashes(found, wanted)[:2]):
        return None
    has, keeps = (printable(" and ".join(f"{name} {one[name]}" for name in names)) for one in (found, wanted))
    return UnknownEnv(
        f"{lease.where()} would run {has}, but this run keeps to {keeps}, since results can differ. "
        "Install that version there and run `farm renew`, or send your own code with py_modules."
    )


def _keep_versions(lease: Lease, built: Description) -> Procedure[None]:
    """After each build. The user's own code may change on the env's own farm, as by `farm renew`."""
    farm, found, wanted = lease.streams[0].farm, built.versions, lease.build.versions
    home = lease.built_on or (lease.state is not State.STARTING and lease.workers[0][0])  # a fork built none
    if clashes(found, wanted) and (farm is home or not (yield from farm.has_others())):
        wanted = {name: wanted[name] for name in wanted if name.partition(" ")[0] not in built.modules}
    if error := version_error(lease, found, wanted):
        raise error
    lease.note_versions(found)


# Connections


def exchange(stream: Stream, request: Frame, seconds: float) -> Procedure[Reply]:
    """The reply to `request`, however often the connection breaks."""
    while not (reply := (yield from _try(stream, request, seconds))):
        yield from connect(stream)
    return reply


def connect(stream: Stream) -> Procedure[None]:
    """Gets a new connection, or raises `Crashed` if the worker is dead or must be taken for dead."""
    farm, patience = stream.farm, stream.options.acquire_timeout
    yield from _read_arrived(stream)
    now, overdue = (yield NOW), stream.overdue
    deadline = stream.deadline if stream.waiting else now + stream.timeout
    give_up = stream.give_up_at(max(deadline, now) + max(patience, 2 * _HELLO_SECONDS))
    problem = FarmUnavailable(f"The stream to farm {farm.name} keeps breaking. Check the network.")
    each_pause, stuck = pauses(), False
    while now < give_up:
        seconds = 0 if overdue else min(patience, give_up - now)
        try:
            ticket = stream.take_ticket() or _ticket(
                stream, (yield from ask_for_ticket(stream, seconds, kill=stuck))
            )
            stuck = not (yield from _greet(stream, ticket, deadline))
        except OSError:
            stuck = False
        except AuthError:
            if stream.connection is None or not (yield from farm.has_others()):
                raise
            break  # another box has taken its address
        except FarmUnavailable as error:
            problem = error
            break
        if stream.connected:
            return
        now = yield Sleep(next(each_pause))
    stream.give_up()
    if overdue:
        cause = f"gave no answer within {stream.seconds:g} s, nor does its daemon"
        raise Crashed(stream, cause, timed_out=True)
    if (yield from farm.has_others()):
        raise Crashed(stream, "is out of reach, like its whole farm")
    raise problem


def ask_for_ticket(stream: Stream, seconds: float, *, kill: bool = False) -> Procedure[Grant]:
    """A grant with a new ticket or the worker's crash. `kill` first ends a worker that is stuck."""
    farm, grant, method = stream.farm, stream.grant, "expire" if kill else "connect"
    answer = yield from farm.retry(seconds, lambda: farm.ask(method, id=grant.lease, worker=grant.worker))
    return parse(answer, Grant)


def disconnect(stream: Stream) -> Procedure[None]:
    stream.disconnect()
    if stream.connection:
        yield HangUp(stream.connection)


def _try(stream: Stream, request: Frame, seconds: float) -> Procedure[Reply | None]:
    """The reply, or None if the connection is down, breaks or stays silent."""
    now = yield NOW
    unsent = request if stream.begin(request, seconds, now) else None
    try:
        with contextlib.suppress(OSError):
            while stream.connected and not stream.reply:
                frame = yield Exchange(stream.connection, unsent, max(stream.deadline, now) + SLACK_SECONDS)
                if frame is None:
                    break
                unsent, now = None, (yield NOW)
                stream.read(frame, now)
        stream.check_deadline((yield NOW))
    finally:
        if not stream.reply:
            stream.disconnect()
    return stream.reply


def _read_arrived(stream: Stream) -> Procedure[None]:
    """Takes in the frames that have come. Raises LeaseLost if the worker has said why it hangs up."""
    while stream.connection:
        try:
            frame = yield Exchange(stream.connection, None, 0)
        except (OSError, FarmError):
            return stream.disconnect()
        if frame is None:
            return
        if stream.connected or frame.op == Op.GOODBYE:
            stream.read(frame, 0)


def _ticket(stream: Stream, grant: Grant) -> str:
    if grant.crash:
        raise Crashed(stream, grant.crash)
    return grant.ticket


def _greet(stream: Stream, ticket: str, call_deadline: float) -> Procedure[bool]:
    """False if the worker stays silent: it may be frozen between two calls, where no deadline runs."""
    now, previous = (yield NOW), stream.connection
    if previous:  # a busy worker answers when its call has ended
        deadline = max(call_deadline + SLACK_SECONDS, now + _HELLO_SECONDS)
    else:
        deadline = now + max(stream.start_timeout, stream.grant.call_timeout)
    try:
        connection = yield Open(stream.farm.daemon, ticket, deadline)
    except TimeoutError:
        if (yield NOW) < deadline:  # the network's silence, and not the worker's
            raise
        return False
    stream.farm.note_ticket_spent(ticket, connection)
    frame = yield Exchange(connection, stream.hello(), deadline)
    if frame is None or frame.op != Op.HELLO:
        yield HangUp(connection)
        if frame:
            stream.read(frame, now)  # raises, with the worker's reason if it gave one
        return False
    stream.connect(connection)
    if previous:  # only now, since an open stream shows the farm that the holder lives
        yield HangUp(previous)
    return True


# Giving workers back


def all_or_none(
    leases: Sequence[Lease], starts: Sequence[Procedure[T]], progress: Callable[[int], None] | None = None
) -> Procedure[list[T]]:
    """Runs each lease's procedure, side by side. If one fails, all the leases are closed."""
    busy: set[Lease] = set()  # a thread may take long to notice that it has been cancelled

    def start(lease: Lease, procedure: Procedure[T]) -> Procedure[T]:
        busy.add(lease)
        try:
            return (yield from procedure)
        except FAILURES:
            yield from close(lease)
            raise
        finally:
            busy.discard(lease)

    try:
        results: list[T] = yield Together([*map(start, leases, starts)], progress=progress)
    except FAILURES:
        yield from each(((abandon if lease in busy else close)(lease) for lease in leases), shielded=True)
        raise
    return results


def close(lease: Lease) -> Procedure[None]:
    """Waits for envs that are closing, and warns if one did not finish."""
    lease.end(Closed())
    for stream in reversed(lease.streams):
        yield from _close_envs(lease, stream)


def _close_envs(lease: Lease, stream: Stream, keep_lease: bool = False) -> Procedure[None]:
    request = lease.request(Op.CLOSE)
    if (reply := (yield from release(stream, request, keep_lease))) or stream.request is request:
        _report_close(lease, stream, reply)


def _report_close(lease: Lease, stream: Stream, reply: Reply | None) -> None:
    if reply is None:
        lease.warn_once(
            "did not report the end of its close(), so files that it writes there may be incomplete. "
            f"`farm logs {stream.grant.worker}` tells why; raise call_timeout if closing is only slow."
        )
    for error in lease.errors_in(reply[1]) if reply and reply[1] else ():
        lease.warn_once(f"failed to close. {error}")


def await_close(lease: Lease, stream: Stream, seconds: float = 0) -> Procedure[None]:
    """Disconnects from a worker that the farm has replaced, and warns if its env did not finish closing."""
    deadline = (yield NOW) + seconds
    with contextlib.suppress(OSError, FarmError):
        while stream.connected and seconds and (frame := (yield Exchange(stream.connection, None, deadline))):
            stream.read(frame, 0)
    yield from disconnect(stream)
    if last := stream.closing:
        _report_close(lease, stream, last if last[0] == [True] else None)


def abandon(lease: Lease) -> Procedure[None]:
    """As `close`, for a lease whose connections another procedure is using."""
    lease.end(Closed())
    for stream in reversed(lease.streams):
        yield from leave(stream)


def close_one(lease: Lease, stream: Stream) -> Procedure[None]:
    """Gives back one of several workers."""
    shares_id = sum(other.grant.lease == stream.grant.lease for other in lease.streams) > 1
    yield from _close_envs(lease, stream, keep_lease=shares_id)
    lease.drop(stream)


def release(stream: Stream, close: Frame, keep_lease: bool = False) -> Procedure[Reply | None]:
    """Gives the worker back. An idle one is first sent `close`, and its reply is returned if one comes."""
    start, reply = (yield NOW), None
    with contextlib.suppress(FarmError):
        yield from _read_arrived(stream)
        if stream.idle:
            reply = yield from _try(stream, close, _CLOSE_SECONDS)
    yield from disconnect(stream)
    yield from leave(stream, start + _CLOSE_SECONDS - (yield NOW), keep_lease)
    return reply


def leave(stream: Stream, seconds: float = _CLOSE_SECONDS, keep_lease: bool = False) -> Procedure[None]:
    if not stream.released:  # after a take-over the lease is another holder's
        stream.disconnect()
        which = {"id": stream.grant.lease, "worker": stream.grant.worker, "keep_lease": keep_lease}
        with contextlib.suppress(FarmError):  # the farm frees it after its grace time
            yield from stream.farm.tell("leave", max(seconds, 0), **which)
        stream.release()  # only now, so that a second close after Ctrl-C tells the farm before it returns
