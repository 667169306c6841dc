"""Where a farm keeps its envs' temporary folders, and how each goes with the worker or snapshot that has it.

    STATE/tmp               links to the store, which lies in the daemon's TMPDIR
    STORE/t/LEASE           the TMPDIR of a worker that has built its envs
    STORE/NAME/LEASE        a snapshot's or a copy's own. A copy sees STORE/NAME in the place of STORE/t
    STORE/kept/NAME         the files for `fetch_to` of a worker that has ended, until its holder has them
    STORE/trash             what is being removed, which may take long

The *owner* of each, which is the folder of a worker or a snapshot in the state directory, has a link to it.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from farm.worker.process.state_paths import StatePaths

IN_USE, _KEPT, _TRASH = "t", "kept", "trash"
_LINK, _FILES_LINK = "tmp", "files-"
_KEPT_SECONDS = 600  # after the end of their lease


def prepare(state: StatePaths) -> None:
    """For the daemon, time and again, since the box may clean its TMPDIR. A failure shows at a `make`."""
    link = state.path / _LINK
    with contextlib.suppress(OSError):
        if not (link.is_dir() and link.stat().st_uid == os.geteuid()):
            link.unlink(missing_ok=True)
            _link(link, store := _new_store(state), store)
        for name in (IN_USE, _KEPT, _TRASH):
            (link / name).mkdir(0o700, exist_ok=True)


def _new_store(state: StatePaths) -> str:
    """The state directory is often on a slow disk, and its path too long for an env's sockets."""
    with contextlib.suppress(OSError):
        if not state.path.parent.samefile(tempfile.gettempdir()):
            return tempfile.mkdtemp(prefix="envfarm-tmp-")
    return tempfile.mkdtemp(prefix="", dir=state.path)


def path_of(state: StatePaths) -> str:
    return os.path.realpath(state.path / _LINK)


def add(owner: Path, name: str) -> str:
    """Makes a folder in the store. Raises FileExistsError if another has that name."""
    os.mkdir(path := os.path.join(path_of(StatePaths.above(owner)), name), 0o700)
    _link(owner / _LINK, f"../../{_LINK}/{name}", path)  # so short that it needs no room on a full disk
    os.makedirs(path, 0o700, exist_ok=True)  # after a long stall it may have been taken for `unowned`
    return path


def _link(link: Path, target: str, new_folder: str) -> None:
    try:
        link.symlink_to(target)
    except OSError:
        os.rmdir(new_folder)
        raise


def discard(owner: Path) -> None:
    """Frees its name at once, and its room at the next `empty_trash`."""
    for link in owner.glob(f"{_FILES_LINK}*"):
        with contextlib.suppress(OSError):
            os.utime(path := owner / link.readlink())
            path.rename(kept_files(owner, link.name.removeprefix(_FILES_LINK)))
    with contextlib.suppress(OSError):
        path = owner / (owner / _LINK).readlink()
        (owner / _LINK).unlink()
        throw_away(StatePaths.above(owner), path)


def unowned(state: StatePaths) -> set[tuple[Path, int]]:
    """The folders that no owner links to, as when one was killed while it made or discarded its own.

    Each comes with the time of its last change, which tells it from a later one of that name.
    """
    store = state.path / _LINK
    try:
        names = {*os.listdir(store), *(f"{IN_USE}/{name}" for name in os.listdir(store / IN_USE))}
        for root in (state.workers, state.snapshots):
            for owner in os.listdir(root):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    names.discard(os.readlink(f"{root}/{owner}/{_LINK}").removeprefix(f"../../{_LINK}/"))
        paths = [store / name for name in names - {IN_USE, _KEPT, _TRASH}]
        return {(path, path.lstat().st_ctime_ns) for path in paths}
    except OSError:  # a link that cannot be read may lead to any of them
        return set()


def throw_away(state: StatePaths, path: Path) -> None:
    try:
        path.rmdir()
    except OSError:
        path.rename(state.path / _LINK / _TRASH / secrets.token_hex(8))


def files_name(owner: str, lease: str, worker: str) -> str:
    """It takes the token and the whole id to name them, since the files outlast the lease's record."""
    return f"{lease[:8]}-{hashlib.sha256(ascii((owner, lease, worker)).encode()).hexdigest()[:32]}"


def offer_files(worker: Path, name: str, places: Iterable[str]) -> None:
    """Notes which of these folders in its own has the files for `fetch_to`."""
    with contextlib.suppress(FileExistsError, StopIteration):
        place = next(one for one in places if (worker / _LINK / one).is_dir())
        (worker / f"{_FILES_LINK}{name}").symlink_to(f"{_LINK}/{place}")


def live_files(worker: Path, name: str) -> Path | None:
    try:
        return worker / (worker / f"{_FILES_LINK}{name}").readlink()
    except OSError:
        return None


def kept_files(worker: Path, name: str) -> Path:
    return StatePaths.above(worker).path / _LINK / _KEPT / name


def expire_files(state: StatePaths) -> None:
    """Those that nobody has come for."""
    with contextlib.suppress(OSError):
        for path in (state.path / _LINK / _KEPT).iterdir():
            if state.lease_file(path.name[:8]).exists():
                os.utime(path, follow_symlinks=False)
            elif time.time() > path.lstat().st_mtime + _KEPT_SECONDS:
                throw_away(state, path)


def trash(state: StatePaths) -> list[Path]:
    try:
        return [*(state.path / _LINK / _TRASH).iterdir()]
    except OSError:
        return []


def empty_trash(state: StatePaths) -> None:
    for path in trash(state):
        _remove(path)


def remove_all(state: StatePaths) -> None:
    """When the farm has stopped, with all its workers and snapshots."""
    with contextlib.suppress(OSError):
        link = state.path / _LINK
        if link.stat().st_uid == os.geteuid():
            _remove(link.readlink())
        link.unlink()


def check_room(state: StatePaths, size: int) -> None:
    """Before a copy is begun, since one that fills the disk would harm every env on the box."""
    if size and size > shutil.disk_usage(state.path / _LINK).free:
        empty_trash(state)
        if size > (free := shutil.disk_usage(state.path / _LINK).free):
            sizes = f"{size / 1e6:,.1f} MB are needed, and {free / 1e6:,.1f} are free"
            raise OSError(f"No space left on device: {sizes}")


def not_copied(state: StatePaths, reason: object) -> str:
    return (
        f"its temporary folder could not be copied ({reason}). If {path_of(state)} is full, close some "
        "snapshots or envs, or start the farm with a TMPDIR that has more room"
    )


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError, RecursionError):
        shutil.rmtree(path, ignore_errors=True)
        for parent, folders, _ in os.walk(path):  # what is left lies in read-only folders
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)
