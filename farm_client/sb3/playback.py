"""Has the farm take steps ahead of an SB3 algorithm, which then finds them as the results of `env.step`.

So the algorithm's wrappers, callbacks, buffers and logger see one step after another, as they always do.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from farm_client.policy import Policy
from farm_client.protocol.errors import EnvError, FarmError
from farm_client.protocol.spaces import sample_bytes
from farm_client.protocol.transitions import Steps
from farm_client.rollout import Rollout
from farm_client.sb3.actors import NotOnFarm, unwrap
from farm_client.sb3.callbacks import find_call
from farm_client.vector.rollouts import PendingRollout

_MOST_BYTES = 1 << 27  # of the observations in one rollout
_GROWTH = 3
_USE_INFOS = "Have the env put what you read in its info, and take that from self.locals['infos']"


class Step(NamedTuple):
    actions: Any
    results: Steps
    notes: Any  # the algorithm's


class Playback:
    """The steps that the farm has taken, or is taking, for one model in one `VecEnv`.

    Attributes:
        stopped: Whether the farm takes no more.
        has_begun: Whether `begin` has run in this call of `learn`.
    """

    def __init__(self, env: Any, name: str, taken: int, *, on_policy: bool) -> None:
        """`taken` counts the steps before a checkpoint, so that a resumed run has the same rollouts."""
        self.env, self.stopped, self.has_begun = env, False, False
        self._name, self._on_policy, self._taken, self._has_warned = name, on_policy, taken, False
        self._pending: list[tuple[PendingRollout, int]] = []  # with their lengths
        self._ready: deque[Step] = deque()
        self._is_first = True  # of a call of `learn`
        self._is_showing = False  # steps to callbacks
        self._early_call: str | None = None  # that has found the envs ahead, or was refused for that
        self._unforeseen: str | None = None  # a callback's call, which the next `learn` is likely to get too

    def begin(self, check: Callable[[], object], callback: Any) -> Any:
        """For each call of `learn`. `check` raises `NotOnFarm` at what can be told without an export.

        Steps that the last call has left are passed over if the weights or the envs may have changed since,
        or a callback needs the envs at its step. The last one's result is then returned.
        """
        self.stopped = False
        try:
            self._base, self.layers = unwrap(self.env)
            check()
            # An on-policy learner's rollouts end where the farm's do.
            hooks = ["step"] if self._on_policy else ["step", "rollout_start", "rollout_end"]
            names = [f"{prefix}on_{hook}" for hook in hooks for prefix in ("", "_")]
            if call := find_call(callback, self._base, names) or self._unforeseen:
                self._stop_for(call)
        except NotOnFarm as reason:
            self._stop(str(reason))
        is_stale, self._early_call, last = self._on_policy or self.stopped or self._early_call, None, None
        while is_stale and self.ahead and (step := self.next(0, 0, None)):
            last = self.env.step(step.actions)  # the wrappers and the monitor files count every step
        self._is_first = self.has_begun = True
        return last

    @property
    def ahead(self) -> int:
        """How many steps the model has not had yet."""
        return len(self._ready) + sum(steps for _, steps in self._pending)

    @property
    def is_over(self) -> bool:
        return self.stopped and not self.ahead

    def end(self) -> None:
        self.has_begun = False

    def show(self, run: Callable[[], Any]) -> Any:
        """Runs what shows steps to callbacks."""
        self._is_showing = True
        try:
            return run()
        finally:
            self._is_showing = False

    def note_call(self, method: str) -> None:
        """Somebody is about to read or change the envs."""
        if self.ahead:
            self._early_call = method
            if self._is_showing:
                self._refuse(method)
        elif self._is_showing and not self.stopped:
            self._unforeseen = f"a callback calls `{method}`"
            self._stop_for(self._unforeseen)

    def next(
        self,
        reach: int,
        slack: int,
        plan: Callable[[int], tuple[Policy, int]] | None,
        annotate: Callable[[Rollout], Iterator[Any]] | None = None,
    ) -> Step | None:
        """The next step, which `env.step(step.actions)` then returns. None if the model must choose.

        The farm may be `reach` steps ahead, and gets more to do once it is only `slack` ahead. `plan` is
        given the most steps for that rollout, and returns its policy and length.
        """
        if self._base._hand_to(self):  # these steps no longer follow from the last that the model saw
            self._drop()
        if self._early_call:  # from an update, or a callback has caught the error
            self._refuse(self._early_call)
        try:
            if plan:
                self._top_up(reach, slack, plan)
            if self._pending and not self._ready:
                rollout = self._result(self._pending[0][0])
                notes = annotate(rollout) if annotate else [None] * len(rollout)
                steps = deque(map(Step, rollout.actions, _results(rollout), notes))
                self._ready, self._pending = steps, self._pending[1:]  # at once, for Ctrl-C
        except Exception as error:
            self._drop()
            if not isinstance(error, NotOnFarm):
                raise
            self._stop(str(error))
        if not self._ready:
            return None
        step, self._taken = self._ready.popleft(), self._taken + 1
        self._base._expect(step.actions, step.results)
        return step

    def _top_up(self, reach: int, slack: int, plan: Callable[[int], tuple[Policy, int]]) -> None:
        # A lone first step shows whether the farm can run the policy, and whether a callback calls the envs.
        # The next rollouts grow with what a normaliser has seen, since its first statistics are poor.
        reach = 1 if self._is_first else min(reach, _GROWTH * self._taken + 1)
        self._is_first = False
        if self.stopped or self.ahead > min(slack, reach // 2):
            return
        envs = self._base._inner()
        fitting = max(_MOST_BYTES // sample_bytes(envs.observation_space), 1)
        try:
            policy, steps = plan(min(reach - self.ahead, fitting))
            self._pending.append((envs.rollout_async(policy, steps), steps))
        except (NotOnFarm, ValueError) as error:  # the network has changed, and no longer exports
            if isinstance(error, FarmError):
                raise
            self._stop(str(error))

    def _result(self, pending: PendingRollout) -> Rollout:
        try:
            return pending.result()
        except FarmError as error:
            if cannot_load(error):
                raise NotOnFarm(str(error).partition("\n")[0]) from error
            raise
        except ValueError as error:  # the graph differs from the network. The steps are real all the same
            self._stop(str(error))
            return pending._rollout

    def _drop(self) -> None:
        self._pending, self._ready = [], deque()

    def _refuse(self, method: str) -> None:
        self._unforeseen = f"a callback calls `{method}`"
        raise RuntimeError(
            f"`{method}` was called on the training envs while the farm had taken steps that {self._name} "
            "has not seen, so it would read or change them at the wrong step. Import the algorithm from "
            "stable_baselines3, which takes one step at a time on these envs too, or call `learn` again, "
            f"which now does so. To keep the farm's speed: {self._remedy()}"
        )

    def _stop_for(self, call: str) -> None:
        self._stop(f"{call} on the training envs, so they must not run ahead of it. {self._remedy()}")

    def _remedy(self) -> str:
        when = "in _on_rollout_start or _on_rollout_end" if self._on_policy else "between calls of `learn`"
        return f"{_USE_INFOS}, or call the envs {when}."

    def _stop(self, reason: str) -> None:
        self.stopped = True
        if not self._has_warned:
            self._has_warned = True
            warn_slow(self._name, reason)


def cannot_load(error: FarmError) -> bool:
    """As when the farm lacks the `onnx` extra."""
    return isinstance(error, EnvError) and "cannot be loaded on the farm" in str(error)


def warn_slow(name: str, reason: str) -> None:
    warnings.warn(
        f"{name} chooses each action here and not on the farm, which is slower: {reason}", stacklevel=2
    )


def each_array(function: Callable[..., Any], *batches: Any) -> Any:
    """For observations, which in SB3 are an array or a dict of arrays."""
    if isinstance(batches[0], dict):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return function(*batches)


def _results(rollout: Rollout) -> Iterator[Steps]:
    following = each_array(
        lambda seen, last: np.concatenate([seen[1:], last[None]]),
        rollout.observations,
        rollout.next_observations,
    )
    columns = rollout.rewards, rollout.terminated, rollout.truncated, rollout._own_infos()
    return zip(rows_of(following), *columns, strict=True)


def rows_of(batch: Any) -> Iterator[Any]:
    if isinstance(batch, dict):
        return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
    return (row for row in batch)
