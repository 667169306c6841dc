"""What the state directory keeps only for those who ask later. It gives way when the disk fills up."""

from __future__ import annotations

import contextlib
import math
import shutil
import threading
from collections import deque
from pathlib import Path

from farm.daemon.state_dir import StateDir
from farm.worker.process import files, folder_store, snapshot_files

KEPT_FOLDERS = 50  # of crashed workers, and as many of others, for their logs
_KEPT_ENDS = 2000  # files that say why a snapshot has ended
_UNOWNED_SECONDS = 4.0  # between two looks for temporary folders that have no owner
_SPARE_BYTES = 6 << 20  # for the logs of live workers, whose keepers cut them short in the last 2 MiB
_NEEDED_BYTES = 256 << 10  # for the files of new workers, leases and snapshots


class Leftovers:
    def __init__(self, state: StateDir) -> None:
        self._state = state
        self._folders: dict[bool, deque[Path]] = {False: deque(), True: deque()}  # by whether it crashed
        self._remover: threading.Thread | None = None
        self._unowned: set[tuple[Path, int]] = set()  # at the last look
        self._look_at = -math.inf
        folder_store.prepare(state)

    def sweep(self, now: float) -> None:
        self.trim_ends()
        self.make_room()
        folder_store.prepare(self._state)
        folder_store.expire_files(self._state)
        if now >= self._look_at:
            self._look_at = now + _UNOWNED_SECONDS
            self._throw_away_unowned()
        self._empty_trash()

    def _throw_away_unowned(self) -> None:
        """Only at the second look, since a folder is made before the link to it."""
        earlier, self._unowned = self._unowned, folder_store.unowned(self._state)
        for path, _ in earlier & self._unowned:
            with contextlib.suppress(OSError):
                folder_store.throw_away(self._state, path)

    def _empty_trash(self) -> None:
        if not (self._remover and self._remover.is_alive()) and folder_store.trash(self._state):
            # In a thread, since a large folder would hold up every call to the daemon.
            self._remover = threading.Thread(
                target=folder_store.empty_trash, args=(self._state,), daemon=True
            )
            with contextlib.suppress(RuntimeError):  # the box allows no more threads just now
                self._remover.start()

    def keep(self, folder: Path, crashed: bool) -> None:
        """A dead worker's logs. Its temporary folder goes."""
        folder_store.discard(folder)
        self._empty_trash()
        folders = self._folders[crashed]
        folders.append(folder)
        if len(folders) > KEPT_FOLDERS:
            shutil.rmtree(folders.popleft(), ignore_errors=True)
        self.make_room()

    def make_room(self, *, over_quota: bool = False) -> None:
        """The oldest logs go first, and those of crashes last. A quota does not show in the free space."""
        with contextlib.suppress(OSError):
            for folder in (*self._folders[False], *self._folders[True]):
                if not (over_quota or self._has_less_than(_SPARE_BYTES)):
                    break
                for name in (files.OLD_LOG, files.LOG):
                    (folder / name).unlink(missing_ok=True)
            if over_quota or self._has_less_than(_NEEDED_BYTES):
                self.trim_ends(20)
                for folders, most in ((self._folders[False], 0), (self._folders[True], 3)):
                    while len(folders) > most:
                        shutil.rmtree(folders.popleft(), ignore_errors=True)

    def trim_ends(self, most: int = _KEPT_ENDS) -> None:
        with contextlib.suppress(OSError):
            ends = list((self._state.snapshots / snapshot_files.ENDED).iterdir())
            if len(ends) > most:
                for path in sorted(ends, key=lambda path: path.stat().st_mtime)[: -most // 2]:
                    path.unlink()

    def _has_less_than(self, size: int) -> bool:
        usage = shutil.disk_usage(self._state.path)
        return usage.free < min(size, usage.total // 3)
