"""`Policy`: a function, a torch module or an ONNX model that the farm's workers run."""

from __future__ import annotations

import copy
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from farm_client.building import recipes
from farm_client.pickling import PYTHON, by_value
from farm_client.policies.models import Model, as_array
from farm_client.protocol.policies import LEADING_OUTPUTS, MASKABLE, Distribution, PolicyRecipe, digest
from farm_client.protocol.values import dumps
from farm_client.support.extras import needed

if TYPE_CHECKING:
    from farm_client.policies.torch_models import TorchModel


class Policy:
    """A policy that runs on the farm, next to the envs. Pass it to `rollout`, `evaluate` or `collect`.

    `function(observations)` takes a batch, and needs a farm started with `--allow-code`. `distribution` says
    what the policy's first output is: actions (None), logits ("categorical"), action values ("greedy"), or a
    mean and the log of a standard deviation ("normal", "clipped_normal" or "squashed_normal").

    For a recurrent policy, `state` is one env's initial state: an array or a tuple of arrays. The policy then
    takes the batch's state as a second argument, and returns the next state last. See docs/guide/rollouts.md.

    Attributes:
        distribution: What its first output is, as given.
        name: The policy's name in error messages. By default it is the name of the function, class or file.
    """

    _options: Mapping[str, Any] = {}  # fields of its recipe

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

        The module is exported to ONNX. Each use gives what the module gives at that moment, in eval mode, or
        raises `ValueError`. Both machines need the `onnx` extra.
        """
        with needed("onnx"):
            from farm_client.policies import torch_models

        name = name or _kind(module)
        model = torch_models.TorchModel(module, example, _checked(distribution), _initial(state), name)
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
            from farm_client.policies import onnx_graphs

        if not isinstance(model, bytes | str | os.PathLike):
            raise TypeError(f"An ONNX model must be given as bytes or a path, not as a {_kind(model)}.")
        name = name or ("ONNX model" if isinstance(model, bytes) else Path(model).name)
        return cls._of(onnx_graphs.read(model, name), _checked(distribution), name)

    def with_weights(self, weights: Mapping[str, Any] | Any, *, name: str | None = None) -> Policy:
        """Returns a new policy with the same model and a copy of `weights`, without exporting it again.

        `weights` maps some or all names to arrays, as a `state_dict()` does, or is one flat vector in the
        order of `module.parameters()`. Weights that you leave out keep the values that they have now.
        """
        if isinstance(source := self._source, tuple):
            raise TypeError(f"The policy {self.name!r} is a function, which has no weights to replace.")
        model = source.current(named=True).with_weights(weights)
        return self._of(model, self.distribution, name or self.name)._with(**self._options)

    def with_mask(self, key: str = "action_mask") -> Policy:
        """Returns this policy, limited to the actions that `info[key]` of each env's latest step allows.

        It needs the distribution "categorical" or "greedy". A rollout has the masks in `extras[key]`.
        """
        if self.distribution not in MASKABLE:
            raise ValueError(f'A mask needs "categorical" or "greedy" as the distribution of {self!r}.')
        if not isinstance(key, str):
            raise TypeError(f"key must be the name of the mask in the info, not a {_kind(key)}.")
        return self._with(mask=key)

    def with_epsilon(self, epsilon: float) -> Policy:
        """Returns this policy, but with probability `epsilon` an env takes a uniformly random action."""
        return self._with(epsilon=_share("epsilon", epsilon))

    def with_noise(self, std: Any, *, mean: Any = 0.0, theta: float = 1.0) -> Policy:
        """Returns this policy with noise added to its actions, which are then clipped to their bounds.

        The noise is 0 before an episode, and each step adds `theta * (mean - noise) + std * N(0, 1)` to it.
        So it is Gaussian by default, and Ornstein-Uhlenbeck noise for a `theta` below 1. `std` and `mean` are
        numbers, or arrays in the shape of an action.
        """
        stds, means = as_array(std).ravel(), as_array(mean).ravel()
        if not all(one.dtype.kind in "iuf" and np.isfinite(one).all() for one in (stds, means)):
            raise ValueError(f"std and mean must be finite numbers, not {std!r} and {mean!r}.")
        if (stds < 0).any():
            raise ValueError(f"std must be 0 or more, not {std!r}.")
        return self._with(noise=(tuple(map(float, stds)), tuple(map(float, means)), _share("theta", theta)))

    def pack(self, deterministic: bool = False) -> tuple[PolicyRecipe, dict[str, bytes]]:
        """Internal. The policy as it is now: its recipe, and the parts that the recipe names."""
        if not isinstance(self._source, tuple):
            model = self._source.current()
            weights = dumps(model.feed() | model.initial_state)
            recipe = PolicyRecipe(self.name, "onnx", model.digest, key := digest(weights), self.distribution)
            recipe = replace(recipe, deterministic=deterministic, **self._options)
            packed = Packed((recipe, {model.digest: model.graph, key: weights}))
            packed.model = model
            return packed
        try:
            code = by_value.dumps(self._source)
        except Exception as error:
            raise ValueError(
                f"The policy {self.name!r} cannot be pickled ({error}). It must not refer to a file, "
                "a lock or the envs."
            ) from error
        recipe = PolicyRecipe(self.name, "function", digest(code), None, self.distribution, PYTHON)
        return replace(recipe, deterministic=deterministic, **self._options), {recipe.model: code}

    def __repr__(self) -> str:
        return f"Policy({self.name!r}, distribution={self.distribution!r})"

    @classmethod
    def _of(cls, model: Model | TorchModel, distribution: Distribution, name: str) -> Policy:
        policy = cls.__new__(cls)
        policy._describe(model, distribution, name)
        return policy

    def _with(self, **options: Any) -> Policy:
        """It shares the function or module, and so follows its training."""
        policy = copy.copy(self)
        policy._options = {**self._options, **options}
        return policy

    def _describe(
        self, source: Model | TorchModel | tuple[Any, Any], distribution: Distribution, name: str
    ) -> None:
        self._source, self.distribution, self.name = source, distribution, str(name)[:200]


class Packed(tuple[PolicyRecipe, dict[str, bytes]]):
    """A policy at one moment: its recipe, and the parts that the recipe names."""

    model: Model | None = None


def check_rollout(policies: Sequence[Any], rollout: Any) -> None:
    """Raises if a torch module gives other outputs than its graph in `rollout`. Each env has a `Packed`."""
    played: dict[int, list[int]] = {}
    for env, packed in enumerate(policies):
        played.setdefault(id(packed), []).append(env)
    for envs in played.values():
        if (model := getattr(policies[envs[0]], "model", None)) and model.check:
            model.check(model, rollout, envs)


def _checked(distribution: Distribution) -> Distribution:
    if not isinstance(distribution, str | None) or distribution not in LEADING_OUTPUTS:
        raise ValueError(f"distribution must be one of {list(LEADING_OUTPUTS)}, not {distribution!r}.")
    return distribution


def _share(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def _initial(state: Any) -> Any:
    """A copy of one env's state, as an array or a tuple of arrays."""
    if isinstance(state, tuple) and state:
        return tuple(map(_numbers, state))
    return None if state is None else _numbers(state)


def _numbers(value: Any) -> np.ndarray[Any, Any]:
    array = np.array(as_array(value))
    if array.dtype.kind not in "biuf" or not array.size:
        raise TypeError(f"state must be an array of numbers or a tuple of such, not a {_kind(value)}.")
    return array


def _label(function: Callable[..., Any]) -> str:
    return (recipes.label(function) or "").strip("<>")


def _kind(value: object) -> str:
    return type(value).__name__
