"""What a user may have saved to disk. The release's trainer makes it."""

import pickle

import gymnasium
import numpy as np

import farm_client


class Words(gymnasium.Space):
    def sample(self, mask=None, probability=None):
        return "word"

    def contains(self, x):
        return isinstance(x, str)


class Odd(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), Words()

    def reset(self, *, seed=None, options=None):
        return 0, {"handle": object()}

    def step(self, action):
        raise KeyError(action)


def specs(address):
    """Of a remote env, and of an env and a vector that Gymnasium made."""
    arguments = {"env": "CartPole-v1", "address": address}
    with farm_client.make(**arguments, max_episode_steps=3) as env:
        saved = {"pickle": pickle.dumps(env.spec), "json": env.spec.to_json()}
    with gymnasium.make("farm_client:Farm-v0", **arguments) as env:
        saved["registered"] = pickle.dumps(env.spec)
    envs = gymnasium.make_vec("farm_client:Farm-v0", 2, **arguments, envs_per_worker=2)
    envs.close()
    return saved | {"vector": pickle.dumps(envs.spec)}


def values(address):
    with farm_client.make(Odd, address) as env:
        saved = {"space": env.action_space, "opaque": env.reset()[1]["handle"]}
        try:
            env.step("word")
        except farm_client.EnvError as error:
            saved["error"] = error
    with (
        farm_client.make_vec("CartPole-v1", 1, address) as envs,
        farm_client.collect(envs, lambda _: np.ones(1, np.int64), n_steps=3, seed=0) as segments,
    ):
        saved["segment"] = next(segments)
    with farm_client.make_vec("CartPole-v1", 1, address) as envs:
        envs.reset(seed=0)
        saved["policy"] = farm_client.Policy(np.sign, name="signs")
        saved["rollout"] = envs.rollout(farm_client.Policy(lambda rows: np.ones(len(rows), np.int64)), 3)
    return {name: pickle.dumps(value) for name, value in saved.items()}


def errors():
    public = {name: getattr(farm_client, name) for name in farm_client.__all__}
    kinds = {
        name: kind for name, kind in public.items() if farm_client.FarmError in getattr(kind, "__mro__", ())
    }
    return {name: pickle.dumps(kind("its text")) for name, kind in kinds.items()}


def count_workers(addresses, count):
    """How many workers a vector of that many gets: all, or none."""
    try:
        farm_client.make_vec("CartPole-v1", count, addresses, envs_per_worker=1, acquire_timeout=0.5).close()
    except farm_client.FarmFull:
        return 0
    return count
