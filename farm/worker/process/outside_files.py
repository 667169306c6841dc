"""Follows what envs do to files and folders beyond their temporary folder. See outside_state.py."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from farm.worker.guest import places
from farm.worker.process import forkable, proc
from farm.worker.process.judge import FORKABLE, REPEATS, REPLAYABLE, Judge, Role
from farm.worker.process.logs import Logs
from farm.worker.process.shared_files import NO_STAMP, Stamps, undoing
from farm_client.protocol.errors import CannotSnapshot

_MOST_FILES = 20_000  # that are remembered; a data set may have millions
_CHANGED_BY_FORK = "another env that was forked from the same state has changed it"


@dataclass(slots=True)
class _File:
    read: bool = False
    written_after: int | None = None  # how many snapshots had been taken at its last write
    replaced: bool = False  # and not only appended to
    renewed: bool = False  # it holds nothing from before this worker
    exists: bool | None = None  # as this process has left it
    is_database: bool = False
    mixed: bool = False  # another fork has written to it too
    spoiled: str = ""  # why it does not hold what the env has written
    stamp: bytes = NO_STAMP  # of the last write that this process knows of
    undo: tuple[Callable[[], object], bytes] | None = None  # for a doubtful write, with the earlier stamp


class Files:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._stamps: Stamps | None = None
        self.logs = Logs(self._is_logged_already)
        self.forget()

    def forget(self) -> None:
        self._files: dict[str, _File] = {}
        self._made: set[str] = set()  # folders
        self._last_written = ""  # since the last snapshot
        self._prune_at = 0
        self._built_at, self._written = 0, b""

    def before_building(self, *, takes_over: bool) -> None:
        self._built_at, self._written = time.time_ns(), _bytes_written()
        self.logs.begin(keep=takes_over)

    def after_building(self) -> None:
        for path in self.logs.put_back():
            file = self._file(path)
            file.renewed, file.spoiled = False, "it was taken for a log, and has an earlier worker's lines"

    # Around a snapshot, and a replay

    def kept_folder(self) -> str | None:
        """One that tempfile has made elsewhere, unless it holds only logs."""
        for folder in filter(
            os.path.isdir, [path for path, temporary in self._judge.own.items() if temporary]
        ):
            inside = [file for path, file in self._files.items() if path.startswith(folder + os.sep)]
            if not inside or any(file.replaced for file in inside):
                return folder
        return None

    def changed_unseen(self, named: Iterable[str]) -> list[str]:
        """Which of these files native code or a program has written. A folder that the env has made
        stands for its files. The signs: a new time, writes that the kernel has counted, and none seen there.
        """
        if _bytes_written() == self._written:
            return []
        paths = {os.path.abspath(path) for path in named}
        for folder in paths & self._made:
            with contextlib.suppress(OSError):
                paths.update(os.path.join(folder, name) for name in os.listdir(folder))
        paths -= {path for _, path in forkable.logs()}
        paths -= {path for path, file in self._files.items() if file.written_after is not None}
        outside = (path for path in paths if not (self._judge.is_inside(path) or places.is_system(path)))
        return sorted(path for path in outside if os.path.isfile(path) and _changed_at(path) > self._built_at)

    def fixed_place(self) -> str | None:
        """Where a new env with the same history would write too."""
        for path, file in [*self._files.items()]:
            kept = path in self._judge.noted or (file.replaced and os.path.exists(path))
            if kept and not self._judge.is_own(path):
                return path
        return None

    def held_open(self) -> str | None:
        """One with an earlier worker's edits, which the env can edit again with no further `open`."""
        known = ((path, self._files[path]) for path in self._judge.noted.keys() & self._files.keys())
        old = {path for path, file in known if not (file.renewed or file.is_database)}
        held = old and old & {path for _, path in forkable.editable_files()}
        return next((path for path in held if not self._judge.is_own(path)), None)

    def descriptors(self) -> set[int]:
        return {self._stamps.fd} if self._stamps else set()

    def before_fork(self) -> None:
        self._stamps = self._stamps or Stamps()
        self._last_written = ""

    def after_fork(self, logs: Collection[str]) -> None:
        """In a user's copy. `logs` are open for writing, which the hook cannot see."""
        self._written = _bytes_written()
        for path, file in self._files.items():
            file.undo = None
            if path in logs and self._stamps:
                file.spoiled = "its original and its copies all write to it"
                self._stamps.renew(path)

    def after_crash(self, logs: Collection[str]) -> None:
        """In a replay's copy. The dead worker has gone on writing since the snapshot."""
        for path in logs:
            self._file(path).written_after = self._judge.snapshots
        for file in self._files.values():
            file.renewed = False

    def _is_logged_already(self, path: str) -> bool:
        file = self._files.get(path)
        return bool(file and file.written_after is not None and not (file.renewed or file.read))

    # Paths that no other env would choose

    def choose(self, path: str, *, temporary: bool = True) -> None:
        if len(self._judge.own) >= self._prune_at:
            self.prune()
        self._judge.choose(path, temporary=temporary)

    def prune(self) -> None:
        """A scratch file or folder with a name of its own is no state once it has gone."""
        if gone := self._judge.drop_removed():
            for path in [path for path in self._files if not gone.isdisjoint(places.with_parents(path))]:
                del self._files[path]
                self._judge.noted.pop(path, None)
            self._made = {path for path in self._made if gone.isdisjoint(places.with_parents(path))}
        self._prune_at = 2 * len(self._judge.own) + 256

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
            if writes and flags & os.O_TRUNC and not self._judge.built:
                self.logs.before_truncating(path)
            elif self._judge.built:
                self.logs.before_reopening(path, appends=bool(appends))
            if writes:
                self._write(path, replaces=not appends, clears=bool(flags & os.O_TRUNC))
        if len(self._judge.settled) > _MOST_FILES:
            self._judge.settled.clear()
        return self._judge.built and bool(appends or not (path and self._stamps))

    def _file(self, path: str) -> _File:
        if path not in self._files and len(self._files) >= _MOST_FILES:
            self.prune()
            dull = [old for old in self._files if old not in self._judge.noted]
            for old in sorted(dull, key=lambda old: self._files[old].replaced)[: _MOST_FILES // 2]:
                del self._files[old]
        return self._files.setdefault(path, _File())

    def _read(self, path: str, verb: str = "reads back") -> None:
        file, act = self._file(path), f"{verb} {path}"
        self._check_stamp(path, file)
        file.read = True
        if (
            file.undo
            and (self._judge.role.value or self._judge.envs.replaying)
            and not self._judge.is_vouched()
        ):
            self._undo(path)
            self._undo(os.path.dirname(path))
            self._judge.refuse(act, self._judge.role.value or REPEATS, path)
        if file.spoiled and not self._judge.is_vouched():
            self._judge.refuse(act, file.spoiled, path)
        if file.written_after is not None:
            self._judge.note(path, act, edited=file.written_after == self._judge.snapshots)

    def replace(self, path: str) -> None:
        self._write(path, replaces=True, clears=True)

    def _write(self, path: str, *, replaces: bool, clears: bool, is_new: bool = False) -> None:
        if not (exists := os.path.lexists(path) and not is_new):
            self._add(path)
        if replaces and self._stamps:
            self._stamps.note_first(path, exists)
        file, self._last_written = self._file(path), path
        self._check_stamp(path, file)
        renews = not exists or (clears and not file.read)
        repeats = self._judge.envs.replaying and not (
            renews or file.renewed or self._judge.is_vouched(REPLAYABLE)
        )
        if (shares := self._judge.is_shared(path)) or repeats:
            overwrites = self._judge.role is Role.REBUILT and replaces and exists and not file.renewed
            if shares and (file.read or overwrites or self._judge.role is Role.DRAWING):
                self._judge.refuse(f"writes to {path}", self._judge.role.value, path)
            if repeats and file.read:
                self._judge.refuse(f"edits {path}", REPEATS, path, REPLAYABLE)
            if repeats:
                file.spoiled = "a replay has appended the same to it twice"
            if not file.undo:
                file.undo = undoing(path), self._last_stamp(path)
        if renews:
            file.renewed, file.spoiled, file.mixed = True, "", False
        file.written_after, file.replaced = self._judge.snapshots, file.replaced or replaces
        file.stamp, file.exists = self._stamp(path), True
        if file.read:
            self._judge.note(path, f"reads back {path}", edited=True)

    def _stamp(self, path: str) -> bytes:
        return self._stamps.renew(path) if self._stamps else NO_STAMP

    def _last_stamp(self, path: str) -> bytes:
        return (self._stamps and self._stamps.get(path)) or NO_STAMP

    def _check_stamp(self, path: str, file: _File) -> None:
        if self._last_stamp(path) not in (NO_STAMP, file.stamp):
            file.spoiled, file.mixed = _CHANGED_BY_FORK, file.mixed or not self._judge.envs.replaying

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
        file.spoiled = self._judge.role.value

    def remove(self, path: str) -> None:
        self._judge.settled.clear()
        theirs = path in self._made or any(one in self._judge.inherited for one in places.with_parents(path))
        if theirs and self._judge.is_shared(path):
            raise CannotSnapshot(
                f"it may not remove {path}: {self._judge.role.value}. {self._judge.remedy(FORKABLE, path)}"
            )
        if os.path.isdir(path):
            if self._judge.role is Role.REBUILT and not self._judge.is_own(path):
                self._judge.refuse(f"removes {path}", self._judge.role.value)
            self.touch(path)
        elif os.path.lexists(path):
            self.touch(path)
            self.replace(path)
            self._file(path).exists = False

    def is_changed_by_fork(self, path: str) -> bool:
        file = self._files.get(path, _File())
        return file.mixed or self._last_stamp(path) not in (NO_STAMP, file.stamp)

    def probe(self, path: str, *, sized: bool) -> None:
        """The env asks whether a file that another fork has changed exists, or for its size or time.

        Loggers ask too, so that alone is no state. But the answer must be the one that a lone env would get.
        """
        file = self._files.get(path, _File())
        if not self._stamps or os.path.isdir(path):
            return
        expected = self._stamps.first(path) if file.exists is None else file.exists
        differs = sized or expected not in (None, os.path.lexists(path))
        if differs and not (self._judge.envs.replaying or self._judge.is_vouched()):
            self._judge.refuse(f"looks at {path}", _CHANGED_BY_FORK, path)

    # Folders. Each counts as a file that holds the names of its entries.

    def list_folder(self, folder: str) -> None:
        if self._judge.built:
            self._read(folder, "lists")

    def make(self, path: str) -> None:
        if not os.path.lexists(path):
            self._add(path)
            self._made.add(path)
            folder = self._files[path] = _File(renewed=True)
            self._last_written, folder.stamp = path, self._stamp(path)
            if self._judge.is_shared(path):
                folder.undo = functools.partial(os.rmdir, path), NO_STAMP

    def _add(self, path: str) -> None:
        if self._judge.folder.is_anothers(path) and self._judge.is_shared(path):
            self._judge.refuse(f"makes {path}", self._judge.role.value, path)
        if places.is_unique(os.path.basename(path), self._judge.given):
            self.choose(path, temporary=False)
        self.touch(path)

    def touch(self, path: str) -> None:
        """A listing of its folder will now differ."""
        if not self._judge.built or self._judge.own.get(path):
            return
        folder = self._file(parent := os.path.dirname(path))
        self._check_stamp(parent, folder)
        if self._judge.is_shared(parent):
            if folder.read:
                self._judge.refuse(f"changes {path}", self._judge.role.value, parent)
            if not folder.undo and os.path.isdir(parent):
                put_back = functools.partial(self._put_back_entries, parent, set(os.listdir(parent)))
                folder.undo = put_back, self._last_stamp(parent)
        folder.written_after, folder.stamp = self._judge.snapshots, self._stamp(parent)
        if folder.read:
            self._judge.note(parent, f"lists {parent}", edited=True)

    def _put_back_entries(self, folder: str, names: set[str]) -> None:
        for name in names.symmetric_difference(os.listdir(folder)):
            self._undo(os.path.join(folder, name))
        if names != set(os.listdir(folder)):
            raise OSError

    def change_access(self, path: str) -> None:
        """It is state at once, since `os.stat` reads it unseen. But it may be a part of making a file."""
        if self._judge.built and path != self._last_written:
            act = f"changes the permissions of {path}"
            if self._judge.is_shared(path):
                self._judge.refuse(act, self._judge.role.value, path)
            self._file(path)
            self._judge.note(path, act, edited=True)

    # SQLite

    def open_database(self, path: str) -> None:
        # An attached one is empty and exists already.
        if not os.path.exists(path) or not (path in self._files or os.path.getsize(path)):
            self._write(path, replaces=True, clears=True, is_new=True)
        self._read(path)
        self._file(path).is_database = True

    def edit_database(self, path: str, deletes: bool, is_schema: bool) -> None:
        file = self._file(path)
        if deletes and (not self._judge.built or places.is_in_reset()):
            file.renewed = True
        if not (self._judge.envs.replaying and is_schema):  # CREATE TABLE IF NOT EXISTS
            self._write(path, replaces=True, clears=False)


def _bytes_written() -> bytes:
    """By this process and the children that it has waited for. What goes to a socket does not count."""
    return proc.read("self/io").partition(b"wchar:")[2].partition(b"\n")[0]


def _changed_at(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0
