"""The template: a process that has imported a worker's code, and from which workers are forked."""

from __future__ import annotations

import gc
import importlib
import math
import os
import signal
import socket
import sys
from pathlib import Path

import msgspec
import numpy as np

from farm.worker import main as worker
from farm.worker.config import Assignment, Config
from farm.worker.envs import user_modules
from farm.worker.process import files, fork_server, forkable
from farm.worker.process.control_socket import Command
from farm.worker.process.state_paths import StatePaths
from farm_client.protocol.messages import Build, Hello, Recipe

_NAP_SECONDS = 3600.0


def main() -> None:
    """It exits when the daemon closes `lifeline`, or dies."""
    folder, listener, lifeline = Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3])
    del sys.argv[1:]  # some simulators parse it
    for fd in (listener.fileno(), lifeline):
        os.set_inheritable(fd, False)
    config = msgspec.json.decode((folder / files.CONFIG).read_bytes(), type=Config)
    worker.prepare(config)
    forkable.note_output()
    state, module = StatePaths(folder.parent), "this Python"
    try:
        descriptors = forkable.inspect((listener.fileno(), lifeline), state)
        for module in config.preload:
            signal.alarm(math.ceil(config.call_timeout))
            importlib.import_module(module)
            signal.alarm(0)
            descriptors = forkable.inspect((listener.fileno(), lifeline), state)
    except forkable.Unforkable as error:
        _give_up(folder, f"{module} leaves the process with {error}")
    except BaseException as error:
        _give_up(folder, f"importing {module} raised {type(error).__name__}: {error}")
    user_modules.record(config, preloaded=True)
    importlib.invalidate_caches()  # so that each worker lists the folders on its path as they are then
    for record in (Assignment, Command, Hello, Build, Recipe):
        msgspec.json.Decoder(record)  # what this works out is kept with the class, and so shared
    gc.freeze()  # or each worker's first collection would copy all these pages
    (folder / files.READY).touch()
    birth = fork_server.serve(listener, descriptors, lifeline, lambda: _NAP_SECONDS)
    os.close(lifeline)
    _seed_afresh()
    worker.run(*birth)


def _give_up(folder: Path, reason: str) -> None:
    (folder / files.EXIT).write_text(reason, errors="replace")
    os.killpg(0, signal.SIGKILL)  # with whatever the module has started


def _seed_afresh() -> None:
    """As in a new interpreter. A fork sees to `random` by itself."""
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
