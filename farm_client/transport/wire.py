"""Frames over one socket. Both ends of a stream use it."""

from __future__ import annotations

import os
import socket
import ssl
import weakref

from farm_client.protocol.compression import Compress
from farm_client.protocol.frames import Frame, FrameReader, FrameWriter, Outgoing
from farm_client.protocol.values import Buffer
from farm_client.transport.polling import READ, WRITE, Waiter, new_poller

_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_MOST_BUFFERS = 256  # in one sendmsg
_open_wires: weakref.WeakSet[Wire] = weakref.WeakSet()


class Wire:
    """Raises OSError once the connection is gone."""

    def __init__(self, sock: socket.socket, limit: int | None = None) -> None:
        """Until `admit`, a frame may have at most `limit` bytes."""
        self.socket = sock
        sock.setblocking(False)
        self.fd = sock.fileno()
        self.unsent: list[Buffer] = []
        self.bytes_moved = 0
        self._tls = sock if isinstance(sock, ssl.SSLSocket) else None
        self._gathers = not self._tls and hasattr(sock, "sendmsg")
        self._reader, self._writer = FrameReader(limit), FrameWriter(gathers=self._gathers)
        self._wait, self._poller, self._events = Waiter().wait, new_poller(), 0
        _open_wires.add(self)

    @property
    def closed(self) -> bool:
        return self.socket.fileno() < 0

    def admit(self, compress: Compress) -> None:
        """Ends the handshake: frames of any size are read, and ours are compressed as the peer asked."""
        self._reader.lift_limit()
        self._writer = FrameWriter(compress, gathers=self._gathers)

    def wake_on(self, fd: int) -> None:
        self._poller.register(fd, READ)

    def send(self, op: int, number: int, message: Outgoing) -> bool:
        """Never blocks. False if some did not fit: that stays in `unsent`, and each `read` sends more."""
        data = self._writer.write(op, number, message)
        if type(data) is bytes and not self.unsent:
            try:
                self.bytes_moved += (sent := self.socket.send(data))
            except _NOT_NOW:
                sent = 0
            if sent == len(data):
                return True
            data = [memoryview(data)[sent:]]
        self.unsent += data if isinstance(data, list) else [data]
        self.flush()
        return not self.unsent

    def receive(self, deadline: float) -> Frame | None:
        """The next frame, or None at the deadline or when the descriptor given to `wake_on` is readable."""
        frame = self.read() if self._reader.held or (self._tls and self._tls.pending()) else None
        while frame is None:
            if self._events != (wanted := READ | WRITE if self.unsent else READ):
                self._poller.register(self.fd, wanted)
                self._events = wanted
            events = self._wait(self._poller, deadline)
            if len(events) != 1 or events[0][0] != self.fd:
                return None
            frame = self.read()
        return frame

    def read(self) -> Frame | None:
        """The next frame, if all of it has come. Never waits."""
        if self.unsent:
            self.flush()
        reader = self._reader
        if reader.held and (frame := reader.feed(b"")):
            return frame
        try:
            while True:
                if reader.room is None:
                    count = len(data := self.socket.recv(reader.wanted))
                    frame = reader.feed(data)
                else:
                    frame = reader.filled(count := self.socket.recv_into(reader.room))
                if not count:
                    raise ConnectionResetError("the peer closed the connection")
                self.bytes_moved += count
                if frame is not None:
                    return frame
        except _NOT_NOW:
            return None

    def close(self) -> None:
        self.socket.close()

    def flush(self) -> None:
        buffers, self.unsent = self.unsent, []  # an interrupt may now cut a frame short, but repeats no byte
        sock = self.socket
        try:
            while buffers:
                several = len(buffers) > 1 and self._gathers
                sent = sock.sendmsg(buffers[:_MOST_BUFFERS]) if several else sock.send(buffers[0])
                self.bytes_moved += sent
                if sent == sum(map(len, buffers)):
                    return
                while sent >= len(buffers[0]):
                    sent -= len(buffers.pop(0))
                buffers[0] = memoryview(buffers[0])[sent:]
        except _NOT_NOW:
            self.unsent = buffers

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


def _close_inherited() -> None:
    # A forked child's copy of a socket would hide its parent's death from the peer.
    for wire in list(_open_wires):
        wire.close()


# glibc returns large blocks to the kernel at once, until it has seen a still larger one freed. Freeing one
# spares each step the page faults of fresh buffers, which cost more than filling them.
bytes(16 << 20)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
