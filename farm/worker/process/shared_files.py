"""Lets a worker and its forks notice each other's writes to a file, and take their own back."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

NO_STAMP = bytes(8)
_STAMP_SLOTS = 1 << 16
_UNDO_BYTES = 16 << 20


class Stamps:
    """A table that a worker shares with its forks, in which each marks the files that it writes."""

    def __init__(self) -> None:
        self.fd = os.memfd_create("stamps")

    def get(self, path: str) -> bytes | None:
        key, offset = self._slot(path)
        entry = os.pread(self.fd, 16, offset)
        return entry[8:] if entry[:8] == key else None

    def put(self, path: str, stamp: bytes) -> None:
        key, offset = self._slot(path)
        os.pwrite(self.fd, key + stamp, offset)

    def renew(self, path: str) -> bytes:
        self.put(path, stamp := os.urandom(8))
        return stamp

    def note_first(self, path: str, exists: bool) -> None:
        """Before a write."""
        if self.first(path) is None:
            self.put(f"{path}\0", exists.to_bytes(8, "little"))

    def first(self, path: str) -> bool | None:
        """Whether the file existed before any of them replaced or removed it."""
        return None if (entry := self.get(f"{path}\0")) is None else any(entry)

    def _slot(self, path: str) -> tuple[bytes, int]:
        key = hashlib.blake2b(os.fsencode(path), digest_size=8).digest()
        return key, 16 * (int.from_bytes(key, "little") % _STAMP_SLOTS)


def undoing(path: str) -> Callable[[], object]:
    """What puts the file back as it is now, unless it is too large to keep."""
    with contextlib.suppress(OSError):
        if not os.path.lexists(path):
            return functools.partial(os.remove, path)
        if os.path.isfile(path) and os.path.getsize(path) <= _UNDO_BYTES:
            return functools.partial(Path(path).write_bytes, Path(path).read_bytes())
    return lambda: None
