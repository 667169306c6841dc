"""A worker's status block: a few floats in a mapped file, so writing one costs no system call.

Times are `time.monotonic()`, which all processes of a box share. Only the daemon writes DUE, and
only the worker writes the rest while it lives. The keeper imports this file, so it uses the standard
library alone.
"""

import mmap
import os
from time import monotonic

PHASE = 0
DEADLINE = 1  # of the call that is running, or 0
INDEX = 2  # the env that the call is in, or -1
ATTACHED = 3  # a stream is open
QUIET_SINCE = 4  # when the last call or stream ended
ENDED = 5  # the tag of the last lease that ended here
DUE = 6  # move the envs away, each at its next reset
PID = 7
ENVS = 8
STEPS = 9
STEP_SECONDS = 10
RESETS = 11
ALLOWED_SECONDS = 12  # how long the running call was given

STARTING, IDLE, BUILDING, SERVING, CLEARING = range(5)

_BYTES = 256


def open_block(folder: str) -> "memoryview[float]":
    fd = os.open(os.path.join(folder, "page"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if os.fstat(fd).st_size < _BYTES:
            os.pwrite(fd, bytes(_BYTES), 0)  # on a full disk this fails, and a sparse file would crash us
        return memoryview(mmap.mmap(fd, _BYTES)).cast("d")
    finally:
        os.close(fd)


def set_deadline(status: "memoryview[float]", seconds: float) -> None:
    """The keeper kills the worker after `seconds`, unless DEADLINE has changed by then."""
    status[ALLOWED_SECONDS] = seconds
    status[DEADLINE] = monotonic() + seconds


def tag(lease: str) -> int:
    """A lease's short id as a number. It is no secret."""
    return int(lease[:8], 16) + 1
