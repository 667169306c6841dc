"""Calls on one lease, in order, with what happens when its worker dies or is due to be replaced.

env, vector env, stock proxy
    -> Lease   queues calls, applies on_crash
    -> Group   rebuilds and moves the envs     (recovery.py)
    -> Stream  reconnects and resends          (stream.py)
    -> Wire    frames on a socket              (wire.py)
"""

from __future__ import annotations

import logging
import os
import threading
import warnings
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from farm_client.protocol import limits
from farm_client.protocol.errors import FarmError, LeaseLost, ProtocolError
from farm_client.protocol.messages import JOURNALLED, STEPS, Notes, Op
from farm_client.protocol.replies import encode_action, encode_actions
from farm_client.protocol.rows import Rows
from farm_client.protocol.text import printable
from farm_client.protocol.values import decode, encode
from farm_client.recovery import Group
from farm_client.stream import Crashed, Request
from farm_client.transport.wire import Wire

if TYPE_CHECKING:
    from farm_client.lane import Lane

log = logging.getLogger("farm_client")

_CRASHES_PER_CALL = 4
_ENCODERS = {Op.STEP: encode_action, Op.STEP_BATCH: encode_actions}
_WHAT_FOLLOWS = {
    "raise": "The next reset starts a new worker.",
    "truncate": "Its episodes end, and a new worker takes over.",
    "replay": "A new worker replays its episodes.",
}
_pid = os.getpid()  # kept here, since asking for it at each step would be a system call


def _note_fork() -> None:
    global _pid
    _pid = os.getpid()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class Call(Request):
    parts: list[Any] = []  # noqa: RUF012 - replaced, never changed
    rows: Rows | None = None  # the same as `parts`, if a lane has them at hand
    lane: Lane | None = None  # while that keeps the call off the books
    errors: Sequence[FarmError] = ()  # one for each env that raised
    parked: dict[int, bytes] | None = None
    crashes = 0
    ran = done = False


class Lease:
    """Thread-safe. A call that is interrupted stays at the head of the queue, so it runs exactly once."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.calls: deque[Call] = deque()
        self.lane: Lane | None = None  # while it is open, nothing else may use the stream
        self.lock = threading.RLock()
        self._pid = _pid

    @property
    def id(self) -> str:
        return self.group.stream.grant.lease

    @property
    def bytes_moved(self) -> int:
        wire = self.group.stream.wire
        return wire.bytes_moved if wire else 0

    def call(self, op: int, *args: Any) -> list[Any]:
        return self.result(self.submit(op, args))

    def submit(self, op: int, args: Any, name: str = "arguments", repeats: int = 1) -> Call:
        """Sends the call, or queues it behind others. It waits only while another thread has the lease."""
        group = self.group
        message = _ENCODERS.get(op, encode)(args, name)
        call = Call(op, message, None if repeats == 1 else repeats * group.stream.timeout)
        if _pid != self._pid:
            raise FarmError("This env belongs to the process that made it. Make another one after forking.")
        with self.lock:
            if self.lane:
                self.lane.hand_over()
            if group.closed:
                raise LeaseLost("This env is closed. Make a new one.")
            if self.calls:
                limits.check("The queue of calls", len(self.calls) + 1, limits.QUEUED_CALLS, "Collect some.")
                self.calls.append(call)
            else:
                self.calls.append(call)
                self._send(call)
        return call

    def finish(self, call: Call) -> Call:
        """Waits for the call. What its envs raised is left in `call.errors`."""
        with self.lock:
            if self.lane:
                self.lane.hand_over()
            calls = self.calls
            while not call.done:
                self._complete(calls[0] if calls else call)  # none if a signal handler closed us in mid-step
                calls.popleft()
                if calls:
                    self._send(calls[0])
            if calls and calls[0] is call:  # an interrupt came between the last two steps
                calls.popleft()
        return call

    def result(self, call: Call) -> list[Any]:
        if self.finish(call).errors:
            raise call.errors[0]
        return call.parts

    def only(self, call: Call, length: int = 2) -> Any:
        """The result of a call on a single env: a tuple of at least `length` items."""
        if self.finish(call).errors:
            raise call.errors[0]
        parts = call.parts
        if len(parts) != 1 or type(parts[0]) is not tuple or len(parts[0]) < length:
            raise self.malformed()
        return parts[0]

    def malformed(self) -> ProtocolError:
        return ProtocolError(f"{self.group.where()} sent a malformed reply.")

    def awaited(self, call: Call) -> Wire | None:
        """The wire to watch until `poll(call)` has something to do. None if it takes `finish(call)`."""
        if lane := self.lane:
            lane.hand_over()
        group = self.group
        stream = group.stream
        plain = stream.awaits(call) and not (group.down or group.former) and monotonic() < stream.deadline
        wire = stream.wire if plain else None
        return None if wire and wire.reader.end and wire.reader.holds_frame() else wire  # it won't be heard

    def poll(self, call: Call) -> bool:
        """Finishes an awaited call if that takes no waiting, and says whether it is done."""
        group = self.group
        with self.lock:  # with a bare acquire, Ctrl-C could leave it held
            if self.lane:
                self.lane.hand_over()
            reply = None if group.down or group.former else group.stream.poll(call)
            if reply and not (reply[1] and reply[1].suspended):
                self.finish(call)
        return call.done

    def close(self, *, in_use: bool = False) -> None:
        """Never raises, and does not wait for a call that another thread has in flight."""
        if self.group.closed or _pid != self._pid:
            return
        free = not in_use and self.lock.acquire(blocking=False)
        try:
            if free and self.lane:
                self.lane.hand_over()
            self.group.close(in_use=not free)
        finally:
            if free:
                self.lock.release()

    def _send(self, call: Call) -> None:
        group = self.group
        if not group.down and not group.closed:
            group.stream.send(call)
            if group.former:
                group.former.send(call)

    def _complete(self, call: Call) -> None:
        group = self.group
        while not call.done:
            if group.closed:
                raise LeaseLost("This env is closed. Make a new one.")
            try:
                if group.down:
                    self._rebuild(call)
                    continue
                if not call.ran:
                    self._run(call)
                if call.parked:
                    self._take_in(call, *group.move(call.parked, call.op))
                    call.parked = None
                call.done = True
            except Crashed as crashed:
                self._survive(call, crashed)
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                if isinstance(error, FarmError) or not call.ran:
                    raise
                call.errors, call.done = [self.malformed()], True

    def _rebuild(self, call: Call) -> None:
        try:
            self.group.rebuild(call.parked or ())
        except FarmError as error:  # no worker has this call, so it can fail for good
            call.errors, call.done = [error], True

    def _run(self, call: Call) -> None:
        group = self.group
        parts, notes = group.stream.exchange(call)
        if notes is None and group.former is None and call.op != Op.SET:
            call.parts, call.ran = parts, True
            if group.seen:
                group.seen.add(call.op, parts)
            return
        replies = [(parts, notes), group.former.exchange(call)] if group.former else [(parts, notes)]
        call.ran = True
        if group.build.track and call.op in JOURNALLED:
            group.journal.record(Request(call.op, call.message, call.seconds))
        for reply in replies:
            self._take_in(call, *reply)
        if call.op == Op.SET:
            self._remember_attribute(call)

    def _take_in(self, call: Call, parts: list[Any], notes: Notes | None) -> None:
        group = self.group
        call.parts = call.parts + parts
        if group.seen:
            group.seen.add(call.op, parts)
        if notes is None:
            return
        group.journal.note(notes)
        if notes.suspended:
            call.parked = (call.parked or {}) | notes.suspended
        if notes.failures:
            errors = [f.to_error(group.where(f.index), group.index(f.index)) for f in notes.failures]
            call.errors = [*call.errors, *errors]
        for warning in notes.warnings:
            warnings.warn(f"{group.where()}: {printable(warning)}", stacklevel=2)

    def _remember_attribute(self, call: Call) -> None:
        name, values, *_ = decode(call.message)
        for place, was_set in call.parts:
            if was_set:
                self.group.attributes.setdefault(place, {})[name] = values[place]

    def _survive(self, call: Call, crashed: Crashed) -> None:
        group, mode = self.group, self.group.options.on_crash
        limit = _CRASHES_PER_CALL if call.op in STEPS else 2
        culprit = crashed.crash.index if crashed.crash.index in range(group.size) else None
        error = crashed.to_error(
            group.where(culprit), _WHAT_FOLLOWS[mode if call.crashes + 1 < limit else "raise"]
        )
        log.warning("%s", error)
        group.abandon()
        call.crashes += 1
        nothing_lost = len(call.parked or ()) == group.size
        if call.crashes >= limit or (mode == "raise" and not nothing_lost):
            call.errors, call.done = [error], True
            if call.parked:
                group.journal.forget(call.parked)
        elif call.crashes > 1:  # the step crashed it again: give up that env's episode, then all of them
            spare_others = call.crashes == 2 and culprit is not None
            group.journal.forget([culprit or 0] if spare_others else range(group.size))
