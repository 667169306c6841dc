"""Where things lie in the state directory, for the daemon and its workers. See docs/reference/daemon.md."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


class StatePaths:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.workers = path / "workers"  # `files` names what is in each folder
        self.template = path / "template"
        self.snapshots = path / "snapshots"  # see `snapshot_files`
        self.snapshot_limits = path / "snapshot-limits.json"
        self.lease_files = path / "leases"
        self.tokens = path / "tokens"
        self.turns = path / "turns"
        self.bell = path / "bell"  # a FIFO that wakes the daemon

    @staticmethod
    def above(folder: str | Path) -> StatePaths:
        """From the folder of a worker or of a snapshot."""
        return StatePaths(Path(folder).parents[1])

    def lease_file(self, short: str) -> Path:
        return self.lease_files / f"{short}.json"

    def uploads(self, owner: str) -> Path:
        return (self.tokens / owner if owner else self.path) / "uploads"

    def wake_daemon(self) -> bool:
        """False if no daemon runs here."""
        try:
            bell = os.open(self.bell, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with contextlib.suppress(OSError):  # it has plenty to wake it
            os.write(bell, b".")
        os.close(bell)
        return True
