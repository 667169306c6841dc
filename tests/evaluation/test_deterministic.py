"""`deterministic=True` takes a distribution's mode on the farm."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import farm_client
from farm_client import Policy, evaluate


@pytest.mark.parametrize(
    ("space", "distribution", "outputs", "mode"),
    [
        (spaces.Discrete(3, start=5), "categorical", [[0, 0.1, 0]], 6),
        (spaces.MultiDiscrete([2, 3], start=[1, 0]), "categorical", [[0.1, 0, 0, 0, 0.1]], [1, 2]),
        (spaces.Box(-1, 1, (2,)), "normal", [[0.5, -3], [0, 0]], [0.5, -3]),
    ],
)
def test_a_deterministic_policy_takes_the_mode(address, space, distribution, outputs, mode):
    class Guess(gymnasium.Env):
        observation_space, action_space = spaces.Discrete(1), space

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, float(np.array_equal(action, mode) and action.dtype == space.dtype), True, False, {}

    policy = Policy(lambda seen: tuple(np.tile(one, (len(seen), 1)) for one in outputs), distribution)
    with farm_client.make_vec(Guess, 2, address, envs_per_worker=2) as envs:
        assert evaluate(envs, policy, range(12), deterministic=True).returns.tolist() == [1] * 12
        assert evaluate(envs, policy, range(12)).returns.mean() < 1


def test_deterministic_is_refused_for_a_policy_at_the_trainer(address):
    with pytest.raises(ValueError, match="have it return its mode"):
        evaluate("CartPole-v1", lambda seen: [0] * len(seen), range(2), address, deterministic=True)
