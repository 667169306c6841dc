"""An audit hook that follows what envs do outside their process, since no copy of the process holds that.

An env has outside state if it reads a file that it also writes, keeps a temporary folder or, once built,
starts a program or connects somewhere. Such an env is not forked. But it may first show that state when it
has been copied already, or in a replay. The hook then refuses the act before it can change what is shared.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import hashlib
import os
import sys
import threading
import urllib.parse
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from farm.worker.process import places
from farm_client.protocol.errors import CannotSnapshot

FORKABLE, REPLAYABLE = "farm_forkable", "farm_replayable"
_MOST_FILES = 20_000  # that are remembered; a data set may have millions
_UNDO_BYTES = 16 << 20
_STAMP_SLOTS, _NO_STAMP = 1 << 16, bytes(8)
_SQLITE_DELETE, _SQLITE_EDITS, _SQLITE_DENY = 9, (9, 18, 23), 1
_REPEATS = "a replay would do that a second time"


class Role(enum.Enum):
    """Each value says why the process may not touch outside state that is not its own."""

    ORIGINAL = ""
    FORK = "it is a fork, and shares that with its original"
    REBUILT = "it is a copy, and must not write where its original does"
    DRAWING = "it is only being drawn for an onlooker"


class Envs(Protocol):
    """What the hook asks of the worker's envs, and tells them."""

    @property
    def replaying(self) -> bool: ...

    @property
    def outdate_snapshots(self) -> Callable[[str], None]: ...

    def vouch(self, word: str) -> bool: ...

    def refuse(self, error: CannotSnapshot) -> None:
        """The env may catch the error, so the holder is told as well."""


@dataclass(slots=True)
class _File:
    read: bool = False
    written_after: int | None = None  # how many snapshots had been taken at its last write
    replaced: bool = False  # and not only appended to
    renewed: bool = False  # it holds nothing from before this worker
    spoiled: str = ""  # why it does not hold what the env has written
    stamp: bytes = _NO_STAMP  # of the last write that this process knows of
    undo: tuple[Callable[[], object], bytes] | None = None  # for a doubtful write, with the earlier stamp


class _Stamps:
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

    def _slot(self, path: str) -> tuple[bytes, int]:
        key = hashlib.blake2b(os.fsencode(path), digest_size=8).digest()
        return key, 16 * (int.from_bytes(key, "little") % _STAMP_SLOTS)


class Watch:
    def __init__(self, envs: Envs) -> None:
        self.role = Role.ORIGINAL
        self.built = False  # a constructor may download or compile what it needs
        self.given = b""  # the envs' arguments
        self._database: str | None = None  # the one that is being opened
        self._envs = envs
        self._stamps: _Stamps | None = None
        self._busy = threading.local()
        self._settled: set[tuple[Any, ...]] = set()  # opens that would tell nothing new
        self.forget()

    def before_building(self, given: bytes) -> None:
        self.given = given

    def after_building(self) -> None:
        self.built = True

    def become_rebuilt(self) -> None:
        self.role = Role.REBUILT

    def forget(self) -> None:
        """The envs have been closed."""
        self.built = False
        self._files: dict[str, _File] = {}
        self._state: dict[str, str] = {}  # by path or server: what the env does there
        self._made: set[str] = set()  # folders
        self._own: dict[str, bool] = {}  # paths that no other env would choose, and whether tempfile did
        self._prune_at = 0
        self._inherited: dict[str, bool] = {}  # those of a fork's original
        self._servers: dict[str, bool] = {}  # and whether a constructor or a reset has connected
        self._new: set[str] = set()  # those of our own that are in no snapshot
        self._snapshots = self._outdated_after = 0
        self._settled.clear()

    def install(self) -> None:
        on, settled, run = self._on_path, self._settled, self._run
        remove, replace, look, choose = map(on, (self._remove, self._replace, self._list, self._choose))

        def rename(old: object, new: object, old_at: int, new_at: int) -> None:
            replace(new, new_at)
            remove(old, old_at)

        handlers: dict[str, Callable[..., object]] = {
            "open": self._open,
            "os.chdir": lambda _: settled.clear(),
            "os.mkdir": lambda path, _, at: on(self._make)(path, at),
            "os.rename": rename,
            "os.truncate": lambda path, _: replace(path),
            "sqlite3.connect": self._open_database,
            "sqlite3.connect/handle": self._follow_database,
            **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), remove),
            **dict.fromkeys(("os.link", "os.symlink"), lambda _, new, *at: replace(new, at[-1])),
            **dict.fromkeys(("os.listdir", "os.scandir"), look),
            **dict.fromkeys(("tempfile.mkdtemp", "tempfile.mkstemp"), choose),
            **dict.fromkeys(("subprocess.Popen", "os.system", "os.posix_spawn"), self._start),
            **dict.fromkeys(("socket.connect", "socket.sendto"), self._connect),
        }

        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event in handlers and not (event == "open" and type(args[0]) is str and args in settled):
                run(handlers[event], *args)

        sys.addaudithook(hook)

    # Around a snapshot

    def state(self) -> str | None:
        """What the env does that makes a fork wrong, if anything."""
        self._prune()
        for folder in filter(os.path.isdir, [path for path, temporary in self._own.items() if temporary]):
            inside = [file for path, file in self._files.items() if path.startswith(folder + os.sep)]
            if not inside or any(file.replaced for file in inside):  # else it holds only logs
                return f"keeps the temporary folder {folder}"
        return next(iter(self._state.values()), None)

    def fixed_place(self, *, connected: bool) -> str | None:
        """Where a new env with the same history would write too. `connected`: a socket is open."""
        self._prune()
        for path, file in [*self._files.items()]:
            kept = path in self._state or (file.replaced and os.path.exists(path))
            if kept and not self._is_own(path):
                return f"writes to {path}"
        return self._fixed_server(connected)

    def repeated(self, *, connected: bool) -> str | None:
        """Where a replay may have made an edit for the second time, with no way for us to tell."""
        if self._is_vouched(REPLAYABLE):
            return None
        for path in self._state.keys() & self._files.keys():
            if not (self._files[path].renewed or self._is_own(path)):
                return f"writes to {path}"
        return self._fixed_server(connected)

    def _fixed_server(self, connected: bool) -> str | None:
        for name in () if self._is_vouched(REPLAYABLE) else self._servers:
            if (connected or name in self._state) and places.is_foreign_server(name):
                return f"connects to {name}"
        return None

    def descriptors(self) -> set[int]:
        return {self._stamps.fd} if self._stamps else set()

    def before_fork(self) -> None:
        self._stamps = self._stamps or _Stamps()
        self._snapshots += 1
        self._new.clear()
        self._settled.clear()

    def become(self, role: Role, logs: Collection[str] = ()) -> None:
        """In a fork. `logs` are open for writing, which the hook cannot see."""
        self.role, self._inherited, self._own = role, self._inherited | self._own, {}
        self._settled.clear()
        for path, file in self._files.items():
            file.undo = None
            if path in logs and self._stamps:
                file.spoiled = "its original and its copies all write to it"
                self._stamps.put(path, os.urandom(8))

    # Files

    def _run(self, handler: Callable[..., object], *args: Any) -> None:
        if not vars(self._busy):  # the handlers open files too
            self._busy.now = True
            try:
                handler(*args)
            finally:
                del self._busy.now

    def _on_path(self, handler: Callable[[str], None]) -> Callable[..., None]:
        def handle(name: object, at: int | None = None) -> None:
            if at in (None, -1) and (path := _path(name)) and not places.is_housekeeping(path):
                handler(path)

        return handle

    def _open(self, name: object, mode: str | None, flags: int) -> None:
        writes, appends = flags & os.O_ACCMODE != os.O_RDONLY, flags & os.O_APPEND
        if (path := _path(name)) and not os.path.isdir(path):
            if places.is_housekeeping(path) if writes else not os.path.exists(path):
                return
            # Pillow and zipfile open with "w+" what they only write.
            if flags & os.O_ACCMODE != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL):
                self._read(path)
            if writes:
                self._write(path, replaces=not appends, clears=bool(flags & os.O_TRUNC))
        if self.built and (appends or not (path and self._stamps)) and type(name) is str:
            if len(self._settled) > _MOST_FILES:
                self._settled.clear()
            self._settled.add((name, mode, flags))

    def _file(self, path: str) -> _File:
        if path not in self._files and len(self._files) >= _MOST_FILES:
            self._prune()
            dull = [old for old in self._files if old not in self._state]
            for old in sorted(dull, key=lambda old: self._files[old].replaced)[: _MOST_FILES // 2]:
                del self._files[old]
        return self._files.setdefault(path, _File())

    def _read(self, path: str) -> None:
        file, act = self._file(path), f"reads back {path}"
        self._check_stamp(path, file)
        file.read = True
        if file.undo and (self.role.value or self._envs.replaying) and not self._is_vouched():
            self._undo(path, file)
            self._refuse(act, self.role.value or _REPEATS)
        if file.spoiled and not self._is_vouched():
            self._refuse(act, file.spoiled)
        if file.written_after is not None:
            self._note(path, act, edited=file.written_after == self._snapshots)

    def _replace(self, path: str) -> None:
        self._write(path, replaces=True, clears=True)

    def _write(self, path: str, *, replaces: bool, clears: bool) -> None:
        file, exists = self._file(path), os.path.lexists(path)
        if not exists and places.is_unique(os.path.basename(path), self.given):
            self._choose(path, temporary=False)
        self._check_stamp(path, file)
        renews = not exists or (clears and not file.read)
        repeats = self._envs.replaying and not (renews or file.renewed or self._is_vouched(REPLAYABLE))
        shares = self.role.value and not self._is_own(path)
        if (shares or repeats) and not self._is_vouched():
            overwrites = self.role is Role.REBUILT and replaces and exists and not file.renewed
            if shares and (file.read or overwrites or self.role is Role.DRAWING):
                self._refuse(f"writes to {path}", self.role.value)
            if repeats and file.read:
                self._refuse(f"edits {path}", _REPEATS, REPLAYABLE)
            if repeats:
                file.spoiled = "a replay has appended the same to it twice"
            if not file.undo:
                file.undo = _undoing(path), file.stamp
        if renews:
            file.renewed, file.spoiled = True, ""
        file.written_after, file.replaced = self._snapshots, file.replaced or replaces
        if self._stamps:
            file.stamp = os.urandom(8)
            self._stamps.put(path, file.stamp)
        if file.read:
            self._note(path, f"reads back {path}", edited=True)

    def _check_stamp(self, path: str, file: _File) -> None:
        stamp = self._stamps and self._stamps.get(path)
        if stamp and stamp != file.stamp:
            file.spoiled = "another env that was forked from the same state has changed it"

    def _undo(self, path: str, file: _File) -> None:
        """It had looked like a log. Others' later writes are not ours to take back."""
        assert file.undo
        (put_back, stamp), file.undo = file.undo, None
        if not self._stamps or self._stamps.get(path) == file.stamp:
            with contextlib.suppress(OSError):
                put_back()
                if self._stamps:
                    self._stamps.put(path, stamp)
                file.stamp = stamp
        file.spoiled = self.role.value

    def _remove(self, path: str) -> None:
        self._settled.clear()
        theirs = path in self._made or any(one in self._inherited for one in places.with_parents(path))
        if self.role.value and theirs and not self._is_own(path) and not self._is_vouched():
            raise CannotSnapshot(f"it may not remove {path}: {self.role.value}.")
        if os.path.isdir(path):
            if self.role is Role.REBUILT and not self._is_own(path):
                self._refuse(f"removes {path}", self.role.value)
        elif os.path.lexists(path):
            self._replace(path)

    def _make(self, path: str) -> None:
        if not os.path.lexists(path):
            self._made.add(path)
            if places.is_unique(os.path.basename(path), self.given):
                self._choose(path, temporary=False)

    def _choose(self, path: str, *, temporary: bool = True) -> None:
        if path not in self._own:
            if len(self._own) >= self._prune_at:
                self._prune()
            self._own[path] = temporary
            self._new.add(path)

    def _list(self, folder: str) -> None:
        if folder in self._made:
            for path in [path for path in self._files if os.path.dirname(path) == folder]:
                self._read(path)

    def _is_own(self, path: str) -> bool:
        by_slot = self.role in (Role.ORIGINAL, Role.REBUILT) and places.is_of_slot(path, self.given)
        return by_slot or any(one in self._own for one in places.with_parents(path))

    def _prune(self) -> None:
        """A scratch file or folder with a name of its own is no state once it has gone."""
        gone = {path for path in self._own if not os.path.lexists(path)}
        if gone:
            for path in [path for path in self._files if not gone.isdisjoint(places.with_parents(path))]:
                del self._files[path]
                self._state.pop(path, None)
            self._made = {path for path in self._made if gone.isdisjoint(places.with_parents(path))}
            self._own = {path: temporary for path, temporary in self._own.items() if path not in gone}
            self._new -= gone
            self._settled.clear()
        self._prune_at = 2 * len(self._own) + 256

    # SQLite, which opens its files unseen

    def _open_database(self, name: Any) -> None:
        text = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""
        if text.startswith("file:"):
            text = "" if "mode=memory" in text else urllib.parse.unquote(urllib.parse.urlparse(text).path)
        self._database = None if text in ("", ":memory:") else _path(text)
        if self._database and places.is_housekeeping(self._database):
            self._database = None
        if self._database:
            if not os.path.exists(self._database):
                self._replace(self._database)
            self._read(self._database)

    def _follow_database(self, connection: Any) -> None:
        """Only its statements tell a database that the env edits from one that it merely reads."""
        if not (path := self._database):
            return

        def authorize(action: int, table: str, column: str, database: str, trigger: str) -> int:
            try:
                if action in _SQLITE_EDITS and database != "temp":
                    self._run(self._edit_database, path, action == _SQLITE_DELETE, table)
            except CannotSnapshot:
                return _SQLITE_DENY
            return 0

        def once_connected(*_: object) -> None:  # a connection takes no calls during its own audit event
            sys.setprofile(None)
            with contextlib.suppress(Exception):
                connection.set_authorizer(authorize)

        if sys.getprofile():
            self._edit_database(path, False, "")
        else:
            sys.setprofile(once_connected)

    def _edit_database(self, path: str, deletes: bool, table: str) -> None:
        file = self._file(path)
        if deletes and (not self.built or places.is_in_reset()):
            file.renewed = True
        if not (self._envs.replaying and table == "sqlite_master"):  # CREATE TABLE IF NOT EXISTS
            self._write(path, replaces=True, clears=False)

    # Programs and servers

    def _start(self, program: Any, *_: object) -> None:
        if self.built and not places.is_housekeeping():
            act = f"starts a program ({os.fsdecode(program)[:200]})"
            if self.role in (Role.FORK, Role.DRAWING) and not self._is_vouched():
                self._refuse(act, self.role.value)
            self._note("", act, edited=True)

    def _connect(self, _: object, address: object) -> None:
        if places.is_housekeeping():
            return
        name = places.name_of_server(address)
        act = f"connects to {name}"
        # A constructor or a reset may clear what the server holds. A step that comes first cannot.
        clears = self._servers.get(name) or not self.built or places.is_in_reset()
        if self.built:
            if self.role in (Role.FORK, Role.DRAWING) and not self._is_vouched():
                self._refuse(act, self.role.value)
            doubtful = self.role is Role.REBUILT or (self._envs.replaying and not clears)
            doubtful = doubtful and name not in self._state and not self._is_vouched(REPLAYABLE)
            if doubtful and places.is_foreign_server(name):
                self._refuse(act, self.role.value or _REPEATS, REPLAYABLE)
            self._note(name, act, edited=True)
        self._servers[name] = clears

    # What follows

    def _note(self, place: str, act: str, *, edited: bool) -> None:
        self._state.setdefault(place, act)
        unseen = self._outdated_after < self._snapshots and self._new.isdisjoint(places.with_parents(place))
        if edited and unseen and self.role is not Role.DRAWING and not self._is_vouched():
            self._outdated_after = self._snapshots
            self._envs.outdate_snapshots(act)

    def _is_vouched(self, word: str = FORKABLE) -> bool:
        return self.role is not Role.DRAWING and (self._envs.vouch(FORKABLE) or self._envs.vouch(word))

    def _refuse(self, act: str, reason: str, word: str = FORKABLE) -> None:
        self._settled.clear()
        self._envs.refuse(error := CannotSnapshot(f"it {act}, but {reason}. {remedy(word)}"))
        raise error


def remedy(word: str) -> str:
    return (
        "Keep that state in memory, or under on_crash='replay' in a folder from the tempfile module. "
        f"If copies cannot disturb each other there, set {word} = True on the env."
    )


def _path(name: object) -> str | None:
    """None for what can hold no env's state."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    path = os.path.abspath(os.fsdecode(name))
    is_system = path.startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")
    return None if is_system or "/__pycache__" in path else path


def _undoing(path: str) -> Callable[[], object]:
    """What puts the file back as it is now, unless it is too large to keep."""
    with contextlib.suppress(OSError):
        if not os.path.lexists(path):
            return functools.partial(os.remove, path)
        if os.path.isfile(path) and os.path.getsize(path) <= _UNDO_BYTES:
            return functools.partial(Path(path).write_bytes, Path(path).read_bytes())
    return lambda: None
