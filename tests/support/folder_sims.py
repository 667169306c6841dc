"""Simulators that keep their state under `tempfile`. `--import folder_sims` registers them."""

import contextlib
import fcntl
import os
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import gymnasium
import numpy as np


class Ledger(gymnasium.Env):
    """Each step keeps its action in the way `how`, and returns the sum of all since it was built."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(10)

    def __init__(self, how="files", ballast=0):
        self.folder = tempfile.TemporaryDirectory()
        self.path, self.add = Path(self.folder.name, "ledger"), getattr(self, f"add_{how}")
        self.held = getattr(self, f"open_{how}", self.path.touch)()
        Path(self.folder.name, "ballast").write_bytes(b"." * ballast)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(self.add(int(action))), False, False, {}

    def close(self):
        self.folder.cleanup()

    def where(self):
        return tempfile.gettempdir(), os.environ["TMPDIR"]

    def shell(self, command):
        done = subprocess.run(command, shell=True, cwd=self.folder.name, capture_output=True, text=True)
        return done.stdout + done.stderr

    def add_files(self, amount, path=None):
        with open(path := path or self.path, "a") as file:
            print(amount, file=file)
        return sum(map(int, Path(path).read_text().split()))

    def add_fixed_name(self, amount):
        return self.add_files(amount, os.path.join(tempfile.gettempdir(), "ledger"))

    def open_cwd(self):
        os.chdir(self.folder.name)

    def add_cwd(self, amount):
        return self.add_files(amount, "ledger")

    def add_shell(self, amount):
        return sum(map(int, self.shell(f"echo {amount} >> ledger; cat ledger").split()))

    def open_log(self):
        return self.path.open("w")

    def add_log(self, amount):
        print(amount, file=self.held, flush=True)
        print(-1000, file=self.held)  # which waits in the buffer, and must be there at the next step
        *numbers, last = map(int, self.path.read_text().split())
        return last + sum(numbers[::2]) + sum(number + 1000 for number in numbers[1::2])

    def open_nameless(self):
        return tempfile.TemporaryFile("w+")

    def add_nameless(self, amount):
        print(amount, file=self.held)
        self.held.seek(0)
        return sum(map(int, self.held.read().split()))

    def add_lock(self, amount):
        """It lets go of its lock by closing the file, and takes it again at once."""
        if self.held:
            with self.path.open() as other, contextlib.suppress(BlockingIOError):
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return -1
            self.held.close()
        self.held = self.path.open()
        fcntl.flock(self.held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return self.add_files(amount)

    def open_map(self):
        return np.memmap(self.path, np.int64, "w+", shape=1)

    def add_map(self, amount):
        self.held[0] += amount
        return np.fromfile(self.path, np.int64)[0]

    def open_sqlite(self, mode="delete"):
        database = sqlite3.connect(self.path)
        database.execute("attach ? as other", [f"{self.path}.2"])
        database.executescript(f"pragma journal_mode={mode}; create table a (n); create table other.b (n);")
        return database

    def add_sqlite(self, amount):
        self.held.commit()
        self.held.execute("insert into a values (?)", [amount])
        self.held.commit()
        self.held.execute("insert into other.b values (0)")  # it stays open until the next step
        with contextlib.closing(sqlite3.connect(self.path)) as second:
            return second.execute("select sum(n) from a").fetchone()[0]

    def open_wal(self):
        return self.open_sqlite("wal")

    add_wal = add_sqlite

    def may_overwrite_a_read_only_file(self):
        (path := self.path.with_name("read-only")).touch(0o400)
        with contextlib.suppress(PermissionError), path.open("w"):
            return True
        return False


class Late(Ledger):
    """It remembers its TMPDIR, and leaves that empty until its first step."""

    def __init__(self):
        self.path, self.add = Path(os.environ["TMPDIR"], "ledger"), self.add_files

    def close(self):
        pass


for kind in (Ledger, Late):
    gymnasium.register(f"{kind.__name__}-v0", f"{__name__}:{kind.__name__}", disable_env_checker=True)
