"""What a process has open in its temporary folder. A copy must turn all of it to its own files."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import mmap
import os
import shutil
import stat
import struct
import sys
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from farm.worker.guest import places
from farm.worker.process import proc
from farm.worker.process.forkable import DELETED, Unforkable, put

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_PATH
_MAP_FIXED = 0x10
_SQLITE_HEADER, _SQLITE_FILE_POINTER = b"SQLite format 3\0", 7
# The start of its `unixFile`. The third pointer leads to the device and inode that the file had.
_SQLITE_FILE = struct.Struct("PPPi")
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes, _mmap.restype = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long], ctypes.c_size_t


class _File(NamedTuple):
    fd: int
    path: str  # for one that has no name, where a copy finds its contents
    is_nameless: bool
    flags: int
    offset: int
    locks: list[list[str]]  # as /proc lists them


class Handles:
    def __init__(self, folder: str, fds: Collection[int]) -> None:
        """`fds` are those that lead into the folder. Raises `Unforkable`."""
        self._files = [_describe(fd, folder) for fd in fds]
        self._mappings = [*_shared_mappings(folder)] if os.listdir(folder) else []
        cwd = places.working_folder()
        self._cwd = cwd if f"{cwd}/".startswith(f"{folder}/") and os.path.isdir(cwd) else None
        editable = [one for one in self._files if one.flags & os.O_RDWR and not one.is_nameless]
        self._databases = dict(_databases({one.fd for one in editable})) if editable else {}
        known = {one.path for one in editable if one.fd in self._databases}  # SQLite parks spare descriptors
        for one in editable:
            if one.path not in known and os.pread(one.fd, 16, 0) == _SQLITE_HEADER:
                raise Unforkable(f"a database that is open, but not through sqlite3 ({one.path})")

    def save_nameless(self, store: str) -> None:
        for one in self._files:
            if one.is_nameless:
                shutil.copyfile(f"/proc/self/fd/{one.fd}", os.path.join(store, os.path.basename(one.path)))

    def close_files(self) -> None:
        """In the snapshot, which would keep the original's locks, and the room of its removed files."""
        for one in self._files:
            put(os.open(os.devnull, os.O_RDONLY), one.fd)

    def reopen(self) -> None:
        """In a copy, once the paths lead to its own files."""
        if self._cwd:
            os.chdir(self._cwd)
        for one in self._files:
            put(os.open(one.path, one.flags), one.fd)
            if one.offset:
                os.lseek(one.fd, one.offset, os.SEEK_SET)
        for path in {one.path for one in self._files if one.is_nameless}:
            os.remove(path)
        for start, end, rights, offset, path in self._mappings:
            with open(path, "r+b" if rights & mmap.PROT_WRITE else "rb") as file:
                flags = mmap.MAP_SHARED | _MAP_FIXED
                if _mmap(start, end - start, rights, flags, file.fileno(), offset) != start:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        for fd, inode in self._databases.items():  # or SQLite takes the file for moved, and will not write
            inode[:] = os.fstat(fd).st_dev, os.fstat(fd).st_ino
        for one in self._files:  # last, since closing any descriptor of a file ends the process's locks on it
            for lock in one.locks:
                _lock(one.fd, *lock)


def _describe(fd: int, folder: str) -> _File:
    path, facts = os.readlink(f"/proc/self/fd/{fd}"), os.fstat(fd)
    (_, offset), *rows = map(str.split, proc.read(f"self/fdinfo/{fd}").decode().splitlines())
    if stat.S_ISDIR(facts.st_mode) and (int(offset) or path.endswith(DELETED)):
        raise Unforkable(f"a listing of {path} that is under way")
    if is_nameless := path.endswith(DELETED):
        path = os.path.join(os.path.dirname(folder), f"nameless-{facts.st_ino}")
    locks = [[row[2], row[4], *row[-2:]] for row in rows if row[0] == "lock:"]
    return _File(fd, path, is_nameless, fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS, int(offset), locks)


def _lock(fd: int, kind: str, access: str, first: str, last: str) -> None:
    if kind == "FLOCK":
        fcntl.flock(fd, (fcntl.LOCK_EX if access == "WRITE" else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        return
    length = 0 if last == "EOF" else int(last) - int(first) + 1
    lock = struct.pack(
        "hhqqi4x", fcntl.F_WRLCK if access == "WRITE" else fcntl.F_RDLCK, 0, int(first), length, 0
    )
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK if kind == "OFDLCK" else fcntl.F_SETLK, lock)


def _shared_mappings(folder: str) -> Iterator[tuple[int, int, int, int, str]]:
    for line in os.fsdecode(proc.read("self/maps")).splitlines():
        if f" {folder}/" in line and not line.endswith(DELETED):
            span, letters, offset, _, _, path = line.split(None, 5)
            if letters.endswith("s"):
                start, end = (int(bound, 16) for bound in span.split("-"))
                rights = sum(1 << at for at, letter in enumerate(letters[:3]) if letter != "-")
                yield start, end, rights, int(offset, 16), path


def _databases(fds: Collection[int]) -> Iterator[tuple[int, Any]]:
    """For each of those that sqlite3 has open, where SQLite remembers which file that is."""
    if not (module := sys.modules.get("_sqlite3")):
        return
    library = ctypes.CDLL(getattr(module, "__file__", None))
    for connection in (one for one in gc.get_objects() if issubclass(type(one), module.Connection)):
        handle = ctypes.c_void_p.from_address(id(connection) + object.__basicsize__)  # its first field
        with contextlib.suppress(AttributeError):  # a build that hides these functions
            for name in _schemas(library, handle) if handle else ():
                file = ctypes.c_void_p()
                library.sqlite3_file_control(handle, name, _SQLITE_FILE_POINTER, ctypes.byref(file))
                methods, _, inode, fd = _SQLITE_FILE.unpack(ctypes.string_at(file, _SQLITE_FILE.size))
                if methods and fd in fds and inode:
                    identity, facts = (ctypes.c_uint64 * 2).from_address(inode), os.fstat(fd)
                    if identity[:] == [facts.st_dev, facts.st_ino]:
                        yield fd, identity


def _schemas(library: Any, handle: ctypes.c_void_p) -> Iterator[bytes]:
    """The names of a connection's databases that are files."""
    library.sqlite3_db_filename.restype = ctypes.c_char_p
    name, number = b"main", 0
    while name:
        if library.sqlite3_db_filename(handle, name):
            yield name
        library.sqlite3_db_name.restype = ctypes.c_char_p  # since SQLite 3.39
        name = library.sqlite3_db_name(handle, number := number + 1)
