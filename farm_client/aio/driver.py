"""The asyncio driver: it sends one lease's requests, and reads the replies, in callbacks of the loop.

A caller only waits for a future, so cancelling it cuts no frame and no recovery short. Whatever happens
(a call, a reply, a timer, the end of a recovery) leads to `_review`. While a procedure runs, in a task of
its own, the lease and its sockets are that task's alone.
"""

import asyncio
import contextlib
from time import monotonic
from typing import Any

from farm_client.aio.procedures import detached, in_thread, run
from farm_client.core import recovery, workers
from farm_client.core.calls import Call
from farm_client.core.lease import Lease
from farm_client.core.states import LIVE
from farm_client.core.stream import Stream
from farm_client.farms import fetching, output
from farm_client.protocol import limits
from farm_client.protocol.errors import Closed, FarmError
from farm_client.protocol.messages import EnvWarning
from farm_client.transport import env_warnings

_ATTEND_SECONDS = 0.5  # between two looks at a deadline, and two attempts that nobody waits for
_CLOSE_LOOK_SECONDS = 0.1  # near a deadline, where a stream must be seen to be whole and silent


class Driver:
    def __init__(self, lease: Lease) -> None:
        """For a lease that is live."""
        self.lease, self.loop = lease, asyncio.get_running_loop()
        self._waiting: dict[Call, asyncio.Future[None]] = {}  # oldest first
        self._procedure: asyncio.Task[Any] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._watched: dict[Stream, tuple[int, bool]] = {}  # the descriptor, and whether for writing too
        self._polled = self._rest_until = 0.0
        self._warned: set[EnvWarning] = set()
        if lease.options.forward_output:
            output.forward([lease])
        fetching.follow([lease])
        self._review()

    async def complete(self, call: Call) -> None:
        """Calls run in the order in which they get here. If cancelled, only the oldest still runs."""
        self.check_loop()
        calls = self.lease.calls
        if self._closing:
            raise Closed
        limits.check("The queue of calls", len(calls) + 1, limits.QUEUED_CALLS, "Await some.")
        done = self._waiting[call] = self.loop.create_future()
        self.lease.submit(call)
        self._review()
        try:
            await done
        finally:
            self._waiting.pop(call, None)
            if not call.done and calls and calls[0] is not call:
                calls.remove(call)
        self.issue_warnings()

    async def await_abandoned(self, call: Call) -> None:
        """Until a call whose caller has gone is done, or will never be."""
        while not self._closing and self.lease.calls and self.lease.calls[0] is call:
            await asyncio.sleep(_CLOSE_LOOK_SECONDS)

    def check_loop(self) -> None:
        if asyncio.get_running_loop() is not self.loop:
            raise FarmError("This env belongs to the event loop that made it. Make another one on this loop.")

    def issue_warnings(self) -> None:
        """In the caller's task, where a filter may turn them into errors."""
        env_warnings.issue_new(self.lease.warnings, self._warned)

    async def close(self) -> None:
        """Never raises, and goes on if its caller is cancelled."""
        if self.loop.is_closed():
            self._hang_up()
        elif not (self._closing and self._closing.done()):
            self.check_loop()
            await asyncio.wait([self.begin_closing()])
            with contextlib.suppress(Warning):
                self.issue_warnings()

    def drop(self) -> None:
        """For any thread, when nobody has the env any more."""
        try:
            self.loop.call_soon_threadsafe(self.begin_closing)
        except RuntimeError:  # the loop has been closed, so the farm frees the env after its grace time
            self._hang_up()

    def begin_closing(self) -> asyncio.Task[None]:
        if not self._closing:
            self._watch([])
            self._fail_callers(Closed())
            if self._timer:
                self._timer.cancel()
            self._closing = detached(self._close())
            self._closing.add_done_callback(lambda _: self._hang_up())
        return self._closing

    async def _close(self) -> None:
        if procedure := self._procedure:
            procedure.cancel()
            await asyncio.wait([procedure])
        await run(workers.close(self.lease))
        if self.lease.options.forward_output:
            await in_thread(output, lambda: output.finish([self.lease]))
        if self.lease.options.fetch_to:
            await in_thread(fetching, lambda: fetching.finish([self.lease]))

    def _hang_up(self) -> None:
        for stream in self.lease.streams:
            if stream.connection:
                stream.connection.close()

    def _review(self) -> None:
        if self._procedure or self._closing:
            return
        lease, now = self.lease, monotonic()
        lease.check(self._polled)
        if lease.calls and lease.state is LIVE:
            self._send(now)
        self._wake_callers()
        # As the blocking client's watchdog does, we mend an idle env too, or its farm would free it.
        if lease.needs_procedure and (self._waiting or now >= self._rest_until):
            self._watch([])
            self._procedure = detached(self._recover())
            return
        self._watch(lease.streams if lease.state is LIVE else [])
        if not self._timer and (lease.calls if lease.state is LIVE else lease.needs_procedure):
            left = min(stream.deadline for stream in lease.streams) - now - _CLOSE_LOOK_SECONDS
            pause = min(max(left, _CLOSE_LOOK_SECONDS), _ATTEND_SECONDS)
            self._timer = self.loop.call_later(pause, self._on_timer)

    def _send(self, now: float) -> None:
        for stream, request in self.lease.outgoing(now):
            try:
                stream.connection.send(request.op, request.number, request.message)
            except OSError:
                stream.disconnect()
                self.lease.check(self._polled)

    def _on_timer(self) -> None:
        self._timer = None
        self._read()

    def _read(self) -> None:
        lease, now = self.lease, monotonic()
        for stream in self._watched:
            try:
                while (frame := stream.connection.read()) and not lease.receive(stream, frame, now):
                    pass
            except OSError:
                stream.disconnect()
            except FarmError as error:
                lease.reject(error)
        self._polled = now
        self._review()

    def _watch(self, streams: list[Stream]) -> None:
        wanted = {stream: (stream.connection.fd, bool(stream.connection.unsent)) for stream in streams}
        if wanted != self._watched:
            for fd, _ in self._watched.values():
                self.loop.remove_reader(fd)
                self.loop.remove_writer(fd)
            for fd, write in wanted.values():
                self.loop.add_reader(fd, self._read)
                if write:
                    self.loop.add_writer(fd, self._read)  # which also sends what is left
            self._watched = wanted

    async def _recover(self) -> None:
        lease = self.lease
        call = lease.calls[0] if lease.calls else None
        try:
            procedure = recovery.recover(lease, call) if call else recovery.hold_reservation(lease)
            await run(procedure)
        except Exception as error:
            if call:  # it stays queued, and the next call makes a new attempt
                self._fail_callers(error)
        except asyncio.CancelledError:  # by `close`, or because the loop is ending
            lease.end(Closed())
            self._procedure = None
            self._review()
            raise
        self._procedure, self._rest_until = None, monotonic() + _ATTEND_SECONDS * lease.needs_procedure
        self._review()

    def _wake_callers(self) -> None:
        while self._waiting and (call := next(iter(self._waiting))).done:
            if not (done := self._waiting.pop(call)).done():
                done.set_result(None)

    def _fail_callers(self, error: Exception) -> None:
        waiting, self._waiting = self._waiting, {}
        for done in waiting.values():
            if not done.done():
                done.set_exception(error)
