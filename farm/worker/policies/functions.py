"""Runs a policy that is a Python function."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from gymnasium import spaces

from farm.worker.config import FARM_VARIABLES
from farm.worker.policies.actor import Outputs
from farm.worker.policies.hidden_state import StateCheck
from farm.worker.policies.policy_state import Array, Noise
from farm_client.pickling import environment
from farm_client.pickling.by_value import Brought
from farm_client.protocol import batches
from farm_client.protocol.policies import Distribution, named_outputs, state_arrays, without_state
from farm_client.protocol.values import copy_of


class FunctionRunner:
    def __init__(
        self,
        function: Callable[..., Any],
        state: Any,
        distribution: Distribution,
        actions: spaces.Space[Any],
        brought: Brought,
        owns_globals: bool,
    ) -> None:
        _check_environment(brought)
        _move_paths(brought)
        self.noise = Noise(brought, with_globals=owns_globals) if brought.may_draw else None
        self.check = StateCheck({"self": function, **brought.modules}, self.noise)
        if brought.modules and owns_globals:
            function = _with_modules(function, brought.modules)
        if brought.torch_dtype and owns_globals and (torch := sys.modules.get("torch")):
            function = _with_default_dtype(function, torch, getattr(torch, brought.torch_dtype))
        if brought.torch_autocast and (torch := sys.modules.get("torch")):
            function = torch.autocast("cpu", getattr(torch, brought.torch_autocast))(function)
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


def _with_modules(function: Callable[..., Any], modules: dict[str, Any]) -> Callable[..., Any]:
    """While it runs, its import statements find the trainer's modules. The env keeps the farm's."""

    def call(*arguments: Any) -> Any:
        farms = {name: sys.modules[name] for name in modules if name in sys.modules}
        sys.modules.update(modules)
        try:
            return function(*arguments)
        finally:
            for name in modules:
                sys.modules.pop(name, None)
            sys.modules.update(farms)

    return call


def _with_default_dtype(function: Callable[..., Any], torch: Any, dtype: Any) -> Callable[..., Any]:
    """The env keeps the farm's."""

    def call(*arguments: Any) -> Any:
        farms = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            return function(*arguments)
        finally:
            torch.set_default_dtype(farms)

    return function if dtype == torch.get_default_dtype() else call


def _check_environment(brought: Brought) -> None:
    for name, digest in brought.environment.items():
        if name not in FARM_VARIABLES and digest != environment.digest(name):
            raise ValueError(
                f"it reads the environment variable {name}, which does not have the trainer's value here. "
                "Read it into a variable outside the function, or unset it at the trainer to use the farm's."
            )
    for name, value in brought.jax_settings.items():  # switching one here would change an env that uses JAX
        if (here := environment.jax_settings().get(name, value)) != value:
            raise ValueError(
                f"{name} is {value} at the trainer and {here} here. "
                f"Start the farm with {name.upper()}={value}."
            )


def _move_paths(brought: Brought) -> None:
    """A global such as `__file__` that leads into a package at the trainer must lead into ours."""
    for package, there in brought.folders.items():
        spec = None
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(package)
        if not spec or not (place := next(iter(spec.submodule_search_locations or ()), spec.origin)):
            continue
        old = os.path.join(there, os.path.basename(place))
        for namespace in brought.namespaces:
            for name, value in namespace.items():
                if isinstance(value, str | PurePath) and f"{value}/".startswith(f"{old}/"):
                    namespace[name] = type(value)(place + str(value)[len(old) :])
            first, *rest = namespace.get("__name__", "").split(".")
            if first == package and os.path.isdir(folder := os.path.join(place, *rest)):
                namespace["__path__"] = [folder]
