"""`Actor`: a policy that is ready to choose actions for one kind of env."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from farm.worker.policies.distributions import Sampler, numbers, shaped
from farm.worker.policies.exploration import read_masks
from farm.worker.policies.hidden_state import StateCheck
from farm.worker.policies.policy_state import Array, Memory, Noise

Outputs = tuple[list[Any], dict[str, Any], list[Any]]  # the leading ones, the further ones, the next state
_UNUSABLE = (ValueError, TypeError, LookupError)


class PolicyError(ValueError):
    """A policy could not be loaded, raised, or gave outputs that cannot be used. The text names it."""


class Runner(Protocol):
    """A function or an ONNX model."""

    initial_state: list[Array]  # of one env; empty unless the policy is recurrent

    def run(self, observations: Any, state: list[Array], count: int) -> Outputs:
        """Leaves `observations` as they are."""


class Proposal(NamedTuple):
    """A policy's checked outputs, of which nothing has been drawn or remembered yet."""

    parameters: Any
    extras: dict[str, Array] | None  # None if it gave none that could be used
    next_state: list[Array]


class Actor:
    def __init__(
        self,
        name: str,
        runner: Runner,
        sampler: Sampler,
        noise: Noise | None = None,
        check: StateCheck | None = None,
        *,
        mask: str | None = None,
    ) -> None:
        self.name, self.mask, self.added_extras = name, mask, sampler.extras
        self._mask_size = 0 if mask is None else np.size(sampler.anything()[0])
        self._runner, self._sampler, self._noise = runner, sampler, noise
        self._state_forms = _forms(runner.initial_state)
        self._extra_shapes: dict[str, tuple[int, ...]] | None = None
        self._check = check
        self._due: StateCheck | None = None  # until a rollout's first call has passed it

    def begin_rollout(self) -> None:
        self._due = self._check

    def end_rollout(self) -> None:
        """Raises if the function has turned out to keep state of its own."""
        if self._check:
            try:
                self._check.finish()
            except Exception as error:
                raise self._raised(error) from error
            self._refuse_state(self._check)

    def act(
        self, observations: Any, memories: Sequence[Memory], infos: Sequence[Any] = ()
    ) -> tuple[Any, dict[str, Array] | None]:
        """Actions and extras, with a row for each memory. If it raises, no memory has changed."""
        return self.carry_out(self.propose(observations, memories, infos), memories)

    def propose(self, observations: Any, memories: Sequence[Memory], infos: Sequence[Any]) -> Proposal:
        """Only an actor with a `mask` reads the infos."""
        leading, further, next_state = self._run(observations, memories)
        count = len(memories)
        try:
            if self.mask is not None:
                if self.mask in further:
                    raise ValueError(f"{self.mask} is the name of its mask. Rename that output.")
                masks = further[self.mask] = read_masks(infos, self.mask, self._mask_size)
                leading = [np.where(masks, shaped(leading[0], masks.shape, "logits"), -np.inf)]
            parameters = self._sampler.check(leading, count)
            extras = self._checked_extras(further, count)
            return Proposal(parameters, extras, self._checked_state(next_state, count))
        except _UNUSABLE as error:
            raise PolicyError(f"The policy {self.name!r} gave an unusable output: {error}") from None

    def propose_anything(self, observations: Any, memory: Memory) -> Proposal:
        """For an env that ignores its action. The extras are kept, since a learner bootstraps from them."""
        extras = None
        with contextlib.suppress(*_UNUSABLE):
            further = {name: numbers(one, name) for name, one in self._run(observations, [memory])[1].items()}
            mended = {
                name: np.nan_to_num(one, posinf=np.inf, neginf=-np.inf) for name, one in further.items()
            }
            if self.mask is not None:
                mended[self.mask] = np.ones((1, self._mask_size), np.bool_)
            extras = self._checked_extras(mended, 1)
        return Proposal(self._sampler.check(self._sampler.anything(), 1), extras, [])

    def carry_out(
        self, proposal: Proposal, memories: Sequence[Memory]
    ) -> tuple[Any, dict[str, Array] | None]:
        parameters, extras, next_state = proposal
        actions, added = self._sampler.sample(parameters, memories)
        if added and extras is not None:
            extras |= added
        elif not added and self._noise:
            for memory in memories:  # so that the next call has other seeds
                memory.generator.bit_generator.random_raw()
        if next_state:
            for row, memory in enumerate(memories):
                memory.remember([array[row, ...] for array in next_state])
        return actions, extras

    def _run(self, observations: Any, memories: Sequence[Memory]) -> Outputs:
        state = self._stacked_state(memories) if self._state_forms else []
        count, check = len(memories), self._due
        positions = b"".join(memory.position() for memory in memories) if self._noise else b""
        try:
            if check is None:
                return self._call(observations, state, count, positions)
            outputs: Outputs = check.first_call(
                lambda: self._call(observations, [array.copy() for array in state], count, positions)
            )
        except Exception as error:
            raise self._raised(error) from error
        self._refuse_state(check)
        self._due = None
        return outputs

    def _call(self, observations: Any, state: list[Array], count: int, positions: bytes) -> Outputs:
        if self._noise is None:
            return self._runner.run(observations, state, count)
        with self._noise.seeded(positions):
            return self._runner.run(observations, state, count)

    def _raised(self, error: Exception) -> PolicyError:
        return PolicyError(f"The policy {self.name!r} raised {type(error).__name__}: {error}")

    def _refuse_state(self, check: StateCheck) -> None:
        if check.found:
            raise PolicyError(
                f"The policy {self.name!r} keeps state in `{check.found}` from call to call. Each worker "
                "would have its own, and lose it with new weights or a crash. Compute a schedule at the "
                "trainer and let the function only read it, or pass what each env remembers as state=."
            )

    def _stacked_state(self, memories: Sequence[Memory]) -> list[Array]:
        """A state of another form was another policy's, so this one starts from its own."""
        initial, forms = self._runner.initial_state, self._state_forms
        rows = [one.recurrent_state if _forms(one.recurrent_state) == forms else initial for one in memories]
        return [np.array(column) for column in zip(*rows, strict=True)]

    def _checked_state(self, state: list[Any], count: int) -> list[Array]:
        if not self._state_forms:
            return []
        if len(state) != len(self._state_forms):
            raise ValueError(f"the next state must have {len(self._state_forms)} arrays, not {len(state)}.")
        return [
            _as_state(_without_nan(shaped(value, (count, *shape), "the next state"), "the next state"), dtype)
            for value, (shape, dtype) in zip(state, self._state_forms, strict=True)
        ]

    def _checked_extras(self, further: dict[str, Any], count: int) -> dict[str, Array]:
        extras, shapes = {}, {}
        for name, value in further.items():
            if name in self.added_extras:
                raise ValueError(f"{name} is the name of what the farm computes. Rename that output.")
            array = numbers(value, name)
            if array.shape[:1] != (count,):
                raise ValueError(
                    f"{name} must have a row for each of {count} envs, not the shape {array.shape}."
                )
            extras[name], shapes[name] = _without_nan(array, name).copy(), array.shape[1:]
        if self._extra_shapes is None:
            self._extra_shapes = shapes
        elif shapes != self._extra_shapes:  # a rollout stacks them
            raise ValueError(f"the shapes of its extras changed from {self._extra_shapes} to {shapes}.")
        return extras


def _forms(state: list[Array]) -> list[tuple[Any, Any]]:
    return [(array.shape, array.dtype) for array in state]


def _as_state(given: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "f" or given.dtype == dtype:
        return given.astype(dtype)
    with np.errstate(invalid="ignore"):
        state = given.astype(dtype)
    if np.count_nonzero(state != given):
        raise ValueError(
            f"the next state has {given[state != given].flat[0]}, which {dtype}, the dtype of the initial "
            "state, cannot hold. Give it another, as in state=0.0."
        )
    return state


def _without_nan(array: Array, what: str) -> Array:
    if np.count_nonzero(np.isnan(array)):
        raise ValueError(f"there is NaN in {what}.")
    return array
