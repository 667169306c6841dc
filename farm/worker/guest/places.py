"""Tells an env's acts from libraries', and paths that each new env has anew from fixed ones.

Workers and guests both use it.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from types import FrameType

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# What these do is no state of an env's: imports, questions about the box, caches, locks and videos.
_HOUSEKEEPERS = (
    "importlib._bootstrap", "platform.", "uuid.", "ctypes.util.", "filelock.", "numba.", "joblib.memory.",
    "matplotlib.font_manager.", "torch._inductor.", "torch._dynamo.", "pygame.sysfont.", "moviepy.",
    "imageio_ffmpeg.", "gymnasium.wrappers.rendering.", "gymnasium.wrappers.vector.rendering.",
)  # fmt: skip
_WATCHERS = {__name__, f"{__package__}.outside"} | {
    f"farm.worker.process.{name}" for name in ("audit", "outside_files", "programs", "logs")
}
_PROBES = {"stat": True, "lstat": True, "getsize": True, "getmtime": True, "exists": False, "lexists": False}
_PROBES.update(isfile=False, is_file=False)
LOCAL_HOSTS = ("localhost", "127.", "::1", "0.0.0.0")  # how their names begin
_RANDOM = re.compile(r"[0-9a-f]{12}")


def is_housekeeping(path: str = "") -> bool:
    """Whether the caller works for a library or for the farm, and not for the env."""
    in_library = False
    for frame in _callers():
        module, file = f"{frame.f_globals.get('__name__')}.", str(frame.f_globals.get("__file__"))
        if module.startswith(_HOUSEKEEPERS):
            return True
        if module.startswith("farm."):
            return not in_library
        if _is_installed(frame):
            in_library = True
            if "/.cache/" in path or path.startswith((os.environ.get("XDG_CACHE_HOME") or "\0") + os.sep):
                return True
        elif not file.startswith(_STANDARD_LIBRARY):
            return False
    return False


def is_in_reset() -> bool:
    return any(frame.f_code.co_name == "reset" for frame in _callers())


def asks_for_size() -> bool | None:
    """In `os.stat`: whether the env wants more than whether a file exists. None if a library has asked."""
    sized = True
    for frame in _callers():
        if not str(frame.f_globals.get("__file__")).startswith(_STANDARD_LIBRARY) or _is_installed(frame):
            return None if is_housekeeping() else sized
        if frame.f_code.co_name not in _PROBES:
            break
        sized = _PROBES[frame.f_code.co_name]
    return None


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


def is_system(path: str) -> bool:
    return path.startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")


def name_of_server(address: object) -> str:
    """From the argument of a socket's `connect`."""
    if isinstance(address, tuple):
        return ":".join(map(str, address[:2]))
    return os.fsdecode(address) if isinstance(address, bytes) else str(address)


def has_children() -> bool:
    """It reaps none of them."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _is_installed(frame: FrameType) -> bool:
    return "-packages" + os.sep in str(frame.f_globals.get("__file__"))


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
