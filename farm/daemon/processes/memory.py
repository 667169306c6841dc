"""The memory of workers that have started processes, such as a simulator or another Python."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict

from farm.worker.process import command_line, memory, proc

_FRESH_SECONDS = 2.0
_MOST_CPU = 0.005  # of a core, however large the box and the workers are
_PATIENCE_SECONDS = 0.5


class Families:
    """Measures only when asked. A status waits for that just briefly, and else gets the last figures."""

    def __init__(self) -> None:
        self._bytes: dict[int, int] = {}
        self._expires = 0.0
        self._measuring = threading.Lock()

    def of(self, keepers: list[int]) -> dict[int, int]:
        """By keeper, for those with more than a worker below them. It is the PSS, as for --worker-memory."""
        if keepers and time.monotonic() > self._expires and self._measuring.acquire(blocking=False):
            thread = threading.Thread(target=self._measure, args=(keepers,), name="farm-memory", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # the box allows no more threads
                self._measuring.release()
            else:
                thread.join(_PATIENCE_SECONDS)
        return self._bytes

    def _measure(self, keepers: list[int]) -> None:
        began = time.thread_time()
        try:
            with contextlib.suppress(OSError):  # out of descriptors
                families = _families(keepers).items()
                self._bytes = {keeper: sum(map(memory.pss, pids)) for keeper, pids in families if pids[1:]}
        finally:
            self._expires = time.monotonic() + max(_FRESH_SECONDS, (time.thread_time() - began) / _MOST_CPU)
            self._measuring.release()


def _families(keepers: list[int]) -> dict[int, list[int]]:
    """A keeper adopts its worker's orphans. Snapshots and their copies are not the env's."""
    children = defaultdict(list)
    for pid in proc.pids():
        if stat := proc.stat(pid):
            children[int(stat[proc.PARENT])].append(pid)
    families = {keeper: [keeper] for keeper in keepers}
    for family in families.values():
        for parent in family:
            family += [pid for pid in children.pop(parent, ()) if not command_line.outlives_worker(pid)]
    return {keeper: family[1:] for keeper, family in families.items()}
