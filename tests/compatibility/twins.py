"""Remote envs beside local ones, which are the oracle. They run in a trainer of any version."""

from functools import partial

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import farm_client

GRAVITY = 7.5  # set by the holder, so a checkpoint has to carry it
LIMITS = (8, 11, 14)  # of a vector's episodes, so that its envs come to their resets one by one


def check(actual, expected):
    assert data_equivalence(actual, expected, exact=True), f"{actual!r} is not {expected!r}"


def _build(name, wrappers, **kwargs):
    env = gymnasium.make(name, **kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


class Single:
    def __init__(self, address, wrappers=(), **options):
        limit = {"max_episode_steps": LIMITS[0]}
        self.local = _build("CartPole-v1", wrappers, **limit)
        self.remote = farm_client.make("CartPole-v1", address, wrappers=wrappers, **limit, **options)
        check(self.remote.observation_space, self.local.observation_space)
        check(self.remote.action_space, self.local.action_space)
        for env in (self.remote, self.local):
            env.set_wrapper_attr("gravity", GRAVITY)
        self.local.action_space.seed(0)
        check(self.remote.reset(seed=0), self.local.reset(seed=0))

    def play(self, steps):
        """Returns how many episodes ended. Later resets have no seed, so the generator must last too."""
        ended = 0
        for _ in range(steps):
            action = self.local.action_space.sample()
            check(self.remote.step(action), step := self.local.step(action))
            if step[2] or step[3]:
                check(self.remote.reset(), self.local.reset())
                ended += 1
        return ended

    def attach(self, address):
        self.remote, earlier = farm_client.attach(self.remote.lease_id, address), self.remote
        earlier.close()

    def picture(self):
        self.local.unwrapped.render_mode = "rgb_array"
        try:
            return self.local.unwrapped.render()
        finally:
            self.local.unwrapped.render_mode = None

    def close(self):
        self.remote.close()


class Vector:
    def __init__(self, address, mode="NextStep", envs_per_worker=3, **options):
        mode, kwargs = AutoresetMode(mode), [{"max_episode_steps": limit} for limit in LIMITS]
        builders = [partial(gymnasium.make, "CartPole-v1", **own) for own in kwargs]
        self.local = SyncVectorEnv(builders, autoreset_mode=mode)
        options |= {"env_kwargs": kwargs, "autoreset_mode": mode, "envs_per_worker": envs_per_worker}
        self.remote = farm_client.make_vec("CartPole-v1", len(kwargs), address, **options)
        for envs in (self.remote, self.local):
            envs.set_attr("gravity", GRAVITY)
        self.local.action_space.seed(0)
        check(self.remote.reset(seed=0), self.local.reset(seed=0))

    def play(self, steps):
        ended = 0
        for _ in range(steps):
            actions = self.local.action_space.sample()
            check(self.remote.step(actions), step := self.local.step(actions))
            ended += int(np.sum(step[2] | step[3]))
        return ended

    def close(self):
        self.remote.close()


def play_images(address, steps):
    """Returns the bytes that moved, as a fraction of the images' own."""
    wrappers, size = [gymnasium.wrappers.AddRenderObservation], 0
    local = _build("CartPole-v1", wrappers, render_mode="rgb_array")
    with farm_client.make("CartPole-v1", address, wrappers=wrappers, render_mode="rgb_array") as remote:
        check(remote.reset(seed=0), local.reset(seed=0))
        before = remote.bytes_moved
        for number in range(steps):
            check(remote.step(number % 2), step := local.step(number % 2))
            size += step[0].nbytes
        return (remote.bytes_moved - before) / size


def play_first_ready(address, rounds):
    """Returns how many rows came. Each env's own trajectory is compared, since their order is free."""
    local = [gymnasium.make_vec("CartPole-v1", 1, "sync") for _ in range(4)]
    expected = [(env.reset(seed=index)[0], [0.0], [False], [False]) for index, env in enumerate(local)]
    generator, rows = np.random.default_rng(0), 0
    with farm_client.make_vec("CartPole-v1", 4, address, envs_per_worker=2, batch_size=2) as envs:
        envs.async_reset(seed=0)
        for _ in range(rounds):
            *columns, infos = envs.recv()
            actions = generator.integers(2, size=2)
            for row, index in enumerate(infos["env_id"]):
                for column, wanted in zip(columns, expected[index], strict=True):
                    check(column[row : row + 1], np.asarray(wanted))
                expected[index] = local[index].step(actions[row : row + 1])[:4]
                rows += 1
            envs.send(actions, infos["env_id"])
    return rows


def play_sb3(address, steps):
    """Returns how many episodes the monitors reported."""
    from stable_baselines3.common.env_util import make_vec_env

    local, episodes = make_vec_env("CartPole-v1", 2, seed=0), 0
    with farm_client.sb3.make_vec_env("CartPole-v1", 2, address, seed=0, envs_per_worker=2) as remote:
        check(remote.reset(), local.reset())
        check(remote.env_is_wrapped(gymnasium.wrappers.TimeLimit), [True, True])
        check(remote.get_attr("gravity", [1]), local.get_attr("gravity", [1]))
        for actions in np.random.default_rng(0).integers(2, size=(steps, 2)):
            actual, expected = remote.step(actions), local.step(actions)
            for info in [*actual[3], *expected[3]]:
                info.get("episode", {}).pop("t", None)  # wall time
            check(actual[:3], expected[:3])
            check(list(actual[3]), list(expected[3]))
            episodes += sum("episode" in info for info in actual[3])
    return episodes


def play_parallel_game(address, cycles):
    """Returns how many steps the game took."""
    from pettingzoo.classic import rps_v2

    local, steps = rps_v2.parallel_env(max_cycles=cycles), 0
    with farm_client.pettingzoo.parallel_env(rps_v2.__name__, address, max_cycles=cycles) as remote:
        check(remote.reset(seed=0), local.reset(seed=0))
        while remote.agents:
            actions = {agent: steps * turn % 3 for turn, agent in enumerate(local.agents)}
            check(remote.step(actions), tuple(map(dict, local.step(actions))))
            steps += 1
    return steps


def play_turn_based_game(address):
    """Returns how many turns the game took."""
    from pettingzoo.classic import tictactoe_v3

    local, turns = tictactoe_v3.env(), 0
    with farm_client.pettingzoo.aec_env(tictactoe_v3.__name__, address) as remote:
        check(remote.reset(seed=0), local.reset(seed=0))
        for agent in remote.agent_iter():
            check((agent, remote.last()), (local.agent_selection, last := local.last()))
            action = None if last[2] or last[3] else int(last[0]["action_mask"].argmax())
            check(remote.step(action), local.step(action))
            turns += 1
    return turns
