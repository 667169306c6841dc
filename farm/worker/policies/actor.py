"""`Actor`: a policy that is ready to choose actions for one kind of env."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from farm.worker.policies.distributions import Sampler, numbers, shaped
from farm.worker.policies.memory import Array, Memory

Outputs = tuple[list[Any], dict[str, Any], list[Any]]  # the leading ones, the further ones, the next state


class PolicyError(ValueError):
    """A policy could not be loaded, raised, or gave outputs that cannot be used. The text names it."""


class Runner(Protocol):
    """A function or an ONNX model."""

    initial_state: list[Array]  # of one env; empty unless the policy is recurrent

    def run(self, observations: Any, state: list[Array], count: int) -> Outputs:
        """Leaves `observations` as they are."""


class Actor:
    def __init__(self, name: str, runner: Runner, sampler: Sampler) -> None:
        self.name = name
        self._runner, self._sampler = runner, sampler
        self._state_forms = _forms(runner.initial_state)
        self._extra_shapes: dict[str, tuple[int, ...]] | None = None

    def act(self, observations: Any, memories: Sequence[Memory]) -> tuple[Any, dict[str, Array]]:
        """Actions and extras, with a row for each memory. If it raises, no memory has changed."""
        count, recurrent = len(memories), bool(self._state_forms)
        state = self._stacked_state(memories) if recurrent else []
        try:
            leading, further, next_state = self._runner.run(observations, state, count)
        except Exception as error:
            raise PolicyError(f"The policy {self.name!r} raised {type(error).__name__}: {error}") from error
        try:
            parameters = self._sampler.check(leading, count)
            extras = self._checked_extras(further, count)
            if "log_prob" in extras and self._sampler.draws:
                raise ValueError("log_prob is the name of what the farm computes. Rename that output.")
            next_state = self._checked_state(next_state, count) if recurrent else []
        except (ValueError, TypeError, LookupError) as error:
            raise PolicyError(f"The policy {self.name!r} gave an unusable output: {error}") from None
        actions, log_probs = self._sampler.sample(parameters, memories)
        if log_probs is not None:
            extras["log_prob"] = log_probs
        if recurrent:
            for row, memory in enumerate(memories):
                memory.remember([array[row, ...] for array in next_state])
        return actions, extras

    def _stacked_state(self, memories: Sequence[Memory]) -> list[Array]:
        """A state of another form was another policy's, so this one starts from its own."""
        initial, forms = self._runner.initial_state, self._state_forms
        rows = [one.recurrent_state if _forms(one.recurrent_state) == forms else initial for one in memories]
        return [np.array(column) for column in zip(*rows, strict=True)]

    def _checked_state(self, state: list[Any], count: int) -> list[Array]:
        if len(state) != len(self._state_forms):
            raise ValueError(f"the next state must have {len(self._state_forms)} arrays, not {len(state)}.")
        return [
            _without_nan(shaped(value, (count, *shape), "the next state"), "the next state").astype(dtype)
            for value, (shape, dtype) in zip(state, self._state_forms, strict=True)
        ]

    def _checked_extras(self, further: dict[str, Any], count: int) -> dict[str, Array]:
        extras, shapes = {}, {}
        for name, value in further.items():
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


def _without_nan(array: Array, what: str) -> Array:
    if np.count_nonzero(np.isnan(array)):
        raise ValueError(f"there is NaN in {what}.")
    return array
