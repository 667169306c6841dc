"""Gives this process a holder's own code, or the surroundings of the trainer that embeds the farm."""

from __future__ import annotations

import fcntl
import importlib
import os
import sys
from pathlib import Path

import gymnasium

from farm.worker.config import FARM_VARIABLES, Config
from farm.worker.envs import user_modules
from farm_client.protocol.messages import Surroundings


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
    fcntl.flock(fd, fcntl.LOCK_SH)  # for as long as this process or a copy lives: see farm/daemon/uploads.py
    if not folder.exists():
        os.close(fd)
        return False
    os.utime(folder)
    if not config.own_process:  # the trainer's own modules are the same code, and its breakpoints are in them
        sys.path.append(str(folder))
        return True
    sys.path.insert(0, str(folder))
    names = {name.removesuffix(".py") for name in os.listdir(folder)}
    if shadowed := names & sys.modules.keys():
        _import_anew(config, shadowed)
    return True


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
