"""Runs the core's procedures with blocking I/O."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from farm_client.core import effects, recovery, workers
from farm_client.core.effects import FAILURES, NOW, Cancelled, Effect, Procedure
from farm_client.core.lease import Lease
from farm_client.protocol.errors import Closed
from farm_client.support.parallel import in_parallel, start_thread
from farm_client.transport.polling import Bell

T = TypeVar("T")

_CHECK_SECONDS = 0.1  # how soon a procedure that waits notices that it has been cancelled


def _never() -> bool:
    return False


def run(procedure: Procedure[T], cancelled: Callable[[], bool] = _never) -> T:
    """Ctrl-C is thrown into the procedure, and so is `Cancelled` once `cancelled` says so."""
    resume: Callable[[Any], Effect] = procedure.send
    outcome: Any = None
    while True:
        try:
            effect = resume(outcome)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        finally:
            outcome = None  # an exception would keep this frame alive, and with it the caller's envs
        try:
            resume, outcome = (
                procedure.send,
                time.monotonic() if effect is NOW else _perform(effect, cancelled),
            )
        except FAILURES as error:
            resume, outcome = procedure.throw, error
            cancelled = cancelled if isinstance(error, Exception) else _never


def _perform(effect: Any, cancelled: Callable[[], bool]) -> Any:
    match effect:
        case effects.Together(procedures, shielded, progress):
            return _together(procedures, _never if shielded else cancelled, progress, shielded=shielded)
        case _ if cancelled():
            raise Cancelled
        case effects.Sleep(seconds):
            time.sleep(seconds)
            return time.monotonic()
        case effects.Exchange(wire, request, deadline):
            if request:
                wire.send(request.op, request.number, request.message)
            frame = wire.read()
            while not (frame or cancelled()) and (now := time.monotonic()) < deadline:
                frame = wire.receive(min(deadline, now + _CHECK_SECONDS))
            return frame
        case effects.HangUp(wire):
            return wire.close()
        case effects.Open(daemon, ticket, deadline):
            return daemon.open_wire(ticket, deadline)
        case effects.Enqueue(daemon):
            (answered := threading.Lock()).acquire()  # no future or event: Ctrl-C can leave their locks held
            with daemon.enqueued(effect, answered.release) as result:
                while not answered.acquire(timeout=_CHECK_SECONDS):
                    if cancelled():
                        raise Cancelled
                return result()
        case effects.InTurn(_, procedure):  # threads are few enough for each to run its own
            return run(procedure, cancelled)
        case effects.ListFarms(listing, since):
            return listing.read(since)
    return effect.daemon.perform(effect)


def _together(procedures: Any, cancelled: Callable[[], bool], progress: Any, *, shielded: bool) -> list[Any]:
    over = False

    def run_one(procedure: Procedure[Any]) -> Any:
        try:
            return run(procedure, lambda: not shielded and (over or cancelled()))
        except Cancelled:
            raise Closed from None  # a thread reports only an Exception

    try:
        return in_parallel(run_one, procedures, progress, fail_fast=True)
    except Closed:
        if cancelled():
            raise Cancelled from None
        raise
    finally:
        over = True


class Runner:
    """For one lease, on which at most one procedure runs at a time. Any thread may call `close`."""

    def __init__(self, lease: Lease) -> None:
        self._lease, self._running, self._closed = lease, threading.Lock(), False

    def run(self, procedure: Procedure[T]) -> T:
        with self._running:
            try:
                return run(procedure, lambda: self._closed)
            except Cancelled:
                raise Closed from None
            finally:
                if self._closed:  # it may have got a new worker since
                    run(workers.close(self._lease))

    def close(self) -> None:
        self._closed = True
        if self._running.locked():
            return run(workers.abandon(self._lease))
        with self._running:
            return run(workers.close(self._lease))


class Recovery:
    """A lease's recovery, in a thread of its own. There it holds up no other lease, and Ctrl-C, which
    only ever lands in the main thread, cannot leave it half done."""

    def __init__(self, lease: Lease, runner: Runner, bell: Bell) -> None:
        self.finished = 0.0  # when
        self.error: Exception | None = None  # for the caller whose call had to wait
        self._lease, self._runner, self._bell = lease, runner, bell
        self._call = lease.calls[0] if lease.calls else None
        self._started = threading.Lock()

    def start(self) -> None:
        """Harmless to repeat."""
        if not self._started.locked():
            start_thread(self._run)

    def _run(self) -> None:
        if self._started.acquire(blocking=False):
            lease, call = self._lease, self._call
            try:
                self._runner.run(recovery.recover(lease, call) if call else recovery.hold_reservation(lease))
            except Exception as error:
                self.error = error if call else None
            self.finished = time.monotonic()
            self._bell.ring()
