"""A forked process rewrites its command line, so that `ps`, keepers and the daemon can tell what it is.

The line reads `python ... boot.py ROLE FOLDER`. The keeper imports this file too.
"""

import ctypes
import os

KEEPER, WORKER = "farm.worker.process.keeper", "farm.worker.main"
TEMPLATE, SNAPSHOT = "farm.worker.template", "farm.worker.snapshot"
PADDING = " " * 48  # a last argument, since a line cannot grow


def rewrite(role: str, folder: str) -> None:
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[45:47])  # arg_start and arg_end
    old = ctypes.string_at(start, end - start)
    new = old.partition(b"\0farm.worker.")[0] + b"\0" + os.fsencode(f"{role}\0{folder}")
    ctypes.memmove(start, new[: len(old) - 1].ljust(len(old), b"\0"), len(old))


def role_of(pid: int) -> str | None:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            words = os.fsdecode(file.read()).split("\0")
    except OSError:
        return None
    return next((word for word in words if word in (KEEPER, WORKER, TEMPLATE, SNAPSHOT)), None)


def outlives_worker(pid: int) -> bool:
    """Snapshots, and the keepers that they start, descend from a worker and yet are not its env's."""
    return role_of(pid) in (SNAPSHOT, KEEPER)


def children_of(pid: int) -> list[int]:
    """For a process with one thread."""
    try:
        with open(f"/proc/{pid}/task/{pid}/children", "rb") as file:
            return list(map(int, file.read().split()))
    except FileNotFoundError:  # some kernels are built without it
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and _parent_of(name) == pid]


def _parent_of(pid: str) -> int | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return None
