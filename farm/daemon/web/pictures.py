"""Asks workers for pictures of their envs. `farm.worker.serving.picture` is the other half."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
from http import HTTPStatus

from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc.view import View
from farm.worker.process.control_socket import Command
from farm.worker.serving import picture

_BUSY_SECONDS = 2.0
_AT_ONCE = 4  # each costs a process
_MOST_BYTES = 8 << 20
_BUSY = "This worker is busy. It can be drawn between two calls."


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Pictures:
    """At most one of our commands waits at a worker's control socket: a full backlog would refuse streams."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._lock = threading.Lock()
        self._drawing: set[str] = set()
        self._unanswered: dict[str, socket.socket] = {}

    def take(self, view: View, worker: str, index: int) -> bytes:
        sock = self._ask(view, worker, index)
        try:
            sock.settimeout(_BUSY_SECONDS)
            try:
                sock.recv(len(picture.TAKEN))
            except TimeoutError:
                sock.shutdown(socket.SHUT_RD)  # so that the worker does not draw for nobody
                with self._lock:
                    self._unanswered[worker] = sock.dup()
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, _BUSY) from None
            return _read(sock)
        finally:
            sock.close()
            with self._lock:
                self._drawing.remove(worker)

    def close(self) -> None:
        with self._lock:
            while self._unanswered:
                self._unanswered.popitem()[1].close()

    def _ask(self, view: View, worker: str, index: int) -> socket.socket:
        with self._lock, self._supervisor.lock:
            for name in [name for name, sock in self._unanswered.items() if _has_hung_up(sock)]:
                self._unanswered.pop(name).close()
            if (process := self._supervisor.processes.get(worker)) is None or not view.has_worker(worker):
                raise Refusal(HTTPStatus.NOT_FOUND, "There is no such worker now.")
            if worker in self._unanswered:
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, _BUSY)
            if worker in self._drawing or len(self._drawing) >= _AT_ONCE:
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "Other frames are being drawn. Ask again.")
            ours, theirs = socket.socketpair()
            with theirs:
                process.send(Command("picture", "", index=index), theirs)
            self._drawing.add(worker)
            return ours


def _has_hung_up(sock: socket.socket) -> bool:
    poller = select.poll()
    poller.register(sock, 0)
    return bool(poller.poll(0))


def _read(sock: socket.socket) -> bytes:
    data = b""
    sock.settimeout(picture.SECONDS)
    with contextlib.suppress(OSError), sock.makefile("rb") as file:
        data = file.read(_MOST_BYTES)
    if not data.startswith(picture.PNG):
        died = (
            f"render crashed or took over {picture.SECONDS} s, in a copy of the worker. The env is unharmed."
        )
        raise Refusal(HTTPStatus.CONFLICT, data.decode(errors="replace") or died)
    return data
