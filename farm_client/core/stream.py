"""A lease's stream to one worker: the request in flight, its deadline and its reply.

A stream outlives its connections. A worker keeps its last two replies, and answers a request number that it
has seen with its reply. So sending a request again on a new connection never runs it twice.
"""

import itertools
import secrets
import zlib
from collections.abc import Sequence
from typing import Any

from farm_client.core.fleet import Farm
from farm_client.core.options import Options
from farm_client.protocol.errors import EnvCrashed, EnvTimeout, LeaseLost, ProtocolError
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import Crash, Grant, Hello, Notes, Op, fields
from farm_client.protocol.replies import Reply, decode_reply
from farm_client.protocol.text import printable, quoted
from farm_client.protocol.values import decode, encode

# The worker's keeper enforces a deadline, and can tell where the call hung. We wait this much longer.
SLACK_SECONDS = 0.75
_EARLY_SECONDS = 0.25  # our last look at a connection comes up to this long before the keeper ends it
NO_DEADLINE = 1e9  # seconds; a farm that grants this cannot end a call, so we do not try to


class Stream:
    def __init__(self, farm: Farm, grant: Grant, options: Options, recipes: Sequence[bytes] = ()) -> None:
        self._recipes = zlib.crc32(b"".join(recipes))
        self.farm, self.grant, self.options = farm, grant, options
        asked = options.call_timeout if grant.call_timeout < NO_DEADLINE else None
        self.timeout = float(asked or grant.call_timeout)
        # Starting is slower than stepping, so a tight call_timeout alone does not end it.
        self.start_timeout = max(self.timeout, float(options.acquire_timeout))
        self.connection: Any = None  # None until the worker has first greeted us
        self.connected = False  # nothing that was sent or received on `connection` has been lost
        self.released = False  # the worker is no longer ours to give back
        self.request: Any = None  # the frame whose reply is awaited, or came last
        self.number = 0  # of that request
        self.reply: Reply | None = None  # to that request
        self.closing: Reply | None = None  # the last word of a worker that was stopped for a move
        self.seconds = self.deadline = 0.0
        self.sent = 0  # the highest number that went out on this connection, or was answered
        self._overdue_since = self._give_up = 0.0
        self._ticket, self._holder = grant.ticket, secrets.token_hex(8)

    @property
    def waiting(self) -> bool:
        return self.request is not None and self.reply is None

    @property
    def idle(self) -> bool:
        return self.connected and not self.waiting and self.sent <= self.number

    @property
    def overdue(self) -> bool:
        """We have seen the connection whole and silent at the deadline. An earlier break proves nothing."""
        return self.waiting and self._overdue_since > self.deadline - _EARLY_SECONDS

    def begin(self, request: Frame, seconds: float, now: float) -> bool:
        """Makes `request` the one in flight, unless it is. True if the caller must now send it."""
        if (number := request.number) != self.number:
            self.seconds, self.deadline, self._give_up = seconds, now + seconds, 0.0
            self.reply, self.request, self.number = None, request, number
        if self.sent >= number or not self.connected:
            return False
        self.deadline, self.sent = now + seconds, number
        return True

    def send_ahead(self, number: int) -> bool:
        """True if the caller must now send the request that follows the one in flight."""
        if unsent := self.connected and self.waiting and self.number <= self.sent < number:
            self.sent = number
        return unsent

    def read(self, frame: Frame, now: float) -> bool:
        """Takes in a frame from the worker. True if it was the reply."""
        if frame.op == Op.REPLY and frame.number == self.number and self.reply is None and self.request:
            self.reply = decode_reply(frame.message)
            return True
        if frame.op == Op.WORKING and self.request:  # another part has begun, such as the next env's reset
            self.deadline = max(self.deadline, now + max(self.timeout, self.seconds))
            return False
        if frame.op == Op.REPLY and self.number < frame.number == self.sent:  # only as the lease closes
            return False
        if frame.op == Op.CLOSE:
            self.closing = decode_reply(frame.message)
            return False
        if frame.op == Op.GOODBYE:
            self.release()
            raise LeaseLost(f"Farm {self.farm.name}: {printable(str(decode(frame.message)))} Make a new env.")
        raise ProtocolError(f"Farm {self.farm.name} answered another call than was made.")

    def check_deadline(self, polled: float) -> None:
        """A silent connection counts as broken. `polled` is when the driver last looked for the reply."""
        listening = self.connected and self.waiting and self.sent >= self.number
        if listening and polled > self.deadline - _EARLY_SECONDS:
            if not self.overdue:  # the slack starts now, since a long reply may have waited for us to read
                self._overdue_since = polled
            elif polled > self._overdue_since + _EARLY_SECONDS + SLACK_SECONDS:
                self.connected = False

    def disconnect(self) -> None:
        self.connected = False

    def release(self) -> None:
        self.connected, self.released = False, True

    def take_ticket(self) -> str:
        """The grant's ticket, which is good once."""
        ticket, self._ticket = self._ticket, ""
        return ticket

    def hello(self) -> Frame:
        resume = self.connection is not None
        compress, set_up = self.options.compress, self.options.set_up
        hello = Hello(self.grant.lease, self._holder, resume, self.timeout, compress, set_up, self._recipes)
        return Frame(Op.HELLO, 0, encode(fields(hello)))

    def connect(self, connection: Any) -> None:
        self.connection, self.sent, self.connected = connection, self.number - self.waiting, True

    def give_up_at(self, proposed: float) -> float:
        """When to stop reconnecting. The first time proposed for a request holds until `give_up`."""
        self._give_up = (self.waiting and self._give_up) or proposed
        return self._give_up

    def give_up(self) -> None:
        self._give_up = 0.0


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


def merged_reply(streams: list[Stream]) -> Reply:
    """While envs move, each worker answers for those that it holds."""
    replies: list[Any] = [stream.reply for stream in streams]
    each = [notes for _, notes in replies if notes]
    entries = [notes.entry for notes in each if notes.entry]
    digests = zip(*(notes.digests for notes in each if notes.digests), strict=False)
    merged = Notes(
        digests=[next((digest for digest in own if digest is not None), None) for own in digests],
        entry=(entries[0][0], [record for _, records in entries for record in records]) if entries else None,
    )
    for notes, name in itertools.product(each, {*Notes.__struct_fields__} - {"digests", "entry"}):
        whole = getattr(merged, name)
        (whole.update if isinstance(whole, dict) else whole.extend)(getattr(notes, name))
    return [result for results, _ in replies for result in results], merged
