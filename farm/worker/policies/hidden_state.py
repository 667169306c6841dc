"""Finds a function that keeps state between calls, which each worker would have a separate copy of.

Writing to a variable is not enough to tell: a lazy value, a cache and an output buffer are written too. But
with those, a call that is repeated on the same inputs and seeds leaves the same values and gives the same
outputs. So a function that has written something repeats its first call of a rollout, at once and at the end.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import io
import itertools
import pickle
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from farm.worker.policies.policy_state import Noise
from farm_client.pickling import caches, is_importable
from farm_client.pickling.by_value import is_generator

Values = dict[str, Any]  # by path: a number, a string, a copy of an array, or a container's length in a tuple

_PLAIN = {bool, int, float, complex, str}
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_CALLABLES = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}
_CONTAINERS = (list, tuple, dict, set, collections.deque)
_DATA = (*_CONTAINERS, np.ndarray, np.generic, np.dtype)
# Past these a checksum stands for a value, which is quicker: in all, of a container, and of an array.
_MOST_VALUES, _MOST_ITEMS, _MOST_BYTES = 5000, 1000, 1 << 20
_SCOPE = "\0"  # in a path, before the name of a variable. A message shows what follows the last


class StateCheck:
    def __init__(self, roots: dict[str, Any], noise: Noise | None) -> None:
        self.found: str | None = None  # the variable
        self._roots, self._noise = roots, noise
        self._is_repeatable = not noise or noise.is_repeatable  # else arrays and outputs may differ anyway
        self._first: tuple[Callable[[], Any], Values] | None = None  # a rollout's first call, and its outputs
        self._values: Values = {}
        self._look()

    def first_call(self, call: Callable[[], Any]) -> Any:
        """Returns its result. `call` has the same inputs and seeds each time."""
        before, result = self._values, call()
        if self._look():  # so that no step has the draws of a generator that we have not seeded
            result = call()
            self._look()
        has_written = before.keys() != self._values.keys() or _changed(before, self._values)
        self._first = call, self._repeat(call) if has_written else _values_in({"": result})[0]
        return result

    def finish(self) -> None:
        """After a rollout. Arrays and flags may have changed for good, as those of a cache do."""
        first, before, self._first = self._first, self._values, None
        if not first or self._look():
            return
        if written := [*_changed(before, self._values), *sorted(self._values.keys() - before.keys())]:
            call, outputs = first
            again = _values_in({"": call()})[0]
            self._look()
            self._note([path for path in self._changed_since(before) if _may_count(before[path])])
            self._repeat(call)
            self._note(written if self._is_repeatable and _changed(outputs, again) else [])

    def _repeat(self, call: Callable[[], Any]) -> Values:
        """The call that has just been made. Returns its outputs."""
        before, outputs = self._values, _values_in({"": call()})[0]
        self._look()
        self._note(self._changed_since(before))
        return outputs

    def _changed_since(self, before: Values) -> list[str]:
        changed = _changed(before, self._values)
        return [path for path in changed if self._is_repeatable or type(before[path]) is not np.ndarray]

    def _note(self, paths: list[str]) -> None:
        if paths and not self.found:
            self.found = paths[0].rpartition(_SCOPE)[2]

    def _look(self) -> bool:
        """Reads the values. Returns whether the function has made a generator, which is now seeded too."""
        self._values, generators = _values_in(self._roots)
        if not self._noise:
            return False
        known = len(self._noise.generators)
        self._noise.include(generators)
        return len(self._noise.generators) > known


def _changed(old: Values, new: Values) -> list[str]:
    return [path for path, value in old.items() if path in new and not _same(value, new[path])]


def _same(old: Any, new: Any) -> bool:
    if type(old) is not np.ndarray or type(new) is not np.ndarray:
        return type(old) is type(new) and (old == new or (old != old and new != new))
    if old.shape != new.shape or old.tobytes() == new.tobytes():
        return bool(old.shape == new.shape)
    # A product of matrices may round differently at another address.
    return old.dtype == np.float32 and np.allclose(old, new, 1e-5, 1e-6, equal_nan=True)


def _may_count(value: Any) -> bool:
    """Whether it is one number, and none that marks an empty place in a cache."""
    number = value.item() if type(value) is np.ndarray and value.size == 1 else value
    return type(number) in (int, float) and number == number and number != -1


def _values_in(roots: dict[str, Any]) -> tuple[Values, list[Any]]:
    """What they lead to, nearest first, and the random generators on the way."""
    values: Values = {}
    generators, seen, waiting = [], dict[int, Any](), list(roots.items())
    tensor = getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
    for path, value in waiting:
        kind = type(value)
        if kind in _PLAIN:
            values[path] = value
        elif issubclass(kind, (np.ndarray, np.generic, tensor)):
            with contextlib.suppress(Exception):  # a tensor that numpy cannot read
                array = np.asarray(value.detach() if hasattr(kind, "detach") else value)
                is_small = array.nbytes <= _MOST_BYTES and not array.dtype.hasobject
                values[path] = array.copy() if is_small else _checksum(array)
        elif value is not None and id(value) not in seen:
            seen[id(value)] = value
            if is_generator(kind):
                generators.append(value)
                continue
            with contextlib.suppress(Exception):  # the user's classes may raise anything
                if issubclass(kind, (list, dict, set, collections.deque)):
                    values[path] = (len(value),)
                if issubclass(kind, _CONTAINERS) and (
                    len(value) > _MOST_ITEMS or len(waiting) > _MOST_VALUES
                ):
                    with contextlib.suppress(Exception):  # what holds more than data is entered
                        values[f"{path}[...]"] = _checksum(value)
                        continue
                waiting += [(path + step, part) for step, part in _parts(value)]
    return values, generators


class _DataPickler(pickle.Pickler):
    """Other objects' pickles may differ for equal values, or hide a generator."""

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.BuiltinFunctionType | types.FunctionType)
        if not (is_importable(value) if is_code else isinstance(value, _DATA)):
            raise TypeError(type(value))
        return NotImplemented


def _checksum(value: Any) -> Any:
    """As an array, since what it stands for may be a cache or a buffer."""
    if isinstance(value, dict):
        value = dict(value)  # a defaultdict's function may have no pickle
    buffers: list[pickle.PickleBuffer] = []
    _DataPickler(file := io.BytesIO(), 5, buffer_callback=buffers.append).dump(value)
    checksum = zlib.crc32(file.getbuffer())
    for buffer in buffers:
        checksum = zlib.crc32(buffer.raw(), checksum)
    return np.frombuffer(checksum.to_bytes(4, "little"), np.uint8)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Each with its step in a path. A library's modules and classes are not entered."""
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((f"[{_shown(key)}]", item) for key, item in value.items())
    elif issubclass(kind, (list, tuple, collections.deque)):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif kind is types.FunctionType:
        yield from _variables(value)
    elif kind is caches.CACHED:
        yield "", value.__wrapped__
        yield from ((_shown((*given, *words.items())), one) for given, words, one in caches.entries(value))
    elif kind in _CALLABLES:
        yield from ((f".{name}" * (name != "__self__"), getattr(value, name)) for name in _CALLABLES[kind])
    elif issubclass(kind, type):
        for owner in itertools.filterfalse(is_importable, value.__mro__):
            yield from ((f"{_SCOPE}{owner.__name__}.{name}", one) for name, one in vars(owner).items())
    elif kind.__module__.partition(".")[0] not in sys.stdlib_module_names or issubclass(kind, _RECORDS):
        yield ".__class__", kind
        attributes = getattr(value, "__dict__", {}).items()  # most of a torch module's are tables of hooks
        yield from ((f".{name}", one) for name, one in attributes if "_hooks" not in name)
        yield from ((f".{name}", getattr(value, name, None)) for name in getattr(kind, "__slots__", ()))
    elif issubclass(kind, Iterator):
        yield ".position", value.__reduce__()[1:]


def _shown(key: Any) -> str:
    """An optimiser's keys are tensors, which take long to print."""
    if type(key) is tuple:
        return f"({', '.join(map(_shown, key))})"
    return repr(key) if type(key) in _PLAIN else f"<{type(key).__name__} {hash(key):x}>"


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code, names = function.__code__, function.__globals__
    if names is not getattr(sys.modules.get(names.get("__name__", "")), "__dict__", None):  # it came by value
        yield from ((_SCOPE + name, one) for name, one in names.items() if not name.startswith("__"))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield _SCOPE + name, cell.cell_contents
    defaults = zip(
        code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
    )
    yield from ((_SCOPE + name, one) for name, one in (*defaults, *(function.__kwdefaults__ or {}).items()))
    yield from ((f"{_SCOPE}{function.__name__}.{name}", one) for name, one in vars(function).items())
