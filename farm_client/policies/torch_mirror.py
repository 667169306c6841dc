"""Runs a user's torch module in eval mode, without changing it or anything that it reaches.

A deep copy would miss closures and globals, fail on a lock or a kept distribution, and copy a whole replay
buffer. A `Mirror` copies an object only once the running code reads it. It shares tensors, which
`torch_tape` protects.
"""

from __future__ import annotations

import argparse
import collections
import copy
import enum
import functools
import random
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributions import Distribution, Transform
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from farm_client.pickling.own_code import is_own
from farm_client.policies.models import DRAWS

_SHARED = {type(None), bool, int, float, str, torch.Tensor, torch.nn.Parameter}
_MAPPINGS = {dict, collections.OrderedDict, collections.defaultdict}
_REGISTRIES = {name for name, value in vars(torch.nn.Module()).items() if isinstance(value, dict | set)}
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_METHODS = {types.MethodType, types.BuiltinMethodType}
_WITH_GENERATORS = {"random", "numpy", "numpy.random"}
_NEVER_COPIED = {*sys.stdlib_module_names, "torch", "numpy", "farm_client"}
_COPIED = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, Distribution, Transform)
_cached: Callable[[Callable[[Any], Any]], Callable[[Any], Any]] = functools.lru_cache(1024)
_running = threading.local()


class Unfit(ValueError):
    """The farm cannot do what the module does. The text says why, and what to do."""


class Mirror:
    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}  # the original stays alive, so that its id is its own
        self._new_modules: list[torch.nn.Module] | None = None

    def call(self, module: torch.nn.Module, *arguments: Any) -> Any:
        _running.mirror = self
        try:
            return self.of(module)(*arguments)
        finally:
            _running.mirror = None

    def of(self, value: Any) -> Any:
        if type(value) in _SHARED:
            return value
        if known := self._copies.get(id(value)):
            return known[1]
        if self._new_modules is not None:
            return self._note(value, self._copy(value))
        modules = self._new_modules = []
        try:
            made = self._note(value, self._copy(value))
        finally:
            self._new_modules = None
        reached: set[int] = set()
        for module in modules:  # once they are whole. A parent comes first, and decides for its children
            if id(module) not in reached:
                module.eval()
                reached.update(map(id, module.modules()))
        return made

    def advance_counters(self, factor: int) -> None:
        """Moves each number that the calls have changed `factor` times as far."""
        for original, made in list(self._copies.values()):
            if type(made) not in _MAPPINGS and type(made) is not _Globals:
                made = object.__getattribute__(made, "__dict__") if type(made) is not type(original) else {}
                original = made.get("_farm_original", (None, {}))[1]
            for key, value in made.items():
                if type(value) in (int, float) and type(old := original.get(key)) in (int, float):
                    made[key] = value + factor * (value - old) if abs(value - old) > 0 else value

    def _note(self, value: Any, made: Any) -> Any:
        self._copies[id(value)] = self._copies[id(made)] = value, made
        return made

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if kind in _MAPPINGS:
            made = self._note(value, value.copy())
            if made:
                made.update([(key, self.of(item)) for key, item in made.items()])
            return made
        if kind in (list, collections.deque):
            made = self._note(value, value.copy())
            items = [self.of(item) for item in made]
            made.clear()
            made.extend(items)
            return made
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            return getattr(kind, "_make", tuple)(map(self.of, value))
        if kind in (set, np.ndarray):
            return value.copy()
        if kind is types.FunctionType:
            return self._function(value)
        if kind is torch.jit.ScriptFunction:
            return self.of(getattr(value, "_torchdynamo_inline", None)) or value
        if isinstance(value.__self__ if kind in _METHODS else value, _GENERATORS):
            return _Generator()
        if kind is types.MethodType:
            return kind(self.of(value.__func__), self.of(value.__self__))
        if kind is functools.partial:
            return kind(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if kind is types.ModuleType:
            return self._python_module(value)
        if issubclass(kind, torch.nn.Module):
            return self._torch_module(value)
        return self._object(value)

    def _function(self, function: Any) -> Any:
        if original := getattr(function, "_torchdynamo_orig_callable", None):  # of torch.compile
            return self.of(original)
        own = _is_users(function.__globals__)
        if not own and not function.__closure__:
            return function
        names = function.__globals__
        if own:
            names = self._copies.get(id(names), (0, None))[1] or self._note(names, _Globals(self, names))
        unseen = [cell for cell in function.__closure__ or () if id(cell) not in self._copies]
        for cell in unseen:
            self._note(cell, types.CellType())
        cells = tuple(map(self.of, function.__closure__ or ()))
        made = self._note(function, types.FunctionType(function.__code__, names, None, None, cells))
        for cell in unseen:
            try:
                contents = cell.cell_contents
            except ValueError:  # its variable has no value yet
                continue
            self.of(cell).cell_contents = self.of(contents)
        made.__defaults__, made.__kwdefaults__ = map(
            self.of, (function.__defaults__, function.__kwdefaults__)
        )
        vars(made).update(vars(function))
        return made

    def _python_module(self, module: types.ModuleType) -> types.ModuleType:
        if module.__name__ not in _WITH_GENERATORS and not _is_users(vars(module)):
            return module
        made = types.ModuleType(module.__name__)
        vars(made)["__getattr__"] = lambda name: self.of(getattr(module, name))
        return made

    def _torch_module(self, module: Any) -> Any:
        if isinstance(module, torch.jit.ScriptModule):
            return _Scripted(module)
        if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            return self.of(module.module)
        if "_orig_mod" in module._modules:  # of torch.compile
            return self.of(module._orig_mod)
        kind, names = _lazy_class(type(module)), vars(module).copy()
        lazy = kind is not None and _has_users_code(type(module))
        made = self._note(module, object.__new__(kind if kind and lazy else type(module)))
        assert self._new_modules is not None
        self._new_modules.append(made)
        names.pop("_compiled_call_impl", None)
        # torch reads these three from `__dict__`.
        eager = ("_modules", "_parameters", "_buffers") if lazy else names
        own = vars(made)
        own.update(names)
        for name in eager:
            if type(value := names[name]) in _SHARED:
                continue
            unused = name in _REGISTRIES and not value  # most of a module, so it is worth a short cut
            own[name] = type(value)() if unused else self.of(value)
        if lazy:
            own["_farm_original"] = self, names
        return made

    def _object(self, value: Any) -> Any:
        if (kind := _lazy_class(type(value))) is None:
            return value
        made = (types.SimpleNamespace if issubclass(kind, types.SimpleNamespace) else object).__new__(kind)
        names = dict(getattr(value, "__dict__", {}))
        vars(made).update(names, _farm_original=(self, names))
        for name, slot in _members(type(value)).items():
            if isinstance(slot, types.MemberDescriptorType) and name[:2] != "__" and hasattr(value, name):
                slot.__set__(made, names.setdefault(name, getattr(value, name)))
        return made


class _Scripted(torch.nn.Module):
    """Python cannot see into TorchScript, so a call of it counts as one torch function of all its tensors."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self._originals = [original]  # in a list, or `eval` would reach it

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        module = self._originals[0]
        tensors = dict(module.named_parameters()) | dict(module.named_buffers())
        call = _script_function(module)
        return torch.overrides.handle_torch_function(call, (), tensors, args, kwargs)


@functools.lru_cache(16)
def _script_function(module: Any) -> Callable[..., Any]:
    def call(tensors: Any, args: Any, kwargs: Any) -> Any:
        with unset_fake_temporarily(), disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
            own = torch.nn.Sequential(copy.deepcopy(module)).eval()  # functional_call takes no script itself
        return torch.func.functional_call(
            own, {f"0.{key}": one for key, one in tensors.items()}, args, kwargs
        )

    return call


class _Globals(dict[str, Any]):
    def __init__(self, mirror: Mirror, names: dict[str, Any]) -> None:
        super().__init__({name: names[name] for name in names.keys() & _MODULE_NAMES})
        self._mirror, self._names = mirror, names

    def __missing__(self, name: str) -> Any:
        if name == "type" and name not in self._names:
            return _Type
        return self.setdefault(name, self._mirror.of(self._names[name]))


_MODULE_NAMES = {"__builtins__", "__name__", "__package__", "__spec__"}  # Python reads these directly


class _TypeOfTypes(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)

    def __call__(cls, value: Any, *others: Any) -> Any:
        return type(value, *others) if others else value.__class__


class _Type(metaclass=_TypeOfTypes):
    """`type` for the user's code, so that `type(layer) is Mine` holds for a copy too."""


class _Generator:
    """In place of a generator of Python's or numpy's, or a method of one. Its draws would be exported."""

    def __getattr__(self, name: str) -> _Generator:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise Unfit(DRAWS.format("from Python's or numpy's generator"))


@_cached
def _lazy_class(kind: type) -> Any:
    """A subclass whose attributes are copied as they are read. None if objects of this kind are shared."""
    if issubclass(kind, enum.Enum | type | torch.Tensor):
        return None
    package = str(kind.__module__).partition(".")[0]
    if package in _NEVER_COPIED and not issubclass(kind, _COPIED) and not _has_users_code(kind):
        return None
    inherited = kind.__getattribute__

    def read(self: Any, name: str) -> Any:
        if name == "__class__":
            return kind
        value = inherited(self, name)
        if type(value) in _SHARED or name == "__dict__":
            return value
        mirror, names = object.__getattribute__(self, "__dict__").get("_farm_original", (None, {}))
        # What the running code has assigned is its own already.
        if mirror and (value is names.get(name) or value is getattr(kind, name, None)):
            return mirror.of(value)
        return value

    members = {"__getattribute__": read, "__del__": lambda self: None, "__module__": kind.__module__}
    try:
        made = _subclass(kind, members, _with_mirrored_methods(kind))
        (types.SimpleNamespace if issubclass(kind, types.SimpleNamespace) else object).__new__(made)
    except Exception:  # it is final, or partly in C
        return None
    return made


@_cached
def _with_mirrored_methods(kind: type) -> type:
    """Each of the user's classes gets a subclass right before it, so that `super()` finds one too."""
    if not _has_users_code(kind):
        return kind
    members: dict[str, Any] = {}
    for name, member in vars(kind).items():
        if isinstance(member, types.FunctionType) and name not in _NOT_MIRRORED:
            members[name] = _mirrored(kind, name, lambda function: function)
        elif isinstance(member, staticmethod | classmethod) and name[:2] != "__":
            members[name] = type(member)(_mirrored(kind, name, lambda method: method.__func__))
        elif isinstance(member, property) and member.fget:
            members[name] = member.getter(_mirrored(kind, name, lambda one: one.fget))
    bases = [_with_mirrored_methods(base) for base in kind.__bases__ if _has_users_code(base)]
    return _subclass(kind, members | {"__hash__": kind.__hash__}, kind, *bases)


_NOT_MIRRORED = {"__getattribute__", "__del__", "__init__"}


def _subclass(kind: type, members: dict[str, Any], *bases: type) -> type:
    """The first base keeps it from the user's `__init_subclass__`, which may enter it in a registry."""
    unlisted = type("Unlisted", (), {"__init_subclass__": lambda cls: None, "__slots__": ()})
    return type(kind)(kind.__name__, (unlisted, *bases), members)


def _mirrored(kind: type, name: str, unwrap: Callable[[Any], Any]) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        function, mirror = unwrap(vars(kind)[name]), getattr(_running, "mirror", None)
        return (mirror.of(function) if mirror else function)(*args, **kwargs)

    return method


@_cached
def _members(kind: type) -> dict[str, Any]:
    return {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}


@_cached
def _has_users_code(kind: type) -> bool:
    modules = (sys.modules.get(base.__module__) for base in kind.__mro__)
    return any(module is None or _is_users(vars(module)) for module in modules)


def _is_users(names: dict[str, Any]) -> bool:
    """Whether these are the globals of a script, a notebook or a module that is not an installed library."""
    name, file = str(names.get("__name__")), names.get("__file__")
    if name == "__main__" or not isinstance(file, str):
        return name.partition(".")[0] not in _NEVER_COPIED
    return is_own(name, file)
