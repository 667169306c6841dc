"""Builds an env from a recipe, as far as the operator allows."""

from __future__ import annotations

import dataclasses
import pkgutil
from typing import cast

import gymnasium

from farm.worker import permissions, runtimes
from farm.worker.config import Config
from farm.worker.envs import episodes, known_envs, registry
from farm.worker.envs.kinds import guests, gymnasium_envs, native, pettingzoo_games
from farm.worker.envs.kinds.interface import Env, Kind, Simulator, Source
from farm_client.protocol.errors import NotAllowed, ProtocolError
from farm_client.protocol.messages import Recipe

_KINDS: dict[str, Kind] = {
    "gymnasium": gymnasium_envs.KIND,
    "native": native.KIND,
    "sb3": gymnasium_envs.SB3,
    "parallel": pettingzoo_games.PARALLEL,
    "aec": pettingzoo_games.AEC,
}


def build(config: Config, recipe: Recipe) -> Env:
    return build_simulator(config, recipe).env


def build_simulator(config: Config, recipe: Recipe) -> Simulator:
    registry.find_simulators_everywhere()
    kind, source = _kind(recipe), find(config, recipe)
    kwargs = dict(recipe.kwargs)
    if recipe.code_kwargs is not None:
        if isinstance(source, guests.Factory):
            raise NotAllowed(runtimes.refusal("An argument that is not plain data", source.runtime))
        kwargs |= permissions.unpickle(
            config, recipe.code_kwargs, recipe.python, "kwargs that are not plain data, or changed globals"
        )
    wrappers = [kind.wrapper(config, one, recipe.python) for one in recipe.wrappers]
    if isinstance(source, guests.Factory):
        source = dataclasses.replace(source, seed=recipe.seed)
    if recipe.seed is not None and config.own_process:
        episodes.seed_globals(recipe.seed)
    simulator = kind.build(source, kwargs, wrappers)
    if recipe.factory is not None:  # a listed env is built before anyone has said how it will be played
        simulator.check_playable()
    return simulator


def find(config: Config, recipe: Recipe) -> Source:
    if recipe.factory is not None:
        permissions.check_factory(config)
        return cast(Source, permissions.unpickle(config, recipe.factory, recipe.python, "a factory"))
    name = config.served(recipe.env)
    if runtime := config.runtime_of(name):
        return guests.find(config, name, runtime, recipe.api)
    if target := config.envs.get(name):
        return cast(Source, pkgutil.resolve_name(target))
    return _kind(recipe).find(config, name)


def may_share_process(source: Source) -> bool:
    spec = gymnasium.registry[source] if isinstance(source, str) else None
    return (
        spec is not None
        and known_envs.is_known_entry_point(spec.entry_point)
        and not spec.additional_wrappers
    )


def _kind(recipe: Recipe) -> Kind:
    if recipe.api not in _KINDS:
        raise ProtocolError(f"This farm does not know the API {recipe.api!r}. Upgrade it.")
    return _KINDS[recipe.api]
