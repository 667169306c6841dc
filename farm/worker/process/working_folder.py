"""Under `fetch_to` each env runs in a folder of its own, whose files its holder fetches through the daemon.

Those folders lie in the worker's temporary folder, so a snapshot holds them and each copy has its own.
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

from farm.worker.guest import places
from farm.worker.process import folder_store

_NAME = ".envfarm-files"
_root, _index = "", -1
before: str | None = None  # the folder that the process has left for them


def begin(temporary: str) -> None:
    """The process then serves no other lease."""
    global _root, before
    before = before or places.working_folder()
    sys.path[:] = map(os.path.abspath, sys.path)
    os.makedirs(_root := os.path.join(temporary, _NAME), exist_ok=True)


def is_in_use() -> bool:
    return bool(_root)


def enter(index: int) -> None:
    """Before any code of the env at `index` runs. An env that is alone may change folders as it likes."""
    global _index
    if _root and index != _index:
        try:
            os.chdir(path := f"{_root}/{index}")
        except FileNotFoundError:
            os.makedirs(path)
            os.chdir(path)
        _index = index


def offer(worker: Path, owner: str, lease: str) -> None:
    """To that lease's holder. A copy's files lie one folder deeper in the store."""
    if _root:
        nested = os.path.join(*Path(_root).parts[-2:])
        folder_store.offer_files(worker, folder_store.files_name(owner, lease, worker.name), (nested, _NAME))
