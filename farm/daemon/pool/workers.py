"""The pool's workers: which one a lease gets, and when one is started or stopped. No I/O.

IDLE -> HELD -> CLEARING -> IDLE        any state -> STOPPING -> gone
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from farm.daemon.pool.records import SHORT, Activity, Clear, Effect, Lease, MarkDue, Rules, Start, State, Stop

_CLEARING_SECONDS = 12.0
_LONGEST_PAUSE_FOR_LEASES, _LONGEST_PAUSE_FOR_SPARES = 2.0, 60.0  # after a worker has failed to start
_REMEMBERED_FAILURES, _REMEMBERED_LEASES = 1000, 64


@dataclass
class Worker:
    name: str
    slot: int
    env: str | None  # None until it has served one
    since: float  # in this state
    state: State = State.IDLE
    lease: str | None = None
    past_leases: tuple[
        str, ...
    ] = ()  # the latest. To their holders its name is that of a worker that is gone
    overlapped: bool = False  # its lease has had another worker beside it
    stale: bool = False  # it runs old code or old settings, so it serves no further lease
    owner: str | None = None  # of its first lease. It serves no other token: its state and its log would leak


class Workers(Mapping[str, Worker]):
    """By name. A part of `Pool`, which alone calls the methods that change it."""

    def __init__(self, rules: Rules, effects: list[Effect]) -> None:
        self._rules = rules
        self._effects = effects
        self._by_name: dict[str, Worker] = {}
        self._spares_wanted: list[str | None] = []  # the env of each worker that has left a gap
        self._failures: dict[str | None, tuple[int, float]] = {}  # failed starts in a row, and when the last

    def __getitem__(self, name: str) -> Worker:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def adopt(self, workers: Iterable[Worker], leases: Iterable[Lease], now: float) -> None:
        holders = {name: lease for lease in leases for name in lease.workers}
        for worker in workers:
            self._by_name[worker.name] = worker
            if lease := holders.get(worker.name):
                worker.state, worker.lease, worker.env = State.HELD, lease.id, lease.env
                worker.owner = lease.owner
            else:  # we cannot tell what its last holder left in it
                self.stop(worker.name, now)

    def may_assign(self, lease: Lease, now: float) -> bool:
        return not self.predecessor(lease) and not self._backs_off(lease.env, _LONGEST_PAUSE_FOR_LEASES, now)

    def predecessor(self, lease: Lease) -> str | None:
        """A worker that must be gone before the lease's next one starts: it may hold a port or a licence."""
        leaving = self._in(State.STOPPING, State.CLEARING)
        return next((one.name for one in leaving if one.lease == lease.id and not one.overlapped), None)

    def clearing(self) -> list[str]:
        return [worker.name for worker in self._in(State.CLEARING)]

    def leaving(self) -> int:
        return len(self._in(State.STOPPING, State.CLEARING))

    def assign(self, lease: Lease, limit: int, now: float) -> str | None:
        """An idle worker, or a new one while there are fewer than `limit`."""
        for worker in self._in(State.IDLE) if lease.restarts else ():
            # A lease never gets a worker twice, and one would pile up for each move that is called off.
            if lease.id in worker.past_leases or lease.crash_of(worker.name):
                self.stop(worker.name, now)
        idle = [worker for worker in self._in(State.IDLE) if worker.owner in (lease.owner, None)]
        fitting = [worker for worker in idle if worker.env in (lease.env, None)]
        if fitting and not lease.snapshot:
            worker = max(fitting, key=lambda worker: (worker.env is not None, worker.since))
        elif len(self) < limit:
            worker = self._start(None, now, lease.snapshot)
        else:
            return None
        worker.state, worker.lease, worker.env, worker.since = State.HELD, lease.id, lease.env, now
        worker.owner = lease.owner
        return worker.name

    def clear(self, name: str, reason: str, now: float, *, overlapped: bool = False) -> None:
        worker = self[name]
        assert worker.lease
        worker.overlapped = overlapped
        worker.state, worker.since = State.CLEARING, now
        worker.past_leases = (*worker.past_leases, worker.lease)[-_REMEMBERED_LEASES:]
        self._effects.append(Clear(name, worker.lease, reason))

    def stop(self, name: str, now: float) -> None:
        worker = self[name]
        worker.state, worker.since = State.STOPPING, now
        self._effects.append(Stop(name))

    def discard(self, name: str, now: float) -> None:
        """For a worker that a copy replaces, which need not wait for it."""
        worker = self[name]
        worker.state, worker.since, worker.overlapped = State.STOPPING, now, True
        self._effects.append(Stop(name, discard=True))

    def retire(self, name: str, now: float) -> None:
        """It stops now if it is idle, and otherwise once its envs have moved or its lease has ended."""
        worker = self[name]
        worker.stale = True
        if worker.state is State.IDLE:
            self.stop(name, now)
        elif worker.state is State.HELD:
            self._effects.append(MarkDue(name))

    def renew(self, now: float, *, idle_only: bool = False) -> None:
        self._failures.clear()
        self._spares_wanted += [worker.env for worker in self._in(State.IDLE)]
        for worker in self._by_name.values():
            worker.stale = True
            if worker.state is State.IDLE or not idle_only:
                self.retire(worker.name, now)

    def remove(self, name: str, failed_to_start: bool, now: float) -> Worker:
        worker = self._by_name.pop(name)
        if worker.state is State.IDLE or (failed_to_start and worker.state is not State.STOPPING):
            self._failures[worker.env] = self._failures.get(worker.env, (0, 0))[0] + 1, now
            if len(self._failures) > _REMEMBERED_FAILURES:
                del self._failures[next(iter(self._failures))]
        elif worker.state is not State.STOPPING:
            self._spares_wanted.append(worker.env)
        return worker

    def closed_by_holders(
        self, activity: Mapping[str, Activity], only: Collection[str] | None
    ) -> list[tuple[str, str]]:
        """Each held worker whose holder has closed it over the stream, with its lease's id."""
        return [
            (worker.name, worker.lease)
            for worker in (self._by_name.values() if only is None else map(self._by_name.__getitem__, only))
            if worker.state is State.HELD
            and worker.lease
            and (seen := activity.get(worker.name))
            and seen.ended == worker.lease[:SHORT]
        ]

    def follow(self, activity: Mapping[str, Activity], now: float, *, everyone: bool) -> None:
        for worker in self._by_name.values() if everyone else self._in(State.CLEARING):
            seen = activity.get(worker.name)
            if seen is None or worker.lease is None:
                continue
            if seen.serving and self._failures:
                self._failures.pop(worker.env, None)
            if worker.state is State.CLEARING:
                ended = seen.ended == worker.lease[:SHORT]
                if ended and seen.cleared and not worker.stale:
                    worker.state, worker.lease, worker.since, worker.overlapped = State.IDLE, None, now, False
                elif seen.closing:
                    worker.since = now
                elif (seen.cleared if ended else seen.busy) or now > worker.since + _CLEARING_SECONDS:
                    self._spares_wanted.append(worker.env)
                    self.stop(worker.name, now)

    def shrink(self, limit: int, now: float) -> None:
        """Stops idle workers, the longest unused first, until at most `limit` will be left."""
        if len(self) <= limit:
            return
        excess = len(self) - len(self._in(State.STOPPING)) - limit
        for worker in sorted(self._in(State.IDLE), key=lambda worker: worker.since)[: max(excess, 0)]:
            self.stop(worker.name, now)

    def start_spares(self, limit: int, now: float) -> None:
        def may_start(env: str | None) -> bool:
            return len(self) < limit and not self._backs_off(env, _LONGEST_PAUSE_FOR_SPARES, now)

        rules, wanted = self._rules, self._spares_wanted
        for env in rules.warm:
            ready = self._by_name.values() if rules.reuse else self._in(State.IDLE)
            if not any(worker.env == env for worker in ready) and may_start(env):
                self._start(env, now)
        while wanted and len(self._in(State.IDLE)) < rules.spares:
            warm = wanted[-1] if wanted[-1] in rules.warm else None
            if not may_start(warm):
                if self._in(State.STOPPING):  # try again when that one has gone
                    return
                break
            wanted.pop()
            self._start(warm, now)
        wanted.clear()

    def _backs_off(self, env: str | None, longest: float, now: float) -> bool:
        count, last = self._failures.get(env, (0, 0.0))
        return count > 0 and now < last + min(longest / 30 * 2 ** min(count - 1, 10), longest)

    def _start(self, warm: str | None, now: float, snapshot: str | None = None) -> Worker:
        taken = {worker.slot for worker in self._by_name.values()}
        slot = next(slot for slot in itertools.count() if slot not in taken)
        worker = Worker(f"w{secrets.token_hex(4)}", slot, warm, now)
        self._by_name[worker.name] = worker
        self._effects.append(Start(worker.name, warm, snapshot))
        return worker

    def _in(self, *states: State) -> list[Worker]:
        return [worker for worker in self._by_name.values() if worker.state in states]
