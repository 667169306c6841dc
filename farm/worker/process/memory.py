"""--worker-memory: a keeper's measure of its worker, its descendants and its automatic snapshots.

The measure is PSS, which counts a shared page in equal parts for its sharers. Reading it makes the kernel
walk a process's page tables, so it is read only when cheap counters say that the limit may be passed.
The keeper imports this file, so it uses the standard library alone.
"""

import contextlib
import mmap
import os
import signal
from time import monotonic, process_time, sleep

from farm.worker.process import command_line, files, proc, status_block

_STEADY_SECONDS, _GROWING_SECONDS = 1.0, 0.1  # between two looks
_GROWTH = 0.01  # of the limit, from one look to the next
_MOST_CPU = 0.02  # of a core, however large the worker is
_PSS_SECONDS = 30.0  # no counter shows that another process has stopped sharing our pages
_CONFIRM_SECONDS = 0.02
_ANSWER_SECONDS = 2.0
_MOST_NEW_PIDS = 2000  # with more, listing /proc is quicker than trying each


class Watch:
    def __init__(self, worker: int, status: status_block.Status, folder: str) -> None:
        self._folder = folder
        self.next_look = monotonic() + _GROWING_SECONDS
        self._status, self._limit = status, status.memory_limit
        self._family = _Family(worker)
        self._counters: dict[int, tuple[int, int]] = {}
        self._at_most = 0  # what the PSS can be by now
        self._pss_expires = 0.0

    def is_exceeded(self, now: float) -> bool:
        """Looks if it is time, or if the worker has asked. The figure goes to the status block."""
        status = self._status
        if now < self.next_look and not status.memory_question:
            return False
        asked, began, before = status.memory_question, process_time(), self._at_most
        try:
            # Twice: a page counts double while a child starts by vfork, or if one exits as we read.
            if self._measure(now) > self._limit:
                sleep(_CONFIRM_SECONDS)
                if self._measure(now) > self._limit and (used := self._give_up_snapshots()) > self._limit:
                    status.memory_used = used
                    return True
        except OSError:
            pass  # the box is out of descriptors or memory, which must not end a healthy worker
        pause = _GROWING_SECONDS if self._at_most - before > _GROWTH * self._limit else _STEADY_SECONDS
        self.next_look = now + max(pause, (process_time() - began) / _MOST_CPU)
        if asked:
            status.memory_question = 0
        return False

    def _give_up_snapshots(self) -> int:
        """Ends the oldest, which can make room unless the worker is too large by itself. Gives its PSS."""
        snapshots = self._snapshots()
        used = sum(pss(pid) for pid in self._counters if pid not in snapshots)
        if snapshots and used <= self._limit:
            with contextlib.suppress(ProcessLookupError):
                os.kill(snapshots[0], signal.SIGKILL)  # the daemon clears its folder away
        return used

    def _snapshots(self) -> list[int]:
        try:
            with open(os.path.join(self._folder, files.BASES)) as file:
                lines = [line.rstrip("\n").partition(" ") for line in file if line.endswith("\n")]
        except FileNotFoundError:
            return []
        records = {int(pid): proc.identity(os.path.join(folder, files.RECORD)) for pid, _, folder in lines}
        return [pid for pid, record in records.items() if record in proc.open_files(pid)]

    def _measure(self, now: float) -> int:
        """The PSS if it is above the limit, and otherwise some bound on it that is not."""
        counters, before = self._family.counters(), self._counters
        counters |= {pid: (resident(pid), 0) for pid in self._snapshots()}
        for pid, (rss, faults) in counters.items():
            old_rss, old_faults = before.get(pid, (0, 0))
            # A write to a shared page raises the PSS and not the RSS, but it is a page fault.
            self._at_most += max(rss - old_rss, 0) + max(faults - old_faults, 0) * mmap.PAGESIZE
        self._counters = counters
        if (total := sum(rss for rss, _ in counters.values())) <= self._limit:
            self._at_most = total
        elif self._at_most > self._limit or now > self._pss_expires:
            self._at_most, self._pss_expires = sum(map(pss, counters)), now + _PSS_SECONDS
        return self._at_most


def await_look(status: status_block.Status) -> None:
    """For a worker. It does not return if the keeper finds the limit passed."""
    status.memory_question, give_up = 1, monotonic() + _ANSWER_SECONDS
    status_block.wake_keeper(status)
    while status.memory_question and monotonic() < give_up:
        sleep(0.0005)


class _Family:
    """The keeper's descendants, without snapshots and their copies."""

    def __init__(self, worker: int) -> None:
        self._pids = [worker]
        self._last_pid = worker
        self._unborn: list[int] = []

    def counters(self) -> dict[int, tuple[int, int]]:
        """Each one's RSS in bytes, and its page faults."""
        children: dict[int, list[int]] = {}
        stats = {} if proc.LISTS_CHILDREN else self._candidates()
        for pid, stat in stats.items():
            children.setdefault(int(stat[proc.PARENT]), []).append(pid)
        found, parents = {}, [os.getpid()]
        for parent in parents:
            for pid in proc.children(parent) if proc.LISTS_CHILDREN else children.get(parent, ()):
                if pid in found or not (stat := stats.get(pid) or proc.stat(pid)):
                    continue
                # The worker itself is first, and reads like its keeper until it has renamed itself.
                if pid == self._pids[0] or not command_line.outlives_worker(pid):
                    faults = int(stat[proc.MINOR_FAULTS]) + int(stat[proc.MAJOR_FAULTS])
                    found[pid] = int(stat[proc.RSS]) * mmap.PAGESIZE, faults
                    parents.append(pid)
        self._pids[1:] = found.keys() - self._pids[:1]
        return found

    def _candidates(self) -> dict[int, list[bytes]]:
        """The descendants so far, and the box's processes that have started since the last look."""
        last = int(proc.read("loadavg").split()[-1])
        if 0 <= last - self._last_pid <= _MOST_NEW_PIDS:
            new = list(range(self._last_pid + 1, last + 1))
        else:
            new = proc.pids()
        stats = {pid: proc.stat(pid) for pid in (*self._pids, *self._unborn, *new)}
        # A pid is given out a moment before its process shows, so a missing one is tried once more.
        self._last_pid, self._unborn = last, [pid for pid in new if not stats[pid]]
        # A thread has an id too, and -1 for its exit signal.
        return {pid: stat for pid, stat in stats.items() if stat and stat[proc.EXIT_SIGNAL] != b"-1"}


def pss(pid: int) -> int:
    """The RSS stands in for a process that hides its mappings."""
    if kilobytes := proc.read(f"{pid}/smaps_rollup").partition(b"\nPss:")[2].split(None, 1):
        return int(kilobytes[0]) << 10
    return resident(pid)


def resident(pid: int | str) -> int:
    return int(stat[proc.RSS]) * mmap.PAGESIZE if (stat := proc.stat(pid)) else 0
