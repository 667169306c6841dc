"""Validates an action, which travels as a dict, into the dataclass or pydantic model that the env wants."""

import contextlib
import dataclasses
import inspect
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from farm_client.pickling import annotations
from farm_client.protocol.records import (
    Named,
    field_names,
    is_model_class,
    is_record_class,
    is_root_model,
    name_of,
    without_names,
)

ATTRIBUTE = "farm_action_class"  # set on the env by its author or by the operator's factory

Validate = Callable[[Any], Any]


def validator_of(env: Any, *, has_space: bool) -> Validate | None:
    """None if the env names no class. An action that is no dict may be meant for the env's action space."""
    return validator(given_classes(env) or annotated_classes(env.step), only_dicts=has_space)


def given_classes(env: Any) -> list[Any]:
    given = inspect.getattr_static(env, ATTRIBUTE, None)  # some envs answer to any name
    if given is None:
        return []
    if not any(map(is_record_class, classes := _members(given))):
        raise TypeError(
            f"{ATTRIBUTE} must be a dataclass, a pydantic model or a union of them, not {given!r}."
        )
    return classes


def annotated_classes(step: Callable[..., Any]) -> list[Any]:
    """What the annotation of the first parameter allows. The others may well name what is not imported."""
    try:
        first, *_ = annotations.signature(step).parameters.values()
    except (TypeError, ValueError):  # it has no signature, or no parameter
        return []
    return _members(annotations.resolved(first.annotation, step))


def validator(classes: list[Any], *, only_dicts: bool = False) -> Validate | None:
    records = tuple(filter(is_record_class, classes))
    others = [typing.get_origin(kind) or kind for kind in classes if kind not in records]
    if not records or any(kind in (dict, Mapping, Any) for kind in others):
        return None
    _resolve_fields(records, set())

    def validate(action: Any) -> Any:
        if isinstance(action, dict):
            return _into_one_of(records, action)
        if only_dicts or isinstance(action, records) or any(_may_be(kind, action) for kind in others):
            return without_names(action)
        names = " or ".join(kind.__name__ for kind in records)
        raise ValueError(
            f"The action must be a {names}, or a dict of its fields, not {reprlib.repr(action)}."
        )

    return validate


def _resolve_fields(classes: Iterable[Any], seen: set[type]) -> None:
    """msgspec fails on a dataclass with a field whose type is imported only for type checking."""
    for kind in (base for one in classes if isinstance(one, type) for base in one.__mro__):
        if kind not in seen and "__dataclass_fields__" in vars(kind):
            seen.add(kind)
            hints = annotations.of_fields(kind)
            try:
                typing.get_type_hints(kind)
            except NameError:
                kind.__annotations__ = hints
            _resolve_fields([part for hint in hints.values() for part in annotations.parts(hint)], seen)


def _may_be(kind: Any, action: Any) -> bool:
    return action is None if kind is types.NoneType else True  # the env checks its plain values itself


def _members(annotation: Any) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if type(annotation).__name__ == "TypeAliasType":  # made by the `type` statement of Python 3.12
        return _members(annotation.__value__)
    if origin is typing.Annotated:
        return _members(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in _members(argument)]
    return [annotation]


def _into_one_of(classes: tuple[type, ...], fields: dict[Any, Any]) -> Any:
    fitting, faults = [], []
    for kind in _meant(classes, fields):
        try:
            fitting.append(_into(kind, fields))
        except (ValueError, msgspec.ValidationError) as error:
            faults.append(f"The action is not a valid {kind.__name__}: {_describe(error)}.")
    if not fitting:
        raise ValueError(" ".join(faults))
    if len(set(map(type, fitting))) > 1:  # a guess could be wrong
        names = " and ".join(type(action).__name__ for action in fitting)
        raise ValueError(f"The action fits {names} alike. Tell them apart by a field with a Literal type.")
    return fitting[0]


def _describe(error: Exception) -> str:
    if not hasattr(error, "errors"):
        return str(error)
    return "; ".join(f"`{'.'.join(map(str, one['loc'])) or '$'}`: {one['msg']}" for one in error.errors())


def _meant(classes: tuple[type, ...], fields: Any) -> Iterable[type]:
    """Those of `classes`, or else of their subclasses, that have the name of the client's class."""
    if type(fields) is not Named or any(map(is_root_model, classes)):
        return classes
    own, *bases = fields.classes
    if named := [kind for kind in classes if name_of(kind) == own]:
        return named
    family = list(classes)
    for kind in family:
        family += kind.__subclasses__()
    # The newest of each, since `slots=True` makes a class twice.
    if newest := {(kind.__module__, kind.__qualname__): kind for kind in family if name_of(kind) == own}:
        _resolve_fields(newest.values(), set())
        return newest.values()
    if known := [base for base in bases if base in map(name_of, family)]:
        raise ValueError(
            f"The farm has no subclass {own} of {known[0]}. Define it there, or send a {known[0]}."
        )
    return classes  # the client's class only looks like the env's


def _into(kind: Any, fields: Any) -> Any:
    if is_root_model(kind):
        return _validated(
            kind, _with_instances(kind.model_fields["root"].annotation, fields, _left_to_pydantic)
        )
    if not isinstance(fields, dict) or without_names(fields) is fields:
        return _validated(kind, fields)
    names = field_names(kind)
    if is_model_class(kind):
        hints = {key: one.annotation for name, one in kind.model_fields.items() for key in (name, one.alias)}
        may_have_more = type(fields) is not Named or kind.model_config.get("extra") == "allow"
    else:
        hints, may_have_more = typing.get_type_hints(kind), False
    if not may_have_more and (unknown := [key for key in fields if key not in {*names, *names.values()}]):
        raise ValueError(f"It has no field `{unknown[0]}`")
    by_pydantic = hasattr(kind, "__pydantic_validator__")
    if not by_pydantic and all(without_names(item) is item for item in fields.values()):
        return _validated(kind, dict(fields))
    rest = _left_to_pydantic if by_pydantic else _validated
    whole = {
        key: _with_instances(hints.get(names.get(key, key), Any), item, rest) for key, item in fields.items()
    }
    if by_pydantic:
        return _validated(kind, whole)
    try:  # msgspec takes no instance of a subclass
        return kind(
            **{
                one.name: whole[one.name]
                for one in dataclasses.fields(kind)
                if one.init and one.name in whole
            }
        )
    except TypeError as error:
        raise ValueError(error) from None


def _left_to_pydantic(hint: Any, value: Any) -> Any:
    return value


def _with_instances(hint: Any, value: Any, rest: Callable[[Any, Any], Any]) -> Any:
    """`value` with an instance for each `Named`. `rest(hint, part)` gives the parts that hold none."""
    if (plain := without_names(value)) is value:
        return rest(hint, value)
    members, is_dict = _members(hint), isinstance(value, dict)
    if classes := tuple(filter(is_record_class if is_dict else is_root_model, members)):
        return _into_one_of(classes, value)
    for member in members:
        origin, hints = typing.get_origin(member) or member, typing.get_args(member)
        if (
            not (isinstance(origin, type) and issubclass(origin, Iterable))
            or issubclass(origin, Mapping) != is_dict
        ):
            continue
        own = (
            typing.get_type_hints(origin) if typing.is_typeddict(origin) or hasattr(origin, "_fields") else {}
        )
        if is_dict and (own or hints):
            keys, items = (Any, Any) if own else (hints[0], hints[-1])
            return {
                rest(keys, key): _with_instances(own.get(key, items), item, rest)
                for key, item in value.items()
            }
        if hints := (*own.values(),) or hints:
            each = hints if issubclass(origin, tuple) and ... not in hints else hints[:1] * len(value)
            made = [_with_instances(*pair, rest) for pair in zip(each, value, strict=True)]
            return getattr(value, "_make", type(value))(made)
    return rest(hint, plain)


def _validated(kind: Any, fields: Any) -> Any:
    if is_model_class(kind):
        return kind.model_validate(fields)
    if hasattr(kind, "__pydantic_validator__"):  # one of pydantic's dataclasses
        return kind.__pydantic_validator__.validate_python(fields)
    try:
        action = msgspec.convert(fields, kind, dec_hook=_into_field)
    except msgspec.ValidationError:  # a policy gives np.int64 where a field says int
        action = msgspec.convert(_with_python_numbers(fields), kind, dec_hook=_into_field)
    if unknown := [*_unknown_fields(action, fields, "$")]:  # msgspec passes over them, typos included
        raise ValueError(f"It has no field {', '.join(unknown)}")
    return action


def _into_field(kind: Any, value: Any) -> Any:
    """For the types that msgspec does not know. It checks what this returns."""
    kind = typing.get_origin(kind) or kind
    if is_model_class(kind):
        return _into(kind, value)
    if kind is np.ndarray and isinstance(value, list | tuple):
        return np.array(value)
    if issubclass(kind, np.number | np.bool_) and isinstance(value, int | float):
        with contextlib.suppress(OverflowError):
            return kind(value) if isinstance(value, int) or issubclass(kind, np.inexact) else value
    return kind(value) if issubclass(kind, PurePath) and isinstance(value, str) else value


def _with_python_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_python_numbers(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_python_numbers, value))
    return value.item() if isinstance(value, np.generic) else value


def _unknown_fields(made: Any, given: Any, path: str) -> Iterator[str]:
    if dataclasses.is_dataclass(made) and isinstance(given, dict):
        names = {field.name for field in dataclasses.fields(made)}
        for name, item in given.items():
            if name in names:
                yield from _unknown_fields(getattr(made, name, None), item, f"{path}.{name}")
            else:
                yield f"`{path}.{name}`"
    elif isinstance(made, dict) and isinstance(given, dict):
        for key in filter(made.__contains__, given):
            yield from _unknown_fields(made[key], given[key], f"{path}[{key!r}]")
    elif isinstance(made, list | tuple) and isinstance(given, list | tuple):
        for index, (one, item) in enumerate(zip(made, given, strict=False)):
            yield from _unknown_fields(one, item, f"{path}[{index}]")
