"""Lets one thread end another's wait for room, without losing a grant that is already on its way."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


class Withdrawal:
    def __init__(self) -> None:
        self.made = False
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None

    def run(self, function: Callable[[], T]) -> T:
        """Once `make` has been called, the function's waits end as if their time were up."""
        token = _current.set(self)
        try:
            return function()
        finally:
            _current.reset(token)

    def make(self) -> None:
        with self._lock:
            self.made = True
            self._hang_up()

    def watch(self, sock: socket.socket | None) -> None:
        with self._lock:
            self._socket = sock
            self._hang_up()

    def _hang_up(self) -> None:
        """Only our half: the daemon sees that its caller has left, and we still get its answer."""
        if self.made and self._socket:
            with contextlib.suppress(OSError):  # a TLS socket's own method would end the decryption too
                socket.socket.shutdown(self._socket, socket.SHUT_WR)


_current: ContextVar[Withdrawal | None] = ContextVar("withdrawal", default=None)


def is_made() -> bool:
    return bool((current := _current.get()) and current.made)


@contextlib.contextmanager
def watching(sock: socket.socket, *, waits: bool) -> Iterator[None]:
    """Around the wait for a daemon's answer. Only a call that `waits` in its queue can be withdrawn."""
    if current := _current.get() if waits else None:
        current.watch(sock)
    try:
        yield
    finally:
        if current:
            current.watch(None)
