"""An archive of the user's code: kept on this machine between runs, and sent to each farm that lacks it."""

import base64
import contextlib
import hashlib
import os
import secrets
import shutil
import threading
import weakref
from pathlib import Path
from typing import IO, Any

from farm_client.protocol.errors import UnknownEnv

_CHUNK_BYTES = 4 << 20
_CHUNK_SECONDS = 120.0
_KEPT_ARCHIVES = 8


class Archive:
    """It stays open, so a lease can send the very same code however the files or the cache have changed."""

    def __init__(self, file: IO[bytes], digest: str) -> None:
        self.digest = digest
        self._file, self._lock = file, threading.Lock()
        self._sending: dict[tuple[str, int], threading.Lock] = {}
        weakref.finalize(self, file.close)

    @classmethod
    def of(cls, file: IO[bytes]) -> "Archive":
        digest = hashlib.sha256()
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
        return cls(file, digest.hexdigest())

    @classmethod
    def cached(cls, *, signature: str = "*", digest: str = "*") -> "Archive | None":
        """By the `signature` of the files that it was made from, or by its digest."""
        with contextlib.suppress(OSError, RuntimeError):
            for path in _cache().glob(f"{signature}-{digest}.zip"):
                os.utime(path)
                return cls(open(path, "rb"), path.stem.partition("-")[2])
        return None

    def cache(self, signature: str) -> None:
        """It only saves the next run some time, so a home that cannot be written to is no error."""
        with contextlib.suppress(OSError, RuntimeError):
            (folder := _cache()).mkdir(0o700, parents=True, exist_ok=True)
            temporary = folder / f"{secrets.token_hex(8)}.tmp"
            with open(temporary, "wb") as copy, self._lock:
                self._file.seek(0)
                shutil.copyfileobj(self._file, copy)
                copy.flush()
                os.fsync(copy.fileno())  # its name vouches for its content
            temporary.replace(folder / f"{signature}-{self.digest}.zip")
            for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-_KEPT_ARCHIVES]:
                old.unlink()

    def send(self, farm: Any) -> None:
        """Of the leases that ask at once, one sends it, and the others then find it there."""
        with self._sending.setdefault(farm.location, threading.Lock()):
            self._send(farm)

    def _send(self, farm: Any) -> None:
        with self._lock:
            size = self._file.seek(0, os.SEEK_END)
        upload = {"digest": self.digest, "size": size, "key": secrets.token_hex(16)}
        offset, chunk = 0, b""
        while True:
            data = base64.b64encode(chunk).decode()
            if (offset := farm.call("upload", _CHUNK_SECONDS, **upload, offset=offset, data=data)) == size:
                return
            with self._lock:
                self._file.seek(offset)
                chunk = self._file.read(_CHUNK_BYTES)


def find(digest: str, likely: Archive | None) -> Archive:
    if archive := likely if likely and likely.digest == digest else Archive.cached(digest=digest):
        return archive
    raise UnknownEnv(
        "The env was made with py_modules in another process, and neither this farm nor this machine has "
        "that version of the code any more. Make the env anew."
    )


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envfarm" / "py_modules"
