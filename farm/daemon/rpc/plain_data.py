"""Values and spaces as the plain lists and numbers that every Pyro5 serializer carries."""

from __future__ import annotations

import base64
from collections import deque
from typing import Any

import numpy as np
import Pyro5.api
from gymnasium import spaces

from farm_client.protocol import pyro
from farm_client.protocol.errors import ProtocolError

_ARRAYS = (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)
_SPACE_FIELDS = (
    "n", "start", "nvec", "low", "high", "min_length", "max_length", "characters", "spaces",
    "feature_space", "stack", "node_space", "edge_space", "type_name",
)  # fmt: skip


def value(item: Any) -> Any:
    match item:
        case np.ndarray() | np.generic():
            listed = item.tolist()
            return listed if item.dtype.kind in "biuf" and item.dtype.itemsize <= 8 else _odd(listed)
        case bytes() if Pyro5.api.current_context.serializer_id == pyro.JSON:  # as serpent sends them
            return {"data": base64.b64encode(item).decode(), "encoding": "base64"}
        case None | bool() | int() | float() | str() | bytes():
            return item
        case dict():
            return {_key(key): value(member) for key, member in item.items()}
        case tuple():
            return tuple(map(value, item))
        case list() | set() | frozenset() | deque():
            return [value(member) for member in item]
        case spaces.Space():
            return space(item)
    return repr(item)


def _odd(listed: Any) -> Any:
    return repr(listed) if isinstance(listed, np.generic) else value(listed)


def _key(key: Any) -> Any:
    key = repr(key) if isinstance(key, bytes) else value(key)
    if key == "__class__":  # Pyro5 would try to build an object from the dict
        return "_class_"
    return key if key is None or isinstance(key, str | int | float) else repr(key)


def space(item: spaces.Space[Any]) -> dict[str, Any]:
    described = {"type": type(item).__name__, "shape": item.shape, "dtype": item.dtype and str(item.dtype)}
    return described | {name: value(getattr(item, name)) for name in _SPACE_FIELDS if hasattr(item, name)}


def action(of: spaces.Space[Any], item: Any) -> Any:
    """What a local caller would have passed: arrays where the space has arrays."""
    try:
        if isinstance(of, _ARRAYS):
            return np.array(item, of.dtype)
        if isinstance(of, spaces.Dict):
            return {key: action(member, item[key]) for key, member in of.items()}
        if isinstance(of, spaces.Tuple):
            return tuple(action(member, own) for member, own in zip(of, item, strict=True))
        if isinstance(of, spaces.OneOf):
            return item[0], action(of.spaces[item[0]], item[1])
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise ProtocolError(f"The action does not fit the action space {of}: {error}") from None
    return item
