"""A frozen process that forks a keeper and a worker for each command: the template, or a snapshot."""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
from collections.abc import Callable
from typing import NamedTuple

from farm.worker.process import command_line, control_socket, forkable, keeper
from farm.worker.process.forkable import Descriptors


class Birth(NamedTuple):
    """What a new worker is given."""

    folder: str
    control: socket.socket


def serve(
    listener: socket.socket, descriptors: Descriptors, lifeline: int | None, nap: Callable[[], float | None]
) -> Birth:
    """Returns only in a new worker. Exits once `lifeline` has closed, or `nap` gives no seconds to wait."""
    collecting = gc.isenabled()
    gc.disable()  # a collection would copy every page, and could run an env's finalizers
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener.setblocking(False)
    poller = select.poll()
    for fd in (listener.fileno(), *([] if lifeline is None else [lifeline])):
        poller.register(fd, select.POLLIN)
    while (seconds := nap()) is not None:
        ready = dict(poller.poll(1000 * seconds))
        if listener.fileno() in ready:
            if birth := _start(listener, descriptors, of_snapshot=lifeline is None):
                signal.signal(signal.SIGCHLD, on_child or signal.SIG_DFL)
                if collecting:
                    gc.enable()
                return birth
        elif ready:  # only now, so that every worker that was asked for does start
            break
    os._exit(0)


def _start(listener: socket.socket, descriptors: Descriptors, *, of_snapshot: bool) -> Birth | None:
    command, fds = control_socket.receive_with_descriptors(listener)
    try:
        is_child = command is not None and len(fds) == 2 and not forkable.fork_bare()
    except OSError:  # the daemon sees the keeper's FIFO close
        is_child = False
    if not (is_child and command):
        for fd in fds:
            os.close(fd)
        return None
    orders, control = fds
    try:
        listener.close()
        os.setsid()
        command_line.rewrite(command_line.KEEPER, command.folder)
        keeper.fork_worker(
            command.folder, orders, control, command.orphan_timeout, descriptors.outputs, of_snapshot
        )
        command_line.rewrite(command_line.WORKER, command.folder)
        os.environ["FARM_SLOT"] = str(command.slot)
        command_line.mark_children(command.folder)
        descriptors.reopen()
        return Birth(command.folder, socket.socket(fileno=control))
    except BaseException:
        os._exit(127)
