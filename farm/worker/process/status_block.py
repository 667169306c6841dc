"""A worker's status page: a few floats in a mapped file, so writing one costs no system call.

Times are `time.monotonic()`, which all processes of a box share. Only the daemon writes DUE, and
only the worker writes the rest. The keeper imports this file, so it uses the standard library alone.
"""

import mmap
import os

PHASE = 0
DEADLINE = 1  # of the call that is running, or 0
PLACE = 2  # the env that the call is in, or -1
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


def open_page(folder: str) -> "memoryview[float]":
    fd = os.open(os.path.join(folder, "page"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if os.fstat(fd).st_size < _BYTES:
            os.pwrite(fd, bytes(_BYTES), 0)  # on a full disk this fails, where a sparse page would crash
        return memoryview(mmap.mmap(fd, _BYTES)).cast("d")
    finally:
        os.close(fd)


def tag(lease: str) -> int:
    """A lease's short id as a number. It is no secret."""
    return int(lease[:8], 16) + 1
