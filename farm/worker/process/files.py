"""What lies in a worker's folder, `STATE/workers/NAME`. The keeper imports this file too."""

import os
import signal

CONFIG = "config.json"
CONTROL_SOCKET = "control"  # a Unix socket, through which the daemon passes streams
LOG = "log"
OLD_LOG = "log.1"
READY = "ready"  # in the template's folder, once it forks
BASES = "bases"  # a line "PID FOLDER" for each automatic snapshot of its lease, the oldest first
RECORD = "record.json"  # in a snapshot's folder; its process keeps it open
EXIT = "exit"  # "CODE WHY", written by the keeper once no descendant is left
CAUSE = "cause"  # why the worker has ended itself, if it has

# A FIFO that the keeper reads and the daemon writes. Each sees from it whether the other lives, so
# nobody goes by a pid, which may have become a stranger's.
ORDERS = "orders"
STOP, EXPIRE = b"s", b"x"
FLUSH = b"f"  # copy what the worker has printed so far to the log, and count that in the status block
DISCARD = b"k"  # stop without closing the envs, which live on in a copy

# It makes the worker write its stack to its log. The commands import this file, also on Windows.
STACK_SIGNAL: int = getattr(signal, "SIGUSR2", 0)
DISCARD_SIGNAL = 64  # SIGRTMAX. It makes the worker flush its files and die


def lease_end(lease: str) -> bytes:
    """A line in the log of a worker that serves further leases."""
    return f"== lease {lease[:8]} has ended\n".encode(errors="replace")


def is_read(fifo: str) -> bool:
    """Whether the process at its other end lives."""
    try:
        os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
