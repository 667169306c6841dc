"""What /proc says about processes, and their OOM scores. The keeper imports this file too."""

import contextlib
import os
import signal

# Indices into `stat`.
PARENT, FLAGS, MINOR_FAULTS, MAJOR_FAULTS, RSS, EXIT_SIGNAL, ARG_START, ARG_END = 1, 6, 7, 9, 21, 35, 45, 46
EXIT_STATUS = 49

# Some kernels are built without these files.
LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
KILLED_FIRST = 1000  # the highest OOM score
_OOM_SCORE = "/proc/self/oom_score_adj"


def read(path: str) -> bytes:
    """A file under /proc. It is empty if the process has gone, or is not ours to see."""
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def stat(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the process's name."""
    return read(f"{pid}/stat").rpartition(b")")[2].split()


def name(pid: int | str) -> bytes:
    return read(f"{pid}/stat").partition(b"(")[2].rpartition(b")")[0]


def open_files(pid: int) -> set[tuple[int, ...]]:
    """The inode and device of each. They tell which process it is, since a pid may have become another's."""
    found = set()
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            found.add(identity(f"/proc/{pid}/fd/{fd}"))
    return found - {()}


def identity(path: str) -> tuple[int, ...]:
    try:
        return os.stat(path)[1:3]
    except OSError:
        return ()


def arguments(pid: int) -> list[str]:
    """A process that has died has none."""
    return os.fsdecode(line).split("\0") if (line := read(f"{pid}/cmdline")) else []


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def descendants(pid: int) -> list[int]:
    return [one for child in children(pid) for one in (child, *descendants(child))]


def children(pid: int) -> list[int]:
    """Without `LISTS_CHILDREN` this reads about every process of the box."""
    if not LISTS_CHILDREN:
        return [one for one in pids() if (fields := stat(one)) and int(fields[PARENT]) == pid]
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except (FileNotFoundError, ProcessLookupError):
        return []
    return [int(child) for thread in threads for child in read(f"{pid}/task/{thread}/children").split()]


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else "a signal"
    return f"was killed by {name} (signal {-code})"


def oom_score() -> int:
    try:
        with open(_OOM_SCORE, "rb") as file:
            return int(file.read())
    except OSError:
        return 0


def set_oom_score(score: int) -> None:
    """Any process may raise its own, and lower it again as far as the last that a privileged one had set."""
    try:
        with open(_OOM_SCORE, "wb", buffering=0) as file:
            file.write(b"%d" % score)
    except OSError:
        pass  # among equal scores the kernel takes the largest process, which a keeper is not
