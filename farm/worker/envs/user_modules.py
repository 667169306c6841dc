"""The user's modules that this process has imported, and whether they have changed on disk since."""

from __future__ import annotations

import itertools
import os
import sys
import time
from typing import NamedTuple
from zlib import crc32

from farm.worker.config import Config

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS = ("farm", "farm_client", "__main__")


class _File(NamedTuple):
    path: str
    signature: tuple[int, ...] | None  # None if it was edited while it was being imported
    version: int


_files: dict[str, _File] = {}
_preloaded: set[str] = set()
_last_of_ours: str | None = None
_recorded_at = 0.0


def begin() -> None:
    """All that has been imported so far is ours, or has been recorded."""
    global _last_of_ours
    _last_of_ours = next(reversed(sys.modules))
    before_importing()


def before_importing() -> None:
    global _recorded_at
    _recorded_at = time.time()


def record(config: Config, *, preloaded: bool = False) -> None:
    """Of installed packages only those that the operator has named count, each by its first file."""
    targets = (*config.imports, *(target or name for name, target in config.envs.items()))
    named = {target.partition(":")[0].partition(".")[0] for target in targets}
    for name in list(itertools.takewhile(lambda name: name != _last_of_ours, reversed(sys.modules))):
        path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if name in _files or not isinstance(path, str) or name.partition(".")[0] in _OURS:
            continue
        installed = path.startswith(_STANDARD_LIBRARY) or "-packages" + os.sep in path
        if (name in named or not installed) and (file := _read(os.path.abspath(path))):
            _files[name] = file
    if preloaded:
        _preloaded.update(_files)
        begin()  # a worker that looked at these modules again would copy the page of each
    before_importing()


def forget(name: str) -> None:
    _files.pop(name, None)


def changed() -> list[str]:
    return [
        name for name, file in _files.items() if not file.signature or _signature(file.path) != file.signature
    ]


def is_preloaded(name: str) -> bool:
    return name in _preloaded


def versions() -> dict[str, int]:
    """By content, so that two boxes with the same code agree."""
    return {name: file.version for name, file in _files.items()}


def _signature(path: str) -> tuple[int, ...] | None:
    try:
        facts = os.stat(path)
    except OSError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


def _read(path: str) -> _File | None:
    if (signature := _signature(path)) is None:  # as for a module in a zip file
        return None
    version = signature[1]
    if path.endswith(".py"):
        with open(path, "rb") as file:
            version = crc32(file.read())
    edited_meanwhile = _recorded_at < signature[3] / 1e9 <= time.time()
    return _File(path, None if edited_meanwhile else signature, version)
