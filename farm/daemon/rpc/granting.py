"""Keeps a caller waiting until its requests are granted, and says why if one is not."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import select
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

import Pyro5.api

from farm.daemon import clock
from farm.daemon.pool import Pool
from farm.daemon.pool.records import Request
from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc.tickets import Tickets
from farm.daemon.rpc.view import View
from farm_client.protocol import limits
from farm_client.protocol.errors import FarmError, FarmFull, ProtocolError
from farm_client.protocol.messages import Grant
from farm_client.transport.polling import Bell

_ASSIGNING_SECONDS = 4.0  # once there is room, an idle worker may still have to exit first
MOST_AT_ONCE = 1024  # requests to take or to answer under one hold of the lock

Answers = dict[str, list[Grant] | FarmError]  # by key


class Submission(NamedTuple):
    """A request whose arguments have been checked."""

    key: str
    submit: Callable[[Pool], Request | None]  # None for a lease that the pool does not know
    replaces: str | None  # the worker, unless it is for new leases
    seconds: float
    extension: float = 0  # it waits at least this long after its caller was last granted new leases


class _Entry(NamedTuple):
    number: int  # in the order of arrival
    submission: Submission
    request: Request
    arrived: float


class Waiting:
    """The requests of one caller. The work for each does not grow with the number of the others."""

    def __init__(self, supervisor: Supervisor, tickets: Tickets, view: View) -> None:
        self._supervisor, self._tickets, self._view = supervisor, tickets, view
        self._entries: dict[str, _Entry] = {}
        self._by_request: dict[Request, _Entry] = {}
        self._deadlines: list[tuple[float, str]] = []  # a heap, in which some are too early or out of date
        self._numbers, self._served = itertools.count(), -math.inf

    def __len__(self) -> int:
        return len(self._entries)

    def change(self, submissions: Iterable[Submission], withdrawn: Iterable[str] = ()) -> Answers:
        """Returns the answers that are known at once."""
        answers: Answers = {}
        with self._view.changing() as pool:
            for key in withdrawn:
                # A lease that has room for its next worker gets that anyway, and its holder must learn which.
                if (entry := self._entries.get(key)) and not (
                    entry.submission.replaces and entry.request.admitted
                ):
                    answers[key] = self._answer(entry, FarmFull("The request was withdrawn."))
            for submission in submissions:
                try:
                    if not self._add(pool, submission):
                        answers[submission.key] = []
                except FarmError as error:
                    answers[submission.key] = error
        return answers

    def collect(self, seconds: float) -> Answers:
        """Waits for the first answers: for `seconds`, or until the caller sends something or hangs up."""
        until = clock.now() + seconds
        while self._entries:
            if self._supervisor.wait_for(self._has_settled, 0) or self._next_deadline() <= clock.now():
                with self._supervisor.changing():
                    due = itertools.islice(self._due(), MOST_AT_ONCE)
                    answers = {entry.submission.key: self._answer(entry) for entry in due}
                if answers:
                    return answers
            if clock.now() >= until:
                break
            with contextlib.closing(_Wakeup()) as wakeup:
                self._supervisor.wait_for(
                    self._has_settled, min(until, self._next_deadline()) - clock.now(), wakeup
                )
            if wakeup.caller_has_spoken:
                break
        return {}

    def close(self) -> None:
        """Withdraws what is left. What has been granted stays for its grace time, since a retry may come."""
        if self._entries:
            with contextlib.suppress(ConnectionAbortedError), self._supervisor.changing():
                for entry in list(self._entries.values()):
                    self._remove(entry)

    def _add(self, pool: Pool, submission: Submission) -> bool:
        limits.check("The number of waiting acquires", len(self) + 1, limits.WAITING_ACQUIRES, "Wait.")
        request = None if submission.key in self._entries else submission.submit(pool)
        if submission.key in self._entries or request in self._by_request:
            raise ProtocolError("This connection waits for that request already.")
        if request:
            pool.add_caller(request)
            entry = _Entry(next(self._numbers), submission, request, clock.now())
            self._entries[submission.key] = self._by_request[request] = entry
            if len(self._deadlines) > 2 * len(self):
                self._deadlines = sorted((self._deadline(one), key) for key, one in self._entries.items())
            heapq.heappush(self._deadlines, (entry.arrived + submission.seconds, submission.key))
        return bool(request)

    def _remove(self, entry: _Entry) -> None:
        del self._entries[entry.submission.key], self._by_request[entry.request]
        self._supervisor.pool.remove_caller(entry.request, clock.now())

    def _settled(self) -> list[_Entry]:
        decided = self._by_request.keys() & self._supervisor.pool.queue.decided
        return sorted(self._by_request[request] for request in decided if request.settled)

    def _has_settled(self) -> bool:
        return bool(self._settled())

    def _deadline(self, entry: _Entry) -> float:
        extended = self._served + entry.submission.extension if entry.submission.extension else -math.inf
        return (
            max(entry.arrived + entry.submission.seconds, extended)
            + _ASSIGNING_SECONDS * entry.request.admitted
        )

    def _next_deadline(self) -> float:
        """Brings the top of the heap up to date, if its time has come."""
        heap, now = self._deadlines, clock.now()
        while heap and heap[0][0] <= now:
            if not (entry := self._entries.get(key := heap[0][1])):
                heapq.heappop(heap)
            elif (deadline := self._deadline(entry)) > now:
                heapq.heapreplace(heap, (deadline, key))
            else:
                break
        return heap[0][0] if heap else math.inf

    def _due(self) -> Iterable[_Entry]:
        """Each must be answered before the next is taken."""
        yield from self._settled()
        now = clock.now()
        while self._next_deadline() <= now:
            yield self._entries[self._deadlines[0][1]]

    def _answer(self, entry: _Entry, refusal: FarmFull | None = None) -> list[Grant] | FarmError:
        request, leases = entry.request, self._supervisor.pool.leases
        try:
            if request.error or not request.settled:
                return (
                    request.error or refusal or _why_not(self._supervisor, request, entry.submission.seconds)
                )
            grants = [self._tickets.grant(leases.demand(lease.id, request.owner)) for lease in request.leases]
        except FarmError as error:
            return error
        finally:
            self._remove(entry)
        if not entry.submission.replaces:
            self._served = clock.now()
        elif grants[0].worker == entry.submission.replaces and not grants[0].crash:
            return FarmFull("The move was called off meanwhile. Ask again.")
        return grants


class _Wakeup(threading.Event):
    """An event whose wait also ends when the caller's socket is readable."""

    def __init__(self) -> None:
        super().__init__()
        self.caller_has_spoken = False
        self._bell, self._poller = Bell(), select.poll()
        self._bell.open()
        self._bell.register(self._poller)
        client = Pyro5.api.current_context.client
        self._caller = client.sock.fileno() if client else None
        if self._caller is not None:
            self._poller.register(self._caller, select.POLLIN)

    def set(self) -> None:
        super().set()
        self._bell.ring()

    def wait(self, timeout: float | None = None) -> bool:
        self.caller_has_spoken = self._caller in dict(self._poller.poll(timeout and 1000 * timeout))
        return self.caller_has_spoken or self.is_set()

    def close(self) -> None:
        self._bell.close()


def _why_not(supervisor: Supervisor, request: Request, seconds: float) -> FarmFull:
    pool = supervisor.pool
    if request.admitted and (failure := supervisor.start_failure):
        return FarmFull(
            f"For {seconds:.3g} s, a new worker {failure}. "
            "Check the box and the farm's state directory, or raise acquire_timeout."
        )
    if use := pool.queue.why_over_quota(request):
        return FarmFull(
            f"No room for {request.count} more came free within {seconds:.3g} s: {use}. "
            "Close unused envs or snapshots, or ask the farm's operator for a larger quota."
        )
    reason = pool.why_waiting(request)
    return FarmFull(
        f"No room for {request.count} more of its {pool.capacity} workers came free within "
        f"{seconds:.3g} s{f': {reason}' if reason else ''}. "
        f"Close unused envs, raise acquire_timeout, or {pool.queue.how_to_grow()}."
    )
