"""The rates that the page and `farm status --watch` show."""

import itertools

import pytest

from farm.daemon.web.rates import Meter


def rates(steps_each_second):
    meter, found = Meter(0, 0), []
    for second, total in enumerate(itertools.accumulate(steps_each_second), 1):
        meter.read(second, total)
        found.append(meter.rate)
    return found


@pytest.mark.parametrize(("period", "envs"), [(5, 1), (5, 64), (1.5, 1), (2.7, 8), (90, 1)])
def test_a_slow_pace_reads_as_a_steady_rate(period, envs):
    steps = [envs * (int((second + 1) / period) - int(second / period)) for second in range(int(30 * period))]
    settled = rates(steps)[int(7 * period) :]
    assert settled == pytest.approx([envs / period] * len(settled), rel=0.1)


def test_a_fast_pace_shows_its_pauses_at_once():
    steps = [900, 1000, 1100, 1000, 0, 0, 0, 0, 0, 0, 400, 1000, 0]
    assert rates(steps) == steps


def test_a_lone_burst_is_not_taken_for_a_pace():
    steps = [0] * 50 + [5000] + [0] * 50
    assert rates(steps) == steps


def test_a_slow_pace_that_stops_reads_as_zero():
    found = rates([1, 0, 0, 0, 0] * 6 + [0] * 20)
    assert (found[29], found[-1]) == (0.2, 0)


def test_a_count_that_falls_gives_no_negative_rate():
    assert rates([10, -5, 10]) == [10, 0, 10]
