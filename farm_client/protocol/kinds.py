"""The tags in a value's tree, and how the rarer kinds of value are taken apart and assembled."""

import functools
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.spaces import GraphInstance, Space

from farm_client.protocol import spaces
from farm_client.protocol.dtypes import read_dtype
from farm_client.protocol.errors import Untravelable
from farm_client.protocol.records import Named
from farm_client.protocol.text import printable

T = TypeVar("T")

(
    TUPLE, LIST, ARRAY, FLOAT64, INT64, SCALAR, DICT, ORDERED_DICT, SET, FROZENSET, BIG_INT, RAW_STR,
    COMPLEX, BYTEARRAY, OBJECTS, NAMED_TUPLE, GRAPH, DEQUE, RANGE, GENERATOR, SPACE, OPAQUE, SPEC, FLAT,
    NAMED,
) = range(25)  # fmt: skip

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_SPEC_FIELDS = (
    "id", "entry_point", "reward_threshold", "nondeterministic", "max_episode_steps", "order_enforce",
    "disable_env_checker", "kwargs", "vector_entry_point",
)  # fmt: skip


@dataclass(frozen=True)
class Opaque:
    """Stands in for a value in `info` whose type cannot be sent to the client.

    Attributes:
        type_name: The name of the value's class.
        text: The value's `repr`.
    """

    type_name: str
    text: str

    def __repr__(self) -> str:
        return f"<{printable(self.type_name)} left on the farm: {printable(self.text)}>"


def take_apart(value: Any) -> tuple[int, Iterable[Any]]:
    """The tag and the items of a rarer type. `ASSEMBLE` is the reverse."""
    match value:
        case np.str_():
            return SCALAR, ("U", str(value))
        case np.bytes_():
            return SCALAR, ("S", bytes(value))
        case np.generic():
            return SCALAR, ("0-d", np.asarray(value))
        case Named():
            return NAMED, (value.classes, dict(value))
        case dict():
            tag = ORDERED_DICT if isinstance(value, OrderedDict) else DICT
            return tag, [item for pair in value.items() for item in pair]
        case GraphInstance():
            return GRAPH, value
        case tuple() if hasattr(value, "_fields"):
            return NAMED_TUPLE, (type(value).__name__, tuple(value._fields), *value)
        case tuple() | list():
            return TUPLE if isinstance(value, tuple) else LIST, value
        case set() | frozenset():
            return SET if isinstance(value, set) else FROZENSET, value
        case complex():
            return COMPLEX, (value.real, value.imag)
        case bytearray():
            return BYTEARRAY, (bytes(value),)
        case deque():
            return DEQUE, (value.maxlen, *value)
        case range():
            return RANGE, (value.start, value.stop, value.step)
        case np.random.Generator() if type(value.bit_generator).__name__ in _BIT_GENERATORS:
            return GENERATOR, (value.bit_generator.state,)
        case Space():
            return SPACE, spaces.take_apart(value)
        case EnvSpec():
            wrappers = [(w.name, w.entry_point, w.kwargs) for w in value.additional_wrappers]
            kept = {name: getattr(value, name) for name in _SPEC_FIELDS}
            return SPEC, ({name: None if callable(v) else v for name, v in kept.items()}, wrappers)
        case Opaque():
            return OPAQUE, (value.type_name, value.text)
    raise Untravelable


def _a(kind: type[T], item: Any) -> T:
    """Checked, since constructors expand whatever they are given, such as a range of any length."""
    if type(item) is not kind:
        raise TypeError("an item of the wrong type")
    return item


def _scalar(form: str, data: Any) -> Any:
    if form == "U":
        return np.str_(str.__str__(data))
    if form == "S":
        return np.bytes_(_a(bytes, data))
    if form == "0-d":
        return _a(np.ndarray, data).reshape(())[()]
    if (dtype := read_dtype(_a(str, form))).kind not in "biufcm":
        raise ValueError("not a number")
    (scalar,) = np.frombuffer(data, dtype)
    return scalar


def _objects(shape: tuple[int, ...], *items: Any) -> np.ndarray[Any, Any]:
    return np.fromiter(items, object, len(items)).reshape(_a(tuple, shape))


@functools.lru_cache(256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return namedtuple(name, fields, rename=True)


def _generator(state: dict[str, Any]) -> np.random.Generator:
    name = state["bit_generator"]
    # numpy uses these positions as indices without checking them.
    position = state["state"]["pos"] if name == "MT19937" else state.get("buffer_pos", 0)
    if name not in _BIT_GENERATORS or not 0 <= position <= (624 if name == "MT19937" else 4):
        raise ValueError("unknown generator")
    bits = getattr(np.random, name)(0)
    if _outline(state) != _outline(bits.state):
        raise ValueError("not this generator's state")
    bits.state = state
    return np.random.Generator(bits)


def _outline(state: Any) -> Any:
    if type(state) is dict:
        return {key: _outline(item) for key, item in state.items()}
    return state.shape if type(state) is np.ndarray else type(state)


def _spec(kept: dict[str, Any], wrappers: list[Any]) -> EnvSpec:
    additional = tuple(WrapperSpec(*_a(tuple, wrapper)) for wrapper in _a(list, wrappers))
    return EnvSpec(**_a(dict, kept), additional_wrappers=additional)


ASSEMBLE: dict[int, Callable[..., Any]] = {
    SCALAR: _scalar,
    DICT: lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    ORDERED_DICT: lambda *items: OrderedDict(zip(items[::2], items[1::2], strict=True)),
    SET: lambda *items: set(items),
    FROZENSET: lambda *items: frozenset(items),
    BIG_INT: lambda digits: int(digits, 16),
    RAW_STR: lambda data: data.decode("utf-8", "surrogatepass"),
    COMPLEX: complex,
    BYTEARRAY: lambda data: bytearray(_a(bytes, data)),
    OBJECTS: _objects,
    NAMED_TUPLE: lambda name, fields, *items: _named_tuple(_a(str, name), _a(tuple, fields))(*items),
    GRAPH: GraphInstance,
    DEQUE: lambda maxlen, *items: deque(items, maxlen),
    RANGE: range,
    GENERATOR: _generator,
    SPACE: spaces.assemble,
    OPAQUE: lambda type_name, text: Opaque(_a(str, type_name), _a(str, text)),
    SPEC: _spec,
    NAMED: lambda classes, fields: Named(_a(tuple, classes), _a(dict, fields)),
}
