"""A bounded pool works through the tasks. Each of its threads holds one lease at a time.

A thread builds a task's env and snapshots it. For each further episode it restores that, or else it builds
the env anew. So no start or end of an episode holds up the policy, or another episode.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic, sleep

from farm_client.building import opening
from farm_client.core import acquiring, copying, starting
from farm_client.core.effects import Cancelled, Procedure
from farm_client.core.fleet import LACKING, Farm, Need
from farm_client.core.journal import Saved
from farm_client.core.lease import Lease
from farm_client.evaluation import playing
from farm_client.evaluation.choosing import Batcher, Chooser
from farm_client.evaluation.playing import Player, Routine
from farm_client.evaluation.progress import Job, Progress
from farm_client.evaluation.tasks import Plan
from farm_client.policy import Packed
from farm_client.protocol.errors import (
    CannotSnapshot,
    EnvCrashed,
    EnvError,
    FarmFull,
    LeaseLost,
    LimitExceeded,
    SnapshotLost,
)
from farm_client.transport.driver import Driver
from farm_client.transport.procedures import run

_PAUSE_SECONDS = 0.5


@dataclass(eq=False)
class _Source:
    """Jobs whose envs are built alike."""

    task: str
    seed: int  # of one of them
    jobs: deque[Job]
    starting: int = 0  # the threads that are getting an env for it
    threads: int = 0  # and all that work on it
    built: bool = False
    build_failed: bool = False  # since the last good build or episode, so no further thread joins
    forkable: bool = True
    snapshots: dict[Farm, Saved] = field(default_factory=dict)  # each lasts as long as the lease that took it


class Pool:
    def __init__(
        self, plans: Mapping[str, Plan], policies: Mapping[str, Packed | Chooser], progress: Progress
    ) -> None:
        self._plans, self._policies, self._progress = plans, policies, progress
        self._fresh = progress.settings.fresh
        self._lock, self._stopped = threading.Lock(), False
        self._untouched, self._active = deque[_Source](), list[_Source]()
        self._alive = self._held = 0  # threads, and workers
        self._held_until = monotonic()
        self._has_built = False
        self._error: BaseException | None = None
        self._build_error: Exception | None = None

    def run(self, jobs: Sequence[Job], num_envs: int | None, batch_size: int | None) -> None:
        if not jobs:
            return
        for _, own in itertools.groupby(
            jobs, lambda job: (job.task, self._plans[job.task].varies and job.id)
        ):
            queue = deque(own)
            self._untouched.append(_Source(queue[0].task, queue[0].seed, queue))
        self._check_ids([self._plans[task] for task in dict.fromkeys(job.task for job in jobs)])
        count = min(num_envs or max(self._cores(), batch_size or 1), len(jobs))
        self._batcher = Batcher(batch_size or count, lambda: self._stopped)
        threads = [
            threading.Thread(target=self._work, name="farm-evaluate", daemon=True) for _ in range(count)
        ]
        try:
            self._alive = count
            for thread in threads:
                thread.start()
            while self._alive and not self._stopped:
                self._batcher.serve()
        finally:
            self._stopped = True
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
        if error := self._error or (None if self._has_built else self._build_error):
            raise error

    def _check_ids(self, plans: list[Plan]) -> None:
        """So that a mistyped id shows now, and not when its turn comes."""
        by_id = {plan.label: plan for plan in plans if not (plan.label or "<").startswith("<")}
        for plan in by_id.values():
            if plan.label != plans[0].label:
                run(starting.may_share_a_process(plan.fleet, plan.label, plan.options))

    def _cores(self) -> int:
        """With the policy at the trainer, half of the envs step while the others wait for it."""
        plan = next(iter(self._plans.values()))
        cores, _ = run(acquiring.free_workers(plan.fleet, plan.options.acquire_timeout))
        return cores * (1 + any(isinstance(policy, Chooser) for policy in self._policies.values()))

    def _work(self) -> None:
        try:
            while source := self._pick():
                self._work_on(source)
                with self._lock:
                    source.threads -= 1
        except BaseException as error:
            if not self._stopped:
                self._error, self._stopped = error, True
        finally:
            with self._lock:
                self._alive -= 1
            self._batcher.wake()

    def _pick(self) -> _Source | None:
        """A task that nobody has begun, since each thread on a task costs a build. Else the most needy."""
        while not self._stopped:
            with self._lock:
                self._active = [one for one in self._active if one.jobs or one.threads]
                if self._untouched:
                    self._active += (wanting := [self._untouched.popleft()])
                elif not (wanting := [one for one in self._active if len(one.jobs) > one.starting]):
                    break
                if joinable := [one for one in wanting if not (one.build_failed and one.threads)]:
                    source = max(joinable, key=lambda one: len(one.jobs) / (one.threads + 1))
                    source.starting, source.threads = source.starting + 1, source.threads + 1
                    return source
            sleep(_PAUSE_SECONDS)
        return None

    def _work_on(self, source: _Source) -> None:
        """With one lease."""
        with contextlib.ExitStack() as stack:
            driver = self._open(source, stack)
            with self._lock:
                source.starting -= 1
                if driver:
                    source.build_failed = isinstance(driver, Exception)
                # Beside others, a build may only lack memory or a licence. That is no episode's fault.
                takes = driver and not (source.build_failed and source.threads > 1)
                job = source.jobs.popleft() if takes and source.jobs else None
            if isinstance(driver, Driver):
                player = Player(driver, driver.leases[0], self._policies[source.task], self._progress)
                player.queues[0].extend([job] if job else [])
                stack.callback(lambda: source.jobs.extendleft(player.queues[0]))
                stack.callback(player.give_up, None)
                routine = self._play(source, player, stack)
                playing.run(driver, [routine], self._batcher.ask, stopped=lambda: self._stopped)
            elif job and driver:
                self._lose_build(source, job, driver)

    def _lose_build(self, source: _Source, job: Job, error: Exception) -> None:
        """A task that has never been built fails as a whole, or each seed would cost three builds."""
        mistaken = isinstance(error, (TypeError, ValueError, LookupError, *LACKING)) and not source.built
        if self._progress.lose(job, error, for_good=mistaken):
            source.jobs.appendleft(job)
            return
        while not source.built and (other := self._next_job(source)):
            self._progress.lose(other, error, for_good=True)

    def _open(self, source: _Source, stack: contextlib.ExitStack) -> Driver | Exception | None:
        """Or why the env could not be built, or None if it is not needed or there is no room yet."""
        plan, task = self._plans[source.task], source.task
        build, fleet, options = plan.build(source.seed), plan.fleet, plan.options
        need = Need(plan.label, frozenset(build.recipes))

        def acquire(seconds: float) -> Procedure[list[Lease]]:
            (granted,) = yield from acquiring.place(fleet, [need], seconds)
            self._count_held(1)
            stack.callback(self._count_held, -1)
            return [Lease(fleet, granted, build, options)]

        def procedure(lease: Lease) -> Procedure[None]:
            yield from starting.build(lease)
            self._progress.keep_versions(task, lease)

        try:
            opened = starting.start(fleet, [need], acquire, options.acquire_timeout, procedure=procedure)
            driver = opening.driver_for(run(opened, lambda: self._stopped or not source.jobs))
        except Cancelled:
            return None
        except FarmFull:
            refused = monotonic()
            sleep(_PAUSE_SECONDS)
            if self._held or refused < self._held_until + options.acquire_timeout:
                return None
            raise
        except (EnvError, EnvCrashed, LeaseLost) as error:
            self._build_error = error
            return error
        stack.callback(driver.close)
        driver.never_spin()
        source.built = self._has_built = True
        return driver

    def _play(self, source: _Source, player: Player, stack: contextlib.ExitStack) -> Routine[None]:
        (queue,), plan = player.queues, self._plans[source.task]
        may_be_forked = self._fresh and source.forkable
        try:
            if not queue:
                return
            yield from player.prepare()
            saved = None
            if may_be_forked and source.jobs and not queue[0].is_last_try:  # it may be the fork that crashes
                saved = yield from self._snapshot(source, player, stack)
            while True:
                yield from player.play(lambda job: plan.options_of[job.seed], replays=True)
                if (self._fresh and not (saved and source.forkable)) or not self._refill(source, queue):
                    return
                if saved and player.facts[0].records:
                    yield from player.tidy()
                if saved and not (yield from _restore(player, saved)):
                    return
        except CannotSnapshot as error:  # it has turned out to keep state that its forks would share
            source.forkable = False
            player.give_up(None if may_be_forked else error)
        except (EnvError, EnvCrashed, LeaseLost) as error:
            if getattr(error, "type_name", "") == "PolicyError":
                raise
            if queue and not self._progress.lose(queue[0], error):  # it had not begun
                queue.clear()
            player.give_up(error)

    def _snapshot(
        self, source: _Source, player: Player, stack: contextlib.ExitStack
    ) -> Routine[Saved | None]:
        """One for each task and farm will do, since a token's quota counts them."""
        if player.facts[0].has_opengl:
            return None
        lease = player.lease
        if not (saved := source.snapshots.get(farm := lease.streams[0].farm)):
            yield from player.load_policy()
            try:
                (saved,) = yield from player.finish(copying.snapshot_call(lease, None))
            except (CannotSnapshot, LimitExceeded):
                return None
            stack.callback(run, copying.free(lease.fleet.listing, copying.ids([saved])))
            if source.snapshots.setdefault(farm, saved) is saved:
                stack.callback(source.snapshots.pop, farm)
        return saved if saved.workers else None

    def _refill(self, source: _Source, queue: deque[Job]) -> bool:
        source.build_failed = False
        if not queue and (job := self._next_job(source)):
            queue.append(job)
        return bool(queue)

    def _next_job(self, source: _Source) -> Job | None:
        with self._lock:
            return source.jobs.popleft() if source.jobs else None

    def _count_held(self, change: int) -> None:
        with self._lock:
            self._held, self._held_until = self._held + change, monotonic()


def _restore(player: Player, saved: Saved) -> Routine[bool]:
    """False if the snapshot has gone with its lease, or the farm is draining."""
    try:
        yield from player.restore(saved)
    except (SnapshotLost, FarmFull, LimitExceeded):
        return False
    return True
