"""One transition each for some envs, as columns, and how the batches of several workers become one step."""

import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from farm_client.protocol import batches, infos
from farm_client.protocol.flat import Layout
from farm_client.protocol.infos import Array, Table
from farm_client.protocol.replies import Flat

# Observations; the envs' indices in their worker, or None for all of them; rewards; a row of flags for
# terminated and one for truncated; and the infos.
Columns = tuple[Any, Array | None, Array, Array, list[Table]]
Batch = Columns | Flat
Steps = tuple[Any, Array, Array, Array, Any]  # as a vector env returns them

_MOST_RUNS, _SMALL_BYTES = 64, 4096
_call: Any = type.__call__  # builds an instance of the class that is its first argument
_ZEROS, _NONES = itertools.repeat(0), itertools.repeat(None)
_concatenated, _first = bytearray().join, itemgetter(0)


def columns_of(batch: Batch) -> Columns:
    """A flat batch's arrays are views of its frame."""
    return batch.layout.read(batch.blob, False) if isinstance(batch, Flat) else batch


def select(space: Space[Any], batch: Batch, picked: batches.Index) -> Columns:
    observations, _, rewards, flags, tables = columns_of(batch)
    tables = infos.select(tables, np.arange(len(rewards))[picked], len(rewards)) if tables else []
    return batches.take(space, observations, picked), None, rewards[picked], flags[:, picked], tables


class Joiner:
    def __init__(self, observation_space: Space[Any]) -> None:
        self._space = observation_space
        self._is_array = batches.form(observation_space) is not None
        self._flat = batches.forms(observation_space) is not None
        self._reward_shape: tuple[int, ...] = ()

    def join(self, pieces: Sequence[Batch], count: int, order: Any = None, list_infos: bool = False) -> Steps:
        """The pieces' `count` rows, in turn or in `order`. The result shares no memory with them."""
        alike = self._flat and {*map(type, pieces)} == {Flat}
        if plan := alike and _plan(count, *map(_first, pieces)):
            build, splitters, groups, kinds, shapes, dtypes, orders = plan
            each = [split(piece[2]) for split, piece in zip(splitters, pieces)]  # noqa: B905 (it is slower)
            runs = [*itertools.chain(*zip(*each))]  # noqa: B905
            joined = map(_concatenated, map(runs.__getitem__, groups))
            arrays = map(_call, kinds, shapes, dtypes, joined, _ZEROS, _NONES, orders)
            observations, _, rewards, flags, tables = build([None, *arrays])
            if tables:
                tables = [(slice(0, count), columns) for _, columns in tables]
        else:
            observations, rewards, flags, tables = self._concatenate(pieces, count)
        if order is not None:
            unordered = observations, None, rewards, flags, tables
            observations, _, rewards, flags, tables = select(self._space, unordered, order)
        if rewards.shape[1:] != self._reward_shape:
            (rewards,) = self._widened([rewards])
        if list_infos:
            return observations, rewards, flags[0], flags[1], infos.split(tables, count)
        return (
            observations,
            rewards,
            flags[0],
            flags[1],
            infos.merge(tables, count, bool(plan)) if tables else {},
        )

    def _concatenate(self, pieces: Sequence[Batch], count: int) -> tuple[Any, Array, Array, list[Table]]:
        each_seen, _, each_rewards, each_flags, each_tables = zip(*map(columns_of, pieces), strict=True)
        observations = batches.join(self._space, each_seen)
        rewards, flags = np.concatenate(self._widened(each_rewards)), np.concatenate(each_flags, 1)
        if (
            (self._is_array and len(observations) != count)
            or len(rewards) != count
            or flags.shape != (2, count)
        ):
            raise ValueError(f"its columns do not have a row for each of {count} envs")
        edges = itertools.pairwise(itertools.accumulate(map(len, each_rewards), initial=0))
        return observations, rewards, flags, [
            (slice(start, stop) if rows is None else rows + start, columns)
            for tables, (start, stop) in zip(each_tables, edges, strict=True)
            for rows, columns in tables
        ]  # fmt: skip

    def _widened(self, each: Sequence[Array]) -> Sequence[Array]:
        """Where a reward is an array, a worker that has not seen one yet sends a plain 0 for a reset."""
        shape = self._reward_shape = max([*(own.shape[1:] for own in each), self._reward_shape], key=len)
        return [np.multiply.outer(own, np.ones(shape)) if shape and own.ndim == 1 else own for own in each]


@functools.lru_cache(64)
def _plan(count: int, *layouts: Layout) -> tuple[Any, ...] | None:
    """Which bytes of these layouts' blobs make up each joined array, if their columns match.

    Between two steps the simulators push numpy out of the caches, so each call to it is dear. With this,
    an array takes one call, however many workers there are.
    """
    first, arrays, run_bytes = layouts[0], [], list[list[int]]()
    if any(layout.containers != first.containers for layout in layouts):
        return None
    _, _, rewards, flags, _ = first.outline()
    sizes = [layout.arrays[rewards][1][:1] for layout in layouts]  # the first axis of their shape
    if not all(sizes) or sum(map(sum, sizes)) != count:
        return None
    for number, each in enumerate(zip(*(layout.arrays for layout in layouts), strict=True)):
        kind, shape, dtype, _, order = each[0]
        before, after = ((2,), ()) if number == flags else ((), shape[1:])  # the axes around the envs'
        wanted = [(kind, (*before, *size, *after), dtype, order) for size in sizes]
        # The flags, and an array in Fortran order, hold a run of values for each of their other indices.
        runs = math.prod(after if order == "F" else before)
        if [(*own[:3], own[4]) for own in each] != wanted or runs > _MOST_RUNS:
            return None
        start = len(run_bytes) * len(layouts)
        run_bytes += [[dtype.itemsize * math.prod(own[1]) // runs for own in each]] * runs
        group = slice(start, start + runs * len(layouts))
        arrays.append((group, kind, (*before, count, *after), dtype, order))
    return first.build, [*map(_splitter, *run_bytes)], *zip(*arrays, strict=True)


def _splitter(*lengths: int) -> Callable[[Any], tuple[Any, ...]]:
    """Cuts a blob into runs of these lengths: copies if it is small, which is quicker, and else views."""
    if sum(lengths) <= _SMALL_BYTES:
        return struct.Struct("".join(f"{length}s" for length in lengths)).unpack_from
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return itemgetter(*itertools.starmap(slice, edges))
