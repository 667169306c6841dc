"""A worker's loop: it answers one stream at a time, and runs each request once."""

from __future__ import annotations

import contextlib
import socket
import struct
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

from farm.worker.config import Assignment
from farm.worker.process import files, status_block
from farm.worker.process.control_socket import Command
from farm.worker.serving import picture
from farm.worker.serving.handshakes import SILENCE_SECONDS, WRONG_ID, Arrival, Lobby, turn_away
from farm.worker.serving.tenancy import Tenancy
from farm_client.protocol.errors import FarmError
from farm_client.protocol.frames import Frame, Outgoing
from farm_client.protocol.messages import STEPS, Hello, Op
from farm_client.protocol.replies import encode_reply
from farm_client.protocol.values import Message, encode
from farm_client.transport.wire import Wire

CLOSE_SECONDS = 10.0
_NOTHING = encode_reply([])
_TAKEN_OVER = "Another holder has attached to this lease."


class Server:
    def __init__(self, folder: str, entrance: socket.socket, assignment: Assignment) -> None:
        self.page = status_block.open_page(folder)
        self.tenancy = Tenancy(folder, assignment, self.page)
        self.running = True
        self._folder = folder
        self._lobby = Lobby(entrance)
        self._wire: Wire | None = None
        self._hello: Hello | None = None  # the holder's
        self._ended = ""  # the last lease
        self._number = 0
        self._reply: Outgoing = _NOTHING

    def run(self) -> None:
        self._become_idle()
        while self.running:
            wire = self._wire
            try:
                if wire and (frame := wire.receive(monotonic() + 5)):
                    self._answer(wire, frame)
                    continue
                if wire and _has_vanished(wire.socket):
                    raise TimeoutError
            except OSError:
                self._hang_up()
            except FarmError as error:  # a frame that cannot be read, after which no other can
                self._say(Op.GOODBYE, 0, encode(f"{type(error).__name__}: {error}"))
                self._hang_up()
            if self.running:
                self._attend_door()

    def close(self) -> None:
        self._begin(CLOSE_SECONDS)
        self.page[status_block.PHASE] = status_block.CLEARING
        self._hang_up()
        self.tenancy.close()

    def _begin(self, seconds: float) -> None:
        self.page[status_block.ALLOWED_SECONDS] = seconds
        self.page[status_block.DEADLINE] = monotonic() + seconds

    def _answer(self, wire: Wire, frame: Frame) -> None:
        op, number, message = frame
        assert self._hello
        if op == Op.CLOSE:
            self._end(self._hello.lease, Op.REPLY, number, _NOTHING)
        elif number == self._number:
            wire.send(Op.REPLY, number, self._reply)
        elif number > self._number:
            self._run(wire, op, number, self.tenancy.answer, message)

    def _run(self, wire: Wire, op: int, number: int, answer: Callable[..., Outgoing], request: Any) -> None:
        hello, status = self._hello, self.page
        assert hello
        start = monotonic()
        status[status_block.ALLOWED_SECONDS] = hello.timeout
        status[status_block.DEADLINE] = start + hello.timeout
        self._reply, self._number = answer(op, request), number
        status[status_block.QUIET_SINCE] = end = monotonic()
        status[status_block.DEADLINE] = 0
        try:
            wire.send(Op.REPLY, number, self._reply)
        finally:  # this can wait until the holder has its reply
            status[status_block.PLACE] = -1
            if op in STEPS:
                status[status_block.STEP_SECONDS] += end - start

    def _attend_door(self) -> None:
        match self._lobby.attend(wait=self._wire is None):
            case Arrival(wire, hello):
                self._admit(wire, hello)
            case Command("clear", lease, reason) if lease != self._ended:
                self._end(lease, Op.GOODBYE, 0, encode(reason))
            case Command("picture", place=place, reply_fd=int(fd)):
                picture.send(self.tenancy.host, place, socket.socket(fileno=fd))

    def _admit(self, wire: Wire, hello: Hello) -> None:
        """A new stream replaces the old one, whose unread requests are thereby void."""
        same_holder = self._hello is not None and self._hello.holder == hello.holder
        if hello.lease == self._ended or (hello.resume and not same_holder):
            turn_away(wire, WRONG_ID if hello.lease == self._ended else _TAKEN_OVER)
            return
        if not same_holder:
            self._say(Op.GOODBYE, 0, encode(_TAKEN_OVER))
            self._number = 0
        self._hang_up()
        self._hello, self._wire = hello, wire
        wire.wake_on(self._lobby.fileno())
        self.page[status_block.ATTACHED] = 1
        self._say(Op.HELLO, 0, encode({}))

    def _end(self, lease: str, op: int, number: int, last_words: Message) -> None:
        self._lobby.dismiss(lease)
        self._begin(CLOSE_SECONDS)
        if op == Op.GOODBYE:
            self._say(op, number, last_words)
        self.running = self.tenancy.clear(lease) and self.running  # a stop may have come meanwhile
        self._hello, self._ended, self._number, self._reply = None, lease, 0, _NOTHING
        if self.running:
            self.page[status_block.PHASE] = (
                status_block.IDLE
            )  # before the holder hears, so that its next acquire finds us
        if op == Op.REPLY:
            self._say(op, number, last_words)
        self._hang_up()
        if self.running:
            self._become_idle()

    def _become_idle(self) -> None:
        if self.tenancy.warm:
            self.tenancy.prepare(self.tenancy.warm)
        self.page[status_block.PHASE], self.page[status_block.PLACE] = status_block.IDLE, -1
        self.page[status_block.QUIET_SINCE], self.page[status_block.DEADLINE] = monotonic(), 0
        files.ring(self._folder)

    def _say(self, op: int, number: int, message: Message) -> None:
        if self._wire:
            with contextlib.suppress(OSError):
                self._wire.send(op, number, message)

    def _hang_up(self) -> None:
        if self._wire:
            self._wire.close()
            self._wire = None
        self.page[status_block.QUIET_SINCE], self.page[status_block.ATTACHED] = monotonic(), 0


def _has_vanished(sock: socket.socket) -> bool:
    """Keepalive rests while a reply is unacknowledged.

    TCP_USER_TIMEOUT would cover that, but it also ends the stream of a trainer that merely isn't reading.
    """
    if sock.family == socket.AF_UNIX or sys.platform != "linux":
        return False
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 60)
    retransmits, probes, since_last_ack = struct.unpack("2xBB52xI", info)
    return bool((retransmits or probes > 1) and since_last_ack > SILENCE_SECONDS * 1000)
