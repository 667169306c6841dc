"""Real daemons to test against, and the comparisons that define "exact"."""

import contextlib
import http.client
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import ANY

import gymnasium
import numpy as np
import psutil
import Pyro5.api
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from farm_client.farms.address import parse
from farm_client.farms.connection import Connection

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
FARM = [sys.executable, str(ROOT / "farm" / "boot.py"), "farm.cli"]
TOKEN = "the-test-token-5e1f"


def wait_until(condition, seconds=30, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s for {what or condition}"
        time.sleep(0.02)
    return value


def search(look):
    """The result of `look`. It looks again if a folder goes meanwhile, which makes pathlib raise."""
    for _ in range(100):
        with contextlib.suppress(FileNotFoundError):
            return look()
    return look()


def learn(seconds):
    """The trainer makes no call for this long. The time is the fault here, not a wait for something."""
    time.sleep(seconds)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def recorded_warnings():
    """All but ResourceWarnings, which an earlier test's garbage gives whenever it is collected."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)
        yield caught


CRASHED = {"env_crashed": True, "crash_cause": ANY}  # the info of a step that a crash has truncated


def assert_same(actual, expected, path="value"):
    """The same types and the same bits, all the way down."""
    if expected is ANY:
        return
    assert type(actual) is type(expected), f"{path}: {type(actual)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert list(actual) == list(expected), f"{path}: keys differ"
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{path}: lengths differ"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), f"{path}: layouts differ"
        if expected.dtype == object:
            assert_same(list(actual.flat), list(expected.flat), path)
        else:
            assert actual.tobytes() == expected.tobytes(), f"{path}: {actual!r} is not {expected!r}"
    elif isinstance(expected, float | complex):
        assert np.array(actual).tobytes() == np.array(expected).tobytes(), (
            f"{path}: {actual} is not {expected}"
        )
    else:
        assert actual == expected, f"{path}: {actual!r} is not {expected!r}"


def play_alike(remote, local, steps, seed=0, before_step=lambda step: None):
    """Steps two envs, or two vector envs, with the same actions. Only the first reset is seeded."""
    assert_same(remote.reset(seed=seed), local.reset(seed=seed), "reset")
    local.action_space.seed(seed)
    for step in range(steps):
        before_step(step)
        action = local.action_space.sample()
        actual, expected = remote.step(action), local.step(action)
        assert_same(actual, expected, f"step {step}")
        if not hasattr(local, "num_envs") and (expected[2] or expected[3]):
            assert_same(remote.reset(), local.reset(), f"reset after step {step}")


def sync(env, count, mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv(
        [partial(gymnasium.make, env) if isinstance(env, str) else env] * count, autoreset_mode=mode
    )


def interrupt_at_random(step, count):
    """Calls `step(number)` for each number under a hail of Ctrl-C. Returns what the uninterrupted gave."""
    armed, results = False, {}

    def interrupt(*_):
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.002, 0.002)
    try:
        for number in range(count):
            try:
                armed = True
                result = step(number)
                armed = False
            except KeyboardInterrupt:
                continue
            results[number] = result
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert len(results) < count, "no call was interrupted"
    return results


def clean_environment(**extra):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("FARM_")}
    # A factory may be pickled by its test module's name.
    folders = [*sorted(ROOT.glob("tests/[a-z]*/")), ROOT]
    return kept | {"PYTHONPATH": os.pathsep.join(str(one) for one in folders if one.is_dir())} | extra


def run_farm(*arguments, cwd=None, **environment):
    """Runs the `farm` command to its end."""
    return subprocess.run(
        [*FARM, *map(str, arguments)],
        env=clean_environment(**environment),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=100,
    )


class Box:
    """A `farm serve` on loopback. Its workers can import the modules under tests/."""

    def __init__(self, folder, *flags, token=TOKEN, host="127.0.0.1", prefix=(), environment=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.state = self.folder / "state"
        self.flags, self.token, self.host, self.port = [str(flag) for flag in flags], token, host, 0
        self._prefix = list(prefix)  # such as `ip netns exec NAME`
        self._environment = clean_environment(
            **({"FARM_TOKEN": token} if token else {}), **(environment or {})
        )
        self.start()

    def start(self):
        """Also after `kill`, on the same port and state directory."""
        out = self.folder / "stdout"
        place = ["--host", self.host, "--port", str(self.port), "--state-dir", str(self.state)]
        with out.open("w") as stdout, (self.folder / "stderr").open("a") as stderr:
            self.daemon = subprocess.Popen(
                [*self._prefix, *FARM, "serve", *place, *self.flags],
                env=self._environment,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        wait_until(lambda: out.read_text().endswith("\n") or self.daemon.poll() is not None, 60, "the URL")
        self.banner = out.read_text()
        assert "://" in self.banner, self.log
        url = re.search(r"farms?://\S+", self.banner)[0]
        self.port = parse(url).port
        self.address = url.replace("://", f"://{self.token}@") if self.token else url

    def kill(self):
        self.daemon.kill()
        self.daemon.wait()

    def stop(self):
        """Fails if a process of this farm is left."""
        if self.daemon.poll() is None:
            self.daemon.send_signal(signal.SIGCONT)
            self.daemon.terminate()
            self.daemon.wait(30)
            with contextlib.suppress(AssertionError):
                wait_until(lambda: not self.processes(""), 5)
            orderly = True
        else:
            orderly = False
        left = self.kill_processes("")
        assert not (orderly and left), f"processes outlived their farm: {left}"

    def kill_processes(self, kind="workers"):
        """Returns them. Any may end first, as a worker does with its keeper."""
        for process in (found := self.processes(kind)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return found

    def processes(self, kind="workers"):
        """This state directory's keepers and workers, adopted or not; or its "snapshots" or "template"."""
        mark = os.path.join(self.state, kind)
        found = psutil.process_iter(["cmdline"])
        return [one for one in found if any(word.startswith(mark) for word in one.info["cmdline"] or ())]

    @property
    def log(self):
        return (self.folder / "stderr").read_text()

    def call(self, method, **kwargs):
        return Connection(parse(self.address)).call(method, 30, **kwargs)

    def status(self):
        return self.call("status")

    def held(self):
        """Not a worker that its holder has left, though that shows the lease for as long as it is closing."""
        workers = self.status()["workers"]
        return [one for one in workers if one["lease"] and one["state"] not in ("clearing", "stopping")]

    def holdings(self):
        """Its leases and its users' snapshots, as `release` takes them. From files, which is quick."""
        leases = {path.stem for path in (self.state / "leases").glob("*.json")}
        return leases | {path.name for path in (self.state / "snapshots").glob("s*")}

    def pid_of(self, env):
        (worker,) = [worker for worker in self.held() if env.lease_id.startswith(worker["lease"])]
        return worker["pid"]

    def kill_worker(self, env=None, *, place=0, wait=False):
        """Kills the env's worker, or the one at this place among the held. `wait` waits for its death."""
        pid = self.held()[place]["pid"] if env is None else self.pid_of(env)
        os.kill(pid, signal.SIGKILL)
        if wait:
            wait_until(lambda: not is_alive(pid))

    @property
    def http_port(self):
        return int(re.search(r"https?://\S+:(\d+)/", self.banner)[1])

    def get(self, path, token=TOKEN, method="GET", tls=None):
        """The status and the body of an answer from --http."""
        place = "127.0.0.1", self.http_port
        kind = partial(http.client.HTTPSConnection, context=tls) if tls else http.client.HTTPConnection
        with contextlib.closing(kind(*place, timeout=30)) as connection:
            connection.request(method, path, headers={"Authorization": f"Bearer {token}"} if token else {})
            response = connection.getresponse()
            return response.status, response.read()

    def proxy(self):
        proxy = Pyro5.api.Proxy(f"PYRO:farm@{self.host}:{self.port}")
        proxy._pyroHandshake, proxy._pyroTimeout = self.token, 90
        return proxy


def take(box, count=1, timeout=30, holder="test"):
    """Leases with no stream, so that no client recovers them behind the test's back."""
    request = {"env": "CartPole-v1", "key": uuid.uuid4().hex, "holder": holder}
    return box.call("lease", count=count, timeout=timeout, **request)


def ids(grant):
    return {"id": grant["lease"], "worker": grant["worker"]}


class Relay:
    """A loopback TCP relay to a farm, which can cut, mute or delay what it carries."""

    def __init__(self, address, delay=0.0):
        target = parse(address)
        self._target = target.host, target.port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = address.replace(f":{target.port}", f":{self._server.getsockname()[1]}")
        self.delay = delay  # seconds, each way
        self.drop_replies = False
        self.refuses = False  # new connections are closed at once
        self.largest_part = 1 << 20  # what passes on before each delay
        self.bytes_to_client = 0
        self._sockets = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Breaks every open connection. New ones work."""
        for sock in list(self._sockets):
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(self._server.accept()[0],), daemon=True).start()

    def _carry(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as farm:
            self._sockets |= {client, farm}
            if self.refuses:
                self._sockets -= {client, farm}
                return
            back = threading.Thread(target=self._pump, args=(farm, client, True), daemon=True)
            back.start()
            self._pump(client, farm, False)
            back.join()
            self._sockets -= {client, farm}

    def _pump(self, source, sink, to_client):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(self.largest_part):
                self.bytes_to_client += len(data) * to_client
                if self.delay:
                    time.sleep(self.delay)
                if not (to_client and self.drop_replies):
                    sink.sendall(data)
        for sock in (source, sink):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
