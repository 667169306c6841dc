"""Turns the steps of a worker's envs into the protocol's batch."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from farm.worker.envs.context import Context
from farm.worker.envs.kinds.interface import Step
from farm.worker.serving.host import Host
from farm_client.protocol import batches, infos
from farm_client.protocol.values import with_arrays

Rows = tuple[list[Step], Any]  # steps, and an array of their envs' indices or None for all


def rows_of(host: Host, indexed: list[tuple[int, Step]]) -> Rows:
    indices = [index for index, _ in indexed]
    whole = indices == list(range(len(host.envs)))
    return [step for _, step in indexed], None if whole else np.array(indices, np.int64)


def stack(host: Host, rows: Rows) -> list[Any]:
    """One batch, or none if there are no rows."""
    steps, indices = rows
    if not steps:
        return []
    observations, rewards, terminated, truncated, info = zip(*steps, strict=True)
    try:
        stacked = batches.stack(host.observation_space, observations)
    except (ValueError, TypeError, LookupError):
        return stack(host, _those_that_fit(host, rows))
    flags = stack_flags(terminated, truncated)
    return [(stacked, indices, stack_rewards(host.context, rewards), flags, infos.tabulate(info))]


def _those_that_fit(host: Host, rows: Rows) -> Rows:
    steps, indices = rows
    fitting = []
    for index, step in zip(range(len(steps)) if indices is None else indices.tolist(), steps, strict=True):
        try:
            batches.stack(host.observation_space, [step[0]])
            fitting.append((index, step))
        except (ValueError, TypeError, LookupError) as error:
            misfit = ValueError(f"Its observation does not fit its observation space: {error}")
            host.context.fail(misfit, index)
    if len(fitting) == len(steps):
        raise ValueError("The envs' observations cannot be stacked into one batch.")
    return rows_of(host, fitting)


def stack_flags(terminated: tuple[Any, ...], truncated: tuple[Any, ...]) -> np.ndarray[Any, Any]:
    return np.frombuffer(bytes(map(bool, terminated + truncated)), np.bool_).reshape(2, -1)


def stack_rewards(context: Context, rewards: Sequence[Any]) -> np.ndarray[Any, Any]:
    """Rewards of shape (k,) give (n, k), with a row of zeros for a filler. The context remembers k."""
    if not context.reward_shape:
        with contextlib.suppress(TypeError, ValueError):
            return np.fromiter(rewards, np.float64, len(rewards))
    arrays = [np.asarray(with_arrays(reward), np.float64) for reward in rewards]
    shapes = {array.shape for array in arrays if array.size != 1}
    if len(shapes) > 1:
        raise ValueError(f"All envs of a vector need rewards of one shape, but they gave {sorted(shapes)}.")
    if shapes:
        context.learn_reward_shape(shapes.pop())
    stacked = np.empty((len(arrays), *context.reward_shape))
    for row, array in enumerate(arrays):
        stacked[row] = array.item() if array.size == 1 else array
    return stacked
