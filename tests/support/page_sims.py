"""Envs for the page's tests. Importing this registers them."""

import ctypes
import os
import time

import gymnasium
import numpy as np

from watched import Plain


class Tinted(Plain):
    """Its frame's red is its seed plus its steps. It draws only while the file `hold` does not exist."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode=None, hold=""):
        super().__init__(render_mode)
        self.hold = hold

    def reset(self, *, seed=None, options=None):
        self.red = seed or 0
        return super().reset(seed=seed)

    def step(self, action):
        self.red += 1
        return super().step(action)

    def render(self):
        while os.path.exists(self.hold):
            time.sleep(0.01)
        return np.full((6, 8, 3), (self.red % 256, 20, 30), np.uint8)

    def rant(self, then):
        for number in range(300):
            print(f"\x1b[1;32mINFO\x1b[0m \x1b]0;a title\x07line {number}\x1b[K")
        print("loading 10%\rloading 100%\r")
        if then == "hangs":
            time.sleep(100)
        if then == "exits":
            os._exit(3)
        descend(200 if then == "recurses" else 15)


def descend(depth):
    """So that the stack is longer than the box that shows it."""
    return descend(depth - 1) if depth else ctypes.string_at(0)


gymnasium.register("Tinted-v0", Tinted, disable_env_checker=True)
