"""Looks an id up in Gymnasium's registry or GEM's, importing what registers it as far as is allowed."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from farm.worker import permissions
from farm.worker.config import Config, close_matches
from farm_client.protocol.errors import MISSING_MODULE, UnknownEnv

_SIMULATORS = ("ale_py", "minigrid")  # they register their ids when imported
_GEM = "gem:"


def find_spec(config: Config, name: str) -> EnvSpec:
    module, _, env_id = name.rpartition(":")
    if module:
        if name not in config.envs and not permissions.names_module(config, module, *_SIMULATORS):
            permissions.check_code(config, f"to import {module}")
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UnknownEnv(f"{name!r} cannot be found: {error}. {MISSING_MODULE}") from None
    _import_simulator_of(env_id)
    spec = _registered(env_id)
    if spec is None:
        ends = " or ".join(f"@{runtime}" for runtime in config.runtimes)
        hint = ends and f" If it is in a runtime, end the id with {ends}."
        raise UnknownEnv(
            f"{env_id!r} is not registered on this farm.{close_matches(env_id, gymnasium.registry)}{hint} "
            "If a module of yours registers it, start the farm with --import MODULE, "
            "or send it with py_modules and write the id as 'MODULE:ID'."
        )
    # These take the name of what to load, or of where to connect, as an argument.
    if name not in config.envs and spec.id.startswith(("Farm-v", "GymV21Environment", "GymV26Environment")):
        permissions.check_code(config, spec.id)
    return spec


@functools.cache
def find_simulators_everywhere() -> None:
    """Lets an env's own code, such as a factory, ask Gymnasium for "ALE/Pong-v5" as a client may.

    Importing the simulators ahead would cost every worker their memory, and Gymnasium has no hook.
    """
    for owner, name in ((gymnasium.envs.registration, "_find_spec"), (gymnasium, "spec")):
        if look_up := getattr(owner, name, None):
            setattr(owner, name, _after_importing(look_up))


def _after_importing(look_up: Callable[[str], EnvSpec]) -> Callable[[str], EnvSpec]:
    @functools.wraps(look_up)
    def import_and_look_up(env_id: str) -> EnvSpec:
        if isinstance(env_id, str) and ":" not in env_id:
            _import_simulator_of(env_id)
        return look_up(env_id)

    return import_and_look_up


def _import_simulator_of(env_id: str) -> None:
    for simulator in _SIMULATORS[:: -1 if env_id.startswith(("MiniGrid", "BabyAI")) else 1]:
        if _registered(env_id) is None and importlib.util.find_spec(simulator):
            importlib.import_module(simulator)


def _registered(env_id: str) -> EnvSpec | None:
    with contextlib.suppress(gymnasium.error.Error):
        namespace, name, version = parse_env_id(env_id)
        if version is None and env_id not in gymnasium.registry:
            env_id = get_env_id(namespace, name, find_highest_version(namespace, name))
    return gymnasium.registry.get(env_id)


def find_in_gem(config: Config, name: str) -> Callable[..., Any] | None:
    """The factory for `gem:ID`. None for any other name, or if `gem` is some other package here."""
    if not name.startswith(_GEM):
        return None
    # Not for any client's asking, since some of GEM's envs run the code in an action.
    if name not in config.envs and not permissions.names_module(config, "gem"):
        permissions.check_code(config, "to import gem")
    try:
        library = importlib.import_module("gem")
    except ModuleNotFoundError as error:
        raise UnknownEnv(
            f"{name!r} cannot be found: {error}. Run `pip install gem-llm` on the farm."
        ) from None
    registration = getattr(getattr(library, "envs", None), "registration", None)
    if (ids := getattr(registration, "ENV_REGISTRY", None)) is None:
        return None
    if (env_id := name.removeprefix(_GEM)) not in ids:
        matches = close_matches(name, [_GEM + one for one in ids])
        raise UnknownEnv(f"{env_id!r} is not registered with GEM on this farm.{matches}")
    return functools.partial(library.make, env_id)
