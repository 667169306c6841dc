"""The daemon's view of the snapshots that workers have taken: it finds, counts and ends them."""

from __future__ import annotations

import contextlib
import errno
import hmac
import os
from collections.abc import Collection
from pathlib import Path

from farm.daemon.pool.records import reaches
from farm.worker.process import snapshot_files, token_files
from farm.worker.process.snapshot_files import FOR_REPLAY, FOR_USER, Record
from farm_client.protocol import VERSION
from farm_client.protocol.errors import LimitExceeded, SnapshotLost

_SWEEP_SECONDS = 1.0
_SETTING_UP_SECONDS = 30.0  # a folder with no record by then was left by a worker that died
# A holder whose network was down for longer than the grace time comes back for a replay, and needs its base.
_LAPSED_REPLAY_SECONDS = 120.0
_UNKNOWN = (
    "this farm does not have it. A snapshot stays on the box where it was taken, and ends with that box"
)


def _check_descriptors() -> None:
    """Without one, no record can be read."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise LimitExceeded("The daemon can open no more files. Raise the farm's `ulimit -n`.") from None


class Snapshots:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._records: dict[str, Record] = {}
        self._unrecorded: dict[str, float] = {}  # since when
        self._unheld: dict[str, float] = {}  # since when
        self._released: dict[str, float] = {}  # leases whose workers may have been taking one, and when
        self._owners: dict[str, str] = {}
        self._sweep_at = 0.0

    def find(self, snapshot_id: object, caller: str) -> Record:
        """To `caller`, which is a token's id, one that it does not reach is unknown."""
        if type(snapshot_id) is not str or not snapshot_files.ID.fullmatch(snapshot_id):
            raise SnapshotLost("This is not a snapshot's id.")
        folder = self._root / snapshot_files.name_of(snapshot_id)
        record = snapshot_files.read(folder) if reaches(caller, token_files.read_owner(folder)) else None
        if record and hmac.compare_digest(record.id, snapshot_id) and self._check(folder.name, record):
            return record
        _check_descriptors()
        raise SnapshotLost(f"The snapshot is gone: {self.why_gone(folder.name)}. Take another.")

    def is_alive(self, name: str) -> bool:
        return bool((record := self.record(name)) and self._check(name, record))

    def why_gone(self, name: str) -> str:
        return snapshot_files.why_ended(self._root / name) or _UNKNOWN

    def close(self, snapshot_id: object, caller: str) -> None:
        with contextlib.suppress(SnapshotLost):
            self._end(snapshot_files.name_of(self.find(snapshot_id, caller).id), "it was closed")

    def release(self, name: str, caller: str) -> bool:
        """By its name, which is no secret. False if `caller` reaches no such snapshot."""
        if found := name in snapshot_files.names(self._root, FOR_USER) and reaches(caller, self._owner(name)):
            self._end(name, "it was freed with `farm release`")
        return found

    def record(self, name: str) -> Record | None:
        return self._records.get(name) or snapshot_files.read(self._root / name)

    def by_owner(self, kind: str) -> dict[str, set[str]]:
        """The names of those that exist now, with any that are being taken."""
        found: dict[str, set[str]] = {}
        for name in snapshot_files.names(self._root, kind):
            found.setdefault(self._owner(name), set()).add(name)
        return found

    def end_with_lease(self, short: str) -> None:
        self._released[short] = self._sweep_at
        for kind in (FOR_USER, FOR_REPLAY):
            for name in snapshot_files.names(self._root, kind + short):
                if (record := snapshot_files.read(self._root / name)) and record.expires is None:
                    self._end(name, "its env was closed. To outlive its env, a snapshot needs keep=SECONDS")

    def sweep(self, held: Collection[str], now: float) -> None:
        """Ends those that have died, or whose leases are not among `held`, by short id."""
        self._sweep_at = now + _SWEEP_SECONDS
        names = snapshot_files.names(self._root)
        self._records = {name: record for name in names if (record := self.record(name))}
        self._owners = {name: self._owner(name) for name in self._records}
        self._unrecorded = {
            name: self._unrecorded.get(name, now) for name in names if name not in self._records
        }
        self._unheld = {
            name: self._unheld.get(name, now)
            for name, record in self._records.items()
            if self._check(name, record)
            and record.expires is None
            and snapshot_files.lease_of(name) not in held
        }
        self._released = {one: at for one, at in self._released.items() if now < at + _SETTING_UP_SECONDS}
        for name, since in self._unheld.items():
            needless = name.startswith(FOR_USER) or snapshot_files.lease_of(name) in self._released
            if needless or now > since + _LAPSED_REPLAY_SECONDS:
                self._end(name, "its holder was gone. To outlive its trainer, a snapshot needs keep=SECONDS")
        for name, since in self._unrecorded.items():
            if now > since + _SETTING_UP_SECONDS:
                self._end(name, None)

    def end_of_removed_tokens(self, owners: Collection[str]) -> None:
        """Of those that the last sweep has seen. `owners` are the tokens in force."""
        for name in [name for name, owner in self._owners.items() if owner not in owners]:
            self._end(name, "its token was removed")

    def is_sweep_due(self, now: float) -> bool:
        return now >= self._sweep_at

    def end_all(self) -> None:
        for name in snapshot_files.names(self._root):
            self._end(name, "its farm was stopped")

    def _owner(self, name: str) -> str:
        return self._owners[name] if name in self._owners else token_files.read_owner(self._root / name)

    def _check(self, name: str, record: Record) -> bool:
        """Whether it lives, and can be used."""
        if record.protocol != VERSION:
            self._end(name, "its farm was upgraded")
            return False
        if not (alive := snapshot_files.is_alive(self._root / name, record)):
            died = "its process was killed, or its box was restarted"
            self._end(name, snapshot_files.why_ended(self._root / name) or died)
        return alive

    def _end(self, name: str, why: str | None) -> None:
        snapshot_files.end(self._root / name, why)
