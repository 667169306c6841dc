"""The user's code as bytes, for a farm that runs it.

What can be imported goes by name, so that a factory or an applied function meets the same classes and modules
as the env. A second pickle may follow, with the values in those modules that the trainer has changed.
"""

import dataclasses
import functools
import io
import os
import pickle
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle

from farm_client.pickling import annotations, caches, changed_globals

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
REGISTRY_LOCK = threading.RLock()  # cloudpickle has one list of the modules that go by value, for all threads


class Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Resolves the annotations of code that goes by value, since its module's names stay behind."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_name: list[Any] = []  # the functions, classes and modules that the farm is to import
        self.names: set[str] = set()  # the attributes and globals that code sent by value may use
        self.is_trial = False

    def reducer_override(self, value: Any) -> Any:
        if type(value) is caches.CACHED and not self.goes_by_name(value):
            return caches.reduced(value, self.can_travel)[: 2 if self.is_trial else None]
        if type(value) is functools.cached_property:  # before Python 3.12 it holds a lock
            return type(value), (value.func,), {"attrname": value.attrname}
        if type(value) is type(os.environ):  # by value it would bring every secret
            self.names.add("environ")
            return getattr, (os, "environ" if value is os.environ else "environb")
        if type(value) is types.CodeType:
            self.names.update(value.co_names, (text for text in value.co_consts if type(text) is str))
        is_function = type(value) is types.FunctionType
        try:
            with REGISTRY_LOCK:
                reduced = super().reducer_override(value)
        except NameError:  # Python 3.14 evaluates a function's annotations when they are first read
            if not is_function:
                raise
            return super().reducer_override(_with_annotations(value))
        if reduced is NotImplemented:
            if is_function or issubclass(type(value), type | types.ModuleType):
                self.by_name.append(value)
        elif is_function and value.__name__ in ("step", "step_async") and value.__annotations__:
            return super().reducer_override(_with_annotations(value))
        elif isinstance(value, type) and dataclasses.is_dataclass(value):
            reduced[2][0]["__annotations__"] = annotations.of_fields(value)
        return reduced

    def goes_by_name(self, value: Any) -> bool:
        return is_importable(value)

    def can_travel(self, value: Any) -> bool:
        trial = type(self)(io.BytesIO())
        trial.is_trial = True
        try:
            if not self.is_trial:  # what a trial leaves out is tried when its turn comes
                trial.dump(value)
        except Exception:
            return False
        return True


def is_importable(value: Any) -> bool:
    """Whether its module and its name lead to that function or class, in another process too."""
    found: Any = sys.modules.get(value.__module__)
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value and value.__module__ != "__main__"


def _with_annotations(function: types.FunctionType) -> types.FunctionType:
    """A twin with only the annotation that a farm reads, which is that of a step's action."""
    twin = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    twin.__dict__, twin.__kwdefaults__ = function.__dict__, function.__kwdefaults__
    twin.__module__, twin.__qualname__ = function.__module__, f"<locals>.{function.__qualname__}"
    if function.__name__ in ("step", "step_async"):
        given = annotations.written(function)
        names = [name for name in annotations.signature(function).parameters if name != "self"][:1]
        twin.__annotations__ = {n: annotations.resolved(given[n], function) for n in names if n in given}
    return twin


def _dumps(value: Any) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def pickled(value: Any, what: str, *, again: bool = False, beside: Sequence[Any] = ()) -> bytes:
    """`beside` is more that may read changed globals: classes, functions, or all the code of modules."""
    pickler = Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except Exception as error:
        raise ValueError(
            f"The {what} cannot be pickled ({error}). Build what cannot travel inside the factory."
        ) from error
    names = pickler.names.union(*(vars(one) for one in beside if isinstance(one, types.ModuleType)))
    if changes := changed_globals.find([*pickler.by_name, *beside], names, _dumps, again=again):
        pickle.dump(changes, file, pickle.HIGHEST_PROTOCOL)
    return file.getvalue()


def application(function: Any, args: tuple[Any, ...]) -> tuple[bytes, str]:
    """The first two arguments of an APPLY request."""
    if not callable(function):
        raise TypeError(f"apply takes a function, not a {type(function).__name__}. For a method, use call.")
    return pickled((function, args), "function, or an argument of it,", again=True), PYTHON
