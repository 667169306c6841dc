"""Keeps an exported graph true to a torch module that goes on changing.

At each use the module runs on a few rows. That gives its present weights, and shows whether it still makes
the calls that were exported. The graph must then give the same outputs, and again on rows of the rollout.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from farm_client.policies import onnx_graphs, torch_export
from farm_client.policies.models import WEIGHT, Model, Weights
from farm_client.policies.torch_export import Run, Signature, map_batch, record
from farm_client.policies.torch_mirror import Unfit
from farm_client.policies.torch_tape import Changed, Tape, Tensors, on_cpu
from farm_client.protocol.policies import STATE_IN, STATE_OUT, Distribution, digest

Array = np.ndarray[Any, Any]

_ROWS, _LARGE_ROWS, _LARGE = 61, 5, 1024  # fewer if an observation has more numbers than that, as images do
_OLDEST_TORCH = "2.8"
_KEPT_EXPORTS = 4  # a flag may switch back and forth
_RELATIVE, _ABSOLUTE = 1e-3, 1e-4
_ROUNDING, _TRIALS = 1e-5, 24

_session = functools.lru_cache(16)(onnx_graphs.open_session)


@dataclasses.dataclass
class _Export:
    graph: bytes
    digest: str
    used: set[str]
    signature: Signature
    tape: Tape  # of `batch`, and then of one row of it
    batch: Tensors  # recent observations
    initial_state: Weights
    module: Any  # only if the tape cannot be replayed

    def model(self, name: str, run: Run, names: dict[int, str]) -> Model:
        """`names` are those of the module's own tensors, by id."""
        recorder = run.recorder
        order = [names.get(id(tensor), f"%{number}") for number, tensor in enumerate(recorder.originals)]
        inputs = {key: own for number, own in enumerate(order) if (key := f"{WEIGHT}{number}") in self.used}
        weights = dict(zip(order, recorder.weights, strict=True))
        check = functools.partial(self._check, name, order)
        return Model(self.graph, self.digest, inputs, weights, (), self.initial_state, check=check)

    def compare(
        self, model: Model, weights: list[Array], batches: list[Tensors], outputs: list[Tensors]
    ) -> None:
        """Raises unless the graph gives `outputs`, apart from rounding."""
        session, feed, spreads = _session(self.graph), model.feed(), None
        for number, (batch, expected) in enumerate(zip(batches, outputs, strict=True)):
            results = session.run(list(expected), feed | {name: one.numpy() for name, one in batch.items()})
            for (name, tensor), result in zip(expected.items(), results, strict=True):
                if result.size != tensor.numel():
                    raise Unfit(_DIFFERS.format(name, f"the shape {result.shape}", tuple(tensor.shape)))
                wanted = tensor.numpy().reshape(result.shape)  # `squeeze()` takes a lone row's axis too
                if _near(result, tensor) or not _differing(result, wanted, 0).any():
                    continue
                spreads = spreads or self._spreads(weights, batches, outputs)
                wrong = _differing(result, wanted, spreads[number][name].reshape(result.shape))
                if wrong.any():
                    label = name.partition(".")[2] or name
                    raise Unfit(_DIFFERS.format(label, result[wrong][0], wanted[wrong][0]))

    def _spreads(
        self, weights: list[Array], batches: list[Tensors], outputs: list[Tensors]
    ) -> list[dict[str, Array]]:
        """How far rounding alone moves each output: far at a near tie of `argmax`, or in log(1 - tanh²)."""
        spreads = [{name: np.zeros(one.shape) for name, one in own.items()} for own in outputs]
        exact = None
        for seed in range(_TRIALS):
            with contextlib.suppress(RuntimeError, IndexError):  # a float was an index, or it uses vmap
                exact = exact or self.tape.replay(batches, weights)
                noisy = self.tape.replay(batches, weights, _ROUNDING, seed)
                for spread, before, after in zip(spreads, exact, noisy, strict=True):
                    for name, own in spread.items():
                        np.fmax(own, (after[name].double() - before[name].double()).abs().numpy(), out=own)
        return spreads

    def _check(self, name: str, order: list[str], model: Model, rollout: Any, envs: list[int]) -> None:
        """With the model's weights, since the module has gone on learning, or never had them."""
        if not (rows := _rows_to_check(rollout, envs, len(next(iter(self.batch.values()))))):
            return
        seen: dict[str, Array] = {}
        map_batch(seen.__setitem__, rollout.observations)
        batch = {
            key: torch.from_numpy(seen[key][rows]).to(old.dtype) if key in seen else old
            for key, old in self.batch.items()
        }
        if any(batch[key].shape != old.shape for key, old in self.batch.items()):
            return
        # A final observation may hold NaN, where torch and ONNX need not agree. Its action is ignored.
        for nan in [tensor.isnan() for tensor in batch.values() if tensor.isnan().any()]:
            rows_with_nan = nan.reshape(len(nan), -1).any(1)
            for key, old in self.batch.items():
                batch[key][rows_with_nan] = old[rows_with_nan]
        weights, batches = [model.weights[key] for key in order], _with_one_row(batch)
        with _explained(name, "it fails on observations of this rollout"):
            if self.tape.replayable:
                self.compare(model, weights, batches, self.tape.replay(batches, weights))
            else:  # the weights that the graph does not use are numbers that the module computes
                given = {at: one for at, one in enumerate(weights) if f"{WEIGHT}{at}" in self.used}
                with contextlib.suppress(Changed):  # it is another module by now, which its next use checks
                    run = record(self.module, self.signature, batches, self.tape, given)
                    self.compare(model, run.recorder.weights, batches, run.outputs)
        self.batch = batch


_DIFFERS = (
    "for {}, its ONNX graph gives {} where the module gives {}. Its forward must not depend on the size of "
    "the batch or on an earlier call. If it does not, ONNX computes one of its operations differently: write "
    "that in another way, or make it a function: Policy(function)."
)


class TorchModel:
    def __init__(self, module: Any, example: Any, distribution: Distribution, state: Any, name: str) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"from_torch needs a torch.nn.Module, not a {type(module).__name__}.")
        if torch.__version__ < _OLDEST_TORCH:
            remedy = f'pip install "torch>={_OLDEST_TORCH}"'
            raise ImportError(f"from_torch needs a newer torch than {torch.__version__}. Run: {remedy}")
        self._module, self._distribution, self._state, self._name = module, distribution, state, name
        self._example = map_batch(
            lambda _, one: on_cpu(one).clone() if torch.is_tensor(one) else np.array(one), example
        )
        self._exports: list[_Export] = []  # the last used first
        self._export_count = 0
        self.current()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_exports": []}

    def current(self, *, named: bool = False) -> Model:
        """The module as it is now. With `named`, its weights have the names that `with_weights` takes."""
        tensors = _tensors(self._module) if named else {}
        names = {id(tensor): key for key, tensor in tensors.items()}
        rows = "recent observations" if self._exports else "its example, a batch of observations"
        with _explained(self._name, f"it fails on {rows}"):
            export, batches, run = self._run()
            model = export.model(self._name, run, names)
            export.compare(model, run.recorder.weights, batches, run.outputs)
        if not named:
            return model
        listed = tensors | self._module.state_dict(keep_vars=True)
        return dataclasses.replace(
            model,
            weights={key: on_cpu(tensors[key]).numpy().copy() for key in names.values()} | model.weights,
            parameters=tuple(names[id(tensor)] for tensor in self._module.parameters()),
            aliases={key: names[id(tensor)] for key, tensor in listed.items() if id(tensor) in names},
        )

    def _run(self) -> tuple[_Export, list[Tensors], Run]:
        changes = []
        for export in self._exports:
            batches = _with_one_row(export.batch)
            try:
                run = record(self._module, export.signature, batches, export.tape)
            except Changed as change:
                changes.append(change)
            else:
                self._exports = [export, *(other for other in self._exports if other is not export)]
                return export, batches, run
        export, batches, run = self._export()
        self._exports = [export, *self._exports][:_KEPT_EXPORTS]
        self._export_count += 1
        if self._export_count == 4 and changes:
            warnings.warn(
                f"The policy {self._name!r} keeps being exported again, which takes seconds. It now calls "
                f"{changes[0]}. Keep a number that changes in a tensor, and compute with it in torch.",
                stacklevel=2,
            )
        return export, batches, run

    def _export(self) -> tuple[_Export, list[Tensors], Run]:
        module, (signature, batch, first) = self._module, self._try_out()
        initial = {name: one[0].numpy() for name, one in batch.items() if name.startswith(STATE_IN)}
        for name in initial:  # every other row gets a state that is not the initial one
            batch[name] = batch[name].clone()
            batch[name][::2] = first.outputs[0][name.replace(STATE_IN, STATE_OUT)][::2]
        # An example of zeros hides much, though the module may fail on these others.
        other = {name: one + 1 if one.is_floating_point() else one for name, one in batch.items()}
        remembers, batches = torch_export.remembers(module, signature, batch, other), _with_one_row(batch)
        with contextlib.suppress(Exception):
            remembers = remembers or torch_export.remembers(module, signature, other, batch)
        if remembers:
            raise Unfit(
                "its outputs depend on its earlier calls, and on the farm no call changes the module. Pass "
                "what it must remember as state=, and update a normaliser or a counter only in training."
            )
        graph, used = torch_export.export(module, signature, batch, first)
        with _explained(None, "it fails on a batch of one row, as a worker may give it"):
            lone, run = record(module, signature, batches[1:]), record(module, signature, batches)
        if lone.recorder.tape.outline() != first.recorder.tape.outline():
            raise Unfit(
                "it computes something else for a batch of one row. Do not branch on the batch's size."
            )
        with _explained(None, "ONNX Runtime cannot load its graph"):
            _session(graph)
        tape = run.recorder.tape
        kept = None if tape.replayable else module
        return _Export(graph, digest(graph), used, signature, tape, batch, initial, kept), batches, run

    def _try_out(self) -> tuple[Signature, Tensors, Run]:
        """Runs the module on the example as a batch, or else as one observation."""
        examples = self._example, map_batch(lambda _, one: one[None], self._example)
        states = [self._state]
        if self._state is not None:  # `state=0` may be meant for floats
            states.append(map_batch(lambda _, one: one.astype(float), self._state))
        errors: list[Exception] = []
        for example, state in itertools.product(examples, states):
            try:
                signature, inputs = torch_export.inputs_of(self._module, example, state, self._distribution)
                count = _LARGE_ROWS if sum(one[0].numel() for one in inputs.values()) > _LARGE else _ROWS
                batch = {name: one[torch.arange(count) % len(one)] for name, one in inputs.items()}
                return signature, batch, record(self._module, signature, [batch])
            except Unfit:
                raise
            except Exception as error:
                errors.append(error)
        raise errors[0]


@contextlib.contextmanager
def _explained(name: str | None, failure: str) -> Iterator[None]:
    """Without a name, it leaves naming the policy to an outer one."""
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    except Exception as error:
        unfit = isinstance(error, Unfit)
        cause = str(error) if unfit else f"{failure}: {error}"
        made = (
            Unfit(cause)
            if name is None
            else ValueError(f"The policy {name!r} cannot run on the farm: {cause}")
        )
        raise made from (error.__cause__ if unfit else error)


def _with_one_row(batch: Tensors) -> list[Tensors]:
    return [batch, {name: tensor[:1] for name, tensor in batch.items()}]


def _near(result: Array, wanted: torch.Tensor) -> bool:
    """The usual case, which is quick to tell."""
    if not wanted.is_floating_point() or not result.size:
        return False
    return torch.dist(torch.from_numpy(result).view(wanted.shape), wanted, torch.inf).item() <= _ABSOLUTE


def _differing(result: Array, wanted: Array, spread: Any) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        size, gap = np.abs(wanted, dtype=np.float64), np.abs(np.subtract(result, wanted, dtype=np.float64))
        tolerance = 4 * spread + (_RELATIVE * size + _ABSOLUTE if wanted.dtype.kind == "f" else 0)
        same = ((gap <= tolerance) & (gap < np.inf)) | (result == wanted)
    return np.asarray(~(same | ((result != result) & (wanted != wanted))))


def _rows_to_check(rollout: Any, envs: list[int], count: int) -> tuple[Array, Array] | None:
    """The steps and envs of `count` rows: where an output or an observation is at an extreme, and others."""
    steps, own = np.nonzero(np.arange(len(rollout))[:, None] < rollout.lengths[envs])
    if not len(steps):
        return None
    index, arrays, extremes, rows = (steps, np.array(envs)[own]), list(rollout.extras.values()), [], []
    flat = steps * len(rollout.lengths) + index[1]
    arrays.sort(key=lambda array: np.isfinite(array).all())  # an infinite extra always gets its row
    map_batch(lambda _, array: arrays.append(array), (rollout.actions, rollout.observations))
    for array in arrays:
        if array.dtype.kind == "f" and 0 < array[0, 0].size <= _LARGE:
            table = array.reshape(array.shape[0] * array.shape[1], -1)
            columns = np.ascontiguousarray((table if len(table) == len(flat) else table.take(flat, 0)).T)
            low, high = columns.argmin(1), columns.argmax(1)
            each = np.arange(len(columns))
            extremes += [int(low[columns[each, low].argmin()]), int(high[columns[each, high].argmax()])]
            rows += low[:count].tolist() + high[:count].tolist()
    chosen = [*dict.fromkeys(extremes + rows)][: count - count // 4]
    chosen += np.linspace(0, len(steps) - 1, count - len(chosen), dtype=int).tolist()
    return index[0][chosen], index[1][chosen]


def _tensors(module: torch.nn.Module) -> Tensors:
    """Parameters, buffers, and tensors in plain attributes, where a normaliser may keep its statistics."""
    found: Tensors = dict(module.named_parameters())
    found.update(module.named_buffers())
    for prefix, member in module.named_modules():
        for key, value in vars(member).items():
            if type(value) is torch.Tensor:
                found[f"{prefix}.{key}" if prefix else key] = value
    return found
