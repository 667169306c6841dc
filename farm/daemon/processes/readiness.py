"""Whether a fault of the farm's own would keep it from starting a worker.

Each answer rests on a recent check and not on what has happened to clients, so it turns good again with no
client's help. Anyone may ask through /readyz. So checks are rationed, and no answer holds a path or a log.
"""

from __future__ import annotations

import math
import secrets
import select
import shutil
import threading
import time
from typing import NamedTuple

from farm.daemon import clock, events
from farm.daemon.pool import Pool
from farm.daemon.processes import process
from farm.daemon.processes.enforcer import Enforcer
from farm.daemon.processes.process import Process
from farm.daemon.processes.starter import FORK_ATTEMPTS, Starter
from farm.daemon.settings import Settings
from farm.daemon.state_dir import StateDir
from farm.worker.config import Assignment
from farm.worker.process import files, status_block
from farm_client.protocol import VERSION

_DIRECTORY_SECONDS = 0.5  # for which a look at the state directory will do
# A trial's outcome will do for this long, or for so many times as long as it took if that is more.
_PASSED_SECONDS, _PASSED_FACTOR = 2.0, 10
_FAILED_SECONDS, _FAILED_FACTOR = 1.0, 1
_PROBE_SECONDS = 3.0  # within the 5 s of `farm ping`
SUCCESSOR_SECONDS = 15.0  # a client allows its `replace` 20 s more than it asks the farm to wait
_BOOT_SECONDS = 60.0  # for a worker to reach its imports, from where its keeper enforces a deadline
_STOP_SECONDS = 5.0
_LOG_CHARACTERS = 1000


class _Outcome(NamedTuple):
    failure: Failure | None
    began: float
    ended: float

    @property
    def expires(self) -> float:
        took = self.ended - self.began
        if self.failure:
            return self.ended + max(_FAILED_SECONDS, _FAILED_FACTOR * took)
        return self.ended + max(_PASSED_SECONDS, _PASSED_FACTOR * took)


class Readiness:
    """Thread-safe. Its `why` methods wait, so their callers must not hold the supervisor's lock."""

    def __init__(self, state: StateDir, trials: Trials | None) -> None:
        self._state, self._trials = state, trials
        self._looking = threading.Lock()
        self._directory: tuple[str | None, float] = None, -math.inf  # its problem, and when that was seen
        self._changed = threading.Condition()
        self._outcome = _Outcome(None, -math.inf, -math.inf)  # doubted from the start
        self._trial_began: float | None = None  # if one is running
        self._doubted = -math.inf

    def doubt(self) -> None:
        """A worker has failed to start, or the code is to be loaded anew. Earlier trials count no more."""
        self._doubted = clock.now()

    def why_unready(self, *, full: bool) -> str | None:
        """A full farm is not tried: its workers may hold all the licences that a further one would need."""
        if (problem := self._check_directory(_DIRECTORY_SECONDS)) or full:
            return problem
        with self._changed:
            now, last = clock.now(), self._outcome
            if last.began <= self._doubted or now > last.expires:
                began = self._begin_trial()
                self._changed.wait_for(lambda: self._outcome is not last, began + _PROBE_SECONDS - now)
            return _describe(self._outcome.failure)  # a slow start is no fault, until its deadline

    def why_no_successor(self) -> str | None:
        """A healthy worker is given up on this answer, so a trial that has passed earlier will not do."""
        if problem := self._check_directory(0):
            return problem
        with self._changed:
            asked, doubted = clock.now(), self._doubted
            while True:
                last, now = self._outcome, clock.now()
                current = last.began > doubted
                if current and (last.ended >= asked or (last.failure and now < last.expires)):
                    return _describe(last.failure)
                if now > asked + SUCCESSOR_SECONDS:
                    break
                self._begin_trial()
                if self._outcome is last:
                    self._changed.wait(clock.TICK_SECONDS)
        # Where imports always take longer than a client waits, the last trial has to do.
        if current and last.ended - last.began > SUCCESSOR_SECONDS:
            return _describe(last.failure)
        return f"a new worker has not got through its imports in {SUCCESSOR_SECONDS:g} s."

    def close(self) -> None:
        if self._trials:
            self._trials.close()

    def _check_directory(self, max_age: float) -> str | None:
        if not self._looking.acquire(timeout=_PROBE_SECONDS):
            return "its state directory does not answer. Check that disk."
        try:
            if clock.now() >= self._directory[1] + max_age:
                self._directory = _directory_problem(self._state), clock.now()
            return self._directory[0]
        finally:
            self._looking.release()

    def _begin_trial(self) -> float:
        """Unless one is running. Returns when it began."""
        if self._trial_began is not None:
            return self._trial_began
        self._trial_began = began = clock.now()
        try:
            threading.Thread(target=self._run_trial, args=(began,), name="farm-trial", daemon=True).start()
        except RuntimeError:
            self._record(Failure("could not be started (the box allows no more processes)"), began)
        return began

    def _run_trial(self, began: float) -> None:
        failure: Failure | None = Failure("could not be started")
        try:
            failure = self._trials.run() if self._trials else None
        finally:
            self._record(failure, began)

    def _record(self, failure: Failure | None, began: float) -> None:
        before = self._outcome.failure  # logged first, since an answer refers to the log
        if failure and not (before and before.cause == failure.cause):
            events.warning("cannot start workers", cause=failure.cause, detail=failure.last_words)
        elif before and not failure:
            events.event("can start workers")
        with self._changed:
            self._outcome, self._trial_began = _Outcome(failure, began, clock.now()), None
            self._changed.notify_all()


def _directory_problem(state: StateDir) -> str | None:
    try:
        if not (state.workers.is_dir() and state.bell.is_fifo()):
            return "its state directory is gone. Put it back, or restart the farm."
    except OSError as error:
        return f"its state directory cannot be read ({error.strerror}). Check that disk, and its rights."
    problem = state.lack_of_room()
    return problem and f"{problem}. Make room there, or check that disk."


def _describe(failure: Failure | None) -> str | None:
    return f"a new worker {failure.cause}. See `cannot start workers` in its log." if failure else None


class Failure(NamedTuple):
    cause: str  # in our own words alone, so that anyone may read it
    last_words: str | None = None  # the end of its output, for the operator


class Trials:
    """Starts a worker that imports the --import modules and exits.

    It is not the pool's and builds no env. So it needs no room, and no broken env can fail it.
    One runs at a time. `lock` is the supervisor's, which guards the starter and the pool.
    """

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
