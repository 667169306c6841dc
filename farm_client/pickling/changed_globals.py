"""The globals and class attributes that the trainer has changed, for code that a farm imports by name.

A value counts as changed if it differs from what its line in the source gives. Only lines that make plain
data are evaluated. Any other value counts if the trainer's source writes to it, so a path, a process id or a
device stays as the farm's own import has made it. So does what the env's code writes: that is the state of
its process, and a local twin may have changed it here.
"""

import argparse
import ast
import builtins
import collections
import contextlib
import dataclasses
import dis
import enum
import functools
import importlib
import inspect
import io
import math
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from farm_client.pickling import assignments, own_code

Key = tuple[str, str]  # a module, and a global's name or "Class.attribute"
Changes = dict[Key, bytes | None]  # None if it has been set back

_UNKNOWN = object()
_NUMPY = "arange array asarray eye full linspace ones zeros inf pi float32 float64 int32 int64 uint8"
_BUILTINS = "bool dict float frozenset int len list max min range set str tuple"
_MAKERS = (argparse.Namespace, collections.OrderedDict, types.SimpleNamespace, math, argparse, types)

_sent: set[Key] = set()  # at the trainer
_assigned: dict[Key, tuple[bytes, Any]] = {}  # on the farm: what was last sent, and the value before any was


def find(by_name: Iterable[Any], names: set[str], dumps: Callable[[Any], bytes], *, again: bool) -> Changes:
    """Those that these functions, classes and modules may read. `names` are used by code beside them.

    `again` is for a worker that may have been sent changes before.
    """
    modules, used, written = _reach(by_name, names)
    changes: Changes = {}
    for module in sorted(modules, key=lambda module: module.__name__):
        assigned = dict.fromkeys(assignments.in_module(module), _UNKNOWN)
        for path, first in (assigned | _first_values(module, own_code.source_of(module))).items():
            key, name = (module.__name__, path), path.rpartition(".")[2]
            if name not in used or name in written:
                continue
            try:
                value = inspect.getattr_static(*_place(key))
            except AttributeError:  # such as a pydantic field's default
                continue
            if hasattr(type(value), "__get__") and type(value) is not types.FunctionType:
                continue  # a slot or a property
            if isinstance(first, np.random.Generator):
                continue  # any draw changes it
            if first is _UNKNOWN and isinstance(value, type | types.ModuleType):
                continue  # it only leads to what is written
            try:
                data = _bytes(value, dumps)
                if first is _UNKNOWN or data != _bytes(first, dumps):
                    changes[key] = data
                    _sent.add(key)
                elif again and key in _sent:
                    changes[key] = None
            except Exception as error:
                raise ValueError(
                    f"Your program changes {'.'.join(key)}, which the code for the farm reads, and it cannot "
                    f"be pickled ({error}). Set it inside the factory or the env instead."
                ) from error
    return changes


def assign(changes: Changes, loads: Callable[[bytes], Any] = pickle.loads) -> None:
    """On the farm. A value that was sent before is left alone, since the env may have changed it since."""
    for module, _ in changes:  # all of them first, as at the trainer
        importlib.import_module(module)
    for key, data in changes.items():
        owner, name = _place(key)
        last, first = _assigned.get(key, (None, getattr(owner, name, None)))
        if data is None and last is not None:
            setattr(owner, name, _assigned.pop(key)[1])
        elif data is not None and data != last:
            setattr(owner, name, loads(data))
            _assigned[key] = data, first


def undo() -> None:
    """On the farm, before another client's envs are built."""
    assign(dict.fromkeys(_assigned))


def _place(key: Key) -> tuple[Any, str]:
    *classes, name = key[1].split(".")
    return functools.reduce(getattr, classes, sys.modules[key[0]]), name


def _bytes(value: Any, dumps: Callable[[Any], bytes]) -> bytes:
    """The same for equal data, whichever of its strings are one object."""
    with contextlib.suppress(Exception):
        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.fast = True
        if type(value).__module__ != "__main__":
            pickler.dump(value)
            if b"__main__" not in file.getvalue():
                return file.getvalue()
    return dumps(value)


def _reach(roots: Iterable[Any], names: set[str]) -> tuple[set[types.ModuleType], set[str], set[str]]:
    """The user's modules that they lead to, the names used on the way, and the names written."""
    modules: set[types.ModuleType] = set()
    used, written, waiting, seen = set(names), set[str](), list(roots), set[Key]()
    while waiting:
        for value in waiting:
            if isinstance(value, types.ModuleType):
                modules.update(filter(None, [own_code.own_module(value.__name__)]))
                continue
            code = value if isinstance(value, type | types.FunctionType) else type(value)
            if module := own_code.own_module(code.__module__):
                modules.add(module)
                used.add(code.__qualname__.partition(".")[0])
        waiting = []
        for module in modules:
            for name, (reads, writes, imports) in _definitions(module, own_code.source_of(module)).items():
                if (name in used or not name) and (key := (module.__name__, f"def {name}")) not in seen:
                    seen.add(key)
                    used |= reads
                    written |= writes
                    waiting += [module, *filter(None, map(own_code.own_module, imports))]
            for name in used & vars(module).keys():
                if (key := (module.__name__, name)) not in seen:
                    seen.add(key)
                    value = vars(module)[name]
                    is_nested = type(value) is types.FunctionType and "<locals>" in value.__qualname__
                    if is_nested and name in assignments.in_module(module):
                        used.update(value.__code__.co_names)  # the function around it is the trainer's
                    else:
                        waiting.append(value)
    return modules, used, written


@functools.lru_cache(256)
def _definitions(module: Any, source: ast.Module) -> dict[str, tuple[set[str], set[str], set[str]]]:
    """What each function and class reads, writes and imports. Under "" is what always counts."""
    found = {"": (set[str](), set[str](), set[str]())}
    for node in source.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            inner = list(ast.walk(node))
            reads = {getattr(one, field) for one in inner for field in ("id", "attr") if hasattr(one, field)}
            reads |= {one.name for one in inner if isinstance(one, ast.alias)}
            writes = {name for one in inner for name in _written_by(one)}
            found[node.name] = reads, writes, {name for one in inner for name in _imported_by(one, module)}
            if any(isinstance(one, ast.FunctionDef) and one.name == "step" for one in inner):
                found[""][1].update(writes)
        elif isinstance(node, ast.ImportFrom):
            found[""][2].update(_imported_by(node, module))
    return found


def _written_by(node: ast.AST) -> Iterator[str]:
    """The last name before the brackets of `a.b[c] = d` or `a.b.append(c)`, and both of `a.b = c`."""
    if isinstance(node, ast.Global):
        yield from node.names
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return
    stores, owner = not isinstance(node.ctx, ast.Load), node.value
    while isinstance(owner, ast.Subscript):
        owner = owner.value
    name = getattr(owner, "id", None) or getattr(owner, "attr", "")
    if stores or getattr(node, "attr", None) in assignments.MUTATORS:
        yield name
    if stores and isinstance(node, ast.Attribute) and name != "self":
        yield node.attr


def _imported_by(node: ast.AST, module: Any) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        source = own_code.absolute(node.module, node.level, module.__package__)
        return [source, *(f"{source}.{alias.name}" for alias in node.names)]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


_first: dict[ast.Module, dict[str, Any]] = {}


def _first_values(module: Any, source: ast.Module) -> dict[str, Any]:
    """The plain data that the import has made, by its path in the module."""
    if source not in _first:
        found = _first.setdefault(source, {})  # at once, since modules may import each other
        harmless = {name: value for name, value in vars(module).items() if _is_harmless(value)}
        numpy = types.SimpleNamespace(**{name: getattr(np, name) for name in _NUMPY.split()})
        numpy.random = types.SimpleNamespace(default_rng=lambda seed: np.random.default_rng(int(seed)))
        harmless |= {name: numpy for name, value in vars(module).items() if value is np}
        harmless["__builtins__"] = {name: getattr(builtins, name) for name in _BUILTINS.split()}
        found |= _evaluate(source.body, module, harmless)
    return _first[source]


def _is_harmless(value: Any) -> bool:
    """Whether an evaluated line may use it: it only makes plain data, as a class of settings does."""
    if isinstance(value, type) and (dataclasses.is_dataclass(value) or issubclass(value, enum.Enum)):
        return not hasattr(value, "__post_init__")
    if isinstance(value, type) and value.__bases__ == (object,) and own_code.own_module(value.__module__):
        methods = {name: one for name, one in vars(value).items() if isinstance(one, types.FunctionType)}
        steps = [step for one in methods.values() for step in dis.get_instructions(one)]
        named = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "IMPORT_NAME")}
        return methods.keys() <= {"__init__", "__repr__"} and named <= {*_BUILTINS.split()}
    return any(value is maker for maker in _MAKERS)


def _evaluate(body: list[ast.stmt], module: Any, around: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for node in body:
        if isinstance(node, ast.ClassDef):
            inner = _evaluate(node.body, module, around | values)
            if not isinstance(vars(module).get(node.name), enum.EnumMeta):
                values |= {f"{node.name}.{name}": value for name, value in inner.items()}
        elif isinstance(node, ast.ImportFrom):
            if other := own_code.own_module(_imported_by(node, module)[0]):
                known = _first_values(other, own_code.source_of(other))
                values |= {one.asname or one.name: known[one.name] for one in node.names if one.name in known}
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                values = _without_stored(values, target)
                with contextlib.suppress(Exception):
                    values |= _bound(target, node.value, around | values)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not _is_main(node):
            values = _without_stored(values, node)
    return values


def _bound(target: ast.expr, value: ast.expr, namespace: dict[str, Any]) -> dict[str, Any]:
    if isinstance(target, ast.Name):
        return {target.id: eval(compile(ast.Expression(value), "<source>", "eval"), namespace)}
    bound: dict[str, Any] = {}
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for pair in zip(target.elts, value.elts, strict=True):
            with contextlib.suppress(Exception):
                bound |= _bound(*pair, namespace)
    return bound


def _without_stored(values: dict[str, Any], node: ast.AST) -> dict[str, Any]:
    inner = list(ast.walk(node))
    stored = {one.id for one in inner if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)}
    stored.update(
        *map(_written_by, inner), (one.asname or one.name for one in inner if type(one) is ast.alias)
    )
    return {path: value for path, value in values.items() if path.rpartition(".")[2] not in stored}


def _is_main(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
