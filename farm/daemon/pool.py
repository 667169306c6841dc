"""Who holds which worker: a state machine with no I/O. Time comes in, and effects go out.

A request waits in the queue until its leases get *seats*, of which there are `capacity`. Then each
lease is *placed* on a worker. A lease keeps its seat while its worker is replaced.

    IDLE -> HELD -> CLEARING -> IDLE        any state -> STOPPING -> gone
"""

from __future__ import annotations

import itertools
import secrets
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from farm.daemon.model import (
    SHORT,
    Activity,
    Clear,
    Effect,
    Forget,
    Lease,
    Log,
    MarkDue,
    Request,
    Save,
    Start,
    State,
    Stop,
    Worker,
)
from farm_client.protocol import limits
from farm_client.protocol.errors import FarmFull, LeaseLost
from farm_client.protocol.messages import Crash

_ARRIVAL_SECONDS = 3.0  # a holder gets this long to open its stream, however short the grace time
_CLEARING_SECONDS = 12.0
_UNSEATED_SECONDS = 86400.0  # how long a holder may take to notice that its worker has died
_REMEMBERED_ENDS = 10_000
_GONE = Activity()
_DRAINING = "This farm is draining and takes no new leases. Use another, or restart it."


@dataclass(frozen=True)
class Rules:
    grace: float
    idle_timeout: float
    spares: int  # the most idle workers that we start ahead of need
    warm: tuple[str, ...] = ()
    reuse: bool = False


class Pool:
    def __init__(self, capacity: int, rules: Rules) -> None:
        self.capacity = capacity
        self.rules = rules
        self.draining = False
        self.workers: dict[str, Worker] = {}
        self.leases: dict[str, Lease] = {}
        self.queue: deque[Request] = deque()
        self.effects: list[Effect] = []
        self._ends: OrderedDict[str, str] = OrderedDict()
        self._owed: list[str | None] = []  # spares to start, by env
        self._failures: dict[str | None, tuple[int, float]] = {}  # failed starts in a row, and when the last

    @property
    def room(self) -> int:
        wanted = sum(request.count for request in self.queue)
        return 0 if self.draining else max(0, self.capacity - self._seated() - wanted)

    def find(self, lease_id: str) -> Lease | None:
        """None for an id that we know nothing of."""
        if lease_id in self._ends:
            raise LeaseLost(f"{self._ends[lease_id]} Acquire a new env.")
        return self.leases.get(lease_id)

    def adopt(self, workers: Iterable[Worker], leases: Iterable[Lease], now: float) -> None:
        self.workers = {worker.name: worker for worker in workers}
        for lease in leases:
            self.leases[lease.id] = lease
            lease.since, lease.wants_worker = now, False
            lease.worker = lease.worker if lease.worker in self.workers else None
            lease.former = lease.former if lease.former in self.workers else None
            lease.seated = bool(lease.worker or lease.former)
            for worker in self._workers_of(lease):
                worker.state, worker.lease, worker.env = State.HELD, lease.id, lease.env
        for worker in self.workers.values():
            if worker.lease is None:  # we cannot tell what its last holder left in it
                self._stop(worker, now)

    def request(self, request: Request, now: float) -> Request:
        """Queues the request. A retry gets what the first try got."""
        if queued := next((other for other in self.queue if other.key == request.key), None):
            return queued
        earlier = [lease for lease in self.leases.values() if lease.key == request.key]
        if len(earlier) == request.count and all(lease.worker or lease.wants_worker for lease in earlier):
            request.leases, request.admitted = earlier, True
            return request
        for lease in earlier:
            self.end(lease, "This lease was never used.", now)
        if self.draining:
            raise FarmFull(_DRAINING)
        if error := self._never_fits(request):
            raise error
        limits.check("The number of waiting acquires", len(self.queue) + 1, limits.WAITING_ACQUIRES, "Wait.")
        self.queue.append(request)
        return request

    def withdraw(self, request: Request, now: float) -> None:
        if request in self.queue:
            self.queue.remove(request)
        for lease in request.leases:
            if lease.key == request.key and lease.id in self.leases:
                self.end(lease, "This lease was never used.", now)

    def replace(self, lease: Lease, old: str, reason: str, now: float) -> Request:
        """Gives the lease a worker in place of `old`. With the reason "overlap", `old` lives on meanwhile."""
        request = self._queued(lease) or Request("", lease.env, 1, leases=[lease], admitted=lease.seated)
        if lease.worker not in (None, old) or request in self.queue:  # a retry
            return request
        if self.draining and reason != "crash":
            raise FarmFull(_DRAINING)
        for worker in self._workers_of(lease):
            if reason == "overlap" and worker.name == old:
                lease.former = worker.name
            else:
                self._stop(worker, now)
                lease.former = None if lease.former == worker.name else lease.former
        if not lease.wants_worker:
            lease.restarts += 1
            self._log("replacing", lease, worker=old, reason="crash" if reason == "crash" else "due")
        lease.worker, lease.wants_worker, lease.since = None, True, now
        if not lease.seated:
            self.queue.appendleft(request)  # it has waited its turn once
        self.effects.append(Save(lease))
        return request

    def leave(self, lease: Lease, worker: str, now: float) -> None:
        """The holder is done with `worker`, and so with the lease unless that has another."""
        if worker == lease.former and lease.worker:
            lease.former = None
            self._clear(self.workers[worker], "Its envs have moved.", now)
            self.effects.append(Save(lease))
        elif lease.former and worker != lease.former and lease.worker in (None, worker):
            if lease.worker:
                self._clear(self.workers[worker], "The move was called off.", now)
            lease.worker, lease.former, lease.wants_worker = lease.former, None, False
            self.effects.append(Save(lease))
        elif lease.worker in (None, worker):
            self.end(lease, "This lease was released.", now)

    def end(self, lease: Lease, reason: str, now: float) -> None:
        for worker in self._workers_of(lease):
            self._clear(worker, reason, now)
        if request := self._queued(lease):
            self.queue.remove(request)
            request.error = LeaseLost(reason)
        lease.worker, lease.former, lease.wants_worker = None, None, False
        del self.leases[lease.id]
        self._ends[lease.id] = reason
        if len(self._ends) > _REMEMBERED_ENDS:
            self._ends.popitem(last=False)
        self.effects.append(Forget(lease))
        self._log("released", lease, reason=reason)

    def exited(self, name: str, crash: Crash, failed_to_start: bool, now: float) -> None:
        worker = self.workers.pop(name)
        lease = self.leases.get(worker.lease or "")
        if worker.state is State.IDLE or (failed_to_start and worker.state is not State.STOPPING):
            self._failures[worker.env] = self._failures.get(worker.env, (0, 0))[0] + 1, now
            if len(self._failures) > 1000:
                del self._failures[next(iter(self._failures))]
        elif worker.state is not State.STOPPING:
            self._owed.append(worker.env)
        if lease and name in (lease.worker, lease.former):
            lease.worker = None if name == lease.worker else lease.worker
            lease.former = None if name == lease.former else lease.former
            lease.crash, lease.since = crash, now
            self.effects.append(Save(lease))

    def renew(self, capacity: int | None, now: float) -> None:
        """Replaces idle workers now, and held ones at their next reset."""
        self.capacity = capacity or self.capacity
        self._failures.clear()
        for request in list(self.queue):
            if error := self._never_fits(request):
                self.queue.remove(request)
                request.error = error
        for worker in self.workers.values():
            if worker.state is State.IDLE:
                self._owed.append(worker.env)
        self._retire_all(now)

    def drain(self, now: float) -> None:
        self.draining = True
        for request in [request for request in self.queue if not request.leases]:
            self.queue.remove(request)
            request.error = FarmFull(_DRAINING)
        self._retire_all(now)

    def advance(self, activity: Mapping[str, Activity], now: float) -> None:
        self._follow_workers(activity, now)
        self._expire_leases(activity, now)
        self._admit(activity, now)
        unplaced = [lease for lease in self.leases.values() if lease.seated and lease.wants_worker]
        unplaced = [lease for lease in unplaced if not self._place(lease, now)]
        self._make_room(len([lease for lease in unplaced if self._may_start(lease, now)]), now)
        if not unplaced and not self.draining:
            self._start_spares(now)

    def _follow_workers(self, activity: Mapping[str, Activity], now: float) -> None:
        for worker in self.workers.values():
            seen = activity.get(worker.name)
            if seen is None or worker.lease is None:
                continue
            if seen.serving and self._failures:
                self._failures.pop(worker.env, None)
            ended = seen.ended == worker.lease[:SHORT]
            if worker.state is State.HELD and ended:  # its holder closed it over the stream
                self.leave(self.leases[worker.lease], worker.name, now)
            if worker.state is State.CLEARING:
                if ended and seen.cleared and not worker.stale:
                    worker.state, worker.lease, worker.since = State.IDLE, None, now
                elif seen.cleared if ended else seen.busy or now > worker.since + _CLEARING_SECONDS:
                    self._owed.append(worker.env)
                    self._stop(worker, now)

    def _expire_leases(self, activity: Mapping[str, Activity], now: float) -> None:
        grace = self.rules.grace
        # Many workers that start at once can starve their holder of the time to open its streams.
        starting = {one.key for one in self.leases.values() if activity.get(one.worker or "", _GONE).starting}
        for lease in list(self.leases.values()):
            if lease.key in starting and lease.worker:
                lease.since = now
            if lease.wants_worker and lease.seated:
                continue
            if lease.worker or lease.former:
                seen = [
                    activity.get(worker.name, Activity(starting=True)) for worker in self._workers_of(lease)
                ]
                if lease.stock or any(one.attached or one.busy or one.starting for one in seen):
                    continue
                if now > max(
                    lease.since + max(grace, _ARRIVAL_SECONDS), *(s.quiet_since + grace for s in seen)
                ):
                    self.end(
                        lease, f"This lease was freed after {grace:g} s without a stream (--grace).", now
                    )
            elif lease.seated and now > lease.since + max(grace, _ARRIVAL_SECONDS):
                lease.seated = False
            elif now > lease.since + _UNSEATED_SECONDS:
                self.end(lease, "This lease's worker died, and its holder did not come back.", now)

    def _admit(self, activity: Mapping[str, Activity], now: float) -> None:
        while self.queue:
            request = self.queue[0]
            if (missing := self._seated() + request.count - self.capacity) > 0:
                idle = self._idle_leases(activity, now)
                if len(idle) < missing:
                    return
                for lease in idle[:missing]:
                    why = f"unused for {self.rules.idle_timeout:g} s (--idle-timeout) while others waited"
                    self.end(lease, f"This lease was taken back: it was {why}.", now)
            self.queue.popleft()
            request.admitted = True
            for lease in request.leases:
                lease.seated = True
            while len(request.leases) < request.count:
                lease = Lease(self._new_id(), request.key, request.env, request.holder, since=now)
                request.leases.append(self.leases.setdefault(lease.id, lease))

    def _idle_leases(self, activity: Mapping[str, Activity], now: float) -> list[Lease]:
        """Those that may be taken back, the longest unused first."""
        idle = []
        for lease in self.leases.values():
            seen = [activity.get(worker.name, Activity(starting=True)) for worker in self._workers_of(lease)]
            if lease.worker and not any(one.busy or one.starting for one in seen):
                used = max(lease.since, *(one.quiet_since for one in seen))
                if now > used + self.rules.idle_timeout:
                    idle.append((used, lease))
        return [lease for _, lease in sorted(idle, key=lambda pair: pair[0])]

    def _place(self, lease: Lease, now: float) -> bool:
        if not self._may_start(lease, now):
            return False
        fitting = [worker for worker in self._in(State.IDLE) if worker.env in (lease.env, None)]
        if fitting:
            worker = max(fitting, key=lambda worker: (worker.env is not None, worker.since))
        elif self._processes() < self._most_processes():
            worker = self._start(None, now)
        else:
            return False
        worker.state, worker.lease, worker.env, worker.since = State.HELD, lease.id, lease.env, now
        lease.worker, lease.wants_worker, lease.since = worker.name, False, now
        self.effects.append(Save(lease))
        if self.draining:
            worker.stale = True
            self.effects.append(MarkDue(worker.name))
        self._log("acquired", lease, worker=worker.name)
        return True

    def _may_start(self, lease: Lease, now: float) -> bool:
        """A worker is gone before its successor starts: it may hold a port or a licence."""
        leaving = any(worker.lease == lease.id for worker in self._in(State.STOPPING))
        return not leaving and not self._backing_off(lease.env, 2.0, now)

    def _make_room(self, wanted: int, now: float) -> None:
        excess = self._processes() + wanted - self._most_processes() - len(self._in(State.STOPPING))
        for worker in sorted(self._in(State.IDLE), key=lambda worker: worker.since)[: max(excess, 0)]:
            self._stop(worker, now)

    def _start_spares(self, now: float) -> None:
        for env in self.rules.warm:
            ready = self.workers.values() if self.rules.reuse else self._in(State.IDLE)
            if not any(worker.env == env for worker in ready) and self._may_spare(env, now):
                self._start(env, now)
        while self._owed and len(self._in(State.IDLE)) < self.rules.spares:
            warm = self._owed[-1] if self._owed[-1] in self.rules.warm else None
            if not self._may_spare(warm, now):
                if self._in(State.STOPPING):  # room is coming
                    return
                break
            self._owed.pop()
            self._start(warm, now)
        self._owed.clear()

    def _may_spare(self, env: str | None, now: float) -> bool:
        return self._processes() < self.capacity and not self._backing_off(env, 60.0, now)

    def _backing_off(self, env: str | None, longest: float, now: float) -> bool:
        count, last = self._failures.get(env, (0, 0.0))
        return count > 0 and now < last + min(longest / 30 * 2 ** min(count - 1, 10), longest)

    def _start(self, warm: str | None, now: float) -> Worker:
        taken = {worker.slot for worker in self.workers.values()}
        slot = next(slot for slot in itertools.count() if slot not in taken)
        worker = Worker(f"w{secrets.token_hex(4)}", slot, warm, now)
        self.workers[worker.name] = worker
        self.effects.append(Start(worker, warm))
        return worker

    def _stop(self, worker: Worker, now: float) -> None:
        worker.state, worker.since = State.STOPPING, now
        self.effects.append(Stop(worker.name))

    def _clear(self, worker: Worker, reason: str, now: float) -> None:
        assert worker.lease
        worker.state, worker.since = State.CLEARING, now
        self.effects.append(Clear(worker.name, worker.lease, reason))

    def _retire_all(self, now: float) -> None:
        for worker in self.workers.values():
            worker.stale = True
            if worker.state is State.IDLE:
                self._stop(worker, now)
            elif worker.state is State.HELD:
                self.effects.append(MarkDue(worker.name))

    def _never_fits(self, request: Request) -> FarmFull | None:
        if request.count <= self.capacity:
            return None
        return FarmFull(
            f"{request.count} workers can never fit: this farm runs at most {self.capacity}. "
            "Pack envs with envs_per_worker, or start the farm with more --workers."
        )

    def _new_id(self) -> str:
        shown = {lease.short for lease in self.leases.values()}
        return next(one for one in iter(lambda: secrets.token_hex(20), None) if one[:SHORT] not in shown)

    def _queued(self, lease: Lease) -> Request | None:
        return next((request for request in self.queue if any(own is lease for own in request.leases)), None)

    def _seated(self) -> int:
        return sum(lease.seated for lease in self.leases.values())

    def _most_processes(self) -> int:
        """After `renew` has shrunk the pool, the leases that are still seated keep their workers."""
        return max(self.capacity, self._seated())

    def _processes(self) -> int:
        """Those that count against the capacity: a worker that its envs are leaving does not."""
        return len(self.workers) - sum(lease.former is not None for lease in self.leases.values())

    def _in(self, state: State) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.state is state]

    def _workers_of(self, lease: Lease) -> list[Worker]:
        return [self.workers[name] for name in (lease.worker, lease.former) if name]

    def _log(self, event: str, lease: Lease, **fields: Any) -> None:
        self.effects.append(
            Log(event, {"lease": lease.short, "env": lease.env, "holder": lease.holder} | fields)
        )
