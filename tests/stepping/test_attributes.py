"""What a trainer does to a remote env's attributes has the effect that it has locally, or is refused."""

import asyncio
import copy
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeReward, RescaleAction

import farm_client
from harness import assert_same
from worker_sims import Editing, PlainTunable, Tunable, Writer


@pytest.fixture(scope="module")
def box(serve_module):
    """None of this needs --allow-code."""
    names = [f"{name}=worker_sims:{name}" for name in ("Tunable", "PlainTunable", "Editing", "Writer")]
    flags = [word for name in [*names, "CartPole-v1", "Pendulum-v1"] for word in ("--env", name)]
    return serve_module(*flags)


@pytest.fixture
def env(box):
    with farm_client.make("Tunable", box.address, max_episode_steps=50) as env:
        env.reset()
        yield env


def seen(env):
    return env.step(0)[4]


@pytest.mark.parametrize(
    "edit",
    [
        lambda env: env.config.update(lanes=2),
        lambda env: env.config["cars"].append(3),
        lambda env: env.config["start"].fill(1),
    ],
)
def test_an_edit_of_a_copy_that_is_then_dropped_raises_before_the_env_runs(env, edit):
    edit(env.unwrapped)
    with pytest.raises(farm_client.FarmError, match=r"edited a copy of .*'config'.*Assign it back"):
        env.step(0)
    assert seen(env)["time"] == 1
    edit(env.unwrapped)
    with pytest.raises(farm_client.FarmError, match="edited a copy"):
        _ = env.config


def test_an_edited_copy_that_is_still_held_warns_and_can_be_assigned_later(env):
    config = env.unwrapped.config
    config["lanes"] = 2
    with pytest.warns(UserWarning, match="edited a copy") as caught:
        assert seen(env)["lanes"] == 1
    assert caught.pop(UserWarning).filename == __file__
    env.unwrapped.config = config
    assert seen(env)["lanes"] == 2


def test_reading_and_assigning_back_and_editing_an_explicit_copy_are_quiet(env):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        config = env.unwrapped.config
        assert type(config) is dict
        config["lanes"] = env.config["lanes"] + len(env.config["cars"])
        env.unwrapped.config = config
        del config
        env.get_wrapper_attr("config")["lanes"] = 9
        assert seen(env)["lanes"] == env.config["lanes"] == seen(env)["lanes"] == 3


@pytest.mark.parametrize("kind", [Tunable, PlainTunable])
def test_a_new_attribute_reaches_the_env_under_its_wrappers_and_outlives_a_crash(box, kind):
    with farm_client.make(kind.__name__, box.address, max_episode_steps=50) as env:
        for goal in ([1, 2], [3]):
            env.unwrapped.goal = goal
            env.reset()
            assert seen(env)["goal"] == goal and env.goal is goal
        box.kill_worker(env)
        with pytest.raises(farm_client.EnvCrashed):
            env.step(0)
        env.reset()
        assert seen(env)["goal"] == [3]
    assert env.goal is goal


def test_a_list_that_the_trainer_keeps_on_the_env_stays_its_own_in_copies_too(env):
    env.returns = []
    env.returns.append(1)
    with copy.deepcopy(env) as twin:
        for one in (env, twin):
            one.reset()
            one.returns.append(2)
        assert env.returns == twin.returns == [1, 2]


@pytest.mark.parametrize("kind", [Tunable, PlainTunable])
def test_a_name_that_a_wrapper_has_too_is_refused_with_the_way_to_each(box, kind):
    with farm_client.make(kind.__name__, box.address, wrappers=[NormalizeReward]) as env:
        for use in (lambda: env.unwrapped.gamma, partial(setattr, env.unwrapped, "gamma", 0.1)):
            with pytest.raises(farm_client.FarmError, match=r"'unwrapped\.gamma' for the env's"):
                use()
        env.set_wrapper_attr("unwrapped.gamma", 0.25)
        env.reset()
        assert (seen(env)["gamma"], env.get_wrapper_attr("unwrapped.gamma")) == (0.25, 0.25)
        assert env.get_wrapper_attr("gamma") == 0.99 and env.epsilon == 1e-8


def test_an_assigned_render_mode_draws_as_it_does_locally(box):
    with farm_client.make("CartPole-v1", box.address) as env, gymnasium.make("CartPole-v1") as local:
        for one in (env, local):
            one.unwrapped.render_mode = "rgb_array"
            one.reset(seed=0)
        assert_same(env.render(), local.render())
        env.render_mode = "human"
        env.step(0)
        assert (env.render(), env.call("render_mode")) == (None, "rgb_array")


def test_an_assigned_space_and_metadata_reach_the_env_and_are_replayed(box):
    with farm_client.make("Tunable", box.address, max_episode_steps=50, on_crash="replay") as env:
        env.unwrapped.action_space = space = spaces.Discrete(7)
        env.unwrapped.metadata = {"render_fps": 5}
        env.reset()
        box.kill_worker(env)
        info = seen(env)
        assert (info["actions"], info["metadata"]) == (7, {"render_fps": 5}) and env.action_space is space


def test_a_space_that_a_wrapper_has_changed_is_not_forced_on_the_env(box):
    wrappers = [partial(RescaleAction, min_action=0.0, max_action=1.0)]
    with farm_client.make("Pendulum-v1", box.address, wrappers=wrappers) as env:
        env.action_space = spaces.Box(0.0, 0.5, (1,))
        assert env.get_wrapper_attr("unwrapped.action_space") == spaces.Box(-2.0, 2.0, (1,))
        assert env.call("action_space") == env.action_space == spaces.Box(0.0, 0.5, (1,))


def test_a_custom_action_space_is_refused_and_a_trainer_may_describe_observations_its_own_way(env):
    before, own = env.action_space, type("Own", (spaces.Space,), {})()
    with pytest.raises(TypeError, match=r"custom class.*gymnasium.Wrapper"):
        env.action_space = own
    env.observation_space = own
    assert seen(env)["actions"] == before.n
    assert env.action_space is before and env.observation_space is own


def test_spaces_that_a_step_edits_in_place_are_current_after_that_step(box):
    local = Editing()
    with farm_client.make("Editing", box.address) as env:
        env.reset(), local.reset()
        for _ in Editing.EDITS:
            before = copy.deepcopy(local.action_space)
            env.step(None), local.step(None)
            assert env.action_space == local.action_space != before


def test_under_asyncio_a_custom_space_draws_what_it_draws_locally_after_its_first_sample(box):
    async def play():
        async with await farm_client.aio.make("Writer", box.address) as env:
            await env.reset()
            env.action_space.seed(0)
            await env.step(env.action_space.sample())
            twin, drawn = Writer().action_space, []
            twin._np_random = copy.deepcopy(env.action_space.np_random)
            for _ in range(30):
                drawn.append(env.action_space.sample())
                await env.step(drawn[-1])
            assert drawn == [twin.sample() for _ in drawn] and len(set(drawn)) == 30
            with pytest.raises(farm_client.FarmError, match="no mask"):
                env.action_space.sample(mask=np.ones(3))
            action, *_ = (env.action_space.sample() for _ in range(9))
            with pytest.raises(farm_client.FarmError, match=r"used up.*once for each step"):
                env.action_space.sample()
            await env.step(action)
            action = env.action_space.sample()
            box.kill_worker(env)
            with pytest.raises(farm_client.EnvCrashed):
                await env.step(action)

    asyncio.run(play())
