"""Gymnasium's own envs, with the methods that remote ones add. All can be copied by `deepcopy`."""

from functools import partial

import gymnasium
import numpy as np
from gymnasium.vector import SyncVectorEnv

import farm_client
from programs import simulators

SEEDS, MOST_DRAWS = 20, 3000
ROLLOUT = ("observations", "actions", "rewards", "terminated", "truncated", "infos")
_draws = {}


def learn_draws(address):
    """Which actions the farm samples for a seed is its own affair, so an undisturbed rollout tells."""
    if not _draws:
        with farm_client.make_vec(simulators.Endless, SEEDS, address, envs_per_worker=SEEDS) as envs:
            envs.reset(seed=0)
            rollout = envs.rollout(Policy(sampled=True), MOST_DRAWS)
        _draws.update(actions=rollout.actions, log_prob=rollout.extras["log_prob"])


class Policy(farm_client.Policy):
    """One that the twin can play too. Training changes its `weights` in place."""

    def __init__(self, sampled=False, recurrent=False):
        self.weights, self.sampled, self.recurrent = np.array([1.0, -0.5]), sampled, recurrent
        self.function = partial(simulators.play, self.weights, sampled)
        super().__init__(self.function, "categorical" if sampled else None, state=0.0 if recurrent else None)


class LocalEnv(gymnasium.Wrapper):
    """It also keeps what a worker keeps for the env's policy."""

    def __init__(self, id, **kwargs):
        super().__init__(gymnasium.make(id, **kwargs))
        self.unseeded_resets = 0

    def reset(self, *, seed=None, options=None):
        self.policy_state = 0.0
        if seed is None:
            self.unseeded_resets += 1
        else:
            self.policy_seed, self.drawn = seed, 0
        return super().reset(seed=seed, options=options)

    def draw(self):
        self.drawn += 1
        return [_draws[name][self.drawn - 1, self.policy_seed] for name in ("actions", "log_prob")]

    def call(self, name, *args):
        return self.get_wrapper_attr(name)(*args)

    def apply(self, function, *args):
        return function(self.env, *args)


class LocalVector(SyncVectorEnv):
    def apply(self, function, *args):
        return tuple(env.apply(function, *args) for env in self.envs)

    def rollout(self, policy, steps):
        rows, extras = [], []
        for _ in range(steps):
            seen = self._observations.copy()
            actions, extra = self._choose(policy, seen)
            rows.append((seen, actions, *self.step(actions)[1:]))
            extras.append(extra)
        *arrays, infos = zip(*rows, strict=True)
        rollout = dict(zip(ROLLOUT, [*map(np.array, arrays), list(infos)], strict=True))
        rollout["next_observations"] = self._observations.copy()
        rollout["extras"] = {name: np.array([one[name] for one in extras]) for name in extras[0]}
        return rollout

    def _choose(self, policy, seen):
        state = [np.array([env.policy_state for env in self.envs])] if policy.recurrent else []
        actions, value, *next_state = policy.function(seen, *state)
        for env, own in zip(self.envs, *next_state, strict=True) if policy.recurrent else ():
            env.policy_state = own
        if not policy.sampled:
            return actions, {"value": value}
        actions, log_prob = map(np.array, zip(*(env.draw() for env in self.envs), strict=True))
        return actions, {"value": value, "log_prob": log_prob}


def contents(rollout):
    """A `farm_client.Rollout` in the form of the twin's."""
    if isinstance(rollout, dict):
        return rollout
    return {name: getattr(rollout, name) for name in (*ROLLOUT, "next_observations", "extras")}
