"""Runs a policy that is an ONNX model: one session, which many sets of weights can share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from farm.worker.policies.actor import Outputs
from farm.worker.policies.policy_state import Array
from farm_client.protocol import batches, limits
from farm_client.protocol.errors import NotAllowed
from farm_client.protocol.policies import (
    EXTRA,
    LEADING_OUTPUTS,
    OBSERVATION,
    STATE_IN,
    STATE_OUT,
    Distribution,
    find_all,
    names_files,
)
from farm_client.support.extras import needed

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_STANDARD_DOMAINS = {"", "ai.onnx", "ai.onnx.ml"}


class _Feed(NamedTuple):
    """An input of the model, and where in a batch of observations its array is."""

    name: str
    keys: tuple[Any, ...]
    shape: tuple[int, ...]
    element_type: np.dtype[Any]


class ModelRunner:
    def __init__(
        self, session: Any, weights: dict[str, Array], distribution: Distribution, space: spaces.Space[Any]
    ) -> None:
        inputs = session.get_inputs()
        free = [one for one in inputs if one.name not in weights]
        # An input that is named after a part of the observation is that, and so is a sole one that no output
        # feeds back.
        outputs = {one.name for one in session.get_outputs()}
        sole = {one.name for one in free if len(free) == 1 and _state_output(one.name) not in outputs}
        parts = _paths(space).keys() | sole
        stateful = [one for one in inputs if one.name.startswith(STATE_IN) and one.name not in parts]
        observed = [one for one in free if one.name in parts or not one.name.startswith(STATE_IN)]
        self._feeds = _feeds(observed, space)
        self._state_names = [one.name for one in stateful]
        self.initial_state = [weights[one.name] if one.name in weights else _zeros(one) for one in stateful]
        self._leading = len(LEADING_OUTPUTS[distribution])
        self._outputs = _ordered_outputs(session, self._state_names, distribution)
        further = self._outputs[self._leading : len(self._outputs) - len(stateful)]
        self._extras = [
            (name.removeprefix(EXTRA), index) for index, name in enumerate(further, self._leading)
        ]
        self._row_by_row = _takes_one_row(observed)
        self._space, self._session = space, session
        self._rows = 0  # for which the inputs and outputs are bound
        self._binding = session.io_binding()
        for one in inputs:
            if one.name in weights and one.name not in self._state_names:
                self._binding.bind_cpu_input(one.name, weights[one.name])

    def run(self, observations: Any, state: list[Array], count: int) -> Outputs:
        if self._row_by_row and count > 1:
            outputs = self._run_rows(observations, state, count)
        else:
            outputs = self._run(observations, state, count)
        further = {name: outputs[index] for name, index in self._extras}
        return outputs[: self._leading], further, outputs[self._leading + len(further) :]

    def _run(self, observations: Any, state: list[Array], count: int) -> list[Array]:
        """The next run may overwrite these outputs."""
        if count != self._rows:
            self._bind(count)
        for keys, buffer in self._observed:
            array = observations
            for key in keys:
                array = array[key]
            buffer[...] = array
        for index, array in enumerate(state):
            self._state[index][...] = array
        self._session.run_with_iobinding(self._binding)
        outputs: list[Array] = self._binding.copy_outputs_to_cpu()
        return outputs

    def _bind(self, count: int) -> None:
        """Binding takes as long as a small network's run, so the model reads from arrays that stay."""
        self._rows = 0
        self._observed = [
            (feed.keys, self._input(feed.name, count, feed.shape, feed.element_type)) for feed in self._feeds
        ]
        self._state = [
            self._input(name, count, array.shape, array.dtype)
            for name, array in zip(self._state_names, self.initial_state, strict=True)
        ]
        for name in self._outputs:
            self._binding.bind_output(name)
        self._rows = count

    def _input(self, name: str, count: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        buffer = np.zeros((count, *shape), dtype)
        self._binding.bind_cpu_input(name, buffer)
        return buffer

    def _run_rows(self, observations: Any, state: list[Array], count: int) -> list[Array]:
        runs = []
        for row in range(count):
            one = slice(row, row + 1)
            outputs = self._run(
                batches.take(self._space, observations, one), [part[one] for part in state], 1
            )
            runs.append([output.copy() for output in outputs])
        columns = list(zip(*runs, strict=True))
        if self._leading == 2:  # a log_std may have no axis for the batch
            columns[1] = tuple(np.broadcast_to(run[1], run[0].shape) for run in runs)
        return [np.concatenate(column) for column in columns]


def _leaves(space: spaces.Space[Any], keys: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, member in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _leaves(member, (*keys, key))
    elif batches.form(space) is not None:
        yield keys, space


def _paths(space: spaces.Space[Any]) -> dict[str, tuple[tuple[Any, ...], Any]]:
    return {".".join(map(str, keys)): (keys, leaf) for keys, leaf in _leaves(space)}


def _feeds(inputs: list[Any], space: spaces.Space[Any]) -> list[_Feed]:
    leaves, feeds = _paths(space), []
    for one in inputs:
        path = "" if "" in leaves and len(inputs) == 1 else one.name.removeprefix(OBSERVATION)
        if path not in leaves:
            raise ValueError(
                f"its input {one.name!r} is no part of the observation space {space}. Name an input after "
                f"its key in a Dict, or start its name with {STATE_IN} if it is a recurrent state."
            )
        keys, leaf = leaves[path]
        sizes, dtype = one.shape[1:], _dtype(one)
        fits = len(sizes) == len(leaf.shape) and all(
            size == own or not isinstance(size, int) for size, own in zip(sizes, leaf.shape, strict=True)
        )
        if (one.shape and not fits) or (leaf.dtype.kind == "f" and dtype.kind != "f"):
            raise ValueError(
                f"its input {one.name!r} takes a batch of {dtype} with rows of the shape {tuple(sizes)}, "
                f"but the env gives {leaf.dtype} of the shape {leaf.shape}."
            )
        feeds.append(_Feed(one.name, keys, leaf.shape, dtype))
    return feeds


def _state_output(state_input: str) -> str:
    return STATE_OUT + state_input.removeprefix(STATE_IN)


def _ordered_outputs(session: Any, state_inputs: list[str], distribution: Distribution) -> list[str]:
    """The model's outputs, with the next state last and in the order of its inputs."""
    names = [one.name for one in session.get_outputs()]
    state = [_state_output(name) for name in state_inputs]
    if missing := [name for name in state if name not in names]:
        raise ValueError(f"it takes a recurrent state, but has no output {missing[0]!r}.")
    others = [name for name in names if name not in state]
    if len(others) < len(leading := LEADING_OUTPUTS[distribution]):
        raise ValueError(f"its first outputs must be {' and '.join(leading)}.")
    return others + state


def _takes_one_row(inputs: list[Any]) -> bool:
    """Many exporters fix the batch's size at that of their example."""
    fixed = {one.shape[0] for one in inputs if one.shape and isinstance(one.shape[0], int)}
    if fixed - {1}:
        raise ValueError(f"it takes only batches of {max(fixed)}. Export it with a dynamic first axis.")
    return bool(fixed)


def _dtype(value: Any) -> np.dtype[Any]:
    name = value.type.removeprefix("tensor(").removesuffix(")")
    return np.dtype(_NUMPY_NAMES.get(name, name))


def _zeros(value: Any) -> Array:
    if not value.shape or not all(isinstance(size, int) for size in value.shape[1:]):
        raise ValueError(f"its input {value.name!r} must have the batch first, and fixed sizes after that.")
    state = np.broadcast_to(np.zeros((), _dtype(value)), value.shape[1:])
    limits.check("The size of a recurrent state in bytes", state.nbytes, limits.MESSAGE_BYTES, "Shrink it.")
    return state


def load_session(data: bytes, name: str) -> Any:
    """An `onnxruntime.InferenceSession` for a client's model, which may compute and do nothing else."""
    with needed("onnx"):
        import onnx

        from farm_client.policies.onnx_graphs import open_session

        _check_allowed(onnx.load_from_string(data), name)
        return open_session(data)


def _check_allowed(model: Any, name: str) -> None:
    if names_files(model):
        raise NotAllowed(
            f"The policy {name!r} names external data, and a model may not read the farm's files. "
            "Save it with its weights inside."
        )
    own = {(function.domain, function.name) for function in model.functions}
    for node in find_all(model, "NodeProto"):
        operator = node.domain, node.op_type
        # The runtime prefers its own operator to a model's function of the same name.
        if node.domain not in _STANDARD_DOMAINS and (operator not in own or node.domain.startswith("com.")):
            raise NotAllowed(
                f"The policy {name!r} uses the custom operator {'.'.join(operator)!r}. "
                "Export it with ONNX's standard operators only."
            )
