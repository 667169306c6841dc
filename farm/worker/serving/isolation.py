"""What a worker does to its whole process, and so must skip under isolation="thread".

`Isolation` lists those acts and skips them, since a thread's process is the trainer's.
`OwnProcess` does them.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib
import os
import random
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np

from farm.worker.config import FARM_VARIABLES, Config
from farm.worker.envs import env_warnings, user_modules
from farm.worker.envs.lease_state import LeaseState
from farm.worker.process import audit, console, files, forkable, outside_state, status_block
from farm_client.protocol.errors import CannotSnapshot
from farm_client.protocol.messages import Surroundings

_STAMP = ".files"  # in an upload: a digest of its files' names, sizes and times


def isolation_of(config: Config) -> Isolation:
    return OwnProcess() if config.own_process else Isolation()


class Isolation:
    # The interpreter's modules and global generators are the envs' alone. They are then saved in checkpoints,
    # and a change to them calls for a new worker.
    owns_globals = False

    def start(self, status: status_block.Status) -> None:
        """In a new worker, or a new copy."""

    def watch(self, watch: outside_state.Watch) -> None:
        """Has it told of the files and servers that the envs use."""

    def adopt(self, surroundings: Surroundings) -> bool:
        """Takes on the directory, path and environment of a trainer. Returns whether anything has changed."""
        return False

    def use_code(self, config: Config, upload: Path) -> None:
        """The trainer's own modules come first: they are the same code, and its breakpoints are in them."""
        sys.path.append(str(upload))

    def record_modules(self, config: Config) -> None:
        """After any import of the user's code."""

    def begin_lease(self, lease: LeaseState, *, packed: bool) -> None:
        """Passes Python's warnings on to the holder, and labels what packed envs print."""

    def end_lease(self, config: Config) -> None:
        """Stops passing warnings on."""

    def mark_log(self, lease: str) -> None:
        """What has been printed so far belongs to that lease."""

    def reseed(self) -> None:
        """The global generators, so that one holder's seeds do not reach the next."""

    def check_can_fork(self) -> None:
        raise CannotSnapshot("it runs in a thread of the trainer (isolation='thread')")

    def is_clean(self, inspect: Callable[[], object]) -> bool:
        """Whether closed envs have left nothing behind, such as a thread, that would hinder a snapshot."""
        return True

    def has_socket(self, beside: set[int]) -> bool:
        """Whether an env has one open."""
        return False


class OwnProcess(Isolation):
    owns_globals = True

    def start(self, status: status_block.Status) -> None:
        status.keeper = os.getppid()
        forkable.note_output()

    def watch(self, watch: outside_state.Watch) -> None:
        audit.install(watch)

    def adopt(self, surroundings: Surroundings) -> bool:
        ours = {name: os.environ[name] for name in FARM_VARIABLES if name in os.environ}
        environment = {
            name: value for name, value in surroundings.environment.items() if name not in FARM_VARIABLES
        }
        path = list(dict.fromkeys([*surroundings.path, *sys.path]))
        before = dict(os.environ), list(dict.fromkeys(sys.path)), os.getcwd()
        os.chdir(surroundings.directory)
        for name in os.environ.keys() - environment.keys() - ours.keys():
            del os.environ[name]
        os.environ.update(environment)
        sys.path[:] = path
        importlib.invalidate_caches()
        return before != (dict(os.environ), path, os.getcwd())

    def use_code(self, config: Config, upload: Path) -> None:
        sys.path.insert(0, str(upload))
        # For a Python that the env starts.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(upload), os.environ.get("PYTHONPATH"))))
        names = {name.removesuffix(".py") for name in os.listdir(upload)}
        if shadowed := names & sys.modules.keys():
            _import_anew(config, shadowed)

    def record_modules(self, config: Config) -> None:
        user_modules.record(config)

    def begin_lease(self, lease: LeaseState, *, packed: bool) -> None:
        env_warnings.send_to(lease.pass_on)
        console.label_by(lease.status if packed else None)

    def end_lease(self, config: Config) -> None:
        user_modules.record(config)  # those that the envs imported as they ran
        env_warnings.forget_holder()

    def mark_log(self, lease: str) -> None:
        with contextlib.suppress(OSError):
            os.write(2, files.lease_end(lease))

    def reseed(self) -> None:
        random.seed()
        np.random.seed()

    def check_can_fork(self) -> None:
        pass

    def is_clean(self, inspect: Callable[[], object]) -> bool:
        try:
            inspect()
        except (forkable.Unforkable, CannotSnapshot):
            return False
        return True

    def has_socket(self, beside: set[int]) -> bool:
        return forkable.has_socket(beside)


def hold_upload(folder: Path) -> bool:
    """Keeps the daemon from deleting it while this process or a copy lives. False if it is not there."""
    try:
        fd = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return False
    _discard_if_changed(folder, fd)
    fcntl.flock(fd, fcntl.LOCK_SH)  # see farm/daemon/tokens/uploads.py
    if not (folder.exists() and os.path.samestat(folder.stat(), os.fstat(fd))):
        os.close(fd)
        return False
    os.utime(folder)
    return True


def _discard_if_changed(folder: Path, fd: int) -> None:
    """An earlier env may have written beside its code. The holder then uploads it again."""
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # nobody is using it
        stamp, digest = folder / _STAMP, hashlib.sha256()
        for parent, folders, names in os.walk(folder):
            folders[:] = sorted(set(folders) - {"__pycache__"})
            for path in (Path(parent, name) for name in sorted(names) if name != _STAMP):
                facts = path.lstat()
                digest.update(
                    repr((str(path.relative_to(folder)), facts.st_size, facts.st_mtime_ns)).encode()
                )
        if not stamp.exists():  # no env has run it yet
            stamp.write_bytes(digest.digest())
        elif stamp.read_bytes() != digest.digest():
            shutil.rmtree(folder.rename(folder.with_name(f"{os.getpid()}.tmp")))


def _import_anew(config: Config, packages: set[str]) -> None:
    """The box has its own version of these. Ids that it has registered must not lead to that."""
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]
        user_modules.forget(name)
    for env_id, spec in list(gymnasium.registry.items()):
        home = getattr(spec.entry_point, "__module__", None) or str(spec.entry_point).partition(":")[0]
        if home.partition(".")[0] in packages:
            del gymnasium.registry[env_id]
    for module in config.imports:
        if module.partition(".")[0] in packages:
            importlib.import_module(module)
