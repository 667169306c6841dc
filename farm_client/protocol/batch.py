"""One transition each for some envs, as columns, and how the batches of several workers become one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from farm_client.protocol import batches, infos
from farm_client.protocol.infos import Array, Table

# Observations; the envs' indices in their worker, or None for all of them; rewards; a row of flags for
# terminated and one for truncated; and the infos. A reply's arrays may be views of its frame.
Batch = tuple[Any, Array | None, Array, Array, list[Table]]
Steps = tuple[Any, Array, Array, Array, Any]  # as a vector env returns them


def join(space: Space[Any], pieces: Sequence[Batch], count: int) -> Batch:
    """The pieces' rows in turn, which must be `count` in all. Only the tables share memory with them."""
    each_observations, _, each_rewards, each_flags, each_tables = zip(*pieces, strict=True)
    observations = batches.join(space, each_observations)
    rewards, flags = np.concatenate(each_rewards), np.concatenate(each_flags, 1)
    observed = len(observations) if type(observations) is np.ndarray else count
    if observed != count or len(rewards) != count or flags.shape != (2, count):
        raise ValueError(f"its columns do not have a row for each of {count} envs")
    tables: list[Table] = []
    if any(each_tables):
        start = 0
        for own, stop in zip(each_tables, map(len, each_rewards), strict=True):
            stop += start
            for rows, columns in own:
                tables.append((slice(start, stop) if rows is None else rows + start, columns))
            start = stop
    return observations, None, rewards, flags, tables


def select(space: Space[Any], batch: Batch, picked: batches.Index) -> Batch:
    observations, _, rewards, flags, tables = batch
    tables = infos.select(tables, np.arange(len(rewards))[picked], len(rewards)) if tables else []
    return batches.take(space, observations, picked), None, rewards[picked], flags[:, picked], tables


def as_steps(joined: Batch, list_infos: bool = False) -> Steps:
    observations, _, rewards, flags, tables = joined
    if list_infos:
        return observations, rewards, flags[0], flags[1], infos.split(tables, len(rewards))
    return observations, rewards, flags[0], flags[1], infos.merge(tables, len(rewards)) if tables else {}
