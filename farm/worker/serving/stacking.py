"""Turns the steps of a worker's envs into the protocol's batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from farm.worker.envs.kinds.interface import Step
from farm.worker.serving.host import Host
from farm_client.protocol import batches, infos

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
    flags = np.frombuffer(bytes(map(bool, terminated + truncated)), np.bool_).reshape(2, -1)
    return [(stacked, indices, _rewards(rewards), flags, infos.tabulate(info))]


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


def _rewards(rewards: Sequence[Any]) -> np.ndarray[Any, Any]:
    try:
        return np.fromiter(rewards, np.float64, len(rewards))
    except (TypeError, ValueError):  # arrays of one element
        return np.array([np.asarray(reward).item() for reward in rewards], np.float64)
