"""The calls of this process that wait: for room in a daemon's queue, or for a daemon to be back.

However many there are, each kind has one thread and one connection for a daemon.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import socket
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from time import monotonic, sleep
from typing import Any

from farm_client.core.effects import Enqueue
from farm_client.core.fleet import CALL_SECONDS, FIRST_CONTACT_SECONDS, pauses
from farm_client.protocol import errors
from farm_client.protocol.errors import FarmError, FarmUnavailable
from farm_client.protocol.messages import Grant, parse
from farm_client.support.parallel import start_thread, try_thread
from farm_client.transport import polling

_POLL_SECONDS = 1.0
_BATCH = 256  # requests in one call, which the daemon queues under one hold of its lock
_RETRY_SECONDS, _GIVE_UP_SECONDS = 2.0, 3600.0

_lock = threading.RLock()  # for all that is below
_queues: weakref.WeakValueDictionary[Hashable, _SharedWait] = weakref.WeakValueDictionary()
_postponed: dict[Hashable, deque[tuple[str, dict[str, Any]]]] = {}


def attempts(deadline: float, longest_pause: float = 0.25) -> Iterator[None]:
    """Yields at once, and then after each pause until the deadline."""
    for pause in pauses(longest_pause):
        yield
        if (left := deadline - monotonic()) <= 0:
            return
        sleep(min(pause, left))


class Waiter:
    """A request for the daemon's queue. Once there is an answer, another thread calls `wake`."""

    def __init__(self, request: Enqueue, wake: Callable[[], None]) -> None:
        self.request, self._wake = request, wake
        self.key = secrets.token_hex(16)  # so that a retry takes the same leases
        self.arrived, self.cancelled = monotonic(), False
        self._answer: list[Grant] | Exception = []
        self._shared: _SharedWait | None = None

    def join(self) -> None:
        daemon = self.request.daemon
        # Before a move the daemon may try starting a worker, which must not hold up the other requests.
        key = daemon.key, self.request.arguments.get("reason") in ("move", "overlap")
        with _lock:
            shared = self._shared = _queues.get(key) or _queues.setdefault(key, _SharedWait(daemon))
        shared.add(self)

    def as_data(self, seconds: float) -> tuple[Any, ...]:
        return self.key, self.request.method, self.request.arguments, seconds, self.request.extension

    def result(self) -> list[Grant]:
        if isinstance(self._answer, Exception):
            raise self._answer
        return self._answer

    def cancel(self) -> None:
        """Leaves the queue. Grants that have come, or are on their way, are given back."""
        if sys.is_finalizing():  # a thread may have ended with the lock, and the farm frees what we leave
            return
        with _lock:
            self.cancelled = True
            if self._shared:
                self._shared.withdraw(self)
            self._give_back()

    def settle(self, answer: list[Grant] | Exception) -> None:
        with _lock:
            self._answer = answer
            self._give_back() if self.cancelled else self._wake()

    def _give_back(self) -> None:
        for grant in self._answer if isinstance(self._answer, list) else ():
            call_later(self.request.daemon, "leave", {"id": grant.lease, "worker": grant.worker})


class _SharedWait:
    """Calls the daemon's `wait` on one connection, for as long as it has waiters.

    The daemon forgets a connection's requests when it ends, so each new one starts by sending them all.
    """

    def __init__(self, daemon: Any) -> None:
        self._daemon = daemon
        self._waiters: dict[str, Waiter] = {}  # by key, oldest first
        self._unsent: dict[str, Waiter] = {}
        self._withdrawn: list[str] = []
        self._served = 0.0  # when a lease was last granted
        self._running, self._bell = False, polling.Bell()

    def add(self, waiter: Waiter) -> None:
        with _lock:
            self._waiters[waiter.key] = self._unsent[waiter.key] = waiter
            self._bell.ring()
        if not self._running:
            start_thread(self._run)

    def withdraw(self, waiter: Waiter) -> None:
        if self._unsent.pop(waiter.key, None):
            self._waiters.pop(waiter.key, None)
        elif waiter.key in self._waiters:
            self._withdrawn.append(waiter.key)
            self._bell.ring()

    def _run(self) -> None:
        with _lock:
            if self._running:  # the flag is the thread's own to set, since Ctrl-C may keep it from starting
                return
            self._running = True
        each_pause = pauses()
        while True:
            with _lock:
                if not self._waiters:
                    self._running = False
                    return
            try:
                answers = self._converse()
            except Exception as error:
                answers = self._give_up(error)
            for waiter, answer in answers:
                waiter.settle(answer)
            if self._waiters and not answers:
                sleep(next(each_pause))

    def _converse(self) -> list[tuple[Waiter, Any]]:
        """Returns the last answers, so that whoever gets them finds the connection closed."""
        with self._daemon.open(monotonic() + CALL_SECONDS) as sock, contextlib.closing(self._bell):
            self._bell.open()
            while True:
                self._daemon.send(sock, "wait", self._changes(), monotonic() + CALL_SECONDS)
                answers = self._take(parse(self._reply(sock), dict[str, list[Grant] | str]))
                if not self._waiters:
                    return answers
                for waiter, answer in answers:
                    waiter.settle(answer)

    def _changes(self) -> dict[str, Any]:
        with _lock:
            self._bell.silence()
            batch = [self._unsent.pop(key) for key in list(itertools.islice(self._unsent, _BATCH))]
            withdrawn, self._withdrawn = self._withdrawn, []
            timeout = 0 if self._unsent else _POLL_SECONDS
        now, holder = monotonic(), f"{socket.gethostname()}:{os.getpid()}"
        requests = [one.as_data(max(self._deadline(one) - now, 0)) for one in batch]
        return {"holder": holder, "requests": requests, "withdrawn": withdrawn, "timeout": timeout}

    def _reply(self, sock: socket.socket) -> Any:
        """The daemon ends its wait when anything arrives, so a ping makes way for new changes."""
        poller, began, pinged = polling.new_poller(), monotonic(), False
        poller.register(sock.fileno(), polling.READ)
        self._bell.register(poller)
        while sock.fileno() not in dict(poller.poll(1000 * _POLL_SECONDS)):
            self._bell.silence()
            if not pinged and (self._unsent or self._withdrawn):
                self._daemon.send(sock, "ping", {}, monotonic() + CALL_SECONDS)
                pinged = True
            if (late := monotonic() - CALL_SECONDS) > began + _POLL_SECONDS:
                with _lock:  # a daemon that is only busy keeps the places of those who have time
                    if any(self._deadline(one) < late for one in self._waiters.values()):
                        raise TimeoutError("timed out")
        reply = self._daemon.receive(sock, monotonic() + CALL_SECONDS)
        if pinged:  # if this fails, the next connection gets the same grants by their keys
            self._daemon.receive(sock, monotonic() + CALL_SECONDS)
        return reply

    def _take(self, reply: dict[str, list[Grant] | str]) -> list[tuple[Waiter, Any]]:
        answers: list[tuple[Waiter, Any]] = []
        with _lock:
            for key, answer in reply.items():
                if waiter := self._waiters.pop(key, None):
                    error = errors.from_text(answer, self._daemon.name) if isinstance(answer, str) else None
                    answers.append((waiter, error or answer))
                    if waiter.request.method == "lease" and not error:
                        self._served = monotonic()
        return answers

    def _give_up(self, error: Exception) -> list[tuple[Waiter, Any]]:
        """Takes out those who cannot wait for another connection. Of the rest, new envs are sent last."""
        now, passing = monotonic(), isinstance(error, FarmUnavailable)

        def can_wait(one: Waiter) -> bool:
            known = self._daemon.reached or now < one.arrived + FIRST_CONTACT_SECONDS
            return passing and known and one.request.retry and not one.cancelled and now < self._deadline(one)

        def is_new_env(one: Waiter) -> bool:
            return one.request.method == "lease" and not one.request.arguments.get("urgent")

        with _lock:
            failed = [self._waiters.pop(key) for key, one in list(self._waiters.items()) if not can_wait(one)]
            self._unsent = {one.key: one for one in sorted(self._waiters.values(), key=is_new_env)}
            self._withdrawn = []
        return [(one, type(error)(*error.args)) for one in failed]

    def _deadline(self, waiter: Waiter) -> float:
        deadline, extension = waiter.request.deadline, waiter.request.extension
        return max(deadline, self._served + extension) if extension else deadline


def call_later(daemon: Any, method: str, arguments: dict[str, Any]) -> None:
    """In the background, as soon as the daemon answers."""
    with _lock:
        is_first = (key := daemon.key) not in _postponed
        _postponed.setdefault(key, deque()).append((method, arguments))
        if is_first:
            try_thread(lambda: _keep_trying(daemon, key), "farm-client")


def _keep_trying(daemon: Any, key: Hashable) -> None:
    calls = _postponed[key]
    for _ in attempts(monotonic() + _GIVE_UP_SECONDS, longest_pause=_RETRY_SECONDS):
        while calls:
            try:
                daemon.call(calls[0][0], **calls[0][1])
            except FarmUnavailable:
                break
            except FarmError:  # another farm has its address now, or the lease has ended
                pass
            calls.popleft()
        with _lock:
            if not calls:
                del _postponed[key]
                return
    with _lock:
        del _postponed[key]


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _queues.clear()
    _postponed.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
