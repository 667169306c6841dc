"""Values and spaces as the plain lists, bytes and numbers that every Pyro5 serializer carries."""

from __future__ import annotations

import base64
from collections import deque
from typing import Any

import numpy as np
import Pyro5.api
import serpent
from gymnasium import spaces

from farm_client.protocol import pyro
from farm_client.protocol.dtypes import read_dtype
from farm_client.protocol.errors import ProtocolError

_NUMBERS = "biufc"  # numpy's kinds
_ARRAYS = (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)
_SPACE_FIELDS = (
    "n", "start", "nvec", "low", "high", "min_length", "max_length", "characters", "spaces",
    "feature_space", "stack", "node_space", "edge_space", "type_name",
)  # fmt: skip


def wants_bytes(arrays: object) -> bool:
    if arrays not in ("lists", "bytes"):
        raise ProtocolError(f'arrays must be "lists" or "bytes", not {arrays!r:.50}.')
    return arrays == "bytes"


def value(item: Any, as_bytes: bool = False) -> Any:
    match item:
        case np.ndarray() if as_bytes and item.dtype.kind in _NUMBERS:
            return {"dtype": item.dtype.str, "shape": item.shape, "data": value(item.tobytes())}
        case np.ndarray() | np.generic():
            listed = item.tolist()
            if item.dtype.kind in "biuf" and item.dtype.itemsize <= 8:
                return listed
            return repr(listed) if isinstance(listed, np.generic) else value(listed, as_bytes)
        case bytes() if Pyro5.api.current_context.serializer_id == pyro.JSON:  # as serpent sends them
            return {"data": base64.b64encode(item).decode(), "encoding": "base64"}
        case None | bool() | int() | float() | str() | bytes():
            return item
        case dict():
            return {_key(key): value(member, as_bytes) for key, member in item.items()}
        case tuple():
            return tuple(value(member, as_bytes) for member in item)
        case list() | set() | frozenset() | deque():
            return [value(member, as_bytes) for member in item]
        case spaces.Space():
            return space(item, as_bytes)
    return repr(item)


def with_arrays(item: Any) -> Any:
    """What a proxy has sent, with an array for each that came as bytes."""
    match item:
        case {"dtype": dtype, "shape": shape, "data": data} if len(item) == 3:
            try:
                if (kind := read_dtype(str(dtype))).kind not in _NUMBERS:
                    raise ValueError("it holds no numbers")
                return np.frombuffer(serpent.tobytes(data), kind).reshape(shape)
            except (TypeError, ValueError, AttributeError, OverflowError) as error:
                raise ProtocolError(
                    f"An array is malformed: {error}. Send its dtype.str, its shape and its tobytes()."
                ) from None
        case dict():
            return {key: with_arrays(member) for key, member in item.items()}
        case list() | tuple():
            return type(item)(map(with_arrays, item))
    return item


def _key(key: Any) -> Any:
    key = repr(key) if isinstance(key, bytes) else value(key)
    if key == "__class__":  # Pyro5 would try to build an object from the dict
        return "_class_"
    return key if key is None or isinstance(key, str | int | float) else repr(key)


def space(item: spaces.Space[Any], as_bytes: bool) -> dict[str, Any]:
    described = {"type": type(item).__name__, "shape": item.shape, "dtype": item.dtype and str(item.dtype)}
    fields = {name: getattr(item, name) for name in _SPACE_FIELDS if hasattr(item, name)}
    return described | dict(value(fields, as_bytes))


def action(of: spaces.Space[Any], item: Any) -> Any:
    """What a local caller would have passed: arrays where the space has arrays."""
    try:
        if isinstance(of, _ARRAYS):
            return item if isinstance(item, np.ndarray) else np.array(item, of.dtype)
        if isinstance(of, spaces.Dict):
            return {key: action(member, item[key]) for key, member in of.items()}
        if isinstance(of, spaces.Tuple):
            return tuple(action(member, own) for member, own in zip(of, item, strict=True))
        if isinstance(of, spaces.OneOf):
            return item[0], action(of.spaces[item[0]], item[1])
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise ProtocolError(f"The action does not fit the action space {of}: {error}") from None
    return item
