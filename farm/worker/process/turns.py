"""--start-concurrency: a worker holds one of that many file locks while it imports or builds."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import filelock

from farm.worker.process import status_block

_POLL_SECONDS = 0.1


@contextlib.contextmanager
def turn_to_start(
    folder: str, slot: int, turns: int, status: memoryview[float], waiting: Callable[[], Any] = lambda: None
) -> Iterator[None]:
    """A death frees the turn. Waiting for it counts against no deadline, and keeps calling `waiting`."""
    status[status_block.DEADLINE] = math.inf
    lock = _acquire_any(os.path.join(folder, "..", "..", "turns"), slot, turns, waiting)
    try:
        yield
    finally:
        lock.release()


def _acquire_any(folder: str, slot: int, turns: int, waiting: Callable[[], Any]) -> filelock.BaseFileLock:
    """It polls them all, since blocking on one could mean waiting for the slowest constructor."""
    while True:
        for offset in range(turns):
            lock = filelock.UnixFileLock(os.path.join(folder, str((slot + offset) % turns)), mode=0o600)
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(blocking=False)
                return lock
        time.sleep(_POLL_SECONDS)
        waiting()
