"""`Policy`: a function, a torch module or an ONNX model that the farm's workers run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from farm_client.launch import recipes
from farm_client.launch.models import WEIGHT, Model, Weights
from farm_client.protocol.policies import LEADING_OUTPUTS, Distribution, PolicyRecipe, digest
from farm_client.protocol.values import dumps, with_arrays
from farm_client.support.extras import needed
from farm_client.support.pickling import PYTHON


class Policy:
    """A policy that runs on the farm, next to the envs. Pass it to `rollout`, `evaluate` or `collect`.

    `function(observations)` takes a batch, and needs a farm started with `--allow-code`. `distribution` says
    what the policy's first output is: actions (None), logits ("categorical"), or a mean and the log of a
    standard deviation ("normal").

    For a recurrent policy, `state` is one env's initial state: an array or a tuple of arrays. The policy then
    takes the batch's state as a second argument, and returns the next state last. See docs/guide/policies.md.

    Attributes:
        distribution: None, "categorical" or "normal", as given.
        name: The policy's name in error messages. By default it is the name of the function, class or file.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        distribution: Distribution = None,
        *,
        state: Any = None,
        name: str | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"A policy must be a function of the observations, not a {_kind(function)}.")
        self._describe((function, _initial(state)), _checked(distribution), name or _label(function))

    @classmethod
    def from_torch(
        cls,
        module: Any,
        example: Any,
        distribution: Distribution = None,
        *,
        state: Any = None,
        name: str | None = None,
    ) -> Policy:
        """Makes a policy from a torch module. `example` is a batch of observations.

        The module is exported to ONNX once. Each rollout uses the module's current weights. Both machines
        need the `onnx` extra.
        """
        with needed("onnx"):
            from farm_client.launch import torch_export

        name = name or _kind(module)
        model = torch_export.export(module, example, _checked(distribution), _initial(state), name)
        return cls._of(model, distribution, name)

    @classmethod
    def from_onnx(
        cls,
        model: bytes | str | os.PathLike[str],
        distribution: Distribution = None,
        *,
        name: str | None = None,
    ) -> Policy:
        """Makes a policy from an ONNX model, given as bytes or a path.

        The model, and any data files that it names, are read now. Both machines need the `onnx` extra.
        """
        with needed("onnx"):
            from farm_client.launch import onnx_graphs

        if not isinstance(model, bytes | str | os.PathLike):
            raise TypeError(f"An ONNX model must be given as bytes or a path, not as a {_kind(model)}.")
        name = name or ("ONNX model" if isinstance(model, bytes) else Path(model).name)
        return cls._of(onnx_graphs.read(model, name), _checked(distribution), name)

    def with_weights(self, weights: Mapping[str, Any] | Any, *, name: str | None = None) -> Policy:
        """Returns a new policy with the same model and a copy of `weights`, without exporting it again.

        `weights` maps some or all names to arrays, as a `state_dict()` does, or is one flat vector in the
        order of `module.parameters()`. Weights that you leave out keep the values that they have now.
        """
        if not isinstance(model := self._source, Model):
            raise TypeError(f"The policy {self.name!r} is a function, which has no weights to replace.")
        return self._of(model.with_weights(weights), self.distribution, name or self.name)

    def pack(self) -> tuple[PolicyRecipe, dict[str, bytes]]:
        """Internal. The policy as it is now: its recipe, and the parts that the recipe names."""
        if isinstance(model := self._source, Model):
            weights = dumps(self._current_weights(model))
            recipe = PolicyRecipe(self.name, "onnx", model.digest, key := digest(weights), self.distribution)
            return recipe, {model.digest: model.graph, key: weights}
        try:
            code = cloudpickle.dumps(self._source)
        except Exception as error:
            raise ValueError(
                f"The policy {self.name!r} cannot be pickled ({error}). It must not refer to a file, "
                "a lock or the envs."
            ) from error
        recipe = PolicyRecipe(self.name, "function", digest(code), None, self.distribution, PYTHON)
        return recipe, {recipe.model: code}

    def __repr__(self) -> str:
        return f"Policy({self.name!r}, distribution={self.distribution!r})"

    @classmethod
    def _of(cls, model: Model, distribution: Distribution, name: str) -> Policy:
        policy = cls.__new__(cls)
        policy._describe(model, distribution, name)
        return policy

    def _describe(self, source: Model | tuple[Any, Any], distribution: Distribution, name: str) -> None:
        self._source, self.distribution, self.name = source, distribution, str(name)[:200]

    def _current_weights(self, model: Model) -> Weights:
        weights = model.read_weights()
        for key, (shape, dtype) in model.inputs.items():
            if key not in weights or (weights[key].shape, weights[key].dtype) != (shape, dtype):
                raise ValueError(
                    f"The policy {self.name!r} was exported with {key} as {dtype} of the shape {shape}, "
                    "which it no longer is. Call Policy.from_torch again."
                )
        return {WEIGHT + key: weights[key] for key in model.inputs} | model.initial_state


def _checked(distribution: Distribution) -> Distribution:
    if not isinstance(distribution, str | None) or distribution not in LEADING_OUTPUTS:
        raise ValueError(f'distribution must be None, "categorical" or "normal", not {distribution!r}.')
    return distribution


def _initial(state: Any) -> Any:
    """A copy of one env's state, as an array or a tuple of arrays."""
    if isinstance(state, tuple) and state:
        return tuple(map(_numbers, state))
    return None if state is None else _numbers(state)


def _numbers(value: Any) -> np.ndarray[Any, Any]:
    array = np.array(with_arrays(value))
    if array.dtype.kind not in "biuf" or not array.size:
        raise TypeError(f"state must be an array of numbers or a tuple of such, not a {_kind(value)}.")
    return array


def _label(function: Callable[..., Any]) -> str:
    return (recipes.label(function) or "").strip("<>")


def _kind(value: object) -> str:
    return type(value).__name__
