"""One token's uploads of code, each archive unpacked in a folder that is named by its digest.

A worker that uses one holds a shared lock on its folder, and so do the snapshots of that worker.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import tempfile
import threading
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from farm.daemon import clock, events
from farm_client.protocol import limits
from farm_client.protocol.errors import LimitExceeded, ProtocolError

_DIGEST = re.compile("[0-9a-f]{64}")
_SIZE = ".size"  # in each folder: the size of its archive
_ARCHIVE_BYTES = limits.UPLOAD_BYTES + 1024 * limits.UPLOAD_FILES  # with names and headers
_SILENCE_SECONDS = 120.0
_AT_ONCE = 16


@dataclass
class _Partial:
    """Its file has no name, so an upload that is interrupted leaves nothing on disk, even if we die."""

    file: IO[bytes]
    size: int
    heard: float
    received: int = 0
    hash: Any = field(default_factory=hashlib.sha256)


class Uploads:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()
        self._partial: dict[str, _Partial] = {}
        for leftover in root.glob("*.tmp"):
            shutil.rmtree(leftover, ignore_errors=True)

    def receive(self, digest: str, size: int, key: str, offset: int, data: bytes) -> int:
        """Returns the offset to go on from, which is `size` once the farm has the whole."""
        if not _DIGEST.fullmatch(digest) or type(size) is not int or size < 1:
            raise ProtocolError("An upload needs the SHA-256 of its archive, and its size.")
        limits.check("The size of an upload in bytes", size, _ARCHIVE_BYTES, "Send less in py_modules.")
        if (self._root / digest).is_dir():
            return size
        try:
            partial = self._take(key, size)
            with contextlib.ExitStack() as on_leaving:
                on_leaving.callback(partial.file.close)
                if offset == partial.received and offset + len(data) <= partial.size:
                    partial.received += partial.file.write(data)
                    partial.hash.update(data)
                if partial.received == partial.size:
                    self._unpack(partial, digest)
                else:
                    on_leaving.pop_all()
                    self._put_back(key, partial)
        except OSError as error:
            raise LimitExceeded(
                f"The farm could not store the upload ({error.strerror}). Make room there."
            ) from None
        return partial.received

    def expire(self, now: float) -> None:
        with self._lock:
            for key in [key for key, one in self._partial.items() if now > one.heard + _SILENCE_SECONDS]:
                self._partial.pop(key).file.close()

    def _take(self, key: str, size: int) -> _Partial:
        with self._lock:
            if key in self._partial:
                return self._partial.pop(key)
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        return _Partial(tempfile.TemporaryFile(dir=self._root), size, clock.now())

    def _put_back(self, key: str, partial: _Partial) -> None:
        with self._lock:
            partial.heard, self._partial[key] = clock.now(), partial
            if len(self._partial) > _AT_ONCE:  # its client starts again, if it is still there
                self._partial.pop(next(iter(self._partial))).file.close()

    def _unpack(self, partial: _Partial, digest: str) -> None:
        if partial.hash.hexdigest() != digest:
            raise ProtocolError(
                "The upload does not match its digest. Remove ~/.cache/envfarm, and try again."
            )
        self._make_room(partial.size)
        temporary = self._temporary()
        try:
            temporary.mkdir(0o700)
            _extract(partial.file, temporary)
            (temporary / _SIZE).write_text(str(partial.size))
            with contextlib.suppress(OSError):  # another client's upload of the same came first
                temporary.rename(self._root / digest)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        events.event("uploaded", digest=digest[:12], bytes=partial.size)

    def _make_room(self, size: int) -> None:
        """Removes those that nobody uses, the longest unused first."""
        kept = []
        for folder in self._root.iterdir():
            with contextlib.suppress(OSError, ValueError):
                if _DIGEST.fullmatch(folder.name):
                    kept.append((folder.stat().st_mtime, int((folder / _SIZE).read_text()), folder))
        count, total = len(kept) + 1, size + sum(own for _, own, _ in kept)
        for _, own, folder in sorted(kept):
            if (count > limits.CACHED_UPLOADS or total > limits.CACHED_UPLOAD_BYTES) and self._remove(folder):
                count, total = count - 1, total - own
        limits.check("The size of the uploads in use", total, limits.CACHED_UPLOAD_BYTES, "Close some envs.")

    def _remove(self, folder: Path) -> bool:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, fd := os.open(folder, os.O_RDONLY))
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder.rename(self._temporary()))
            return True
        return False

    def _temporary(self) -> Path:
        return self._root / f"{secrets.token_hex(8)}.tmp"


def _extract(file: IO[bytes], folder: Path) -> None:
    """Only plain files are made, so no link can lead a later one out of the folder."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            limits.check("The number of files in an upload", len(entries), limits.UPLOAD_FILES, "Send fewer.")
            size = sum(entry.file_size for entry in entries)
            limits.check("The size of an upload's files", size, limits.UPLOAD_BYTES, "Send less.")
            for entry in entries:
                parts = entry.filename.removesuffix("/").split("/")
                known = parts[0].removesuffix(".py").removesuffix(".dist-info").isidentifier()
                if {"", ".", ".."} & set(parts) or not known:
                    raise ProtocolError(
                        f"An upload holds the path {entry.filename[:200]!r}, which is in no module."
                    )
                if entry.compress_type != zipfile.ZIP_STORED:
                    raise ProtocolError("An upload's files must be stored, and not compressed.")
                runs = entry.is_dir() or entry.external_attr >> 16 & 0o100
                os.chmod(archive.extract(entry, folder), 0o700 if runs else 0o600)
    except (zipfile.BadZipFile, ValueError, RuntimeError, EOFError, NotImplementedError) as error:
        raise ProtocolError(f"An upload is not a usable zip archive ({type(error).__name__}).") from None
