"""A worker's parent: it enforces deadlines and --worker-memory, keeps the log, and leaves no descendant.

It is forked from the template or a snapshot, or else runs under `python -S -I`. So it uses the standard
library alone. It outlives the daemon.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
from time import monotonic

from farm.worker.process import command_line, files, memory, proc, status_block

LOG_BYTES = 1 << 20  # each of two files
_LOW_BYTES, _LOW_LOG_BYTES = 2 << 20, 32 << 10  # logs leave the last of the disk to new workers
_STOP_SECONDS = 2.0
_STACK_SECONDS, _STARVED_SECONDS = 0.15, 0.5
_LONGEST_NAP = 3600.0
_DISCARD_SECONDS = 0.5
# A keeper that was forked from a snapshot holds all of its memory, and a new interpreter about 8 MiB.
_SHED_BYTES, _SHED_SECONDS = 96 << 20, 1.0
_PYTHON, _BOOT = sys.executable, os.path.normpath(os.path.join(__file__, "../../../boot.py"))
_SIGNALS = (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_libc_prctl = ctypes.CDLL(None).prctl
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Log:
    def __init__(self, folder: str, status: status_block.Status) -> None:
        self._status = status
        self._path = os.path.join(folder, files.LOG)
        self._old_path = os.path.join(folder, files.OLD_LOG)
        self._size = os.path.getsize(self._path) if os.path.exists(self._path) else 0

    def write(self, data: bytes) -> None:
        try:
            disk = os.statvfs(os.path.dirname(self._path))
            is_low = disk.f_bavail * disk.f_frsize < _LOW_BYTES and disk.f_blocks
            if self._size and self._size + len(data) > (_LOW_LOG_BYTES if is_low else LOG_BYTES):
                self._status.log_start += self._size
                self._size = 0
                os.replace(self._path, self._old_path)
            with open(self._path, "ab", opener=_private) as file:
                self._size += file.write(data)
        except OSError:
            pass  # a full disk must not stop the env


class Keeper:
    def __init__(self, folder: str, orders: int, orphan_timeout: float, pid: int, output: int) -> None:
        self._folder = folder
        self._pid, self._output = pid, output
        self._orders = orders
        self._orphan_timeout = orphan_timeout
        self._status = status_block.open_block(folder)
        self._log = Log(folder, self._status)
        limited = self._status.memory_limit
        self._memory = memory.Watch(pid, self._status, folder) if limited else None
        self._shed_at = float("inf")
        self._why = "died"
        self._code: int | None = None
        self._kill_at: float | None = None
        self._daemon_listens = True
        self._wanted_at = monotonic()  # when there last was a daemon or a holder

        proc.set_oom_score(self._status.oom_score)  # a snapshot has passed on a worker's
        os.set_blocking(output, False)
        self._signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def run(self, of_snapshot: bool = False) -> None:
        if of_snapshot and memory.resident("self") > _SHED_BYTES:
            self._shed_at = monotonic() + _SHED_SECONDS  # a planner's copies end sooner
        try:
            self._reap()
            while self._code is None:
                if monotonic() > self._shed_at:
                    self._shed_memory()
                self._wait(self._nap())
                self._reap()
                if self._code is None:
                    self._enforce(monotonic())
        finally:
            _kill_descendants()
        while self._copy_output():
            pass
        try:
            path = os.path.join(self._folder, files.EXIT)
            with open(path + ".tmp", "w", opener=_private) as file:
                file.write(f"{self._code} {self._why}")
            os.replace(path + ".tmp", path)
        except OSError:
            pass

    def _shed_memory(self) -> None:
        """Goes on in a new interpreter, or a closed snapshot's memory would stay as long as its copy."""
        self._shed_at = float("inf")
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        self._wait(0)
        if self._code is None and self._kill_at is None and self._output >= 0:
            for fd in (self._orders, self._output):
                os.set_inheritable(fd, True)
            words = (self._folder, self._orders, self._output, self._orphan_timeout, self._pid)
            with contextlib.suppress(OSError):
                os.execv(_PYTHON, [_PYTHON, "-S", "-I", _BOOT, command_line.KEEPER, *map(str, words)])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)

    def _nap(self) -> float:
        """Until a deadline could pass at the soonest. A worker that sets a sooner one wakes us."""
        if self._kill_at:
            return 0.1
        seconds = min(self._status.shortest_seconds or _LONGEST_NAP, self._shed_at - monotonic())
        if deadline := self._status.deadline:
            seconds = min(seconds, deadline - monotonic())
        if self._memory:
            seconds = min(seconds, self._memory.next_look - monotonic())
        return max(0.01, min(seconds, _LONGEST_NAP if self._daemon_listens else 1.0))

    def _wait(self, seconds: float) -> None:
        poller = select.poll()
        for fd in (self._signals, self._output, self._orders if self._daemon_listens else -1):
            if fd >= 0:
                poller.register(fd, select.POLLIN)
        ready = dict(poller.poll(seconds * 1000))
        if self._output in ready:
            self._copy_output()
        if self._signals in ready and set(os.read(self._signals, 4096)) - {signal.SIGCHLD}:
            self._stop()
        if self._orders in ready or not self._daemon_listens:
            self._read_orders()

    def _copy_output(self) -> bool:
        if self._output < 0:
            return False
        try:
            data = os.read(self._output, 1 << 16)
        except BlockingIOError:
            return False
        if data:
            self._log.write(data)
        else:
            self._output = -1
        return bool(data)

    def _read_orders(self) -> None:
        try:
            orders = os.read(self._orders, 4096)
        except BlockingIOError:
            self._daemon_listens = True
            return
        if self._daemon_listens:  # until a moment ago at least, however long we have slept
            self._wanted_at = monotonic()
        self._daemon_listens = bool(orders)
        if files.FLUSH in orders:
            self._copy_output()
            self._status.flushes += 1
        if files.EXPIRE in orders:
            self._expire(None)
        elif files.DISCARD in orders:
            self._why, self._kill_at = "stopped", monotonic() + _DISCARD_SECONDS
            os.kill(self._pid, files.DISCARD_SIGNAL)
        elif files.STOP in orders:
            self._stop()

    def _reap(self) -> None:
        while self._code is None:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            if pid == self._pid:
                self._code = os.waitstatus_to_exitcode(status)

    def _enforce(self, now: float) -> None:
        deadline = self._status.deadline
        if self._daemon_listens or self._status.attached:
            self._wanted_at = now
        if self._memory and self._memory.is_exceeded(now):
            self._kill("memory")
        elif deadline and now > deadline:
            self._expire(deadline)
        elif self._kill_at and now > self._kill_at and self._status.phase != status_block.CLEARING:
            os.kill(self._pid, signal.SIGKILL)
        elif now > self._wanted_at + self._orphan_timeout:
            self._stop()

    def _stop(self) -> None:
        if self._kill_at is None:
            self._why, self._kill_at = "stopped", monotonic() + _STOP_SECONDS
            os.kill(self._pid, signal.SIGTERM)
            os.kill(self._pid, signal.SIGCONT)

    def _expire(self, deadline: float | None) -> None:
        """Asks for the stack, then kills, unless the call has ended meanwhile."""
        self._ask_for_stacks([self._pid])
        if guests := [pid for pid in proc.descendants(self._pid) if proc.name(pid) == command_line.GUEST]:
            self._ask_for_stacks(guests)  # last, so that their stacks end the log
        if deadline in (None, self._status.deadline):
            self._kill("timeout")
            if self._status.deadline > monotonic():  # the daemon would name it as the cause
                self._status.deadline = 0

    def _ask_for_stacks(self, pids: list[int]) -> None:
        self._copy_output()
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, files.STACK_SIGNAL)
        if self._output >= 0 and any(proc.stat(pid)[:1] == [b"R"] for pid in pids):
            poller = select.poll()  # on a busy box it may wait for a core before it can begin
            poller.register(self._output, select.POLLIN)
            poller.poll(_STARVED_SECONDS * 1000)
        select.select([], [], [], _STACK_SECONDS)

    def _kill(self, why: str) -> None:
        self._why = why
        os.kill(self._pid, signal.SIGKILL)
        self._code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _prctl(option: int, value: int) -> None:
    _libc_prctl(option, value, 0, 0, 0)


def fork_worker(
    folder: str,
    orders: int,
    control: int,
    orphan_timeout: float,
    outputs: list[int],
    of_snapshot: bool = False,
) -> None:
    """Makes this process a keeper, and returns only in its child, whose `outputs` then lead to the log."""
    command_line.set_role(command_line.KEEPER)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # until the keeper's handlers are in place
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    output, into = os.pipe()
    keeper = os.getpid()
    if pid := os.fork():
        try:
            os.close(into)
            os.close(control)
            Keeper(folder, orders, orphan_timeout, pid, output).run(of_snapshot)
        finally:
            os._exit(0)  # at once: our end of the FIFO closing is what frees the slot
    command_line.set_role(command_line.WORKER)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != keeper:
        os._exit(1)
    proc.set_oom_score(proc.KILLED_FIRST)
    os.setpgid(0, 0)  # an env that signals its own group must not hit the keeper
    for fd in outputs:
        os.dup2(into, fd, os.get_inheritable(fd))
    for fd in (output, into, orders):
        os.close(fd)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _kill_descendants() -> None:
    """Orphans become our children, so killing children until none is left gets them all."""
    try:
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            doomed = [pid for pid in proc.children(os.getpid()) if not command_line.outlives_worker(pid)]
            if not doomed:
                return
            for pid in doomed:
                os.kill(pid, signal.SIGKILL)  # not reaped yet, so the pid is still theirs
            select.select([], [], [], 0.005)
    except (ChildProcessError, PermissionError):
        pass


def main() -> None:
    """For a worker in a fresh interpreter, or for the running one of a keeper that has shed its memory."""
    folder, orders, control, orphan_timeout, *running = sys.argv[1:]
    if running:  # the third is then its output
        command_line.set_role(command_line.KEEPER)
        Keeper(folder, int(orders), float(orphan_timeout), int(running[0]), int(control)).run()
        os._exit(0)
    fork_worker(folder, int(orders), int(control), float(orphan_timeout), [1, 2])
    arguments = (sys.argv[0], command_line.WORKER, folder, control, command_line.PADDING)
    os.execv(sys.executable, [sys.executable, "-u", *arguments])
