"""Simulators that start a helper process, or write files where they run."""

import multiprocessing
import os
import socket
import subprocess
from pathlib import Path

import gymnasium
from gymnasium import spaces


class Diverged(Exception):
    pass


class Counter(gymnasium.Env):
    """Its observation counts its steps in all episodes. The action 1 raises, and 2 raises `Diverged`."""

    observation_space, action_space = spaces.Discrete(1 << 20), spaces.Discrete(3)
    is_closed = False

    def __init__(self, length=1000, closed=None):
        self.total, self.length, self.closed, self.pid = 0, length, closed, os.getpid()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length
        return self.total, {}

    def step(self, action):
        if action:
            raise ValueError("a bad action") if action == 1 else Diverged("the physics blew up")
        self.total, self.left = self.advance(), self.left - 1
        return self.total, 1.0, not self.left, False, {}

    def advance(self):
        return self.total + 1

    def present_pid(self):
        return os.getpid()

    def restart(self):
        return "the env's own"

    def close(self):
        self.is_closed = True
        if self.closed:
            with open(self.closed, "a") as file:
                print(self.total, file=file)


class Engine(Counter):
    """It counts by way of `cat`. `start` says when that is started, and `polls` that a step looks at it."""

    def __init__(self, start="init", polls=False, command=("cat",)):
        super().__init__()
        self.start, self.polls, self.command, self.engine = start, polls, command, None
        if start == "init":
            self.launch()

    def launch(self):
        self.stop()
        self.engine = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def stop(self):
        if self.engine:
            self.engine.kill()
            self.engine.communicate()
        self.engine = None

    def reset(self, *, seed=None, options=None):
        if self.start == "reset":
            self.launch()
        if options:
            raise ValueError("bad options")
        return super().reset(seed=seed)

    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"engine": self.engine.pid}

    def advance(self):
        if not self.engine:
            self.launch()
        if self.polls and self.engine.poll() is not None:
            raise RuntimeError("no engine")
        self.engine.stdin.write(b"%d\n" % (self.total + 1))
        return int(self.engine.stdout.readline())

    def run_tool(self, command):
        subprocess.run(command, shell=True, check=True)

    def start_job(self):
        self.job = subprocess.Popen(["true"])
        os.waitid(os.P_PID, self.job.pid, os.WEXITED | os.WNOWAIT)


class DistantEngine(Counter):
    """Its `cat` is no child of its own: `script` puts it in the background. They talk over a socket."""

    def __init__(self, script):
        super().__init__()
        self.link, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            command = ["bash", "-c", f"cat <&{fd} >&{fd} & exec {fd}>&-; echo $!; {script}"]
            self.shell = subprocess.Popen(command, stdout=subprocess.PIPE, pass_fds=[fd])
        self.engine = int(self.shell.stdout.readline())
        if script == "exit":
            self.shell.wait()

    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"engine": self.engine}

    def advance(self):
        self.link.sendall(b"%d" % (self.total + 1))
        return int(self.link.recv(100))


class ForkedEngine(Counter):
    def __init__(self, method="fork"):
        super().__init__()
        self.pipe, theirs = multiprocessing.Pipe()
        self.engine = multiprocessing.get_context(method).Process(target=_count, args=(theirs,), daemon=True)
        self.engine.start()
        theirs.close()

    def step(self, action):
        *step, _ = super().step(action)
        return *step, {"engine": self.engine.pid}

    def advance(self):
        assert self.engine.is_alive()
        self.pipe.send(self.total)
        return self.pipe.recv()


def _count(pipe):
    while True:
        pipe.send(pipe.recv() + 1)


class Scribe(Counter):
    """It logs each step through a buffer, and each reset by a path that it has worked out once."""

    def __init__(self, length=1000, name="", mode="w"):
        super().__init__(length)
        self.name, self.resets = name, os.path.abspath("resets.txt")
        self.log = open("sim.log", mode)  # noqa: SIM115

    def reset(self, *, seed=None, options=None):
        with open(self.resets, "a") as file:
            print("reset", file=file)
        return super().reset(seed=seed)

    def advance(self):
        print(self.total + 1, file=self.log)
        Path("last.txt").write_text(f"{self.name}{self.total + 1}")
        return self.total + 1

    def write(self, path, data, mode="wb"):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, mode) as file:
            file.write(data)

    def run(self, command):
        return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout

    def close(self):
        Path("closed.txt").write_text(self.name)


for _kind in (Counter, Engine, DistantEngine, ForkedEngine, Scribe):
    gymnasium.register(f"Helped{_kind.__name__}-v0", _kind, disable_env_checker=True)
