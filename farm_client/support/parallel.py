"""Runs blocking calls side by side. Unlike an executor's, these threads never delay an exit."""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def start_thread(function: Callable[[], None]) -> None:
    if not try_thread(function, "farm-client"):
        function()


def try_thread(function: Callable[[], None], name: str) -> bool:
    """False if no thread can start, as while the interpreter shuts down."""
    if sys.is_finalizing():  # before Python 3.12, `start` would wait for ever
        return False
    try:
        threading.Thread(target=function, name=name, daemon=True).start()
    except RuntimeError as error:
        if "unlocked lock" in str(error) and error.__context__:  # what `threading` can make of Ctrl-C
            raise error.__context__ from None
        return False
    return True


class BackgroundLoop(Generic[T]):
    """One thread that passes `items()` to `visit`, again and again, and ends when there are none.

    `visit` returns the seconds until the next round. `items` is called under `lock`, and `forget` in a forked
    child, which must leave its parent's items alone.
    """

    def __init__(
        self,
        name: str,
        items: Callable[[], list[T]],
        visit: Callable[[list[T]], float],
        forget: Callable[[], None],
    ) -> None:
        self._name, self._items, self._visit, self._forget = name, items, visit, forget
        self.lock, self._running = threading.RLock(), False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def start(self) -> None:
        """After an item has been added. Harmless to repeat."""
        with self.lock:
            if not self._running and self._items():
                self._running = try_thread(self._run, self._name)

    def _run(self) -> None:
        while True:
            with self.lock:
                items = self._items()
                self._running = bool(items)
            if not items:
                return
            pause = self._visit(items)
            del items  # they may be held only weakly elsewhere
            time.sleep(pause)

    def _after_fork(self) -> None:
        self.lock, self._running = threading.RLock(), False
        self._forget()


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
