"""Builds an env from a recipe, as far as the operator allows."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import pkgutil
from collections.abc import Callable
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from farm.worker import known, policy
from farm.worker.config import Config, close_matches
from farm.worker.native import NativeEnv
from farm_client.protocol.errors import ProtocolError, UnknownEnv
from farm_client.protocol.messages import Recipe, WrapperRecipe

Env = gymnasium.Env[Any, Any]
Source = str | Callable[..., Any]  # a registered id, or a factory

_SIMULATORS = ("ale_py", "minigrid")  # they register their ids when imported


def build(config: Config, recipe: Recipe) -> Env:
    if recipe.api not in _APIS:
        raise ProtocolError(f"This farm does not know the API {recipe.api!r}. Upgrade it.")
    source = find(config, recipe)
    kwargs = dict(recipe.kwargs)
    if recipe.code_kwargs is not None:
        kwargs |= policy.unpickle(config, recipe.code_kwargs, recipe.python, "kwargs that are not plain data")
    wrappers = [_wrapper(config, wrapper, recipe.python) for wrapper in recipe.wrappers]
    env = _APIS[recipe.api](source, kwargs)
    try:
        for wrapper in wrappers:
            env = wrapper(env)
    except Exception:
        with contextlib.suppress(Exception):
            env.close()
        raise
    return env


def find(config: Config, recipe: Recipe) -> Source:
    if recipe.factory is not None:
        policy.check_factory(config)
        return cast(Source, policy.unpickle(config, recipe.factory, recipe.python, "a factory"))
    name = config.served(recipe.env)
    if target := config.envs.get(name):
        return cast(Source, pkgutil.resolve_name(target))
    return _find_spec(config, name).id


def may_share_process(source: Source) -> bool:
    spec = gymnasium.registry[source] if isinstance(source, str) else None
    return spec is not None and known.is_known_entry_point(spec.entry_point) and not spec.additional_wrappers


def _find_spec(config: Config, name: str) -> EnvSpec:
    module, _, env_id = name.rpartition(":")
    if module:
        if name not in config.envs and not policy.names_module(config, module, *_SIMULATORS):
            policy.check_code(config, f"to import {module}")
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
        policy.check_code(config, spec.id)
    return spec


def _registered(env_id: str) -> EnvSpec | None:
    with contextlib.suppress(gymnasium.error.Error):
        namespace, name, version = parse_env_id(env_id)
        if version is None and env_id not in gymnasium.registry:
            env_id = get_env_id(namespace, name, find_highest_version(namespace, name))
    return gymnasium.registry.get(env_id)


def _wrapper(config: Config, recipe: WrapperRecipe, python: str | None) -> Callable[[Env], Env]:
    named = recipe.name is not None and policy.names_module(config, recipe.name.partition(":")[0])
    if recipe.code is not None and not named:
        wrapper: Callable[[Env], Env] = policy.unpickle(config, recipe.code, python, "this wrapper")
        return wrapper
    kind = policy.wrapper_class(config, recipe.name or "")
    return lambda env: kind(env, *recipe.args, **recipe.kwargs)


def _gymnasium(source: Source, kwargs: dict[str, Any]) -> Env:
    if isinstance(source, str):
        return gymnasium.make(source, **kwargs)
    limit = kwargs.pop("max_episode_steps", None)
    env = source(**kwargs)
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"The factory returned a {type(env).__name__}, not a gymnasium.Env.")
    return env if limit in (None, -1) else gymnasium.wrappers.TimeLimit(env, limit)


def _native(source: Source, kwargs: dict[str, Any]) -> Env:
    count, seed = kwargs.pop("num_envs"), kwargs.pop("seed")
    if not isinstance(source, str):
        return NativeEnv(source(num_envs=count, seed=seed, **kwargs), count)
    if gymnasium.registry[source].vector_entry_point is None:
        raise UnknownEnv(f"{source} has no vector implementation of its own. Leave native off.")
    return NativeEnv(gymnasium.make_vec(source, count, "vector_entry_point", **kwargs), count)


_APIS: dict[str, Callable[[Source, dict[str, Any]], Env]] = {"gymnasium": _gymnasium, "native": _native}
