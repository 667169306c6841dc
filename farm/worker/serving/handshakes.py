"""Where a new stream shakes hands and shows its lease's id. Nothing here waits for a peer.

So a stream that is slow, silent or wrong costs the running one no more than a glance.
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
from farm_client.protocol import limits
from farm_client.protocol.errors import FarmError, ProtocolError
from farm_client.protocol.messages import Hello, Op, parse
from farm_client.protocol.values import decode, encode
from farm_client.transport.wire import Wire, keep_alive

SILENCE_SECONDS = 50
WRONG_ID = "This lease has ended, or its id is wrong."


class Arrival(NamedTuple):
    """A stream that has shown the whole id of the lease that its ticket was for."""

    wire: Wire
    hello: Hello


class _Guest(NamedTuple):
    lease: str
    deadline: float


def turn_away(wire: Wire, reason: str) -> None:
    with contextlib.suppress(OSError):
        wire.send(Op.GOODBYE, 0, encode(reason))
    wire.close()


class Lobby:
    def __init__(self, entrance: socket.socket) -> None:
        entrance.setblocking(False)
        self._entrance = entrance
        self._guests: dict[Wire, _Guest] = {}  # oldest first
        self._selector = selectors.DefaultSelector()
        self._selector.register(entrance, selectors.EVENT_READ)

    def fileno(self) -> int:
        """Readable when `attend` has something to do."""
        return self._selector.fileno()  # type: ignore[attr-defined,no-any-return,unused-ignore]

    def attend(self, *, wait: bool) -> Arrival | Command | None:
        """A stream that is ready, a knock that brought none, or nothing yet."""
        seconds = (limits.HANDSHAKE_SECONDS / 5 if self._guests else None) if wait else 0
        for key, _ in self._selector.select(seconds):
            if news := self._answer_door() if key.data is None else self._hear(key.data):
                return news
        for wire, guest in list(self._guests.items()):
            if guest.deadline < monotonic():
                self._drop(wire)
        return None

    def dismiss(self, lease: str) -> None:
        for wire, guest in list(self._guests.items()):
            if guest.lease == lease:
                self._drop(wire)

    def _answer_door(self) -> Command | None:
        knock, sock = control_socket.answer(self._entrance) or (None, None)
        if knock is None or sock is None:
            return knock
        try:
            if sock.family != socket.AF_UNIX:
                keep_alive(sock, SILENCE_SECONDS)
            if knock.tls:  # the handshake goes on with each read
                sock = knock.tls.context().wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        except OSError:
            sock.close()
            return None
        if len(self._guests) >= limits.GREETINGS:
            self._drop(next(iter(self._guests)))
        wire = Wire(sock, limits.HANDSHAKE_BYTES)
        self._guests[wire] = _Guest(knock.lease, monotonic() + limits.HANDSHAKE_SECONDS)
        self._selector.register(wire.fd, selectors.EVENT_READ, wire)
        return None

    def _hear(self, wire: Wire) -> Arrival | None:
        if wire not in self._guests:  # it has just had to make room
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
        if not hmac.compare_digest(hello.lease.encode(errors="replace"), self._guests[wire].lease.encode()):
            refusal = WRONG_ID
        elif not 0 < hello.timeout < math.inf:
            refusal = "The timeout must be a number above 0."
        else:
            # An earlier attempt that was given up must not replace this one when its hello comes late.
            while (oldest := next(iter(self._guests))) is not wire:
                self._drop(oldest)
            wire.admit(hello.compress)
            return Arrival(self._let_go(wire), hello)
        turn_away(self._let_go(wire), refusal)
        return None

    def _let_go(self, wire: Wire) -> Wire:
        self._selector.unregister(wire.fd)
        del self._guests[wire]
        return wire

    def _drop(self, wire: Wire) -> None:
        self._let_go(wire).close()
