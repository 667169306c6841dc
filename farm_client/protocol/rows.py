"""One transition each for some envs of a vector, as columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Space

from farm_client.protocol import batches, infos
from farm_client.protocol.infos import Array, Table

if TYPE_CHECKING:
    from farm_client.protocol.joining import Columns


@dataclass(slots=True, eq=False)
class Rows:
    observations: Any
    ids: Array
    rewards: Array
    flags: Array  # a row for terminated, and one for truncated
    tables: list[Table]  # their rows are slices or arrays here, never None
    columns: Columns | None = None  # the same rows, if they are a lane's

    @classmethod
    def read(cls, part: Sequence[Any], ids: Array) -> Rows:
        """From a worker's reply. `ids` gives the vector's index for each of the worker's envs."""
        observations, places, rewards, flags, tables = part
        if places is not None:
            ids = ids[places]
        if not _fit(observations, rewards, flags, len(ids)):
            raise ValueError("The columns of a batch differ in length.")
        if tables:
            everyone = slice(0, len(ids))
            tables = [(everyone if rows is None else rows, columns) for rows, columns in tables]
        return cls(observations, ids, rewards, flags, tables)

    def select(self, space: Space[Any], picked: batches.Index) -> Rows:
        count = len(self.ids)
        return Rows(
            batches.take(space, self.observations, picked),
            self.ids[picked],
            self.rewards[picked],
            self.flags[:, picked],
            infos.select(self.tables, np.arange(count)[picked], count) if self.tables else [],
        )


def join(space: Space[Any], pieces: Sequence[Rows]) -> Rows:
    """Shares no array with the pieces, which may be read-only."""
    if len(pieces) == 1 and type((only := pieces[0]).observations) is np.ndarray:
        return Rows(
            only.observations.copy("K"), only.ids.copy(), only.rewards.copy(), only.flags.copy(), only.tables
        )
    tables: list[Table] = []
    observations, rewards, flags = [], [], []
    offset = 0
    for piece in pieces:
        observations.append(piece.observations)
        rewards.append(piece.rewards)
        flags.append(piece.flags)
        for rows, columns in piece.tables:
            moved = slice(rows.start + offset, rows.stop + offset) if type(rows) is slice else rows + offset
            tables.append((moved, columns))
        offset += len(piece.ids)
    return Rows(
        batches.join(space, observations),
        np.concatenate([piece.ids for piece in pieces]),
        np.concatenate(rewards),
        np.concatenate(flags, 1),
        tables,
    )


def join_whole(space: Space[Any], replies: list[Any], spans: list[slice], ids: Array) -> Rows | None:
    """A short cut for `read` and `join`, where each worker has answered for all its envs at once."""
    try:
        observations, places, rewards, flags, own_tables = zip(*chain(*replies), strict=True)
        if set(places) != {None} or len(places) != len(spans):
            return None
        tables = []
        for span, own in zip(spans, own_tables, strict=True) if any(own_tables) else ():
            tables += [(span if rows is None else rows + span.start, columns) for rows, columns in own]
        batch = Rows(
            batches.join(space, observations), ids, np.concatenate(rewards), np.concatenate(flags, 1), tables
        )
    except (TypeError, ValueError, LookupError, AttributeError):  # the long way names the farm
        return None
    return batch if _fit(batch.observations, batch.rewards, batch.flags, len(ids)) else None


def _fit(observations: Any, rewards: Array, flags: Array, count: int) -> bool:
    shape = observations.shape if type(observations) is np.ndarray else (count,)
    return (shape[:1], rewards.shape[:1], flags.shape) == ((count,), (count,), (2, count))
