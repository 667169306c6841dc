"""A worker's status block: a few numbers in a mapped file, so writing one costs no system call.

Times are `time.monotonic()`, which all processes of a box share. The daemon writes `due`, `memory_limit` and
`oom_score`, the keeper `log_start`, `flushes` and `memory_used`, and the worker the rest. The keeper imports
this file, so it uses the standard library alone.
"""

import ctypes
import mmap
import os
import signal
from time import monotonic


class Status(ctypes.Structure):
    phase: int
    deadline: float  # of the call that is running, or 0
    index: int  # the env that the call is in, or -1
    attached: int  # a stream is open
    quiet_since: float  # when the last call or stream ended
    ended: int  # the tag of the last lease that ended here
    due: int  # move the envs away, each at its next reset
    pid: int
    envs: int
    steps: int
    step_seconds: float
    resets: int
    allowed_seconds: float  # how long the running call was given
    keeper: int  # its pid
    shortest_seconds: float  # no call gets less, so the keeper may sleep this long
    outdated: int  # it exits to be started again, with the code that is on disk now
    log_start: int  # how much it had printed when its present log file began
    flushes: int
    replayed_steps: int  # they are no work for the trainer, and so not in `steps`
    memory_limit: int  # --worker-memory in bytes, or 0
    memory_used: int  # what the keeper found when it killed the worker for that
    memory_question: int  # the worker waits until the keeper has looked, and has set this to 0 again
    oom_score: int  # the daemon's oom_score_adj, which the keeper takes too
    awake: float  # the time, which it writes every AWAKE_SECONDS while its stream is silent


Status._fields_ = [
    (name, ctypes.c_double if kind is float else ctypes.c_int64)
    for name, kind in Status.__annotations__.items()
]

STARTING, IDLE, BUILDING, SERVING, CLEARING = range(5)
OUTDATED_ITSELF, OUTDATED_WITH_TEMPLATE = 1, 2
AWAKE_SECONDS = 5

FILE, _BYTES = "status", 256
_MAP_FIXED = 0x10


def open_block(folder: str) -> Status:
    fd = os.open(os.path.join(folder, FILE), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if os.fstat(fd).st_size < _BYTES:
            os.pwrite(fd, bytes(_BYTES), 0)  # on a full disk this fails, and a sparse file would crash us
        return Status.from_buffer(mmap.mmap(fd, _BYTES))
    finally:
        os.close(fd)


def move(status: Status, folder: str) -> None:
    """For a copy of a worker: the same object, which many objects hold, now shows the block in `folder`."""
    address = ctypes.c_void_p(ctypes.addressof(status))
    with open(os.path.join(folder, FILE), "r+b") as file:
        rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        libc = ctypes.CDLL(None, use_errno=True)
        if libc.mmap(address, ctypes.c_size_t(_BYTES), rights, flags, file.fileno(), ctypes.c_long(0)) == -1:
            raise OSError(ctypes.get_errno(), "The status block could not be mapped.")


def wake_keeper(status: Status) -> None:
    if keeper := status.keeper:
        os.kill(keeper, signal.SIGCHLD)


def set_deadline(status: Status, seconds: float) -> None:
    """The keeper kills the worker after `seconds`, unless the deadline has changed by then."""
    status.allowed_seconds = seconds
    status.deadline = monotonic() + seconds
    wake_keeper(status)


def tag(lease: str) -> int:
    """A lease's short id as a number. It is no secret."""
    return int(lease[:8], 16) + 1
