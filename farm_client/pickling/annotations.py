"""Signatures and annotations that name what is imported only under `TYPE_CHECKING`."""

import ast
import contextlib
import importlib
import importlib.util
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

from farm_client.pickling import own_code

if sys.version_info >= (3, 14):
    from annotationlib import Format

    _UNEVALUATED = {"annotation_format": Format.FORWARDREF}
    _AS_WRITTEN = {"format": Format.FORWARDREF}
else:
    _UNEVALUATED: dict[str, Any] = {}
    _AS_WRITTEN: dict[str, Any] = {}


class _Absorbing(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith(("_", "model_")):  # it must not pass for a pydantic model
            raise AttributeError(name)
        return cls

    def __getitem__(cls, arguments: Any) -> Any:
        return cls


class Unknown(metaclass=_Absorbing):
    """In place of a name that cannot be found, so that the rest of its annotation still counts."""


def signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function, **_UNEVALUATED)


def written(owner: Any) -> dict[str, Any]:
    """The annotations of a function or of a class itself, in which some may be text."""
    return dict(inspect.get_annotations(owner, **_AS_WRITTEN))


def resolved(annotation: Any, owner: Any) -> Any:
    """One of the annotations of that function or class, with no text left in it."""
    if isinstance(owner, type):
        namespace = getattr(sys.modules.get(owner.__module__), "__dict__", {})
        near = {name: value for name, value in vars(owner).items() if isinstance(value, type)}
        near[owner.__name__] = owner
    else:
        namespace, near = getattr(inspect.unwrap(owner), "__globals__", {}), {}
    alone = type("Alone", (), {"__annotations__": {"it": annotation}})
    while True:
        try:
            return typing.get_type_hints(alone, namespace, near, include_extras=True)["it"]
        except NameError as error:
            if not error.name or error.name in near:
                return Unknown
            near[error.name] = _imported_for_checking(error.name, namespace)
        except Exception:  # it is meant for readers alone
            return Unknown


def of_fields(kind: type) -> dict[str, Any]:
    """Those of a dataclass itself, resolved. A field takes anything if part of its type is unknown."""
    each = {name: resolved(annotation, kind) for name, annotation in written(kind).items()}
    return {name: Any if Unknown in parts(hint) else hint for name, hint in each.items()}


def parts(annotation: Any) -> list[Any]:
    """Itself, and all that it is subscripted with."""
    return [annotation, *(part for argument in typing.get_args(annotation) for part in parts(argument))]


def _imported_for_checking(name: str, namespace: dict[str, Any]) -> Any:
    """No library is imported for this: that may take seconds, and an action's class is seldom there."""
    module = sys.modules.get(namespace.get("__name__", ""))
    for node in ast.walk(own_code.source_of(module)) if module else ():
        if isinstance(node, ast.ImportFrom):
            for alias in (alias for alias in node.names if (alias.asname or alias.name) == name):
                source = own_code.absolute(node.module, node.level, namespace.get("__package__"))
                with contextlib.suppress(Exception):
                    if source in sys.modules or node.level or _is_own(source.partition(".")[0]):
                        return getattr(importlib.import_module(source), alias.name)
    return Unknown


def _is_own(package: str) -> bool:
    spec: Any = importlib.util.find_spec(package)
    return own_code.is_own(package, spec.origin or next(iter(spec.submodule_search_locations)))
