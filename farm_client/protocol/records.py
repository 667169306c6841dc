"""Records, which are dataclasses and pydantic models, as dicts. The peer need not have their classes."""

import dataclasses
from collections import OrderedDict
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from farm_client.protocol import limits

_PLAIN = (type(None), bool, int, float, str, bytes, bytearray, np.generic, np.ndarray)


def is_model_class(kind: Any) -> bool:
    """By its methods, so that pydantic is never imported for the question."""
    return isinstance(kind, type) and hasattr(kind, "model_dump") and hasattr(kind, "model_validate")


def is_record_class(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or is_model_class(kind))


def as_dict(value: Any, *, as_input: bool = False) -> Any:
    """A record's fields, with the records among them as dicts too. Any other value is returned as it is.

    So is a record that cannot be taken apart, such as one that contains itself.
    With `as_input` a model has the form that its class validates: aliases, and no computed fields.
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
        dumped = value.model_dump(by_alias=True, round_trip=True) if as_input else value.model_dump()
        return _as_data(dumped, as_input, depth - 1)
    if is_record_class(type(value)):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        items = {_as_data(k, as_input, depth): _as_data(v, as_input, depth) for k, v in value.items()}
        return OrderedDict(items) if isinstance(value, OrderedDict) else items
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            members = [_as_data(item, as_input, depth) for item in value]
            return getattr(value, "_make", kind)(members)  # a named tuple stays one
    return _as_in_json(value)


def _as_in_json(value: Any) -> Any:
    """An enum's value, and the text of a date, UUID, decimal or path. Validation turns those back."""
    if isinstance(value, PurePath):
        return str(value)
    try:
        return msgspec.to_builtins(value)
    except TypeError:
        return value
