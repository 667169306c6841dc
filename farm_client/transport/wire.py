"""Frames over one socket. Both ends of a stream use it."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import ssl
import weakref
from collections.abc import Callable
from time import monotonic, perf_counter
from typing import Any

from farm_client.protocol.compression import Compress
from farm_client.protocol.frames import Frame, FrameReader, FrameWriter, Outgoing
from farm_client.protocol.values import Buffer

Events = list[tuple[int, int]]
Wait = Callable[[Any, float], Events]  # takes a poller and a deadline

NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
READ, WRITE = 1, 4  # POLLIN and POLLOUT
_LONGEST_SLEEP = 3600.0  # poll() refuses a timeout of weeks
_MOST_BUFFERS = 256  # in one sendmsg
_SPIN_SECONDS = 0.001
_POLLS_PER_YIELD = range(8)
_yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: None)
_open_wires: weakref.WeakSet[Wire] = weakref.WeakSet()


class _Select:
    """As much of `select.poll` as we use, for Windows."""

    def __init__(self) -> None:
        self._events: dict[int, int] = {}

    def register(self, fd: int, events: int) -> None:
        self._events[fd] = events

    def unregister(self, fd: int) -> None:
        del self._events[fd]

    def poll(self, milliseconds: float) -> Events:
        if not self._events:  # which select() refuses there
            return []
        writers = [fd for fd, events in self._events.items() if events & WRITE]
        try:
            readable, writable, _ = select.select(list(self._events), writers, [], milliseconds / 1000)
        except OSError:  # one has been closed, and reading will tell which
            readable, writable = list(self._events), []
        return list((dict.fromkeys(writable, WRITE) | dict.fromkeys(readable, READ)).items())


new_poller: Callable[[], Any] = getattr(select, "poll", _Select)


class Waiter:
    """Waits on sockets. Waking a process costs more than a cheap step, so it spins while waits are short."""

    def __init__(self) -> None:
        self._typical = self._last = 0.0
        self._spins = True

    def wait(self, poller: Any, deadline: float) -> Events:
        events: Events = poller.poll(0) if self._spins else []
        if events:
            return events
        # Now, not after the wait, when the caller is in a hurry.
        self._typical += (min(self._last, 2 * _SPIN_SECONDS) - self._typical) / 8
        self._spins = self._typical < _SPIN_SECONDS / 2
        start = perf_counter()
        events = (self._spins and _spin(poller.poll)) or sleep_on(poller, deadline)
        self._last = perf_counter() - start
        return events


def sleep_on(poller: Any, deadline: float) -> Events:
    """As `Waiter.wait`, for a caller whose spinning might take a worker's core."""
    poll: Callable[[float], Events] = poller.poll
    while (left := deadline - monotonic()) > 0:
        if events := poll(1000 * (left if left < _LONGEST_SLEEP else _LONGEST_SLEEP)):
            return events
    return poll(0)


def _spin(poll: Callable[[float], Events]) -> Events | None:
    until = perf_counter() + _SPIN_SECONDS
    while perf_counter() < until:
        _yield_core()  # whoever shares this core may be the one we wait for
        for _ in _POLLS_PER_YIELD:
            if events := poll(0):
                return events
    return None


class Wire:
    """Raises OSError once the connection is gone."""

    def __init__(self, sock: socket.socket, limit: int | None = None) -> None:
        """Until `admit`, a frame may have at most `limit` bytes."""
        self.socket = sock
        sock.setblocking(False)
        self.fd = sock.fileno()
        self.reader = FrameReader()
        self.reader.limit = limit
        self._tls = sock if isinstance(sock, ssl.SSLSocket) else None
        self._gathers = not self._tls and hasattr(sock, "sendmsg")
        self.writer = FrameWriter(gathers=self._gathers)
        self.sending: list[Buffer] = []
        self.bytes_moved = 0
        self.closed = False
        self.waiting = False  # an exception raised while this is set has torn nothing
        self.wait = Waiter().wait
        self.poller = new_poller()
        self.poller.register(self.fd, READ)
        _open_wires.add(self)

    def admit(self, compress: Compress) -> None:
        """Ends the handshake: frames of any size are read, and ours are compressed as the peer asked."""
        self.reader.limit, self.writer.compressor.mode = None, compress

    def wake_on(self, fd: int) -> None:
        self.poller.register(fd, READ)

    def send(self, op: int, number: int, message: Outgoing) -> None:
        """Never blocks: `receive` sends what does not fit now."""
        self.sending += self.writer.write(op, number, message)
        self._flush()

    def receive(self, deadline: float) -> Frame | None:
        """The next frame, or None at the deadline or when the descriptor given to `wake_on` is readable."""
        if self.reader.end and (frame := self.reader.filled(0)):
            return frame
        while True:
            if self.sending:
                events = self._wait_while_sending(deadline)
            elif self._tls and self._tls.pending():
                events = [(self.fd, READ)]
            else:
                self.waiting = True
                events = self.wait(self.poller, deadline)
                self.waiting = False
            if len(events) != 1 or events[0][0] != self.fd:
                return None
            if frame := self.read():
                return frame

    def read(self) -> Frame | None:
        """The next frame, if all of it has come. Never waits."""
        reader = self.reader
        if self.sending:
            self._flush()
        frame = reader.filled(0) if reader.end else None
        try:
            while frame is None:
                if not (count := self.socket.recv_into(reader.room())):
                    raise ConnectionResetError("the peer closed the connection")
                self.bytes_moved += count
                frame = reader.filled(count)
        except NOT_NOW:
            pass
        return frame

    def close(self) -> None:
        self.closed = True
        self.socket.close()

    def interrupt(self) -> None:
        """Ends the connection, and with it another thread's wait."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def _wait_while_sending(self, deadline: float) -> Events:
        self.poller.register(self.fd, READ | WRITE)
        try:
            return self.wait(self.poller, deadline)
        finally:
            self.poller.register(self.fd, READ)

    def _flush(self) -> None:
        sending, sock = self.sending, self.socket
        try:
            while sending:
                several = len(sending) > 1 and self._gathers
                sent = sock.sendmsg(sending[:_MOST_BUFFERS]) if several else sock.send(sending[0])
                self.bytes_moved += sent
                if sent == sum(map(len, sending)):
                    sending.clear()
                    return
                while sent >= len(sending[0]):
                    sent -= len(sending.pop(0))
                sending[0] = memoryview(sending[0])[sent:]
        except NOT_NOW:
            pass

    def __del__(self) -> None:
        self.close()


def keep_alive(sock: socket.socket, seconds: int) -> None:
    """Sends small messages at once, and finds a vanished host within about `seconds` of silence."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probes = {"KEEPIDLE": seconds // 2, "KEEPALIVE": seconds // 2, "KEEPINTVL": seconds // 10, "KEEPCNT": 5}
    for name, value in probes.items():
        if option := getattr(socket, f"TCP_{name}", None):
            sock.setsockopt(socket.IPPROTO_TCP, option, max(1, value))


def _keep_freed_memory() -> None:
    """Spares each step the page faults of fresh observation buffers, which cost more than copying them.

    glibc returns large blocks to the kernel at once, until it has seen a still larger one freed.
    """
    bytes(16 << 20)


def _close_inherited() -> None:
    # A forked child's copy of a socket would hide its parent's death from the peer.
    for wire in list(_open_wires):
        wire.close()


_keep_freed_memory()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
