"""Envs for the adapters' tests. Workers import this, so it imports no trainer."""

import os
import sys
from collections import OrderedDict

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """Has dict observations, action masks, options, and infos at both reset and step."""

    def __init__(self, length=6):
        self.observation_space = spaces.Dict(
            [("place", spaces.Box(0, 100, (1,))), ("noise", spaces.Box(-1, 1, (2,)))]
        )
        self.action_space = spaces.Discrete(3)
        self.length, self.place, self.time = length, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time = (options or {}).get("start", 0), 0
        return self._observe(), {"start": self.place, "luck": self.np_random.random()}

    def step(self, action):
        self.place, self.time = max(0, self.place + int(action) - 1), self.time + 1
        info = {"place": self.place, "masked": not self.action_masks()[action], "is_success": self.place > 3}
        return self._observe(), np.float64(0.1) * self.place, self.place >= self.length, self.time >= 9, info

    def action_masks(self):
        return np.array([True, False, True])

    def add(self, amount, times=1):
        return self.length + amount * times

    def draw_action(self):
        return [self.action_space.sample() for _ in range(20)]

    def has_loaded(self, module):
        return module in sys.modules

    def die(self):
        self.step = lambda action: os._exit(3)

    def _observe(self):
        noise = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return {"place": np.array([self.place], np.float32), "noise": noise}


class Echo(gymnasium.Env):
    """Shows its dict actions."""

    def __init__(self):
        self.observation_space = spaces.Tuple((spaces.Discrete(3), spaces.Box(-1, 1, (2,))))
        self.action_space = spaces.Dict({"gear": spaces.Discrete(3), "wheel": spaces.Box(-1, 1, (2,))})

    def reset(self, *, seed=None, options=None):
        return (0, np.zeros(2, np.float32)), {}

    def step(self, action):
        return (action["gear"], action["wheel"]), 0, False, False, {}


class Nested(gymnasium.Env):
    """Short episodes that end both ways. Its actions are a pair that ends with a dict, like a policy's."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            z=spaces.Box(-9, 9, (2,)), a=spaces.Tuple((spaces.Discrete(99), spaces.Text(4, charset="ab")))
        )
        self.action_space = spaces.Tuple((spaces.Discrete(3), spaces.Dict(push=spaces.Box(-1, 1, (2,)))))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self._observe(0), {"fresh": True}

    def step(self, action):
        self.age += 1
        fell = bool(self.np_random.random() < 0.15)
        info = {"age": self.age, "deep": {"x": 0.5, "y": self.age}} if self.age % 2 else {}
        return self._observe(action[1]["push"]), float(action[0]), fell, self.age == 7, info

    def _observe(self, push):
        z = (self.np_random.uniform(-1, 1, 2) + push).astype(np.float32)
        return {"z": z, "a": (self.age, "ab"[self.age % 2] * 2)}


class Halved(gymnasium.RewardWrapper):
    def __init__(self, env, by=2):
        super().__init__(env)
        self.by = by

    def reward(self, reward):
        return reward / self.by


gymnasium.register("Corridor-v0", Corridor)
gymnasium.register("Echo-v0", Echo)


# The old API, with spaces of a simulator's own that are only named like gym's.


class Box:
    def __init__(self, low, high):
        self.low, self.high, self.dtype = low, high, low.dtype


class Discrete:
    def __init__(self, n):
        self.n = n


class Dict:
    def __init__(self, **members):
        self.spaces = OrderedDict(members)


class Old:
    metadata = {"render.modes": ["rgb_array"], "video.frames_per_second": 12}  # noqa: RUF012

    def __init__(self):
        self.observation_space = Dict(z=Box(np.zeros(2), np.ones(2)), a=Discrete(9))
        self.action_space = Discrete(2)
        self.bonus = 0
        self.seed()

    def seed(self, seed=None):
        self.np_random = np.random.RandomState(seed)

    def reset(self, start=0):
        self.time = start
        return self._observe()

    def step(self, action, scale=1):
        self.time += 1
        info = {"pid": os.getpid()} | ({"TimeLimit.truncated": not action} if self.time >= 4 else {})
        return self._observe(), (action + self.bonus) * scale, self.time >= 4, info

    def render(self, mode="human"):
        return np.full((2, 2, 3), self.time, np.uint8) if mode == "rgb_array" else None

    def _observe(self):
        return {"z": self.np_random.rand(2), "a": self.time}


class HalfPorted(Old, gymnasium.Env):
    """Its author changed the import, and nothing else."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(z=spaces.Box(0, 1, (2,), np.float64), a=spaces.Discrete(9))
        self.action_space = spaces.Discrete(2)


class Transitional(Old):
    """As in gym 0.22 to 0.25."""

    def reset(self, *, seed=None, return_info=False, options=None):
        if seed is not None:
            self.seed(seed)
        return (super().reset(), {"options": options}) if return_info else super().reset()


class Forwarding:
    """As `gym.Wrapper`."""

    def __init__(self, env):
        self.env, self.unwrapped = env, getattr(env, "unwrapped", env)

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)


class Bare(Forwarding):
    """Written before `reset` had arguments."""

    def reset(self):
        return self.env.reset()


class Paired(Old):
    """Its observation looks like the new API's (observation, info)."""

    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Tuple((spaces.Discrete(9), spaces.Dict(a=spaces.Discrete(9))))

    def _observe(self):
        return self.time, {"a": 1}
