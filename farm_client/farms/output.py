"""What envs print. It comes from their workers' logs by way of the daemon, so it costs a step nothing."""

import atexit
import contextlib
import re
import sys
import time
import weakref
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

from farm_client.core.effects import Procedure, Together
from farm_client.core.lease import Lease
from farm_client.protocol.errors import FarmError
from farm_client.protocol.messages import Output, parse
from farm_client.protocol.text import plain_lines
from farm_client.support.parallel import BackgroundLoop
from farm_client.transport.procedures import run

_WAIT_SECONDS, _SHORTEST_ROUND = 0.5, 0.05
_LABEL = re.compile(r"\[env (\d{1,9})\] ")  # a packed worker's, with the index in that worker

Cursor = tuple[Lease, Any, str, str, int]  # with a farm, a worker, the lease's short id there, and an offset
Outputs = list[tuple[Cursor, Output]]
Offsets = dict[str, int | None]  # by worker; None once its output has ended

_followed: weakref.WeakKeyDictionary[Lease, Offsets] = weakref.WeakKeyDictionary()


def logs(leases: Sequence[Lease]) -> str:
    return run(fetch_logs(leases))


def fetch_logs(leases: Sequence[Lease]) -> Procedure[str]:
    cursors = [(lease, *worker, 0) for lease in leases for worker in list(lease.workers)]
    outputs = yield from _read(cursors, 0, leases[0].options.acquire_timeout)
    return "".join(_lines(lease, one.text, labelled=lease.first is not None) for (lease, *_), one in outputs)


def forward(leases: Iterable[Lease]) -> None:
    """One thread prints for all the envs of this process."""
    with _loop.lock:
        for lease in leases:
            _followed[lease] = {}
        _loop.start()


def finish(leases: Iterable[Lease]) -> None:
    """Prints their last words."""
    with _loop.lock:  # first, or the thread might print a part of what we read, and the rest would be lost
        own = {lease: _followed.pop(lease) for lease in leases if lease in _followed}
    _print_new(own, list(own), 0)


def _await_and_print(leases: list[Lease]) -> float:
    began = time.monotonic()
    _print_new(_followed, leases, _WAIT_SECONDS)
    return max(0, began + _SHORTEST_ROUND - time.monotonic())


def _print_new(followed: MutableMapping[Lease, Offsets], leases: Iterable[Lease], wait: float) -> None:
    with _loop.lock:
        cursors = [
            (lease, farm, worker, short, offset)
            for lease in leases
            for farm, worker, short in list(lease.workers)
            if (offset := followed.get(lease, {}).get(worker, 0)) is not None
        ]
    for (lease, _, worker, _, offset), output in run(_read(cursors, wait)):
        with _loop.lock:
            if (offsets := followed.get(lease)) is None or offsets.get(worker, 0) != offset:
                continue  # this is printed elsewhere
            alive = {name for _, name, _ in list(lease.workers)}
            followed[lease] = {name: at for name, at in offsets.items() if name in alive}
            followed[lease][worker] = None if output.ended else output.offset
            if output.text and sys.stdout:
                with contextlib.suppress(OSError, ValueError):
                    print(_lines(lease, output.text, labelled=True), end="", flush=True)


def _read(cursors: list[Cursor], wait: float, seconds: float | None = None) -> Procedure[Outputs]:
    """One call to each farm. With `seconds` it waits so long for a lease's present farm, and then raises."""
    by_farm: dict[Any, list[Cursor]] = {}
    for cursor in cursors:
        by_farm.setdefault(cursor[1].daemon.address, []).append(cursor)

    def ask(own: list[Cursor]) -> Procedure[Outputs]:
        (lease, farm, *_), arguments = own[-1], {"cursors": [cursor[2:] for cursor in own], "wait": wait}
        needed = seconds is not None and farm is lease.streams[0].farm
        try:
            asking = (
                farm.call("output", seconds, **arguments)
                if needed
                else farm.ask("output", wait + 3, **arguments)
            )
            return list(zip(own, parse((yield from asking), list[Output]), strict=False))
        except FarmError:
            if needed:
                raise
            return []

    shares = yield Together([ask(own) for own in by_farm.values()])
    order = {id(cursor): at for at, cursor in enumerate(cursors)}
    return sorted((pair for share in shares for pair in share), key=lambda pair: order[id(pair[0])])


def _lines(lease: Lease, text: str, *, labelled: bool) -> str:
    first, last, lines = lease.first or 0, (lease.first or 0) + lease.size - 1, []
    for line in plain_lines(lease.options.with_own_paths(text)):
        if first < last and (label := _LABEL.match(line)):
            line = f"[env {first + int(label[1])}] {line[label.end() :]}"
        elif labelled:
            line = f"[envs {first}-{last}] {line}" if first < last else f"[env {first}] {line}"
        lines.append(line + "\n")
    return "".join(lines)


_loop = BackgroundLoop("farm-output", lambda: list(_followed), _await_and_print, _followed.clear)
atexit.register(lambda: finish(list(_followed)))
