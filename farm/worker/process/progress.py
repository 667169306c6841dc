"""A request of many parts, such as the resets of packed envs, gives each part its own deadline."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import monotonic

from farm.worker.process import memory, status_block

_QUIET_SECONDS = 0.25  # well within the slack that a holder adds to each deadline


class Progress:
    """Moves the deadline that the keeper enforces, and tells the holder, who keeps one too."""

    def __init__(
        self, status: status_block.Status, report: Callable[[], None], flush: Callable[[], None]
    ) -> None:
        self._status, self._report, self._flush = status, report, flush
        self._report_at = math.inf
        self._measured_at = 0.0, 0.0  # the phase, and the number of replayed steps

    @property
    def allowed(self) -> float:
        return self._status.allowed_seconds

    def next_step(self) -> None:
        """In a rollout, during which the reply to the last one may still be going out."""
        status, now = self._status, monotonic()
        if now > self._report_at:
            self.renew()
        else:  # all that `renew` would do, without the cost of its call
            status.deadline = now + status.allowed_seconds
        self._flush()

    def begin(self, seconds: float, reporting: bool) -> float:
        """Starts a request whose parts may each take `seconds`. Returns the time."""
        if self._status.memory_limit:
            self._check_memory()
        now = monotonic()
        self._status.allowed_seconds = seconds
        self._status.deadline = now + seconds
        self._report_at = now + _QUIET_SECONDS if reporting else math.inf
        return now

    def renew(self, seconds: float | None = None) -> float:
        """Starts a part, which has `seconds` if not the usual time. Returns what the last part had left."""
        status, now = self._status, monotonic()
        left = status.deadline - now
        status.deadline = now + (status.allowed_seconds if seconds is None else seconds)
        if now > self._report_at:
            self._report_at = now + _QUIET_SECONDS
            self._report()
        return left

    def _check_memory(self) -> None:
        """A build or a replay that has passed --worker-memory must fail before the next request is answered.

        Else the holder would get a few steps until the keeper's next look, and rebuild again without end.
        """
        stage = self._status.phase, self._status.replayed_steps
        if stage != self._measured_at:
            self._measured_at = stage
            memory.await_look(self._status)
