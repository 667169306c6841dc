"""A progress bar for slow jobs, on a terminal only."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_PATIENCE_SECONDS = 2.0
_WIDTH = 24


@contextlib.contextmanager
def bar(label: str, total: int, *, show: bool) -> Iterator[Callable[..., None] | None]:
    if not show or sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    show_at = time.monotonic() + _PATIENCE_SECONDS

    def draw(done: int, note: str = "") -> None:
        if time.monotonic() > show_at:
            bar = "#" * (_WIDTH * done // total)
            print(f"\r{label} [{bar:<{_WIDTH}}] {done}/{total}{note} ", end="", file=sys.stderr, flush=True)

    try:
        yield draw
    finally:
        if time.monotonic() > show_at:
            print("\r" + " " * (_WIDTH + len(label) + 40) + "\r", end="", file=sys.stderr, flush=True)
