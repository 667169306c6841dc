"""Gives this process a holder's own code, or the surroundings of the trainer that embeds the farm."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib
import os
import shutil
import sys
from pathlib import Path

import gymnasium

from farm.worker.config import FARM_VARIABLES, Config
from farm.worker.envs import user_modules
from farm_client.protocol.messages import Surroundings

_STAMP = ".files"  # in an upload: a digest of its files' names, sizes and times


def adopt(surroundings: Surroundings) -> bool:
    """Returns whether anything has changed."""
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


def use_code(config: Config, folder: Path) -> bool:
    """False if the farm does not have that upload."""
    try:
        fd = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return False
    _discard_if_changed(folder, fd)
    fcntl.flock(
        fd, fcntl.LOCK_SH
    )  # for as long as this process or a copy lives: see farm/daemon/tokens/uploads.py
    if not (folder.exists() and os.path.samestat(folder.stat(), os.fstat(fd))):
        os.close(fd)
        return False
    os.utime(folder)
    if not config.own_process:  # the trainer's own modules are the same code, and its breakpoints are in them
        sys.path.append(str(folder))
        return True
    sys.path.insert(0, str(folder))
    # For a Python that the env starts.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    names = {name.removesuffix(".py") for name in os.listdir(folder)}
    if shadowed := names & sys.modules.keys():
        _import_anew(config, shadowed)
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
