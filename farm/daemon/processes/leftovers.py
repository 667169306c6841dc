"""What the state directory keeps only for those who ask later. It gives way when the disk fills up."""

from __future__ import annotations

import contextlib
import shutil
from collections import deque
from pathlib import Path

from farm.daemon.state_dir import StateDir
from farm.worker.process import files, snapshot_files

KEPT_FOLDERS = 50  # of crashed workers, and as many of others, for their logs
_KEPT_ENDS = 2000  # files that say why a snapshot has ended
_SPARE_BYTES = 6 << 20  # for the logs of live workers, whose keepers cut them short in the last 2 MiB
_NEEDED_BYTES = 256 << 10  # for the files of new workers, leases and snapshots


class Leftovers:
    def __init__(self, state: StateDir) -> None:
        self._state = state
        self._folders: dict[bool, deque[Path]] = {False: deque(), True: deque()}  # by whether it crashed

    def keep(self, folder: Path, crashed: bool) -> None:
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
