"""A forked process rewrites its command line, so that `ps`, keepers and the daemon can tell what it is.

The line reads `python ... boot.py ROLE FOLDER`. The keeper imports this file too.
"""

import ctypes
import os

from farm.worker.process import proc

KEEPER, WORKER = "farm.worker.process.keeper", "farm.worker.main"
TEMPLATE, SNAPSHOT = "farm.worker.template", "farm.worker.snapshot"
PADDING = " " * 48  # a last argument, since a line cannot grow


def rewrite(role: str, folder: str) -> None:
    stat = proc.stat("self")
    start, end = int(stat[proc.ARG_START]), int(stat[proc.ARG_END])
    old = ctypes.string_at(start, end - start)
    new = old.partition(b"\0farm.worker.")[0] + b"\0" + os.fsencode(f"{role}\0{folder}")
    ctypes.memmove(start, new[: len(old) - 1].ljust(len(old), b"\0"), len(old))


def role_of(pid: int) -> str | None:
    try:
        words = proc.arguments(pid)
    except OSError:
        return None
    return next((word for word in words if word in (KEEPER, WORKER, TEMPLATE, SNAPSHOT)), None)


def outlives_worker(pid: int) -> bool:
    """Snapshots, and the keepers that they start, descend from a worker and yet are not its env's."""
    return role_of(pid) in (SNAPSHOT, KEEPER)
