"""What envs print. It comes from their workers' logs by way of the daemon, so it costs a step nothing."""

import atexit
import contextlib
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from farm_client.core.lease import Lease
from farm_client.protocol.errors import FarmError
from farm_client.protocol.messages import Output, parse
from farm_client.protocol.text import plain_lines
from farm_client.support.parallel import in_parallel, start_thread

_WAIT_SECONDS = 0.5
_LABEL = re.compile(r"\[env (\d{1,9})\] ")  # a packed worker's, with the index in that worker

Cursor = tuple[Lease, Any, str, str, int]  # with a farm, a worker, the lease's short id there, and an offset

_followed: weakref.WeakKeyDictionary[Lease, dict[str, int | None]] = weakref.WeakKeyDictionary()
_lock, _running = threading.RLock(), False


def logs(leases: Sequence[Lease], seconds: float | None = None) -> str:
    """`seconds` is how long to wait for a daemon, if not for `acquire_timeout`."""
    cursors = [(lease, *worker, 0) for lease in leases for worker in list(lease.workers)]
    deadline = time.monotonic() + (leases[0].options.acquire_timeout if seconds is None else seconds)
    each = [(cursor[0], output) for cursor, output in _read(cursors, 0, deadline)]
    return "".join(_lines(lease, output.text, labelled=lease.first is not None) for lease, output in each)


def forward(leases: Iterable[Lease]) -> None:
    """One thread prints for all the envs of this process."""
    global _running
    with _lock:
        for lease in leases:
            _followed[lease] = {}
        if not _running:
            _running = True
            start_thread(_run)


def finish(leases: Iterable[Lease]) -> None:
    """Prints their last words."""
    _print_new(leases := [lease for lease in leases if lease in _followed], 0)
    with _lock:
        for lease in leases:
            _followed.pop(lease, None)


def _run() -> None:
    global _running
    while True:
        with _lock:
            if not (_running := bool(leases := list(_followed))):
                return
        began = time.monotonic()
        _print_new(leases, _WAIT_SECONDS)
        del leases
        time.sleep(max(0, began + 0.05 - time.monotonic()))


def _print_new(leases: Iterable[Lease], wait: float) -> None:
    with _lock:
        cursors = [
            (lease, farm, worker, short, offset)
            for lease in leases
            for farm, worker, short in list(lease.workers)
            if (offset := _followed.get(lease, {}).get(worker, 0)) is not None
        ]
    for (lease, _, worker, _, offset), output in _read(cursors, wait):
        with _lock:
            if (offsets := _followed.get(lease)) is None or offsets.get(worker, 0) != offset:
                continue  # another thread has printed this
            alive = {name for _, name, _ in list(lease.workers)}
            _followed[lease] = {name: at for name, at in offsets.items() if name in alive}
            _followed[lease][worker] = None if output.ended else output.offset
            if output.text and sys.stdout:
                with contextlib.suppress(OSError, ValueError):
                    print(_lines(lease, output.text, labelled=True), end="", flush=True)


def _read(cursors: list[Cursor], wait: float, deadline: float | None = None) -> list[tuple[Cursor, Output]]:
    """One call to each farm. It raises only with a `deadline`, and only for a lease's present farm."""
    by_farm: dict[Any, list[Cursor]] = {}
    for cursor in cursors:
        by_farm.setdefault(cursor[1].address, []).append(cursor)

    def ask(own: list[Cursor]) -> list[tuple[Cursor, Output]]:
        (lease, farm, *_), arguments = own[-1], {"cursors": [cursor[2:] for cursor in own], "wait": wait}
        if deadline is not None and farm is lease.streams[0].farm:
            answer = farm.insist("output", deadline, **arguments)
        else:
            try:
                answer = farm.call("output", wait + 3, **arguments)
            except FarmError:
                return []
        return list(zip(own, parse(answer, list[Output]), strict=False))

    shares: list[Any] = in_parallel(ask, list(by_farm.values()), fail_fast=deadline is not None)
    order = {id(cursor): at for at, cursor in enumerate(cursors)}
    pairs = [pair for share in shares if not isinstance(share, Exception) for pair in share]
    return sorted(pairs, key=lambda pair: order[id(pair[0])])


def _lines(lease: Lease, text: str, *, labelled: bool) -> str:
    first, last, lines = lease.first or 0, (lease.first or 0) + lease.size - 1, []
    for line in plain_lines(lease.options.with_own_paths(text)):
        if first < last and (label := _LABEL.match(line)):
            line = f"[env {first + int(label[1])}] {line[label.end() :]}"
        elif labelled:
            line = f"[envs {first}-{last}] {line}" if first < last else f"[env {first}] {line}"
        lines.append(line + "\n")
    return "".join(lines)


def _forget_in_child() -> None:
    global _lock, _running
    _lock, _running = threading.RLock(), False
    _followed.clear()


atexit.register(lambda: finish(list(_followed)))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
