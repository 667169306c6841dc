"""Starts workers: forked from the template or a snapshot, or as fresh interpreters."""

from __future__ import annotations

import contextlib
import functools
import math
import socket
import time
from pathlib import Path

from msgspec.structs import replace

from farm.daemon import process
from farm.daemon.process import Child, Launcher, Process
from farm.daemon.settings import Settings
from farm.daemon.state import StateDir
from farm.daemon.template import Template
from farm.worker.config import Assignment
from farm.worker.process import control_socket, snapshot_files, status_block
from farm.worker.process.control_socket import Command

FORK_ATTEMPTS = 6  # enough for a template to be found unfit, which ends the forking
_STALL_SECONDS = 10.0  # a fork server that starts no worker for this long is killed


class Starter:
    def __init__(self, settings: Settings, state: StateDir, launch: Launcher | None) -> None:
        """`launch` takes the place of both the template and fresh interpreters."""
        forks = launch is None and settings.start_method == "forkserver"
        self._template = Template(settings, state.path / "template") if forks else None
        self._settings, self._state = settings, state
        self._launch = launch or process.launch_keeper
        self._awaited: dict[str, tuple[Path, Process]] = {}  # asked of a fork server, oldest first
        self._waiting_since: dict[str, float] = {}  # for the oldest of each fork server's

    @property
    def method(self) -> str:
        return "forkserver" if self._template and not self._template.unfit else "spawn"

    def start(self, name: str, assignment: Assignment, snapshot: str | None) -> Process:
        """`snapshot` is a name. Raises OSError."""
        source = self._state.snapshots / snapshot if snapshot else None
        if not source and self._template and self._template.keep_running():
            source = self._template.folder
        assignment = replace(assignment, started=time.time())  # after the template's own start
        launch = functools.partial(self._ask, source) if source else self._launch
        started = Process.start(self._state.workers / name, assignment, self._settings, launch)
        if source:
            self._awaited[name] = source, started
        return started

    def was_never_forked(self, name: str) -> bool:
        """For a worker whose FIFO has closed: whether its fork server died before it came to it."""
        _, awaited = self._awaited.pop(name, (None, None))
        return awaited is not None and not awaited.status[status_block.PID]

    def attend(self, now: float) -> None:
        template = self._template
        if template:
            with contextlib.suppress(OSError):  # the next worker's start will tell
                template.keep_running()
        self._awaited = {
            name: pair for name, pair in self._awaited.items() if not pair[1].status[status_block.PID]
        }
        oldest = {source: name for name, (source, _) in reversed(self._awaited.items())}
        self._waiting_since = {name: self._waiting_since.get(name, now) for name in oldest.values()}
        for source, name in oldest.items():
            waited = now - self._waiting_since[name]
            if template and source == template.folder:
                if waited > _STALL_SECONDS and not template.is_importing(now - _STALL_SECONDS):
                    template.kill()
            elif waited > _STALL_SECONDS:
                snapshot_files.end(source, "its process did not answer")

    def renew(self, if_started_before: float = math.inf) -> None:
        if self._template and self._template.started <= if_started_before:
            self._template.renew()

    def close(self, *, keep_workers: bool) -> None:
        if template := self._template:
            self._template = None
            template.let_go()
            if not keep_workers:
                template.kill()

    def _ask(
        self, source: Path, settings: Settings, folder: Path, slot: int, orders: int, control: socket.socket
    ) -> Child | None:
        """If the command cannot be sent, the FIFO closes with no keeper, as if the server died later."""
        timeout = settings.worker.orphan_timeout
        command = Command("start", "", folder=str(folder), slot=slot, orphan_timeout=timeout)
        control_socket.send(str(source), command, [orders, control.fileno()])
        return None
