"""State that outlives an episode survives a replay, and a recycle that may lose it says so."""

import warnings

import gymnasium
import numpy as np
import pytest

import farm_client
from harness import assert_same, play_alike


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(one.message) for one in caught if "afresh" in str(one.message)]


@pytest.mark.slow
def test_an_env_that_keeps_its_world_is_replayed_from_its_construction(shared_box):
    local = gymnasium.make("BipedalWalker-v3", max_episode_steps=60)
    with farm_client.make(
        "BipedalWalker-v3", shared_box.address, on_crash="replay", max_episode_steps=60
    ) as env:
        play_alike(
            env, local, 300, before_step=lambda step: step == 90 and shared_box.kill_worker(env, wait=True)
        )


@pytest.mark.slow
def test_colours_that_an_earlier_episode_chose_survive_a_replay(shared_box):
    local = gymnasium.make("CarRacing-v3", domain_randomize=True)
    with farm_client.make(
        "CarRacing-v3", shared_box.address, on_crash="replay", domain_randomize=True
    ) as env:
        for one in (env, local):
            one.reset(seed=0)
            one.reset(options={"randomize": False})
        shared_box.kill_worker(env, wait=True)
        assert_same(env.step(np.zeros(3, np.float32)), local.step(np.zeros(3, np.float32)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kwargs"), [("BipedalWalker-v3", {}), ("Pendulum-v1", {"g": 3.0})])
def test_recycling_an_env_or_arguments_that_no_test_has_cleared_warns(serve, name, kwargs):
    with farm_client.make(name, serve("--recycle-resets", 1).address, **kwargs) as env:
        assert len(warnings_of(lambda: [env.reset() for _ in range(3)])) == 1


@pytest.mark.slow
def test_what_a_call_has_changed_survives_a_replay(shared_box):
    local = gymnasium.make("Hopper-v5")
    local.unwrapped.model.opt.gravity.fill(0.0)
    with farm_client.make("Hopper-v5", shared_box.address, on_crash="replay") as env:
        env.reset()
        env.call("model.opt.gravity.fill", 0.0)
        env.reset()
        shared_box.kill_worker(env, wait=True)
        assert_same(env.get_wrapper_attr("model.opt.gravity"), np.zeros(3))
        play_alike(env, local, 40)


@pytest.mark.slow
def test_an_assignment_that_a_checkpoint_cannot_hold_survives_a_replay(shared_box):
    deep = 0
    for _ in range(farm_client.protocol.limits.NESTING - 6):  # it fits a request, and not a checkpoint
        deep = [deep]
    with farm_client.make("CartPole-v1", shared_box.address, on_crash="replay") as env:
        env.set_wrapper_attr("deep", deep)
        env.reset()
        shared_box.kill_worker(env, wait=True)
        assert env.get_wrapper_attr("deep") == deep


def test_an_assignment_comes_back_on_the_layer_that_had_it(shared_box):
    local = gymnasium.make("Pendulum-v1")  # it has no `state` until its first reset
    with farm_client.make("Pendulum-v1", shared_box.address, on_crash="replay") as env:
        for one in (env, local):
            one.reset(seed=0)
            one.set_wrapper_attr("state", np.zeros(2))
            one.reset()
        shared_box.kill_worker(env, wait=True)
        for one in (env, local):
            one.set_wrapper_attr("state", np.ones(2))
        assert_same(env.step(np.zeros(1, np.float32)), local.step(np.zeros(1, np.float32)))


@pytest.mark.slow
def test_what_an_earlier_holder_set_on_a_reused_env_survives_a_replay(serve):
    box = serve("--reuse", "--workers", 1)
    with farm_client.make("CartPole-v1", box.address) as env:
        env.set_wrapper_attr("gravity", 1.0)
    with farm_client.make("CartPole-v1", box.address, on_crash="replay") as env:
        env.reset()
        box.kill_worker(env, wait=True)
        assert env.get_wrapper_attr("gravity") == 1.0


@pytest.mark.slow
def test_a_recycle_warns_once_of_calls_and_never_of_reading_or_rendering(serve):
    box = serve("--allow-code", "--recycle-resets", 1)
    with farm_client.make_vec(
        "CartPole-v1", 2, box.address, envs_per_worker=2, render_mode="rgb_array"
    ) as envs:
        envs.reset()
        envs.get_attr("gravity"), envs.render(), envs.set_attr("gravity", 2.0)
        assert warnings_of(envs.reset) == []
        envs.call("state.fill", 0.0)
        (warning,) = warnings_of(envs.reset)
        assert "state.fill" in warning
        envs.call("state.fill", 0.0)
        assert warnings_of(envs.reset) == []


@pytest.mark.slow
def test_reading_and_rendering_keep_the_journal_short(shared_box):
    kwargs = {"on_crash": "replay", "journal_bytes": 40_000, "render_mode": "rgb_array"}
    with farm_client.make("CartPole-v1", shared_box.address, **kwargs) as env:
        env.reset()
        env.call("gravity"), env.render()
        play_alike(env, gymnasium.make("CartPole-v1"), 400)
        env.reset()
        shared_box.kill_worker(env, wait=True)
        assert env.step(0)[4] == {}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_replayed_leak_counts_towards_the_memory_limit(serve):
    box = serve("--import", "sims", "--recycle-memory", "45MiB")
    with farm_client.make("Walk-v0", box.address, on_crash="replay", leak=1 << 20) as env:
        pids = []
        for episode in range(7):  # each leaks 10 MiB, and the first does not count
            env.reset()
            if episode == 4:
                box.kill_worker(env, wait=True)
            env.step_many([0] * 10)
            pids.append(env.call("pid"))
        assert pids[4] == pids[5] != pids[6]
