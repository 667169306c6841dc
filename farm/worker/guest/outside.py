"""Notes the files and servers that the simulator changes, since a copy by its history would change them too.

The worker's own watch cannot see into a guest. Python 3.7 has no audit hooks, so there nothing is noted.
"""

from __future__ import annotations

import os
import sys
import tempfile
from typing import Any

_MOST_PLACES = 1000
_NO_STATE = ("/__pycache__/", "/.cache/")

_appended: set[str] = set()  # logs, until they are read back
_kept: set[str] = set()
_servers: set[str] = set()


def watch() -> None:
    """Once the simulator is imported."""
    if hasattr(sys, "addaudithook"):
        sys.addaudithook(_hook)


def places() -> tuple[list[str], list[str]]:
    """The files that it keeps outside its temporary folder, and the servers that it has called."""
    own = os.path.join(os.path.realpath(tempfile.gettempdir()), "")
    files = [path for path in map(os.path.realpath, sorted(_kept)) if os.path.isfile(path)]
    return [path for path in files if not path.startswith(own)], sorted(_servers)


def _hook(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        flags = args[2]
        if flags & os.O_ACCMODE == os.O_WRONLY and flags & os.O_APPEND:
            _note(_appended, _path(args[0]))
        elif flags & os.O_ACCMODE != os.O_RDONLY or (_appended and _path(args[0]) in _appended):
            _note(_kept, _path(args[0]))
    elif event == "os.rename":
        _note(_kept, _path(args[1]))
    elif event == "sqlite3.connect":
        _note(_kept, _path(args[0]))
    elif event == "socket.connect":
        _note(_servers, ":".join(map(str, args[1][:2])) if isinstance(args[1], tuple) else str(args[1]))


def _path(name: object) -> str:
    return os.path.abspath(os.fsdecode(name)) if isinstance(name, (str, bytes, os.PathLike)) else ""


def _note(found: set[str], place: str) -> None:
    if not place or place in found or any(part in place for part in _NO_STATE):
        return
    frame: Any = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(("importlib.", "numba.", "filelock")):
        frame = frame.f_back
    if frame is None:
        if len(found) >= _MOST_PLACES:
            found.difference_update([one for one in found if not os.path.exists(one)] or [min(found)])
        found.add(place)
