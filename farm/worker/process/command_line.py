"""What a forked process is: keepers and the daemon tell by its name, and `ps` shows it in its command line.

The line reads `python ... boot.py ROLE FOLDER`, where the kernel lets it be rewritten. The keeper imports
this file too.
"""

import ctypes
import os

from farm.worker.process import proc

KEEPER, WORKER = "farm.worker.process.keeper", "farm.worker.main"
TEMPLATE, SNAPSHOT = "farm.worker.template", "farm.worker.snapshot"
GUEST = b"farm-guest"  # the name that farm/worker/guest/process.py takes
PADDING = " " * 48  # a last argument, since a line cannot grow

_NAMES = {KEEPER: b"farm-keeper", SNAPSHOT: b"farm-snapshot"}
_PYTHON = proc.name("self")
_PR_SET_NAME = 15
_libc = ctypes.CDLL(None)


def set_role(role: str) -> None:
    _libc.prctl(_PR_SET_NAME, _NAMES.get(role, _PYTHON), 0, 0, 0)


def rewrite(role: str, folder: str) -> None:
    start, end = [*map(int, proc.stat("self")[proc.ARG_START : proc.ARG_END + 1]), 0, 0][:2]
    if 0 < start < end:  # gVisor does not say where the line is
        old = ctypes.string_at(start, end - start)
        new = old.partition(b"\0farm.worker.")[0] + b"\0" + os.fsencode(f"{role}\0{folder}")
        ctypes.memmove(start, new[: len(old) - 1].ljust(len(old), b"\0"), len(old))


def mark_children(folder: str) -> None:
    """/proc shows a variable that is set this late only for programs, and so for no snapshot or copy."""
    os.environ["FARM_WORKER_NAME"] = os.path.basename(folder)


def descends_from(pid: int, worker: str) -> bool:
    """Even if it has left the session: a program has the worker's variable, and a fork its command line."""
    marked = f"FARM_WORKER_NAME={worker}".encode() in proc.read(f"{pid}/environ").split(b"\0")
    words = [os.path.basename(word) for word in proc.arguments(pid)]
    return (marked or (WORKER in words and worker in words)) and not outlives_worker(pid)


def role_of(pid: int) -> str | None:
    """KEEPER, SNAPSHOT or neither."""
    name = proc.name(pid)
    return next((role for role, own in _NAMES.items() if own == name), None)


def outlives_worker(pid: int) -> bool:
    """Snapshots, and the keepers that they start, descend from a worker and yet are not its env's."""
    # A keeper that sheds its memory has no name of its own while its new interpreter starts.
    return role_of(pid) is not None or proc.arguments(pid)[4:5] == [KEEPER]
