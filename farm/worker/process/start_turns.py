"""--start-concurrency: a worker holds one of that many file locks while it imports or builds."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from farm.worker.process import status_block
from farm.worker.process.state_paths import StatePaths

_POLL_SECONDS = 0.1


@contextlib.contextmanager
def turn_to_start(
    folder: str, slot: int, turns: int, status: status_block.Status, waiting: Callable[[], Any] = lambda: None
) -> Iterator[None]:
    """A death frees the turn. Waiting for it counts against no deadline, and keeps calling `waiting`."""
    status.deadline = math.inf
    lock = _acquire_any(StatePaths.above(folder).turns, slot, turns, waiting)
    try:
        yield
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # a child that the env has forked may have the descriptor too
        os.close(lock)


def _acquire_any(folder: Path, slot: int, turns: int, waiting: Callable[[], Any]) -> int:
    """It polls them all, since blocking on one could mean waiting for the slowest constructor."""
    while True:
        for offset in range(turns):
            lock = os.open(folder / str((slot + offset) % turns), os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return lock
            except BlockingIOError:
                os.close(lock)
        time.sleep(_POLL_SECONDS)
        waiting()
