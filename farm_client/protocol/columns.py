"""A flat form for the commonest batch: arrays of numbers, for all the envs of a worker.

As with a flat step, the tree only describes the layout, so both ends cache it and nothing is walked.
"""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from farm_client.protocol import batches, limits
from farm_client.protocol.dtypes import read_dtype
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.frames import Outgoing, Pieces
from farm_client.protocol.infos import Array, Plain
from farm_client.protocol.messages import Notes, parse
from farm_client.protocol.values import Message, decode, encode

Form = tuple[np.dtype[Any], tuple[int, ...], str]  # an array's dtype, shape and one of the codes below

MARK = b"\xc1\xc1"  # no MessagePack starts like this
_READ_AS = {"C": (np.ndarray, "C"), "F": (np.ndarray, "F"), "P": (Plain, "C")}
# For each type of number in an info: its dtype, its letter in `struct`, and its column's code.
_NUMBERS = {
    bool: ("|b1", "?", "P"), int: ("<i8", "q", "P"), float: ("<f8", "d", "P"),
    np.int64: ("<i8", "q", "C"), np.float64: ("<f8", "d", "C"), np.float32: ("<f4", "f", "C"),
}  # fmt: skip
_LAYOUT_BYTES = 4096
_SMALL_BYTES = 1 << 14  # up to here, copying an array is the quickest way to get at its bytes
_BYTES = repeat(np.dtype(np.uint8))
_values_of = operator.methodcaller("values")
_form_of = operator.attrgetter("__class__", "dtype", "shape")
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


def encode_steps(steps: list[Any], dtype: Any, shape: Any, digests: Sequence[Any] = ()) -> Outgoing | None:
    """A batch straight from its envs' steps, if the observations take this form and the rest are numbers."""
    observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    try:
        keys: tuple[Any, ...] = ()
        values: tuple[Any, ...] = ()
        if any(infos):
            keys, values = (*chain(*infos),), (*chain(*zip(*map(_values_of, infos), strict=True)),)
        layout = _steps_layout(len(steps), dtype, shape, bool(digests), keys, *map(type, values))
        if layout is None or any(map(math.isnan, values)):  # widening a float32 may alter a NaN
            return None
        tree, pack, large = layout
        numbers = pack(*rewards, *terminated, *truncated, *values, *digests)
        if large:
            fit = set(map(_form_of, observations)) == {(np.ndarray, dtype, shape)}
            return Pieces(tree, [*_bytes_of(observations), numbers]) if fit else None
        stacked = batches.stack_arrays(observations, dtype, shape)
    except (struct.error, OverflowError, AttributeError, TypeError, ValueError):
        return None
    message: Message = _new(Message, (tree, stacked.tobytes() + numbers))
    return message


def encode_batch(batch: tuple[Any, ...], digests: Sequence[Any] = ()) -> Pieces | None:
    """As `encode_columns`, if the batch has a row for every env, and each has the same info keys."""
    observations, indices, rewards, flags, tables = batch
    rows, info = tables[0] if tables else (None, {})
    if indices is not None or rows is not None or len(tables) > 1:
        return None
    arrays = [observations, rewards, *flags, *info.values()]
    return encode_columns([*arrays, np.array(digests, np.uint32)] if digests else arrays, (*info,))


def encode_columns(arrays: list[Any], keys: tuple[Any, ...] = ()) -> Pieces | None:
    """Observations, rewards, both flags and a column for each key.

    The arrays are not copied, so they must stay as they are while the message lives.
    """
    try:
        by_column = arrays[0].flags.fnc  # as some simulators have them; it is slow to undo
        tree = _columns_layout(keys, by_column, *map(_form_of, arrays))
    except (AttributeError, TypeError):  # no arrays
        return None
    if by_column:
        arrays[0] = arrays[0].T
    return _new(Pieces, (tree, [*_bytes_of(arrays)])) if tree else None


def decode_batch(message: Message) -> tuple[list[Any], Notes | None]:
    tree, blob = message
    layout = _read_layout(tree, len(blob), True)
    digests = layout.digests
    notes = Notes(digests=[*digests.unpack(blob[-digests.size :])]) if digests else None
    return [_new(Flat, (layout, None, blob))], notes


def _bytes_of(arrays: Iterable[Array]) -> Iterable[Any]:
    return map(np.frombuffer, map(np.ascontiguousarray, arrays), _BYTES)


@functools.lru_cache(16)
def _columns_layout(keys: tuple[Any, ...], by_column: bool, *arrays: tuple[type, Any, Any]) -> bytes | None:
    observations, rewards, terminated, truncated, *rest = [(dtype, shape, "C") for _, dtype, shape in arrays]
    if {kind for kind, _, _ in arrays} != {np.ndarray} or terminated != truncated:
        return None
    observations = (*observations[:2], "F" if by_column else "C")
    return _write_layout(keys, observations, rewards, (terminated[0], (2, *terminated[1]), "C"), *rest)


@functools.lru_cache(16)
def _steps_layout(
    count: int, dtype: Any, shape: Any, digests: bool, keys: tuple[Any, ...], *kinds: type
) -> tuple[bytes, Callable[..., bytes], bool] | None:
    """The tree, what packs the numbers, and whether an observation is large.

    `keys` go env by env, and `kinds` key by key.
    """
    keys, every, columns = keys[: len(keys) // count], keys, kinds[::count]
    alike = keys * count == every and kinds == tuple(kind for kind in columns for _ in range(count))
    if not alike or not _NUMBERS.keys() >= set(columns) or "final_obs" in keys:
        return None
    numbers = [_NUMBERS[kind] for kind in columns] + [("<u4", "I", "C")] * digests
    tree = _write_layout(
        keys,
        (dtype, (count, *shape), "C"),
        (np.dtype("<f8"), (count,), "C"),
        (np.dtype(np.bool_), (2, count), "C"),
        *((np.dtype(name), (count,), code) for name, _, code in numbers),
    )
    letters = f"<{count}d{2 * count}?" + "".join(f"{count}{letter}" for _, letter, _ in numbers)
    large = dtype.itemsize * math.prod(shape) > _SMALL_BYTES
    return (tree, struct.Struct(letters).pack, large) if tree else None


@functools.lru_cache(64)
def _write_layout(keys: tuple[Any, ...], *forms: Form) -> bytes | None:
    sizes = [dtype.itemsize * math.prod(shape) * (dtype.kind in "biuf") for dtype, shape, _ in forms]
    if 0 in sizes or sum(sizes) > limits.MESSAGE_BYTES - _LAYOUT_BYTES or set(map(type, keys)) - {str}:
        return None
    tree = MARK + encode((keys, tuple((dtype.str, *rest) for dtype, *rest in forms))).tree
    return tree if len(tree) <= _LAYOUT_BYTES else None


@functools.lru_cache(64)
def _array_layout(dtype: Any, shape: tuple[int, ...]) -> bytes | None:
    return _write_layout((), (dtype, shape, "C"))


@functools.lru_cache(64)
def _read_layout(tree: bytes, blob_size: int, is_batch: bool) -> Layout:
    layout = decode(Message(tree[len(MARK) : _LAYOUT_BYTES], b""))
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
    if size != blob_size or len(forms) != expected or len(tree) > _LAYOUT_BYTES:
        raise ProtocolError("A flat batch's arrays do not match its layout.")
    return Layout(keys, arrays, struct.Struct(f"<{arrays.pop()[1][0]}I") if tracked else None)
