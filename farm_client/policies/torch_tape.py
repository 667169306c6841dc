"""Records the torch calls that a module makes, and the values that enter them from outside.

Those values are its weights, wherever they lie: in a parameter, a helper object, a global, a numpy array or a
Python float. While the calls stay the same, the exported graph needs only the new weights.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from farm_client.policies.torch_mirror import Unfit
from farm_client.policies.torch_rewrites import REWRITES

Tensors = dict[str, torch.Tensor]
Given = dict[int, np.ndarray[Any, Any]]  # weights to use in place of the module's, by their number

_ARITHMETIC = "add sub mul div truediv true_divide multiply divide subtract pow lt le gt ge"
# In these, a tensor with no dimensions does what a Python number does.
_TAKE_FLOATS = {
    form.format(name)
    for name in _ARITHMETIC.split()
    for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
}
_TAKE_FLOATS |= {"where", "masked_fill", "masked_fill_"}
_TAKE_BOUNDS = {f"{name}{end}" for name in ("clamp", "clip", "clamp_min", "clamp_max") for end in ("", "_")}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_NESTED = {tuple, list, dict}
_FLOATS = (float, np.floating, torch.SymFloat)
_OTHER_TENSORS = "it reads other tensors during the export than when it runs."
_SYMBOLS = (torch.SymInt, torch.SymFloat)


class Changed(BaseException):
    """The module makes another call than it did. It passes through the user's `except Exception`."""


@dataclasses.dataclass(frozen=True)
class _Value:
    number: int

    def __repr__(self) -> str:
        return f"%{self.number}"


class _Call(NamedTuple):
    function: Any  # or "input", "weight" or "output"
    text: str  # of the arguments. Unlike them, it tells 1 from 1.0, and NaN equals NaN
    arguments: Any

    def __str__(self) -> str:
        return f"{getattr(self.function, '__name__', self.function)}{self.text:.200}"


@dataclasses.dataclass
class Tape:
    calls: list[_Call] = dataclasses.field(default_factory=list)
    draws: bool = False  # from torch's generator, though perhaps for nothing that it returns
    replayable: bool = True  # no number has left torch, to return as an argument

    @functools.cached_property
    def below_python(self) -> bool:
        """Whether it needs `own_generator`, which also shows what C code such as `Tensor(x)` calls."""
        return self.draws or any(isinstance(call.function, torch._ops.OpOverload) for call in self.calls)

    def outline(self) -> list[Any]:
        """What may not depend on the size of the batch."""
        return [call.function for call in self.calls if _name(call.function) not in _QUERIES]

    def replay(
        self, batches: Sequence[Tensors], weights: Sequence[Any], noise: float = 0, seed: int = 0
    ) -> list[Tensors]:
        """The outputs for other inputs and weights. `noise` is a relative error to add to each tensor."""
        inputs = (tensor.clone() for batch in batches for tensor in batch.values())
        given = {"input": inputs, "weight": (torch.from_numpy(w.copy()) for w in weights)}
        values: list[torch.Tensor] = []
        outputs: list[Tensors] = []
        generator = torch.Generator().manual_seed(seed) if noise else None

        def keep(value: torch.Tensor) -> None:
            if noise and value.dim() and value.is_floating_point() and not _shares_memory(value, values):
                value.mul_(torch.empty_like(value).uniform_(1 - noise, 1 + noise, generator=generator))
            values.append(value)

        with torch.no_grad(), own_generator(self.draws):
            for function, _, arguments in self.calls:
                if function in given:
                    keep(next(given[function]))
                    continue
                args, kwargs = _map(lambda one: values[one.number] if type(one) is _Value else one, arguments)
                if function == "output":
                    if not outputs or args[0] in outputs[-1]:
                        outputs.append({})
                    outputs[-1][args[0]] = args[1].clone()
                    continue
                for result in _tensors_in(function(*args, **kwargs)):
                    keep(result)
        return outputs


_QUERIES = {"__get__", "dim", "size", "ndimension", "numel", "__len__"}


class _Weights(TorchFunctionMode):
    """Replaces each weight at its first use. Like every mode, it holds for its own thread only."""

    def __init__(self) -> None:
        super().__init__()
        # By id: the object, which stays alive so that the id is its own, and what calls get in its place.
        self._known: dict[int, tuple[Any, torch.Tensor]] = {}

    def _weight(self, value: Any) -> Any:
        raise NotImplementedError

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def _own(self, tensor: torch.Tensor, original: Any = None) -> torch.Tensor:
        key = tensor if original is None else original
        self._known[id(key)] = self._known[id(tensor)] = key, tensor
        return tensor

    def _replaced(self, value: Any) -> Any:
        if known := self._known.get(id(value)):
            return known[1]
        if isinstance(value, torch.Tensor):
            return self._own(self._weight(value), value)
        return self._own(self._weight(torch.tensor(value))) if type(value) is np.ndarray else value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name(function), kwargs or {}
        if name == "_is_all_true":  # torch.distributions validates its arguments, and a graph cannot raise
            return True
        if isinstance(function, torch._ops.HigherOrderOperator):
            raise Unfit(f"it calls torch's {name}, whose functions cannot be checked. Use torch.where.")
        if function in _FROM_DATA and args and not isinstance(args[0], torch.Tensor):
            if not any(isinstance(one, (torch.Tensor, *_SYMBOLS)) for one in _leaves(args[0])):
                return self._own(self._weight(function(*args, **kwargs)))
            if not _tensors_in(args[0]):
                self._weight(None)
        args, kwargs = _map(self._replaced, (args, kwargs))
        if name in _TAKE_FLOATS or name in _TAKE_BOUNDS:
            args, kwargs = self._with_floats_replaced(name, args, kwargs)
        return self._call(function, args, kwargs)

    def _with_floats_replaced(self, name: str, args: Any, kwargs: Any) -> Any:
        dtypes = {one.dtype for one in _tensors_in((args, kwargs)) if one.is_floating_point()}
        # The bounds of `clamp` are both tensors, or neither.
        if len(dtypes) > 1 or (name in _TAKE_BOUNDS and not dtypes):
            return args, kwargs
        dtype = next(iter(dtypes), None)
        kinds = (*_FLOATS, int, np.integer, torch.SymInt) if dtype and "pow" not in name else _FLOATS

        def replaced(value: Any) -> Any:
            if not isinstance(value, kinds):
                return value
            if isinstance(value, _SYMBOLS):  # the graph computes it, and skips the weight that it was
                self._weight(None)
                return value
            return self._own(self._weight(torch.scalar_tensor(float(value), dtype=dtype)))

        return tuple(map(replaced, args)), {k: v if k == "alpha" else replaced(v) for k, v in kwargs.items()}


class Recorder(_Weights):
    """The module gets copies of its weights. So it cannot change them, and no other thread changes these."""

    def __init__(self, expected: Tape | None = None, given: Given | None = None) -> None:
        super().__init__()
        self._given = given or {}
        self.tape = Tape()
        self.weights: list[np.ndarray[Any, Any]] = []
        self.originals: list[torch.Tensor] = []  # of the weights
        self._expected, self._values, self._count = expected, dict[int, _Value](), 0

    def input(self, tensor: torch.Tensor) -> torch.Tensor:
        self._add("input", ())
        return self._numbered(self._own(tensor.clone()))

    def output(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        own: torch.Tensor = self._replaced(tensor)
        self._add("output", ((name, self._values[id(own)]), {}))
        return own.clone()

    def advance_counters(self, factor: int) -> None:
        """Moves each single number that the calls have changed in place `factor` times as far."""
        for original, array in zip(self.originals, self.weights, strict=True):
            if array.size == 1 and array.dtype.kind != "b" and id(original) in self._known:
                own = self._known[id(original)][1]
                own += (factor * (own - torch.from_numpy(array))).nan_to_num(0)

    def finish(self, *, draws: bool) -> None:
        if self._expected is not None and len(self.tape.calls) < len(self._expected.calls):
            raise Changed(f"nothing in place of {self._expected.calls[len(self.tape.calls)]}")
        self.tape.draws = draws

    def _weight(self, value: Any) -> Any:
        if value is None:
            return None
        own = on_cpu(value).clone()
        self._add("weight", (own.dtype, *own.shape))
        if (given := self._given.get(len(self.weights))) is not None:
            own = torch.from_numpy(given.copy())
        self.weights.append(own.numpy().copy())
        self.originals.append(value)
        return self._numbered(own)

    def _replaced(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and _functorch.is_batchedtensor(value):  # one row, inside `vmap`
            self.tape.replayable = False
            return value if id(value) in self._values else self._numbered(self._own(value))
        return super()._replaced(value)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._add(function, _map(lambda one: self._values.get(id(one), one), (args, kwargs)))
        result = function(*args, **kwargs)
        for tensor in _tensors_in(result):
            self._numbered(self._own(tensor))
            if _functorch.is_batchedtensor(tensor):
                self._numbered(self._own(_functorch.get_unwrapped(tensor)))
        if _name(function) in ("item", "tolist", "__float__"):
            self.tape.replayable = False
        return result

    def _numbered(self, tensor: torch.Tensor) -> torch.Tensor:
        self._values[id(tensor)] = _Value(self._count)
        self._count += 1
        return tensor

    def _add(self, function: Any, arguments: Any) -> None:
        calls, call = self.tape.calls, _Call(function, repr(arguments), arguments)
        if self._expected is not None:
            expected = self._expected.calls[min(len(calls), len(self._expected.calls) - 1)]
            if len(calls) == len(self._expected.calls) or expected[:2] != call[:2]:
                raise Changed(f"{call} in place of {expected}")
        calls.append(call)


class Tracer(_Weights):
    """While the module is exported, its weights are inputs of the graph, in the order of their recording."""

    def __init__(self, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._weights = iter(weights)
        for tensor in inputs:
            self._own(tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(
            frame.f_code.co_name == "__torch_dispatch__" for frame, _ in traceback.walk_stack(sys._getframe())
        ):
            return super().__torch_function__(function, types, args, kwargs)
        # The exporter's own work on a call that no mode sees, such as `from_numpy(array)` or `Tensor(x)`.
        derived = any(id(tensor) in self._known for tensor in _tensors_in(args))
        return self._call(function, args, kwargs or {}) if derived else function(*args, **kwargs or {})

    def finish(self) -> None:
        if next(self._weights, None) is not None:
            raise ValueError(_OTHER_TENSORS)

    def _weight(self, value: Any) -> Any:
        weight = next(self._weights, None)
        if weight is None or (value is not None and weight.shape != value.shape):
            raise ValueError(_OTHER_TENSORS)
        return weight.clone()

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        result = REWRITES.get(_name(function), function)(*args, **kwargs)
        for tensor in _tensors_in(result):
            self._own(tensor)
        return result


class _OwnGenerator(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws: list[str] = []
        self._generator = torch.Generator()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator is torch.ops.aten.lift_fresh.default:  # of `from_numpy`, which gives a weight
            return args[0]
        if not draws(operator, args, kwargs):
            return operator(*args, **kwargs)
        self.draws.append(operator.__name__)
        args = [None if isinstance(one, torch.Generator) else one for one in args]
        try:
            return operator.overloadpacket(*args, **kwargs | {"generator": self._generator})
        except RuntimeError:  # it takes no generator, or fails. What it draws is refused if it is used
            kwargs = {key: "meta" if key == "device" else value for key, value in kwargs.items()}
            return torch.zeros_like(operator(*_map(_on_meta, args), **kwargs), device="cpu")


@contextlib.contextmanager
def own_generator(needed: bool = True) -> Iterator[list[str]]:
    """Keeps this thread from drawing from the user's generator. Gives a list of the operators that draw."""
    if not needed:
        yield []
        return
    with _OwnGenerator() as mode:
        yield mode.draws


def draws(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    given = {one.name: one.default_value for one in operator._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    return all(given.get(switch, 1) != 0 for switch in ("train", "training", "dropout", "dropout_p", "p"))


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _on_meta(value: Any) -> Any:
    return value.to("meta") if isinstance(value, torch.Tensor) else value


def _shares_memory(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return tensor.untyped_storage().data_ptr() in {one.untyped_storage().data_ptr() for one in others}


def _name(function: Any) -> str:
    return getattr(function, "__name__", "")


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if (kind := type(value)) is dict:
        return value and {key: _map(function, item) for key, item in value.items()}
    if kind is tuple or kind is list:
        return kind([_map(function, one) if type(one) in _NESTED else function(one) for one in value])
    return function(value)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple | list | dict):
        return [
            leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item)
        ]
    return [value]


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor)]
