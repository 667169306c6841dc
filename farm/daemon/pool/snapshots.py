"""The pool's snapshots: their records, the one rule for when each ends, and their count. No I/O.

A worker forks a snapshot and announces it in the state directory, so that steps, replays and snapshots go on
without a daemon. For that the pool gives each token its `limits` ahead of time.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from farm.daemon.pool import timeouts
from farm.daemon.pool.leases import Leases
from farm.daemon.pool.records import Rules, Snapshot, token_name
from farm.worker.config import SnapshotLimit

# A holder whose network was down for longer than the grace time comes back for a replay, and needs its base.
_LAPSED_REPLAY_SECONDS = 120.0
_CLOSING_SECONDS = 30.0  # for which a worker may still announce one after its lease has ended
_IN_QUOTA = "With this snapshot, the number of workers and snapshots of the token"
_MORE_QUOTA = "Close some, or ask the farm's operator for a larger quota."
_ON_FARM = "The number of snapshots on this farm"
_MORE_ON_FARM = "Close some, or start the farm with a higher --max-snapshots."


class Snapshots(dict[str, Snapshot]):
    """By name. A part of `Pool`."""

    def __init__(self, rules: Rules, leases: Leases) -> None:
        self.quotas: Mapping[str, int | None] = {"": None}  # of each token in force
        self.counted: dict[str, set[str]] = {}  # by owner: the names of those that users have taken
        self._rules, self._leases = rules, leases
        self._closed: dict[str, float] = {}  # when leases have ended, by short id
        self._unheld: dict[str, float] = {}  # since when the lease of each snapshot has had no holder

    def set_quotas(self, quotas: Mapping[str, int | None]) -> None:
        self.quotas = quotas

    def note_closed(self, lease: str, now: float) -> None:
        self._closed[lease] = now

    def review(self, found: Iterable[Snapshot], now: float) -> dict[str, str]:
        """Takes in those that exist now. Returns those that are over, each with why."""
        self.clear()
        self.update((one.name, one) for one in found)
        self._note_holders(now)
        self._closed = {lease: at for lease, at in self._closed.items() if now < at + _CLOSING_SECONDS}
        over = {one.name: why for one in self.values() if (why := self._why_over(one, now))}
        self.counted.clear()
        for one in self.values():
            if not (one.for_replay or one.name in over):
                self.counted.setdefault(one.owner, set()).add(one.name)
        return over

    def drop(self, name: str) -> None:
        if snapshot := self.pop(name, None):
            self.counted.get(snapshot.owner, set()).discard(name)

    def _note_holders(self, now: float) -> None:
        leases = self._leases.values() if self else ()
        held = {lease.short for lease in leases if timeouts.has_holder(lease, self._rules.grace, now)}
        unheld = (one.name for one in self.values() if one.lease not in held)
        self._unheld = {name: self._unheld.get(name, now) for name in unheld}

    def _why_over(self, snapshot: Snapshot, now: float) -> str | None:
        """The words go after "The snapshot is gone: "."""
        if snapshot.broken:
            return snapshot.broken
        if snapshot.owner not in self.quotas:
            return "its token was removed"
        if not snapshot.id or snapshot.expires is not None:  # its own process ends it on time, daemon or not
            return None
        if snapshot.lease in self._closed:
            return "its env was closed. To outlive its env, a snapshot needs keep=SECONDS"
        patience = _LAPSED_REPLAY_SECONDS if snapshot.for_replay else 0
        if snapshot.name in self._unheld and now >= self._unheld[snapshot.name] + patience:
            return "its holder was gone. To outlive its trainer, a snapshot needs keep=SECONDS"
        return None

    def limits(self) -> dict[str, list[SnapshotLimit]]:
        """For each token, on the snapshots that its users take."""
        quotas = self.quotas
        held = self._leases.held() if any(quotas.values()) else Counter[str]()
        most = self._rules.most_snapshots
        # Half of them are set aside in equal parts, so that no token can leave the others none.
        part = max(most // (2 * len(quotas)), 1)
        claims = {owner: max(len(self.counted.get(owner, ())), part) for owner in quotas}
        claimed, limits = sum(claims.values()), dict[str, list[SnapshotLimit]]()
        for owner, quota in quotas.items():
            own = limits[owner] = []
            if quota is not None:
                what = f"{_IN_QUOTA} {token_name(owner)}"
                own.append(SnapshotLimit(what, quota, _MORE_QUOTA, max(held[owner], 1), is_quota=True))
            own.append(SnapshotLimit(_ON_FARM, most, _MORE_ON_FARM, of_all=True))
            if others := min(claimed - claims[owner], most - part):
                what = f"{_ON_FARM}, with {others:,} that it keeps for other tokens,"
                own.append(SnapshotLimit(what, most, _MORE_ON_FARM, besides=others))
        return limits
