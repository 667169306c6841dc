"""Judges what envs do outside their process, which no copy of the process holds. audit.py reports their acts.

An env has outside state if it reads a file or folder that it also writes, keeps a temporary folder or, once
built, starts a program or connects somewhere. Such an env is not forked. But it may first show that state
when it has been copied already, or in a replay. The act is then refused before it changes what is shared.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from farm.worker.process import helpers, places
from farm.worker.process.shared_files import NO_STAMP, Stamps, undoing
from farm_client.protocol.errors import CannotSnapshot

FORKABLE, REPLAYABLE = "farm_forkable", "farm_replayable"
_MOST_FILES = 20_000  # that are remembered; a data set may have millions
_REPEATS = "a replay would do that a second time"


class Role(enum.Enum):
    """Each value says why the process may not touch outside state that is not its own."""

    ORIGINAL = ""
    FORK = "it is a fork, and shares that with its original"
    REBUILT = "it is a copy, and must not write where its original does"
    DRAWING = "it is only being drawn for an onlooker"


class Envs(Protocol):
    """What the watch asks of the worker's envs, and tells them."""

    @property
    def replaying(self) -> bool: ...

    @property
    def is_recorded(self) -> bool: ...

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
    stamp: bytes = NO_STAMP  # of the last write that this process knows of
    undo: tuple[Callable[[], object], bytes] | None = None  # for a doubtful write, with the earlier stamp


class Watch:
    def __init__(self, envs: Envs) -> None:
        self.role = Role.ORIGINAL
        self.built = False  # a constructor may download or compile what it needs
        self.given = b""  # the envs' arguments and the working folder: no env has chosen a name in those
        self._envs = envs
        self._stamps: Stamps | None = None
        self.settled: set[tuple[Any, ...]] = set()  # opens that would tell nothing new
        self.forget()

    def before_building(self, given: bytes) -> None:
        self.given = given + os.fsencode(places.working_folder())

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
        self._last_written = ""  # since the last snapshot
        self._has_started = False  # a program, even in a constructor
        self._fixed_run: str | None = None  # the first program that may have written to a fixed place
        self._snapshots = self._outdated_after = 0
        self.settled.clear()

    # Around a snapshot

    def state(self) -> str | None:
        """What the env does that makes a fork wrong, if anything."""
        self._prune()
        for folder in filter(os.path.isdir, [path for path, temporary in self._own.items() if temporary]):
            inside = [file for path, file in self._files.items() if path.startswith(folder + os.sep)]
            if not inside or any(file.replaced for file in inside):  # else it holds only logs
                return f"keeps the temporary folder {folder}"
        return next(iter(self._state.values()), None)

    def has_own_place(self) -> bool:
        """It may be a log, or state that has not shown yet."""
        self._prune()
        return bool(self._own) and not self._is_vouched()

    def fixed_place(self, *, connected: bool) -> str | None:
        """Where a new env with the same history would write too. `connected`: a socket is open."""
        self._prune()
        for path, file in [*self._files.items()]:
            kept = path in self._state or (file.replaced and os.path.exists(path))
            if kept and not self._is_own(path):
                return f"writes to {path}"
        return self._fixed_server(connected) or self._fixed_program()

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
        self._stamps = self._stamps or Stamps()
        self._snapshots += 1
        self._new.clear()
        self._last_written = ""
        self.settled.clear()

    def become(self, role: Role, logs: Collection[str] = ()) -> None:
        """In a fork. `logs` are open for writing, which the hook cannot see."""
        self.role, self._inherited, self._own = role, self._inherited | self._own, {}
        self.settled.clear()
        for path, file in self._files.items():
            file.undo = None
            if path in logs and self._stamps:
                file.spoiled = "its original and its copies all write to it"
                self._stamps.renew(path)

    # Files

    def open(self, path: str | None, flags: int) -> bool:
        """Returns whether the same open would tell nothing new."""
        writes, appends = flags & os.O_ACCMODE != os.O_RDONLY, flags & os.O_APPEND
        if path and not os.path.isdir(path):
            if places.is_housekeeping(path) if writes else not os.path.exists(path):
                return False
            # Pillow and zipfile open with "w+" what they only write.
            if flags & os.O_ACCMODE != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL):
                self._read(path)
            if writes:
                self._write(path, replaces=not appends, clears=bool(flags & os.O_TRUNC))
        if len(self.settled) > _MOST_FILES:
            self.settled.clear()
        return self.built and bool(appends or not (path and self._stamps))

    def _file(self, path: str) -> _File:
        if path not in self._files and len(self._files) >= _MOST_FILES:
            self._prune()
            dull = [old for old in self._files if old not in self._state]
            for old in sorted(dull, key=lambda old: self._files[old].replaced)[: _MOST_FILES // 2]:
                del self._files[old]
        return self._files.setdefault(path, _File())

    def _read(self, path: str, verb: str = "reads back") -> None:
        file, act = self._file(path), f"{verb} {path}"
        self._check_stamp(path, file)
        file.read = True
        if file.undo and (self.role.value or self._envs.replaying) and not self._is_vouched():
            self._undo(path)
            self._undo(os.path.dirname(path))
            self._refuse(act, self.role.value or _REPEATS, path)
        if file.spoiled and not self._is_vouched():
            self._refuse(act, file.spoiled, path)
        if file.written_after is not None:
            self._note(path, act, edited=file.written_after == self._snapshots)

    def replace(self, path: str) -> None:
        self._write(path, replaces=True, clears=True)

    def _write(self, path: str, *, replaces: bool, clears: bool, is_new: bool = False) -> None:
        if not (exists := os.path.lexists(path) and not is_new):
            self._add(path)
        file, self._last_written = self._file(path), path
        self._check_stamp(path, file)
        renews = not exists or (clears and not file.read)
        repeats = self._envs.replaying and not (renews or file.renewed or self._is_vouched(REPLAYABLE))
        if (shares := self._shares(path)) or repeats:
            overwrites = self.role is Role.REBUILT and replaces and exists and not file.renewed
            if shares and (file.read or overwrites or self.role is Role.DRAWING):
                self._refuse(f"writes to {path}", self.role.value, path)
            if repeats and file.read:
                self._refuse(f"edits {path}", _REPEATS, path, REPLAYABLE)
            if repeats:
                file.spoiled = "a replay has appended the same to it twice"
            if not file.undo:
                file.undo = undoing(path), self._last_stamp(path)
        if renews:
            file.renewed, file.spoiled = True, ""
        file.written_after, file.replaced = self._snapshots, file.replaced or replaces
        file.stamp = self._stamp(path)
        if file.read:
            self._note(path, f"reads back {path}", edited=True)

    def _stamp(self, path: str) -> bytes:
        return self._stamps.renew(path) if self._stamps else NO_STAMP

    def _last_stamp(self, path: str) -> bytes:
        return (self._stamps and self._stamps.get(path)) or NO_STAMP

    def _check_stamp(self, path: str, file: _File) -> None:
        if self._last_stamp(path) not in (NO_STAMP, file.stamp):
            file.spoiled = "another env that was forked from the same state has changed it"

    def _undo(self, path: str) -> None:
        """It had looked like a log. Others' later writes are not ours to take back."""
        if not ((file := self._files.get(path)) and file.undo):
            return
        (put_back, stamp), file.undo = file.undo, None
        if self._last_stamp(path) == file.stamp:
            with contextlib.suppress(OSError):
                put_back()
                if self._stamps:
                    self._stamps.put(path, stamp)
                file.stamp = stamp
        file.spoiled = self.role.value

    def remove(self, path: str) -> None:
        self.settled.clear()
        theirs = path in self._made or any(one in self._inherited for one in places.with_parents(path))
        if theirs and self._shares(path):
            raise CannotSnapshot(
                f"it may not remove {path}: {self.role.value}. {self.remedy(FORKABLE, path)}"
            )
        if os.path.isdir(path):
            if self.role is Role.REBUILT and not self._is_own(path):
                self._refuse(f"removes {path}", self.role.value)
            self.touch(path)
        elif os.path.lexists(path):
            self.touch(path)
            self.replace(path)

    # Folders. Each counts as a file that holds the names of its entries.

    def list_folder(self, folder: str) -> None:
        if self.built:
            self._read(folder, "lists")

    def make(self, path: str) -> None:
        if not os.path.lexists(path):
            self._add(path)
            self._made.add(path)
            folder = self._files[path] = _File(renewed=True)
            self._last_written, folder.stamp = path, self._stamp(path)
            if self._shares(path):
                folder.undo = functools.partial(os.rmdir, path), NO_STAMP

    def _add(self, path: str) -> None:
        if places.is_unique(os.path.basename(path), self.given):
            self.choose(path, temporary=False)
        self.touch(path)

    def touch(self, path: str) -> None:
        """A listing of its folder will now differ."""
        if not self.built or self._own.get(path):
            return
        folder = self._file(parent := os.path.dirname(path))
        self._check_stamp(parent, folder)
        if self._shares(parent):
            if folder.read:
                self._refuse(f"changes {path}", self.role.value, parent)
            if not folder.undo and os.path.isdir(parent):
                put_back = functools.partial(self._put_back_entries, parent, set(os.listdir(parent)))
                folder.undo = put_back, self._last_stamp(parent)
        folder.written_after, folder.stamp = self._snapshots, self._stamp(parent)
        if folder.read:
            self._note(parent, f"lists {parent}", edited=True)

    def _put_back_entries(self, folder: str, names: set[str]) -> None:
        for name in names.symmetric_difference(os.listdir(folder)):
            self._undo(os.path.join(folder, name))
        if names != set(os.listdir(folder)):
            raise OSError

    def change_access(self, path: str) -> None:
        """It is state at once, since `os.stat` reads it unseen. But it may be a part of making a file."""
        if self.built and path != self._last_written:
            act = f"changes the permissions of {path}"
            if self._shares(path):
                self._refuse(act, self.role.value, path)
            self._file(path)
            self._note(path, act, edited=True)

    # Paths that no other env would choose

    def choose(self, path: str, *, temporary: bool = True) -> None:
        if path not in self._own:
            if len(self._own) >= self._prune_at:
                self._prune()
            self._own[path] = temporary
            self._new.add(path)

    def _shares(self, path: str) -> bool:
        """Whether this is a copy, and others have that path too."""
        return bool(self.role.value) and not self._is_own(path) and not self._is_vouched()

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
            self.settled.clear()
        self._prune_at = 2 * len(self._own) + 256

    # SQLite

    def open_database(self, path: str) -> None:
        # An attached one is empty and exists already.
        if not os.path.exists(path) or not (path in self._files or os.path.getsize(path)):
            self._write(path, replaces=True, clears=True, is_new=True)
        self._read(path)

    def edit_database(self, path: str, deletes: bool, is_schema: bool) -> None:
        file = self._file(path)
        if deletes and (not self.built or places.is_in_reset()):
            file.renewed = True
        if not (self._envs.replaying and is_schema):  # CREATE TABLE IF NOT EXISTS
            self._write(path, replaces=True, clears=False)

    # Programs and servers

    def start(self, arguments: Sequence[Any], folder: str | None = None) -> None:
        """No `arguments` for a program in a terminal, which chooses them after its fork."""
        helpers.OF_PROCESS.expect()
        if places.is_housekeeping():
            return
        self._has_started = True
        if not self.built:
            return
        words = [os.fsdecode(one) for one in arguments]
        act = f"starts a program ({words[0][:200] if words else 'in a terminal'})"
        if self.role in (Role.FORK, Role.DRAWING) and not self._is_vouched():
            self._refuse(act, self.role.value, folder or "")
        if words and not self._fixed_run and (run := self._run_at_fixed_place(words, folder)):
            if self.role is Role.REBUILT and not self._is_vouched(REPLAYABLE):
                self._refuse(run, self.role.value, word=REPLAYABLE)
            self._fixed_run = run
        self._note("", act, edited=True)

    def _run_at_fixed_place(self, words: Sequence[str], folder: str | None) -> str | None:
        """What a program writes is unseen, so it must run in a place of the env's own, or be given one."""
        if self._is_own(os.path.join(cwd := folder or places.working_folder(), "")):
            return None
        command = " ".join(words).strip()
        paths = [] if folder else places.paths_in(command)
        for path in paths:
            if not os.path.lexists(path) and places.is_unique(os.path.basename(path), self.given):
                self.choose(path, temporary=False)
        own = {one for path in paths for one in places.with_parents(path) if one in self._own}
        folders = [*filter(os.path.isdir, paths)]
        # A scratch file does not make up for a fixed folder, as in "git -C /repo apply /tmp/tmp1a2b".
        if any(map(self._is_own, folders)) or (own and not (folders and all(map(os.path.isfile, own)))):
            return None
        return f"runs `{command[:200]}` in {cwd}"

    def _fixed_program(self) -> str | None:
        if not self._has_started or self._is_vouched(REPLAYABLE):
            return None
        running = (self._run_at_fixed_place(*one) for one in places.running_tools())
        return self._fixed_run or next(filter(None, running), None)

    def connect(self, address: object) -> None:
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
                self._refuse(act, self.role.value or _REPEATS, word=REPLAYABLE)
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

    def _refuse(self, act: str, reason: str, place: str = "", word: str = FORKABLE) -> None:
        self.settled.clear()
        self._envs.refuse(error := CannotSnapshot(f"it {act}, but {reason}. {self.remedy(word, place)}"))
        raise error

    def remedy(self, word: str, place: str = "") -> str:
        """It names nothing that is in use already."""
        replays = self._envs.is_recorded or self.role is Role.REBUILT
        if any(one in self._own or one in self._inherited for one in places.with_parents(place)):
            other = "use it in reset already" if replays else "make the env with on_crash='replay'"
            other += ", so that copies are rebuilt from their history"
        else:
            other = "in a folder from the tempfile module" + ("" if replays else " under on_crash='replay'")
        return (
            f"Keep that state in memory, or {other}. "
            f"If copies cannot disturb each other there, set {word} = True on the env."
        )
