"""Simulators with unusual values, spaces, attributes and timing. Importing this registers some of them."""

import atexit
import ctypes
import gzip
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from sims import Walk


class Tensor:
    """As little of a tensor as numpy needs. It shares its buffer, as torch's do."""

    def __init__(self, values):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._values, dtype)


class Tensors(Walk):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.buffer = np.zeros(2)

    def observe(self):
        self.buffer[:] = super().observe()
        return Tensor(self.buffer)

    def step(self, action):
        self.action_type = type(action).__name__
        return super().step(int(np.sum(action)))


class TwoGoals(Walk):
    def __init__(self, declared=True, **kwargs):
        super().__init__(**kwargs)
        if declared:
            self.reward_space = spaces.Box(-np.inf, np.inf, (2,))

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([reward, -1.0]), *rest


class Shifting(Walk):
    """Does to its spaces what a reset's options say. Action 2 replaces its action space."""

    def reset(self, *, seed=None, options=None):
        match (options or {}).get("do"):
            case "replace":
                self.observation_space = spaces.Box(-5, 5, (2,), np.float64)
            case "seed":
                self.action_space.seed(seed)
            case "sample":
                self.action_space.sample()
            case "widen":
                self.widen()
        return super().reset(seed=seed)

    def step(self, action):
        if action == 2:
            self.action_space = spaces.Discrete(7)
        return super().step(action)

    def widen(self):
        self.action_space.n += 1


LEFT_OPEN = []


def leaving_files_open(folder):
    LEFT_OPEN.extend([open(f"{folder}/plain", "w"), gzip.open(f"{folder}/packed", "wt")])  # noqa: SIM115
    for file in LEFT_OPEN:
        file.write("kept")
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(f"{folder}/compiled".encode(), b"w")))
    return Walk()


class Slow(Walk):
    """Takes its time over `nap`, over closing, and over leaving its process."""

    def __init__(self, closing=0.0, exiting=0.0, thread=0.0, fails=False, **kwargs):
        super().__init__(**kwargs)
        self.closing, self.fails = closing, fails
        if exiting:
            atexit.register(self.finish, exiting, "exited")
        if thread:
            threading.Thread(target=self.finish, args=(thread, "thread"), name="writer").start()

    def nap(self, seconds):
        time.sleep(seconds)

    def finish(self, seconds, what):
        time.sleep(seconds)
        self.mark(what)

    def close(self):
        self.finish(self.closing, "closed")
        if self.fails:
            raise OSError("the video could not be written")


def count_marks(path, what):
    return Path(path).read_text().split().count(what)


class Brittle(Walk):
    def step(self, action):
        if self.time == 4:
            raise ValueError("the fifth step")
        return super().step(action)


class OldShifting:
    observation_space = action_space = spaces.Discrete(2)

    def reset(self):
        self.action_space = spaces.Discrete(5)
        return 0

    def step(self, action):
        return 0, 0.0, False, {}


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


gymnasium.register("LeavingFilesOpen-v0", leaving_files_open)
for kind in (Tensors, TwoGoals, Shifting, Slow, Brittle):
    gymnasium.register(
        f"{kind.__name__}-v0", entry_point=f"worker_sims:{kind.__name__}", disable_env_checker=True
    )
