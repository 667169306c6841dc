"""Ctrl-C before each line that the client runs for a restore, a snapshot or a fork."""

import contextlib
import gc

import numpy as np
import pytest

import farm_client
from harness import assert_same, wait_until
from interrupts import interrupt, run_with

pytestmark = pytest.mark.slow


def interrupted_at_lines(function, stride):
    """Yields after each interrupted call, until one has run to its end."""
    for line in range(0, 5000, stride):
        if not run_with(interrupt, line, function):
            assert line > 10 * stride
            return
        yield
    raise AssertionError("the call has no end")


def totals(envs):
    """Each env counts all its steps, so this tells which state it was in."""
    return envs.step(np.zeros(2, int))[0][:, 1].tolist()


@pytest.fixture(params=["raise", "replay"])
def farm_and_envs(request, serve):
    box = serve("--import", "sims", "--workers", 4)
    options = {"envs_per_worker": 1, "length": 10**6, "on_crash": request.param}
    with farm_client.make_vec("Walk-v0", 2, box.address, **options) as envs:
        envs.reset(seed=0)
        yield box, envs


def test_an_interrupted_restore_happens_to_all_envs_or_none(farm_and_envs):
    box, envs = farm_and_envs
    snapshot, outcomes = envs.snapshot(), set()
    expected, before = envs.step(np.zeros(2, int)), 1
    for _ in interrupted_at_lines(lambda: envs.restore(snapshot), 5):
        first, second = totals(envs)
        assert first == second and first in (1, before + 1)
        outcomes.add(first == 1)
        before = first
    assert outcomes == {True, False}
    assert_same(envs.step(np.zeros(2, int)), expected)
    wait_until(lambda: len(box.held()) == 2)
    assert not box.status()["crashes"]


def test_an_interrupted_snapshot_leaves_the_envs_as_they_were(farm_and_envs):
    box, envs = farm_and_envs
    for count, _ in enumerate(interrupted_at_lines(envs.snapshot, 11), 1):
        assert totals(envs) == [count] * 2
    envs.close()
    wait_until(lambda: not box.processes("snapshots"))


def test_an_interrupted_fork_leaves_no_copy_behind(serve):
    box = serve("--import", "sims", "--workers", 40, "--grace", 0.5)
    with farm_client.make("Walk-v0", box.address, length=10**6) as env:
        env.reset(seed=0)
        with contextlib.ExitStack() as stack:
            forks = interrupted_at_lines(lambda: stack.enter_context(env.fork()[0]), 29)
            for count, _ in enumerate(forks, 1):
                assert env.step(0)[0][1] == count
        gc.collect()  # an env that was made and never returned is dropped like any other
        wait_until(lambda: len(box.held()) == 1)
