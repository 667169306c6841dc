"""Runs the core's procedures with blocking I/O."""

import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from farm_client.core import recovery
from farm_client.core.effects import Effect, Exchange, HangUp, Procedure, Sleep
from farm_client.core.lease import Lease
from farm_client.protocol.errors import Closed
from farm_client.support.parallel import start_thread
from farm_client.transport.polling import Bell

T = TypeVar("T")
Control = Callable[[Effect], Any]  # performs the effects that need a farm's daemon

_CHECK_SECONDS = 0.1  # how soon a procedure that waits for a worker notices `close`


class Runner:
    """For one lease, on which at most one procedure runs at a time. Any thread may call `close`."""

    def __init__(self, lease: Lease, control: Control) -> None:
        self._lease, self._control = lease, control
        self._running, self._closed = threading.Lock(), False

    def run(self, procedure: Procedure[T]) -> T:
        with self._running:
            try:
                return self._drive(procedure, until_closed=True)
            finally:
                if self._closed:  # it may have got a new worker since
                    self._drive(recovery.close(self._lease), until_closed=False)

    def close(self) -> None:
        self._closed = True
        if self._running.locked():
            return self._drive(recovery.abandon(self._lease), until_closed=False)
        with self._running:
            return self._drive(recovery.close(self._lease), until_closed=False)

    def _drive(self, procedure: Procedure[T], *, until_closed: bool) -> T:
        resume: Callable[[Any], Effect] = procedure.send
        outcome = None
        while True:
            try:
                effect = resume(outcome)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]
            if until_closed and self._closed:
                raise Closed
            try:
                resume, outcome = procedure.send, self._perform(effect, until_closed)
            except Exception as error:
                resume, outcome = procedure.throw, error

    def _perform(self, effect: Effect, until_closed: bool) -> Any:
        match effect:
            case Sleep(seconds):
                if seconds:
                    time.sleep(seconds)
                return time.monotonic()
            case Exchange(wire, request, deadline):
                if request:
                    wire.send(request.op, request.number, request.message)
                frame = wire.read()
                while not (frame or (until_closed and self._closed)) and (now := time.monotonic()) < deadline:
                    frame = wire.receive(min(deadline, now + _CHECK_SECONDS))
                return frame
            case HangUp(wire):
                return wire.close()
        return self._control(effect)


class Recovery:
    """A lease's recovery, in a thread of its own. There it holds up no other lease, and Ctrl-C, which
    only ever lands in the main thread, cannot leave it half done."""

    def __init__(self, lease: Lease, runner: Runner, bell: Bell) -> None:
        self.finished = 0.0  # when
        self.error: Exception | None = None  # for the caller whose call had to wait
        self._lease, self._runner, self._bell = lease, runner, bell
        self._call = lease.calls[0] if lease.calls else None
        self._started = threading.Lock()  # no future or event: Ctrl-C can leave their locks held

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
