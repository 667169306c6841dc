"""Sends a rollout to each shard, with the parts of its policies that the worker lacks, and waits for it."""

from __future__ import annotations

import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from farm_client.core.calls import Call, Series
from farm_client.protocol import limits
from farm_client.protocol.errors import MALFORMED, Failure, malformed
from farm_client.protocol.messages import Op, fields
from farm_client.protocol.policies import PolicyRecipe
from farm_client.protocol.rollouts import KEPT_REQUESTS, RolloutRequest
from farm_client.protocol.spaces import sample_bytes
from farm_client.protocol.values import encode
from farm_client.rollout import Rollout, Share
from farm_client.transport.driver import Driver
from farm_client.vector.shard import Shard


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
            shares: dict[Share, list[Any]] = {shard: call.results for shard, call in self._calls.items()}
            return Rollout(shares, next(iter(self._calls)).lease.as_built, *self._shape)
        except MALFORMED as error:
            raise malformed("The farm", error) from error


Packed = tuple[PolicyRecipe, dict[str, bytes]]


class Rollouts:
    def __init__(self, driver: Driver, shards: Sequence[Shard]) -> None:
        self._driver, self._shards = driver, shards
        self._sent: dict[Shard, tuple[str, deque[set[str]]]] = {}  # a worker, and its latest rollouts' parts

    def start(self, policies: Sequence[Packed], steps: Sequence[int]) -> dict[Shard, Call]:
        """`policies` and `steps` have an item for each env."""
        built = self._shards[0].lease.as_built
        row_bytes = sample_bytes(built.observation_space) + sample_bytes(built.action_space) + 16
        size = row_bytes * max(sum(steps[shard.span]) for shard in self._shards)
        remedy = "Take fewer steps at once, or put fewer envs in a worker."
        limits.check(
            "The size of one worker's share of this rollout in bytes", size, limits.MESSAGE_BYTES, remedy
        )
        calls = {
            shard: self.call(shard, policies[shard.span], list(steps[shard.span]), False)
            for shard in self._shards
            if any(steps[shard.span])
        }
        self._driver.submit(list(calls.values()))
        return calls

    def call(self, shard: Shard, policies: Sequence[Packed], steps: list[int], until_end: bool) -> Call:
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
