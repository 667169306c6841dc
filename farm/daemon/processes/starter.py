"""Starts workers: forked from the template or a snapshot, or as fresh interpreters."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from farm.daemon import clock, events
from farm.daemon.processes import process
from farm.daemon.processes.process import Child, Launcher, Process
from farm.daemon.settings import Settings
from farm.daemon.state_dir import StateDir, write_private
from farm.worker.config import Assignment
from farm.worker.process import command_line, control_socket, files, proc, snapshot_files
from farm.worker.process.control_socket import Command

FORK_ATTEMPTS = 6  # enough for a template to be found unfit, which ends the forking
_STALL_SECONDS = 10.0  # a fork server that starts no worker for this long is killed


class Starter:
    def __init__(self, settings: Settings, state: StateDir, launch: Launcher | None) -> None:
        """`launch` takes the place of both the template and fresh interpreters."""
        forks = launch is None and settings.start_method == "forkserver"
        self._template = Template(settings, state.template) if forks else None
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
        return awaited is not None and not awaited.status.pid

    def attend(self, now: float) -> None:
        template = self._template
        if template:
            with contextlib.suppress(OSError):  # the next worker's start will tell
                template.keep_running()
        self._awaited = {name: pair for name, pair in self._awaited.items() if not pair[1].status.pid}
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
            template.retire()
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


_MOST_FAILED_STARTS = 3  # in a row, with no reason given
_IMPORT_SECONDS = 60.0  # for our own modules. Each preloaded one gets a call's deadline


class Template:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.folder = folder
        self.unfit: str | None = None  # why workers are fresh interpreters, although forks were asked for
        self.started = 0.0  # by the wall clock, as a worker's assignment has it
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None
        self._lifeline = -1
        self._replaced: list[subprocess.Popen[bytes]] = []  # each exits once it has done what it was asked
        self._failed_starts = 0
        self._importing_until = 0.0  # at the latest

    @property
    def ready(self) -> bool:
        return (self.folder / files.READY).exists()

    def is_importing(self, when: float) -> bool:
        """Whether it was still in its imports then, and within their time."""
        return when < self._importing_until

    def keep_running(self) -> bool:
        """False if it is unfit. Raises OSError if the box has no room for it."""
        self._replaced = [old for old in self._replaced if old.poll() is None]
        if self._process and (code := self._process.poll()) is not None:
            self._note_exit(code)
        elif not os.path.exists(self.folder / files.CONTROL_SOCKET):  # nobody could ask it for a worker
            self.retire()
        if not (self._process or self.unfit):
            self._start()
        elif clock.now() < self._importing_until and self.ready:
            self._importing_until = clock.now()
        return not self.unfit

    def renew(self) -> None:
        """The next worker comes from a new template, which imports the code that is on disk then."""
        self.retire()
        self.unfit, self._failed_starts = None, 0

    def retire(self) -> None:
        """The template exits by itself, once it has forked the workers that were asked of it."""
        if self._process:
            os.close(self._lifeline)
            self._replaced.append(self._process)
            self._process = None

    def kill(self) -> None:
        for one in filter(None, (self._process, *self._replaced)):
            if one.poll() is None:
                os.killpg(one.pid, signal.SIGKILL)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    one.wait(1)

    def _start(self) -> None:
        folder, self.started = self.folder, time.time()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700)
        write_private(folder / files.CONFIG, msgspec.json.encode(self._settings.worker))
        write_private(folder / files.LOG, b"")
        theirs, ours = os.pipe()
        try:
            with (
                control_socket.listen(str(folder), control_socket.FORK_SERVER_BACKLOG) as listener,
                open(folder / files.LOG, "ab") as log,
            ):
                arguments = (command_line.TEMPLATE, folder, listener.fileno(), theirs, command_line.PADDING)
                self._process = subprocess.Popen(
                    [sys.executable, "-u", process.BOOT, *map(str, arguments)],
                    env=process.worker_environment(self._settings),
                    pass_fds=(listener.fileno(), theirs),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        config, self._lifeline = self._settings.worker, ours
        self._importing_until = clock.now() + _IMPORT_SECONDS + config.call_timeout * len(config.preload)

    def _note_exit(self, code: int) -> None:
        self.retire()
        self._failed_starts = 0 if self.ready else self._failed_starts + 1
        cause = proc.describe_exit(code)
        with contextlib.suppress(OSError):
            self.unfit = (self.folder / files.EXIT).read_text(errors="replace")
        if not self.unfit and self._failed_starts >= _MOST_FAILED_STARTS:
            self.unfit = f"the template {cause} while it was starting"
        if self.unfit:
            remedy = "Each worker starts as a fresh interpreter, which is slower. Try --import for --preload"
            events.warning("cannot fork workers", reason=self.unfit, detail=remedy)
        else:
            events.warning("template died", cause=cause)
