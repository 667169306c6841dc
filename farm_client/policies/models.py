"""An ONNX graph whose weights are inputs, so that new weights need no new export and no new session."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from farm_client.protocol.values import with_arrays

Weights = dict[str, np.ndarray[Any, Any]]

WEIGHT = "weight."  # the name of each input that is a weight starts with it
DRAWS = (
    "it draws random numbers ({}), which no seed could repeat. "
    'Return logits, or a mean and log_std, and pass distribution="categorical" or "normal".'
)


@dataclasses.dataclass(frozen=True)
class Model:
    """A graph with one set of weights, which never change."""

    graph: bytes
    digest: str
    inputs: dict[str, str]  # for each input that the graph uses, which of `weights` it gets
    weights: Weights
    parameters: tuple[str, ...] = ()  # those that a flat vector holds, in its order
    initial_state: Weights = dataclasses.field(default_factory=dict)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # a shared weight has several names
    # Given this model, a rollout and the envs that it played, raises if it has left its torch module there.
    check: Callable[[Model, Any, list[int]], None] | None = None

    def current(self, *, named: bool = False) -> Model:
        return self

    def feed(self) -> Weights:
        return {key: self.weights[name] for key, name in self.inputs.items()}

    def with_weights(self, given: Mapping[str, Any] | Any) -> Model:
        weights = dict(self.weights)
        if not isinstance(given, Mapping):
            given = self._split(as_array(given))
        for key, value in given.items():
            if (name := self.aliases.get(key, key)) not in weights:
                names = ", ".join(name for name in weights if not name.startswith("%"))
                raise ValueError(f"The model has no weight {name!r}. It has {names}.")
            array, old = as_array(value), weights[name]
            if array.shape != old.shape:
                raise ValueError(f"The weight {name!r} must have the shape {old.shape}, not {array.shape}.")
            weights[name] = array.astype(old.dtype, order="C")
        return dataclasses.replace(self, weights=weights)

    def _split(self, vector: np.ndarray[Any, Any]) -> Weights:
        ends = list(itertools.accumulate((self.weights[name].size for name in self.parameters), initial=0))
        if vector.shape != (ends[-1],):
            raise ValueError(f"A vector of weights must have the shape {(ends[-1],)}, not {vector.shape}.")
        return {
            name: vector[start:stop].reshape(self.weights[name].shape)
            for name, (start, stop) in zip(self.parameters, itertools.pairwise(ends), strict=True)
        }


def as_array(value: Any) -> np.ndarray[Any, Any]:
    if str(getattr(value, "dtype", "")).startswith(("torch.bfloat", "torch.float8")):  # numpy has no such
        value = value.float()
    return np.asarray(with_arrays(value))
