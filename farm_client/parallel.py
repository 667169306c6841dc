"""Runs blocking calls side by side."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_parallel(
    function: Callable[[T], R],
    items: Sequence[T],
    progress: Callable[[int], None] | None = None,
    fail_fast: bool = False,
) -> list[R | Exception]:
    """Each item's result or exception. Unlike an executor's, these threads never delay an exit."""
    finished: queue.SimpleQueue[tuple[int, R | Exception]] = queue.SimpleQueue()

    def run(index: int) -> None:
        try:
            finished.put((index, function(items[index])))
        except Exception as error:
            finished.put((index, error))

    if len(items) == 1 and progress is None:
        run(0)
    else:
        for index in range(len(items)):
            try:
                threading.Thread(target=run, args=(index,), name="farm-client", daemon=True).start()
            except RuntimeError:  # no thread can start while the interpreter shuts down
                run(index)
    results: dict[int, R | Exception] = {}
    while len(results) < len(items):
        try:
            index, result = finished.get(timeout=0.2)
        except queue.Empty:
            pass
        else:
            if fail_fast and isinstance(result, Exception):
                raise result
            results[index] = result
        if progress:
            progress(len(results))
    return [results[index] for index in range(len(items))]
