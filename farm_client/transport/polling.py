"""Waiting until a socket is ready."""

import contextlib
import os
import select
import socket
import time
from collections.abc import Callable
from time import monotonic, perf_counter
from typing import Any

Events = list[tuple[int, int]]

READ, WRITE = 1, 4  # POLLIN and POLLOUT
_LONGEST_SLEEP = 3600.0  # poll() refuses a timeout of weeks
_SELECT_SOCKETS = 500  # Windows takes at most 512 in one select()
_SPIN_SECONDS = 0.001
_POLLS_PER_YIELD = range(8)
_yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: None)


class _Select:
    """As much of `select.poll` as we use, for Windows. Ctrl-C cannot end a wait there, so each is short."""

    def __init__(self) -> None:
        self._events: dict[int, int] = {}

    def register(self, fd: int, events: int) -> None:
        self._events[fd] = events

    def poll(self, milliseconds: float) -> Events:
        fds, seconds = list(self._events), min(milliseconds / 1000, 0.1)
        if 0 < len(fds) <= _SELECT_SOCKETS:
            return self._select(fds, seconds)
        groups = (fds[at : at + _SELECT_SOCKETS] for at in range(0, len(fds), _SELECT_SOCKETS))
        if not (events := [event for group in groups for event in self._select(group, 0)]):
            time.sleep(min(seconds, 0.001))
        return events

    def _select(self, fds: list[int], seconds: float) -> Events:
        sending = [fd for fd in fds if self._events[fd] & WRITE]
        try:
            readable, writable, _ = select.select(fds, sending, [], seconds)
        except OSError:  # one has been closed, and reading will tell which
            readable, writable = fds, []
        return list((dict.fromkeys(readable, READ) | dict.fromkeys(writable, WRITE)).items())


new_poller: Callable[[], Any] = getattr(select, "poll", _Select)


class Bell:
    """Lets another thread end a wait for sockets. It has descriptors only from `open` to `close`."""

    def __init__(self) -> None:
        self._ends: tuple[socket.socket, ...] = ()

    def open(self) -> None:
        with contextlib.suppress(OSError):  # with no descriptor to spare, the wait just runs its time
            ends = self._ends or socket.socketpair()
            for end in ends:
                end.setblocking(False)
            self._ends = ends  # only now, or Ctrl-C could leave `silence` an end that blocks

    def register(self, poller: Any) -> None:
        for end in self._ends[:1]:
            poller.register(end.fileno(), READ)

    def ring(self) -> None:
        for end in self._ends[1:]:
            with contextlib.suppress(OSError):
                end.send(b".")

    def silence(self) -> None:
        for end in self._ends[:1]:
            with contextlib.suppress(OSError):
                end.recv(4096)

    def close(self) -> None:
        ends, self._ends = self._ends, ()
        for end in ends:
            end.close()

    __del__ = close


class Waiter:
    """Waking a process costs more than a cheap step, so this spins for as long as waits are short."""

    def __init__(self) -> None:
        self._typical = self._last = 0.0
        self._spins = True

    def wait(self, poller: Any, deadline: float) -> Events:
        events: Events = poller.poll(0) if self._spins else []
        if events:
            return events
        # Updated before this wait and not after the last, where it would delay the reply.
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
        _yield_core()  # the process that we wait for may share this core
        for _ in _POLLS_PER_YIELD:
            if events := poll(0):
                return events
    return None
