"""Asks a vector's workers for a rollout, and goes on asking until every env has taken its steps.

One request is the rule. There are more if a worker lacks the policy, an env moves, or a worker crashes.
"""

import contextlib
import itertools
import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from farm_client.core.lease import Call
from farm_client.protocol import limits
from farm_client.protocol.batch import Batch, columns_of
from farm_client.protocol.errors import FarmError
from farm_client.protocol.messages import Op, fields, parse
from farm_client.protocol.policies import PolicyRecipe
from farm_client.protocol.rollouts import KEPT_REQUESTS, Outcomes, Played, RolloutRequest
from farm_client.protocol.spaces import walk
from farm_client.protocol.values import Message, encode
from farm_client.shards.shard import Shard
from farm_client.support.parallel import start_thread
from farm_client.transport.driver import Driver

Packed = tuple[PolicyRecipe, dict[str, bytes]]

_PUMP_SECONDS = 0.004
_SHRINK = 8  # after a crash a request is for this many times fewer steps, since a crash loses them all
_keys = itertools.count(1)


def as_played(result: dict[str, Any] | Batch, size: int) -> Played:
    """A reply to CONTINUE is an ordinary batch, with the outcomes of the envs that had been suspended."""
    if isinstance(result, dict):
        return parse(result, Played)
    _, indices, rewards, flags, tables = batch = columns_of(result)
    outcomes = Outcomes(list(range(size)) if indices is None else indices.tolist(), 1, rewards, flags, tables)
    return Played(outcomes=[outcomes], last=[batch])


class _Plan:
    """One shard's share of a rollout. It is the `Call`'s sequel."""

    def __init__(self, policies: Sequence[Packed], steps: list[int], until_end: bool) -> None:
        numbers = {recipe: number for number, recipe in enumerate(dict.fromkeys(one for one, _ in policies))}
        self.parts = {digest: part for _, own in policies for digest, part in own.items()}
        self._recipes, self._assignment = list(numbers), [numbers[recipe] for recipe, _ in policies]
        self._steps, self._until_end, self._key = steps, until_end, next(_keys)
        self._most = max(steps)

    @property
    def asks_for_all(self) -> bool:
        return self._most == max(self._steps) and not self._until_end

    def message(self, steps: Sequence[int], without: Any = ()) -> Message:
        parts = {digest: part for digest, part in self.parts.items() if digest not in without}
        counts = [min(count, self._most) for count in steps]
        request = RolloutRequest(self._key, counts, self._assignment, self._recipes, parts, self._until_end)
        return encode(fields(request), "policy")

    def work_left(self, results: list[Any]) -> int:
        return sum(self._left(results))

    def following(self, results: list[Any], *, stalled: bool) -> Message:
        """A worker that lacks a part of the policy does nothing."""
        return self.message(self._left(results), () if stalled else self.parts)

    def after_crash(self, results: list[Any]) -> tuple[Message, bool]:
        shrinks, self._most = self._most > 1, math.ceil(self._most / _SHRINK)
        return self.message(self._left(results)), shrinks

    def _left(self, results: list[Any]) -> list[int]:
        left, each = np.array(self._steps), [as_played(result, len(self._steps)) for result in results]
        for outcomes in (one for played in each for one in played.outcomes):
            left[outcomes.indices] -= outcomes.steps
            if self._until_end:
                ended = outcomes.flags.reshape(-1, len(outcomes.indices)).any(0)
                left[np.array(outcomes.indices)[ended]] = 0
        return [max(count, 0) for count in left.tolist()]


class Rollouts:
    def __init__(self, driver: Driver, shards: Sequence[Shard]) -> None:
        self._driver, self._shards = driver, shards
        # For each shard: its worker, and the parts that that one was last sent.
        self._sent: dict[Shard, tuple[str, deque[set[str]]]] = {}

    def start(self, policies: Sequence[Packed], steps: Sequence[int], until_end: bool) -> dict[Shard, Call]:
        """`policies` and `steps` have an item for each env."""
        built = self._shards[0].lease.as_built
        row_bytes = _bytes_of(built.observation_space) + _bytes_of(built.action_space) + 16
        size = row_bytes * max(sum(steps[shard.span]) for shard in self._shards)
        remedy = "Take fewer steps at once, or put fewer envs in a worker."
        limits.check(
            "The size of one worker's share of this rollout in bytes", size, limits.MESSAGE_BYTES, remedy
        )
        calls, bare = {}, {}
        for shard in self._shards:
            if any(own := list(steps[shard.span])):
                plan = _Plan(policies[shard.span], own, until_end)
                message = plan.message(own, self._note_sending(shard, plan))
                calls[shard] = Call(shard.lease, Op.ROLLOUT, message, sequel=plan)
                if shard.lease.calls:
                    bare[calls[shard]] = plan.message(own, plan.parts)
        self._driver.submit(list(calls.values()))
        for call, message in bare.items():
            self._driver.send_ahead(call, message)
        return calls

    def keep_moving(self, calls: Sequence[Call]) -> None:
        """While the caller is busy elsewhere, a thread sends the requests, reads the replies and recovers."""
        driver = self._driver

        def pump() -> None:
            with contextlib.suppress(FarmError):  # whoever waits for the calls meets it too
                while not all(call.done for call in calls):
                    time.sleep(_PUMP_SECONDS)
                    driver.pump()

        start_thread(pump)

    def _note_sending(self, shard: Shard, plan: _Plan) -> set[str]:
        """Returns the parts that the worker has already. If it is wrong, the worker says so."""
        worker, sent = self._sent.get(shard, ("", deque()))
        if worker != shard.lease.grant.worker:
            self._sent[shard] = _, sent = shard.lease.grant.worker, deque(maxlen=KEPT_REQUESTS)
        known = set().union(*sent)
        if not sent or sent[-1] != plan.parts.keys():
            sent.append(set(plan.parts))
        return known


def _bytes_of(space: Space[Any]) -> int:
    arrays = [one for one in walk(space) if one.shape is not None and one.dtype is not None]
    return sum(math.prod(one.shape or ()) * np.dtype(one.dtype).itemsize for one in arrays)
