"""A signal handler may run between any two lines of a lane. These tests try each line in turn."""

import contextlib
import itertools
import linecache
import os
import signal
import sys
from functools import partial

import numpy as np
import pytest

from farm_client import LeaseLost, convoy, journal, lane
from harness import assert_same, play_alike, sync
from sims import Walk, fresh

FILES = {module.__file__ for module in (convoy, journal, lane)}
ACTIONS = np.ones(2, int)
pytestmark = pytest.mark.filterwarnings("ignore")


def run_with(handler, line, function):
    """Runs `handler` before the `line`th line that `function` runs in our files. Says if it got there."""
    lines, reached, last = itertools.count(), [], {}

    def trace(frame, event, _):
        # No signal is handled on the way out of a `with` block, where tracing visits its first line again.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        leaving = frame.f_lineno < last.get(frame, 0) and text.lstrip().startswith("with ")
        last[frame] = frame.f_lineno
        if event == "line" and not leaving and next(lines) == line:
            reached.append(line)
            handler()
        return trace

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename in FILES else None)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            function()
    finally:
        sys.settrace(previous)
    return bool(reached)


def interrupt():
    raise KeyboardInterrupt


def each_line(attempt):
    """Calls `attempt(line)` until one finds no such line."""
    tried = next(line for line in range(1000) if not attempt(line))
    assert tried > 20


def test_recv_goes_on_at_once_after_an_interrupt_beside_a_reply_of_another_layout(make_vec):
    def step(env, action):
        return np.zeros(2, np.float32), env.time, False, False, {"a": 1, "b": 2} if action else {}

    envs = make_vec(fresh(on_step=step), 2, envs_per_worker=2)

    def attempt(line):
        envs.reset()
        for _ in range(3):
            envs.step(ACTIONS)
        envs.send(ACTIONS * 0)
        reached = run_with(interrupt, line, partial(envs.poll, 30))
        assert envs.poll(30)
        assert envs.recv()[1].tolist() == [4, 4]
        return reached

    each_line(attempt)


def test_closing_in_a_signal_handler_ends_the_step_or_lets_it_finish(make_vec):
    def attempt(line):
        envs, local = make_vec(fresh(Walk), 2, envs_per_worker=2), sync(Walk, 2)
        play_alike(envs, local, 4)

        def step():
            with contextlib.suppress(LeaseLost):
                assert_same(envs.step(ACTIONS), local.step(ACTIONS))

        reached = run_with(envs.close, line, step)
        envs.close()
        return reached

    each_line(attempt)


def test_replay_is_exact_after_an_interrupt_at_each_line(make_vec):
    envs = make_vec(fresh(Walk, length=10**9), 2, envs_per_worker=2, on_crash="replay")
    local = sync(partial(Walk, length=10**9), 2)
    pid = envs.call("pid")[0]
    play_alike(envs, local, 4)

    def catch_up(steps):
        """An interrupted step has run, or it has not."""
        while (expected := local.step(ACTIONS))[4]["time"][0] < steps[4]["time"][0]:
            pass
        assert_same(steps, expected)

    def attempt(line):
        reached = run_with(interrupt, line, partial(envs.step, ACTIONS))
        for _ in range(4):
            catch_up(envs.step(ACTIONS))
        return reached

    each_line(attempt)
    os.kill(pid, signal.SIGKILL)
    assert_same(envs.step(ACTIONS), local.step(ACTIONS))
