"""What a worker does to its process before it serves, and how it exits."""

from __future__ import annotations

import faulthandler
import importlib
import os
import signal
import socket
import sys
import traceback
from pathlib import Path
from time import monotonic

import msgspec

from farm.worker.config import Assignment
from farm.worker.process import files, status_block
from farm.worker.serving.server import Server


class _Stop(BaseException):
    """Not an Exception, so that an env does not swallow it."""


def main() -> None:
    folder, entrance = sys.argv[1], socket.socket(fileno=int(sys.argv[2]))
    del sys.argv[1:]  # some simulators parse it
    entrance.set_inheritable(False)
    faulthandler.enable()
    faulthandler.register(files.STACK_SIGNAL)
    assignment = msgspec.json.decode(Path(folder, files.CONFIG).read_bytes(), type=Assignment)
    server = Server(folder, entrance, assignment)
    server.page[status_block.PID] = os.getpid()

    def stop(*_: object) -> None:
        if server.page[status_block.PHASE] != status_block.CLEARING:
            raise _Stop
        server.running = False

    def forget_in_child() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        entrance.close()

    signal.signal(signal.SIGTERM, stop)
    os.register_at_fork(after_in_child=forget_in_child)
    sys.path[:0] = assignment.config.path
    code = 0
    try:
        import_modules(server, assignment)
        server.run()
    except _Stop:
        code = 128 + signal.SIGTERM
    except SystemExit as error:  # the env's; its threads must not keep the holder waiting
        traceback.print_exc()
        os._exit(error.code if isinstance(error.code, int) else 1)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    server.close()
    server.page[status_block.DEADLINE] = monotonic() + 2  # for atexit handlers and the env's threads
    sys.exit(code)


def import_modules(server: Server, assignment: Assignment) -> None:
    config = assignment.config
    if config.imports:
        with server.tenancy.turn_to_start():
            server.page[status_block.ALLOWED_SECONDS] = config.call_timeout
            server.page[status_block.DEADLINE] = monotonic() + config.call_timeout
            for module in config.imports:
                importlib.import_module(module)
