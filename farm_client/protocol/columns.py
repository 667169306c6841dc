"""A flat form for the commonest batch: small arrays of numbers, for all the envs of a worker.

As with a flat step, the tree only describes the layout, so both ends cache it and nothing is walked.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from farm_client.protocol.dtypes import read_dtype
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.messages import Notes, parse
from farm_client.protocol.values import Message, decode, encode

_MARK = b"\xc1\xc1"  # no MessagePack starts like this
_LAYOUT_BYTES = 4096
_FLAT_BYTES = 1 << 18  # above this the usual form is quicker, as it copies less


def encode_actions(request: tuple[Any, Any], name: str) -> Message:
    actions, places = request
    return (places is None and _encode((), actions)) or encode(request, name)


def decode_actions(message: Message) -> Any:
    return (*_decode(message)[1], None) if message.tree[:2] == _MARK else decode(message)


def encode_batch(batch: tuple[Any, ...], digests: list[Any] | None = None) -> Message | None:
    observations, places, rewards, flags, tables = batch
    rows, info = tables[0] if tables else (None, {})
    if places is not None or rows is not None:
        return None
    last = [np.array(digests, np.uint32)] if digests else []
    return _encode((*info,), observations, rewards, flags, *info.values(), *last)


def decode_batch(message: Message) -> tuple[list[Any], Notes | None]:
    keys, arrays = _decode(message)
    notes = Notes(digests=arrays.pop().ravel().tolist()) if len(arrays) == len(keys) + 4 else None
    if len(arrays) != len(keys) + 3:
        raise ProtocolError("A flat batch's columns do not match its keys.")
    tables = [(None, dict(zip(keys, arrays[3:], strict=True)))] if keys else []
    return [(arrays[0], None, arrays[1], arrays[2], tables)], notes


def _encode(keys: tuple[Any, ...], *arrays: Any) -> Message | None:
    layout = []
    for array in arrays:
        if type(array) is not np.ndarray:
            return None
        layout.append((array.dtype, array.shape))
    tree = _write_layout(keys, *layout)
    return Message(tree, b"".join(map(np.ndarray.tobytes, arrays))) if tree else None


def _decode(message: Message) -> tuple[tuple[str, ...], list[Any]]:
    tree, blob = message
    keys, arrays, size = _read_layout(bytes(tree[: _LAYOUT_BYTES + 1]))
    if len(blob) != size:
        raise ProtocolError("A flat batch's length differs from its layout.")
    return keys, [np.ndarray(shape, dtype, blob, offset).copy() for shape, dtype, offset in arrays]


@functools.lru_cache(64)
def _write_layout(keys: tuple[Any, ...], *arrays: tuple[np.dtype[Any], tuple[int, ...]]) -> bytes | None:
    sizes = [dtype.itemsize * math.prod(shape) * (dtype.kind in "biuf") for dtype, shape in arrays]
    if 0 in sizes or sum(sizes) > _FLAT_BYTES or not all(type(key) is str for key in keys):
        return None
    tree = _MARK + encode((keys, *((dtype.str, shape) for dtype, shape in arrays))).tree
    return tree if len(tree) <= _LAYOUT_BYTES else None


@functools.lru_cache(64)
def _read_layout(
    tree: bytes,
) -> tuple[tuple[str, ...], list[tuple[tuple[int, ...], np.dtype[Any], int]], int]:
    keys, *described = parse(decode(Message(tree[len(_MARK) :], b"")), tuple[Any, ...]) or [None]
    arrays, size = [], 0
    for name, shape in parse(described, list[tuple[str, tuple[int, ...]]]):
        try:
            dtype = read_dtype(name)
            if dtype.kind not in "biuf" or len(shape) > 64 or min(shape, default=1) < 1:
                raise ValueError
        except (ValueError, TypeError):
            raise ProtocolError("A flat batch's layout is malformed.") from None
        arrays.append((shape, dtype, size))
        size += dtype.itemsize * math.prod(shape)
    return parse(keys, tuple[str, ...]), arrays, size
