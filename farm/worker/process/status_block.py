"""A worker's status block: a few floats in a mapped file, so writing one costs no system call.

Times are `time.monotonic()`, which all processes of a box share. The daemon writes DUE, MEMORY_LIMIT and
OOM_SCORE, the keeper LOG_START, FLUSHES and MEMORY_USED, and the worker the rest. The keeper imports this
file, so it uses the standard library alone.
"""

import ctypes
import mmap
import os
import signal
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
KEEPER = 13  # its pid
SHORTEST_SECONDS = 14  # no call gets less, so the keeper may sleep this long
OUTDATED = 15  # it exits to be started again, with the code that is on disk now
LOG_START = 16  # how much it had printed when its present log file began
FLUSHES = 17
REPLAYED_STEPS = 18  # they are no work for the trainer, and so not in STEPS
MEMORY_LIMIT = 19  # --worker-memory in bytes, or 0
MEMORY_USED = 20  # what the keeper found when it killed the worker for that
MEMORY_QUESTION = 21  # the worker waits until the keeper has looked, and has set this to 0 again
OOM_SCORE = 22  # the daemon's oom_score_adj, which the keeper takes too

STARTING, IDLE, BUILDING, SERVING, CLEARING = range(5)
OUTDATED_ITSELF, OUTDATED_WITH_TEMPLATE = 1, 2

_FILE, _BYTES = "status", 256
_MAP_FIXED = 0x10


def open_block(folder: str) -> "memoryview[float]":
    fd = os.open(os.path.join(folder, _FILE), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if os.fstat(fd).st_size < _BYTES:
            os.pwrite(fd, bytes(_BYTES), 0)  # on a full disk this fails, and a sparse file would crash us
        return memoryview(mmap.mmap(fd, _BYTES)).cast("d")
    finally:
        os.close(fd)


def move(status: "memoryview[float]", folder: str) -> None:
    """For a copy of a worker: the same view, which many objects hold, now shows the block in `folder`."""
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(status)))
    with open(os.path.join(folder, _FILE), "r+b") as file:
        rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.mmap(address, ctypes.c_size_t(_BYTES), rights, flags, file.fileno(), ctypes.c_long(0)) == -1:
            raise OSError(ctypes.get_errno(), "The status block could not be mapped.")


def wake_keeper(status: "memoryview[float]") -> None:
    if keeper := int(status[KEEPER]):
        os.kill(keeper, signal.SIGCHLD)


def set_deadline(status: "memoryview[float]", seconds: float) -> None:
    """The keeper kills the worker after `seconds`, unless DEADLINE has changed by then."""
    status[ALLOWED_SECONDS] = seconds
    status[DEADLINE] = monotonic() + seconds
    wake_keeper(status)


def tag(lease: str) -> int:
    """A lease's short id as a number. It is no secret."""
    return int(lease[:8], 16) + 1
