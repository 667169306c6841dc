"""Writes a reply in one of the protocol's flat forms, or returns None if it does not fit one."""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from farm_client.protocol import batches
from farm_client.protocol.columns import LAYOUT_BYTES, write_layout
from farm_client.protocol.frames import Outgoing, Pieces
from farm_client.protocol.infos import Array
from farm_client.protocol.replies import STEP_MARK, STEP_NUMBERS, packer_for
from farm_client.protocol.values import Message, encode

# For each type of number in an info: its dtype, its letter in `struct`, and its column's code.
_NUMBERS = {
    bool: ("|b1", "?", "P"), int: ("<i8", "q", "P"), float: ("<f8", "d", "P"),
    np.int64: ("<i8", "q", "C"), np.float64: ("<f8", "d", "C"), np.float32: ("<f4", "f", "C"),
}  # fmt: skip
_SMALL_BYTES = 1 << 14  # up to here, copying an array is the quickest way to get at its bytes
_BYTES = repeat(np.dtype(np.uint8))
_values_of = operator.methodcaller("values")
_form_of = operator.attrgetter("__class__", "dtype", "shape")
_FLAT_BYTES = 1 << 24
_CODES = {kind: code for code, (kind, _) in STEP_NUMBERS.items()}
_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code


def encode_step(step: tuple[Any, ...], *digest: int) -> Message | None:
    """None unless the observation is an array of numbers, and the rest are numbers too."""
    observation, reward, terminated, truncated, info = step
    if type(observation) is not np.ndarray or type(info) is not dict:
        return None
    numbers = (reward, terminated, truncated, *info.values(), *digest)
    layout = _step_layout(observation.dtype, observation.shape, (*info,), *map(type, numbers))
    if layout is None:
        return None
    tree, packer, narrow = layout
    if narrow and any(number != number for number in numbers):  # widening a float32 may alter a NaN
        return None
    try:
        return Message(tree, observation.tobytes() + packer.pack(*numbers))
    except struct.error:  # a big int
        return None


@functools.lru_cache(64)
def _step_layout(
    dtype: np.dtype[Any], shape: tuple[int, ...], keys: tuple[Any, ...], *kinds: Any
) -> tuple[bytes, struct.Struct, bool] | None:
    if dtype.kind not in "biuf" or not 0 < dtype.itemsize * np.prod(shape) <= _FLAT_BYTES:
        return None
    if not all(kind in _CODES for kind in kinds) or not all(type(key) is str for key in keys):
        return None
    codes = "".join(_CODES[kind] for kind in kinds)
    tree = bytes([STEP_MARK]) + encode((dtype.str, shape, keys, codes)).tree
    return (tree, packer_for(codes), "F" in codes) if len(tree) <= LAYOUT_BYTES else None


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


def _bytes_of(arrays: Iterable[Array]) -> Iterable[Any]:
    return map(np.frombuffer, map(np.ascontiguousarray, arrays), _BYTES)


@functools.lru_cache(16)
def _columns_layout(keys: tuple[Any, ...], by_column: bool, *arrays: tuple[type, Any, Any]) -> bytes | None:
    observations, rewards, terminated, truncated, *rest = [(dtype, shape, "C") for _, dtype, shape in arrays]
    if {kind for kind, _, _ in arrays} != {np.ndarray} or terminated != truncated:
        return None
    observations = (*observations[:2], "F" if by_column else "C")
    return write_layout(keys, observations, rewards, (terminated[0], (2, *terminated[1]), "C"), *rest)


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
    tree = write_layout(
        keys,
        (dtype, (count, *shape), "C"),
        (np.dtype("<f8"), (count,), "C"),
        (np.dtype(np.bool_), (2, count), "C"),
        *((np.dtype(name), (count,), code) for name, _, code in numbers),
    )
    letters = f"<{count}d{2 * count}?" + "".join(f"{count}{letter}" for _, letter, _ in numbers)
    large = dtype.itemsize * math.prod(shape) > _SMALL_BYTES
    return (tree, struct.Struct(letters).pack, large) if tree else None
