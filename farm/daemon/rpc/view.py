"""What one token reaches. Anything of another token's is answered for as if it did not exist."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from farm.daemon.pool import REMOVED, Pool
from farm.daemon.pool.records import Lease, Snapshot, reaches
from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc.exposing import as_text
from farm.daemon.state_dir import WORKER_NAME
from farm.daemon.tokens.uploads import Uploads
from farm.worker import permissions
from farm.worker.process import token_files
from farm_client.protocol.errors import AuthError, SnapshotLost


class View:
    def __init__(self, supervisor: Supervisor, token: token_files.Token) -> None:
        self.token, self.owner = token, token.id
        self.config = permissions.for_token(supervisor.settings.worker, token)
        self._supervisor = supervisor

    @property
    def in_force(self) -> bool:
        return self.owner in self._supervisor.sharing.tokens.by_id

    @property
    def uploads(self) -> Uploads:
        return self._supervisor.sharing.uploads(self.owner)

    def check_token(self) -> None:
        if self.owner:
            self._supervisor.sharing.tokens.refresh()
            self._demand_token()

    @contextlib.contextmanager
    def changing(self) -> Iterator[Pool]:
        """As `Supervisor.changing`. Nothing gets into the pool after a token's things have been ended."""
        with self._supervisor.changing() as pool:
            self._demand_token()
            yield pool

    def room(self) -> tuple[int, str]:
        """As `Pool.room`. The caller holds the supervisor's lock."""
        if self.owner in self._supervisor.pool.queue.quotas:
            self._supervisor.snapshots.review()
        return self._supervisor.pool.room(self.owner)

    def reaches(self, owner: str | None) -> bool:
        return reaches(self.owner, owner)

    def leases(self) -> list[Lease]:
        return [lease for lease in self._supervisor.pool.leases.values() if self.reaches(lease.owner)]

    def find_lease(self, lease_id: object) -> Lease | None:
        return self._supervisor.pool.leases.find(as_text(lease_id), self.owner)

    def lease(self, lease_id: object) -> Lease:
        return self._supervisor.pool.leases.demand(as_text(lease_id), self.owner)

    def has_worker(self, name: str) -> bool:
        """Whether it would reach a worker of that name, alive or dead."""
        if not WORKER_NAME.fullmatch(as_text(name)):
            return False
        if worker := self._supervisor.pool.workers.get(name):
            return self.reaches(worker.owner)
        return not self.owner or self.reaches(token_files.read_owner(self._supervisor.state.workers / name))

    def snapshot(self, snapshot_id: object, for_lease: object = "") -> Snapshot:
        """A lease can become a copy only of what its own token reaches, whoever asks."""
        with self.changing():
            lease = self.find_lease(for_lease)
            return self._supervisor.snapshots.find(snapshot_id, lease.owner if lease else self.owner)

    def snapshots(self) -> list[Snapshot]:
        """The caller holds the supervisor's lock."""
        self._supervisor.snapshots.review()
        return [one for one in self._supervisor.pool.snapshots.values() if self.reaches(one.owner)]

    def close_snapshot(self, snapshot_id: object) -> None:
        with contextlib.suppress(SnapshotLost), self.changing():
            self._supervisor.snapshots.end(self.snapshot(snapshot_id).name, "it was closed")

    def release_snapshot(self, name: str) -> bool:
        """By its name, which is no secret. False if it reaches no such snapshot."""
        with self.changing():
            if found := any(one.name == name and not one.for_replay for one in self.snapshots()):
                self._supervisor.snapshots.end(name, "it was freed with `farm release`")
        return found

    def _demand_token(self) -> None:
        if not self.in_force:
            raise AuthError(f"{REMOVED} Ask for a new one.")
