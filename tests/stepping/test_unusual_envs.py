"""Envs whose observations, rewards, spaces or seeding are not the usual ones."""

import os
import signal
import sys
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import farm_client
from farm.worker.config import Config
from farm.worker.envs import building
from farm_client.protocol.messages import Op, Recipe
from harness import assert_same, play_alike, sync
from raw_streams import RawHolder
from sims import Scripted, Walk, fresh
from worker_sims import OldShifting, Shifting, Tensor, TwoGoals

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--import", "worker_sims", "--allow-code", "--workers", 4)


def test_a_final_observation_that_is_a_tensor_has_its_values(box):
    mode = AutoresetMode.SAME_STEP
    with farm_client.make_vec("Tensors-v0", 2, box.address, envs_per_worker=2, autoreset_mode=mode) as envs:
        play_alike(envs, sync(Walk, 2, mode), 25)


def test_one_envs_array_like_observations_and_actions_travel_as_arrays(box):
    local = Walk()
    with farm_client.make("Tensors-v0", box.address, on_crash="replay") as env:
        assert_same(env.reset(seed=0), local.reset(seed=0))
        assert_same(env.step(Tensor([1, 1])), local.step(2))
        assert env.get_wrapper_attr("action_type") == "ndarray"
        assert_same(env.step_many([Tensor([0]), 1]), [local.step(0), local.step(1)])


@slow
def test_torchs_tensors_travel_from_inside_containers_and_with_gradients(reusing_box):
    import torch

    def step(env, action):
        observation = {"arm": (torch.ones(2, requires_grad=True), action["grip"])}
        return observation, torch.tensor(0.5), torch.tensor(False), False, {}

    with farm_client.make(fresh(on_step=step), reusing_box.address) as env:
        env.reset()
        observation, reward, terminated, *_ = env.step({"grip": torch.zeros(1)})
        assert_same(observation, {"arm": (np.ones(2, np.float32), np.zeros(1, np.float32))})
        assert (reward, terminated) == (0.5, False)


def test_an_array_like_argument_still_reaches_a_constructor_as_itself(reusing_box):
    with (
        farm_client.make(
            Scripted, reusing_box.address, on_reset=lambda env: (0, {}), nonce=Tensor([1])
        ) as env,
        pytest.raises(TypeError, match="Tensor, which cannot travel"),
    ):
        env.set_wrapper_attr("table", Tensor([1]))


def rewards_alike(envs, lengths, steps, before_step=lambda step: None):
    """Against local envs under next-step autoreset."""
    local = [TwoGoals(length=length) for length in lengths]
    envs.reset(seed=0)
    for seed, env in enumerate(local):
        env.reset(seed=seed)
    for step in range(steps):
        before_step(step)
        expected = [
            (env.reset() and np.zeros(2)) if env.time == env.length else env.step(0)[1] for env in local
        ]
        assert_same(envs.step([0] * len(local))[1], np.array(expected))


def two_goals(box, lengths, declared, **kwargs):
    each = [{"length": length, "declared": declared} for length in lengths]
    return farm_client.make_vec("TwoGoals-v0", None, box.address, env_kwargs=each, **kwargs)


@pytest.mark.parametrize("declared", [False, pytest.param(True, marks=slow)])
def test_rewards_that_are_vectors_come_as_rows(box, declared):
    with two_goals(box, (2, 3, 4), declared, envs_per_worker=2) as envs:
        rewards_alike(envs, (2, 3, 4), 22)
        envs.reset(options={"reset_mask": np.array([False, False, True])})
        assert envs.step([0] * 3)[1].shape == (3, 2)


@slow
@pytest.mark.filterwarnings("ignore")
def test_rewards_keep_their_shape_through_replays_and_recycles(serve):
    box = serve("--import", "worker_sims", "--recycle-resets", 3)
    with two_goals(box, (2, 5), False, on_crash="replay") as envs:

        def kill(step):
            if step in (3, 9):
                os.kill(envs.get_attr("pid")[0], signal.SIGKILL)

        rewards_alike(envs, (2, 5), 14, kill)


@slow
def test_a_truncation_has_the_shape_of_the_declared_rewards(box):
    with two_goals(box, (9, 9), True, on_crash="truncate") as envs:
        envs.reset()
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        assert envs.step([0, 0])[1][:, 1].tolist() == [0, -1]


def test_a_worker_notes_each_space_that_a_request_replaced_changed_or_seeded(box):
    def noted(op, value):
        notes = holder.ask(op, value)[1]
        return notes.spaces if notes else {}

    def reset(do, seed=None):
        return noted(Op.RESET, {"seed": seed, "options": {"do": do}})

    with RawHolder(box, "Shifting-v0") as holder:
        assert reset(None) == reset("sample") == reset("sample") == noted(Op.STEP, 0) == {}
        assert reset("replace") == {"observation_space": spaces.Box(-5, 5, (2,), np.float64)}
        for _ in range(2):
            seeded, twin = reset("seed", 4)["action_space"], spaces.Discrete(3, seed=4)
            assert [seeded.sample() for _ in range(9)] == [twin.sample() for _ in range(9)]
        widened = reset("widen")["action_space"]
        assert (widened.n, widened._np_random) == (4, None)  # it was not seeded again
        assert noted(Op.CALL, ("widen", (), {})) == {"action_space": spaces.Discrete(5)}
        assert noted(Op.STEP, 2) == noted(Op.STEP_MANY, [2, 0]) == {"action_space": spaces.Discrete(7)}
        assert noted(Op.SET, ("unwrapped.action_space", [spaces.Discrete(2)], True)) == {
            "action_space": spaces.Discrete(2)
        }
        assert noted(Op.STEP, 0) == {}
        assert list(reset("seed", 0)) == ["action_space"]  # its first generator


@slow
def test_a_worker_notes_the_space_that_an_old_env_replaced(serve):
    with RawHolder(serve("--env", "Old=worker_sims:OldShifting"), "Old") as holder:
        notes = holder.ask(Op.RESET, {"seed": None, "options": None})[1]
        assert notes.spaces == {"action_space": spaces.Discrete(5)}


@slow
def test_a_vector_keeps_its_first_spaces(box):
    with farm_client.make_vec("Shifting-v0", 1, box.address) as envs:
        local = sync(Shifting, 1)
        for one in (envs, local):
            one.reset(options={"do": "replace"})
        play_alike(envs, local, 15)
        assert envs.single_observation_space == local.single_observation_space


def test_the_reply_to_many_steps_has_those_that_came_before_a_failure(box):
    with RawHolder(box, "Brittle-v0") as holder:
        holder.ask(Op.RESET, {"seed": 0, "options": None})
        steps, notes = holder.ask(Op.STEP_MANY, [0] * 8)
        assert [step[4]["time"] for step in steps] == [1, 2, 3, 4]
        assert [failure.message for failure in notes.failures] == ["the fifth step"]


@slow
def test_an_envpool_is_seeded_by_make_vec_and_warns_of_a_seed_in_reset(make_vec):
    def pool(num_envs, seed):
        import envpool

        return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed)

    envs = make_vec(pool, 4, native=True, envs_per_worker=2, seed=3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        observations, info = envs.reset()
    assert_same(observations, pool(4, 3).reset()[0])
    for ids in (info, envs.step(np.zeros(4, int))[4]):
        assert ids["env_id"].tolist() == ids["players"]["env_id"].tolist() == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match=r"ignores the seed.*make_vec"):
        envs.reset(seed=0)


def test_an_old_env_that_cannot_be_seeded_warns_its_holder(reusing_box):
    with farm_client.make(OldShifting, reusing_box.address) as env, pytest.warns(UserWarning, match="seed"):
        env.reset(seed=0)


@slow
@pytest.mark.parametrize("name", ["ALE/Pong-v5", "MiniGrid-Empty-5x5-v0"])
def test_a_factory_may_make_the_ids_of_simulators_that_nobody_has_imported(box, name):
    with farm_client.make(lambda: gymnasium.make(name), box.address) as env:
        assert env.reset(seed=0)[0] in env.observation_space


def test_a_farm_without_pettingzoo_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with pytest.raises(farm_client.UnknownEnv, match='pip install "pettingzoo'):
        building.build(Config(), Recipe("classic/tictactoe-v3", api="aec"))
