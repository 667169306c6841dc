"""Runs of envs that cannot be forked, so that their snapshots hold histories. The release plays them.

The `begin` functions take a local env as well, which makes it the remote one's twin.
"""

import asyncio
import pickle
import threading
from functools import partial

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeReward

import farm_client

COUNT, STEPS = 3, 12


class Unforkable(gymnasium.Wrapper):
    """Its thread holds a lock. `bonus` and the rewards' statistics last from one episode to the next."""

    def __init__(self, env):
        super().__init__(env)
        self.bonus, self._closed = 0.0, threading.Event()
        threading.Thread(target=self._hold, args=[threading.Lock()], daemon=True).start()

    def _hold(self, lock):
        with lock:
            self._closed.wait()

    def add(self, amount, *, times=1):
        self.bonus += amount * times

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.bonus, *rest

    def close(self):
        self._closed.set()
        super().close()


def build():
    return NormalizeReward(Unforkable(gymnasium.make("CartPole-v1", max_episode_steps=9)))


def lengthen(env, factor):
    env.unwrapped.length *= factor


def begin_one(env):
    env.reset(seed=0)
    env.set_wrapper_attr("gravity", 7.5)
    env.step(0)
    env.get_wrapper_attr("add")(0.5, times=3)
    if isinstance(env, farm_client.RemoteEnv):
        env.apply(lambda env, factor: lengthen(env, factor), 1.5)
        env.step_many([1, 0, 1])
    else:
        lengthen(env, 1.5)
        for action in (1, 0, 1):
            env.step(action)
    env.reset(options={"low": -0.02, "high": 0.02})
    env.step(1)
    return env


def begin_vector(envs, roll_out):
    envs.reset(seed=0)
    envs.set_attr("gravity", [7.5, 8.5, 9.5])
    envs.step(np.array([0, 1, 0]))
    roll_out(0)
    envs.call("add", 0.5, times=3)
    roll_out(1)
    envs.step(np.array([1, 1, 0]))
    roll_out(2)
    return envs


def begin_sb3(envs):
    envs.seed(0)
    envs.reset()
    envs.env_method("add", 0.5)
    for number in range(STEPS):
        envs.step(np.full(COUNT, number % 2))
    return envs


def begin_game(game):
    game.reset(seed=0)
    for actions in ((0, 1), (2, 1)):
        game.step(dict(zip(game.agents, actions, strict=True)))
    return game


def unforkable_game():
    from pettingzoo.classic import rps_v2

    game = rps_v2.parallel_env(max_cycles=5)
    game.unwrapped.holder = Unforkable(gymnasium.make("CartPole-v1"))
    return game


def recurrent_policy():
    def act(observations, average):
        average = 0.5 * average + observations[:, 2:]
        return average, {"average": average}, average

    return farm_client.Policy(act, "categorical", state=np.zeros(2))


def _policies(kind):
    """Three in a row: one with a state comes last, so that the snapshot is taken while it remembers."""
    if kind == "functions":
        weights = np.random.default_rng(0).normal(size=(COUNT, 4, 2))
        each = [farm_client.Policy(partial(lambda w, seen: seen @ w, one), "categorical") for one in weights]
        return [farm_client.Policy(lambda seen: (seen[:, 2] > 0) * 1), each, recurrent_policy()]
    import torch

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Tanh())
    policy = farm_client.Policy.from_torch(module, np.zeros((2, 4), np.float32), "categorical")
    return [policy, policy.with_weights(np.linspace(-1, 1, 10)), recurrent_policy()]


def _stored(env):
    with env.snapshot() as snapshot:
        assert all(part.history for part in snapshot._parts), "the env was forked"
        return pickle.dumps(snapshot)


def save_one(address):
    with farm_client.make(build, address, on_crash="replay") as env:
        return _stored(begin_one(env))


def save_vector(address, kind, mode):
    """Returns the snapshot, the actions of the rollouts before it, and those of one more after it."""
    policies, actions = _policies(kind), []
    options = {"envs_per_worker": 2, "autoreset_mode": mode, "on_crash": "replay"}
    with farm_client.make_vec(build, COUNT, address, **options) as envs:
        begin_vector(envs, lambda number: actions.append(envs.rollout(policies[number], STEPS).actions))
        stored, following = _stored(envs), envs.rollout(policies[-1], STEPS)
        return stored, actions, (following.actions, following.extras)


def save_uploaded(address, module):
    """`module` is a file that registers Uploaded-v0."""
    with farm_client.make(
        f"{module.stem}:Uploaded-v0", address, on_crash="replay", py_modules=[module]
    ) as env:
        return _stored(begin_one(env))


def save_from_asyncio(address):
    async def save():
        async with await farm_client.aio.make(build, address, on_crash="replay") as env:
            await env.reset(seed=0)
            await env.step(1)
            return pickle.dumps(await env.snapshot())

    return asyncio.run(save())


def save_sb3(address):
    with farm_client.sb3.make_vec_env(build, COUNT, address, envs_per_worker=2, on_crash="replay") as envs:
        return _stored(begin_sb3(envs))


def save_game(address):
    with farm_client.pettingzoo.parallel_env(unforkable_game, address, on_crash="replay") as game:
        return _stored(begin_game(game))
