"""What a worker does to its process before it serves, and how it exits."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

import msgspec

from farm.worker.config import Assignment, Config
from farm.worker.envs import env_warnings, user_modules
from farm.worker.process import command_line, console, files, forkable, status_block
from farm.worker.process.helpers import Fatal
from farm.worker.serving.server import Server

_THREAD_SECONDS = 10.0


class _Stop(BaseException):
    """Not an Exception, so that an env does not swallow it."""


def main() -> None:
    """In a fresh interpreter. The template does as much before it forks."""
    folder, control = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    del sys.argv[1:]  # some simulators parse it
    control.set_inheritable(False)
    command_line.mark_children(folder)
    prepare(_assignment(folder).config)
    run(folder, control)


def prepare(config: Config) -> None:
    """The last step before any of the user's code is imported."""
    sys.path[:0] = config.path
    console.install()
    env_warnings.install()
    user_modules.begin()


def _assignment(folder: str) -> Assignment:
    return msgspec.json.decode(Path(folder, files.CONFIG).read_bytes(), type=Assignment)


def run(folder: str, control: socket.socket) -> None:
    faulthandler.enable()
    faulthandler.register(files.STACK_SIGNAL)
    assignment = _assignment(folder)
    server = Server(folder, control, assignment)
    if assignment.trial:
        _end_after_imports(server, folder)

    def stop(*_: object) -> None:
        if not server.closing:
            raise _Stop
        server.stop()

    _handle_sigterm(stop)
    signal.signal(files.DISCARD_SIGNAL, _discard)
    os.register_at_fork(after_in_child=server.close_in_child)
    code = 0
    try:
        server.run()
    except _Stop:
        code = 128 + signal.SIGTERM
    except SystemExit as error:  # the env's; its threads must not keep the holder waiting
        traceback.print_exc()
        os._exit(error.code if isinstance(error.code, int) else 1)
    except BaseException as error:  # the log's end goes to the holder, who wants the env's own traceback
        traceback.print_exception((isinstance(error, Fatal) and error.__cause__) or error)
        with contextlib.suppress(Exception):
            forkable.flush_files()
        os._exit(1)
    server.close()
    server.allow_exit(2 * _THREAD_SECONDS)
    _exit(code)


def _handle_sigterm(handler: Callable[..., None]) -> None:
    """In this process alone. A child of the env must die of it, as it would locally.

    It is blocked during a fork, since Python drops a signal that reaches a child before its hooks have run.
    """
    forking = threading.local()  # each thread has a mask of its own

    def block() -> None:
        forking.sigmask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.sigmask)

    def reset() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    signal.signal(signal.SIGTERM, handler)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)


def _discard(*_: object) -> None:
    """The envs live on in a copy, so they are not closed. But what they have logged must stay."""
    try:
        forkable.flush_files()
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def _end_after_imports(server: Server, folder: str) -> None:
    """The phase in which it exits tells the daemon how far it got."""
    try:
        if user_modules.changed():  # a worker for a lease would come from a new template
            status_block.open_block(folder).outdated = status_block.OUTDATED_WITH_TEMPLATE
        else:
            server.stop()
            server.run()
            server.close()
            atexit._run_exitfuncs()  # a module may give back a licence there
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _exit(code: int) -> None:
    """As `sys.exit`, but a thread that the env never ends does not keep the worker's slot for ever.

    Nor are modules torn down. That would copy every page that the worker shares with its template, and
    a thousand workers that end at once would exhaust the box's memory.
    """

    def abandon_threads() -> None:
        names = [one.name for one in threading.enumerate() if not one.daemon and one.name != "MainThread"]
        print(
            f"Threads still run {_THREAD_SECONDS:g} s after the env was closed, and end with the worker: "
            f"{', '.join(names)}. Join them in close().",
            file=sys.stderr,
        )
        atexit._run_exitfuncs()
        os._exit(code)

    timer = threading.Timer(_THREAD_SECONDS, abandon_threads)
    timer.daemon = True
    timer.start()
    threading._shutdown()  # type: ignore[attr-defined]
    timer.cancel()
    atexit._run_exitfuncs()
    gc.collect()
    _close_files()
    ctypes.PyDLL(None).exit(code)  # unlike `os._exit`, it runs the exit handlers of compiled libraries


def _close_files() -> None:
    """Those that the env has left open."""
    opened = forkable.open_files()
    for file in (sys.stdout, sys.stderr, *opened):
        with contextlib.suppress(Exception):
            file.flush()
    innermost = io.BufferedWriter | io.BufferedRandom | io.RawIOBase  # a gzip file, say, still writes to one
    for file in sorted(opened, key=lambda file: isinstance(file, innermost)):
        with contextlib.suppress(Exception):
            file.close()
