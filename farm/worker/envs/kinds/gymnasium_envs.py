"""Gymnasium's envs. An id or a factory may turn out to give an env of another API, which is adapted."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, cast

import gymnasium

from farm.worker import permissions
from farm.worker.config import Config
from farm.worker.envs import known_envs, registry
from farm.worker.envs.event_loop import awaited
from farm.worker.envs.kinds import agent_envs, guests, old_gym, openenv, pettingzoo_games, tools
from farm.worker.envs.kinds.foreign import Foreign, parameters
from farm.worker.envs.kinds.interface import Env, Kind, Simulator, Source, Wrapper, wrapped
from farm.worker.monitor import Monitor
from farm_client.protocol import names
from farm_client.protocol.errors import UnknownEnv
from farm_client.protocol.messages import WrapperRecipe


def find(config: Config, name: str) -> Source:
    if factory := registry.find_in_gem(config, name):
        return factory
    try:
        return registry.find_spec(config, name).id
    except UnknownEnv:
        if factory := old_gym.registered(name):
            return factory
        if name in config.envs:  # a farm builds each listed env ahead, before it knows who will ask
            with contextlib.suppress(UnknownEnv):
                return pettingzoo_games.AEC.find(config, name)
        raise


def wrapper(config: Config, recipe: WrapperRecipe, python: str | None) -> Wrapper:
    if recipe.name == names.MONITOR:
        return functools.partial(Monitor, **recipe.kwargs)
    named = recipe.name is not None and permissions.names_module(config, recipe.name.partition(":")[0])
    if recipe.code is not None and not named:
        unpickled: Wrapper = permissions.unpickle(config, recipe.code, python, "this wrapper")
        return unpickled
    kind = permissions.wrapper_class(config, recipe.name or "")
    return lambda env: kind(env, *recipe.args, **recipe.kwargs)


def _make(source: Source, kwargs: dict[str, Any]) -> Env:
    """The env without the holder's wrappers."""
    if isinstance(source, str):
        return wrapped(gymnasium.make(source, **kwargs), [agent_envs.ordinary])
    if isinstance(source, guests.Factory):
        made = source(**kwargs)
        return pettingzoo_games.Unplayable(made) if pettingzoo_games.is_game(made) else cast(Env, made)
    limit = kwargs.pop("max_episode_steps", None)
    # The old API takes the mode in `render`, and not in the constructor.
    mode, taken = kwargs.get("render_mode"), bool(parameters(source) & {"render_mode", "**"})
    if not taken:
        kwargs.pop("render_mode", None)
    made = awaited(source(**kwargs))
    env = wrapped(made, [functools.partial(_as_gymnasium, render_mode=mode, taken=taken)])
    return env if limit in (None, -1) else gymnasium.wrappers.TimeLimit(env, limit)


def _simulator(env: Env, wrappers: list[Wrapper]) -> Simulator:
    env = wrapped(env, wrappers)
    if isinstance(env.unwrapped, tools.Tools):
        return tools.ToolSimulator(env)
    return guests.simulator(env) if isinstance(env.unwrapped, Foreign) else Simulator(env)


def _build(source: Source, kwargs: dict[str, Any], wrappers: list[Wrapper]) -> Simulator:
    return _simulator(_make(source, kwargs), wrappers)


def _build_for_sb3(source: Source, kwargs: dict[str, Any], wrappers: list[Wrapper]) -> Simulator:
    """Stable-Baselines3 makes an id ready for video, if the env takes a render mode."""
    env = None
    if isinstance(source, str) and "render_mode" not in kwargs:
        with contextlib.suppress(TypeError):
            env = _make(source, kwargs | {"render_mode": "rgb_array"})
    return _simulator(_make(source, kwargs) if env is None else env, [*wrappers, _list_wrappers])


def _list_wrappers(env: Env) -> Env:
    """For `env_is_wrapped`. By name, since classes do not travel to a client."""
    classes = {names.of_class(base) for kind in known_envs.wrapper_classes(env) for base in kind.__mro__}
    setattr(env, names.WRAPPER_CLASSES, classes)
    return env


def _as_gymnasium(env: Any, render_mode: str | None, taken: bool) -> Env:
    if pettingzoo_games.is_game(env):
        return pettingzoo_games.Unplayable(env)
    if openenv.is_environment(env):
        return openenv.OpenEnv(env)
    if old_gym.is_old(env):
        return old_gym.OldEnv(env, render_mode)
    if tools.has_only_tools(env):
        return tools.Tools(env)
    if not isinstance(env, gymnasium.Env):
        raise TypeError(
            f"The factory returned a {type(env).__name__}, not a gymnasium.Env. Any object will do "
            "that has a reset, and either no step or one like Gymnasium's or the old gym's. "
            "Shimmy converts dm_env's."
        )
    if not taken and render_mode not in (None, env.render_mode):
        raise TypeError("The factory takes no argument render_mode. Add one, or set the mode inside it.")
    return agent_envs.ordinary(env)


KIND = Kind(find, wrapper, _build)
SB3 = Kind(find, wrapper, _build_for_sb3)
