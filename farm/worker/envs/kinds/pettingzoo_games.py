"""A PettingZoo game, hosted as one env, so that it shares the stream and the recovery of any other.

The observation is a *view*: all that the game shows but its infos. So digests cover it, and only infos
may have stand-ins. A step's `truncated` is left to the worker, which sets it after a crash.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, cast

from gymnasium import spaces

from farm.worker import permissions
from farm.worker.config import Config, close_matches
from farm.worker.envs.kinds import guests
from farm.worker.envs.kinds.foreign import Foreign
from farm.worker.envs.kinds.interface import Kind, Simulator, Source, Wrapper, wrapped
from farm.worker.envs.space_watch import AgentSpaceWatch
from farm_client.protocol.errors import MISSING_MODULE, NotAllowed, UnknownEnv
from farm_client.protocol.messages import WrapperRecipe
from farm_client.support.extras import install_command

_FAMILIES = tuple(f"pettingzoo.{name}" for name in ("atari", "butterfly", "classic", "mpe", "sisl"))
_FACTORIES = {"parallel": "parallel_env", "aec": "env"}
_UNPLAYABLE = "This is a PettingZoo game. Use farm_client.pettingzoo.parallel_env or aec_env."
_TURN = ("agents", "agent_selection", "rewards", "_cumulative_rewards", "terminations", "truncations")


def _find(config: Config, name: str, api: str) -> Callable[..., Any]:
    """`name` is an id in PettingZoo's registry, or a module with `parallel_env` or `env` in it."""
    if importlib.util.find_spec("pettingzoo") is None:
        raise UnknownEnv(f"This farm has no PettingZoo. Run `{install_command('pettingzoo')}` there.")
    import pettingzoo

    apis = sorted(_FACTORIES, key=lambda one: one != api)  # a game of the other API is converted
    # Older versions have no registry.
    registries = {one: getattr(pettingzoo, f"{one}_registry", {}) for one in apis}
    for one in filter(registries.get, apis):
        try:
            return functools.partial(pettingzoo.make, one, pettingzoo.spec(one, name))
        except pettingzoo.env_registry.exceptions.PettingZooRegistryError:
            continue
    if module := _module(config, name):
        for one in apis:
            if callable(factory := getattr(module, _FACTORIES[one], None)):
                return cast(Callable[..., Any], factory)
    raise UnknownEnv(
        f"{name!r} is no PettingZoo game on this farm.{close_matches(name, registries[api])} "
        "For a game of your own, start the farm with --import MODULE or --env NAME=module:callable."
    )


def _module(config: Config, name: str) -> Any:
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    if name not in config.envs and not permissions.names_module(config, name, *_FAMILIES):
        if "." not in name and not config.allow_code:  # more likely a slip in an id
            return None
        permissions.check_code(config, f"to import {name}")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise UnknownEnv(f"{name!r} cannot be imported: {error}. {MISSING_MODULE}") from None


def is_game(env: Any) -> bool:
    library = sys.modules.get("pettingzoo")
    return library is not None and isinstance(env, library.AECEnv | library.ParallelEnv)


def _convert(game: Any, api: str) -> Any:
    if not is_game(game):
        raise TypeError(f"A PettingZoo AECEnv or ParallelEnv was expected, not a {type(game).__name__}.")
    from pettingzoo import AECEnv
    from pettingzoo.utils import conversions

    if isinstance(game, AECEnv) == (api == "aec"):
        return game
    if api == "aec":
        return conversions.parallel_to_aec(game)
    if not game.metadata.get("is_parallelizable"):
        raise UnknownEnv(f"{game} is played in turns and has no parallel form. Use aec_env.")
    return conversions.aec_to_parallel(game)


def _wrapper(config: Config, recipe: WrapperRecipe, python: str | None) -> Wrapper:
    if recipe.code is None:
        raise NotAllowed(f"A game's wrapper must be a class or a function, not the name {recipe.name!r}.")
    return cast(Wrapper, permissions.unpickle(config, recipe.code, python, "a game's wrapper"))


def _build(source: Source, kwargs: dict[str, Any], wrappers: list[Wrapper], api: str) -> Simulator:
    convert = functools.partial(_convert, api=api)  # twice, since a wrapper may change the API
    game = cast(Callable[..., Any], source)(**kwargs)
    return guests.simulator(wrapped(game, [convert, *wrappers, convert, _as_env]))


def _as_env(game: Any) -> Game:
    return TurnGame(game) if isinstance(game, sys.modules["pettingzoo"].AECEnv) else ParallelGame(game)


class Game(Foreign):
    def __init__(self, game: Any) -> None:
        super().__init__(game)
        self.observation_space = self.action_space = spaces.Tuple(())  # each agent has its own
        self._spaces: list[Any] = []
        self._watch = AgentSpaceWatch(self._space_of)

    def agent_space(self, kind: str, agent: Any) -> tuple[int, Any]:
        """With its identity, since agents may share one space and so one generator."""
        space = self._space_of(kind, agent)
        self._watch.add((kind, agent), space)
        return id(space), space

    def get_wrapper_attr(self, name: str) -> Any:
        return self.agent_space if name == "agent_space" else self._attribute(name)

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self._outer, name) or hasattr(self._core, name)

    def _space_of(self, kind: str, agent: Any) -> Any:
        return self._outer.action_space(agent) if kind == "action" else self._outer.observation_space(agent)

    def _step_info(self, infos: Any) -> dict[str, Any]:
        changes = self._watch.after_step()
        return {"infos": infos, "spaces": changes} if changes else {"infos": infos}

    def _first_info(self, infos: Any) -> dict[str, Any]:
        """Some games make new agents and spaces for each episode."""
        game, before = self._outer, self._spaces
        self._spaces = [
            ask(one) for one in game.agents for ask in (game.observation_space, game.action_space)
        ]
        info = {"infos": infos, "new_spaces": list(map(id, before)) != list(map(id, self._spaces))}
        info["spaces"] = self._watch.after_reset(game.agents, getattr(game, "possible_agents", ()))
        return info | ({"possible_agents": game.possible_agents} if hasattr(game, "possible_agents") else {})


class ParallelGame(Game):
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observations, infos = self._outer.reset(seed=seed, options=options)
        return (self._outer.agents, observations), self._first_info(infos)

    def step(self, action: Any) -> Any:
        *outcome, infos = self._outer.step(action)
        agents = self._outer.agents
        return (agents, *outcome), 0.0, not agents, False, self._step_info(infos)


class TurnGame(Game):
    """`observe` travels as a step too: a game may draw noise in it, and a crash must be seen there."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._outer.reset(seed=seed, options=options)
        return self._view(), self._first_info(self._outer.infos)

    def step(self, action: Any) -> Any:
        verb, argument = action
        if verb == "observe":
            return self._outer.observe(argument), 0.0, False, False, {}
        self._outer.step(argument)
        return self._view(), 0.0, not self._outer.agents, False, self._step_info(self._outer.infos)

    def _view(self) -> tuple[Any, ...]:
        return tuple(self._attribute(name) for name in _TURN)


class Unplayable(Game):
    """A game that was asked for as a Gymnasium env. It can be built, as a farm does with all it lists."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        raise UnknownEnv(_UNPLAYABLE)

    def check_playable(self) -> None:
        raise UnknownEnv(_UNPLAYABLE)


PARALLEL, AEC = (
    Kind(functools.partial(_find, api=api), _wrapper, functools.partial(_build, api=api))
    for api in ("parallel", "aec")
)
