"""Simulators for a runtime. They need only Python 3.7 and numpy."""

import collections
import contextlib
import ctypes
import os
import pathlib
import random
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import types
import warnings

import numpy as np

Point = collections.namedtuple("Point", "x y")


class Broken(ValueError):
    pass


class Wobble(UserWarning):
    pass


class Arm:
    """Like robosuite's envs, it has no spaces, takes no seed, and draws from the global generators."""

    farm_forkable = True  # true of the env, but not of its pipes

    def __init__(self, gain=1.0, leak=0):
        self.gain, self.leak, self.leaked = gain, leak, []
        self.body = types.SimpleNamespace(mass=2.0, position=np.zeros(2))
        self.action_spec = -np.ones(2), np.ones(2)

    def reset(self):
        self.body.position, self.left = np.random.normal(size=2), random.randint(4, 9)
        return self.body.position.copy()

    def step(self, action):
        self.body.position += self.gain * action / self.body.mass + np.random.normal(size=2)
        self.left -= 1
        self.leaked.append(b"x" * self.leak)
        return self.body.position.copy(), self.body.position[0], self.left == 0, {"left": np.int16(self.left)}

    def render(self, mode="human"):
        return f"an arm in {mode}"

    def close(self):
        print("the arm is closed")

    def echo(self, value):
        return value

    def fill(self, array):
        array[:] = 7

    def facts(self):
        return {
            "pid": os.getpid(),
            "python": sys.version_info[:2],
            "has_farm": any(name in sys.modules for name in ("farm", "farm_client")),
            "variables": [os.environ.get(name) for name in ("FARM_SLOT", "PYTHONHASHSEED", "FARM_TOKEN")],
            "hash": hash("a"),
            "file": __file__,
        }

    def babble(self):
        print("from Python", repr(sys.stdin.read()))
        ctypes.CDLL(None).printf(b"from C")
        os.system("echo from a child")

    def fail(self):
        raise Broken("the arm is bent")

    def warn(self):
        warnings.warn("the arm wobbles", Wobble, stacklevel=1)

    def segfault(self):
        ctypes.string_at(0)

    def exit(self):
        sys.exit(3)

    def hang_in_c(self):
        print("hanging")
        ctypes.PyDLL(None).sleep(1000)  # it keeps the interpreter's lock
        time.sleep(1000)


def arm_beside_gym():
    __import__("gym")
    return Arm()


class Clerk(Arm):
    """It counts its steps in a file, and logs them to another."""

    def __init__(self, log, path=None):
        super().__init__()
        self.log, self.path = log, path or os.path.join(tempfile.mkdtemp(), "count")

    def reset(self):
        pathlib.Path(self.path).write_text("0")
        return super().reset()

    def step(self, action):
        count = int(pathlib.Path(self.path).read_text()) + 1
        pathlib.Path(self.path).write_text(str(count))
        with open(self.log, "a") as log:
            print(count, file=log)
        return np.zeros(2), count, False, {}

    def order(self, port):
        socket.create_connection(("127.0.0.1", port)).close()


class Keeper(Arm):
    """Each step adds to a store that no reset clears, in the way that `how` names."""

    def __init__(self, how, place):
        super().__init__()
        self.how, self.place = how, place
        self.database = sqlite3.connect(place, isolation_level=None) if how == "sqlite" else None

    def step(self, action):
        if self.how == "open":
            with open(self.place) as file:
                text = file.read()
            with contextlib.suppress(Exception), open(self.place, "w") as file:
                file.write(text + "x")
        elif self.how == "rename":
            draft = pathlib.Path(tempfile.mkdtemp(), "draft")
            draft.write_text(pathlib.Path(self.place).read_text() + "x")
            draft.replace(self.place)
        elif self.how == "sqlite":
            self.database.execute("create table if not exists steps (one)")
            self.database.execute("insert into steps values (1)")
        elif self.how == "program":
            subprocess.run(["sh", "-c", f"printf x >> {self.place}"], check=True)
        else:
            socket.create_connection(("127.0.0.1", self.place)).close()
        return np.zeros(2), 0.0, False, {}


class Scribe(Arm):
    def write(self, text):
        self.notes = pathlib.Path("notes").open("w")  # noqa: SIM115
        self.notes.write(text)
        return tempfile.gettempdir()


class Costly(Arm):
    def step(self, action):
        return np.zeros(2), 1.0, 0.25, False, True, {"left": 0}


class OfDeepMind:
    reset = step = action_spec = print


class Untidy(Arm):
    def step(self, action):
        return (*super().step(action)[:3], {"handle": object()})


def values():
    """Each is the same in any numpy."""
    return [
        *(
            None,
            True,
            1,
            -(2**80),
            0.1,
            -0.0,
            float("inf"),
            -float("nan"),
            1 + 2j,
            "",
            "\ud800é",
            b"",
            b"\0a",
        ),
        *(np.float32(0.1), np.float64(0.1), np.int8(-3), np.uint64(2**64 - 1), np.bool_(True), np.str_("a")),
        *(np.zeros((0, 3), ">f2"), np.array(1.5), np.arange(6).reshape(2, 3).T, np.array(["a", "bc"])),
        *(np.zeros(2, [("a", "<i4"), ("b", "<f8", (2,))]), np.array([1, "a", None], object)),
        *(np.datetime64("2020-01-02"), np.arange(300_000, dtype=np.uint32), bytearray(b"ab"), range(1, 9, 2)),
        *((), [], {}, (1, [2, {"a": (3,)}]), {1: 2, (3, 4): 5}, {1}, frozenset({2}), Point(1, 2.0)),
        *(collections.OrderedDict(b=1, a=2), collections.deque([1], 3)),
    ]


class Zoo(Arm):
    def values(self):
        return values()
