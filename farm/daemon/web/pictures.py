"""Asks workers for pictures of their envs. `farm.worker.serving.picture` is the other half."""

from __future__ import annotations

import contextlib
import socket
import threading
import time
from http import HTTPStatus

from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc.view import View
from farm.worker.process.control_socket import Command
from farm.worker.serving import picture

_BUSY_SECONDS = 2.0
_AT_ONCE = 4  # each costs a process
_MOST_BYTES = 8 << 20
_KEPT_SECONDS = 30.0  # a frame that came late waits this long for its asker
_BUSY = "This worker is busy. It will be drawn when its call ends."
_DIED = f"render crashed or took over {picture.SECONDS} s, in a copy of the worker. The env is unharmed."


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class _Order:
    """For one frame. It stands until the worker is between two calls, however long the asker has left."""

    def __init__(self, sock: socket.socket, subject: tuple[str | None, int]) -> None:
        self.subject = subject  # the lease, and its env
        self.taken, self.done = threading.Event(), threading.Event()
        self.data, self.time = b"", 0.0
        self._sock = sock
        threading.Thread(target=self._receive, name="farm-picture", daemon=True).start()

    def cancel(self) -> None:
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def _receive(self) -> None:
        with contextlib.suppress(OSError), self._sock, self._sock.makefile("rb") as file:
            file.read(len(picture.TAKEN))
            self.time = time.monotonic()
            self.taken.set()
            self._sock.settimeout(picture.SECONDS)
            self.data = file.read(_MOST_BYTES)
        self.taken.set()
        self.done.set()


class Pictures:
    """At most one of our commands waits at a worker's control socket: a full backlog would refuse streams."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._lock = threading.Lock()
        self._awaited: set[str] = set()
        self._orders: dict[str, _Order] = {}  # by worker

    def take(self, view: View, worker: str, index: int) -> tuple[bytes, float]:
        """A PNG and its age. If the worker is busy, a later call gets the frame that this one ordered."""
        order, done = self._order(view, worker, index), False
        try:
            done = order.taken.wait(_BUSY_SECONDS) and order.done.wait()
        finally:
            with self._lock:
                self._awaited.remove(worker)
                if done:
                    del self._orders[worker]
        if not done:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, _BUSY)
        if not order.data.startswith(picture.PNG):
            raise Refusal(HTTPStatus.CONFLICT, order.data.decode(errors="replace") or _DIED)
        return order.data, time.monotonic() - order.time

    def close(self) -> None:
        with self._lock:
            for order in self._orders.values():
                order.cancel()

    def _order(self, view: View, worker: str, index: int) -> _Order:
        with self._lock, self._supervisor.lock:
            if (process := self._supervisor.processes.get(worker)) is None or not view.has_worker(worker):
                raise Refusal(HTTPStatus.NOT_FOUND, "There is no such worker now.")
            if worker in self._awaited or len(self._awaited) >= _AT_ONCE:
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "Other frames are being drawn. Ask again.")
            subject, oldest = (
                (self._supervisor.pool.workers[worker].lease, index),
                time.monotonic() - _KEPT_SECONDS,
            )
            for name, one in list(self._orders.items()):
                is_of_no_use = one.time < oldest or (name == worker and one.subject != subject)
                if one.done.is_set() and is_of_no_use and name not in self._awaited:
                    del self._orders[name]
            if not (order := self._orders.get(worker)):
                ours, theirs = socket.socketpair()
                with theirs:
                    process.send(Command("picture", "", index=index), theirs)
                order = self._orders[worker] = _Order(ours, subject)
            elif order.subject != subject or not order.taken.is_set():
                raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, _BUSY)
            self._awaited.add(worker)
            return order
