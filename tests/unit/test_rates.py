"""The rates and step times of the page, `farm status` and the metrics, with a given clock."""

import itertools
import random

import pytest

from farm.daemon.processes.rates import Meter, Pace, Rates, Reading, Sample


def clock(seconds):
    """The daemon reads a little less often than once a second."""
    jitter = random.Random(0)
    ticks = itertools.accumulate(iter(lambda: 1 + 0.1 * jitter.random(), None))
    return itertools.takewhile(lambda time: time < seconds, ticks)


def cycling(collects, learns, steps):
    """The count at any time of a trainer that takes `steps`, and then pauses."""

    def count(time):
        cycles, within = divmod(time, collects + learns)
        return int(steps * (cycles + min(within / collects, 1)))

    return count


def rates(count, seconds, since=0):
    meter, found = Meter(Reading(0, 0)), []
    for time in clock(seconds):
        meter.read(Reading(time, count(time)))
        found += [meter.pace.steps_per_second] * (time >= since)
    assert found
    return found


@pytest.mark.parametrize(
    ("collects", "learns", "steps"),
    [
        *((0.01, period, 1) for period in (0.7, 1.5, 2.7, 5, 90)),  # slow envs
        *((collects, 1.5, 2048) for collects in (0.1, 0.5, 1, 3)),
        *((2, 8, 2048), (0.5, 30, 2048), (20, 5, 50_000), (60, 5, 50_000), (100, 300, 50_000)),
    ],
)
def test_steps_that_come_in_cycles_read_as_their_mean(collects, learns, steps):
    period = collects + learns
    settled = max(25, 2 * period + 2)
    found = rates(cycling(collects, learns, steps), settled + max(100, 3 * period), since=settled)
    assert found == pytest.approx([steps / period] * len(found), rel=0.12)


def test_a_steady_rate_is_right_at_once_and_follows_a_change_within_the_window():
    assert rates(lambda time: int(1000 * time), 30) == pytest.approx([1000] * 28, rel=0.01)
    slowed = rates(lambda time: int(1000 * min(time, 30) + 10 * time), 60, since=42)
    assert slowed == pytest.approx([10] * len(slowed), rel=0.02)


@pytest.mark.parametrize(
    ("collects", "learns", "soon"), [(1, 0, 12), (0.1, 5, 14), (100, 5, 14), (1, 30, 65)]
)
def test_a_trainer_that_stops_soon_reads_as_zero(collects, learns, soon):
    count = cycling(collects, learns, 1000)
    assert not any(rates(lambda time: count(min(time, 400)), 600, since=400 + soon))


def test_rare_or_long_interruptions_do_not_linger_in_the_rate():
    hiccups = cycling(300, 3, 300_000)
    slowed = rates(lambda time: hiccups(min(time, 950)) + int(10 * time), 1000, since=962)
    assert slowed == pytest.approx([10] * len(slowed), rel=0.02)
    count = cycling(0.5, 3.5, 400)
    resumed = rates(lambda time: count(min(time, 100) + max(time - 200, 0)), 260, since=214)
    assert resumed == pytest.approx([100] * len(resumed), rel=0.12)


def test_the_step_time_leaves_out_pauses_and_follows_the_env():
    meter, count = Meter(Reading(0, 0)), cycling(1, 4, 50)
    for time in clock(100):
        early = count(min(time, 50))
        meter.read(Reading(time, count(time), 0.02 * early + 0.005 * (count(time) - early)))
        if not 50 < time < 85:
            assert meter.pace.step_time == pytest.approx(0.02 if time <= 50 else 0.005)


def farm(workers, seconds, exited=lambda time: 0):
    """Yields the time and the rates after each reading. `workers` gives the samples at a time."""
    figures = Rates()
    for time in (0, *clock(seconds)):
        figures.read(time, workers(time), {"": exited(time), "vision": 0})
        yield time, figures


def test_a_total_is_the_sum_of_its_rows_and_a_named_token_has_only_its_own():
    pausing = cycling(0.5, 15, 20_150)

    def workers(time):
        return {"a": Sample("1", "vision", pausing(time), 0), "b": Sample("2", "", int(18 * time), 0)}

    for time, figures in farm(workers, 100):
        a, b = (figures.of(*key).steps_per_second for key in ("a1", "b2"))
        assert [figures.history(owner)[-1] for owner in ("", "vision")] == [(time, a + b), (time, a)]
        assert time < 35 or a + b == pytest.approx(1318, rel=0.05)


def test_leases_too_short_for_a_row_count_in_the_total():
    def reused(time):  # a new lease at each reading
        return {"a": Sample(str(time), "", int(100 * time), 0), "b": Sample(None, "", int(20 * time), 0)}

    *_, (_, figures) = farm(reused, 30, exited=lambda time: int(3 * time))
    assert figures.history("")[-1][1] == pytest.approx(123, rel=0.02)
    assert figures.of("b", None) == Pace() and figures.history("vision")[-1][1] == 0


def test_what_a_worker_did_under_the_last_daemon_or_its_last_lease_is_in_no_rate():
    def workers(time):
        return {"a": Sample("1" if time < 20 else "2", "", 10**6 + int(50 * min(time, 15)), 9.0)}

    for time, figures in farm(workers, 25):
        assert figures.history("")[-1][1] < 51 and (time < 20 or figures.of("a", "2") == Pace())


def test_a_worker_that_is_started_again_gives_no_negative_rate():
    def workers(time):
        return {"a": Sample("1", "", int(100 * (time % 20)), 0)}

    assert all(figures.history("")[-1][1] >= 0 for _, figures in farm(workers, 50))
