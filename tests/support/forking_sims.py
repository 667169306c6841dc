"""Simulators that are hard to copy. `--import forking_sims` registers them by their class names."""

import ctypes
import mmap
import os
import random
import socket
import subprocess
import tempfile
import threading
import time

import gymnasium
import numpy as np

from sims import Walk

COUNTS = {"steps": 0, "leaked": 0}


class Global(Walk):
    """Its state lies in a module's global and in both global generators, so only one fits in a process."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            COUNTS["steps"] = 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        COUNTS["steps"] += 1
        self.position += random.random() + np.random.random() + COUNTS["steps"]
        return super().step(action)


class Reader(Walk):
    """It reads its rewards from a file as it goes, so its offset there is a part of its state."""

    def __init__(self, path, **kwargs):
        super().__init__(**kwargs)
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.file.read(1)[0]), *rest


def _native_thread():
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    libc.pthread_create(ctypes.byref(thread), None, libc.pause, None)


OUTSIDE = {
    "another thread": lambda: threading.Thread(target=time.sleep, args=(300,), daemon=True).start(),
    "a compiled library": _native_thread,
    "a child process": lambda: subprocess.Popen(["sleep", "300"]),
    "in the background": lambda: subprocess.run("sleep 300 &", shell=True, check=True),
    "an open socket": socket.socketpair,
    "an open pipe": os.pipe,
    "an open device": os.openpty,
    "shared memory": lambda: mmap.mmap(-1, 4096),
    "both reading and writing": tempfile.TemporaryFile,
}


class Outside(Walk):
    """It has something that a fork would share or lack."""

    def __init__(self, what="an open pipe", noise=False, **kwargs):
        super().__init__(**kwargs)
        self.thing, self.noise = OUTSIDE[what](), noise

    def step(self, action):
        self.position += self.noise * os.getpid()
        return super().step(action)


class DiesOfLeak(Walk):
    """Its process segfaults once it has taken `every` steps. It keeps nothing else across episodes."""

    def __init__(self, every=None, pipe=False, **kwargs):
        super().__init__(remember=False, **kwargs)
        self.every, self.pipe = every, pipe and os.pipe()

    def step(self, action):
        COUNTS["leaked"] += 1
        if self.every and COUNTS["leaked"] > self.every:
            ctypes.string_at(0)
        return super().step(action)


def rps_with_its_own_restore():
    from pettingzoo.classic import rps_v2

    class Restoring(rps_v2.raw_env):
        def restore(self, what):
            return f"the game's own {what}"

    return Restoring()


for kind in (Global, Reader, Outside, DiesOfLeak):
    gymnasium.register(f"{kind.__name__}-v0", f"{__name__}:{kind.__name__}", disable_env_checker=True)
