"""Writes a batch in the flat form, or returns None if it has none."""

from __future__ import annotations

import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from gymnasium import Space

from farm_client.protocol import batches, flat
from farm_client.protocol.flat import LETTERS, SMALL_BYTES, Pieces, Token, bytes_of
from farm_client.protocol.kinds import ARRAY, DICT, LIST, TUPLE

_CODES = {bool: "P", int: "P", float: "P", np.bool_: "B"}  # for a column of these in the infos
_MISFITS = (struct.error, OverflowError, AttributeError, LookupError, TypeError, ValueError, RecursionError)
_form_of = operator.attrgetter("__class__", "dtype", "shape")
_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code


class BatchWriter:
    """For the `count` envs of a group. Large arrays are not copied, so they must stay as they are."""

    def __init__(self, space: Space[Any], count: int) -> None:
        self._forms, self._count = batches.forms(space), count
        self._leaves: list[tuple[list[Any], Any, tuple[int, ...], bool]] = []
        self._tokens: list[Token] = [(TUPLE, 5)]  # of all but the infos
        if self._forms is not None:
            self._add(self._forms, [])
        self._tokens += None, _column(np.dtype("<f8"), count), _column(np.dtype(bool), 2, count)
        self._pack_outcomes = struct.Struct(f"<{count}d{2 * count}?").pack
        self._numbers = {
            kind: (_column(np.dtype(kind), count, code=_CODES.get(kind, "C")), _packer(count, letter))
            for kind, letter in LETTERS.items()
        }
        self._numbers[int] = _column(np.dtype("<i8"), count, code="P"), _packer(count, "q")
        self._tree = functools.lru_cache(64)(functools.partial(_tree, self._tokens))

    def _add(self, form: Any, path: list[Any]) -> None:
        if type(form) is tuple:
            dtype, shape = form
            self._tokens.append(_column(dtype, self._count, *shape))
            self._leaves.append((path, dtype, shape, dtype.itemsize * math.prod(shape) > SMALL_BYTES))
            return
        is_dict = type(form) is dict
        self._tokens.append((DICT, *form, *map(type, form)) if is_dict else (TUPLE, len(form)))
        for key, member in form.items() if is_dict else enumerate(form):
            self._add(member, [*path, operator.itemgetter(key)])

    def from_steps(self, steps: list[Any]) -> Pieces | None:
        """Straight from each env's step: between two steps a call of numpy is dear, and `struct` is not."""
        if self._forms is None:
            return None
        observations, rewards, terminated, truncated, infos = zip(*steps, strict=True)
        pieces: list[Any] = []
        tokens: list[Token] = []
        try:
            if any(infos) and not self._add_columns(infos, tokens, pieces):
                return None
            if not (tree := self._tree(*tokens)):
                return None
            front: list[Any] = []
            for path, dtype, shape, large in self._leaves:
                items: Sequence[Any] = observations
                for pick in path:
                    items = [*map(pick, items)]
                if large and {*map(_form_of, items)} == {(np.ndarray, dtype, shape)}:
                    front += map(bytes_of, items)
                else:
                    front.append(bytes_of(batches.stack_arrays(items, dtype, shape)))
            outcomes = self._pack_outcomes(*rewards, *terminated, *truncated)
        except _MISFITS:
            return None
        return _new(Pieces, (tree, [*front, outcomes, *pieces]))  # type: ignore[no-any-return]

    def _add_columns(self, infos: Sequence[Any], tokens: list[Token], pieces: list[Any]) -> bool:
        """False unless the infos are all alike, and hold only numbers, arrays and such dicts."""
        keys = [*infos[0]]
        if not keys or "final_obs" in keys or [*chain(*infos)] != keys * len(infos):
            return False
        tokens.append((DICT, *keys, *map(type, keys)))
        for values in zip(*[info.values() for info in infos], strict=True):
            if operator.countOf(map(type, values), kind := type(values[0])) != len(values):
                return False
            if number := self._numbers.get(kind):
                if kind is np.float32 and any(map(math.isnan, values)):  # widening it may alter a NaN
                    return False
                tokens.append(number[0])
                pieces.append(number[1](*values))
            elif kind is np.ndarray:
                (_, dtype, shape), *unlike = {*map(_form_of, values)}
                if unlike or not shape or dtype.kind not in "biufc":
                    return False
                tokens.append(_column(dtype, len(values), *shape))
                pieces += map(bytes_of, values)
            elif kind is not dict or not self._add_columns(values, tokens, pieces):
                return False
        return True

    def from_batch(self, batch: tuple[Any, ...]) -> Any:
        """Its `Pieces` if it is all arrays. Else the batch, with those of its observations if they are."""
        given, indices, rewards, _, tables = batch
        if (observations := batches.array_tree(self._forms, given, [])) is None:
            return batch
        arrays = indices is None and type(rewards) is np.ndarray
        whole = arrays and all(rows is None and _are_arrays(columns) for rows, columns in tables)
        pieces = whole and flat.encode((observations, *batch[1:]))
        return pieces or (flat.encode(observations) or given, *batch[1:])


def with_digests(message: Pieces, digests: Sequence[Any]) -> Pieces | None:
    """A flat result as a whole reply, whose only notes are these."""
    try:
        message[1].append(_packer(len(digests), "I")(*digests))
    except struct.error:  # an env is elsewhere
        return None
    return message


@functools.lru_cache(64)
def _packer(count: int, letter: str) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}{letter}").pack


def _column(dtype: Any, *shape: int, code: str = "C") -> Token:
    return ARRAY, dtype, shape, code


def _tree(front: list[Token], *infos: Token) -> bytes | None:
    tables = [(LIST, 1), (TUPLE, 2), None, *infos] if infos else [(LIST, 0)]
    written = flat.write_layout(*front, *tables)
    return written[0] if written else None


def _are_arrays(columns: Any) -> bool:
    if type(columns) is dict:
        return bool(columns) and all(map(_are_arrays, columns.values()))
    return type(columns) is np.ndarray
