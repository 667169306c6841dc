"""Envs for the tests of `farm_client.aio`."""

import os
import time

import numpy as np

from sims import Walk


class Gate(Walk):
    """A step waits for as long as the file `gate` exists, and says so in it."""

    def __init__(self, gate, **kwargs):
        super().__init__(**kwargs)
        self.gate = gate

    def step(self, action):
        if os.path.exists(self.gate):
            with open(self.gate, "w") as file:
                file.write("waiting")
        while os.path.exists(self.gate):
            time.sleep(0.005)
        return super().step(action)


def count_and_echo(env, action):
    vars(env).setdefault("ran", []).append(action)
    return np.zeros(2), 0.0, False, False, {"echo": action}
