"""Envs for the tests of the collector, of `farm.exclusive` and of embedded farms."""

import os
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import farm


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


class Counter(gymnasium.Env):
    """Observes the number of its steps. Its attributes tell it how to misbehave, and at which step."""

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(99)

    def __init__(self, folder=None):
        self.folder = folder
        self.count = 0
        self.raise_at = self.die_at = self.exit_at = self.stall_at = None

    def reset(self, *, seed=None, options=None):
        self.count = (options or {}).get("count", 0)
        return np.float32([self.count]), {}

    def step(self, action):
        self.count += 1
        if self.count == self.raise_at:
            raise TimeoutError("the simulator gave up")
        if self.count == self.die_at:
            self.die_at = None
            os._exit(3)
        if self.count == self.exit_at:
            sys.exit(7)
        if self.count == self.stall_at:
            stall(self.folder)
        return np.float32([self.count]), 1.0, False, False, {}

    def whereabouts(self):
        return os.getpid(), threading.current_thread().name

    def close(self):
        if self.folder:
            Path(self.folder, "closed").touch()


def stall(folder):
    """Makes the file `stalled`, and waits for the file `go`."""
    Path(folder, "stalled").touch()
    deadline = time.monotonic() + 60
    while not Path(folder, "go").exists() and time.monotonic() < deadline:
        time.sleep(0.01)


class TakesTurns(Counter):
    """Adds one to a file in each step, so slowly that two at once would lose a count."""

    def step(self, action):
        with farm.exclusive(self.folder):
            path = Path(self.folder, "total")
            total = int(path.read_text() or 0)
            time.sleep(0.002)
            path.write_text(str(total + 1))
        return super().step(action)

    def seize(self, timeout=None):
        farm.exclusive(self.folder, timeout).__enter__()


class Debugged(Counter):
    def step(self, action):
        breakpoint()
        return super().step(action)
