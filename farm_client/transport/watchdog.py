"""One thread that attends to envs while their trainer is busy elsewhere.

A farm frees what a silent holder has. So a stream that breaks during a long update is reconnected then, and
if a worker dies, the farm is told that its holder still wants its reservation and its snapshots.
"""

import contextlib
import os
import threading
import time
import weakref
from typing import Any

_SECONDS = 0.5
_drivers: weakref.WeakSet[Any] = weakref.WeakSet()  # an env that is dropped must still be freed
_lock = threading.RLock()
_running = False


def watch(driver: Any) -> None:
    global _running
    with _lock, contextlib.suppress(RuntimeError):  # no thread can start while the interpreter shuts down
        _drivers.add(driver)
        if not _running:
            threading.Thread(target=_run, name="farm-watchdog", daemon=True).start()
            _running = True


def forget(driver: Any) -> None:
    with _lock:
        _drivers.discard(driver)


def _run() -> None:
    while _attend():
        time.sleep(_SECONDS)


def _attend() -> bool:
    global _running
    with _lock:
        drivers = list(_drivers)
        _running = bool(drivers)
    for driver in drivers:
        with contextlib.suppress(Exception):  # its next call will meet the same error
            driver.attend()
    return bool(drivers)


def _forget_in_child() -> None:
    global _lock, _running
    _lock, _running = threading.RLock(), False
    _drivers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
