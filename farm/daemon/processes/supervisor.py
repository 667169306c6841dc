"""Does what the pool asks for, and tells it what has become of its workers."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import logging
import math
import os
import resource
import select
import shutil
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from farm.daemon import clock, events
from farm.daemon.pool import Pool
from farm.daemon.pool.records import (
    SHORT,
    Clear,
    Effect,
    Forget,
    Lease,
    Log,
    MarkDue,
    Rules,
    Save,
    Start,
    State,
    Stop,
)
from farm.daemon.pool.workers import Worker
from farm.daemon.processes import connections, process
from farm.daemon.processes.enforcer import Enforcer
from farm.daemon.processes.leftovers import KEPT_FOLDERS, Leftovers
from farm.daemon.processes.memory import Families
from farm.daemon.processes.process import Launcher, Process
from farm.daemon.processes.rates import Rates, Sample
from farm.daemon.processes.readiness import Readiness, Trials
from farm.daemon.processes.snapshots import SnapshotFolders
from farm.daemon.processes.starter import FORK_ATTEMPTS, Starter
from farm.daemon.processes.token_sync import Sharing
from farm.daemon.settings import Settings
from farm.daemon.state_dir import StateDir
from farm.worker.config import Assignment
from farm.worker.process import files, folder_store, snapshot_files, status_block, token_files
from farm.worker.process.control_socket import Command
from farm_client.protocol import VERSION
from farm_client.protocol.messages import Crash

_TICK_SECONDS = 0.1
_FEW_WORKERS, _LOOK_SECONDS = 64, 0.001  # each further worker puts off the next look at all by this much
_REPORT_SECONDS = 10.0
_SWEEP_SECONDS = 1.0
_CONNECTIONS_SECONDS = 0.5  # between two looks at the connections of busy workers
_NO_FORK = (
    "the box allows no more processes, or lacks the memory for one. "
    "Close unused envs, or raise the farm's `ulimit -u` or its cgroup's pids.max"
)
_REMEDIES = {errno.EAGAIN: f": {_NO_FORK}", errno.EMFILE: ": raise the farm's `ulimit -n`"}


def _most_workers() -> int:
    """Each takes two descriptors. An eighth are for strangers, and some for the daemon and for calls."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit < 0 else max((limit * 7 // 8 - 24) // 2, 1)


class Supervisor:
    """One lock guards the pool and the processes. Nothing waits under it for a worker or a client."""

    def __init__(self, settings: Settings, state: StateDir, launch: Launcher | None = None) -> None:
        config = settings.worker
        warm, most = tuple(config.envs), (_most_workers(), config.max_snapshots)
        rules = Rules(settings.grace, settings.idle_timeout, settings.cores, warm, config.reuse, *most)
        self.settings = settings
        self.state = state
        self.pool = Pool(settings.workers, rules)
        self.processes: dict[str, Process] = {}
        self.starter = Starter(settings, state, launch)
        self.snapshots = SnapshotFolders(state, self.pool)
        self.sharing = Sharing(state, self.pool)
        self.enforcer = Enforcer(self.processes)
        self.rates, self.families = Rates(), Families()
        self.crashes: deque[Crash] = deque(maxlen=KEPT_FOLDERS)
        # Of events, and of what workers that are gone had done. By owner, and the farm's own has them all.
        self.totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.runtimes: dict[str, object] = {}  # the Python and packages of each, from the start-up check
        self.start_failure: str | None = None  # if the last try at starting a worker failed, how
        self.lock = threading.RLock()
        trials = Trials(settings, state, self.starter, self.lock, self.pool)
        self._readiness = Readiness(state, trials if config.own_process else None)
        self._on_lease_end: Callable[[Lease], None] = lambda lease: None
        self._attempts: Counter[str] = Counter()  # of each worker whose fork server died before forking it
        self._renewed = self._look_at_all = self._look_at_connections = self._sweep_at = -math.inf
        self._unsaved: dict[str, Lease] = {}
        self._leftovers = Leftovers(state)
        self._waiters: dict[threading.Event, Callable[[], bool]] = {}
        self._bell = os.open(state.bell, os.O_RDWR | os.O_NONBLOCK)
        self._stopping = False
        self._running = True
        self._thread = threading.Thread(target=self._run, name="farm-supervisor", daemon=True)

    def start(self) -> int:
        """Returns the number of leases whose workers were adopted."""
        self._adopt()
        self._read_rates()
        self.starter.attend(clock.now())
        adopted = sum(bool(lease.workers) for lease in self.pool.leases.values())
        self._thread.start()
        return adopted

    def on_lease_end(self, callback: Callable[[Lease], None]) -> None:
        """`callback` runs under the lock, for each lease that the pool forgets."""
        self._on_lease_end = callback

    def stop(self, *, keep_workers: bool) -> list[str]:
        """Returns the workers that should have ended and could not be made to."""
        self._readiness.close()
        with self.lock:
            self._stopping = True
            self.starter.close(keep_workers=keep_workers)
            if not keep_workers:
                # Not ended, only forgotten: holders see a crash, and recover as their on_crash says.
                for lease in self.pool.leases.values():
                    self.state.forget(lease)
                for name in self.processes:
                    self.enforcer.forget(name)  # a fresh order, so that `farm stop` has time to hear of it
                    self._perform(Stop(name))
        if not keep_workers:
            self._await_exits()
            snapshot_files.end_all(self.state.snapshots)
        self._running = False
        self._ring()
        self._thread.join()
        with self.lock:
            left = [] if keep_workers else list(self.processes)
            for name, worker in self.processes.items():
                self.enforcer.forget(name)
                worker.close(exited=False)
            self.processes.clear()
            self.state.catch_up()
            os.close(self._bell)
        return left

    def renew(self, *, idle_only: bool) -> None:
        """Workers from now on import their code anew. Copies of earlier snapshots cannot, so they are due."""
        self.starter.renew()
        self._readiness.doubt()
        self._renewed = self._renewed if idle_only else time.monotonic()

    @contextlib.contextmanager
    def changing(self) -> Iterator[Pool]:
        """The pool, up to date. Whatever is done to it takes effect on leaving."""
        with self.lock:
            if self._stopping:
                raise ConnectionAbortedError("The daemon is stopping.")
            self._advance()
            try:
                yield self.pool
            finally:
                self._advance()

    def wait_for(
        self, condition: Callable[[], bool], seconds: float, met: threading.Event | None = None
    ) -> bool:
        met = met or threading.Event()
        with self.lock:
            if condition():
                return True
            self._waiters[met] = condition
        try:
            deadline = clock.now() + seconds
            while (left := deadline - clock.now()) > 0 and not met.wait(min(left, clock.TICK_SECONDS)):
                pass
            return met.is_set()
        finally:
            with self.lock:
                del self._waiters[met]

    def _await_exits(self) -> None:
        while not self.wait_for(lambda: self.enforcer.has_nothing_to_wait_for(clock.now()), _REPORT_SECONDS):
            with self.lock:
                events.event("waiting", workers=",".join(self.processes))

    def _run(self) -> None:
        while self._running:
            try:
                self._turn()
            except Exception:  # a full disk, say: the workers still need their supervisor
                events.event("supervisor failed", logging.ERROR, traceback=traceback.format_exc())
                time.sleep(clock.TICK_SECONDS)

    def _turn(self) -> None:
        poller = select.poll()
        poller.register(self._bell, select.POLLIN)
        with self.lock:
            names = {worker.orders: name for name, worker in self.processes.items()}
            urgent = self._waiters or self.pool.queue
        for fd in names:
            poller.register(fd, 0)
        ready = [fd for fd, _ in poller.poll(1000 * (_TICK_SECONDS if urgent else clock.TICK_SECONDS))]
        with self.lock:
            if self._bell in ready:
                os.read(self._bell, 1 << 16)
            self.sharing.tokens.refresh()
            if self._bell in ready and len(self.pool.snapshots.quotas) > 1:
                self.sharing.tell_pool(clock.now())
                self.snapshots.review()  # one token's new snapshot leaves the others fewer
            if gone := [names[fd] for fd in ready if fd in names]:
                self._advance(dead=gone)  # first, in case their leases had ended in good order
                for name in gone:
                    self._note_exit(name)
            self.enforcer.enforce(now := clock.now())
            self._advance()
            self.starter.attend(now)
            if sweeps := now >= self._sweep_at:
                self._sweep_at = now + _SWEEP_SECONDS
                self.snapshots.review(check=self.pool.snapshots)
                self.snapshots.publish_limits()
                self.sharing.sweep(now)
                if not self._stopping:
                    self._leftovers.sweep(now)
            self.state.catch_up()
        if now >= self._look_at_connections:
            self._find_hang_ups(now)
        if sweeps:
            self._read_rates()

    def _read_rates(self) -> None:
        with self.lock:
            now, samples = time.monotonic(), {}
            for name, one in self.processes.items():
                worker, steps = self.pool.workers[name], one.counts()["steps"]
                samples[name] = Sample(worker.lease, worker.owner, steps, one.status.step_seconds)
            exited = {owner: self.totals[owner]["steps"] for owner in self.sharing.tokens.by_id}
        self.rates.read(now, samples, exited)

    def _find_hang_ups(self, now: float) -> None:
        """Short calls notice for themselves. The kernel's table may be long, so it is read with no lock."""
        with self.lock:
            seen = {name: one.activity(now) for name, one in self.processes.items()}
        busy = [
            name for name, one in seen.items() if one.busy and now > one.quiet_since + _CONNECTIONS_SECONDS
        ]
        alive = connections.established() if busy else None
        self._look_at_connections = now + max(_CONNECTIONS_SECONDS, 50 * (clock.now() - now))
        with self.lock:
            for name in busy:
                if alive is not None and name in self.processes and (lease := self.pool.workers[name].lease):
                    self.processes[name].connections.look(lease[:SHORT], alive, now)

    def _advance(self, dead: list[str] | None = None) -> None:
        if not self._stopping:
            now = clock.now()
            # A look at every worker for each call would make a large farm's work grow with its square.
            only = None if now >= self._look_at_all else dead or ()
            if only is None:
                self._look_at_all = now + _LOOK_SECONDS * max(len(self.processes) - _FEW_WORKERS, 0)
            names = self.processes if only is None else (*only, *self.pool.workers.clearing())
            activity = {name: self.processes[name].activity(now) for name in names if name in self.processes}
            for name in dead or ():
                activity[name] = dataclasses.replace(activity[name], busy=False, cleared=False)
            self.sharing.tell_pool(now)
            if any(map(self.pool.queue.of, self.pool.queue.quotas)):
                self.snapshots.review()  # they count towards the quota of a token that waits
            self.pool.advance(activity, now, only)
            self.snapshots.publish_limits()
            ended = False
            while effect := self.pool.next_effect():
                self._perform(effect)
                ended |= isinstance(effect, Forget)
            if ended:
                self.snapshots.review()
            while self._unsaved:  # once each, however often it has changed
                self.state.save(self._unsaved.popitem()[1])
        if not dead:
            for met, condition in self._waiters.items():
                if condition():
                    met.set()

    def _perform(self, effect: Effect) -> None:
        match effect:
            case Start(name, warm, snapshot):
                self._start(self.pool.workers[name], warm, snapshot)
            case Stop(name, discard) if name in self.processes:
                self.enforcer.order(name, files.DISCARD if discard else files.STOP, clock.now())
            case Clear(name, lease_id, reason) if name in self.processes:
                self.processes[name].connections.clear()
                self.processes[name].send(Command("clear", lease_id, reason))
            case MarkDue(name) if name in self.processes:
                self.processes[name].mark_due()
            case Save(lease) if lease.id in self.pool.leases:
                self._unsaved[lease.id] = lease
            case Forget(lease):
                self._unsaved.pop(lease.id, None)
                self.state.forget(lease)
                self.pool.snapshots.note_closed(lease.short, clock.now())
                self._on_lease_end(lease)
            case Log(event, fields, owner):
                self._count(owner, {event: 1})
                events.event(event, **fields)

    def _start(self, worker: Worker, warm: str | None, snapshot: str | None) -> None:
        assignment = Assignment(self.settings.worker, worker.slot, warm, time.time(), VERSION, snapshot)
        folder = self.state.workers / worker.name
        self._leftovers.make_room()
        try:
            self.processes[worker.name] = self.starter.start(worker.name, assignment, snapshot)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            self._leftovers.make_room(over_quota=error.errno == errno.EDQUOT)
            crash = Crash(
                worker.name,
                worker.env or "",
                f"could not be started ({error.strerror or error}{_REMEDIES.get(error.errno or 0, '')})",
                time=time.time(),
            )
            if crash.cause != self.start_failure:  # a replacement is tried again and again
                self._report(crash, worker.owner)
            self.start_failure = crash.cause
            self._readiness.doubt()
            self.pool.never_started(worker.name, crash, clock.now())
        else:
            self.start_failure = None
            if (source := self.pool.snapshots.get(snapshot or "")) and source.taken < self._renewed:
                self.pool.workers.retire(worker.name, clock.now())
            self._count(worker.owner, {"worker started": 1})
            events.event("worker started", worker=worker.name, slot=worker.slot, env=worker.env)
            self._ring()  # so that the loop watches it

    def _note_exit(self, name: str) -> None:
        dead, worker = self.processes.pop(name), self.pool.workers[name]
        dead.close(exited=True)
        status, snapshot = dead.status, dead.assignment.snapshot
        self._count(worker.owner, dead.counts())
        crash = process.read_crash(dead.folder, worker.env or "")
        attempts, never_forked = self._attempts.pop(name, 0) + 1, self.starter.was_never_forked(name)
        wanted = not self._stopping and worker.state in (State.IDLE, State.HELD)
        if status.outdated == status_block.OUTDATED_WITH_TEMPLATE:
            self.starter.renew(if_started_before=dead.assignment.started)
        if wanted and not snapshot and (status.outdated or (never_forked and attempts < FORK_ATTEMPTS)):
            folder_store.discard(dead.folder)
            shutil.rmtree(dead.folder, ignore_errors=True)
            self.enforcer.forget(name)
            self._attempts[name] = attempts * never_forked
            return self._start(worker, None if worker.lease else dead.assignment.warm, None)
        if never_forked:
            gone = snapshot and not self.snapshots.alive(snapshot)
            why = f"its snapshot is gone: {self.snapshots.why_gone(snapshot or '')}" if gone else _NO_FORK
            crash = msgspec.structs.replace(crash, cause=f"could not be started ({why})")
        if self.enforcer.forget(name):
            cause = "was killed together with its keeper, since neither answered"
            crash = msgspec.structs.replace(crash, cause=cause, timed_out=True)
        asked = self._stopping or worker.state is State.STOPPING
        finished = worker.state is State.CLEARING and crash.cause == "exited with code 0"
        crashed = crash.timed_out or not (asked or finished)  # a close that was cut must not pass unseen
        if crashed:
            self._report(crash, worker.owner)
            process.keep_crash(dead.folder, crash)
        else:
            events.event("worker stopped", worker=name, env=worker.env)
        self._keep_for_logs(dead.folder, crashed, worker.owner)
        failed_to_start = status.phase in (status_block.STARTING, status_block.BUILDING)
        if crashed and status.phase == status_block.STARTING:
            self._readiness.doubt()
        return self.pool.exited(name, crash, failed_to_start and not snapshot, clock.now())

    def _count(self, owner: str | None, counts: dict[str, int]) -> None:
        for one in {"", owner or ""}:
            self.totals[one].update(counts)

    def _report(self, crash: Crash, owner: str | None) -> None:
        self.crashes.append(crash)
        self._count(owner, {"timeouts" if crash.timed_out else "deaths": 1})
        events.warning("worker crashed", worker=crash.worker, env=crash.env or None, cause=crash.cause)

    def _keep_for_logs(self, folder: Path, crashed: bool, owner: str | None) -> None:
        with contextlib.suppress(OSError):  # then only the farm's own token can read them
            token_files.write_owner(folder, owner or "")
        self._leftovers.keep(folder, crashed)

    def _adopt(self) -> None:
        """From files alone, since a busy worker cannot answer."""
        leases = list(self.state.leases())
        holders = {name: lease for lease in leases for name in lease.workers}
        workers, crashes = [], {}
        now = clock.now()
        for folder in sorted(self.state.worker_folders(), key=lambda folder: folder.stat().st_mtime):
            if worker := Process.adopt(folder):
                self.processes[folder.name] = worker
                stale = worker.assignment.config != self.settings.worker or bool(worker.status.due)
                workers.append(Worker(folder.name, worker.assignment.slot, None, now, stale=stale))
                continue
            kept = process.kept_crash(folder)
            if lease := holders.get(folder.name):
                crashes[folder.name] = process.read_crash(folder, lease.env)
                self._report(crashes[folder.name], lease.owner)
                process.keep_crash(folder, crashes[folder.name])
            elif kept:
                self.crashes.append(kept)
            self._keep_for_logs(folder, bool(lease or kept), lease.owner if lease else None)
        self.pool.adopt(workers, leases, crashes, now)
        self._advance()

    def why_unready(self) -> str | None:
        with self.lock:
            full = len(self.processes) >= self.pool.capacity <= self.pool.reserved
        return self._readiness.why_unready(full=full)

    def why_no_successor(self) -> str | None:
        return None if self.pool.draining else self._readiness.why_no_successor()  # the pool will refuse

    def _ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._bell, b".")
