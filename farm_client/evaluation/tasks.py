"""`Task`, how its envs are built, and the digest by which a log knows it."""

from __future__ import annotations

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper
from msgspec.structs import replace

from farm_client.building import recipes
from farm_client.building.recipes import EnvLike
from farm_client.core.options import Options
from farm_client.env import make
from farm_client.env_base import plan_env
from farm_client.farms.address import Addresses
from farm_client.protocol.messages import Build, Recipe, fields, parse
from farm_client.protocol.values import dumps, encode, loads

OfSeed = dict[str, Any] | Callable[[int], dict[str, Any] | None] | None
_DEPTH = 32


class Task:
    """An env for `evaluate` to play. It takes the arguments of `make`, and `options` for each reset.

    `options` and `env_kwargs` may be functions of the seed, which run in your process. `address` and `token`
    default to those of `evaluate`.
    """

    def __init__(
        self,
        env: EnvLike = None,
        address: Addresses = None,
        *,
        options: OfSeed = None,
        env_kwargs: OfSeed = None,
        **kwargs: Any,
    ) -> None:
        self._env, self._address, self._kwargs = env, address, kwargs
        self._options, self._env_kwargs = options, env_kwargs

    def __repr__(self) -> str:
        return f"Task({recipes.label(self._env)!r})"


def named(tasks: Any) -> dict[str, Task]:
    """One task, a list of them or a dict by name. An id or a factory stands for its `Task`."""
    if not isinstance(tasks, Mapping | list | tuple):
        tasks = [tasks]
    given = tasks.values() if isinstance(tasks, Mapping) else tasks
    for one in given:
        if isinstance(one, VectorWrapper):
            raise TypeError(
                f"evaluate resets each env by itself, so it cannot apply the vector's {type(one).__name__}. "
                "Wrap each env on the farm, with make_vec(..., wrappers=[...]), or pass envs.unwrapped."
            )
        if not (isinstance(one, Task | str) or callable(one)):
            raise TypeError(
                "evaluate needs a vector env from farm_client.make_vec, or tasks: ids, factories or Tasks, "
                f"not a {type(one).__name__}."
            )
    each = [one if isinstance(one, Task) else Task(one) for one in given]
    names = (
        [*map(str, tasks)]
        if isinstance(tasks, Mapping)
        else [recipes.label(one._env) or "env" for one in each]
    )
    if not each or len(set(names)) < len(names):
        raise ValueError(f"Each task needs a name of its own, and they are {names}. Give a dict of tasks.")
    return dict(zip(names, each, strict=True))


class Plan:
    """A task whose arguments have been checked, and whose functions have been called for each seed."""

    def __init__(self, task: Task, seeds: Sequence[int], address: Addresses, token: str | None) -> None:
        bound = inspect.signature(make).bind(task._env, task._address or address, **task._kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if given.get("fetch_to") is not None:
            raise ValueError("A Task takes no fetch_to, since each episode has another env. Use video_dir.")
        self._env, self._kwargs = task._env, given["kwargs"]
        self._wrappers = recipes.as_list(given["wrappers"])
        self.varies = callable(task._env_kwargs)
        self.options_of = _by_seed("options", task._options, seeds)
        self._kwargs_of = _by_seed("env_kwargs", task._env_kwargs, seeds)
        for options in {id(one): one for one in self.options_of.values()}.values():
            encode(options, "options")
        self.fleet, self.options, self._build, *_ = plan_env(
            task._env, given["address"], given["token"] or token, self._wrappers,
            Options.from_arguments(given), given["py_modules"], next(iter(self._kwargs_of.values()), None),
            self._kwargs,
        )  # fmt: skip
        self.label = recipes.label(task._env)

    def build(self, seed: int) -> Build:
        """The global generators are seeded alike for each build, so that a fork equals a new one."""
        (recipe,) = self._build.recipes
        if self.varies:
            recipe = recipes.write(self._env, self._wrappers, (self._kwargs_of[seed] or {}) | self._kwargs)
        seeded = replace(parse(loads(recipe), Recipe), seed=0)
        return replace(self._build, recipes=[dumps(fields(seeded))])

    def identity(self) -> dict[str, Any]:
        arguments = self._env, self._wrappers, self._kwargs, self._kwargs_of, self.options_of
        return {"env": self.label, "arguments": digest(arguments)}


def _by_seed(name: str, given: OfSeed, seeds: Sequence[int]) -> dict[int, Any]:
    values = {seed: given(seed) if callable(given) else given for seed in dict.fromkeys(seeds)}
    for value in values.values():
        if not isinstance(value, Mapping | None):
            raise TypeError(
                f"{name} must be a dict, or a function that gives one, not a {type(value).__name__}."
            )
    return values


def digest(value: Any) -> str:
    """The same in every process, as no pickle is. Logs hold it, so what it gives must never change."""
    known: dict[tuple[int, int], tuple[str, Any]] = {}  # with the value, which keeps its id from being reused

    def of(value: Any, depth: int) -> str:
        if (key := (id(value), depth)) not in known:
            parts = _parts(value)
            text = [parts] if isinstance(parts, str) else [of(one, depth - 1) for one in parts if depth]
            text = sorted(text) if isinstance(value, Mapping | set | frozenset) else text
            known[key] = hashlib.sha256(ascii(text).encode()).hexdigest()[:16], value
        return known[key][0]

    return of(value, _DEPTH)


def _parts(value: Any) -> str | Sequence[Any]:
    """Its text, or what it is made of. Code counts by its names and constants, and not by where it lies."""
    if isinstance(value, np.ndarray | np.generic):
        whole = value.ndim and not value.dtype.hasobject
        return (
            f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
            if whole
            else [value.tolist()]
        )
    if isinstance(value, Mapping):
        return [*value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return [*value]
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)[-8:]]
        held = [one.__qualname__ if one is value else one for one in cells]
        read = [*map(value.__globals__.get, value.__code__.co_names)]
        constants = [one for one in read if isinstance(one, str | int | float | tuple)]
        return value.__code__, value.__defaults__, value.__kwdefaults__, held, constants
    if isinstance(value, CodeType):
        return value.co_name, value.co_names, value.co_consts
    if isinstance(value, MethodType):
        return value.__func__, type(value.__self__)
    if isinstance(value, type) or inspect.ismodule(value):
        return str(getattr(value, "__qualname__", value.__name__))
    if public := {name: one for name, one in getattr(value, "__dict__", {}).items() if name[:1] != "_"}:
        return type(value), public
    return re.sub(r" at 0x\w+", "", repr(value))
