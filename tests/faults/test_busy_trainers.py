"""A trainer that is busy elsewhere reads its replies late. That must never look like a fault of the env."""

import gc
import os
import select
import signal
import time

import gymnasium
import numpy as np
import pytest

import farm_client
from farm_client import EnvCrashed, FarmUnavailable
from harness import Relay, assert_same, learn, play_alike, sync, wait_until
from sims import Walk, fresh


@pytest.mark.slow
def test_a_reply_that_lies_unread_past_its_deadline_is_no_timeout(serve):
    box, local = serve("--import", "sims"), Walk()
    with farm_client.make("Walk-v0", box.address, call_timeout=1) as env:
        play_alike(env, local, 1)
        first = env.step_async(1)
        box.kill()
        learn(1.5)
        second = env.step_async(1)
        learn(1.5)
        assert_same([first.result(), second.result()], [local.step(1), local.step(1)])
        box.start()


@pytest.mark.slow
def test_a_step_that_waited_for_a_new_connection_has_its_whole_deadline(serve):
    box = serve("--import", "sims", "--allow-code")
    slow = fresh(Walk, pause=1.5)
    with (
        Relay(box.address) as relay,
        farm_client.make(slow, relay.address, call_timeout=3, acquire_timeout=4) as env,
    ):
        env.reset()
        relay.cut()
        learn(0.3)
        pending = env.step_async(0)
        learn(8)
        assert not pending.result()[3]


@pytest.mark.slow
def test_a_failure_to_reconnect_is_not_raised_once_the_farm_is_back(serve):
    box, local = serve("--import", "sims", "--workers", 3, "--grace", 1000), sync(Walk, 3)
    with (
        Relay(box.address) as relay,
        farm_client.make_vec("Walk-v0", 3, relay.address, acquire_timeout=3) as envs,
    ):
        play_alike(envs, local, 1)
        relay.refuses = True
        relay.cut()
        envs.step_async([1, 1, 1])
        with pytest.raises(FarmUnavailable):
            envs.step_wait()
        learn(5)
        relay.refuses = False
        assert_same(envs.step_wait(), local.step([1, 1, 1]))


@pytest.mark.slow
def test_an_env_that_is_dropped_with_a_step_in_flight_is_freed_without_the_garbage_collector(serve):
    box = serve("--grace", 1)
    env = farm_client.make("CartPole-v1", box.address)
    env.reset()
    gc.disable()
    try:
        env.step_async(0)
        del env
        wait_until(lambda: box.status()["leases"] == 0)
    finally:
        gc.enable()


def test_close_waits_for_the_env_though_the_last_reply_was_never_read(address, tmp_path):
    class Recording(gymnasium.Wrapper):
        def close(self):
            time.sleep(0.3)
            (tmp_path / "video").touch()

    env = farm_client.make(fresh(), address, wrappers=[Recording])
    env.reset()
    env.step_async(0)
    (stream,) = env._lease.streams
    wait_until(lambda: select.select([stream.connection.fd], [], [], 0)[0] or not stream.waiting)
    env.close()
    assert (tmp_path / "video").exists()


def test_a_crash_counts_the_envs_that_are_still_stepping_as_unfinished(make_vec, tmp_path):
    def step(env, action):
        if action == 0:
            (tmp_path / "stepped").touch()
        if action == 1:
            wait_until((tmp_path / "stepped").exists)
            time.sleep(0.5)  # for that env's reply
            os.kill(os.getpid(), signal.SIGKILL)
        while action == 2 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return np.zeros(2), 0.0, False, False, {}

    envs = make_vec(fresh(on_step=step), 3, envs_per_worker=1)
    envs.reset()
    with pytest.raises(EnvCrashed, match=r"Envs \[0, 2\] did not finish"):
        envs.step([1, 0, 2])
    (tmp_path / "go").touch()


def test_a_masked_reset_leaves_the_result_of_step_async_to_be_collected(make_vec):
    envs, local = make_vec(fresh(Walk), 2), sync(Walk, 2)
    play_alike(envs, local, 1)
    envs.step_async([1, 1])
    expected = local.step([1, 1])
    envs.reset(options={"reset_mask": np.array([True, False])})
    assert_same(envs.step_wait(), expected)
