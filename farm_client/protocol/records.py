"""Records, which are dataclasses and pydantic models, as dicts. The peer need not have their classes."""

import dataclasses
import operator
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from farm_client.protocol import limits

_PLAIN = (type(None), bool, int, float, str, bytes, bytearray, np.generic, np.ndarray)


class Named(dict[Any, Any]):
    """An action's fields, if its class extends a record's and so may not be the one that the env names."""

    in_use = False  # until then a worker need not search actions for one

    def __init__(self, classes: Sequence[str], fields: Any) -> None:
        super().__init__(fields)
        self.classes = tuple(map(str.__str__, classes))  # the names of its class, and then of its bases
        Named.in_use = True


def like(original: dict[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """`items` in the kind of dict that `original` travels as."""
    if isinstance(original, Named):
        return Named(original.classes, items)
    return OrderedDict(items) if isinstance(original, OrderedDict) else items


def without_names(value: Any) -> Any:
    """`value` with a plain dict for each `Named`. It is the same object if it has none."""
    if isinstance(value, dict):
        items = {key: without_names(item) for key, item in value.items()}
        if type(value) is Named:
            return items
        return value if all(map(operator.is_, items.values(), value.values())) else like(value, items)
    if isinstance(value, list | tuple):
        members = [*map(without_names, value)]
        if not all(map(operator.is_, members, value)):
            return getattr(value, "_make", type(value))(members)
    return value


def name_of(kind: type) -> str:
    return kind.__name__.partition("[")[0]  # a generic model's has its arguments


def is_model_class(kind: Any) -> bool:
    """By its methods, so that pydantic is never imported for the question."""
    return isinstance(kind, type) and hasattr(kind, "model_dump") and hasattr(kind, "model_validate")


def is_root_model(kind: Any) -> bool:
    return bool(getattr(kind, "__pydantic_root_model__", False))


def is_record_class(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or is_model_class(kind))


def as_dict(value: Any, *, as_input: bool = False) -> Any:
    """A record's fields, with the records among them as dicts too. Any other value is returned as it is.

    So is a record that cannot be taken apart, such as one that contains itself.
    With `as_input` a model has the form that its class validates: aliases, and no computed fields. A record
    whose class extends another is then `Named`.
    """
    if not is_record_class(type(value)):
        return value
    try:
        return _as_data(value, as_input, 0)
    except Exception:  # the caller reports it as a value that cannot travel
        return value


def with_dicts(value: Any, depth: int = 0) -> Any:
    """`value` with a dict in place of each record, also inside lists, tuples and dicts."""
    limits.check_nesting(depth)
    if type(value) is dict:
        return {key: with_dicts(item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_dicts(item, depth + 1) for item in value)
    return as_dict(value)


def _as_data(value: Any, as_input: bool, depth: int) -> Any:
    if isinstance(value, _PLAIN):
        return value
    limits.check_nesting(depth := depth + 1)
    if is_model_class(type(value)):
        return _as_data(_dump(value, as_input), as_input, depth - 1)
    if is_record_class(type(value)):
        value = _dump(value, as_input)
    if isinstance(value, dict):
        items = {_as_data(k, as_input, depth): _as_data(v, as_input, depth) for k, v in value.items()}
        return like(value, items)
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            members = [_as_data(item, as_input, depth) for item in value]
            return getattr(value, "_make", kind)(members)  # a named tuple stays one
    return _as_in_json(value)


def field_names(kind: Any) -> dict[str, str]:
    """By the key that each has in a record's input form."""
    if not is_model_class(kind):
        return {field.name: field.name for field in dataclasses.fields(kind)}
    return {field.serialization_alias or name: name for name, field in kind.model_fields.items()}


def _lineage(kind: type) -> list[str]:
    records = filter(is_record_class, kind.__mro__)
    return [name_of(one) for one in records if one.__module__ != "pydantic.main"]


def _dump(record: Any, as_input: bool) -> Any:
    kind = type(record)
    if not is_model_class(kind):
        dumped = {name: getattr(record, name) for name in field_names(kind)}
    else:
        dumped = record.model_dump(by_alias=True, round_trip=True) if as_input else record.model_dump()
        dumped = _completed(record, dumped, as_input, outermost=True)
    if as_input and type(dumped) is dict and not is_root_model(kind) and len(classes := _lineage(kind)) > 1:
        return Named(classes, dumped)
    return dumped


def _completed(value: Any, dumped: Any, as_input: bool, *, outermost: bool = False) -> Any:
    """Pydantic dumps a field by its declared class, and so drops what a subclass adds."""
    kind = type(value)
    if isinstance(value, _PLAIN):
        return dumped
    if is_root_model(kind):
        return _completed(value.root, dumped, as_input)
    if is_record_class(kind) and isinstance(dumped, dict):
        if not outermost and len(_lineage(kind)) > 1:
            whole = _dump(value, as_input)
            if isinstance(whole, dict) and dumped.keys() < whole.keys():  # else a serializer has made it
                return whole
            if isinstance(whole, Named) and dumped.keys() == whole.keys():
                return like(whole, _completed(value, dumped, as_input, outermost=True))
        names = field_names(kind)
        value = {key: getattr(value, names.get(key, key), None) for key in dumped if type(key) is str}
    if isinstance(value, Mapping) and isinstance(dumped, dict):
        return dumped | {k: _completed(value[k], item, as_input) for k, item in dumped.items() if k in value}
    if isinstance(value, Sequence) and type(dumped) in (list, tuple) and len(value) == len(dumped):
        return type(dumped)(_completed(*pair, as_input) for pair in zip(value, dumped, strict=True))
    return dumped


def _as_in_json(value: Any) -> Any:
    """An enum's value, and the text of a date, UUID, decimal or path. Validation turns those back."""
    if isinstance(value, PurePath):
        return str(value)
    try:
        return msgspec.to_builtins(value)
    except TypeError:
        return value
