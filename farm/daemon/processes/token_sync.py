"""Keeps the pool and the state directory in step with the named tokens."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading

from farm.daemon.pool import Pool
from farm.daemon.state_dir import StateDir
from farm.daemon.tokens import Tokens
from farm.daemon.tokens.uploads import Uploads


class Sharing:
    """A part of `Supervisor`. Hold its lock to use anything but `tokens` and `uploads`."""

    def __init__(self, state: StateDir, pool: Pool) -> None:
        self.tokens = Tokens(state.path)
        self._state, self._pool = state, pool
        self._applied: object = None  # the tokens that the pool knows
        self._uploads: dict[str, Uploads] = {}
        self._uploads_lock = threading.Lock()
        self._deleting: set[str] = set()
        for owner in self.tokens.by_id:
            self.uploads(owner)  # which clears away what the last daemon had half unpacked

    def uploads(self, owner: str) -> Uploads:
        with self._uploads_lock:
            if owner not in self._uploads:
                self._uploads[owner] = Uploads(self._state.uploads(owner))
            return self._uploads[owner]

    def tell_pool(self, now: float) -> None:
        if (tokens := self.tokens.by_id) is not self._applied:
            self._pool.set_tokens({owner: token.max_workers for owner, token in tokens.items()}, now)
            self._applied = tokens

    def sweep(self, now: float) -> None:
        """Clears away the uploads that have run out, or have lost their token."""
        with self._uploads_lock:
            for uploads in self._uploads.values():
                uploads.expire(now)
        with contextlib.suppress(OSError):
            removed = set(os.listdir(self._state.tokens)) - self.tokens.by_id.keys()
            self._deleting &= removed
            for owner in removed - self._deleting:
                # Only once its workers have gone, since an env's `close` may import from its uploads.
                if all(worker.owner != owner for worker in self._pool.workers.values()):
                    self._delete(owner)

    def _delete(self, owner: str) -> None:
        self._deleting.add(owner)
        folder = self._state.tokens / owner
        # In a thread, since its uploads may be gigabytes.
        threading.Thread(target=shutil.rmtree, args=(folder, True), daemon=True).start()
