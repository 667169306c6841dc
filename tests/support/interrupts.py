"""Runs a signal handler before a chosen line of the client, as a signal might."""

import collections
import contextlib
import gc
import itertools
import linecache
import sys
from pathlib import Path

import farm_client

CLIENT = str(Path(farm_client.__file__).parent) + "/"
_VISITS = 4  # of one line in one call that count, so that waiting in a loop adds no lines


def interrupt():
    raise KeyboardInterrupt


def _finalizes(frame):
    """Python drops an exception that a `__del__` raises, so the call would go on."""
    while frame and frame.f_code is not run_with.__code__:
        if frame.f_code.co_name == "__del__":
            return True
        frame = frame.f_back
    return False


def run_with(handler, line, function, folder=""):
    """Runs `handler` before the `line`th line of the client that `function` runs. Returns its file."""
    lines, reached, last, visits = itertools.count(), [], {}, collections.Counter()

    def trace(frame, event, _):
        file, number = frame.f_code.co_filename, frame.f_lineno
        # No signal is handled on the way out of a `with` block, where tracing visits its first line again.
        leaving = number <= last.get(frame, 0) and linecache.getline(file, number).lstrip().startswith(
            "with "
        )
        if event == "line":
            last[frame] = number
            visits[file, number] += 1
            if not leaving and visits[file, number] <= _VISITS and next(lines) == line:
                reached.append(file.removeprefix(CLIENT))
                handler()
        return trace

    def enter(frame, *_):
        ours = frame.f_code.co_filename.startswith(CLIENT + folder) and not _finalizes(frame)
        return trace if ours else None

    previous = sys.gettrace()
    gc.disable()  # or the lines that finalize an earlier test's garbage would count
    sys.settrace(enter)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            function()
    finally:
        sys.settrace(previous)
        gc.enable()
    return reached[0] if reached else None


def each_line(attempt, at_least=40):
    """Calls `attempt(line)` until ten in a row find no such line. Returns the files that were interrupted."""
    files, misses = set(), 0
    for line in range(5000):
        file = attempt(line)
        misses = 0 if file else misses + 1
        if misses == 10:
            assert line - misses >= at_least
            return files - {None}
        files.add(file)
    raise AssertionError("the call has no end")
