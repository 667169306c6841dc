"""Tells from a callback's code whether it will call the training envs, which must then not run ahead of it.

This is a forecast. A false alarm costs speed, and `Playback` refuses a call that was not foreseen.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.vec_env import VecEnvWrapper

from farm_client.pickling.own_code import own_module

_CALLS = {"get_attr", "set_attr", "has_attr", "env_method", "render", "get_images"}
_CALLS |= {"apply", "restart", "snapshot", "fork"}
_WAYS_TO_ENVS = {"training_env", "get_env", "get_vec_normalize_env", "env"}


def find_call(callback: Any, envs: Any, hooks: Sequence[str]) -> str | None:
    """Such a call in those hooks of the callback or of one within it, as "Curriculum calls `set_attr`"."""
    for one in _family(callback, set()):
        search = _Search(envs)
        for hook in hooks:
            search.attribute(one, hook)
        if isinstance(one, ConvertCallback):
            search.follow(one.callback)
        if search.call and search.has_envs:
            return f"{type(one).__name__} calls `{search.call}`"
    return None


def _family(callback: Any, seen: set[int]) -> Iterator[BaseCallback]:
    if isinstance(callback, BaseCallback) and id(callback) not in seen:
        seen.add(id(callback))
        yield callback
        for value in vars(callback).values():
            is_list = isinstance(value, list | tuple) and value and isinstance(value[0], BaseCallback)
            for child in value if is_list else [value]:
                yield from _family(child, seen)


class _Search:
    """It runs none of the user's code. None stands for a value that is not known until then."""

    def __init__(self, envs: Any) -> None:
        self.call: str | None = None  # on the envs, or on what may be them
        self.has_envs = False
        self._envs, self._followed = envs, set[tuple[FunctionType, int]]()

    def attribute(self, owner: Any, name: str) -> Any:
        if name in _CALLS and (owner is None or self._is_envs(owner)):
            self.call = self.call or name
        if owner is None:
            return None
        defined = [vars(kind).get(name) for kind in type(owner).__mro__]  # all, because of `super()`
        for one in defined:
            self.follow(one, owner)
        value = inspect.getattr_static(owner, name, None)
        return None if any(value is one and hasattr(one, "__get__") for one in defined) else value

    def follow(self, value: Any, owner: Any = None) -> None:
        if inspect.ismethod(value):
            value, owner = value.__func__, value.__self__
        elif isinstance(value, property):
            value = value.fget
        elif isinstance(value, staticmethod):
            value, owner = value.__func__, None
        if not (isinstance(value, FunctionType) and isinstance(value := inspect.unwrap(value), FunctionType)):
            return
        if (value, id(owner)) not in self._followed and _is_users(value, owner):
            self._followed.add((value, id(owner)))
            code, cells = value.__code__, value.__closure__ or ()
            known = dict(zip(code.co_freevars, map(_contents, cells), strict=True))
            known |= dict.fromkeys(code.co_varnames[: min(code.co_argcount, 1)], owner)
            self._read(code, known, value.__globals__)

    def _read(self, code: CodeType, known: dict[str, Any], module: dict[str, Any]) -> None:
        """Follows each chain such as `self.eval_env.render`."""
        value = None
        for op, name in ((one.opname, one.argval) for one in dis.get_instructions(code)):
            if op == "EXTENDED_ARG":
                continue
            if op in ("LOAD_ATTR", "LOAD_METHOD"):
                value = self.attribute(value, name)
            elif op == "LOAD_GLOBAL":
                value = module.get(name)
            elif op == "LOAD_DEREF" or "LOAD_FAST" in op:  # Python 3.13 loads two at once
                value = known.get(name[-1] if isinstance(name, tuple) else name)
            else:
                value = None
            if isinstance(name, CodeType):
                self._read(name, known, module)
            is_way = value is None and "FAST" not in op and isinstance(name, str) and name in _WAYS_TO_ENVS
            self.has_envs |= is_way or self._is_envs(value)
            self.follow(value)

    def _is_envs(self, value: Any) -> bool:
        while isinstance(value, VecEnvWrapper):
            value = vars(value).get("venv")  # an unpickled one has none
        return value is self._envs


def _is_users(function: FunctionType, owner: Any) -> bool:
    """A library's callback counts too. Those of SB3 call no training env."""
    module = str(function.__module__)
    if isinstance(owner, BaseCallback):
        return not module.startswith("stable_baselines3.")
    return module == "__main__" or own_module(module) is not None


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
