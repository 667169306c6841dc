"""Steps a second and the time of a step, from counts that the supervisor reads about once a second.

The page, `farm status` and the metrics all show these figures, and compute none of their own.
"""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_READINGS = 11  # so a steady rate is of the last ten seconds
_HISTORY = 600  # readings
_CYCLES, _CYCLES_SECONDS = 12, 20.0  # a rate is of whole cycles that span this long, but of no more of them
_OUTLIER = 4  # a cycle of this many usual ones was an interruption
_LONGEST_RUN_SECONDS = 120.0  # with rarer pauses, the mean of whole cycles would be stale


class Reading(NamedTuple):
    time: float
    steps: int
    step_seconds: float = 0.0


class Pace(NamedTuple):
    steps_per_second: float = 0.0
    step_time: float | None = None


class Sample(NamedTuple):
    """One worker's counts."""

    lease: str | None
    owner: str | None
    steps: int
    step_seconds: float


class _Start(NamedTuple):
    reading: Reading  # the last before the steps went on
    pause: float  # how long there had been none


class Meter:
    """The mean of the last ten seconds, or of whole cycles if the count rises and pauses in turn.

    A fixed window would swing with the cycles of a trainer that pauses to learn, or of a slow env.
    """

    def __init__(self, first: Reading) -> None:
        self.pace = Pace()
        self._recent = deque([first], maxlen=_READINGS)
        self._rose = first.time  # when the count was last seen higher than before
        self._starts: deque[_Start] = deque(maxlen=_CYCLES + 1)
        self._cycles: list[_Start] = []  # the starts that the rate is taken between

    def read(self, now: Reading) -> None:
        before = self._recent[-1]
        self._recent.append(now)
        if now.steps > before.steps:
            if before.time > self._rose or not self._starts:
                self._starts.append(_Start(before, before.time - self._rose))
                self._cycles = _latest_cycles(self._starts)
            self._rose = now.time
        elif not self.pace.steps_per_second:
            return  # still at rest, as most of a large farm may be
        if self._cycles and self._keeps_its_rhythm(now.time):
            self.pace = _between([self._cycles[0].reading], [self._cycles[-1].reading])
        else:
            # Half against half weighs the middle most, so that a burst enters and leaves the mean gradually.
            recent, half = list(self._recent), len(self._recent) // 2
            self.pace = _between(recent[:half], recent[-half:])

    def _keeps_its_rhythm(self, now: float) -> bool:
        times = [start.reading.time for start in self._cycles]
        cycle = max(later - time for time, later in itertools.pairwise(times))
        pause = max(start.pause for start in self._cycles[1:])
        return now - times[-1] <= 2 * (cycle + 1) and now - self._rose <= 2 * (pause + 1)


def _latest_cycles(starts: Sequence[_Start]) -> list[_Start]:
    """The starts around two or more cycles that are alike, or none."""
    lengths = [later.reading.time - start.reading.time for start, later in itertools.pairwise(starts)]
    count, span = 0, 0.0
    for length, end in zip(reversed(lengths), reversed(starts), strict=False):
        is_odd = length > min(_OUTLIER * statistics.median_low(lengths), _LONGEST_RUN_SECONDS + end.pause)
        if is_odd or (count >= 2 and span >= _CYCLES_SECONDS):
            break
        count, span = count + 1, span + length
    return list(starts)[-1 - count :] if count >= 2 else []


def _between(earlier: list[Reading], later: list[Reading]) -> Pace:
    columns = zip(zip(*earlier, strict=True), zip(*later, strict=True), strict=True)
    seconds, steps, spent = (sum(new) - sum(old) for old, new in columns)
    return Pace(steps / seconds, spent / steps if spent > 0 else None) if min(steps, seconds) > 0 else Pace()


class Rates:
    """Of each lease's worker, and of all that each token reaches. One thread calls `read`, and any the rest.

    A token's rate is the sum of its workers', so that a total agrees with the rows below it. To that comes a
    rate for the steps that no row has: those of leases that ended between two readings.
    """

    def __init__(self) -> None:
        self._time: float | None = None
        self._samples: Mapping[str, Sample] = {}
        self._meters: dict[tuple[str, str | None], Meter] = {}  # by worker and lease
        self._in_rows: Counter[str] = Counter()  # steps, by owner
        self._rest: dict[str, Meter] = {}
        self._history: dict[str, deque[tuple[float, float]]] = {}

    def read(self, time: float, workers: Mapping[str, Sample], exited: Mapping[str, int]) -> None:
        """`exited` has, for each token's id, the steps of its workers that are gone."""
        meters: dict[tuple[str, str | None], Meter] = {}
        totals, rates = Counter(exited), dict.fromkeys(exited, 0.0)
        for name, sample in workers.items():
            owners = {"", sample.owner or ""} & exited.keys()
            totals.update(dict.fromkeys(owners, sample.steps))
            if sample.lease and self._time is not None:
                old = self._samples.get(name)
                is_known = old and old.steps <= sample.steps  # one that was started again counts from 0
                last = Reading(self._time, *(old[2:] if old and is_known else (0, 0.0)))
                meter = (is_known and self._meters.get((name, sample.lease))) or Meter(last)
                meter.read(Reading(time, sample.steps, sample.step_seconds))
                meters[name, sample.lease] = meter
                for owner in owners:
                    self._in_rows[owner] += sample.steps - last.steps
                    rates[owner] += meter.pace.steps_per_second
        rest, history = {}, {}
        for owner in exited:
            reading = Reading(time, totals[owner] - self._in_rows[owner])
            if known := self._rest.get(owner):
                known.read(reading)
            rest[owner] = known or Meter(reading)
            history[owner] = self._history.get(owner) or deque(maxlen=_HISTORY)
            history[owner].append((time, rates[owner] + rest[owner].pace.steps_per_second))
        self._time, self._samples = time, workers
        self._meters, self._rest, self._history = meters, rest, history

    def of(self, worker: str, lease: str | None) -> Pace:
        meter = self._meters.get((worker, lease))
        return meter.pace if meter else Pace()

    def of_ended_leases(self, owner: str) -> float:
        meter = self._rest.get(owner)
        return meter.pace.steps_per_second if meter else 0.0

    def history(self, owner: str) -> list[tuple[float, float]]:
        """Times and rates, oldest first."""
        return list(self._history.get(owner, ()))
