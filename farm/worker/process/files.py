"""What lies in a worker's folder, `STATE/workers/NAME`. The keeper imports this file too."""

import os
import signal

CONFIG = "config.json"
CONTROL_SOCKET = "door"  # a Unix socket, through which the daemon passes streams
LOG = "log"
OLD_LOG = "log.1"
EXIT = "exit"  # "CODE WHY", written by the keeper once no descendant is left

# A FIFO that the keeper reads and the daemon writes. Each sees from it whether the other lives, so
# nobody goes by a pid, which may have become a stranger's.
ORDERS = "orders"
STOP, EXPIRE = b"s", b"x"

STACK_SIGNAL = signal.SIGUSR2  # makes the worker write its stack to its log

BELL = os.path.join("..", "..", "bell")  # a FIFO that wakes the daemon


def ring(folder: str) -> None:
    try:
        fd = os.open(os.path.join(folder, BELL), os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(fd, b".")
        finally:
            os.close(fd)
    except OSError:
        pass  # no daemon listens, or it has plenty to wake it
