"""What an operator might name with --import."""

import os
from pathlib import Path
from subprocess import Popen  # noqa: F401  (public in this module, and no wrapper)

import gymnasium
import numpy as np
from gymnasium import RewardWrapper as Borrowed  # noqa: F401  (a wrapper from a module that nobody named)

FORGED = "x\n2030-01-01T00:00:00.000+00:00 info forged\r\x1b[2J\x1b]0;title\x07\x9b31m\u202e[bold red]y[/]"


class Probe(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.public, self._private = 1, 2

    def reset(self, *, seed=None, options=None):
        return 0, {"raw": b"\xff"} if options else {}

    def step(self, action):
        return 0, 0.0, False, False, {}

    def environment(self):
        return dict(os.environ)

    def zeros(self, size):
        return np.zeros(size, np.uint8)

    def complain(self):
        raise RuntimeError(FORGED)

    def die(self):
        print(FORGED, flush=True)
        os._exit(3)


class Doubled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class _Hidden(Doubled):
    pass


def touch(path):
    """Stands for a client's code: the file shows that it ran."""
    Path(path).touch()
    return Probe()


gymnasium.register("Probe-v0", f"{__name__}:Probe")
