"""The quickest way from workers' rows to a vector env's step: one call for each array."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from farm_client.protocol.infos import Array
from farm_client.protocol.rows import Rows

Steps = tuple[Any, Array, Array, Array, dict[str, Any]]


@dataclass(slots=True, eq=False)
class Columns:
    """Rows in the shape of a vector env's step, for arrays that will be filled anew many times."""

    keys: tuple[str, ...]  # of the info
    arrays: Sequence[Any]  # observations, rewards, both flags, and a value for each key
    form: object = None  # is the same object for columns that can be joined
    make: Callable[[Any], Array] = np.array  # a result from an item of `arrays`

    @classmethod
    def of(cls, rows: Rows) -> Columns | None:
        """`rows` must be those of a flat batch."""
        count, info = len(rows.ids), {}
        for _, named in rows.tables:
            for key, column in named.items():
                info[key], info[f"_{key}"] = np.asarray(column), np.ones(count, np.bool_)
        arrays = rows.observations, rows.rewards, *rows.flags, *info.values()
        if any(array.shape[:1] != (count,) for array in arrays):
            return None
        return cls((*info,), arrays, _shared((*info, *((array.dtype, array.shape[1:]) for array in arrays))))

    @classmethod
    def side_by_side(cls, pieces: Sequence[Rows | None]) -> Columns | None:
        """If all the pieces have columns, and of one form."""
        each = [piece.columns for piece in pieces if piece and piece.columns]
        if len(each) < len(pieces) or any(one.form is not each[0].form for one in each):
            return None
        return cls(each[0].keys, [*zip(*(one.arrays for one in each), strict=True)], None, np.concatenate)

    def steps(self) -> Steps:
        """What `join` and `infos.merge` would give."""
        observations, rewards, terminated, truncated, *values = map(self.make, self.arrays)
        info = dict(zip(self.keys, values, strict=True)) if values else {}
        return observations, rewards, terminated, truncated, info


@functools.lru_cache(64)
def _shared(form: object) -> object:
    return form
