"""`farm.exclusive`: sole use of something that the workers of a box share.

Envs import this, so it loads next to nothing until it is used.
"""

from __future__ import annotations

import functools
import os
import stat
import threading
import time
from contextlib import AbstractContextManager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    import filelock

FOLDER_VARIABLE = "FARM_LOCK_DIR"
_POLL_SECONDS = 0.005

_worker = threading.local()


def exclusive(name: str, timeout: float | None = None) -> AbstractContextManager[None]:
    """Returns a lock, for a `with` block, that all threads and processes of this user on this box share.

    Locks with the same `name` exclude each other. The lock is reentrant, and is freed if its process dies.
    Entering raises `TimeoutError` after `timeout` seconds, and with 0 it tries once. A thread that releases
    the lock cannot retake it ahead of one that waits. Enter several locks in the same order everywhere.

    To hold it from one call to another, enter it through an `ExitStack`, and close that in the env's `close`.
    Do not pack such envs: one that enters while another env of its worker holds it gets a `RuntimeError`.

    The locks are files in `/tmp/envfarm-locks-UID`. Processes that see different `/tmp` folders, as in
    containers or under `PrivateTmp`, must set `FARM_LOCK_DIR` to one local folder that they all see. Users
    can share that folder if each may write to the others' files. See docs/guide/simulators.md.
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"name must be a string that is not empty, not {name!r}.")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
        raise ValueError(f"timeout must be a number of seconds or None, not {timeout!r}.")
    return _Exclusive(name, timeout)


class _Hold:
    def __init__(self, lock: filelock.BaseFileLock) -> None:
        self.lock = lock
        self.thread = threading.current_thread()
        self.env = _running_env()
        self.depth = 0


def follow_envs(running: Callable[[], int]) -> None:
    """For a worker's thread. `running` gives the index of the env that it is in, or -1."""
    _worker.running = running


def _running_env() -> int:
    return _worker.running() if hasattr(_worker, "running") else -1


# By pid and name, since a forked child inherits its parent's entries and holds none of them.
_holds: dict[tuple[int, str], _Hold] = {}


class _Exclusive(AbstractContextManager[None]):
    def __init__(self, name: str, timeout: float | None) -> None:
        self._name = name
        self._timeout = float("inf") if timeout is None else timeout

    def __enter__(self) -> None:
        key = os.getpid(), self._name
        hold = _holds.get(key)
        if hold is None or hold.thread is not threading.current_thread():
            hold = _holds[key] = _Hold(_acquire(self._name, self._timeout))
        elif hold.env >= 0 and _running_env() not in (hold.env, -1):  # a wait for it would never end
            raise RuntimeError(
                f"{self._name!r} is held by another env of this worker. Release it within each call, or make "
                "the vector with envs_per_worker=1."
            )
        hold.depth += 1

    def __exit__(self, *exc_info: object) -> None:
        key = os.getpid(), self._name
        if hold := _holds.get(key):
            hold.depth -= 1
            if not hold.depth:
                _holds.pop(key).lock.release()


def _acquire(name: str, timeout: float) -> filelock.BaseFileLock:
    import hashlib

    import filelock

    path = os.path.join(_folder(), hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32])
    lock, line = (_lock_class()(path + end, thread_local=False) for end in (".lock", ".line"))
    deadline = time.monotonic() + timeout
    try:
        # Only the first in line may try, or a holder that comes straight back would starve those who poll.
        with line.acquire(timeout, _POLL_SECONDS):
            lock.acquire(max(deadline - time.monotonic(), 0), _POLL_SECONDS / 5)
    except filelock.Timeout:
        raise TimeoutError(
            f"{name!r} was still in use after {timeout:g} s. Hold it for less time, or raise the timeout."
        ) from None
    return lock


@functools.cache
def _lock_class() -> type[filelock.BaseFileLock]:
    import filelock

    # With an older filelock, a dead holder's forked children keep the lock. On a farm its keeper ends them.
    class Lock(filelock.UnixFileLock):
        def __del__(self, *_: object) -> None:
            """Older filelocks release here, so a forked child's exit would free its parent's lock."""

    return Lock


def _folder() -> str:
    if folder := os.environ.get(FOLDER_VARIABLE):
        os.makedirs(folder, exist_ok=True)
        return folder
    folder = f"/tmp/envfarm-locks-{os.getuid()}"  # not TMPDIR, which may differ between the farms of a box
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder)
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(
            f"{folder} is not a folder of this user's. Remove it, or set {FOLDER_VARIABLE}."
        )
    return folder
