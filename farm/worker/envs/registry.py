"""Looks an id up in Gymnasium's registry, importing what registers it as far as the operator allows."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from farm.worker import permissions
from farm.worker.config import Config, close_matches
from farm_client.protocol.errors import UnknownEnv

_SIMULATORS = ("ale_py", "minigrid")  # they register their ids when imported


def find_spec(config: Config, name: str) -> EnvSpec:
    module, _, env_id = name.rpartition(":")
    if module:
        if name not in config.envs and not permissions.names_module(config, module, *_SIMULATORS):
            permissions.check_code(config, f"to import {module}")
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UnknownEnv(f"{name!r} cannot be found: {error}. Install it on the farm.") from None
    spec = _registered(env_id)
    for simulator in _SIMULATORS[:: -1 if env_id.startswith(("MiniGrid", "BabyAI")) else 1]:
        if spec is None and importlib.util.find_spec(simulator):
            importlib.import_module(simulator)
            spec = _registered(env_id)
    if spec is None:
        raise UnknownEnv(
            f"{env_id!r} is not registered on this farm.{close_matches(env_id, gymnasium.registry)} "
            "If a module of yours registers it, start the farm with --import MODULE."
        )
    # These take the name of what to load, or of where to connect, as an argument.
    if name not in config.envs and spec.id.startswith(("Farm-v", "GymV21Environment", "GymV26Environment")):
        permissions.check_code(config, spec.id)
    return spec


def _registered(env_id: str) -> EnvSpec | None:
    with contextlib.suppress(gymnasium.error.Error):
        namespace, name, version = parse_env_id(env_id)
        if version is None and env_id not in gymnasium.registry:
            env_id = get_env_id(namespace, name, find_highest_version(namespace, name))
    return gymnasium.registry.get(env_id)
