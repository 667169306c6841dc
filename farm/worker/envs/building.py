"""Builds an env from a recipe, as far as the operator allows."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from farm.worker import permissions
from farm.worker.config import Config, close_matches
from farm.worker.envs import games, known, old_api
from farm.worker.envs.native import NativeEnv
from farm.worker.monitor import Monitor
from farm_client.protocol import limits, names
from farm_client.protocol.errors import NotAllowed, ProtocolError, UnknownEnv
from farm_client.protocol.messages import Recipe, WrapperRecipe

Env = gymnasium.Env[Any, Any]
Source = str | Callable[..., Any]  # a registered id, or a factory

_SIMULATORS = ("ale_py", "minigrid")  # they register their ids when imported


def build(config: Config, recipe: Recipe) -> Env:
    if recipe.api not in (*_APIS, *games.APIS):
        raise ProtocolError(f"This farm does not know the API {recipe.api!r}. Upgrade it.")
    source = find(config, recipe)
    kwargs = dict(recipe.kwargs)
    if recipe.code_kwargs is not None:
        kwargs |= permissions.unpickle(
            config, recipe.code_kwargs, recipe.python, "kwargs that are not plain data"
        )
    if recipe.api in games.APIS:
        convert = functools.partial(games.convert, api=recipe.api)
        own = [_game_wrapper(config, wrapper, recipe.python) for wrapper in recipe.wrappers]
        return _wrapped(cast(Callable[..., Any], source)(**kwargs), [convert, *own, convert, games.host])
    wrappers = [_wrapper(config, wrapper, recipe.python) for wrapper in recipe.wrappers]
    return _wrapped(_APIS[recipe.api](source, kwargs), [*wrappers, *_LAST_TOUCHES.get(recipe.api, ())])


def find(config: Config, recipe: Recipe) -> Source:
    if recipe.factory is not None:
        permissions.check_factory(config)
        return cast(Source, permissions.unpickle(config, recipe.factory, recipe.python, "a factory"))
    name = config.served(recipe.env)
    if target := config.envs.get(name):
        return cast(Source, pkgutil.resolve_name(target))
    if recipe.api in games.APIS:
        return games.find(config, name, recipe.api)
    try:
        return _find_spec(config, name).id
    except UnknownEnv:
        if factory := old_api.registered(name):
            return factory
        if name in config.envs:  # a farm builds each listed env ahead, before it knows who will ask
            with contextlib.suppress(UnknownEnv):
                return games.find(config, name, "aec")
        raise


def may_share_process(source: Source) -> bool:
    spec = gymnasium.registry[source] if isinstance(source, str) else None
    return spec is not None and known.is_known_entry_point(spec.entry_point) and not spec.additional_wrappers


def _wrapped(env: Any, wrappers: list[Callable[[Any], Any]]) -> Env:
    try:
        for wrapper in wrappers:
            env = wrapper(env)
    except Exception:
        with contextlib.suppress(Exception):
            env.close()
        raise
    return cast(Env, env)


def _find_spec(config: Config, name: str) -> EnvSpec:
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


def _wrapper(config: Config, recipe: WrapperRecipe, python: str | None) -> Callable[[Env], Env]:
    if recipe.name == names.MONITOR:
        return functools.partial(Monitor, **recipe.kwargs)
    named = recipe.name is not None and permissions.names_module(config, recipe.name.partition(":")[0])
    if recipe.code is not None and not named:
        wrapper: Callable[[Env], Env] = permissions.unpickle(config, recipe.code, python, "this wrapper")
        return wrapper
    kind = permissions.wrapper_class(config, recipe.name or "")
    return lambda env: kind(env, *recipe.args, **recipe.kwargs)


def _game_wrapper(config: Config, recipe: WrapperRecipe, python: str | None) -> Callable[[Any], Any]:
    if recipe.code is None:
        raise NotAllowed(f"A game's wrapper must be a class or a function, not the name {recipe.name!r}.")
    return cast(Callable[[Any], Any], permissions.unpickle(config, recipe.code, python, "a game's wrapper"))


def _gymnasium(source: Source, kwargs: dict[str, Any]) -> Env:
    if isinstance(source, str):
        return gymnasium.make(source, **kwargs)
    limit = kwargs.pop("max_episode_steps", None)
    # The old API takes the mode in `render`, and not in the constructor.
    mode, taken = kwargs.get("render_mode"), _takes(source, "render_mode")
    if not taken:
        kwargs.pop("render_mode", None)
    env = _wrapped(source(**kwargs), [functools.partial(_as_gymnasium, render_mode=mode, taken=taken)])
    return env if limit in (None, -1) else gymnasium.wrappers.TimeLimit(env, limit)


def _takes(factory: Callable[..., Any], name: str) -> bool:
    try:
        inspect.signature(factory).bind_partial(**{name: None})
    except TypeError:
        return False
    except ValueError:  # it has no signature, as in an extension module
        pass
    return True


def _as_gymnasium(env: Any, render_mode: str | None, taken: bool) -> Env:
    if games.is_game(env):
        return games.Unplayable(env)
    if old_api.is_old(env):
        return old_api.OldEnv(env, render_mode)
    if not isinstance(env, gymnasium.Env):
        raise TypeError(
            f"The factory returned a {type(env).__name__}, not a gymnasium.Env. An env of the old API "
            "will do too: it needs reset, step, observation_space and action_space."
        )
    if not taken and render_mode not in (None, env.render_mode):
        raise TypeError("The factory takes no argument render_mode. Add one, or set the mode inside it.")
    return env


def _sb3(source: Source, kwargs: dict[str, Any]) -> Env:
    """Stable-Baselines3 makes an id ready for video, if the env takes a render mode."""
    if isinstance(source, str) and "render_mode" not in kwargs:
        with contextlib.suppress(TypeError):
            return _gymnasium(source, kwargs | {"render_mode": "rgb_array"})
    return _gymnasium(source, kwargs)


def _list_wrappers(env: Env) -> Env:
    """For `env_is_wrapped`. By name, since classes do not travel to a client."""
    classes = {names.of_class(base) for kind in known.wrapper_classes(env) for base in kind.__mro__}
    setattr(env, names.WRAPPER_CLASSES, classes)
    return env


def _native(source: Source, kwargs: dict[str, Any]) -> Env:
    count, seed, first = kwargs.pop("num_envs"), kwargs.pop("seed"), kwargs.pop("first", 0)
    if type(count) is not int or count < 1:
        raise ProtocolError("num_envs must be a whole number above 0.")
    limits.check("The number of envs", count, limits.ENVS, "Use several vector envs.")
    if not isinstance(source, str):
        return NativeEnv(source(num_envs=count, seed=seed, **kwargs), count, first)
    if gymnasium.registry[source].vector_entry_point is None:
        raise UnknownEnv(f"{source} has no vector implementation of its own. Leave native off.")
    return NativeEnv(gymnasium.make_vec(source, count, "vector_entry_point", **kwargs), count, first)


_APIS: dict[str, Callable[[Source, dict[str, Any]], Env]] = {
    "gymnasium": _gymnasium,
    "native": _native,
    "sb3": _sb3,
}
_LAST_TOUCHES = {"sb3": [_list_wrappers]}
