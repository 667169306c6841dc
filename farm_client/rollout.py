"""`Rollout`: the steps that a policy has taken on the farm, as arrays for a learner."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from farm_client.protocol import batches, infos
from farm_client.protocol.errors import MALFORMED, malformed
from farm_client.protocol.infos import Array, Table
from farm_client.protocol.messages import parse
from farm_client.protocol.rollouts import (
    Choices,
    Outcomes,
    Played,
    shapes_of,
    unlike_extras,
)
from farm_client.protocol.transitions import Batch, columns_of

Index = tuple[Array, Array]  # the steps and the envs of some rows


class Share(Protocol):
    """The envs of a vector that one worker has."""

    ids: Array

    def ids_in(self, batch: Batch) -> Array: ...


class Rollout:
    """The steps that a policy has taken on the farm. `RemoteVectorEnv.rollout` returns it.

    Arrays have the shape `[steps, num_envs, ...]` unless noted, and `len(rollout)` is `steps`. See
    docs/guide/rollouts.md.

    Attributes:
        observations: What the policy saw before each step.
        actions: The action of each step.
        rewards: The reward of each step, as float64.
        terminated: Whether each step terminated its episode.
        truncated: Whether each step truncated its episode.
        extras: The policy's further outputs by name, such as `"log_prob"` and `"value"`.
        next_observations: Each env's observation after its last step, in the shape `[num_envs, ...]`.
        lengths: How many steps each env took. They are equal, except in an error's partial `rollout`.
    """

    def __init__(self, shares: Mapping[Share, list[Any]], built: Any, count: int, steps: int) -> None:
        self._space, self._shape = built.observation_space, (steps, count)
        self.observations = _empty(self._space, self._shape)
        self.actions = _empty(built.action_space, self._shape)
        self.next_observations = _empty(self._space, (count,))
        self.rewards, self.extras = np.zeros(self._shape), dict[str, Array]()
        self.terminated, self.truncated = np.zeros(self._shape, np.bool_), np.zeros(self._shape, np.bool_)
        self.lengths = np.zeros(count, np.int64)
        self._tables: list[tuple[Index, list[Table]]] = []
        self._unlike: str | None = None  # why the workers' extras cannot be joined
        chosen, extras = np.zeros(count, np.int64), []
        for share, results in shares.items():
            for result in results:
                if type(result) is not dict:
                    _fill(self._space, self.next_observations, share.ids_in(result), columns_of(result)[0])
                    continue
                played = parse(result, Played)
                for choices in played.choices:
                    index = self._advance(chosen, share, choices)
                    _fill(self._space, self.observations, index, choices.observations)
                    _fill(built.action_space, self.actions, index, choices.actions)
                    if choices.extras is not None:
                        extras.append((index, choices.policy, choices.extras))
                for outcomes in played.outcomes:
                    self._add_outcomes(self._advance(self.lengths, share, outcomes), outcomes)
        self._join_extras(extras)

    def __len__(self) -> int:
        return self._shape[0]

    @functools.cached_property
    def infos(self) -> list[dict[Any, Any]]:
        """A list with, for each step, the infos that `envs.step` would have returned. Built on first use."""
        try:
            return self._merge_infos()
        except MALFORMED as error:
            raise malformed("The farm", error) from error

    def _own_infos(self) -> list[list[dict[Any, Any]]]:
        """For each step, a list with each env's own dict."""
        own = np.full(self._shape, None, object)
        for index, tables in self._tables:
            whole = [(slice(None) if rows is None else rows, columns) for rows, columns in tables]
            own[index] = infos.split(whole, len(index[0]))
        return list(own.tolist())

    def _merge_infos(self) -> list[dict[Any, Any]]:
        by_step: list[list[Table]] = [[] for _ in range(len(self))]
        for (steps, envs), tables in self._tables:
            for rows, columns in tables:
                rows = np.arange(len(steps)) if rows is None else rows
                order = np.argsort(steps[rows], kind="stable")
                for own in np.split(order, np.flatnonzero(np.diff(steps[rows[order]])) + 1):
                    by_step[steps[rows[own[0]]]].append((envs[rows[own]], infos.pick(columns, own)))
        # Keys come in the order of the envs. A table's rows may not: an env that has moved lags behind.
        return [infos.merge(sorted(own, key=lambda table: table[0].min()), self._shape[1]) for own in by_step]

    def _advance(self, counts: Array, share: Share, block: Choices | Outcomes) -> Index:
        """Where the block's rows go, given how many each env has so far."""
        if block.steps > len(self) or len(block.indices) > len(share.ids):
            raise ValueError("it has more steps than were asked for")
        envs = share.ids[block.indices]
        steps = np.add.outer(np.arange(block.steps), counts[envs])
        counts[envs] += block.steps
        return steps.ravel(), np.tile(envs, block.steps)

    def _join_extras(self, blocks: list[tuple[Index, str, dict[str, Array]]]) -> None:
        for _, policy, extras in blocks:
            if shapes_of(extras) != shapes_of(blocks[0][2]):
                self._unlike = unlike_extras(blocks[0][1], policy)
                return
        for key, first in blocks[0][2].items() if blocks else ():
            dtype = np.result_type(*{extras[key].dtype for _, _, extras in blocks})
            self.extras[key] = self._zeros_for(first, dtype)
            for index, _, extras in blocks:
                self.extras[key][index] = extras[key]

    def _add_outcomes(self, index: Index, outcomes: Outcomes) -> None:
        rewards = outcomes.rewards
        if rewards.ndim + 1 > self.rewards.ndim:  # each reward is an array, and until now all were fillers
            self.rewards = self._zeros_for(rewards, np.float64)
        self.rewards[index] = rewards.reshape(rewards.shape + (1,) * (self.rewards.ndim - 1 - rewards.ndim))
        self.terminated[index], self.truncated[index] = outcomes.flags
        self._tables.append((index, outcomes.infos))

    def _zeros_for(self, column: Array, dtype: Any) -> Array:
        if not len(column):  # whose shape could be vast and cost its sender nothing
            raise ValueError("a column has no rows")
        return np.zeros((*self._shape, *column.shape[1:]), dtype)


def _empty(space: spaces.Space[Any], shape: tuple[int, ...]) -> Any:
    if form := batches.form(space):
        return np.zeros((*shape, *form[1]), form[0])
    if isinstance(space, spaces.Dict):
        return {key: _empty(member, shape) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_empty(member, shape) for member in space)
    return np.full(shape, None, object)


def _fill(space: spaces.Space[Any], target: Any, index: Any, rows: Any) -> None:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, member in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            _fill(member, target[key], index, rows[key])
    elif target.dtype == object:
        target[index] = np.fromiter(rows, object, len(target[index]))
    else:
        target[index] = rows.astype(target.dtype, copy=False)
