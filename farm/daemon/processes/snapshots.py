"""Tells the pool which snapshots the workers have announced, and tells the workers the pool's limits."""

from __future__ import annotations

import contextlib
import errno
import hmac
import os
from collections.abc import Collection

import msgspec

from farm.daemon import clock
from farm.daemon.pool import Pool
from farm.daemon.pool.records import Snapshot, reaches
from farm.daemon.state_dir import StateDir, write_private
from farm.worker.config import SnapshotLimit
from farm.worker.process import control_socket, folder_store, snapshot_files, token_files
from farm.worker.process.snapshot_files import FOR_REPLAY
from farm_client.protocol import VERSION
from farm_client.protocol.errors import CannotSnapshot, LimitExceeded, SnapshotLost

_LISTEN_SECONDS = 3.0  # that a worker may take from making a snapshot's folder to listening there
_DIED = "its process was killed, or its box was restarted"
_UNKNOWN = (
    "this farm does not have it. A snapshot stays on the box where it was taken, and ends with that box"
)


class SnapshotFolders:
    """A part of `Supervisor`. Hold its lock."""

    def __init__(self, state: StateDir, pool: Pool) -> None:
        self._state, self._snapshots = state, pool.snapshots
        self._unannounced: dict[str, float] = {}  # since when
        self._published: dict[str, list[SnapshotLimit]] = {}

    def review(self, check: Collection[str] = ()) -> None:
        """Only new ones are read, and those named in `check`, so that a call does not read them all."""
        known, now = self._snapshots, clock.now()
        found = [
            one if (one := known.get(name)) and one.id and name not in check else self._read(name, now)
            for name in snapshot_files.names(self._state.snapshots)
        ]
        self._unannounced = {one.name: self._unannounced.get(one.name, now) for one in found if not one.id}
        for name, why in known.review(found, now).items():
            self.end(name, why)

    def end(self, name: str, why: str) -> None:
        self._snapshots.drop(name)
        snapshot_files.end(self._state.snapshots / name, why)

    def publish_limits(self) -> None:
        if (limits := self._snapshots.limits()) != self._published:
            with contextlib.suppress(OSError):  # on a full disk no snapshot can be taken either
                write_private(self._state.snapshot_limits, msgspec.json.encode(limits))
                self._published = limits

    def find(self, snapshot_id: object, caller: str) -> Snapshot:
        """To `caller`, which is a token's id, one that it does not reach is unknown."""
        if type(snapshot_id) is not str or not snapshot_files.ID.fullmatch(snapshot_id):
            raise SnapshotLost("This is not a snapshot's id.")
        name = snapshot_files.name_of(snapshot_id)
        one = self.alive(name)
        if one and reaches(caller, one.owner) and hmac.compare_digest(one.id, snapshot_id):
            return one
        _check_descriptors()
        raise SnapshotLost(f"The snapshot is gone: {self.why_gone(name)}. Take another.")

    def check_room(self, names: Collection[str], each: int) -> None:
        """For `each` copies of each, before any worker is given up for one. It needs no lock."""
        records = (snapshot_files.read(self._state.snapshots / name) for name in names)
        try:
            folder_store.check_room(self._state, each * sum(one.room for one in records if one))
        except OSError as error:
            why = folder_store.not_copied(self._state, error)
            raise CannotSnapshot(f"The env is unharmed, but {why}") from None

    def alive(self, name: str) -> Snapshot | None:
        known = self._snapshots.get(name)
        if not (known and known.id and self._read(name, clock.now()) == known):
            self.review(check=[name])
        return self._snapshots.get(name)

    def why_gone(self, name: str) -> str:
        return snapshot_files.why_ended(self._state.snapshots / name) or _UNKNOWN

    def _read(self, name: str, now: float) -> Snapshot:
        folder = self._state.snapshots / name
        owner, for_replay = token_files.read_owner(folder), name.startswith(FOR_REPLAY)
        about = name, snapshot_files.lease_of(name), owner, for_replay
        if (record := snapshot_files.read(folder)) is None:
            overdue = now > self._unannounced.get(name, now) + _LISTEN_SECONDS
            abandoned = overdue and not control_socket.is_served(str(folder))
            return Snapshot(*about, broken=_DIED if abandoned else "")
        broken = "its farm was upgraded" if record.protocol != VERSION else ""
        if not (broken or snapshot_files.is_alive(folder, record)):
            broken = snapshot_files.why_ended(folder) or _DIED
        return Snapshot(*about, record.id, record.taken, record.expires, broken)


def _check_descriptors() -> None:
    """Without one, no record can be read."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise LimitExceeded("The daemon can open no more files. Raise the farm's `ulimit -n`.") from None
