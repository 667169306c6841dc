"""Finds out whether a worker can start, by starting one that imports the --import modules and exits.

That worker is not the pool's and builds no env. So it needs no room, and no broken env can fail it.
"""

from __future__ import annotations

import secrets
import select
import shutil
import threading
import time
from typing import NamedTuple

from farm.daemon import clock
from farm.daemon.pool import Pool
from farm.daemon.processes import process
from farm.daemon.processes.enforcer import Enforcer
from farm.daemon.processes.process import Process
from farm.daemon.processes.starter import FORK_ATTEMPTS, Starter
from farm.daemon.settings import Settings
from farm.daemon.state import StateDir
from farm.worker.config import Assignment
from farm.worker.process import files, status_block
from farm_client.protocol import VERSION

_BOOT_SECONDS = 60.0  # for a worker to reach its imports, from where its keeper enforces a deadline
_STOP_SECONDS = 5.0
_LOG_CHARACTERS = 1000


class Failure(NamedTuple):
    cause: str  # in our own words alone, so that anyone may read it
    last_words: str | None = None  # the end of its output, for the operator


class Trials:
    """One at a time. `lock` is the supervisor's, which guards the starter and the pool."""

    def __init__(
        self, settings: Settings, state: StateDir, starter: Starter, lock: threading.RLock, pool: Pool
    ) -> None:
        self._settings, self._state, self._starter = settings, state, starter
        self._lock, self._pool = lock, pool
        self._running: dict[str, Process] = {}
        self._enforcer = Enforcer(self._running)
        self._closed = False
        self._over = threading.Event()
        self._over.set()
        self._last: str | None = None

    def run(self) -> Failure | None:
        """Returns once the worker has gone, so that what it held is free for the next."""
        self._over.clear()
        try:
            for _ in range(FORK_ATTEMPTS):
                if worker := self._run_worker():
                    if worker.status.phase == status_block.CLEARING:
                        return None
                    crash = process.read_crash(worker.folder, "")
                    return Failure(crash.cause, crash.log.strip()[-_LOG_CHARACTERS:] or None)
            return Failure("could not be started (fork failed)")
        except OSError as error:
            return Failure(f"could not be started ({error.strerror or type(error).__name__})")
        finally:
            self._remove_last()
            self._over.set()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._over.wait(_STOP_SECONDS)

    def _run_worker(self) -> Process | None:
        """None if it should be tried again, with a new template."""
        self._remove_last()
        self._last = name = f"w{secrets.token_hex(4)}"
        with self._lock:
            if self._closed:
                raise OSError(0, "the daemon is stopping")
            # The pool gives out the lowest free slots, and has two workers for a lease whose envs move.
            slot = 2 * max(self._pool.capacity, len(self._pool.workers))
            while any(one.slot == slot for one in self._pool.workers.values()):
                slot += 1
            assignment = Assignment(self._settings.worker, slot, None, time.time(), VERSION, trial=True)
            self._running[name] = worker = self._starter.start(name, assignment, None)
        try:
            self._await_exit(name, worker)
        finally:
            self._enforcer.forget(name)
            self._running.pop(name).close(exited=True)
        with self._lock:
            if outdated := worker.status.outdated:
                self._starter.renew(if_started_before=worker.assignment.started)
            self._starter.was_never_forked(name)  # which makes it forget this worker
        began = worker.status.pid or (worker.folder / files.EXIT).exists()
        return worker if began and not outdated else None

    def _await_exit(self, name: str, worker: Process) -> None:
        config = self._settings.worker
        give_up = clock.now() + _BOOT_SECONDS + config.call_timeout * len(config.preload)
        poller = select.poll()
        poller.register(worker.orders, 0)
        while not poller.poll(100):
            now = clock.now()
            if self._closed:
                self._enforcer.order(name, files.DISCARD, now)
            elif now > give_up and not time.monotonic() < worker.status.deadline:
                self._enforcer.order(name, files.EXPIRE, now)
            self._enforcer.enforce(now)

    def _remove_last(self) -> None:
        if self._last:
            shutil.rmtree(self._state.workers / self._last, ignore_errors=True)
