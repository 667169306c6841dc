"""Who holds which worker: a state machine with no I/O. Time comes in, and effects go out.

A request waits in the queue (queue.py) until its leases get *reservations*, of which there are `capacity`.
Then each lease is assigned a worker (workers.py). It keeps its reservation while its worker is replaced.

Only its holder or the operator ends a lease. One whose worker dies, whose stream stays away or that lies
unused while others wait loses its reservation, but stays, with a crash, so that its holder can still recover.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from farm.daemon.pool import timeouts
from farm.daemon.pool.leases import Leases, set_formers
from farm.daemon.pool.queue import Queue, is_start_up_check
from farm.daemon.pool.records import URGENT, Activity, Effect, Lease, Log, Request, Rules, Save
from farm.daemon.pool.snapshots import Snapshots
from farm.daemon.pool.workers import Worker, Workers
from farm_client.protocol.errors import AuthError, FarmFull, LeaseLost
from farm_client.protocol.messages import Crash

_DRAINING = "This farm is draining and takes no new leases. Use another, or restart it."
REMOVED = "The farm's operator has removed this token."


class Pool:
    def __init__(self, capacity: int, rules: Rules) -> None:
        self.rules = rules
        self.draining = False
        self._effects: list[Effect] = []
        self._awaited: dict[tuple[str, str], Request] = {}  # those for new leases, by owner and key
        self.leases = Leases(self._effects)
        self.snapshots = Snapshots(rules, self.leases)
        self.queue = Queue(capacity, self.leases, rules.most_workers)
        self.queue.set_snapshots(self.snapshots.counted)
        self.workers = Workers(rules, self._effects)

    @property
    def capacity(self) -> int:
        return self.queue.capacity

    @property
    def reserved(self) -> int:
        return self.leases.reserved

    def room(self, owner: str) -> tuple[int, str]:
        """How many more workers the token could have now, and why that leaves out free ones, if it does."""
        return (0, "it is draining, and takes no new leases") if self.draining else self.queue.room(owner)

    def next_effect(self) -> Effect | None:
        return self._effects.pop(0) if self._effects else None

    def adopt(
        self, workers: Iterable[Worker], leases: Iterable[Lease], crashes: Mapping[str, Crash], now: float
    ) -> None:
        """`crashes` says, by name, how the leases' other workers have died."""
        alive = {worker.name: worker for worker in workers}
        for lease in leases:
            self.leases[lease.id] = lease
            lease.since, lease.lost_at, lease.wants_worker = now, now, False
            for name in lease.workers:
                if name not in alive:
                    self.leases.lose(lease, name, crashes.get(name, lease.crash), now)
            lease.reserved = lease.reserved or bool(lease.workers)
        # Too many if --workers is lower now.
        for lease in sorted(self.leases.values(), key=lambda lease: lease.crash.time if lease.crash else 0):
            if lease.reserved and not lease.workers and self.reserved > self.capacity:
                self.leases.unreserve(lease)
        self.workers.adopt(alive.values(), self.leases.values(), now)

    def hear_from(self, lease: Lease, now: float) -> None:
        """Its holder has shown that it is alive."""
        lease.since = now

    def set_stock(self, lease: Lease, stock: bool) -> None:
        if lease.stock != stock:
            lease.stock = stock
            self._effects.append(Save(lease))

    def keep_recipe(self, lease: Lease, recipe: bytes, call_timeout: float | None) -> None:
        """Makes it a stock lease whose env any later daemon can rebuild."""
        lease.stock, lease.recipe, lease.call_timeout = True, recipe, call_timeout
        self._effects.append(Save(lease))

    def set_tokens(self, quotas: Mapping[str, int | None], now: float) -> None:
        """`quotas` has each owner that is in force. What others hold or wait for ends."""
        self.snapshots.set_quotas(quotas)
        self.queue.set_quotas({owner: quota for owner, quota in quotas.items() if quota is not None})
        for request in [request for request in self.queue if request.owner not in quotas]:
            self.queue.refuse(request, AuthError(REMOVED))
        for lease in [lease for lease in self.leases.values() if lease.owner not in quotas]:
            self.end(lease, REMOVED, now)
        for worker in self.workers.values():
            if worker.owner is not None and worker.owner not in quotas:
                self.workers.retire(worker.name, now)

    def request(self, request: Request, now: float) -> Request:
        """Queues the request. A retry with the same key gets what the first try got."""
        key, owner = request.key, request.owner
        # Two tries that overlap share one request, which is withdrawn only when both have given up.
        if first := self._awaited.get((owner, key)) or self.queue.by_key.get((owner, key)):
            return first
        earlier = [lease for lease in self.leases.values() if lease.key == key and lease.owner == owner]
        if len(earlier) == request.count and all(lease.worker or lease.wants_worker for lease in earlier):
            request.leases, request.admitted = earlier, True
            return request
        for lease in earlier:
            self.end(lease, "This lease was never used.", now)
        if self.draining:
            raise FarmFull(_DRAINING)
        self.queue.add(request)
        return request

    def add_caller(self, request: Request) -> None:
        """Under the same hold of the lock as the request, so that it cannot be withdrawn in between."""
        request.callers += 1
        if request not in self.queue:
            self.queue.decided.add(request)
        if request.key:
            self._awaited[request.owner, request.key] = request

    def remove_caller(self, request: Request, now: float) -> None:
        """A request that has not been granted is withdrawn when its last caller gives up."""
        request.callers -= 1
        if not request.callers:
            self._awaited.pop((request.owner, request.key), None)
            self.queue.decided.discard(request)
            if request.error or not request.settled:
                self.withdraw(request, now)

    def withdraw(self, request: Request, now: float) -> None:
        self.queue.discard(request)
        for lease in request.leases:
            if lease.key == request.key and lease.id in self.leases:
                self.end(lease, "This lease was never used.", now)
            elif lease.wants_worker and lease.former:  # its holder goes on where its envs are
                self._call_off_move(lease, now)

    def why_waiting(self, request: Request) -> str | None:
        """What holds up a request, other than a full farm or its token's quota."""
        if reason := self.queue.why_behind(request):
            return reason
        for lease in request.leases:
            if name := self.workers.predecessor(lease):
                return f"the lease's last worker, {name}, is still closing"
        if request.admitted and (count := self.workers.leaving()):
            return f"{count} of them are still closing their envs"
        return None

    def replace(
        self, lease: Lease, old: str, reason: str, now: float, snapshot: str | None = None
    ) -> Request:
        """Gives the lease a worker in place of `old`. Its others stop too, unless envs stay on them."""
        queued = self.queue.recoveries.get(lease.id)
        request = queued or Request(
            "", lease.env, 1, lease.holder, [lease], lease.reserved, owner=lease.owner
        )
        is_retry = lease.snapshot == snapshot and self._has_replaced(lease, old, reason)
        if queued or is_retry:
            lease.snapshot = snapshot
            return request
        if self.draining and reason not in URGENT and not snapshot:
            raise FarmFull(_DRAINING)
        if reason in ("overlap", "split"):
            self.queue.check_overlap(lease.owner)
            set_formers(lease, lease.workers)
            # A copy may not have inherited the reason for the move.
            for name in lease.formers if reason == "overlap" else ():
                self.workers.retire(name, now)
        else:
            for name in lease.workers:
                (self.workers.discard if snapshot else self.workers.stop)(name, now)
            set_formers(lease, [])
            lease.losses = []
        if not lease.wants_worker:
            lease.restarts += 1
            self.leases.log("replacing", lease, worker=old, reason=reason if reason in URGENT else "due")
        lease.worker, lease.wants_worker, lease.since, lease.snapshot = None, True, now, snapshot
        if not lease.reserved:
            self.queue.insert(request)
        self._effects.append(Save(lease))
        return request

    def _has_replaced(self, lease: Lease, old: str, reason: str) -> bool:
        """Whether such a `replace` would be a retry of one that has succeeded."""
        former = old in lease.formers or any(crash.worker == old for crash in lease.losses)
        return lease.worker not in (None, old) and not (reason in URGENT and former)

    def leave(self, lease: Lease, worker: str, now: float, keep_lease: bool = False) -> None:
        """The holder is done with `worker`, and so with the lease unless that has another.

        `keep_lease` says that the holder counts on another, and may not know yet that it has died.
        """
        lease.losses = [crash for crash in lease.losses if crash.worker != worker]
        if worker in lease.formers and len(lease.workers) > 1:
            set_formers(lease, [name for name in lease.formers if name != worker])
            self.workers.clear(worker, "Its envs have moved.", now, overlapped=True)
            self._effects.append(Save(lease))
        elif lease.former and worker != lease.former and lease.worker in (None, worker):
            self._call_off_move(lease, now)
        elif keep_lease and worker in lease.workers:
            self.workers.clear(worker, "Its holder has left it.", now)
            self.leases.lose(lease, worker, lease.crash, now)
        elif lease.worker in (None, worker) and not keep_lease:
            self.end(lease, "This lease was released.", now)

    def end(self, lease: Lease, reason: str, now: float) -> None:
        for name in lease.workers:
            self.workers.clear(name, reason, now)
        if request := self.queue.recoveries.get(lease.id):
            self.queue.refuse(request, LeaseLost(reason))
        self.leases.end(lease, reason)

    def exited(self, name: str, crash: Crash, failed_to_start: bool, now: float) -> None:
        lease = self.leases.get(self.workers.remove(name, failed_to_start, now).lease or "")
        if lease and name in lease.workers:
            self.leases.lose(lease, name, crash, now)

    def never_started(self, name: str, crash: Crash, now: float) -> None:
        """The box had no room for a process or its files. That may pass, so a replacement goes on waiting."""
        lease = self.leases.get(self.workers.remove(name, True, now).lease or "")
        self._effects[:] = [
            e for e in self._effects if not (isinstance(e, Log) and name in e.fields.values())
        ]
        if lease and lease.worker == name and lease.restarts:
            lease.worker, lease.wants_worker = None, True
        elif lease and lease.worker == name:
            self.leases.lose(lease, name, crash, now)

    def renew(self, capacity: int | None, now: float, *, idle_only: bool = False) -> None:
        """Replaces idle workers now, and held ones at their next reset or else when their leases end."""
        self.queue.resize(capacity or self.capacity)
        self.workers.renew(now, idle_only=idle_only)

    def recycle(self, lease: Lease, now: float) -> None:
        """As `renew`, for one lease."""
        for name in lease.workers:
            self.workers.retire(name, now)

    def drain(self, now: float) -> None:
        self.draining = True
        for request in [request for request in self.queue if not request.leases]:
            self.queue.refuse(request, FarmFull(_DRAINING))
        for name in self.workers:
            self.workers.retire(name, now)

    def advance(
        self, activity: Mapping[str, Activity], now: float, only: Collection[str] | None = None
    ) -> None:
        """With `only` it looks at those workers and at any that are clearing, and lets no time run out."""
        for name, lease_id in self.workers.closed_by_holders(activity, only):
            lease = self.leases[lease_id]
            self.leave(lease, name, now, keep_lease=bool(lease.losses))  # its holder's own call will tell
        self.workers.follow(activity, now, everyone=only is None)
        if only is None:
            self._expire(activity, now)
        self._admit(activity, now, take_back=only is None)
        self._assign(now)

    def _call_off_move(self, lease: Lease, now: float) -> None:
        if lease.worker:
            self.workers.clear(lease.worker, "The move was called off.", now, overlapped=True)
        lease.worker, lease.wants_worker = lease.former, False
        set_formers(lease, lease.earlier)
        self._effects.append(Save(lease))

    def _lapse(self, lease: Lease, cause: str, now: float, *, taken_back: bool = False) -> None:
        """Frees its workers and its room. To a holder that comes back, they have crashed."""
        for name in lease.workers:
            self.workers.clear(name, "", now)
            self.leases.lose(lease, name, Crash(name, lease.env, cause, taken_back=taken_back), now)
        self.leases.unreserve(lease)
        self.leases.log("lapsed", lease, reason=f"Its worker {cause}.")

    def _expire(self, activity: Mapping[str, Activity], now: float) -> None:
        grace = self.rules.grace
        for lease in timeouts.grace_not_begun(self.leases.values(), activity):
            lease.since = now
        for lease in [lease for lease in self.leases.values() if lease.reserved and not lease.wants_worker]:
            if timeouts.lacks_stream(lease, activity, grace, now):
                self._lapse(lease, f"was freed after {grace:g} s without a stream (--grace)", now)
            elif timeouts.loses_reservation(lease, grace, now):
                self.leases.unreserve(lease)
        recovering = self.queue.recoveries
        unreserved = [one for one in self.leases.values() if not one.reserved and one.id not in recovering]
        for lease in timeouts.abandoned(unreserved, now):
            # Forgotten and not ended, so that even a holder who comes later recovers, under a new id.
            self.leases.forget(lease, "Its holder did not come back.")

    def _admit(self, activity: Mapping[str, Activity], now: float, *, take_back: bool) -> None:
        if not self.queue:
            return
        for owner, excess in self.queue.held_up_by_own_use() if take_back else ():
            self._take_back(self.leases.of(owner), excess, activity, now)
        held = self.leases.held()
        while request := self.queue.first(held):
            missing = held.total() + request.count - self.capacity
            if is_start_up_check(request):
                # It takes no lease back, but may borrow a dead worker's room.
                if missing > sum(one.reserved and not one.workers for one in self.leases.values()):
                    return
            elif missing > 0:
                if not (take_back and self._take_back(self.leases.values(), missing, activity, now)):
                    return
                held = self.leases.held()
            self.queue.admit(request, held)
            self.leases.reserve(request, now)
            held[request.owner] += request.count

    def _take_back(
        self, leases: Iterable[Lease], count: int, activity: Mapping[str, Activity], now: float
    ) -> bool:
        """Frees `count` idle ones of these leases, or none."""
        if len(idle := timeouts.idle(leases, activity, self.rules.idle_timeout, now)) < count:
            return False
        why = f"unused for {self.rules.idle_timeout:g} s (--idle-timeout) while others waited"
        for lease in idle[:count]:
            self._lapse(lease, f"was taken back: it was {why}", now, taken_back=True)
            lease.since = now  # its holder may well live, and then keeps its snapshots
        return True

    def _assign(self, now: float) -> None:
        leaving = sum(len(one.formers) for one in self.leases.values() if one.former)  # beyond the limit
        # After `renew` has shrunk the pool, the leases that still have reservations keep their workers.
        limit = max(self.capacity, self.reserved) + leaving
        waiting = [lease for lease in self.leases.values() if lease.reserved and lease.wants_worker]
        short = 0
        for lease in waiting:
            if not self.workers.may_assign(lease, now):
                continue
            if (name := self.workers.assign(lease, limit, now)) is None:
                short += 1
                continue
            lease.worker, lease.wants_worker, lease.since = name, False, now
            self._effects.append(Save(lease))
            if self.draining:
                self.workers.retire(name, now)
            self.leases.log("acquired", lease, worker=name)
        self.workers.shrink(limit - short, now)
        if not self.draining and not any(lease.wants_worker for lease in waiting):
            self.workers.start_spares(self.capacity + leaving, now)
