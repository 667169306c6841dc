"""What is meant for one env reaches that env: attributes, options, and its own rows."""

import os
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.error import NoAsyncCallError

import farm_client
from harness import assert_same, play_alike, sync
from sims import Walk, fresh

pytestmark = pytest.mark.filterwarnings("ignore")


def test_attributes_of_unwrapped_are_read_and_assigned_on_the_farm(address):
    local = gymnasium.make("CartPole-v1")
    with gymnasium.Wrapper(farm_client.make("CartPole-v1", address)) as env:
        for one in (env, local):
            one.unwrapped.gravity = 1.0
            one.unwrapped.force_mag *= 2
        assert (env.unwrapped.masspole, env.unwrapped.gravity) == (0.1, 1.0)
        play_alike(env, local, 30)
        for one in (env, local):
            one.unwrapped.np_random = np.random.default_rng(5)
        assert_same(env.reset(), local.reset())
        assert_same(env.unwrapped.state, local.unwrapped.state)
        with pytest.raises(ValueError, match="read-only"):
            env.unwrapped.state[0] = 0


def test_other_names_stay_with_the_client(address):
    with farm_client.make("CartPole-v1", address) as env:
        env.lock = lock = threading.Lock()
        assert env.lock is lock and not env.has_wrapper_attr("lock")
        assert not hasattr(env, "wings")
    assert not hasattr(env, "gravity")


def use_names_of_the_client(env):
    env.tag = 1
    assert env.tag == 1 and not hasattr(env, "wings")


def test_a_forked_child_may_use_the_clients_names_but_not_the_envs(address):
    with farm_client.make("CartPole-v1", address) as env:
        if not (pid := os.fork()):
            try:
                use_names_of_the_client(env)
                with pytest.raises(farm_client.FarmError, match="after forking"):
                    env.gravity = 2.0
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0


def test_the_clients_names_leave_a_crash_for_the_next_call(shared_box):
    with farm_client.make("CartPole-v1", shared_box.address) as env:
        env.reset(seed=0)
        shared_box.kill_worker(env)
        use_names_of_the_client(env)
        with pytest.raises(farm_client.EnvCrashed):
            env.step(0)
        play_alike(env, gymnasium.make("CartPole-v1"), 5)


def test_after_a_take_over_an_assignment_to_the_env_raises(address):
    with farm_client.make("CartPole-v1", address) as env, farm_client.attach(env.lease_id, address):
        use_names_of_the_client(env)
        with pytest.raises(farm_client.LeaseLost):
            env.unwrapped.gravity = 2.0


def test_an_attribute_that_a_reset_creates_replaces_the_clients(address):
    with farm_client.make(fresh(Walk), address) as env:
        local = Walk()
        for one in (env, local):
            one.unwrapped.position, one.unwrapped.tag = -1, 1
            one.reset(seed=0)
        assert (env.position, env.tag) == (local.position, local.tag)


def test_an_attribute_that_cannot_travel_counts_as_missing_and_says_why(address):
    def locked():
        env = gymnasium.make("CartPole-v1")
        env.unwrapped.model = threading.Lock()
        return env

    with farm_client.make(locked, address) as env:
        assert not hasattr(env.unwrapped, "model")
        with pytest.raises(AttributeError, match="lock, which cannot travel"):
            _ = env.unwrapped.model


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_of_options_gives_each_env_its_own(make_vec, kind):
    envs = make_vec(fresh(), 4, envs_per_worker=2)
    options = [{"task": index} for index in range(4)]
    envs.reset(options=kind(options))
    assert envs.get_attr("options") == tuple(options)
    envs.async_reset(options=kind(options[::-1]))
    envs.recv()
    assert envs.get_attr("options") == tuple(options[::-1])
    with pytest.raises(ValueError, match="options lists 2 items for 4 envs"):
        envs.reset(options=options[:2])


def test_a_masked_reset_keeps_the_rows_of_the_other_envs(make_vec):
    envs, twin = make_vec(fresh(Walk), 4, envs_per_worker=2, batch_size=1), sync(Walk, 4)
    envs.reset(seed=0), twin.reset(seed=0)
    for index in (3, 2, 0):  # the second waits for its worker, and the third is overtaken by the reset
        envs.send([1], [index])
    envs.reset(options={"reset_mask": np.arange(4) == 0})
    expected = twin.step([1] * 4)[0]
    for index in (3, 2):
        observations, *_, info = envs.recv()
        assert_same((info["env_id"][0], observations[0]), (np.int64(index), expected[index]))
    envs.send([1], [0])
    assert envs.recv()[4]["time"].tolist() == [1]


def test_a_selection_reaches_its_envs_in_the_order_given(make_vec):
    envs = make_vec(fresh(Walk), 4, envs_per_worker=2)
    chosen = envs.select([3, 0])
    chosen.set_attr("drift", [3.0, 0.5])
    assert envs.get_attr("drift") == (0.5, 0, 0, 3)
    assert (chosen.get_attr("drift"), chosen.has_attr("wings")) == ([3, 0.5], [False, False])
    assert [method() for method in chosen.get_attr("pid")] == chosen.call("pid") == [*envs.call("pid")[::-3]]
    with pytest.raises(IndexError, match="only 4 envs"):
        envs.select([4])


def test_a_step_may_be_started_and_awaited_and_give_each_envs_own_info(make_vec):
    envs, twin = make_vec(fresh(Walk), 3, envs_per_worker=2), sync(partial(Walk), 3)
    assert envs.reset(seed=0, list_infos=True)[1] == [{}] * 3
    twin.reset(seed=0)
    envs.step_async([0, 1, 2])
    assert_same(envs.step_wait(list_infos=True), (*twin.step([0, 1, 2])[:4], [{"time": 1}] * 3))
    with pytest.raises(NoAsyncCallError):
        envs.step_wait()
