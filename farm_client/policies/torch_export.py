"""Exports a torch module as an ONNX graph that takes the module's weights as inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnxscript  # noqa: F401  (torch would miss it only in mid-export, and bury that in a long error)
import torch

from farm_client.policies import onnx_graphs
from farm_client.policies.models import DRAWS, WEIGHT
from farm_client.policies.torch_mirror import Mirror, Unfit
from farm_client.policies.torch_tape import (
    Given,
    Recorder,
    Tape,
    Tensors,
    Tracer,
    draws,
    on_cpu,
    own_generator,
)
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

_exporting = threading.Lock()  # the exporter keeps its state in globals


@dataclasses.dataclass(frozen=True)
class Signature:
    """The user's module as a function from flat tensors to flat tensors, which is all that ONNX has."""

    observations: Any  # shaped like a batch, with the name of each input in place of its array
    state: Any  # likewise, or None
    distribution: Distribution

    def call(self, module: Callable[..., Any], inputs: Tensors) -> Tensors:
        observations = map_batch(lambda _, name: inputs[name], self.observations)
        if self.state is None:
            result, next_state = module(observations), list[Any]()
        else:
            before = [inputs[name] for name in state_arrays(self.state)]
            shapes = [one.shape for one in before]
            state = map_batch(lambda _, name: inputs[name], self.state)
            result, next_state = without_state(module(observations, state))
            if [getattr(one, "shape", None) for one in next_state] != shapes:
                raise ValueError(f"its next state must have the shapes {[tuple(one) for one in shapes]}.")
            if any(
                new.is_floating_point() > old.is_floating_point()
                for old, new in zip(before, next_state, strict=True)
            ):
                raise ValueError("its next state holds floats, so its initial state must too.")
        leading, further = named_outputs(result, self.distribution)
        outputs = {f"policy.{k}": v for k, v in zip(LEADING_OUTPUTS[self.distribution], leading, strict=True)}
        outputs |= {EXTRA + key: value for key, value in further.items()}
        outputs |= {f"{STATE_OUT}_{index}": value for index, value in enumerate(next_state)}
        for value in outputs.values():
            if not isinstance(value, torch.Tensor):
                raise ValueError(f"it must return tensors, and one output is a {type(value).__name__}.")
        return outputs


@dataclasses.dataclass(frozen=True)
class Run:
    recorder: Recorder
    outputs: list[Tensors]  # for each batch


def record(
    module: Any,
    signature: Signature,
    batches: Sequence[Tensors],
    expected: Tape | None = None,
    given: Given | None = None,
) -> Run:
    """Runs the module as it is now on each batch in turn. Raises `Changed` at an unexpected call."""
    recorder, mirror, outputs = Recorder(expected, given), Mirror(), []

    def run(*arguments: Any) -> Any:
        with recorder:
            return mirror.call(module, *arguments)

    with torch.no_grad(), own_generator(expected is None or expected.below_python) as drawn:
        for batch in batches:
            result = signature.call(run, {name: recorder.input(tensor) for name, tensor in batch.items()})
            outputs.append({name: recorder.output(name, tensor) for name, tensor in result.items()})
    recorder.finish(draws=bool(drawn))
    return Run(recorder, outputs)


def remembers(module: Any, signature: Signature, batch: Tensors, other: Tensors) -> bool:
    """Whether the outputs for `batch` change once the module has seen `other`, or far into an episode."""
    recorder, mirror = Recorder(), Mirror()

    def run(inputs: Tensors) -> list[torch.Tensor]:
        inputs = {name: recorder.input(tensor) for name, tensor in inputs.items()}
        with torch.no_grad(), own_generator(), recorder:  # samples repeat, and are the export's to refuse
            return [
                one.clone() for one in signature.call(functools.partial(mirror.call, module), inputs).values()
            ]

    first = run(batch)
    with contextlib.suppress(Exception):  # it need not hold valid observations
        run(other)
    for call in range(5):
        if call == 3:
            mirror.advance_counters(10**6)
            recorder.advance_counters(10**6)
        for before, now in zip(first, run(batch), strict=True):
            if before.shape != now.shape or not torch.allclose(before, now, 1e-6, 1e-7, equal_nan=True):
                return True
    return False


def inputs_of(module: Any, example: Any, state: Any, distribution: Distribution) -> tuple[Signature, Tensors]:
    """The state has one row."""
    floats = next(
        (on_cpu(one).dtype for one in module.parameters() if one.is_floating_point()), torch.float32
    )
    inputs: Tensors = {}

    def declare(name: str, value: Any) -> str:
        inputs[name] = _tensor(value, floats)
        return name

    observations = map_batch(declare, example)
    arrays = [] if state is None else state_arrays(state)
    names = tuple(declare(f"{STATE_IN}_{index}", array[None]) for index, array in enumerate(arrays))
    return Signature(
        observations, names if isinstance(state, tuple) else next(iter(names), None), distribution
    ), inputs


def export(module: Any, signature: Signature, batch: Tensors, run: Run) -> tuple[bytes, set[str]]:
    """`run` is the module's on `batch`. Returns the graph, and the names that it uses."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # in case the exporter imports ONNX Runtime
    weights = {f"{WEIGHT}{n}": torch.tensor(array) for n, array in enumerate(run.recorder.weights)}
    examples = {name: tensor.clone() for name, tensor in batch.items()} | weights

    class Flat(torch.nn.Module):
        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            # Explained here already, since torch would print the whole graph beside its own error.
            with _export_explained():
                with Tracer(inputs[: len(batch)], inputs[len(batch) :]) as tracer:
                    given = {name: tensor.clone() for name, tensor in zip(batch, inputs, strict=False)}
                    outputs = signature.call(functools.partial(Mirror().call, module), given)
                    # A value has one name in ONNX, so an input or another output cannot serve as an output.
                    results = tuple(value.clone() for value in outputs.values())
                tracer.finish()
                return results

    rows = {0: torch.export.Dim("rows")}
    shapes = tuple(rows if name in batch else None for name in examples)
    with (
        _exporting,
        _without_side_effects(),
        _export_explained(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        # In two stages, since torch.onnx would fix the batch's size where it cannot keep it free.
        traced = torch.export.export(Flat().eval(), tuple(examples.values()), dynamic_shapes=(shapes,))
        if run.recorder.tape.draws:
            _refuse_draws(traced)
        names = list(run.outputs[0])
        program = torch.onnx.export(traced, input_names=list(examples), output_names=names, verbose=False)
    assert program is not None
    return onnx_graphs.finish(program.model_proto)


@contextlib.contextmanager
def _export_explained() -> Iterator[None]:
    try:
        yield
    except Unfit:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise Unfit(
            f"it cannot be exported to ONNX: {cause}\nIts forward must take a batch of any size (write "
            "x.shape[0], not len(x)), and must not branch on that size or on a tensor's values, or leave "
            "torch. Otherwise make it a function: Policy(function)."
        ) from error


def _refuse_draws(traced: Any) -> None:
    """A sample that no output depends on does no harm. The ONNX graph is no guide: it omits dropout."""
    needed = set()
    for node in reversed(traced.run_decompositions({}).graph.nodes):
        if node.op == "output" or node in needed:
            needed.update(node.all_input_nodes)
            if draws(node.target, node.args, node.kwargs):
                raise Unfit(DRAWS.format(node.target.overloadpacket.__name__))


def map_batch(function: Callable[[str, Any], Any], batch: Any, path: str = OBSERVATION) -> Any:
    """Applies `function` to the name and the value of each array in a batch of observations."""
    if isinstance(batch, Mapping):
        return {key: map_batch(function, item, f"{path}{key}.") for key, item in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map_batch(function, item, f"{path}{index}.") for index, item in enumerate(batch))
    return function(path.removesuffix("."), batch)


def _tensor(value: Any, floats: torch.dtype) -> torch.Tensor:
    """Envs often give float64, which a float32 module cannot take. A tensor is as its user wants it."""
    if isinstance(value, torch.Tensor):
        return on_cpu(value)
    tensor = torch.from_numpy(np.array(value))
    return tensor.to(floats) if tensor.is_floating_point() else tensor


@contextlib.contextmanager
def _limited(owner: Any, name: str, *, to_this_thread: bool) -> Iterator[None]:
    """For a while a function works only in this thread, or only in the others. Elsewhere it returns False."""
    function, thread = getattr(owner, name), threading.get_ident()
    setattr(
        owner, name, lambda *a, **k: (threading.get_ident() == thread) == to_this_thread and function(*a, **k)
    )
    try:
        yield
    finally:
        setattr(owner, name, function)


@contextlib.contextmanager
def _without_side_effects() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # The exporter warns of its own deprecations, and of packages that a policy does not need.
        for log in map(logging.getLogger, ("torch.onnx", "torch.fx.experimental.symbolic_shapes")):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # It draws nothing, yet rewinds the generators, so that a thread that trains would repeat its draws.
        for owner in (torch.random, torch.cuda):
            stack.enter_context(_limited(owner, "set_rng_state", to_this_thread=False))
        # These read globals, and would send that thread's optimizer down the exporter's paths.
        for name in ("is_compiling", "is_exporting"):
            stack.enter_context(_limited(torch.compiler, name, to_this_thread=True))
        yield
