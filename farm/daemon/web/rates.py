"""Turns a count that is read about once a second into a rate. The page and `farm status` both use it."""

from __future__ import annotations

import itertools
import statistics
from collections import deque
from typing import NamedTuple

_RISES = 6  # how many a slow count's rate is the mean of
_PAUSE = 4  # a gap of this many usual gaps is a pause, and no longer a slow pace


class _Reading(NamedTuple):
    number: int
    time: float
    total: int


class Meter:
    """A count that rises at every reading is measured since the reading before.

    That would make 1, 0, 0, 0, 0 of a step every 5 s. So a slower one is measured from rise to rise.
    """

    def __init__(self, time: float, total: int) -> None:
        self.rate = 0.0
        self._last = _Reading(0, time, total)
        self._rises: deque[_Reading] = deque(maxlen=_RISES)

    def read(self, time: float, total: int) -> None:
        before, now = self._last, _Reading(self._last.number + 1, time, total)
        self._last = now
        if total > before.total:
            self._rises.append(now)
        elif not self.rate:
            return  # still at rest, as most of a large farm may be
        first, last = self._slow_run() or (before, now)
        seconds = last.time - first.time
        self.rate = max(0, last.total - first.total) / seconds if seconds > 0 else 0.0

    def _slow_run(self) -> tuple[_Reading, _Reading] | None:
        """The first and last rise since the latest pause, if some readings between them saw none."""
        gaps = [later.number - rise.number for rise, later in itertools.pairwise(self._rises)]
        if len(gaps) < 2:
            return None
        pause = _PAUSE * statistics.median_low(gaps)
        run = list(itertools.takewhile(lambda gap: gap <= pause, reversed(gaps)))
        if max(run, default=1) == 1 or self._last.number - self._rises[-1].number > pause:
            return None
        return self._rises[-1 - len(run)], self._rises[-1]


class Rates:
    """Steps a second of one daemon, and of each of its workers."""

    def __init__(self) -> None:
        self._meters: dict[str | None, Meter] = {}  # None is the whole farm

    def read(self, time: float, total: int, workers: dict[str, int]) -> None:
        counts: list[tuple[str | None, int]] = [(None, total), *workers.items()]
        meters = {}
        for name, count in counts:
            if meter := self._meters.get(name):
                meter.read(time, count)
            meters[name] = meter or Meter(time, count)
        self._meters = meters  # in one assignment, since other threads call `of`

    def of(self, worker: str | None = None) -> float:
        meter = self._meters.get(worker)
        return meter.rate if meter else 0.0
