"""Small simulators with the habits of real ones. `--import sims` registers them by their class names."""

import ctypes
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

IMPORTED_IN = os.getpid()
LEAK = []


class Walk(gymnasium.Env):
    """A seeded random walk that also counts its steps across episodes, so no step can repeat unseen."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(
        self, length=10, pause=0.0, remember=True, leak=0, render_mode=None, marks=None, start_pause=0.0
    ):
        self.action_space = spaces.Discrete(3)
        self.length, self.pause, self.remember, self.leak = length, pause, remember, leak
        self.render_mode, self.marks = render_mode, marks
        self.drift = self.reset_pause = 0.0
        self.total = self.time = self.resets = 0
        self.mark("building")
        time.sleep(start_pause)
        self.mark("built")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.reset_pause:
            self.mark("resetting")
            time.sleep(self.reset_pause)
        self.resets += 1
        self.time, self.position = 0, self.np_random.normal() + (options or {}).pop("start", 0)
        return self.observe(), {}

    def step(self, action):
        if self.pause:
            self.mark("stepping")
            time.sleep(self.pause)
        LEAK.append(b"x" * self.leak)
        self.time += 1
        self.total += self.remember
        self.position += self.np_random.normal() + action + self.drift
        return self.observe(), float(self.position), self.time >= self.length, False, {"time": self.time}

    def observe(self):
        return np.array([self.position, self.total], np.float64)

    def render(self):
        return np.full((32, 32, 3), self.time, np.uint8)

    def close(self):
        self.mark("closed")

    def mark(self, what):
        if self.marks:
            with open(self.marks, "a") as file:
                file.write(f"{what} {os.getpid()}\n")

    def pid(self):
        return os.getpid()

    def run(self, function):
        return function(self)

    def variable(self, name):
        return os.environ.get(name)

    def global_draw(self):
        return np.random.random()

    def has_own_import(self):
        return os.getpid() == IMPORTED_IN

    def blas_threads(self):
        np.ones((300, 300)) @ np.ones((300, 300))
        return len(os.listdir("/proc/self/task"))

    def sum_in_children(self):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            return sum(pool.map(abs, range(-4, 0)))

    def terminate_a_new_child(self):
        """As a pool does to a process that it never needed. Returns the child's exit code."""
        if not (pid := os.fork()):
            time.sleep(10)
            os._exit(0)
        os.kill(pid, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def start_detached_helper(self):
        script = "import os, time\nos.setsid()\nif pid := os.fork(): print(pid)\n"
        script += "else: os.close(1), time.sleep(300)"
        return int(subprocess.run([sys.executable, "-S", "-c", script], stdout=subprocess.PIPE).stdout)

    def fork_a_sleeper(self):
        if pid := os.fork():
            return pid
        time.sleep(300)
        return os._exit(0)

    def shout(self, megabytes):
        for _ in range(megabytes * 16):
            os.write(1, b"x" * 65535 + b"\n")


def spin_holding_the_lock():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ctypes.PyDLL(None).sleep(300)  # woken by the request for the stack
    sum(range(10**15))


def fail():
    raise ValueError("the simulator gave up")


FAULTS = {
    "segfault": partial(ctypes.string_at, 0),
    "exit": partial(os._exit, 7),
    "raise": fail,
    "hang": spin_holding_the_lock,
}


class Pictures(Walk):
    """Each frame is the last with one more dot, so compressing pays, and a wrong patch shows for ever."""

    observation_space = spaces.Box(0, 255, (20_003,), np.uint8)

    def observe(self):
        self.frame = getattr(self, "frame", np.zeros(20_003, np.uint8))
        self.frame[self.time * 4001 % 20_003] = int(self.position * 1000) % 256
        return self.frame

    def render(self):
        return np.full((99, 99, 3), self.time % 256, np.uint8)


class Slides(Pictures):
    """As `Pictures`, but each episode starts with an empty frame, so only its generator outlives one."""

    def reset(self, **kwargs):
        self.frame = np.zeros(20_003, np.uint8)
        return super().reset(**kwargs)


class Faulty(Walk):
    """Has its `fault` at its `stage`. With `fuse`, only while that file exists; `once` then removes it."""

    def __init__(self, stage="step", fault="segfault", at=0, fuse=None, once=False, **kwargs):
        self.stage, self.fault, self.at, self.fuse, self.once = stage, fault, at, fuse, once
        super().__init__(**kwargs)
        self.meet("build")

    def meet(self, stage):
        if stage == self.stage and self.time == self.at and (self.fuse is None or Path(self.fuse).exists()):
            if self.once:
                Path(self.fuse).unlink()
            print("last words of the simulator")
            FAULTS[self.fault]()

    def reset(self, **kwargs):
        self.time = 0
        self.meet("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self.meet("step")
        return super().step(action)

    def close(self):
        self.meet("close")


class Noisy(Walk):
    """Cannot be replayed: it draws from outside its generator."""

    def observe(self):
        return super().observe() + np.random.default_rng().random()


class OnItsSlot(Walk):
    """Holds a name that is derived from FARM_SLOT, as simulators hold ports, and lets go of it slowly."""

    def __init__(self, name, **kwargs):
        super().__init__(**kwargs)
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind(f"\0{name}-{os.environ['FARM_SLOT']}")

    def close(self):
        time.sleep(0.5)


class Gated(Walk):
    """Its constructor waits while the file `gate` exists, and says so in it."""

    def __init__(self, gate, **kwargs):
        if gate and Path(gate).exists():
            Path(gate).write_text("waiting")
            while Path(gate).exists():
                time.sleep(0.01)
        super().__init__(**kwargs)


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


class Scripted(gymnasium.Env):
    """Returns whatever its functions say. Each gets the env, and `on_step` the action too."""

    def __init__(self, on_step=None, on_reset=None, observation_space=None, action_space=None, nonce=None):
        self.observation_space = spaces.Box(-10, 10, (2,)) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.on_step, self.on_reset = on_step, on_reset
        self.time = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.options = 0, options
        if seed is not None:
            self.observation_space.seed(seed)
        return self.on_reset(self) if self.on_reset else (self.observation_space.sample(), {})

    def step(self, action):
        self.time += 1
        if self.on_step:
            return self.on_step(self, action)
        return self.observation_space.sample(), 1.0, self.time == 3, False, {"echo": (action,)}


def fail_on_one(env, action):
    return np.zeros(2), 1 / (1 - int(action)), False, False, {}


def count_and_echo(env, action):
    vars(env).setdefault("ran", []).append(action)
    return np.zeros(2), 0.0, False, False, {"echo": action}


def picture(env, noisy):
    frame = env.np_random.integers(256, size=(200, 200), dtype=np.uint8) * np.uint8(noisy)
    frame[env.time] = 255
    return frame


def build(kind, kwargs, nonce):
    return kind(**kwargs)


def fresh(kind=Scripted, **kwargs):
    """A factory that a farm with --reuse builds anew, in whichever of its processes is idle."""
    return partial(build, kind, kwargs, uuid.uuid4().hex)


class AddOne(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + 1


for kind in (Walk, Faulty, Noisy, OnItsSlot, Gated):
    gymnasium.register(f"{kind.__name__}-v0", entry_point=f"sims:{kind.__name__}", disable_env_checker=True)
