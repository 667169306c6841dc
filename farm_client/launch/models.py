"""An ONNX graph whose weights are inputs, so that new weights need no new export and no new session."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from farm_client.protocol.values import with_arrays

Weights = dict[str, np.ndarray[Any, Any]]

WEIGHT = "weight."  # before a weight's own name, in the name of its input


@dataclasses.dataclass(frozen=True)
class Model:
    graph: bytes
    digest: str
    inputs: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # the weights that the graph uses
    read_weights: Callable[[], Weights]  # all of them, as they are now
    parameters: tuple[str, ...]  # those that a flat vector holds, in its order
    initial_state: Weights = dataclasses.field(default_factory=dict)
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)  # a shared weight has several names

    def with_weights(self, given: Mapping[str, Any] | Any) -> Model:
        weights = self.read_weights()
        if not isinstance(given, Mapping):
            given = self._split(np.asarray(with_arrays(given)), weights)
        for key, value in given.items():
            if (name := self.aliases.get(key, key)) not in weights:
                raise ValueError(f"The model has no weight {name!r}. It has {', '.join(weights)}.")
            array, old = np.asarray(with_arrays(value)), weights[name]
            if array.shape != old.shape:
                raise ValueError(f"The weight {name!r} must have the shape {old.shape}, not {array.shape}.")
            weights[name] = array.astype(old.dtype, copy=False)
        fixed = {name: array.copy() for name, array in weights.items()}
        return dataclasses.replace(self, read_weights=fixed.copy)

    def _split(self, vector: np.ndarray[Any, Any], weights: Weights) -> Weights:
        ends = list(itertools.accumulate((weights[name].size for name in self.parameters), initial=0))
        if vector.shape != (ends[-1],):
            raise ValueError(f"A vector of weights must have the shape {(ends[-1],)}, not {vector.shape}.")
        return {
            name: vector[start:stop].reshape(weights[name].shape)
            for name, (start, stop) in zip(self.parameters, itertools.pairwise(ends), strict=True)
        }
