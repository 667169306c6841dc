"""The connection from a holder to one worker. It runs each request once, however often it breaks."""

from __future__ import annotations

import contextlib
import math
import secrets
from dataclasses import dataclass
from time import monotonic
from typing import Any

from farm_client.core.options import Options
from farm_client.farms.connection import Connection, attempts
from farm_client.farms.fleet import Fleet
from farm_client.protocol.columns import MARK
from farm_client.protocol.errors import (
    AuthError,
    EnvCrashed,
    EnvTimeout,
    FarmError,
    FarmUnavailable,
    LeaseLost,
    ProtocolError,
)
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import Crash, Grant, Hello, Op, fields, parse
from farm_client.protocol.replies import Reply, decode_reply
from farm_client.protocol.text import printable, quoted
from farm_client.protocol.values import Message, decode, encode
from farm_client.transport.wire import Wire

# The worker's keeper enforces the deadline, and can tell where the call hung. We wait this much longer.
_SLACK_SECONDS = 0.75
_HELLO_SECONDS = 2.0
_CLOSE_SECONDS = 3.0
NO_DEADLINE = 1e9  # seconds; a farm that grants this cannot end a call, so we do not try to


Layout = tuple[bytes, int, bool]  # a reply's tree, its blob's size, and whether that came compressed


@dataclass(slots=True, eq=False)
class Request:
    op: int
    message: Message
    seconds: float | None = None  # how long it may take, if not the stream's timeout


class Crashed(Exception):
    """The worker is gone. `Lease` decides what the user sees."""

    def __init__(self, crash: Crash) -> None:
        self.crash = crash

    def to_error(self, where: str, remedy: str = "Its log or `farm status` may tell why.") -> EnvCrashed:
        crash = self.crash
        text = f"{where}: worker {printable(crash.worker)} {printable(crash.cause)}. "
        text += "Raise call_timeout if it is only slow. " if crash.timed_out else ""
        text += remedy
        if crash.log.strip():
            text += f" The end of its log:\n{quoted(crash.log)}"
        return (EnvTimeout if crash.timed_out else EnvCrashed)(text)


class Stream:
    def __init__(self, fleet: Fleet, farm: Connection, grant: Grant, options: Options) -> None:
        self.farm = farm
        self.grant = grant
        asked = options.call_timeout if grant.call_timeout < NO_DEADLINE else None
        self.timeout = float(asked or grant.call_timeout)
        # Starting is slower than stepping, so a tight call_timeout alone does not end it.
        self.start_timeout = max(self.timeout, float(options.acquire_timeout))
        self.deadline = 0.0
        self.wire: Wire | None = None
        self.broken = True  # the wire, if any, stays open until the next one is: it keeps the lease alive
        self._fleet = fleet
        self._options = options
        self._ticket = grant.ticket
        self._holder = secrets.token_hex(8)
        self._greeted = False
        self.number = 0
        self.request: Request | None = None
        self.reply: Reply | None = None
        self.layout: Layout | None = None  # of the last flat batch polled
        self.lost: LeaseLost | None = None
        farm.streams.add(self)

    def send(self, request: Request) -> None:
        """Never blocks or fails: `exchange` mends what went wrong."""
        was_broken, self.broken = self.broken, True
        self.number += 1
        self.reply = None
        self.request = request
        self.deadline = monotonic() + (request.seconds or self.timeout)
        if not was_broken and self.wire:
            try:
                self.wire.send(request.op, self.number, request.message)
            except OSError:
                return
            self.broken = False

    def exchange(self, request: Request) -> Reply:
        """The reply to `request`, which is sent unless it has been. Safe to repeat after an interrupt."""
        if request is not self.request:
            self.send(request)
        give_up = 0.0
        while self.reply is None:
            if self.lost:
                raise LeaseLost(*self.lost.args)
            if self.broken:
                patience = max(self._options.acquire_timeout, 2 * _HELLO_SECONDS)
                give_up = give_up or max(self.deadline, monotonic()) + patience
                self._reconnect(request, give_up)
            self._receive()
        return self.reply

    def awaits(self, request: Request) -> bool:
        """Whether the reply to `request` is what comes next on the wire."""
        return request is self.request and self.reply is None and not self.broken

    def poll(self, request: Request) -> Reply | None:
        """The reply to an awaited `request`, if all of it has come."""
        if not (self.awaits(request) and self.wire):
            return None
        self.broken = True
        try:
            frame = self.wire.read()
        except OSError:
            return None
        if frame:
            self._take(frame, self.wire)
            tree, blob = frame.message
            self.layout = (bytes(tree), len(blob), self.wire.reader.compressed) if tree[:2] == MARK else None
        self.broken = False
        return self.reply

    def call(self, op: int, *args: Any, seconds: float | None = None) -> Reply:
        return self.exchange(Request(op, encode(args), seconds))

    def close(self, *, in_use: bool = False) -> None:
        """Gives the worker back, within seconds. `in_use` says that another thread waits on the wire."""
        deadline = monotonic() + _CLOSE_SECONDS
        self.farm.streams.discard(self)
        if not in_use:
            self._read_goodbye()
        if self.lost:  # after a takeover the lease is another holder's
            return
        self.lost = LeaseLost("This env is closed. Make a new one.")
        if self.wire and in_use:
            self.wire.interrupt()
        else:
            if self.wire and not self.broken and self.reply is not None:
                with contextlib.suppress(OSError, FarmError):
                    self.wire.send(Op.CLOSE, self.number + 1, encode(()))
                    self.wire.receive(deadline)
            self.drop()
        with contextlib.suppress(FarmError):
            until = self._fleet.patience(self.farm, max(deadline - monotonic(), 0))
            self.farm.insist("leave", until, id=self.grant.lease, worker=self.grant.worker)

    def drop(self) -> None:
        self.broken = True
        self.farm.streams.discard(self)
        if self.wire:
            self.wire.close()

    def _receive(self) -> None:
        wire = self.wire
        assert wire
        self.broken = True
        try:
            frame = wire.receive(max(self.deadline, monotonic()) + _SLACK_SECONDS)
        except OSError:
            return
        except BaseException:
            self.broken = not wire.waiting  # Ctrl-C nearly always lands in the wait, and tears nothing
            raise
        if frame:
            self._take(frame, wire)

    def _take(self, frame: Frame, wire: Wire) -> None:
        if frame.op != Op.REPLY or frame.number != self.number:
            raise self._unexpected(frame.op, frame.message)
        self.reply = decode_reply(frame.message, wire.reader.keep)
        self.broken = False

    def _unexpected(self, op: int, message: Message) -> FarmError:
        if op != Op.GOODBYE:
            return ProtocolError(f"Farm {self.farm.name} answered another call than was made.")
        reason = printable(str(decode(message)))
        self.lost = LeaseLost(f"Farm {self.farm.name}: {reason} Make a new env.")
        self.drop()
        return self.lost

    def _reconnect(self, request: Request, give_up: float) -> None:
        seconds = request.seconds or self.timeout
        overdue = self._greeted and monotonic() >= self.deadline
        patience = self._fleet.patience(self.farm, 0 if overdue else self._options.acquire_timeout)
        problem = FarmUnavailable(f"The stream to farm {self.farm.name} keeps breaking. Check the network.")
        self._read_goodbye()
        for _ in attempts(give_up) if monotonic() < give_up else ():
            try:
                wire = self._greet(self._ticket or self._ask("connect").ticket)
                wire.send(request.op, self.number, request.message)
            except OSError:
                continue
            except AuthError:
                if not self._greeted or self._fleet.alone() is self.farm:
                    raise
                break  # another box has taken its address
            except FarmUnavailable as error:
                problem = error
                if monotonic() > min(patience, self._fleet.patience(self.farm, math.inf)):
                    break
            else:
                self.deadline = monotonic() + seconds  # the request may only now have reached the worker
                self.broken = False
                return
        if overdue:
            cause = f"gave no answer within {seconds:g} s, nor does its daemon"
            raise Crashed(Crash(self.grant.worker, self.grant.env, cause, timed_out=True))
        if self._fleet.alone() is not self.farm:
            raise Crashed(Crash(self.grant.worker, self.grant.env, "is out of reach, like its whole farm"))
        raise problem

    def _read_goodbye(self) -> None:
        """The worker may have said why it hung up, before a send of ours failed."""
        with contextlib.suppress(OSError, FarmError):
            while self.wire and self.wire.socket.fileno() >= 0 and (frame := self.wire.read()):
                self.broken = True  # a reply that we pass over here must be sent again
                if frame.op == Op.GOODBYE:
                    self._unexpected(frame.op, frame.message)

    def _ask(self, method: str) -> Grant:
        if self.lost:
            raise LeaseLost(*self.lost.args)
        grant = parse(self.farm.call(method, id=self.grant.lease, worker=self.grant.worker), Grant)
        if grant.crash:
            raise Crashed(grant.crash)
        return grant

    def _greet(self, ticket: str) -> Wire:
        self._ticket = ""
        if self._greeted:  # a busy worker answers when its call has ended
            deadline = max(self.deadline + _SLACK_SECONDS, monotonic() + _HELLO_SECONDS)
        else:
            deadline = monotonic() + max(self.start_timeout, self.grant.call_timeout)
        hello = Hello(self.grant.lease, self._holder, self._greeted, self.timeout, self._options.compress)
        sock = self.farm.open(ticket)
        try:
            wire = Wire(self.farm.secure(sock, deadline))
            previous, self.wire, self.layout = self.wire, wire, None
            wire.send(Op.HELLO, 0, encode(fields(hello)))
            frame = wire.receive(deadline)
        except TimeoutError:
            frame = None
        except BaseException:
            sock.close()
            raise
        if frame is None:
            if monotonic() >= deadline:
                self._ask("expire")  # frozen between calls, where its keeper sees no deadline
            raise TimeoutError
        if frame.op != Op.HELLO:
            raise self._unexpected(frame.op, frame.message)
        self._greeted = True
        if previous:
            previous.close()
        return wire
