"""Procedures on one stream: connect it, run a request of our own on it, and give its worker back."""

import contextlib

from farm_client.core.effects import (
    NOW,
    AskTicket,
    Exchange,
    HangUp,
    HasOthers,
    Leave,
    Open,
    Procedure,
    Sleep,
)
from farm_client.core.stream import SLACK_SECONDS, Stream
from farm_client.protocol.errors import AuthError, EnvCrashed, EnvTimeout, FarmError, FarmUnavailable
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import Crash, Grant, Op
from farm_client.protocol.replies import Reply
from farm_client.protocol.text import printable, quoted

_HELLO_SECONDS = 2.0
_CLOSE_SECONDS = 3.0  # for a worker to say that it has begun to close, and for its daemon to answer


class Crashed(Exception):
    """The stream's worker is gone. `on_crash` decides what the user sees."""

    def __init__(self, stream: Stream, crash: Crash | str, *, timed_out: bool = False) -> None:
        """`crash` is the daemon's report, or else what we have seen ourselves."""
        grant, self.stream = stream.grant, stream
        self.crash = Crash(grant.worker, grant.env, crash, timed_out) if isinstance(crash, str) else crash
        # Only a death that the daemon saw has a time. A lost box or a cut link is not the env's fault.
        self.died = self.crash.time > 0

    def to_error(self, where: str, remedy: str = "Its log or `farm status` may tell why.") -> EnvCrashed:
        crash = self.crash
        text = f"{where}: worker {printable(crash.worker)} {printable(crash.cause)}. "
        text += "Raise call_timeout if it is only slow. " if crash.timed_out else ""
        text += remedy
        if crash.log.strip():
            text += f" The end of its log:\n{quoted(self.stream.options.with_own_paths(crash.log))}"
        return (EnvTimeout if crash.timed_out else EnvCrashed)(text)


def exchange(stream: Stream, request: Frame, seconds: float) -> Procedure[Reply]:
    """The reply to `request`, however often the connection breaks."""
    while not (reply := (yield from _try(stream, request, seconds))):
        yield from connect(stream)
    return reply


def connect(stream: Stream) -> Procedure[None]:
    """Gets a new connection, or raises `Crashed` if the worker is dead or must be taken for dead."""
    farm, grant, patience = stream.farm, stream.grant, stream.options.acquire_timeout
    yield from _read_arrived(stream)
    now, overdue = (yield NOW), stream.overdue
    deadline = stream.deadline if stream.waiting else now + stream.timeout
    give_up = stream.give_up_at(max(deadline, now) + max(patience, 2 * _HELLO_SECONDS))
    problem = FarmUnavailable(f"The stream to farm {farm.name} keeps breaking. Check the network.")
    pause, stuck = 0.005, False
    while now < give_up:
        ask = AskTicket(farm, grant, 0 if overdue else min(patience, give_up - now), stuck)
        try:
            ticket = stream.take_ticket() or _ticket(stream, (yield ask))
            stuck = not (yield from _greet(stream, ticket, deadline))
        except OSError:
            stuck = False
        except AuthError:
            if stream.connection is None or not (yield HasOthers(farm)):
                raise
            break  # another box has taken its address
        except FarmUnavailable as error:
            problem = error
            break
        if stream.connected:
            return
        now, pause = (yield Sleep(pause)), min(2 * pause, 0.25)
    stream.give_up()
    if overdue:
        cause = f"gave no answer within {stream.seconds:g} s, nor does its daemon"
        raise Crashed(stream, cause, timed_out=True)
    if (yield HasOthers(farm)):
        raise Crashed(stream, "is out of reach, like its whole farm")
    raise problem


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
        stream.release()
        yield Leave(stream.farm, stream.grant, max(seconds, 0), keep_lease)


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
        connection = yield Open(stream.farm, ticket, deadline)
    except TimeoutError:
        if (yield NOW) < deadline:  # the network's silence, and not the worker's
            raise
        return False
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
