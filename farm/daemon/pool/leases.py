"""The pool's leases: making, finding and forgetting them. No I/O."""

from __future__ import annotations

import itertools
import operator
import secrets
from collections import Counter, OrderedDict
from typing import Any

from farm.daemon.pool.records import SHORT, Effect, Forget, Lease, Log, Request, Save, reaches, token_name
from farm_client.protocol.errors import LeaseLost
from farm_client.protocol.messages import Crash
from farm_client.protocol.text import printable

_REMEMBERED_ENDS = 10_000
_REMEMBERED_LOSSES = 64
_is_reserved, _owner = operator.attrgetter("reserved"), operator.attrgetter("owner")


class Leases(dict[str, Lease]):
    """By id. A part of `Pool`, which alone calls the methods that change it."""

    def __init__(self, effects: list[Effect]) -> None:
        self._effects = effects
        self._ends: OrderedDict[str, tuple[str, str]] = OrderedDict()  # owner and reason

    @property
    def reserved(self) -> int:
        return sum(map(_is_reserved, self.values()))

    def held(self) -> Counter[str]:
        """The number of reservations, by owner."""
        return Counter(map(_owner, filter(_is_reserved, self.values())))

    def of(self, owner: str) -> list[Lease]:
        return [lease for lease in self.values() if lease.owner == owner]

    def find(self, lease_id: str, caller: str) -> Lease | None:
        """None for an id that we know nothing of, and for one that `caller` does not reach."""
        if (end := self._ends.get(lease_id)) and reaches(caller, end[0]):
            raise LeaseLost(f"{end[1]} Acquire a new env.")
        lease = self.get(lease_id)
        return lease if lease and reaches(caller, lease.owner) else None

    def demand(self, lease_id: str, caller: str) -> Lease:
        if (lease := self.find(lease_id, caller)) is None:
            shown = printable(lease_id[:SHORT])
            raise LeaseLost(
                f"There is no lease with the id {shown}... here. Give the whole id, or acquire anew."
            )
        return lease

    def reserve(self, request: Request, now: float) -> None:
        """Gives the request its leases, each with a reservation."""
        request.admitted = True
        for lease in request.leases:
            lease.reserved = True
        snapshots = itertools.cycle(request.snapshots)
        shown = {lease.short for lease in self.values()}
        while len(request.leases) < request.count:
            new_id = secrets.token_hex(20)
            lease = Lease(new_id, request.key, request.env, request.holder, since=now, owner=request.owner)
            if lease.short not in shown:
                shown.add(lease.short)
                lease.snapshot = next(snapshots, None)
                request.leases.append(self.setdefault(lease.id, lease))

    def unreserve(self, lease: Lease) -> None:
        lease.reserved = False
        self._effects.append(Save(lease))

    def lose(self, lease: Lease, worker: str, crash: Crash | None, now: float) -> None:
        lease.worker = None if worker == lease.worker else lease.worker
        set_formers(lease, [former for former in lease.formers if former != worker])
        lease.crash, lease.since, lease.lost_at = crash, now, now
        if crash and lease.workers:
            lease.losses = [*lease.losses, crash][-_REMEMBERED_LOSSES:]
        self._effects.append(Save(lease))

    def end(self, lease: Lease, reason: str) -> None:
        """As `forget`, and whoever asks for it later is told the reason."""
        self.forget(lease, reason)
        self._ends[lease.id] = lease.owner, reason
        if len(self._ends) > _REMEMBERED_ENDS:
            self._ends.popitem(last=False)

    def forget(self, lease: Lease, reason: str) -> None:
        lease.worker, lease.wants_worker = None, False
        set_formers(lease, [])
        del self[lease.id]
        self._effects.append(Forget(lease))
        self.log("released", lease, reason=reason)

    def log(self, event: str, lease: Lease, **fields: Any) -> None:
        token = token_name(lease.owner) or None
        about = {"lease": lease.short, "env": lease.env, "holder": lease.holder, "token": token}
        self._effects.append(Log(event, about | fields, lease.owner))


def set_formers(lease: Lease, names: list[str]) -> None:
    lease.earlier, lease.former = names[:-1], names[-1] if names else None
