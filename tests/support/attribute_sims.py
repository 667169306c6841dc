"""Envs that show what has become of their attributes and spaces."""

import gymnasium
import numpy as np
from gymnasium import spaces


class PlainTunable:
    def __init__(self):
        self.observation_space, self.action_space = spaces.Discrete(1), spaces.Discrete(2)
        self.config, self.gamma = {"lanes": 1, "cars": [1, 2], "start": np.zeros(2)}, 0.5
        self.metadata = {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        info = {"time": self.time, "lanes": self.config["lanes"], "goal": getattr(self, "goal", None)}
        info |= {"gamma": self.gamma, "actions": int(self.action_space.n), "metadata": self.metadata}
        return 0, 0.0, False, False, info


class Tunable(PlainTunable, gymnasium.Env):
    pass


class Editing(gymnasium.Env):
    """Each step edits its action space in another way."""

    EDITS = (
        lambda space: setattr(space["card"], "n", space["card"].n - 1),
        lambda space: space["moves"].nvec.put(0, 2),
        lambda space: space["pair"][0].high.fill(0.5),
        lambda space: setattr(space["pair"][0], "low", np.full(2, 0.25, np.float32)),
        lambda space: space.spaces.update(card=spaces.Discrete(9)),
        lambda space: space.spaces.pop("moves"),
    )

    def __init__(self):
        self.observation_space, self._edits = spaces.Discrete(1), iter(self.EDITS)
        pair = spaces.Tuple([spaces.Box(0.0, 1.0, (2,))])
        self.action_space = spaces.Dict(
            card=spaces.Discrete(4), moves=spaces.MultiDiscrete([3, 3]), pair=pair
        )

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        next(self._edits)(self.action_space)
        return 0, 0.0, False, False, {}


class Numerals(gymnasium.Space):
    def sample(self, mask=None, probability=None):
        return str(self.np_random.integers(1 << 40))

    def contains(self, x):
        return isinstance(x, str) and x.isdigit()


class Writer(gymnasium.Env):
    def __init__(self):
        self.observation_space, self.action_space = spaces.Discrete(1), Numerals()

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if not self.action_space.contains(action):
            raise ValueError(action)
        return 0, 0.0, False, False, {}
