"""Simulators that depend on their box or strain it: licences, memory, locks and deadlines."""

import collections
import enum
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import farm
from farm.worker.process import status_block
from sims import Walk


class Hashing(Walk):
    def word_hash(self):
        return hash("a")

    def niceness(self):
        return os.nice(0)


class Licensed(Walk):
    """Cannot be built while the file `no-licence` is in the working directory."""

    def __init__(self):
        if Path("no-licence").exists():
            raise RuntimeError("no licence is free")
        super().__init__()


class Phase(enum.IntEnum):
    FIRST = 0
    MID = 1


class Converted(Walk):
    """Its infos hold each kind of value that arrives as another."""

    def __init__(self):
        super().__init__(remember=False)

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], {"phase": Phase.FIRST}

    def step(self, action):
        *outcome, _ = super().step(action)
        counts = collections.defaultdict(int, {Phase.MID: Phase.MID})
        return *outcome, {"counts": counts, "thing": object(), "grid": np.eye(3)[:, :2].T}


class ConvertedAndWrong(Converted):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, info | {"thing": [object(), os.getpid()]}


class Archiving(Walk):
    """Its close lasts while the file `gate` exists, under a long deadline on the status block."""

    def __init__(self, gate, workers):
        super().__init__()
        self.gate, self.workers = Path(gate), Path(workers)

    def close(self):
        (folder,) = [path for path in self.workers.iterdir() if not (path / "exit").exists()]
        status_block.open_block(str(folder)).deadline = time.monotonic() + 600
        while self.gate.exists():
            time.sleep(0.05)
        self.gate.with_name("archive").touch()


MIB = 1 << 20


class Hungry(Walk):
    def __init__(self, at_build=0, at_third_step=0):
        super().__init__(length=1000, remember=False)
        self.held, self.at_third_step = [], at_third_step
        self.take(at_build)

    def step(self, action):
        if self.time == 2:
            self.take(self.at_third_step)
        return super().step(action)

    def take(self, mebibytes, then_wait=0):
        self.held.append(bytearray(b"x") * (mebibytes * MIB))
        time.sleep(then_wait)

    def take_in_a_detached_grandchild(self, mebibytes):
        script = "import os, time\nos.setsid()\nif pid := os.fork(): print(pid)\n"
        script += f"else: os.close(1); time.sleep(0.3); held = b'x' * {mebibytes * MIB}; time.sleep(100)"
        return int(subprocess.run([sys.executable, "-S", "-c", script], stdout=subprocess.PIPE).stdout)

    def share_with(self, children, threads):
        """Each child writes to all its pages once `write` exists, which raises no process's RSS."""
        for _ in range(children):
            if not os.fork():
                while not os.path.exists("write"):
                    time.sleep(0.05)
                for block in self.held:
                    block[::4096] = bytes(len(block[::4096]))
                time.sleep(100)
                os._exit(0)
        for _ in range(threads):
            threading.Thread(target=time.sleep, args=(100,), daemon=True).start()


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


for kind in (Hashing, Licensed, Converted, ConvertedAndWrong, Archiving):
    gymnasium.register(f"{kind.__name__}-v0", f"daemon_sims:{kind.__name__}", disable_env_checker=True)
gymnasium.register("Hungry-v0", Hungry)
