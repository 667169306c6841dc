"""Lists and reads the files that a worker's envs have written under `fetch_to`. It follows no link."""

from __future__ import annotations

import base64
import contextlib
import os
import socket
import stat
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from farm.daemon.processes.process import Process
from farm.worker.process import folder_store
from farm.worker.process.control_socket import Command
from farm.worker.process.state_paths import StatePaths
from farm_client.protocol import files, limits
from farm_client.protocol.files import Listing, Part

_FLUSH_SECONDS = 10.0
_LISTING_BYTES = limits.CALL_BYTES // 2
_SETTLED_NS = 100_000_000  # a file that has just changed may do so again within one tick of its clock
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def flush(worker: Process) -> None:
    """Has the worker write out its envs' buffers, unless it is in a call."""
    ours, theirs = socket.socketpair()
    with ours, contextlib.suppress(OSError):
        with theirs:
            sent = not worker.status.deadline and worker.send(Command("flush", ""), theirs)
        ours.settimeout(_FLUSH_SECONDS)
        if sent:
            ours.recv(1)


class WorkerFiles:
    """A context manager. The files may move from the live worker to the store's own keeping at any time."""

    def __init__(self, worker: Path, name: str) -> None:
        self.state: files.State = "absent"
        self._root = -1
        self._kept = kept = folder_store.kept_files(worker, name)
        self._state_paths = StatePaths.above(worker)
        places: tuple[tuple[files.State, Path | None], ...]
        places = ("ended", kept), ("live", folder_store.live_files(worker, name)), ("ended", kept)
        for state, path in places:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                if path and self._root < 0:
                    self._root, self.state = os.open(path, _FLAGS | os.O_DIRECTORY), state
        with contextlib.suppress(OSError):
            os.utime(kept, follow_symlinks=False)  # so that they stay while they are being fetched

    def __enter__(self) -> WorkerFiles:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._root >= 0:
            os.close(self._root)

    def listing(self) -> Listing:
        found, size, settled = [], 0, time.time_ns() - _SETTLED_NS
        for path, facts in self._walk():
            found.append((text := files.quoted(path), facts))
            if (size := size + len(text) + 60) > _LISTING_BYTES or len(found) > limits.FETCH_FILES:
                break
        complete = size <= _LISTING_BYTES and len(found) <= limits.FETCH_FILES
        names = Counter(facts.st_ino for _, facts in found)
        entries = [
            (path, facts.st_size, facts.st_ctime_ns * (facts.st_ctime_ns < settled))
            for path, facts in found[: limits.FETCH_FILES]
            if names[facts.st_ino] == facts.st_nlink  # or it is a hard link to a file outside
        ]
        return Listing(self.state, entries, complete)

    def read(self, parts: Sequence[Part]) -> list[str | None]:
        """In base64. None for a file that is gone."""
        limits.check("The size of a read", sum(part[2] for part in parts), files.READ_BYTES, "Ask for less.")
        return [
            None if fd is None else base64.b64encode(os.pread(fd, size, offset)).decode()
            for fd, offset, size in self._opened(parts)
        ]

    def checksums(self, parts: Sequence[Part]) -> list[int | None]:
        limits.check("The size to check", sum(part[2] for part in parts), files.CHECK_BYTES, "Ask for less.")
        return [
            None if fd is None else zlib.crc32(os.pread(fd, size, offset))
            for fd, offset, size in self._opened(parts)
        ]

    def drop(self) -> None:
        with contextlib.suppress(OSError):
            folder_store.throw_away(self._state_paths, self._kept)

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        walk = os.fwalk(dir_fd=self._root) if self._root >= 0 else ()
        with contextlib.suppress(RecursionError):
            for parent, _, names, fd in walk:
                for name in names if parent != "." else ():  # what lies above the envs' folders is outside
                    with contextlib.suppress(OSError):
                        if stat.S_ISREG((facts := os.lstat(name, dir_fd=fd)).st_mode):
                            yield f"{parent[2:]}/{name}", facts

    def _opened(self, parts: Sequence[Part]) -> Iterator[tuple[int | None, int, int]]:
        listed: set[str] | None = None
        for path, offset, size in parts:
            with contextlib.ExitStack() as stack:
                fd, readable = self._root, False
                with contextlib.suppress(OSError):
                    for name in files.names_in(path):
                        stack.callback(os.close, fd := os.open(name, _FLAGS, dir_fd=fd))
                    readable = stat.S_ISREG((facts := os.fstat(fd)).st_mode)
                if readable and facts.st_nlink > 1:
                    listed = {one[0] for one in self.listing().entries} if listed is None else listed
                    readable = path in listed
                yield fd if readable else None, offset, size
