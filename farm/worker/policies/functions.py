"""Runs a policy that is a Python function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import spaces

from farm.worker.policies.actor import Outputs
from farm.worker.policies.memory import Array
from farm_client.protocol import batches
from farm_client.protocol.policies import Distribution, named_outputs, state_arrays, without_state
from farm_client.protocol.values import copy_of


class FunctionRunner:
    def __init__(
        self, function: Callable[..., Any], state: Any, distribution: Distribution, actions: spaces.Space[Any]
    ) -> None:
        self._function, self._distribution, self._space = function, distribution, actions
        self._state_is_tuple = isinstance(state, tuple)
        self._nested_actions = batches.form(actions) is None
        self.initial_state = [] if state is None else state_arrays(state)

    def run(self, observations: Any, state: list[Array], count: int) -> Outputs:
        observations = copy_of(observations)
        if state:
            result = self._function(observations, tuple(state) if self._state_is_tuple else state[0])
            result, state = without_state(result)
        else:
            result = self._function(observations)
        if not self._nested_actions:
            return *named_outputs(result, self._distribution), state
        # These actions are a dict or a tuple themselves, so only a dict after them holds further outputs.
        paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)
        if paired and not self._are_actions(result, count):
            return [result[0]], {str(key): value for key, value in (result[1] or {}).items()}, state
        return [result], {}, state

    def _are_actions(self, result: Any, count: int) -> bool:
        if not isinstance(self._space, spaces.Tuple):
            return False
        try:
            batches.checked(self._space, result, count)
        except ValueError:
            return False
        return True
