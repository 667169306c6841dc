"""Exports a torch module as an ONNX graph that takes the module's weights as inputs."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnxscript  # noqa: F401  (torch would miss it only in mid-export, and bury that in a long error)
import torch

from farm_client.launch import onnx_graphs
from farm_client.launch.models import WEIGHT, Model, Weights
from farm_client.protocol.policies import (
    EXTRA,
    LEADING_OUTPUTS,
    OBSERVATION,
    STATE_IN,
    STATE_OUT,
    Distribution,
    named_outputs,
    state_arrays,
    without_state,
)

Tensors = dict[str, torch.Tensor]

_ROWS = 2  # torch takes a dimension of size 1 for a fixed one


def export(module: Any, example: Any, distribution: Distribution, state: Any, name: str) -> Model:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch needs a torch.nn.Module, not a {type(module).__name__}.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # in case the exporter imports ONNX Runtime
    flat, outputs = _try_out(_cpu_copy(module), example, distribution, state, name)
    try:
        with _quietly():
            proto = _to_onnx(flat, outputs)
    except Exception as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ValueError(
            f"The policy {name!r} cannot be exported to ONNX: {cause}\nIts forward must take a batch of any "
            "size (write x.shape[0], not len(x)), and must not branch on a tensor's values or leave torch. "
            "Otherwise make it a function: Policy(function)."
        ) from error
    parameters = [key for key, _ in module.named_parameters()]
    model = onnx_graphs.finish(proto, functools.partial(_weights, module), parameters, name)
    initial = {key: tensor[0].numpy() for key, tensor in flat.state.items()}
    names = {id(tensor): key for key, tensor in _tensors(module).items()}
    listed = module.state_dict(keep_vars=True)
    aliases = {key: names[id(tensor)] for key, tensor in listed.items() if id(tensor) in names}
    return dataclasses.replace(model, initial_state=initial, aliases=aliases)


def _to_onnx(flat: _FlatModule, outputs: list[str]) -> Any:
    rows = {0: torch.export.Dim("rows")}
    shapes = tuple(None if key.startswith(WEIGHT) else rows for key in flat.examples)
    # In two stages: left to itself, torch.onnx would fix the batch's size where it cannot keep it free.
    traced = torch.export.export(flat.eval(), tuple(flat.examples.values()), dynamic_shapes=(shapes,))
    program = torch.onnx.export(traced, input_names=list(flat.examples), output_names=outputs, verbose=False)
    assert program is not None
    return program.model_proto


def _try_out(
    module: torch.nn.Module, example: Any, distribution: Distribution, state: Any, name: str
) -> tuple[_FlatModule, list[str]]:
    """Runs the module on the example as a batch, or else as one observation. Gives the outputs' names."""
    as_one_row = _map(lambda _, one: (one if torch.is_tensor(one) else np.asarray(one))[None], example)
    errors = []
    for batch in (example, as_one_row):
        try:
            flat = _FlatModule(module, batch, distribution, state)
            with torch.no_grad():
                return flat, list(flat.run(*flat.examples.values()))
        except Exception as error:
            errors.append(error)
    raise ValueError(
        f"The policy {name!r} fails on its example, a batch of observations: {errors[0]}"
    ) from errors[0]


class _FlatModule(torch.nn.Module):
    """The user's module as a function from flat tensors to flat tensors, which is all that ONNX has."""

    def __init__(self, module: torch.nn.Module, example: Any, distribution: Distribution, state: Any) -> None:
        super().__init__()
        # In a partial, since the exporter would store a submodule's weights in the graph.
        self._call = functools.partial(torch.func.functional_call, module)
        self._distribution, self._state_is_tuple = distribution, isinstance(state, tuple)
        floats = next((one.dtype for one in module.parameters() if one.is_floating_point()), torch.float32)
        observations: Tensors = {}

        def declare(path: str, value: Any) -> str:
            observations[path] = _tensor(value, floats)[[0] * _ROWS]
            return path

        self._input_names = _map(declare, example)
        arrays = [] if state is None else state_arrays(state)
        self.state = {
            f"{STATE_IN}_{index}": torch.stack([_tensor(array, floats)] * _ROWS)
            for index, array in enumerate(arrays)
        }
        weights = {WEIGHT + key: tensor.detach().clone() for key, tensor in _tensors(module).items()}
        self.examples = observations | self.state | weights
        self._names = list(self.examples)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.run(*inputs).values())

    def run(self, *inputs: torch.Tensor) -> Tensors:
        given = dict(zip(self._names, inputs, strict=True))
        weights = {key.removeprefix(WEIGHT): given[key] for key in given if key.startswith(WEIGHT)}
        observations = _map(lambda _, path: given[path], self._input_names)
        if state := tuple(given[key] for key in self.state):
            result = self._call(weights, (observations, state if self._state_is_tuple else state[0]))
            result, next_state = without_state(result)
            if [one.shape for one in next_state] != (shapes := [one.shape for one in state]):
                raise ValueError(f"its next state must have the shapes {[tuple(one) for one in shapes]}.")
        else:
            result, next_state = self._call(weights, (observations,)), []
        leading, further = named_outputs(result, self._distribution)
        outputs = {
            f"policy.{k}": v for k, v in zip(LEADING_OUTPUTS[self._distribution], leading, strict=True)
        }
        outputs |= {EXTRA + key: value for key, value in further.items()}
        outputs |= {f"{STATE_OUT}_{index}": value for index, value in enumerate(next_state)}
        for value in outputs.values():
            if not isinstance(value, torch.Tensor):
                raise ValueError(f"it must return tensors, and one output is a {type(value).__name__}.")
        # A value has one name in ONNX, so an input or another output cannot serve as an output.
        return {key: value.clone() for key, value in outputs.items()}


def _map(function: Callable[[str, Any], Any], batch: Any, path: str = OBSERVATION) -> Any:
    """Applies `function` to the name and the value of each array in a batch of observations."""
    if isinstance(batch, Mapping):
        return {key: _map(function, item, f"{path}{key}.") for key, item in batch.items()}
    if isinstance(batch, tuple):
        return tuple(_map(function, item, f"{path}{index}.") for index, item in enumerate(batch))
    return function(path.removesuffix("."), batch)


def _tensor(value: Any, floats: torch.dtype) -> torch.Tensor:
    """Envs often give float64, which a float32 module cannot take. A tensor is as its user wants it."""
    if isinstance(value, torch.Tensor):
        return _on_cpu(value)
    tensor = torch.from_numpy(np.array(value))
    return tensor.to(floats) if tensor.is_floating_point() else tensor


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _tensors(module: torch.nn.Module) -> Tensors:
    """Parameters, buffers, and tensors in plain attributes, where a normaliser may keep its statistics."""
    found: Tensors = dict(module.named_parameters())
    found.update(module.named_buffers())
    for prefix, member in module.named_modules():
        for key, value in vars(member).items():
            if type(value) is torch.Tensor:
                found[f"{prefix}.{key}" if prefix else key] = value
    return found


def _weights(module: torch.nn.Module) -> Weights:
    return {key: _on_cpu(tensor).numpy() for key, tensor in _tensors(module).items()}


def _cpu_copy(module: torch.nn.Module) -> torch.nn.Module:
    """In eval mode. The user's module keeps its device and mode, and its GPU holds no second copy."""
    copies: dict[int, Any] = {}
    for tensor in _tensors(module).values():
        own = _on_cpu(tensor).clone()
        copies[id(tensor)] = torch.nn.Parameter(own, False) if isinstance(tensor, torch.nn.Parameter) else own
    return copy.deepcopy(module, copies).eval()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of packages that a policy does not need."""
    log = logging.getLogger("torch.onnx")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        log.setLevel(level)
