"""Simulators that are hard to copy: their state is in globals, threads, files, databases or servers.

`--import forking_sims` registers them by their class names.
"""

import contextlib
import ctypes
import importlib
import logging
import mmap
import os
import random
import signal
import socket
import socketserver
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path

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
    "both reading and writing": lambda: tempfile.TemporaryFile(dir="."),  # noqa: SIM115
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


class Counter(gymnasium.Env):
    """Each step adds its action to a total that a subclass keeps outside, and returns that as the reward.

    It is `lazy` if its reset leaves the total alone, and `blind` if its results do not show the total.
    """

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(10)

    def __init__(self, place=None, lazy=False, blind=False, swallows=False, word=None):
        self.place, self.lazy, self.blind, self.swallows = place, lazy, blind, swallows
        if word:
            setattr(self, word, True)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if not self.lazy:
            self.clear()
        return 0, {}

    def step(self, action):
        total = -1
        with contextlib.suppress(*[Exception] * self.swallows):
            total = self.add(int(action)) if action else 0
        return 0, float(0 if self.blind else total), False, False, {}


class InFile(Counter):
    def clear(self):
        Path(self.place).write_text("0")

    def add(self, amount):
        Path(self.place).write_text(str(total := int(Path(self.place).read_text()) + amount))
        return total


class WritesFirst(InFile):
    def add(self, amount):
        Path(self.place).write_text(str(amount))
        return int(Path(self.place).read_text())


class Appends(Counter):
    def clear(self):
        Path(self.place).write_text("")

    def add(self, amount):
        with open(self.place, "a") as file:
            file.write(f"{amount}\n")
        return sum(map(int, Path(self.place).read_text().split()))


class InTemporaryFolder(InFile):
    def __init__(self, parent=None, **kwargs):
        self.folder = tempfile.TemporaryDirectory(dir=parent)
        super().__init__(f"{self.folder.name}/total", **kwargs)

    def close(self):
        self.folder.cleanup()


class InFolderOfSlot(InFile):
    def __init__(self, place, **kwargs):
        (folder := Path(place, f"slot{os.environ['FARM_SLOT']}")).mkdir(exist_ok=True)
        super().__init__(folder / "total", **kwargs)


class InHeldFile(Counter):
    def __init__(self, place, **kwargs):
        super().__init__(place, **kwargs)
        self.fd = os.open(place, os.O_RDWR)

    def add(self, amount):
        os.pwrite(self.fd, b"%d" % (total := int(os.pread(self.fd, 9, 0)) + amount), 0)
        return total


class InNativeFile(Counter):
    def clear(self):
        self.write(0)

    def write(self, total):
        libc = ctypes.CDLL(None)
        fd = libc.creat(self.place.encode(), 0o600)
        os.write(fd, b"%d" % total), os.close(fd)
        return total

    def add(self, amount):
        return self.write(int(Path(self.place).read_text()) + amount)


class InMarks(Counter):
    """It never reads a file, but asks which ones exist, or for the size of one."""

    def __init__(self, how, place, **kwargs):
        super().__init__(place, lazy=True, **kwargs)
        self.how = how

    def add(self, amount):
        if self.how == "size":
            with open(self.place, "a") as file:
                file.write("." * amount)
            return os.path.getsize(self.place)
        Path(f"{self.place}{amount}").touch()
        return sum(one for one in range(10) if Path(f"{self.place}{one}").exists())


class InDatabase(Counter):
    def run(self, *statements):
        with contextlib.closing(sqlite3.connect(self.place)) as database, database:
            database.execute("create table if not exists cart (amount)")
            return [database.execute(statement).fetchone() for statement in statements][-1]

    def clear(self):
        self.run("delete from cart")

    def add(self, amount):
        return self.run(f"insert into cart values ({amount})", "select sum(amount) from cart")[0]


class InMap(Counter):
    def __init__(self, place, **kwargs):
        super().__init__(place, **kwargs)
        self.total = np.memmap(place, np.int64, "w+", shape=1)

    def clear(self):
        self.total[0] = 0

    def add(self, amount):
        self.total[0] += amount
        return self.total[0]


class AtServer(Counter):
    def clear(self):
        self.add(0)

    def add(self, amount):
        with socket.create_connection(("127.0.0.1", self.place)) as server:
            server.sendall(bytes([amount]))
            return int(server.recv(100))


class StaysConnected(Counter):
    def __init__(self, place, **kwargs):
        super().__init__(place, **kwargs)
        self.server = socket.create_connection(("127.0.0.1", place))

    def clear(self):
        self.add(0)

    def add(self, amount):
        self.server.sendall(bytes([amount]))
        return int(self.server.recv(100))


class AtOwnServer(AtServer):
    def __init__(self, **kwargs):
        self.server = Shop()
        super().__init__(self.server.port, **kwargs)


class Shop(socketserver.ThreadingTCPServer):
    """It adds the byte that it is sent to its total, which 0 clears."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.total = self.server_address[1], 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def finish_request(self, request, client_address):
        while amount := request.recv(1):
            self.total = amount[0] and self.total + amount[0]
            request.sendall(b"%d" % self.total)


class RunsProgram(Counter):
    def clear(self):
        pass

    def add(self, amount):
        return int(subprocess.check_output(["echo", str(amount)]))


class InShell(Counter):
    """A shell keeps the total in the folder `place`, or in a temporary one. `how` says how it gets there."""

    def __init__(self, how, place=None, **kwargs):
        self.folder = None if place else tempfile.TemporaryDirectory()
        super().__init__(place or self.folder.name, **kwargs)
        self.how = how
        if how == "held":
            self.shell = subprocess.Popen("sh", stdin=-1, stdout=-1, text=True, bufsize=1, cwd=self.place)

    def run(self, command):
        if self.how == "held":
            self.shell.stdin.write(f"{command}\n")
            return self.shell.stdout.readline()
        if self.how == "named":
            with os.popen(f"cd {self.place}; {command}") as output:
                return output.read()
        return subprocess.check_output(command, shell=True, cwd=self.place)

    def clear(self):
        self.run("echo 0 | tee total")

    def add(self, amount):
        return int(self.run(f"n=$(cat total); echo $((n + {amount})) | tee total"))

    def close(self):
        if self.folder:
            self.folder.cleanup()


class InWorkspace(Counter):
    """Each reset makes a folder with a UUID. A step keeps its action there in the way `how`, and tells
    the sum of those that are kept. But 9 is only kept, and 8 only tells."""

    def __init__(self, how, place, **kwargs):
        super().__init__(place, **kwargs)
        self.keep, self.kept = getattr(self, f"keep_{how}"), getattr(self, f"kept_{how}", self.names)
        self.how = how

    def clear(self):
        self.folder = Path(self.place, str(uuid.uuid4()))
        self.folder.mkdir()
        (self.folder / "done").mkdir()
        for name in [self.how] if self.how in ("text", "log") else "1234569":
            (self.folder / name).open("a" if self.how == "log" else "w").close()

    def add(self, amount):
        if amount != 8:
            self.keep(str(amount))
        return 0 if amount == 9 else sum(map(int, self.kept()))

    def names(self):
        return os.listdir(self.folder / "done")

    def keep_file(self, name):
        (self.folder / "done" / name).write_text("")

    def keep_folder(self, name):
        (self.folder / "done" / name).mkdir()

    def keep_moved(self, name):
        (self.folder / name).rename(self.folder / "done" / name)

    def keep_mode(self, name):
        (self.folder / name).chmod(0o755)

    def kept_mode(self):
        return [name for name in "1234569" if os.access(self.folder / name, os.X_OK)]

    def keep_text(self, digit):
        (self.folder / "text").write_text(self.kept_text() + digit)

    def kept_text(self):
        return (self.folder / "text").read_text()

    def keep_log(self, digit):
        with open(self.folder / "log", "a") as log:
            log.write(digit)

    def kept_log(self):
        return (self.folder / "log").read_text()

    def keep_attached(self, digit):
        self.query(f"insert into other.cart values ({digit})")

    def kept_attached(self):
        return [amount for (amount,) in self.query("select * from other.cart")]

    def query(self, statement):
        with contextlib.closing(sqlite3.connect(":memory:")) as database, database:
            database.execute("attach ? as other", [str(self.folder / "cart.db")])
            database.execute("create table if not exists other.cart (amount)")
            return database.execute(statement).fetchall()


class Harmless(Walk):
    """It does `what` in the folder `place` at each step, and keeps no state there."""

    def __init__(self, what, place):
        super().__init__(length=1000)
        self.place, self.act = Path(place), getattr(self, what)
        self.log = open(self.place / "held.log", "w") if what == "holds_a_log" else None  # noqa: SIM115
        self.levels = os.scandir(place) if what == "lists_levels" else None

    def step(self, action):
        observation, reward, *rest, _ = super().step(action)
        return observation, reward, *rest, {"got": self.act()}

    def close(self):
        if self.log:
            self.log.close()

    def holds_a_log(self):
        self.log.write(f"{self.time}\n")

    def holds_a_native_log(self):
        if self.time == 1:
            self.log_path = str(self.place / "native.log")
            self.fd = ctypes.CDLL(None).creat(self.log_path.encode(), 0o600)
        os.write(self.fd, b"step\n")

    def asks_for_its_log(self):
        is_new = not os.path.exists(self.place / "log.csv")
        with open(self.place / "log.csv", "a") as log:
            log.write("time\n" * is_new + f"{self.time}\n")

    def appends_to_a_log(self):
        (self.place / "logs").mkdir(exist_ok=True)
        with open(self.place / "logs" / "log", "a") as log:
            log.write(f"{self.time}\n")

    def saves_its_progress(self):
        np.savez(self.place / "latest.npz", self.time)

    def reads_data(self):
        return (self.place / "data").read_text()

    def reads_a_database(self):
        with contextlib.closing(sqlite3.connect(self.place / "data.db")) as database:
            return database.execute("select * from data").fetchone()

    def attaches_a_database(self):
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            database.execute("attach ? as other", [str(self.place / "data.db")])
            database.execute("create table own as select * from other.data")
            return database.execute("select * from own").fetchone()

    def logs_beside_its_levels(self):
        names = sorted(os.listdir(self.place))
        with open(self.place / "data", "a") as log:
            log.write(f"{self.time}\n")
        return names

    def logs_to_new_files(self):
        (folder := self.place / f"step-{self.time}").mkdir(exist_ok=True)
        (folder / "log").write_text("done")
        (folder / "log").chmod(0o600)

    def uses_scratch_files(self):
        with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as file:
            Path(folder, "scratch").write_text("1")
            return Path(folder, "scratch").read_text() + Path(file.name).read_text()

    def imports_a_module(self):
        sys.dont_write_bytecode = False
        sys.path.append(str(self.place))
        importlib.import_module("late")
        del sys.modules["late"]  # so that the next step reads what this one has compiled

    def finds_a_library(self):
        return importlib.import_module("ctypes.util").find_library("m")

    def draws_with_matplotlib(self):
        os.environ["MPLCONFIGDIR"] = str(self.place / "matplotlib")
        importlib.import_module("matplotlib.font_manager")._load_fontmanager()

    def shows_progress(self):
        return sum(importlib.import_module("tqdm.auto").tqdm(range(3)))

    def uses_pandas(self):
        table = importlib.import_module("pandas").DataFrame({"a": [self.time] * 1000}, dtype="int64[pyarrow]")
        return int(table["a"].sum())

    def has_had_a_foreign_thread(self):
        libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
        body = ctypes.CFUNCTYPE(None)(threading.current_thread)
        libc.pthread_create(ctypes.byref(thread), None, body, None)
        libc.pthread_join(thread, None)

    def lists_levels(self):
        return [next(self.levels).name for _ in range(100)]

    def has_a_timer(self):
        if self.time == 1:
            signal.setitimer(signal.ITIMER_REAL, 1000)
        return signal.getitimer(signal.ITIMER_REAL)[0] > 900


class Logs(Counter):
    """It logs the number of each step, in lines so long that a buffer fills in mid-episode."""

    def __init__(self, how, place):
        super().__init__(Path(place, "sim.log"), lazy=True)
        self.how, self.steps, self.file = how, 0, None
        if how == "logging":
            self.logger = logging.Logger("sim")
            self.logger.addHandler(logging.FileHandler(self.place))
        elif how == "headed":
            self.place.write_text("step\n")
        elif how != "reopened":
            self.file = self.place.open("w")
            self.file.write("step\n")

    def step(self, action):
        self.steps += 1
        line = f"{self.steps:>300}"
        if self.how == "logging":
            self.logger.info(line)
        elif self.file:
            print(line, file=self.file, flush=self.how == "flushed")
        else:
            with self.place.open("a") as file:
                print(line, file=file)
        return super().step(action)

    def close(self):
        if self.file:
            self.file.close()


class SavesFrames(Walk):
    def __init__(self, place, **kwargs):
        super().__init__(**kwargs)
        self.place = place

    def render(self):
        Path(self.place).write_text("drawn")
        return super().render()


class Churns(Walk):
    """Each step writes to all of its memory, so no snapshot shares any."""

    def __init__(self, mebibytes):
        super().__init__(length=10**6, pause=0.05)
        self.memory = np.ones(mebibytes << 20, np.uint8)

    def step(self, action):
        self.memory[::4096] += 1
        return super().step(action)


for kind in [*globals().values()]:
    if isinstance(kind, type) and issubclass(kind, gymnasium.Env) and kind.__module__ == __name__:
        gymnasium.register(f"{kind.__name__}-v0", f"{__name__}:{kind.__name__}", disable_env_checker=True)
