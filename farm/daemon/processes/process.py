"""A worker as the daemon sees it: a folder of files. So an adopted one is like any other."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec
import psutil

from farm.daemon import clock
from farm.daemon.pool.records import Activity
from farm.daemon.processes.connections import Connections
from farm.daemon.settings import Settings
from farm.daemon.state_dir import write_private
from farm.worker.config import SECRET_VARIABLES, THREAD_VARIABLES, Assignment
from farm.worker.process import command_line, control_socket, files, proc, status_block
from farm_client.protocol import VERSION
from farm_client.protocol.messages import Crash

LEASE_END = re.compile(files.lease_end("*").replace(b"*", b"[0-9a-f]{8}"))

BOOT = str(Path(__file__).parents[2] / "boot.py")
_CRASH = "crash.json"
_TAIL_BYTES = 6000


class Child(Protocol):
    def wait(self) -> object: ...


# Takes the settings, the folder, the slot, the orders' reading end and the control socket.
# It must copy the last two, which the caller closes.
Launcher = Callable[[Settings, Path, int, int, socket.socket], Child | None]


def worker_environment(settings: Settings) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES}
    environment |= dict.fromkeys(THREAD_VARIABLES, str(settings.worker.threads))
    # A replay on any worker of a fleet must meet the same `hash("a")`, and the same order in a set.
    environment["PYTHONHASHSEED"] = environment.get("PYTHONHASHSEED") or "0"
    environment["ORT_DISABLE_TELEMETRY"] = "1"  # an env may import ONNX Runtime before we do
    return environment


def launch_keeper(settings: Settings, folder: Path, slot: int, orders: int, control: socket.socket) -> Child:
    """For a worker in a fresh interpreter."""
    arguments = (folder, orders, control.fileno(), settings.worker.orphan_timeout)
    return subprocess.Popen(
        [sys.executable, "-S", "-I", BOOT, command_line.KEEPER, *map(str, arguments)],
        env=worker_environment(settings) | {"FARM_SLOT": str(slot)},
        pass_fds=(orders, control.fileno()),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the daemon alone
    )


def open_orders(folder: Path) -> int | None:
    """Our end of the keeper's FIFO, or None if no keeper lives."""
    with contextlib.suppress(OSError):
        if (folder / files.ORDERS).is_fifo():
            return os.open(folder / files.ORDERS, os.O_WRONLY | os.O_NONBLOCK)
    return None


def order(orders: int, what: bytes) -> None:
    with contextlib.suppress(OSError):  # it has just exited
        os.write(orders, what)


def is_closing(status: status_block.Status) -> bool:
    """Whether a worker is closing its envs, or exiting, and still has time for that."""
    deadline = status.deadline
    in_time = status.phase == status_block.CLEARING and time.monotonic() < deadline
    # A worker that has exited leaves its last deadline behind, which must not excuse a keeper that hangs.
    return in_time and not _has_exited(status.pid)


def _has_exited(pid: int) -> bool:
    """If the pid has become a stranger's, we only wait out the deadline."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _kill_orphans(keeper: int, worker: str) -> None:
    """What a keeper that was killed has left running. No stranger gets its pid while its session lasts."""
    for _ in range(10 if keeper else 0):  # they may be forking
        found = False
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                is_orphan = os.getsid(pid) == keeper or command_line.descends_from(pid, worker)
                if is_orphan and not _has_exited(pid):
                    found = True
                    os.kill(pid, signal.SIGKILL)
        if not found:
            return


def read_log(folder: Path, size: int) -> str:
    """Up to the last `size` bytes, from the start of a line."""
    data = b""
    for name in (files.LOG, files.OLD_LOG):
        with contextlib.suppress(OSError), open(folder / name, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - (size - len(data))))
            data = file.read(size - len(data)) + data
    if len(data) == size:
        data = data.partition(b"\n")[2] or data
    return LEASE_END.sub(b"", data).decode(errors="replace")


def read_crash(folder: Path, env: str) -> Crash:
    """What the keeper wrote down. `folder` is a dead worker's."""
    try:
        status = status_block.open_block(str(folder))
        code, why = (folder / files.EXIT).read_text().split()
        cause = _own_cause(folder) or _cause(int(code), why, status)
        index = status.index if status.deadline and status.index >= 0 else None
    except (OSError, ValueError):
        cause, why, index = "ended together with its keeper or its box", "", None
        if (folder / f"{files.EXIT}.tmp").exists():  # the keeper outlived it, and began to write
            cause = "ended, and its keeper could not write down why: the farm's state directory is full"
    return Crash(folder.name, env, cause, why == "timeout", index, read_log(folder, _TAIL_BYTES), time.time())


def keep_crash(folder: Path, crash: Crash) -> None:
    """For the next daemon's status."""
    with contextlib.suppress(OSError):
        write_private(folder / _CRASH, msgspec.json.encode(crash))


def kept_crash(folder: Path) -> Crash | None:
    try:
        return msgspec.json.decode((folder / _CRASH).read_bytes(), type=Crash)
    except (OSError, msgspec.DecodeError):
        return None


def _own_cause(folder: Path) -> str:
    with contextlib.suppress(OSError), open(folder / files.CAUSE, errors="replace") as file:
        return file.read(_TAIL_BYTES)
    return ""


def _cause(code: int, why: str, status: status_block.Status) -> str:
    if why == "memory":
        figures = status.memory_used, status.memory_limit
        used, limit = (f"{figure / 2**20:.1f}".removesuffix(".0") for figure in figures)
        return f"was killed for using {used} MiB, over the farm's --worker-memory of {limit} MiB"
    if why == "timeout":
        allowed = status.allowed_seconds if status.deadline else None
        return f"was killed at its deadline of {allowed:g} s" if allowed else "was killed for not answering"
    if code == 128 + signal.SIGTERM:
        return "was stopped by SIGTERM"
    unexplained = code == -signal.SIGKILL and why == "died"
    return proc.describe_exit(code) + ", perhaps for lack of memory" * unexplained


class Process:
    """A live worker and its keeper. `orders` reports an error to `poll` once the keeper has exited."""

    def __init__(self, folder: Path, orders: int, assignment: Assignment, child: Child | None = None) -> None:
        self.folder = folder
        self.orders = orders
        self.assignment = assignment
        self.status = status_block.open_block(str(folder))
        self.connections = Connections(folder)
        self.closed, self._closing = False, threading.Lock()
        self._child = child
        self._inherited = self.status.steps, self.status.resets
        self._looked = clock.now()
        self._quiet_since = 0.0, self._looked  # by the box's clock, and by ours

    @classmethod
    def start(cls, folder: Path, assignment: Assignment, settings: Settings, launch: Launcher) -> Process:
        folder.mkdir(0o700)
        write_private(folder / files.CONFIG, msgspec.json.encode(assignment))
        os.mkfifo(folder / files.ORDERS, 0o600)
        with contextlib.ExitStack() as lent, contextlib.ExitStack() as on_error:
            theirs = os.open(folder / files.ORDERS, os.O_RDONLY | os.O_NONBLOCK)
            lent.callback(os.close, theirs)
            ours = os.open(folder / files.ORDERS, os.O_WRONLY | os.O_NONBLOCK)
            on_error.callback(os.close, ours)
            process = cls(folder, ours, assignment)
            process.status.memory_limit = assignment.config.worker_memory or 0
            process.status.oom_score = proc.oom_score()
            control = lent.enter_context(control_socket.listen(str(folder)))
            process._child = launch(settings, folder, assignment.slot, theirs, control)
            on_error.pop_all()
        return process

    @classmethod
    def adopt(cls, folder: Path) -> Process | None:
        """None if it is dead. One that we cannot serve is stopped."""
        orders = open_orders(folder)
        if orders is None:
            return None
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            assignment = msgspec.json.decode((folder / files.CONFIG).read_bytes(), type=Assignment)
            if assignment.protocol == VERSION and not assignment.trial:
                return cls(folder, orders, assignment)
        order(orders, files.STOP)  # every version's keeper obeys this
        os.close(orders)
        return None

    def activity(self, now: float) -> Activity:
        status = self.status
        if (quiet_since := status.quiet_since) != self._quiet_since[0]:
            # It was written after our last look, however long we may have been paused since.
            self._quiet_since = quiet_since, max(self._looked, now - (time.monotonic() - quiet_since))
        self._looked = now
        # The worker writes the phase first, so in this order a new `ended` never comes with an old phase.
        ended = status.ended
        phase = status.phase
        return Activity(
            starting=phase == status_block.STARTING,
            busy=bool(status.deadline) and phase in (status_block.BUILDING, status_block.SERVING),
            attached=bool(status.attached),
            reached=bool(self.connections),
            hung_up=self.connections.hung_up,
            serving=phase == status_block.SERVING,
            quiet_since=self._quiet_since[1],
            ended=f"{ended - 1:08x}" if ended else None,
            closing=is_closing(status),
            cleared=phase != status_block.CLEARING,
        )

    def counts(self) -> dict[str, int]:
        """Under this daemon. Prometheus takes a total that has fallen for one that has started from 0."""
        steps, resets = self._inherited
        return {
            "steps": int(self.status.steps - steps),
            "resets": int(self.status.resets - resets),
        }

    def is_closing(self) -> bool:
        return is_closing(self.status)

    def order(self, what: bytes) -> None:
        with self._closing:  # the descriptor's number may be another's once it is closed
            if not self.closed:
                order(self.orders, what)

    def mark_due(self) -> None:
        self.status.due = 1

    def send(self, command: control_socket.Command, sock: socket.socket | None = None) -> bool:
        return control_socket.send(str(self.folder), command, [sock.fileno()] if sock else [])

    def close(self, *, exited: bool) -> None:
        with self._closing:
            self.closed = True
            os.close(self.orders)
        if exited and self._child:
            self._child.wait()
        if exited and not (self.folder / files.EXIT).exists():
            _kill_orphans(self.status.keeper, self.folder.name)
