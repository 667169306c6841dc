"""Tianshou's own `DummyVectorEnv` is the oracle."""

import contextlib
import copy
import importlib
import os
import signal
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import farm_client
import sims
import trainer_sims  # noqa: F401
from farm_client import EnvCrashed, NotAllowed
from harness import assert_same, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tianshou():
    """Loaded only now: collecting the plain suite must not cost an import of torch."""
    library = pytest.importorskip("tianshou")
    importlib.import_module("tianshou.utils.net.common")
    return library


@pytest.fixture(scope="module")
def box(serve_module):
    """It runs no client's code."""
    return serve_module("--import", "trainer_sims", "--workers", 4)


@pytest.fixture
def remote(tianshou, box, reusing_box):
    with contextlib.ExitStack() as stack:

        def make(env, count=None, **kwargs):
            address = (box if isinstance(env, str) else reusing_box).address
            kwargs.setdefault("envs_per_worker", 2)
            return stack.enter_context(farm_client.tianshou.make_vec_env(env, count, address, **kwargs))

        yield make


@pytest.fixture
def pair(tianshou, remote):
    def make(env, count, **kwargs):
        factory = partial(gymnasium.make, env) if isinstance(env, str) else env
        return remote(env, count, **kwargs), tianshou.env.DummyVectorEnv([factory] * count)

    return make


def alike(pair, method, *args, **kwargs):
    actual, expected = (getattr(envs, method)(*args, **kwargs) for envs in pair)
    assert_same(actual, expected, method)
    return expected


def play_subsets(pair, steps, before_step=lambda step: None):
    """Each step is of some envs, in any order."""
    random, local = np.random.default_rng(0), pair[1]
    alike(pair, "seed", 3)
    alike(pair, "reset")
    episodes = 0
    for step in range(steps):
        before_step(step)
        ids = random.permutation(len(local))[: random.integers(len(local)) + 1]
        actions = np.array([local.action_space[index].sample() for index in ids])
        _, _, terminated, truncated, _ = alike(pair, "step", actions, ids if step % 2 else ids.tolist())
        if len(ended := ids[terminated | truncated]):
            alike(pair, "reset", ended)
            episodes += len(ended)
    assert episodes > len(local)


def dqn(tianshou, envs):
    import torch
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory

    torch.manual_seed(0)
    np.random.seed(0)
    net = tianshou.utils.net.common.Net(state_shape=4, action_shape=2, hidden_sizes=[16])
    policy = DiscreteQLearningPolicy(model=net, action_space=envs.action_space[0], eps_training=0.3)
    return tianshou.algorithm.DQN(policy=policy, optim=AdamOptimizerFactory(lr=0.01))


def columns(buffer):
    rows = buffer[:]
    return {name: rows[name] for name in ("obs", "act", "rew", "terminated", "truncated", "obs_next")}


def test_collecting_and_learning_give_the_buffer_and_weights_of_local_envs(tianshou, pair):
    from tianshou.utils.torch_utils import policy_within_training_step

    def train(envs):
        assert isinstance(envs, tianshou.env.BaseVectorEnv)
        algorithm, buffer = dqn(tianshou, envs), tianshou.data.VectorReplayBuffer(3000, len(envs))
        envs.seed(0)
        collector = tianshou.data.Collector(algorithm, envs, buffer, exploration_noise=True)
        collector.collect(n_step=100, random=True, reset_before_collect=True)
        with policy_within_training_step(algorithm.policy):
            for _ in range(5):
                collector.collect(n_step=50)
                algorithm.update(buffer, 32)
        returns = collector.collect(n_episode=7).returns  # it drops envs as the count comes near
        return columns(buffer), returns, [weights.detach().numpy() for weights in algorithm.parameters()]

    actual, expected = map(train, pair("CartPole-v1", 5))
    assert len(expected[0]["obs"]) > 350
    assert_same(actual, expected)


@pytest.mark.parametrize("env", ["Corridor-v0", "Pendulum-v1"])
def test_any_subset_steps_and_resets_as_locally(pair, env):
    play_subsets(pair(env, 3), 900 if env == "Pendulum-v1" else 60)


def test_tianshous_own_wrapper_normalizes_as_locally(tianshou, pair):
    play_subsets([*map(tianshou.env.VectorEnvNormObs, pair("CartPole-v1", 3))], 150)


@pytest.mark.parametrize("observations", [spaces.Text(5), spaces.Sequence(spaces.Discrete(3), stack=True)])
def test_text_or_ragged_observations_and_dict_actions_are_as_locally(pair, observations):
    def build():
        actions = spaces.Dict(gear=spaces.Discrete(3), wheel=spaces.Box(-1, 1, (2,)))

        def echo(env, action):
            return env.observation_space.sample(), 0.5, env.time == 3, False, {"wheel": action["wheel"]}

        return sims.Scripted(echo, None, copy.deepcopy(observations), actions)

    play_subsets(pair(sims.fresh(build), 3), 20)


def test_a_reset_gives_its_seed_and_options_to_the_chosen_envs_alone(pair):
    both = pair(sims.fresh(on_reset=lambda env: (env.observation_space.sample(), {"got": env.options})), 3)
    alike(both, "reset", 1, seed=4)  # before the others have had any
    alike(both, "seed", [7, 8, 9])
    alike(both, "reset", [2, 0], seed=5, options={"reset_mask": "mine"})
    assert alike(both, "reset", 1)[1][0] == {"got": None}
    alike(both, "step", np.array([0, 1, 0]))


def test_attributes_are_read_and_set_under_the_wrappers(pair):
    both = remote, _ = pair("CartPole-v1", 3)
    alike(both, "set_env_attr", "gravity", 1.5, [2, 0])
    assert alike(both, "get_env_attr", "gravity") == [1.5, 9.8, 1.5]
    alike(both, "get_env_attr", "gravity", 1)
    for name in ("action_space", "observation_space", "metadata"):
        assert getattr(remote, name) == getattr(both[1], name)
    assert [(spec.id, spec.reward_threshold) for spec in remote.spec] == [("CartPole-v1", 475.0)] * 3
    play_subsets(both, 150)
    with pytest.raises(AttributeError, match="wings"):
        remote.get_env_attr("wings")
    alike(both, "set_env_attr", "wings", 2)
    assert alike(both, "get_env_attr", "wings") == [2] * 3
    with pytest.raises(NotAllowed, match="--allow-code"):
        remote.set_env_attr("_wings", 2)


def test_a_new_attribute_reaches_the_env_and_frames_come_back(pair):
    def build():
        return gymnasium.wrappers.TimeLimit(sims.Walk(render_mode="rgb_array"), 5)

    both = pair(sims.fresh(build), 2)
    alike(both, "seed", 0)
    alike(both, "step", [1], 1)
    alike(both, "render")
    both[0].set_env_attr("levels", [1, 2])
    assert both[0].get_env_attr("unwrapped.levels") == [[1, 2], [1, 2]]


@pytest.mark.filterwarnings("ignore:Using async setting")
def test_async_collection_keeps_each_envs_own_trajectory(tianshou, remote):
    class Leaning(tianshou.algorithm.algorithm_base.Policy):
        def forward(self, batch, state=None):
            angle = batch.obs[:, 2].copy()  # also the state, since AsyncCollector fails without one
            return tianshou.data.Batch(act=(angle > 0).astype(int), state=angle)

    envs = remote("CartPole-v1", 4, wait_num=2, envs_per_worker=1)
    buffer = tianshou.data.VectorReplayBuffer(4000, 4)
    collector = tianshou.data.AsyncCollector(Leaning(envs.action_space[0]), envs, buffer)
    envs.seed(0)
    collector.collect(n_step=400, reset_before_collect=True)
    assert len(buffer) >= 400
    for index, own in enumerate(buffer.buffers):
        local, rows = gymnasium.make("CartPole-v1"), buffer[np.arange(len(own)) + 1000 * index]
        local.reset(seed=index)
        observation, _ = local.reset()
        for row in rows:
            assert_same(row.obs, observation)
            observation, _, terminated, _, _ = local.step(int(row.act))
            assert_same((row.obs_next, bool(row.terminated)), (observation, terminated))
            if terminated:
                observation, _ = local.reset()
    collector.reset()  # with steps under way
    assert collector.collect(n_episode=4).n_collected_episodes >= 4


@pytest.mark.parametrize("mode", [{"wait_num": 1}, {"timeout": 0.05}])
def test_async_mode_goes_on_without_a_slow_env(remote, tmp_path, mode):
    gate = str(tmp_path / "open")

    def wait_for_the_gate(env, action):
        while action and not Path(gate).exists():
            time.sleep(0.01)
        return np.zeros(2), env.time, False, False, {}

    def step(*args):
        _, rewards, _, _, infos = envs.step(*args)
        return [(info["env_id"], reward) for info, reward in zip(infos, rewards, strict=True)]

    envs = remote(sims.fresh(on_step=wait_for_the_gate), 2, envs_per_worker=1, **mode)
    envs.reset()
    assert step([1, 0]) + step([0], 1) == [(1, 1), (1, 2)]
    assert (envs.is_async, envs.waiting_id, envs.ready_id) == (True, [0], [1])
    with pytest.raises(ValueError, match="under way"):
        step([0], 0)
    Path(gate).touch()
    assert step(None) == [(0, 1)]
    with pytest.raises(ValueError, match="No env has a step under way"):
        step(None)


def test_a_killed_worker_is_replayed_unseen(pair, box):
    both = pair("CartPole-v1", 3, on_crash="replay")
    killed = []

    def kill(step):
        if step in (20, 70):
            killed.append(box.held()[0]["pid"])
            os.kill(killed[-1], signal.SIGKILL)

    play_subsets(both, 150, kill)
    wait_until(lambda: len(box.held()) == 2 and not {one["pid"] for one in box.held()} & {*killed})


def test_a_crash_truncates_the_episodes_of_its_worker(remote):
    envs = remote("Corridor-v0", 3, on_crash="truncate")
    envs.reset()
    envs.get_env_attr("die", 0)[0]()
    _, _, _, truncated, infos = envs.step([2, 2, 2])
    assert truncated.tolist() == [info.get("env_crashed", False) for info in infos] == [True, True, False]
    envs.reset([0, 1])
    assert [info["place"] for info in envs.step([2, 2, 2])[4]] == [1, 1, 2]


def test_the_collector_goes_on_after_a_truncating_crash(tianshou, remote, box):
    envs = remote("CartPole-v1", 2, on_crash="truncate")
    buffer = tianshou.data.VectorReplayBuffer(200, 2)
    collector = tianshou.data.Collector(dqn(tianshou, envs), envs, buffer)
    collector.collect(n_step=4, reset_before_collect=True)
    box.kill_worker()
    collector.collect(n_step=96)
    assert (len(buffer), buffer[:].truncated.sum(), buffer[:].info.env_crashed.sum()) == (100, 2, 2)


def test_after_a_crash_no_stale_row_is_returned_and_a_reset_recovers(pair):
    both = envs, _ = pair("Corridor-v0", 3)
    envs.reset()
    envs.get_env_attr("die", 2)[0]()
    with pytest.raises(EnvCrashed):
        envs.step([2, 2, 2])
    envs.reset(2)
    with pytest.raises(ResetNeeded, match=r"envs \[0, 1\] was cut short"):
        envs.step([2], 2)
    play_subsets(both, 40)


def test_a_bad_call_is_refused_before_any_env_steps(pair):
    both = envs, _ = pair("CartPole-v1", 3)
    alike(both, "seed", 0)
    for ids in ([0, 0], [3], [-1], [], [0.5]):
        with pytest.raises(ValueError, match="distinct integers from 0 to 2"):
            envs.step([0] * len(ids), ids)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        envs.step([0, 0, 0], [0, 1])
    with pytest.raises(ValueError, match="only in async mode"):
        envs.step(None)
    with pytest.raises(ValueError, match="2 items for 3 envs"):
        envs.seed([1, 2])
    with pytest.raises(TypeError, match="not level"):
        envs.reset(level=2)
    alike(both, "step", [0, 1, 0])


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"wait_num": 3}, "only 2 envs"),
        ({"wait_num": 0}, "wait_num must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"batch_size": 1}, "wait_num"),
        ({"autoreset_mode": "SameStep"}, "resets envs itself"),
        ({"native": True}, "native vector env cannot"),
    ],
)
def test_a_bad_argument_is_named(remote, kwargs, message):
    with pytest.raises(ValueError, match=message):
        remote("CartPole-v1", 2, **kwargs)


def test_tuple_observations_are_refused_with_a_remedy_that_works(remote, box):
    with pytest.raises(TypeError, match="FlattenObservation"):
        remote("Blackjack-v1", 2)
    wait_until(lambda: not box.held())
    envs = remote("Blackjack-v1", 2, wrappers=[gymnasium.wrappers.FlattenObservation])
    assert envs.reset()[0].shape == (2, 45)
    envs.close()
    wait_until(lambda: envs.is_closed and not box.held())
