"""Pickles a policy with the user's own code and its present values, and installed libraries by name.

On the farm it is then a copy that shares no module and no class with the env, or with another policy.
"""

import contextlib
import dis
import functools
import io
import os
import random
import sys
import threading
import types
import typing
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np

from farm_client import pickling
from farm_client.pickling import environment, own_code

_CODE = (type, types.FunctionType, typing.TypeVar)
_DISPATCHING = typing.cast(Any, functools.singledispatch(len)).__code__
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
# Code that uses one of these may read any attribute of a module.
_REFLECTION = {"getattr", "globals", "vars", "__dict__"}
_UNSEEDED = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets"}
# Code that uses only these draws from no generator, unless it says "random".
_NEVER_RANDOM = {*sys.stdlib_module_names, "cloudpickle", "farm_client", "numpy"} - {"statistics"}


@dataclass
class Brought:
    """What the farm must know about the objects in such a pickle."""

    generators: list[Any] = field(default_factory=list)
    unseeded: list[Any] = field(default_factory=list)  # spaces and envs, which make a generator on first use
    modules: dict[str, Any] = field(default_factory=dict)  # for import statements inside its functions
    namespaces: list[dict[str, Any]] = field(default_factory=list)  # the globals of its own modules
    folders: dict[str, str] = field(default_factory=dict)  # by package: where it is imported from here
    imports_torch: bool = False
    may_draw: bool = True
    may_draw_unseeded: bool = False
    torch_dtype: str | None = None  # the default one
    torch_autocast: str | None = None  # its dtype, where it is on for the CPU
    jax_settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, bytes | None] = field(default_factory=dict)  # digests of what it may read there


class Module:
    """The part of a module that the policy uses. Its attributes are its functions' globals."""

    __spec__ = None  # which an import of a submodule reads

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def dumps(value: Any) -> bytes:
    """A pickle of `value` and its `Brought`."""
    names: set[str] = set()
    variables: dict[str, bytes | None] = {}
    while True:  # a module goes with the attributes that some code names, and those may be further code
        pickler = _Pickler(file := io.BytesIO(), names)
        pickler.brought.environment = variables
        pickler.dump((value, _Imported(), pickler.brought))
        if pickler.has_modules and not pickler.names <= names:
            names = names | pickler.names
            continue
        is_done = variables or not pickler.names & environment.READERS
        if is_done or not (
            variables := environment.digests(file.getvalue(), pickler.codes, pickler.called())
        ):
            return file.getvalue()


def is_generator(kind: type) -> bool:
    return issubclass(kind, _GENERATORS) or kind is getattr(sys.modules.get("torch"), "Generator", None)


class _Imported:
    """Marks where the modules go that functions import when they run. They are known only by then."""


class _Pickler(pickling.Pickler):
    def __init__(self, file: io.BytesIO, wanted: Set[str] = frozenset()) -> None:
        super().__init__(file)
        self.brought, self.has_modules = Brought(), False
        self.codes: list[types.CodeType] = []
        self._wanted = wanted
        self._kinds: set[type] = set()
        self._own: dict[str, types.ModuleType] = {}
        self._imported: dict[str, types.ModuleType] = {}
        self._libraries: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        self._kinds.add(kind := type(value))
        if kind is _Imported or value is self.brought:
            return self._ending(value)
        if kind is types.CodeType:
            self.codes.append(value)
        elif value is os.getenv:
            self.names.add("getenv")
        if (
            issubclass(kind, types.ModuleType)
            and value is (module := own_code.own_module(value.__name__))
            and module
        ):
            return self._module(module)
        if kind is types.FunctionType and value.__code__ is _DISPATCHING and not self.goes_by_name(value):
            return _dispatching, (dict(value.registry),)
        if issubclass(kind, _CODE):
            return self._code(value)
        if kind in _LOCKS and any(value is one for own in self._own.values() for one in vars(own).values()):
            return _LOCKS[kind], ()
        if is_generator(kind):
            self.brought.generators.append(value)
        elif hasattr(kind, "np_random") and getattr(value, "_np_random", 0) is None:
            self.brought.unseeded.append(value)
        elif issubclass(kind, types.ModuleType | types.BuiltinFunctionType):
            self._libraries.add(getattr(value, "__module__", None) or value.__name__)
        return super().reducer_override(value)

    def called(self) -> list[types.CodeType]:
        """The code that may run on the farm, so not the constructors of the objects that travel."""
        classes = {base for kind in self._kinds for base in kind.__mro__}
        methods = [vars(one).get(name) for one in classes for name in ("__init__", "__post_init__")]
        done = {id(one.__code__) for one in methods if type(one) is types.FunctionType}
        return [code for code in self.codes if id(code) not in done]

    def goes_by_name(self, value: Any) -> bool:
        return super().goes_by_name(value) and not own_code.own_module(value.__module__)

    def _code(self, value: Any) -> Any:
        module = own_code.own_module(value.__module__)
        with _registered(module):
            if isinstance(value, typing.TypeVar):
                return self.dispatch_table[typing.TypeVar](value)
            reduced = super().reducer_override(value)
        if module:
            self._own[module.__name__] = module
        if reduced is NotImplemented:
            self._libraries.add(str(value.__module__))
        elif isinstance(value, types.FunctionType):
            self._note_imports(value.__code__, value.__globals__)
        elif len(reduced) > 2:
            # Without cloudpickle's id for the class, or loading would overwrite an earlier policy's copy.
            make, (*arguments, _, extra), *rest = reduced
            return make, (*arguments, None, extra), *rest
        return reduced

    def _module(self, module: types.ModuleType) -> Any:
        self.has_modules, self._own[module.__name__] = True, module
        reflects = self._wanted & _REFLECTION
        attributes = {
            name: value
            for name, value in list(vars(module).items())
            if name in ("__name__", "__file__")
            or (not name.startswith("__") and (name in self._wanted or (reflects and self.can_travel(value))))
        }
        return Module, (self.globals_ref.setdefault(id(vars(module)), {}),), attributes

    def _note_imports(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        imports = [*_imports_in(code)]
        if {"import_module", "modules"} & {*code.co_names}:
            imports += [(text, 0) for text in code.co_consts if own_code.own_module(text)]
        if "globals" in code.co_names:
            imports.append((namespace.get("__name__", ""), 0))
        for name, level in imports:
            parts = own_code.absolute(name, level, namespace.get("__package__")).split(".")
            self._libraries.add(parts[0])
            for parent in (".".join(parts[: count + 1]) for count in range(len(parts))):
                if module := own_code.own_module(parent):
                    self._imported[parent] = module
                    self.names.update(parts)

    def _ending(self, value: Any) -> Any:
        brought = self.brought
        if fresh := {name: one for name, one in self._imported.items() if name not in brought.modules}:
            brought.modules |= fresh
            return _second, ([*fresh.values()], _Imported())  # their code may import further ones
        if value is not brought:
            return tuple, ()
        packages = {name.partition(".")[0] for name in self._libraries}
        packages -= self._own.keys()
        brought.imports_torch = "torch" in packages
        brought.may_draw = bool(brought.generators or packages - _NEVER_RANDOM or "random" in self.names)
        brought.may_draw |= any("random" in name for name in self._libraries)
        if self.names & _UNSEEDED:
            brought.may_draw_unseeded = any(_UNSEEDED.intersection(code.co_names) for code in self.called())
        if packages - _NEVER_RANDOM and (torch := sys.modules.get("torch")):
            brought.torch_dtype = str(torch.get_default_dtype()).removeprefix("torch.")
            if (
                torch.is_autocast_cpu_enabled()
                if torch.__version__ < "2.4"
                else torch.is_autocast_enabled("cpu")
            ):
                brought.torch_autocast = str(torch.autocast("cpu").fast_dtype).removeprefix("torch.")
        if packages & {"jax", "jaxlib"} and "jax" in sys.modules:
            brought.jax_settings = environment.jax_settings()
        for name, module in self._own.items():
            brought.namespaces.append(self.globals_ref.setdefault(id(vars(module)), {}))
            if file := vars(module).get("__file__"):
                depth = name.count(".") + (os.path.basename(file) == "__init__.py") + 1
                brought.folders[name.partition(".")[0]] = file.rsplit(os.sep, depth)[0]
        return NotImplemented


@contextlib.contextmanager
def _registered(module: types.ModuleType | None) -> Iterator[None]:
    """Only for a moment: it would also cover a package's compiled modules, and the user's own pickles."""
    with pickling.REGISTRY_LOCK, contextlib.ExitStack() as stack:
        if module and module.__name__ not in cloudpickle.cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


@functools.lru_cache(4096)
def _imports_in(code: types.CodeType) -> list[tuple[str, int]]:
    """The module and the level of each import statement."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    found = [
        (one.argval, steps[at - 2].argval) for at, one in enumerate(steps) if one.opname == "IMPORT_NAME"
    ]
    return found + [
        one for inner in code.co_consts if type(inner) is types.CodeType for one in _imports_in(inner)
    ]


def _dispatching(registry: dict[type, Any]) -> Any:
    function = functools.singledispatch(registry[object])
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    return function


def _second(first: Any, second: Any) -> Any:
    """As a reduction, it has `first` pickled before `second`."""
    return second
