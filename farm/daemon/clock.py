"""The time for which this daemon has run. Every timeout of the daemon's goes by it.

Nobody can reach a daemon that is stopped (SIGSTOP) or whose machine is paused, so that time must count
against nobody. A pause shows as a gap between two readings: whoever waits reads the clock at each tick.
"""

from __future__ import annotations

import threading
import time

TICK_SECONDS = 0.5  # the longest that a waiting thread may go without calling `now`
_PAUSE_SECONDS = 2 * TICK_SECONDS  # a longer gap was a pause
_COUNTED_SECONDS = 0.1  # of each pause, so that time passes even on a box that always runs us late


class _Clock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last = time.monotonic()
        self._paused = 0.0

    def now(self) -> float:
        with self._lock:
            previous, self._last = self._last, time.monotonic()
            if (gap := self._last - previous) > _PAUSE_SECONDS:
                self._paused += gap - _COUNTED_SECONDS
            return self._last - self._paused


now = _Clock().now  # one for the process, since it is the process that is paused
