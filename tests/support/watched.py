"""Envs for the tests of the commands and the page. Importing this registers them."""

import ctypes
import mmap
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

MARKUP = "<img src=x onerror=document.title='owned'>[bold]x[/red]\x1b[31m"
MARKED_UP_NAME = "Mine <img src>[bold]x[/red]"


class Plain(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None, farewell=None):
        self.render_mode, self.farewell = render_mode, farewell

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(4), {}

    def step(self, action):
        return np.zeros(4), 0.0, False, False, {}

    def say(self, text):
        print(text)

    def die(self, last_words):
        print(last_words)
        os._exit(3)

    def wait_for(self, path):
        while not os.path.exists(path):
            time.sleep(0.01)

    def start_simulator(self, mebibytes):
        """Two processes that share that much memory."""
        code = f"import os, sys; held = b'x' * ({mebibytes} << 20); os.fork() and print(); sys.stdin.read()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, "-u", "-S", "-c", code], **pipes)
        self.process.stdout.readline()

    def close(self):
        if self.farewell:
            time.sleep(0.3)
            Path(self.farewell).write_text("closed")


class Meddler(Plain):
    """Its `render` changes all that its steps depend on, inside the process and outside."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode=None, fault=None):
        super().__init__(render_mode)
        self.fault, self.steps, self.renders = fault, 0, 0
        self.shared = mmap.mmap(-1, 1)
        self.ours, self.simulator = socket.socketpair()

    def reset(self, *, seed=None, options=None):
        self.steps, self.own = 0, random.Random(seed)
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        self.ours.send(b".")
        outside = len(self.simulator.recv(100)) + self.shared[0]
        return (
            np.array([self.np_random.random(), self.own.random(), self.renders, outside]),
            0,
            False,
            False,
            {},
        )

    def render(self):
        self.renders += 1
        self.np_random.random(), self.own.random()
        os.write(self.ours.fileno(), b"draw")
        if self.fault == "shares":
            self.shared[0] += 1
        if self.fault == "aborts":
            os.abort()
        if self.fault == "raises":
            raise RuntimeError(MARKUP)
        if self.fault == "hangs":
            time.sleep(100)
        return np.full((6, 8, 3), (self.steps % 256, 20, 30), np.uint8)


class Drifter(Plain):
    """From its third step on, it shows which process it is in."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        return np.array([0.0, 0.0, os.getpid() * (self.steps >= 3), 0.0]), 0.0, False, False, {}


def unbuildable():
    raise RuntimeError("no licence\nfor this simulator")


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


class Paced(Tinted):
    """A step takes 20 ms. After `gate_at` steps, or else in the constructor, it waits for the file `gate`."""

    farm_forkable = True

    def __init__(self, render_mode=None, gate="", gate_at=None):
        super().__init__(render_mode)
        self.gate, self.gate_at, self.steps = gate, gate_at, 0
        if gate and gate_at is None:
            self.wait_for(gate)

    def step(self, action):
        if self.steps == self.gate_at:
            Path(f"{self.gate}.reached").touch()
            self.wait_for(self.gate)
        self.steps += 1
        time.sleep(0.02)
        return super().step(action)


def descend(depth):
    """So that the stack is longer than the box that shows it."""
    return descend(depth - 1) if depth else ctypes.string_at(0)


for kind in (Plain, Meddler, Drifter, Tinted, Paced):
    gymnasium.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)
