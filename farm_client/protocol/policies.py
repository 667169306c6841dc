"""How a policy travels: a small recipe, and the large parts that it names by their digests."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

Digest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
Distribution = Literal["categorical", "greedy", "normal", "clipped_normal", "squashed_normal"] | None

# What a policy returns first. Anything after that is a further output.
LEADING_OUTPUTS: dict[Distribution, tuple[str, ...]] = {
    None: ("actions",),
    "categorical": ("logits",),
    "greedy": ("values",),
    "normal": ("mean", "log_std"),
    "clipped_normal": ("mean", "log_std"),
    "squashed_normal": ("mean", "log_std"),
}
MASKABLE = ("categorical", "greedy")  # their output has a number for each action, and -inf rules it out
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Finite = tuple[Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)], ...]

# Prefixes of the names in an ONNX model. The first two are optional: they keep a user's names apart
# from each other and from the exporter's.
OBSERVATION, EXTRA = "obs.", "extra."
STATE_IN, STATE_OUT = "state_in", "state_out"


class PolicyRecipe(Struct, frozen=True):
    name: Annotated[str, msgspec.Meta(max_length=200)]  # for error messages
    kind: Literal["function", "onnx"]
    model: Digest  # a pickle of the function and its initial state, or an ONNX model
    weights: Digest | None = None  # arrays for that model's inputs, by name
    distribution: Distribution = None
    python: str | None = None  # the minor version that made the pickle
    deterministic: bool = False  # the action is the distribution's mode, with no epsilon or noise
    mask: str | None = None  # the key of an action mask in the info
    epsilon: _Share | None = None  # the probability of a uniform action
    noise: tuple[_Finite, _Finite, _Share] | None = None  # its std and mean, flattened, and its theta

    @property
    def digests(self) -> tuple[str, ...]:
        return (self.model,) if self.weights is None else (self.model, self.weights)


def digest(part: bytes) -> str:
    return hashlib.sha256(part).hexdigest()


def named_outputs(result: Any, distribution: Distribution) -> tuple[list[Any], dict[str, Any]]:
    """What a function or a module returned, as the leading outputs and the further ones by name."""
    outputs, leading = list(_flatten(result)), LEADING_OUTPUTS[distribution]
    if len(outputs) < len(leading):
        raise ValueError(f"it must return {' and '.join(leading)}.")
    further: dict[str, Any] = {}
    for position, (name, value) in enumerate(outputs[len(leading) :], len(leading)):
        name = name or ("value" if position == len(leading) else f"output_{position}")
        if name in further:
            raise ValueError(f"two of its outputs are named {name!r}.")
        further[name] = value
    return [value for _, value in outputs[: len(leading)]], further


def without_state(result: Any) -> tuple[Any, list[Any]]:
    """What a recurrent policy returned, as its outputs and the arrays of its next state."""
    if not isinstance(result, tuple) or len(result) < 2:
        raise ValueError("a recurrent policy must return a tuple that ends with its next state.")
    *outputs, state = result
    return outputs[0] if len(outputs) == 1 else tuple(outputs), state_arrays(state)


def state_arrays(state: Any) -> list[Any]:
    return list(state) if isinstance(state, tuple) else [state]


def _flatten(result: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        for key, item in result.items():
            yield from _flatten(item, f"{name}.{key}" if name else str(key))
    elif isinstance(result, tuple) and not name:
        for item in result:
            yield from _flatten(item)
    elif result is not None:
        yield name, result


def find_all(message: Any, kind: str) -> Iterator[Any]:
    """Every message of a kind, such as "NodeProto", at any depth: in subgraphs, functions and attributes."""
    if message.DESCRIPTOR.name == kind:
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not hasattr(value, "DESCRIPTOR"):  # a repeated field
            for item in value:
                yield from find_all(item, kind)
        elif message.HasField(field.name):
            yield from find_all(value, kind)


def names_files(model: Any) -> bool:
    """Whether any tensor's data is said to lie outside the model."""
    return any(tensor.data_location or tensor.external_data for tensor in find_all(model, "TensorProto"))
