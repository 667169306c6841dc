"""Where a new stream shakes hands and shows its lease's id. Nothing here waits for a peer.

So a stream that is slow, silent or wrong does not delay the holder's steps.
"""

from __future__ import annotations

import contextlib
import hmac
import math
import selectors
import socket
from time import monotonic
from typing import NamedTuple

from farm.worker.process import control_socket
from farm.worker.process.control_socket import Command
from farm.worker.process.token_files import Token
from farm_client.protocol import limits
from farm_client.protocol.errors import FarmError, ProtocolError
from farm_client.protocol.messages import Hello, Op, parse
from farm_client.protocol.values import decode, encode
from farm_client.transport.wire import Wire, keep_alive

SILENCE_SECONDS = 50
WRONG_ID = "This lease has ended, or its id is wrong."


class Greeted(NamedTuple):
    """A stream that has shown the whole id of the lease that its ticket was for."""

    wire: Wire
    hello: Hello
    token: Token


class _Pending(NamedTuple):
    lease: str
    token: Token
    deadline: float


def refuse(wire: Wire, reason: str) -> None:
    with contextlib.suppress(OSError):
        wire.send(Op.GOODBYE, 0, encode(reason))
    wire.close()


class Handshakes:
    def __init__(self, control: socket.socket) -> None:
        control.setblocking(False)
        self._control = control
        self._pending: dict[Wire, _Pending] = {}  # oldest first
        self._selector = selectors.DefaultSelector()
        self._selector.register(control, selectors.EVENT_READ)

    def fileno(self) -> int:
        """Readable when `poll` has something to do."""
        return self._selector.fileno()  # type: ignore[attr-defined,no-any-return,unused-ignore]

    def descriptors(self) -> set[int]:
        return {self.fileno(), self._control.fileno(), *(wire.fd for wire in self._pending)}

    def close_in_child(self) -> None:
        """In a forked child. Unregistering would change the parent's selector too."""
        self._control.close()
        self._selector.close()

    def poll(self, *, wait: bool) -> Greeted | Command | None:
        """A stream that is ready, a command that brought no stream, or nothing yet."""
        seconds = (limits.HANDSHAKE_SECONDS / 5 if self._pending else None) if wait else 0
        for key, _ in self._selector.select(seconds):
            if event := self._take_command() if key.data is None else self._read_hello(key.data):
                return event
        for wire, pending in list(self._pending.items()):
            if pending.deadline < monotonic():
                self._drop(wire)
        return None

    def drop_all_of(self, lease: str) -> None:
        for wire, pending in list(self._pending.items()):
            if pending.lease == lease:
                self._drop(wire)

    def _take_command(self) -> Command | None:
        command, sock = control_socket.receive(self._control)
        if command is None or sock is None:
            return command
        try:
            if sock.family != socket.AF_UNIX:
                keep_alive(sock, SILENCE_SECONDS)
            if command.tls:  # the handshake goes on with each read
                sock = command.tls.context().wrap_socket(
                    sock, server_side=True, do_handshake_on_connect=False
                )
        except OSError:
            sock.close()
            return None
        if len(self._pending) >= limits.GREETINGS:
            self._drop(next(iter(self._pending)))
        wire = Wire(sock, limits.HANDSHAKE_BYTES)
        self._pending[wire] = _Pending(command.lease, command.token, monotonic() + limits.HANDSHAKE_SECONDS)
        self._selector.register(wire.fd, selectors.EVENT_READ, wire)
        return None

    def _read_hello(self, wire: Wire) -> Greeted | None:
        if wire not in self._pending:  # dropped a moment ago, to make room for a newer one
            return None
        try:
            if (frame := wire.read()) is None:
                return None
            if frame.op != Op.HELLO:
                raise ProtocolError("A stream must start with a hello.")
            hello = parse(decode(frame.message), Hello)
        except (OSError, FarmError):
            self._drop(wire)
            return None
        if not hmac.compare_digest(hello.lease.encode(errors="replace"), self._pending[wire].lease.encode()):
            refusal = WRONG_ID
        elif not 0 < hello.timeout < math.inf:
            refusal = "The timeout must be a number above 0."
        else:
            # An earlier attempt that was given up must not replace this one when its hello comes late.
            while (oldest := next(iter(self._pending))) is not wire:
                self._drop(oldest)
            wire.admit(hello.compress)
            token = self._pending[wire].token
            return Greeted(self._remove(wire), hello, token)
        refuse(self._remove(wire), refusal)
        return None

    def _remove(self, wire: Wire) -> Wire:
        self._selector.unregister(wire.fd)
        del self._pending[wire]
        return wire

    def _drop(self, wire: Wire) -> None:
        self._remove(wire).close()
