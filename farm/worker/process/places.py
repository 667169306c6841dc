"""Tells an env's files and servers from libraries', and those that each new env has anew from fixed ones."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from farm.worker.process import proc

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# What these do is no state of an env's: imports, questions about the box, caches, locks and films.
_HOUSEKEEPERS = (
    "importlib._bootstrap", "platform.", "uuid.", "ctypes.util.", "filelock.", "numba.", "joblib.memory.",
    "matplotlib.font_manager.", "torch._inductor.", "torch._dynamo.", "pygame.sysfont.", "moviepy.",
    "imageio_ffmpeg.", "gymnasium.wrappers.rendering.", "gymnasium.wrappers.vector.rendering.",
)  # fmt: skip
_WATCHERS = (__name__, f"{__package__}.outside_state", f"{__package__}.audit")
_PATH = re.compile(r"""(?<![\w./])/[^\s'"`;|&<>():,]+""")
_RANDOM = re.compile(r"[0-9a-f]{12}")
_LOCAL = ("localhost", "127.", "::1", "0.0.0.0")


def is_housekeeping(path: str = "") -> bool:
    """Whether the caller works for a library or for the farm, and not for the env."""
    in_library = False
    for frame in _callers():
        module, file = f"{frame.f_globals.get('__name__')}.", str(frame.f_globals.get("__file__"))
        if module.startswith(_HOUSEKEEPERS):
            return True
        if module.startswith("farm."):
            return not in_library
        if "-packages" + os.sep in file:
            in_library = True
            if "/.cache/" in path or path.startswith((os.environ.get("XDG_CACHE_HOME") or "\0") + os.sep):
                return True
        elif not file.startswith(_STANDARD_LIBRARY):
            return False
    return False


def is_in_reset() -> bool:
    return any(frame.f_code.co_name == "reset" for frame in _callers())


def is_unique(name: str, given: bytes) -> bool:
    """Whether no other process would choose this name for a new file. `given` has the env's arguments."""
    return _has_number(name, os.getpid(), given) or bool(_RANDOM.search(name) and not _is_given(name, given))


def is_of_slot(path: str, given: bytes) -> bool:
    slot = os.environ.get("FARM_SLOT", "")
    return any(_has_number(name, slot, given) for name in path.split(os.sep)[-2:])


def with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(os.sep)[0]


def working_folder() -> str:
    return os.readlink("/proc/self/cwd")  # os.getcwd raises once it has been removed


def paths_in(command: str) -> list[str]:
    return [os.path.normpath(path) for path in _PATH.findall(command)]


def running_tools() -> Iterator[tuple[list[str], str | None]]:
    """The arguments of each child that takes commands or has a folder other than ours, and that folder.

    Any other is taken for a simulator that keeps its state in memory.
    """
    for pid in proc.children(os.getpid()):
        with contextlib.suppress(OSError):
            folder, source = (os.readlink(f"/proc/{pid}/{name}") for name in ("cwd", "fd/0"))
            if folder != working_folder():
                yield proc.arguments(pid), folder
            elif source.startswith(("pipe:", "/dev/pts/")) and source != os.readlink("/proc/self/fd/0"):
                yield proc.arguments(pid), None


def name_of_server(address: Any) -> str:
    if isinstance(address, tuple):
        return ":".join(map(str, address[:2]))
    return os.fsdecode(address) if isinstance(address, bytes) else str(address)


def is_foreign_server(name: str) -> bool:
    """False if this worker has started it, or if nothing on this box listens there."""
    import psutil  # most workers never need it

    host, _, port = name.rpartition(":")
    if host and not host.startswith(_LOCAL):
        return True
    family = {one.pid for one in psutil.Process(os.getppid()).children(recursive=True)}
    return any(
        one.pid not in family
        for one in psutil.net_connections("inet" if host else "unix")
        if not one.raddr and (str(one.laddr and one.laddr[1]) == port if host else _is_at(one.laddr, name))
    )


def _is_at(listed: object, name: str) -> bool:
    return os.path.basename(str(listed)) == os.path.basename(name.replace("\0", "@"))


def _has_number(name: str, number: object, given: bytes) -> bool:
    return str(number) in re.findall(r"\d+", name) and not _is_given(name, given)


def _is_given(name: str, given: bytes) -> bool:
    return len(name) > 2 and os.fsencode(name) in given


def _callers() -> Iterator[FrameType]:
    """From the one that the audit hook has interrupted."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _WATCHERS:
        frame = frame.f_back
    while frame:
        yield frame
        frame = frame.f_back
