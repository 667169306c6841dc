"""One transition each for some envs of a vector, as columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from farm_client.protocol import batches, infos
from farm_client.protocol.infos import Array, Table


@dataclass(slots=True)
class Rows:
    observations: Any
    ids: Array
    rewards: Array
    terminated: Array
    truncated: Array
    tables: list[Table]  # their rows are slices or arrays here, never None

    @classmethod
    def read(cls, part: Sequence[Any], ids: Array) -> Rows:
        """From a worker's reply. `ids` gives the vector's index for each of the worker's envs."""
        observations, places, rewards, flags, tables = part
        if places is not None:
            ids = ids[places]
        if rewards.shape[:1] != ids.shape or flags.shape != (2, len(ids)):
            raise ValueError("The columns of a batch differ in length.")
        everyone = slice(0, len(ids))
        tables = [(everyone if rows is None else rows, columns) for rows, columns in tables]
        return cls(observations, ids, rewards, flags[0], flags[1], tables)

    def select(self, space: Space[Any], picked: batches.Index) -> Rows:
        count = len(self.ids)
        return Rows(
            batches.take(space, self.observations, picked),
            self.ids[picked],
            self.rewards[picked],
            self.terminated[picked],
            self.truncated[picked],
            infos.select(self.tables, np.arange(count)[picked], count) if self.tables else [],
        )


def join(space: Space[Any], pieces: Sequence[Rows]) -> Rows:
    """Shares no array with the pieces, so the caller may edit it."""
    tables: list[Table] = []
    offset = 0
    for piece in pieces:
        for rows, columns in piece.tables:
            moved = slice(rows.start + offset, rows.stop + offset) if type(rows) is slice else rows + offset
            tables.append((moved, columns))
        offset += len(piece.ids)
    return Rows(
        batches.join(space, [piece.observations for piece in pieces]),
        np.concatenate([piece.ids for piece in pieces]),
        np.concatenate([piece.rewards for piece in pieces]),
        np.concatenate([piece.terminated for piece in pieces]),
        np.concatenate([piece.truncated for piece in pieces]),
        tables,
    )
