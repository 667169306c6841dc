"""Runs blocking calls side by side. Unlike an executor's, these threads never delay an exit."""

import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def start_thread(function: Callable[[], None]) -> None:
    try:
        threading.Thread(target=function, name="farm-client", daemon=True).start()
    except RuntimeError as error:
        if "unlocked lock" in str(error) and error.__context__:  # what `threading` can make of Ctrl-C
            raise error.__context__ from None
        function()  # no thread can start while the interpreter shuts down


def in_background(function: Callable[[T], R], item: T, *, threaded: bool = True) -> futures.Future[R]:
    future: futures.Future[R] = futures.Future()

    def run() -> None:
        try:
            future.set_result(function(item))
        except Exception as error:
            future.set_exception(error)

    if threaded:
        start_thread(run)
    else:
        run()
    return future


def in_parallel(
    function: Callable[[T], R],
    items: Sequence[T],
    progress: Callable[[int], None] | None = None,
    fail_fast: bool = False,
) -> list[R | Exception]:
    """Each item's result or exception."""
    threaded = len(items) > 1 or progress is not None
    started = [in_background(function, item, threaded=threaded) for item in items]
    pending = set(started)
    while pending:
        done, pending = futures.wait(pending, 0.2, futures.FIRST_EXCEPTION)
        for future in done if fail_fast else ():
            future.result()
        if progress:
            progress(len(started) - len(pending))
    return [error if isinstance(error := one.exception(), Exception) else one.result() for one in started]
