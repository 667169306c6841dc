"""A worker's TMPDIR. It is the one kind of outside state that a snapshot holds.

A snapshot copies the folder, and each copy of the worker copies that again. The copy then sees its own files
under the original's path, in a mount namespace, so the paths in its memory stay right.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from farm.worker.guest import places
from farm.worker.process import folder_store, mounts
from farm.worker.process.folder_handles import Handles
from farm.worker.process.forkable import Unforkable
from farm.worker.process.state_paths import StatePaths
from farm_client.protocol.errors import CannotCopy, CannotSnapshot, FarmError

_BYTES_PER_SECOND, _FILES_PER_SECOND = 300e6, 10_000  # of a copy on a usual disk
_SLOWEST = 100  # times as long as that, after which the disk is taken for hung
_CACHES = ("torchinductor_",)  # which an import makes, and makes again when it is gone
_CP = shutil.which("cp") or "/bin/cp"  # now, since the env may change PATH


class Size(NamedTuple):
    bytes: int = 0
    seconds: float = 0.0  # that a copy is likely to take


class TemporaryFolder:
    def __init__(self, worker: str) -> None:
        self.path = ""  # while there is one
        self._worker, self._state = Path(worker), StatePaths.above(worker)
        self._refusal: str | None = ""  # why the kernel gives no namespace; None if it does; "" until tried
        self._is_bound = False
        self._usual = os.environ.get("TMPDIR", "/tmp")  # between leases
        # Of the last snapshot, for its copies. With no `_handles` it holds no folder, and they get a new one.
        self._handles: Handles | None = None
        self._saved, self._size = "", Size()

    def open(self, lease: str) -> None:
        """It is named for the lease, so that a new worker has the same path. One that is open stays."""
        if self.path:
            return
        spare = secrets.token_hex(4)  # an earlier worker of the lease may still be there
        for name in filter(None, (lease, spare)):
            try:
                self.path = folder_store.add(self._worker, f"{folder_store.IN_USE}/{name}")
                break
            except FileExistsError:
                continue
            except OSError as error:
                raise FarmError(
                    f"The env's temporary folder could not be made in {folder_store.path_of(self._state)} "
                    f"({error.strerror}). Make room there, or start the farm with another TMPDIR."
                ) from None
        os.environ["TMPDIR"] = tempfile.tempdir = self.path

    def close(self) -> bool:
        """Before another lease. False if files are left, which a module may still count on."""
        if self.path and self._first_entry():
            return False
        if self.path:
            folder_store.discard(self._worker)
            self.path, os.environ["TMPDIR"], tempfile.tempdir = "", self._usual, None
        return True

    def holds(self, path: str) -> bool:
        return bool(self.path) and f"{path}/".startswith(f"{self.path}/")

    def is_anothers(self, path: str) -> bool:
        return bool(self.path) and path.startswith(f"{os.path.dirname(self.path)}/") and not self.holds(path)

    def measure(self) -> Size:
        size, count, folders = 0, 0, [self.path] * bool(self.path)
        while folders:
            with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    size, count = size + 512 * entry.stat(follow_symlinks=False).st_blocks, count + 1
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(entry.path)
        return Size(size, size / _BYTES_PER_SECOND + count / _FILES_PER_SECOND)

    def inspect(self, fds: Collection[int], *, may_know_path: bool) -> None:
        """Before `save`. `fds` lead into the folder. Raises `Unforkable`.

        An env that `may_know_path` needs its folder even while that is empty.
        """
        self._handles = None
        in_use = self._first_entry() or (self.path if fds or self.holds(places.working_folder()) else "")
        if not (in_use or may_know_path or self._is_bound):
            return
        if self._refusal == "":
            self._refusal = mounts.why_refused(os.path.dirname(self.path))
        if not self._refusal:
            self._handles = Handles(self.path, fds)
        elif in_use:
            raise Unforkable(
                f"{in_use} in its temporary folder, on a box whose kernel refuses mount namespaces "
                f"({self._refusal})"
            )

    def save(self, snapshot: Path, renew: Callable[[], object]) -> int:
        """Returns the bytes that each copy will need. `renew` puts off the call's deadline."""
        if not self._handles:
            return 0
        self._size = self.measure()
        try:
            folder_store.check_room(self._state, self._size.bytes)
            self._saved = folder_store.add(snapshot, snapshot.name)
            self._copy(self.path, self._saved, renew)
            self._handles.save_nameless(self._saved)
        except OSError as error:
            raise CannotCopy(folder_store.not_copied(self._state, error)) from None
        return self._size.bytes

    def close_files(self) -> None:
        """In the snapshot's process."""
        if self._handles:
            self._handles.close_files()

    def load(self, worker: str) -> None:
        """In a copy, before any of the env's code runs."""
        self._worker = Path(worker)
        if not self._handles:
            name, self.path = os.path.basename(self.path), ""
            self.open(name)
            return
        try:
            folder_store.check_room(self._state, self._size.bytes)
            own = folder_store.add(self._worker, self._worker.name)
            for name in os.listdir(self._saved):
                self._copy(os.path.join(self._saved, name), own, lambda: None)
            os.stat(self._saved)  # or the snapshot has ended meanwhile, and files may be missing
            mounts.bind(own, os.path.dirname(self.path))
            self._is_bound = True
            self._handles.reopen()
        except OSError as error:
            raise CannotSnapshot(folder_store.not_copied(self._state, error)) from None

    def _first_entry(self) -> str:
        with contextlib.suppress(OSError), os.scandir(self.path) as entries:
            return next((entry.path for entry in entries if not entry.name.startswith(_CACHES)), "")
        return ""

    def _copy(self, source: str, into: str, renew: Callable[[], object]) -> None:
        """In another process, since closing a file here would end the env's locks on it."""
        if os.path.isdir(source) and not os.listdir(source):
            os.mkdir(os.path.join(into, os.path.basename(source)), 0o700)
            return
        give_up = monotonic() + 10 + _SLOWEST * self._size.seconds
        with subprocess.Popen([_CP, "-a", source, into], stderr=subprocess.PIPE, env={}, cwd="/") as cp:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    complaint = cp.communicate(timeout=0.25)[1].decode(errors="replace")
                    break
                if monotonic() < give_up:
                    renew()
        if complaint or cp.returncode:  # the code is 0 if the env ignores SIGCHLD
            raise OSError(complaint.partition("\n")[0] or f"cp ended with {cp.returncode}")
