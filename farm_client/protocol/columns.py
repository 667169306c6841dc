"""A flat form for the commonest batch: arrays of numbers, for all the envs of a worker.

As with a flat step, the tree only describes the layout, so both ends cache it and nothing is walked.
"""

import functools
import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from farm_client.protocol import limits
from farm_client.protocol.dtypes import read_dtype
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.infos import Array, Plain
from farm_client.protocol.messages import Notes, parse
from farm_client.protocol.values import Message, decode, encode

Form = tuple[np.dtype[Any], tuple[int, ...], str]  # an array's dtype, shape and one of the codes below

MARK = b"\xc1\xc1"  # no MessagePack starts like this
_READ_AS = {"C": (np.ndarray, "C"), "F": (np.ndarray, "F"), "P": (Plain, "C")}
LAYOUT_BYTES = 4096
_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    keys: tuple[str, ...]  # of the infos
    columns: list[tuple[Any, ...]]  # each array's class, shape, dtype, offset and order
    digests: struct.Struct | None  # reads them from the blob's end


class Flat(NamedTuple):
    """A batch that is still in the bytes of its frame."""

    layout: Layout
    indices: None  # it has a row for every env of its worker
    blob: Any


def encode_array(array: Array) -> Message | None:
    tree = _array_layout(array.dtype, array.shape)
    return tree and _new(Message, (tree, array.tobytes()))  # type: ignore[return-value]


def decode_array(message: Message) -> Array:
    tree, blob = message
    _, shape, dtype, _, order = _read_layout(tree, len(blob), False).columns[0]
    return np.ndarray(shape, dtype, bytearray(blob), 0, None, order)


def decode_batch(message: Message) -> tuple[list[Any], Notes | None]:
    tree, blob = message
    layout = _read_layout(tree, len(blob), True)
    digests = layout.digests
    notes = Notes(digests=[*digests.unpack(blob[-digests.size :])]) if digests else None
    return [_new(Flat, (layout, None, blob))], notes


@functools.lru_cache(64)
def write_layout(keys: tuple[Any, ...], *forms: Form) -> bytes | None:
    sizes = [dtype.itemsize * math.prod(shape) * (dtype.kind in "biuf") for dtype, shape, _ in forms]
    if 0 in sizes or sum(sizes) > limits.MESSAGE_BYTES - LAYOUT_BYTES or set(map(type, keys)) - {str}:
        return None
    tree = MARK + encode((keys, tuple((dtype.str, *rest) for dtype, *rest in forms))).tree
    return tree if len(tree) <= LAYOUT_BYTES else None


@functools.lru_cache(64)
def _array_layout(dtype: Any, shape: tuple[int, ...]) -> bytes | None:
    return write_layout((), (dtype, shape, "C"))


@functools.lru_cache(64)
def _read_layout(tree: bytes, blob_size: int, is_batch: bool) -> Layout:
    layout = decode(Message(tree[len(MARK) : LAYOUT_BYTES], b""))
    keys, forms = parse(layout, tuple[tuple[str, ...], list[tuple[str, tuple[int, ...], str]]])
    arrays, size = [], 0
    for name, shape, code in forms:
        try:
            dtype, (kind, order) = read_dtype(name), _READ_AS[code]
            if dtype.kind not in "biuf" or len(shape) > 64 or min(shape, default=1) < 1:
                raise ValueError
        except (ValueError, TypeError, KeyError):
            raise ProtocolError("A flat batch's layout is malformed.") from None
        arrays.append((kind, shape, dtype, size, order))
        size += dtype.itemsize * math.prod(shape)
    tracked = is_batch and len(forms) == len(keys) + 4 and forms[-1][0] == "<u4" and len(forms[-1][1]) == 1
    expected = len(keys) + 3 + tracked if is_batch else 1
    if size != blob_size or len(forms) != expected or len(tree) > LAYOUT_BYTES:
        raise ProtocolError("A flat batch's arrays do not match its layout.")
    return Layout(keys, arrays, struct.Struct(f"<{arrays.pop()[1][0]}I") if tracked else None)
