"""Envs that run in a runtime. Each has a guest of its own, and so its own global generators.

The guest only holds the object. `Remote` stands for it here, where it is adapted like any of its API.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from msgspec.structs import replace

from farm.worker import permissions, runtimes
from farm.worker.config import Config, close_matches
from farm.worker.envs.kinds.agent_envs import Unspecified
from farm.worker.envs.kinds.foreign import ForeignSimulator
from farm.worker.envs.kinds.interface import Env, NoPicture
from farm.worker.envs.kinds.old_gym import OldEnv, convert_space
from farm.worker.guest import places
from farm.worker.process import programs, working_folder
from farm.worker.process.helpers import Fatal
from farm.worker.process.judge import REPEATS, REPLAYABLE, Judge, Role
from farm_client.protocol.errors import CannotCopy, CannotSnapshot, NotAllowed, UnknownEnv
from farm_client.protocol.values import dumps

_BY_ARGUMENT = ("Farm-v", "GymV21Environment", "GymV22Environment", "GymV26Environment")
_GAME_ENTRIES = {"parallel": ("parallel_env", "env"), "aec": ("env", "parallel_env")}


@dataclass(frozen=True)
class Factory:
    """What `MODULE:NAME@runtime` stands for. Only the guest can tell whether NAME is an id or a callable."""

    config: Config
    runtime: str
    module: str
    name: str
    listed: bool  # with --env
    entries: tuple[str, ...]  # of a game's module, if NAME may be one
    seed: int | None = None  # for the guest's global generators

    def __call__(self, **kwargs: Any) -> Any:
        """A Gymnasium env, or a PettingZoo game."""
        link = _Link(self.config, self.runtime)
        try:
            link.start()
            self._give_folders(link)
            module, name = self._find(link)
            limit = kwargs.pop("max_episode_steps", None) if module else None
            if self.seed is not None:
                link.ask("seed_globals", self.seed)
            link.facts = link.ask("make", module, name, kwargs)
            if api := {"AECEnv", "ParallelEnv"}.intersection(link.facts["classes"]):
                return _game_class(api.pop())(link)
            env = GuestEnv(link.root, kwargs.get("render_mode"))
            return env if limit in (None, -1) else gymnasium.wrappers.TimeLimit(env, limit)
        except BaseException:
            with contextlib.suppress(Exception):
                link.close()
            raise

    def _give_folders(self, link: _Link) -> None:
        # Under isolation="thread", TMPDIR is the trainer's.
        temporary = os.environ.get("TMPDIR") if self.config.own_process else None
        working = places.working_folder() if working_folder.is_in_use() else None
        if not link.ask("enter_folders", temporary, working):
            raise NotAllowed(
                f"fetch_to cannot bring this env's files, since the runtime {self.runtime} cannot write to "
                f"{working}. Have its command mount the TMPDIR of `farm serve` at the same path."
            )

    def _find(self, link: _Link) -> tuple[str, str]:
        """The module and name of a callable, or no module and an id."""
        trusted = self.listed or self.config.allow_code
        try:
            ids = link.ask("ids", self.module, trusted and not self.module)
            if self.module and self.name not in ids and link.ask("is_callable", self.module, self.name):
                if not trusted:  # a module's functions include all that it has imported
                    permissions.check_code(self.config, f"to call {self.module}:{self.name}")
                return self.module, self.name
            for entry in () if self.name in ids else self.entries:
                if link.ask("is_callable", self.name, entry):
                    return self.name, entry
        except ModuleNotFoundError as error:
            raise UnknownEnv(
                f"{self.module or self.name} cannot be imported in the runtime {self.runtime}: {error}. "
                "If it is yours, send it with py_modules=[...]; otherwise install it in that runtime."
            ) from None
        latest = {one.rpartition("-v")[0]: one for one in sorted(ids, key=lambda one: (len(one), one))}
        if (env_id := self.name if self.name in ids else latest.get(self.name)) is None:
            raise UnknownEnv(
                f"{self.name!r} is not registered in the runtime {self.runtime}."
                f"{close_matches(self.name, ids)} If a module registers it, start the farm with "
                f"--import MODULE@{self.runtime}, or write the id as 'MODULE:ID@{self.runtime}'."
            )
        if not self.listed and env_id.startswith(_BY_ARGUMENT):  # their arguments name what to load
            permissions.check_code(self.config, env_id)
        return "", env_id


def find(config: Config, name: str, runtime: str, api: str) -> Factory:
    if api == "native":
        raise UnknownEnv(f"An env in the runtime {runtime} has no native vector. Leave out native=True.")
    module, _, own = (config.envs.get(name) or name).rpartition("@")[0].rpartition(":")
    listed, imports = name in config.envs, config.runtimes[runtime].imports
    # A farm builds a listed env ahead, before it knows who will ask.
    entries = _GAME_ENTRIES.get("aec" if listed and "." in own and "-" not in own else api, ())
    entries = () if module else _GAME_ENTRIES.get(api, entries)
    imported = own if entries else module
    named = permissions.names_module(replace(config, imports=imports), imported) if imported else imports
    if not (named or listed):
        permissions.check_code(config, f"{name}, which no --import MODULE@{runtime} or --env names")
    return Factory(config, runtime, module, own, listed, entries)


def simulator(env: Env) -> ForeignSimulator:
    """For any env whose core is a `Foreign`."""
    link = vars(env.unwrapped)["_farm_link"]
    return _GuestSimulator(env, link) if link else ForeignSimulator(env)


class _Link(runtimes.Guest):
    """A guest with an env."""

    def __init__(self, config: Config, runtime: str) -> None:
        super().__init__(config, runtime, revive)
        self.judge: Judge | None = None
        self._guarded = False, False
        self._unreported: Fatal | None = None  # a death that `flush` has met
        self.facts: dict[str, Any] = {}
        self.root = Remote(self, ())
        self.on_new_spaces: Callable[[], None] = lambda: None
        self._generator_copy: tuple[np.random.Generator, bytes] | None = None  # and its first state
        # The attributes that each step reads are answered here.
        vars(self.root).update(step=functools.partial(self.ask, "step"), close=self.close)

    def generator(self) -> np.random.Generator | None:
        """A copy of the env's own. What is drawn from it, or loaded into it, goes back before any request."""
        if self._generator_copy is None and (own := self.ask("generator")):
            self._generator_copy = own, dumps(own)
        return self._generator_copy[0] if self._generator_copy else None

    def flush(self) -> None:
        """Between calls, so it is for the next one to tell of a guest that has died."""
        try:
            with contextlib.suppress(RuntimeError):  # it is closed
                self.ask("flush")
        except Fatal as fatal:
            self._unreported = fatal

    def ask(self, *request: Any) -> Any:
        if self._unreported:
            raise self._unreported
        if self._generator_copy:
            (copied, before), self._generator_copy = self._generator_copy, None
            if dumps(copied) != before:
                super().ask("generator", copied.bit_generator.state)
        if self.judge:
            guard = self.judge.role is Role.REBUILT, self.judge.envs.replaying
            if guard != self._guarded:
                super().ask("guard", *guard)
                self._guarded = guard
        return super().ask(*request)

    def _refused(self, act: str) -> None:
        assert self.judge
        self.judge.refuse(act, self.judge.role.value or REPEATS, word=REPLAYABLE)

    def _warn(self, warning: Warning, file: str, line: int) -> None:
        warnings.warn_explicit(warning, type(warning), file, line)

    def _follow_spaces(self, observation_space: Any, action_space: Any) -> None:
        vars(self.root).update(observation_space=observation_space, action_space=action_space)
        self.on_new_spaces()


class Remote:
    """An object in a guest, by the names that lead to it from the env."""

    _farm_link: _Link
    _farm_path: tuple[str, ...]

    def __init__(self, link: _Link, path: tuple[str, ...]) -> None:
        vars(self).update(_farm_link=link, _farm_path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_farm_")):
            raise AttributeError(name)
        link, path = self._farm_link, (*self._farm_path, name)
        is_callable, value = link.ask("get", path)
        if isinstance(value, _Unsent):
            return _named(type(value).__name__, _Callable if is_callable else Remote)(link, path)
        if isinstance(value, np.ndarray):
            value.setflags(write=False)  # a write to this copy would be lost
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._farm_link.ask("set", (*self._farm_path, name), value)

    def __dir__(self) -> list[str]:
        return [*set(self._farm_link.ask("names", self._farm_path))]


class _Callable(Remote):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result, after = self._farm_link.ask("call", self._farm_path, args, kwargs)
        arrays = [one for one in (*args, *kwargs.values()) if type(one) is np.ndarray]
        for ours, theirs in zip(arrays, after, strict=False):
            if ours.flags.writeable and ours.shape == theirs.shape:
                ours[...] = theirs
        return result


class _Unsent:
    """In place of an object that the guest could not send. It cannot be sent on to the holder either."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


@functools.lru_cache(256)
def _named(name: str, base: type) -> Any:
    return type(name, (base,), {})


def revive(names: str, facts: Any) -> Any:
    """An object by its class's name and its repr, or a space by its classes' names and its fields."""
    if isinstance(facts, str):
        return _named(names, _Unsent)(facts)
    for name in names.split():
        with contextlib.suppress(TypeError, AttributeError, KeyError, ValueError, AssertionError):
            return _space(name, facts)
    return Unspecified()


def _space(name: str, fields: dict[str, Any]) -> spaces.Space[Any]:
    match name:
        case "Text":
            characters = "".join(fields["character_list"])
            return spaces.Text(fields["max_length"], min_length=fields["min_length"], charset=characters)
        case "Sequence":
            return spaces.Sequence(fields["feature_space"], stack=fields.get("stack", False))
        case "Graph":
            return spaces.Graph(fields["node_space"], fields["edge_space"])
        case "OneOf":
            return spaces.OneOf(fields["spaces"])
    return convert_space(type(name, (), fields)())


class GuestEnv(OldEnv):
    _is_built = False

    def __init__(self, remote: Remote, render_mode: str | None) -> None:
        self._link = link = remote._farm_link
        super().__init__(remote, render_mode)
        self.spec = link.facts["spec"] and EnvSpec(**link.facts["spec"])
        link.on_new_spaces, self._is_built = self._follow_spaces, True

    def __setattr__(self, name: str, value: Any) -> None:
        """A wrapper may assign to `env.unwrapped`."""
        if not self._is_built or name in vars(self) or hasattr(type(self), name):
            super().__setattr__(name, value)
        else:
            setattr(self._outer, name, value)

    @property
    def np_random(self) -> np.random.Generator:
        if own := self._link.generator() or self._np_random:
            return own
        self._np_random = np.random.default_rng()
        return self._np_random

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        if self._link.generator():
            self._core.np_random = generator
        else:
            self._np_random = generator

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and not self._reset_takes_seed():
            self._link.ask("seed_globals", seed)
        return super().reset(seed=seed, options=options)

    def seed_warning(self) -> str | None:
        if self._reset_takes_seed() or self._takes("seed"):
            return super().seed_warning()
        return "the seed has no effect, since the env takes none. Seed it with an argument of `make`."

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        was_set = super().set_wrapper_attr(name, value, force=force)
        if was_set and name in ("render_mode", "metadata"):
            vars(self)[name] = copy.deepcopy(value)
        return was_set

    def _attribute(self, name: str) -> Any:
        return getattr(self._outer, name)

    def _owner(self, name: str) -> Any:
        """Wrappers show the env's render mode through a read-only property."""
        return self._core if name == "render_mode" else self._outer

    def _takes(self, method: str) -> set[str]:
        return set(self._link.facts["takes"][method])


class _Game(Remote):
    """With one of PettingZoo's two base classes, it is a game like any other."""

    def __init__(self, link: _Link) -> None:
        super().__init__(link, ())
        vars(self).update(step=link.root.step, close=link.close, _farm_spaces={})
        for name in ("reset", "observe", "render", "state"):  # which the base class would answer itself
            with contextlib.suppress(AttributeError):
                vars(self)[name] = self.__getattr__(name)

    @property
    def np_random(self) -> np.random.Generator | None:
        return self._farm_link.generator()

    def observation_space(self, agent: Any) -> Any:
        return self._space("observation_space", agent)

    def action_space(self, agent: Any) -> Any:
        return self._space("action_space", agent)

    def _space(self, method: str, agent: Any) -> Any:
        """The same object for as long as it is equal, or the holder's copy would lose its seed."""
        space, _ = self._farm_link.ask("call", (method,), (agent,), {})
        if space != self._farm_spaces.get((method, agent)):
            self._farm_spaces[method, agent] = space
        return self._farm_spaces[method, agent]


@functools.cache
def _game_class(api: str) -> Any:
    return type("GuestGame", (_Game, getattr(importlib.import_module("pettingzoo"), api)), {})


class _GuestSimulator(ForeignSimulator):
    def __init__(self, env: Env, link: _Link) -> None:
        super().__init__(env)
        self._link = link

    def ignored_in_reset(self, seed: int | None, options: Any) -> str | None:
        """An env with no seed method is seeded through the global generators. Procgen's takes no seed."""
        return None if self._link.facts["takes"]["seed"] else super().ignored_in_reset(seed, options)

    def as_made(self) -> Any:
        raise NotAllowed(runtimes.refusal("A function to apply", self._link.runtime))

    def seed_elsewhere(self, seed: int) -> None:
        self._link.ask("seed_globals", seed)

    def check_can_fork(self) -> None:
        reason = f"it runs in the runtime {self._link.runtime}, where it cannot be forked"
        if (act := self._fixed_place()) and getattr(self._link.root, REPLAYABLE, None) is not True:
            raise CannotCopy(
                f"{reason}. Nor can a copy be rebuilt from its history, since it {act} and a copy would too. "
                "The env is unharmed. Keep that state in memory, or in a folder from the tempfile module. "
                f"If copies cannot disturb each other there, set {REPLAYABLE} = True on the env."
            )
        raise CannotSnapshot(reason)

    def _fixed_place(self) -> str | None:
        act, servers = self._link.ask("acts")
        return act or next((f"connects to {one}" for one in servers if programs.is_foreign_server(one)), None)

    def flush_elsewhere(self) -> None:
        self._link.flush()

    def set_judge(self, judge: Judge) -> None:
        self._link.judge = judge

    def own_versions(self) -> dict[str, str]:
        return {f"{name} @{self._link.runtime}": one for name, one in self._link.facts["versions"].items()}

    def draw(self) -> Any:
        raise NoPicture(f"This env runs in the runtime {self._link.runtime}, where no copy can be drawn.")
