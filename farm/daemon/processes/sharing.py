"""Keeps the pool and the state directory in step with the named tokens."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec

from farm.daemon.pool import Pool, timeouts
from farm.daemon.processes.snapshots import Snapshots
from farm.daemon.state import write_private
from farm.daemon.tokens import Tokens
from farm.daemon.tokens.uploads import Uploads
from farm.worker.process import token_files
from farm.worker.process.snapshot_files import FOR_USER
from farm.worker.process.token_files import Share


class Sharing:
    """A part of `Supervisor`. Hold its lock to use anything but `tokens` and `uploads`."""

    def __init__(self, state: Path, pool: Pool, snapshots: Snapshots) -> None:
        self.tokens = Tokens(state)
        self._state, self._pool, self._snapshots = state, pool, snapshots
        self._applied: object = None  # the tokens that the pool knows
        self._published: dict[str, Share] = {}
        self._uploads: dict[str, Uploads] = {}
        self._uploads_lock = threading.Lock()
        self._deleting: set[str] = set()
        for owner in self.tokens.by_id:
            self.uploads(owner)  # which clears away what the last daemon had half unpacked

    def uploads(self, owner: str) -> Uploads:
        with self._uploads_lock:
            if owner not in self._uploads:
                self._uploads[owner] = Uploads(token_files.uploads(self._state, owner))
            return self._uploads[owner]

    @contextlib.contextmanager
    def advancing(self, now: float) -> Iterator[None]:
        """Wraps `Pool.advance`. A quota covers both workers and snapshots, and workers take snapshots without
        the daemon. So the daemon counts the snapshots first, and then writes down each token's workers."""
        if (tokens := self.tokens.by_id) is not self._applied:
            self._pool.set_tokens({owner: token.max_workers for owner, token in tokens.items()}, now)
            self._applied = tokens
        if any(map(self._pool.queue.of, self._pool.queue.quotas)):
            self.count_snapshots()
        yield
        self._publish()

    def count_snapshots(self) -> None:
        self._pool.queue.set_snapshots(self._snapshots.by_owner(FOR_USER))

    def sweep(self, now: float) -> None:
        """Clears away what has run out, or has lost its lease or its token."""
        owners = self.tokens.by_id
        leases, grace = self._pool.leases.values(), self._pool.rules.grace
        self._snapshots.sweep({one.short for one in leases if timeouts.has_holder(one, grace, now)}, now)
        self._snapshots.end_of_removed_tokens(owners)
        with self._uploads_lock:
            for uploads in self._uploads.values():
                uploads.expire(now)
        with contextlib.suppress(OSError):
            removed = set(os.listdir(self._state / token_files.ROOT)) - owners.keys()
            self._deleting &= removed
            for owner in removed - self._deleting:
                # Only once its workers have gone, since an env's `close` may import from its uploads.
                if all(worker.owner != owner for worker in self._pool.workers.values()):
                    self._delete(owner)

    def _delete(self, owner: str) -> None:
        self._deleting.add(owner)
        folder = self._state / token_files.ROOT / owner
        # In a thread, since its uploads may be gigabytes.
        threading.Thread(target=shutil.rmtree, args=(folder, True), daemon=True).start()

    def _publish(self) -> None:
        quotas = self._pool.queue.quotas
        held = self._pool.leases.held() if quotas else {}
        shares = {
            owner: Share(quotas[owner], held.get(owner, 0)) if owner in quotas else Share()
            for owner in self.tokens.by_id
        }
        if shares != self._published:
            with contextlib.suppress(OSError):  # on a full disk no snapshot can be taken either
                write_private(self._state / token_files.SHARES, msgspec.json.encode(shares))
                self._published = shares
