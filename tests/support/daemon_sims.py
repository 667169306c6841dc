"""Simulators for the daemon's tests, and raw control calls."""

import collections
import enum
import os
import time
import uuid
from pathlib import Path

import gymnasium
import numpy as np

from farm.worker.process import status_block
from sims import Walk


def take(box, count=1, timeout=30, holder="test"):
    """Leases with no stream, so that no client recovers them behind the test's back."""
    request = {"env": "CartPole-v1", "key": uuid.uuid4().hex, "holder": holder}
    return box.call("lease", count=count, timeout=timeout, **request)


def ids(grant):
    return {"id": grant["lease"], "worker": grant["worker"]}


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
        with open(folder / "status", "r+b", buffering=0) as block:
            block.seek(8 * status_block.DEADLINE)
            block.write(np.float64(time.monotonic() + 600).tobytes())
        while self.gate.exists():
            time.sleep(0.05)
        self.gate.with_name("archive").touch()


for kind in (Hashing, Licensed, Converted, ConvertedAndWrong, Archiving):
    gymnasium.register(f"{kind.__name__}-v0", f"daemon_sims:{kind.__name__}", disable_env_checker=True)
