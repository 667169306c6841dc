"""`Rollout`: the steps that a policy has taken on the farm, as arrays for a learner."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from farm_client.core.lease import Call, Series
from farm_client.protocol import batches, infos, limits
from farm_client.protocol.errors import MALFORMED, Failure, malformed
from farm_client.protocol.infos import Array, Table
from farm_client.protocol.messages import Op, fields, parse
from farm_client.protocol.policies import PolicyRecipe
from farm_client.protocol.rollouts import (
    KEPT_REQUESTS,
    Choices,
    Outcomes,
    Played,
    RolloutRequest,
    shapes_of,
    unlike_extras,
)
from farm_client.protocol.spaces import walk
from farm_client.protocol.values import encode
from farm_client.transport.driver import Driver
from farm_client.vector.shard import Shard

Index = tuple[Array, Array]  # the steps and the envs of some rows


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

    def __init__(self, shares: Mapping[Shard, list[Any]], count: int, steps: int) -> None:
        built = next(iter(shares)).lease.as_built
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
        for shard, results in shares.items():
            for result in results:
                if type(result) is not dict:
                    _fill(self._space, self.next_observations, shard.ids_in(result), result[0])
                    continue
                played = parse(result, Played)
                for choices in played.choices:
                    index = self._advance(chosen, shard, choices)
                    _fill(self._space, self.observations, index, choices.observations)
                    _fill(built.action_space, self.actions, index, choices.actions)
                    if choices.extras is not None:
                        extras.append((index, choices.policy, choices.extras))
                for outcomes in played.outcomes:
                    self._add_outcomes(self._advance(self.lengths, shard, outcomes), outcomes)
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

    def _advance(self, counts: Array, shard: Shard, block: Choices | Outcomes) -> Index:
        """Where the block's rows go, given how many each env has so far."""
        if block.steps > len(self) or len(block.indices) > len(shard.ids):
            raise ValueError("it has more steps than were asked for")
        envs = shard.ids[block.indices]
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


class PendingRollout:
    """A rollout that has been started. `RemoteVectorEnv.rollout_async` returns it."""

    def __init__(
        self,
        driver: Driver,
        calls: Mapping[Shard, Call],
        count: int,
        steps: int,
        check: Callable[[Rollout], None] | None = None,
    ) -> None:
        self._driver, self._calls, self._shape, self._check = driver, calls, (count, steps), check

    def wait(self, timeout: float = 0) -> bool:
        """Waits up to `timeout` seconds for the rollout to finish, and returns whether it has."""
        return self._driver.wait_until(list(self._calls.values()), time.monotonic() + timeout)

    def result(self) -> Rollout:
        """Waits for the `Rollout` and returns it. After Ctrl-C, call it again.

        If an env or the policy has failed, the error's `rollout` attribute has the steps that were finished.
        """
        for call in self._calls.values():
            self._driver.wait([call])
        rollout = self._rollout
        for error in itertools.chain(*(call.errors for call in self._calls.values())):
            error.keep_rollout(rollout)
            raise error
        if rollout._unlike:  # as a worker reports it that has both policies
            failure = Failure(
                "EnvError", rollout._unlike, type_name="PolicyError", base="builtins.ValueError"
            )
            (error := failure.to_error("The rollout")).keep_rollout(rollout)
            raise error
        if self._check:
            self._check(rollout)
            self._check = None
        return rollout

    @functools.cached_property
    def _rollout(self) -> Rollout:
        try:
            shares = {shard: call.results for shard, call in self._calls.items()}
            return Rollout(shares, *self._shape)
        except MALFORMED as error:
            raise malformed("The farm", error) from error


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


Packed = tuple[PolicyRecipe, dict[str, bytes]]


class Rollouts:
    def __init__(self, driver: Driver, shards: Sequence[Shard]) -> None:
        self._driver, self._shards = driver, shards
        self._sent: dict[Shard, tuple[str, deque[set[str]]]] = {}  # a worker, and its latest rollouts' parts

    def start(self, policies: Sequence[Packed], steps: Sequence[int], until_end: bool) -> dict[Shard, Call]:
        """`policies` and `steps` have an item for each env."""
        built = self._shards[0].lease.as_built
        row_bytes = _bytes_of(built.observation_space) + _bytes_of(built.action_space) + 16
        size = row_bytes * max(sum(steps[shard.span]) for shard in self._shards)
        remedy = "Take fewer steps at once, or put fewer envs in a worker."
        limits.check(
            "The size of one worker's share of this rollout in bytes", size, limits.MESSAGE_BYTES, remedy
        )
        calls = {
            shard: self._call(shard, policies[shard.span], list(steps[shard.span]), until_end)
            for shard in self._shards
            if any(steps[shard.span])
        }
        self._driver.submit(list(calls.values()))
        return calls

    def _call(self, shard: Shard, policies: Sequence[Packed], steps: list[int], until_end: bool) -> Call:
        numbers = {recipe: number for number, recipe in enumerate(dict.fromkeys(one for one, _ in policies))}
        assignment = [numbers[recipe] for recipe, _ in policies]
        parts = {digest: part for _, own in policies for digest, part in own.items()}

        def arguments(digests: Collection[str]) -> dict[str, Any]:
            sent = {digest: parts[digest] for digest in digests}
            return fields(RolloutRequest(steps, assignment, list(numbers), sent, until_end))

        message = encode(arguments(self._lacking(shard, set(parts))), "policy")
        series = Series(max(steps), lambda whole: arguments(parts if whole else ()))
        return Call(shard.lease, Op.ROLLOUT, message, series=series)

    def _lacking(self, shard: Shard, needed: set[str]) -> set[str]:
        """If the worker lacks other parts too, it does nothing, and is then sent all."""
        worker, sent = self._sent.get(shard, ("", deque()))
        if worker != shard.lease.grant.worker:
            self._sent[shard] = _, sent = shard.lease.grant.worker, deque(maxlen=KEPT_REQUESTS)
        lacking = needed.difference(*sent)
        if not sent or sent[-1] != needed:
            sent.append(needed)
        return lacking


def _bytes_of(space: Space[Any]) -> int:
    arrays = [one for one in walk(space) if one.shape is not None and one.dtype is not None]
    return sum(math.prod(one.shape or ()) * np.dtype(one.dtype).itemsize for one in arrays)
