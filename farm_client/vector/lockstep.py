"""Lockstep: a reset or a step goes to every shard, and their results are joined once all have come."""

import itertools
import multiprocessing
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from farm_client.core.calls import Call
from farm_client.protocol.errors import MALFORMED, Closed, FarmError, malformed
from farm_client.protocol.infos import Array
from farm_client.protocol.messages import Op
from farm_client.protocol.transitions import Joiner, Steps
from farm_client.transport.driver import Driver
from farm_client.vector import packing
from farm_client.vector.first_ready import FirstReady
from farm_client.vector.shard import ActionSplitter, Shard

Seed = int | Sequence[int | None] | None
ResetOptions = dict[str, Any] | Sequence[dict[str, Any] | None] | None
_STEPS = itertools.repeat(Op.STEP_BATCH)


class Lockstep:
    def __init__(self, driver: Driver, shards: Sequence[Shard], first_ready: FirstReady) -> None:
        built = shards[0].lease.as_built
        self._driver, self._shards, self._first_ready = driver, shards, first_ready
        self._count = shards[-1].span.stop
        # The other workers run a call that one cannot, so it must catch up.
        self._persistent = len(shards) > 1
        self._splitter = ActionSplitter(built.action_space, shards)
        self._joiner = Joiner(built.observation_space)
        self._stepping: list[Call] = []  # of the step whose result has not been returned
        self._resetting: list[Call] = []  # of `reset_async`
        self._pending = ""  # "step" or "reset", from its `_async` method until its result is asked for

    @property
    def is_under_way(self) -> bool:
        return bool(self._stepping or self._pending)

    def reset(
        self, seed: Seed, options: ResetOptions, mask: Array | None, list_infos: bool
    ) -> tuple[Any, Any]:
        observations, *_, infos = self._gather(self._start_reset(seed, options, mask), list_infos, "reset")
        return observations, infos

    def reset_async(self, seed: Seed, options: ResetOptions) -> None:
        self.check_none_pending("reset_async")
        self._resetting, self._pending = self._start_reset(seed, options, None), "reset"

    def reset_wait(self, timeout: float | None, list_infos: bool) -> tuple[Any, Any]:
        if not (calls := self._resetting):
            raise NoAsyncCallError("No reset is under way. Call reset_async before reset_wait.", "reset")
        self._await_pending(calls, timeout, "reset")
        observations, *_, infos = self._gather(calls, list_infos, "reset")
        self._resetting = []
        return observations, infos

    def step_async(self, actions: Any) -> None:
        self.start_step(actions)
        self._pending = "step"

    def step_wait(self, timeout: float | None, list_infos: bool) -> Steps:
        if not (calls := self._stepping):
            raise NoAsyncCallError("No step is under way. Call step_async before step_wait.", "step")
        if not calls[-1].queued:  # Ctrl-C came first
            self._driver.submit(calls)
        self._await_pending(calls, timeout, "step")
        return self.finish_step(calls, list_infos)

    def drop_pending(self, resets: Sequence[Call]) -> None:
        """Forgets all uncollected results. `recv` then returns those of `resets`, if there are any."""
        self._stepping, self._resetting, self._pending = [], [], ""
        self._first_ready.restart(resets)

    def check_none_pending(self, name: str) -> None:
        if (pending := self._pending) and not self._driver.closed:
            raise AlreadyPendingCallError(
                f"A {pending} is under way. Call {pending}_wait before {name}.", pending
            )

    def _await_pending(self, calls: list[Call], timeout: float | None, verb: str) -> None:
        if timeout is not None and not self._driver.wait_until(calls, time.monotonic() + timeout):
            raise multiprocessing.TimeoutError(f"The {verb} is still under way after {timeout:g} s.")
        self._pending = ""

    def _start_reset(self, seed: Seed, options: ResetOptions, mask: Array | None) -> list[Call]:
        mask = None if mask is None else _checked_mask(mask, self._count)
        if isinstance(options, dict) and "reset_mask" in options:
            options = dict(options)
            mask = _checked_mask(options.pop("reset_mask"), self._count)
        calls = self.reset_calls(seed, options, mask)
        self.drop_pending(()) if mask is None else self._first_ready.forget(mask)
        self._driver.submit(calls)
        return calls

    def reset_calls(self, seed: Seed, options: Any, mask: Array | None) -> list[Call]:
        if isinstance(seed, int | np.integer):
            seed = range(int(seed), int(seed) + self._count)
        given = packing.per_env("seed", None if seed is None else list(seed), self._count)
        seeds = [int(one) if isinstance(one, np.integer) else one for one in given]
        if isinstance(options, list | tuple):
            options = packing.per_env("options", options, self._count)
        return [shard.reset(seeds, options, mask, self._persistent) for shard in self._shards]

    def start_step(self, actions: Any) -> list[Call]:
        if self._pending:
            self.check_none_pending("the next step")
        if self._first_ready.out:
            self._first_ready.check_none_out()
        messages = self._splitter.encode(actions)
        calls = [*map(Call, self._driver.leases, _STEPS, messages, itertools.repeat(self._persistent))]
        self._stepping = calls
        self._driver.submit(calls)
        return calls

    def finish_step(self, calls: list[Call], list_infos: bool) -> Steps:
        steps = self._gather(calls, list_infos, "step")
        try:
            self._stepping = []
            return steps
        except BaseException:  # Ctrl-C: step_wait still has the result
            self._stepping = calls
            raise

    def _gather(self, calls: list[Call], list_infos: bool, verb: str) -> Steps:
        try:
            self._driver.wait(calls)
        except FarmError as error:
            if not isinstance(error, Closed):
                result = ", and step_wait() returns its result" if verb == "step" else ""
                error.add_remark(f"This {verb} stays queued: every env takes it once{result}.")
            raise
        pieces = []
        for call in calls:
            if call.errors or not call.done:
                raise self._failure(calls, verb)
            pieces += call.results
        try:
            order = None
            if len(pieces) > len(calls):  # envs that are moving answer from several workers
                each = zip(self._shards, calls, strict=True)
                order = np.concatenate([s.ids_in(one) for s, call in each for one in call.results]).argsort()
            return self._joiner.join(pieces, self._count, order, list_infos)
        except MALFORMED as error:
            raise malformed("The farm", error) from error

    def _failure(self, calls: list[Call], verb: str) -> FarmError:
        """The first error, which also says which envs are now behind the others."""
        self._stepping, self._resetting = [], []
        behind = np.zeros(self._count, np.bool_)
        for shard, call in zip(self._shards, calls, strict=True):
            if call.errors or not call.done:
                behind[shard.ids] = True
                for piece in call.results or ():
                    behind[shard.ids_in(piece)] = False
        error = next(call.errors[0] for call in calls if call.errors)
        if not behind.all():
            names = np.array2string(np.flatnonzero(behind), separator=", ", threshold=20)
            error.add_remark(
                f"Envs {names} did not finish this {verb}, and the others ran it. Call reset, for all envs "
                "or with a reset_mask for those."
            )
        return error


def _checked_mask(mask: Any, count: int) -> Array:
    if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
        raise TypeError("options['reset_mask'] must be a numpy array of bools.")
    if mask.shape != (count,) or not mask.any():
        raise ValueError(f"options['reset_mask'] must have the shape ({count},) and at least one True.")
    return mask
