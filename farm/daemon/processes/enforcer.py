"""Sees to it that a worker which was ordered to end does, even if its keeper is frozen."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import psutil

from farm.daemon.processes.process import Process
from farm.worker.process import command_line, files, proc

# What follows an order, and after how long. A close that is within its deadline puts off all but the first.
_WAKE_SECONDS, _KILL_SECONDS, _STUCK_SECONDS, _GIVE_UP_SECONDS = 2.0, 10.0, 13.0, 18.0


@dataclass
class _Order:
    given: float
    last_closing: float  # when the worker was last seen closing
    woken: bool = False
    kill_due: bool = False
    killed: bool = False  # its keeper was found, too


class Enforcer:
    def __init__(self, processes: Mapping[str, Process]) -> None:
        self._processes = processes
        self._orders: dict[str, _Order] = {}

    def order(self, name: str, what: bytes, now: float) -> None:
        self._processes[name].order(what)
        self._orders.setdefault(name, _Order(now, now))

    def forget(self, name: str) -> bool:
        """Returns whether we had to kill its keeper."""
        order = self._orders.pop(name, None)
        return bool(order and order.killed)

    def enforce(self, now: float) -> None:
        due: dict[str, _Order] = {}
        for name, order in self._orders.items():
            if self._processes[name].is_closing():
                order.last_closing = now
            if not order.kill_due and now > order.last_closing + _KILL_SECONDS:
                order.kill_due, due[name] = True, order
            elif not order.woken and now > order.given + _WAKE_SECONDS:
                order.woken, due[name] = True, order
        for name, keeper in _keepers({name: self._processes[name] for name in due}):
            with contextlib.suppress(psutil.Error):
                if due[name].kill_due:
                    due[name].killed = True
                    _kill_tree(keeper)
                else:  # a keeper that runs again obeys, and lets the envs close in good order
                    keeper.send_signal(signal.SIGCONT)

    def closing(self) -> list[str]:
        return [name for name in self._orders if self._processes[name].is_closing()]

    def stuck(self, now: float) -> list[str]:
        """Those that have outlived SIGKILL, as in a frozen cgroup or on a disk that hangs."""
        return [name for name, order in self._orders.items() if now > order.last_closing + _STUCK_SECONDS]

    def has_nothing_to_wait_for(self, now: float) -> bool:
        return all(now > order.last_closing + _GIVE_UP_SECONDS for order in self._orders.values())


def _keepers(workers: Mapping[str, Process]) -> Iterator[tuple[str, psutil.Process]]:
    """By the FIFOs that they read, since a stored pid may have become a stranger's."""
    names = {proc.identity(str(worker.folder / files.ORDERS)): name for name, worker in workers.items()}
    for pid in filter(command_line.outlives_worker, psutil.pids() if workers else ()):
        for fifo in proc.open_files(pid) & names.keys():
            with contextlib.suppress(psutil.Error):
                yield names[fifo], psutil.Process(pid)


def _kill_tree(keeper: psutil.Process) -> None:
    doomed = [keeper]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            doomed += [child for child in process.children() if not command_line.outlives_worker(child.pid)]
    for process in reversed(doomed):
        with contextlib.suppress(psutil.Error):
            process.kill()
