"""The blocking driver: it sends the requests of one env's or one vector's leases, and reads the replies.

Every call of every kind of env goes through `submit`, and every wait through `_turn`. Whatever is unusual
(a broken or late stream, a warning, a finished recovery, an interrupt) leads to `_review`, which looks
at each lease afresh. The other methods zero `_review_at` as they work, so Ctrl-C there leads to one too.
"""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

from farm_client.core.calls import Call
from farm_client.core.lease import Lease
from farm_client.core.states import LIVE
from farm_client.core.stream import Stream
from farm_client.protocol import limits
from farm_client.protocol.errors import Closed, EnvCrashed, FarmError
from farm_client.protocol.messages import EnvWarning
from farm_client.protocol.values import Message
from farm_client.support.parallel import BackgroundLoop, in_parallel, start_thread
from farm_client.transport import env_warnings, polling
from farm_client.transport.polling import READ, WRITE
from farm_client.transport.procedures import Recovery, Runner

_REVIEW_SECONDS, _WATCHDOG_SECONDS = 0.1, 0.5
_FRESH_SECONDS = 0.5  # an older failure of a recovery is not raised, since the farm may be back
_FORKED = "This env belongs to the process that made it. Make another one after forking."
_pid = os.getpid()  # kept here, since asking for it at each step would be a system call
_attended: "weakref.WeakSet[Driver]" = weakref.WeakSet()


class Driver:
    """Thread-safe. Ctrl-C at any line leaves all the calls of a `submit` queued, or none."""

    leases: Sequence[Lease] = ()  # for `__del__`, if Ctrl-C has cut `__init__` short

    def __init__(
        self, leases: Sequence[Lease], after_close: Callable[[Any], object] = lambda _: None
    ) -> None:
        """`after_close` is given the leases."""
        self.leases, self._after_close = leases, after_close
        self._runners = {lease: Runner(lease) for lease in leases}
        self._lock, self._pid, self.closed = threading.RLock(), _pid, False
        has_core_to_spare = len(leases) < max(os.cpu_count() or 1, 2)
        self._wait = polling.Waiter().wait if has_core_to_spare else polling.sleep_on
        self._all_closed = False  # `closed` is set as closing begins
        self._poller: Any = None
        self._watched: dict[int, tuple[Lease, Stream]] = {}  # by descriptor
        self._recoveries: dict[Lease, Recovery] = {}  # until one has finished, its lease is not ours to use
        self._bell = polling.Bell()  # which each of those rings as it finishes
        self._review_at = self._polled = 0.0
        self._warned: set[EnvWarning] = set()  # by any of the envs, on any of their workers
        self._submitting: Sequence[Call] = ()
        self._transferring: Lease | None = None  # whose bytes an interrupt would lose

    @property
    def bytes_moved(self) -> int:
        return sum(wire.bytes_moved for lease in self.leases if (wire := lease.streams[0].connection))

    def submit(self, calls: Sequence[Call]) -> None:
        """Sends each call, or queues it behind its lease's earlier ones. Harmless to repeat."""
        if self._pid != _pid:  # before the lock, which a forked child may find held for ever
            raise FarmError(_FORKED)
        with self._lock:
            now = monotonic()
            if self._recoveries:  # a new call gets a new attempt
                self._end_recoveries(call.lease for call in calls)
            if now > self._review_at:
                self._review(now)
            if earlier := calls[0].lease.calls:
                limits.check("The queue of calls", len(earlier) + 1, limits.QUEUED_CALLS, "Collect some.")
            review_at, self._review_at, self._submitting = self._review_at, 0.0, calls
            for call in calls:
                (lease := call.lease).submit(call)
                if lease.calls and not self._send(lease, now):
                    review_at = 0.0
            self._submitting, self._review_at = (), review_at
            if not review_at:
                self._review(now)

    def wait(self, calls: Sequence[Call]) -> None:
        """Until all are done, or one has crashed: a slow worker must not hide another's death."""
        if self._pid != _pid:
            raise FarmError(_FORKED)
        with self._lock:
            for call in calls:
                while not call.done:
                    if self._turn(math.inf) and any(map(_has_crashed, calls)):
                        return

    def wait_until(self, calls: Sequence[Call], deadline: float) -> bool:
        """Whether all are done by then."""
        while not all(call.done for call in calls):
            self.poll(deadline)
            if monotonic() >= deadline:
                break
        return all(call.done for call in calls)

    def start(self, op: int, message: Message) -> Call:
        """Submits a call on the first lease, which is the only one of a single env."""
        self.submit([call := Call(self.leases[0], op, message)])
        return call

    def results(self, call: Call) -> list[Any]:
        self.wait([call])
        if call.errors:
            raise call.errors[0]
        return call.results  # type: ignore[no-any-return]

    def poll(self, until: float) -> None:
        """Takes in the replies that have come. Waits for one until `until`, but may return sooner."""
        if self._pid != _pid:
            raise FarmError(_FORKED)
        with self._lock:
            self._turn(until)

    def close(self) -> None:
        """Never raises, and ends another thread's wait. After Ctrl-C, a second call does the rest."""
        if self._all_closed or self._pid != _pid:
            return
        self.closed, self._review_at = True, 0.0
        self.keep_alive(False)
        with self._lock:  # a thread that waits lets go of it at its next review
            if self._transferring:
                self._transferring.disconnect()
            in_parallel(Runner.close, list(self._runners.values()))
            self._bell.close()
            with contextlib.suppress(Warning):
                self._warn()
        self._after_close(self.leases)
        self._all_closed = True

    def never_spin(self) -> None:
        """For one of many threads that each wait for a driver."""
        self._wait = polling.sleep_on

    def issue_warnings(self) -> None:
        """Those that a procedure has left, without waiting for the next call."""
        with self._lock:
            self._warn()

    def keep_alive(self, wanted: bool = True) -> None:
        """A farm frees what a silent holder has. So while the trainer is busy elsewhere, one thread, the
        watchdog, reconnects broken streams and keeps the reservations of workers that have died."""
        with _watchdog.lock:
            (_attended.add if wanted else _attended.discard)(self)
            if wanted:
                _watchdog.start()

    def attend(self) -> None:
        """For the watchdog: mends what has broken while nobody is calling."""
        if monotonic() > self._review_at + _REVIEW_SECONDS and self._lock.acquire(blocking=False):
            try:
                self._turn_unattended()
            finally:
                self._lock.release()

    def finish_in_background(self, calls: Sequence[Call], then: Callable[[], None] = lambda: None) -> None:
        """While the caller is busy elsewhere, a thread sends the requests, reads the replies and recovers."""

        def run() -> None:
            with contextlib.suppress(FarmError):  # the env has been closed
                while True:
                    with self._lock:
                        if self._turn_unattended():
                            poller = polling.new_poller()  # so that we only wait: it would fail again at once
                        elif all(call.done or not call.queued for call in calls):
                            break
                        else:
                            poller = self._new_poller()
                    polling.sleep_on(poller, monotonic() + _REVIEW_SECONDS)
            then()

        start_thread(run)

    def __del__(self) -> None:
        for lease in self.leases:  # its calls refer to it, which would keep the sockets of a dropped env open
            lease.end(Closed())
            lease.check(0)

    def _turn_unattended(self) -> Exception | None:
        """Returns the failure of a recovery, which the next call would meet again."""
        error = self._end_recoveries(self.leases)
        self._turn(0, unattended=True)
        return error

    def _turn(self, until: float, unattended: bool = False) -> bool:
        """Reads what has come or comes before `until`. True if that took a review."""
        now = monotonic()
        if self._recoveries and not unattended and (error := self._end_recoveries(self.leases)):
            raise error
        if reviewed := now > self._review_at:
            self._review(now, unattended)
            until = now  # it may have finished what the caller waits for
        review_at = self._review_at
        until = until if until < review_at else review_at
        for fd, events in self._wait(self._poller, until) if until > now else self._poller.poll(0):
            if not (watched := self._watched.get(fd)):  # a recovery has finished
                continue
            lease, stream = watched
            self._review_at, self._transferring = 0.0, lease
            try:
                while (frame := stream.connection.read()) and not lease.receive(stream, frame, now):
                    pass
            except OSError:
                stream.disconnect()
            except FarmError as error:
                lease.reject(error)
            self._transferring = None
            unusual = not stream.connected or events & WRITE or lease.warnings
            if unusual or (lease.calls and not self._send(lease, now)):
                review_at = 0.0
        self._review_at, self._polled = review_at, now
        if not review_at:
            self._review(now, unattended)
        return reviewed or not review_at

    def _send(self, lease: Lease, now: float) -> bool:
        """Sends the lease's oldest call, unless it has been. False if the lease needs a review."""
        if lease.state is not LIVE or lease in self._recoveries:
            return False
        usual, self._transferring = bool(lease.calls[0].op), lease
        for stream, request in lease.outgoing(now):
            try:
                usual &= stream.connection.send(request.op, request.number, request.message)
            except OSError:
                stream.disconnect()
                usual = False
        self._transferring = None
        return usual

    def _review(self, now: float, unattended: bool = False) -> None:
        self._review_at = 0.0
        if self.closed:
            raise Closed
        if self._transferring:
            self._transferring.disconnect()
        for call in self._submitting:
            call.lease.submit(call)
        self._transferring, self._submitting = None, ()
        watched = {}
        for lease in self.leases:
            if lease not in self._recoveries:
                lease.check(self._polled)
                if lease.calls:
                    self._send(lease, now)
                if lease.needs_procedure and (lease.calls or unattended):
                    self._recoveries[lease] = Recovery(lease, self._runners[lease], self._bell)
            if lease in self._recoveries:
                self._bell.open()
                self._recoveries[lease].start()
            elif lease.state is LIVE:
                watched.update({stream.connection.fd: (lease, stream) for stream in lease.streams})
        self._watched = watched
        self._poller, self._review_at = self._new_poller(), now + _REVIEW_SECONDS
        if not unattended:
            self._warn()

    def _new_poller(self) -> Any:
        poller = polling.new_poller()
        for fd, (_, stream) in self._watched.items():
            poller.register(fd, READ | WRITE if stream.connection.unsent else READ)
        self._bell.register(poller) if self._recoveries else self._bell.close()
        return poller

    def _end_recoveries(self, leases: Iterable[Lease]) -> Exception | None:
        """Takes back the leases whose recoveries have finished, and returns the first failure."""
        error = None
        self._bell.silence()
        for lease in leases:
            if (recovery := self._recoveries.get(lease)) and recovery.finished:
                fresh = monotonic() < recovery.finished + _FRESH_SECONDS
                self._review_at, error = 0.0, error or (recovery.error if fresh else None)
                del self._recoveries[lease]
        return error

    def _warn(self) -> None:
        for lease in self.leases:
            if lease.warnings:
                env_warnings.issue_new(lease.warnings, self._warned)


def _has_crashed(call: Call) -> bool:
    return call.done and bool(call.errors) and isinstance(call.errors[0], EnvCrashed)


def _attend_to(drivers: list[Driver]) -> float:
    while drivers:  # one that is dropped meanwhile must be freed
        with contextlib.suppress(Exception):  # its next call will meet the same error
            drivers.pop().attend()
    return _WATCHDOG_SECONDS


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


_watchdog = BackgroundLoop("farm-watchdog", lambda: list(_attended), _attend_to, _attended.clear)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
