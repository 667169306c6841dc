"""A worker in a thread of this process, for breakpoints. The daemon cannot tell it from any other."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
import traceback
from pathlib import Path

import msgspec

from farm.daemon.settings import Settings
from farm.worker.config import Assignment
from farm.worker.process import control_socket, files
from farm.worker.serving.server import Server

_TICK_SECONDS = 0.02
_STOP_SECONDS = 2.0
_open_orders: set[int] = set()


class ThreadWorker:
    """A `Launcher`. One thread serves; another stands in for the keeper, as far as a thread can."""

    def __init__(self, settings: Settings, folder: Path, slot: int, orders: int, control: socket.socket):
        self._folder = folder
        assignment = msgspec.json.decode((folder / files.CONFIG).read_bytes(), type=Assignment)
        self._control = control.dup()
        self._server = Server(str(folder), self._control, assignment)
        self._code = 0
        self._orders = os.dup(orders)
        _open_orders.add(self._orders)
        self._worker = threading.Thread(target=self._serve, name=f"farm-worker-{slot}", daemon=True)
        self._keeper = threading.Thread(target=self._keep, name=f"farm-keeper-{slot}", daemon=True)
        self._worker.start()
        self._keeper.start()

    def wait(self) -> None:
        self._keeper.join()

    def _serve(self) -> None:
        with self._control:
            try:
                self._server.run()
            except BaseException as error:  # a failed import, or the env's sys.exit
                self._code = error.code if isinstance(error, SystemExit) and type(error.code) is int else 1
                with contextlib.suppress(OSError):
                    (self._folder / files.LOG).write_text(traceback.format_exc(), errors="replace")
            self._server.close()

    def _keep(self) -> None:
        try:
            why = "stopped" if self._await_stop() else "died"
            # A thread cannot be killed. One that stays in a call closes its envs when that returns.
            give_up = time.monotonic() + _STOP_SECONDS
            while self._worker.is_alive() and (self._server.closing or time.monotonic() < give_up):
                self._server.stop()
                control_socket.send(str(self._folder), control_socket.Command("wake", ""))
                self._worker.join(_TICK_SECONDS)
            with contextlib.suppress(OSError):
                (self._folder / files.EXIT).write_text(f"{self._code % 256} {why}")
        finally:
            _open_orders.discard(self._orders)
            os.close(self._orders)  # this frees the slot

    def _await_stop(self) -> bool:
        """False if the worker has ended by itself. An order to expire it is passed over."""
        poller = select.poll()
        poller.register(self._orders, select.POLLIN)
        while self._worker.is_alive():
            if poller.poll(_TICK_SECONDS * 1000):
                orders = os.read(self._orders, 4096)
                if not orders or files.STOP in orders:  # no daemon will adopt a thread
                    return True
        return False


def _close_inherited() -> None:
    # A forked child's copy would hide a worker's end from the daemon.
    while _open_orders:
        os.close(_open_orders.pop())


os.register_at_fork(after_in_child=_close_inherited)
