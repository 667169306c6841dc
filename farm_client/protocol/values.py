"""Python and numpy values as data, by their actual type.

A value becomes a *tree* (MessagePack) and a *blob* (the bytes of its large arrays, in order). None, bools,
floats, bytes, most ints and strs, and dicts with str keys stand for themselves. Everything else is a
list whose first item is a tag.
"""

from __future__ import annotations

import functools
import math
import re
import struct
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.spaces import GraphInstance, Space

from farm_client.protocol import limits, spaces
from farm_client.protocol.errors import FarmError, LimitExceeded, ProtocolError, Untravelable
from farm_client.protocol.limits import NESTING

Buffer = bytes | bytearray | memoryview

(
    TUPLE, LIST, ARRAY, FLOAT64, INT64, SCALAR, DICT, ORDERED_DICT, SET, FROZENSET, BIG_INT, RAW_STR,
    COMPLEX, BYTEARRAY, OBJECTS, NAMED_TUPLE, GRAPH, DEQUE, RANGE, GENERATOR, SPACE, OPAQUE, SPEC,
) = range(23)  # fmt: skip

_ITSELF = frozenset({type(None), bool, float, bytes})
_LEAVES = _ITSELF | {int, str}
_DTYPE = re.compile(r"[<>|][biufcSUVmM][1-9]\d{0,8}(\[\d{0,9}[a-zA-Z]{1,2}\])?")
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_SPEC_FIELDS = (
    "id", "entry_point", "reward_threshold", "nondeterministic", "max_episode_steps", "order_enforce",
    "disable_env_checker", "kwargs", "vector_entry_point",
)  # fmt: skip
_INLINE_BYTES = 4096  # smaller arrays lie in the tree
_LENGTH = struct.Struct("<I")
_write_tree = msgspec.msgpack.Encoder().encode
_read_tree = msgspec.msgpack.Decoder().decode
_skim_tree = msgspec.msgpack.Decoder(msgspec.Raw).decode


class Message(NamedTuple):
    tree: Buffer
    blob: Buffer


@dataclass(frozen=True)
class Opaque:
    """Stands in an info dict for a value that could not travel."""

    type_name: str
    text: str

    def __repr__(self) -> str:
        return f"<{self.type_name} left on the farm: {self.text}>"


def encode(value: Any, name: str = "value", *, borrow: bool = False) -> Message:
    """A snapshot of `value`. `name` starts the path in the error for what cannot travel.

    With `borrow`, a lone large array is not copied, so it must stay as it is while the message lives.
    """
    blob: list[Any] = []
    try:
        tree = _write_tree(_pack(value, blob, 0))
    except Untravelable:
        path, culprit = _find_untravelable(value, name)
        raise Untravelable(
            f"{path} has the type {type(culprit).__name__}, which cannot travel. "
            "Convert it to numbers, strings, numpy arrays or containers of those."
        ) from None
    if not blob and len(tree) <= limits.MESSAGE_BYTES:
        return Message(tree, b"")
    limits.check_message(len(tree) + sum(map(len, blob)))
    return Message(tree, blob[0] if borrow and len(blob) == 1 else b"".join(blob))


def decode(message: Message) -> Any:
    """A value that shares no memory with the message."""
    try:
        _skim_tree(message.tree)  # proves that claimed lengths are real, before any list is allocated
        return _Reader(message.blob).unpack(_read_tree(message.tree), 0)
    except FarmError:
        raise
    except RecursionError:
        raise LimitExceeded(f"The nesting of a value is far past the limit of {NESTING}.") from None
    except Exception as error:
        raise ProtocolError(f"A value on the wire is malformed ({type(error).__name__}).") from error


def dumps(value: Any) -> bytes:
    """One string of bytes, for a value that the peer keeps without looking inside."""
    tree, blob = encode(value)
    return b"".join((_LENGTH.pack(len(tree)), tree, blob))


def loads(data: bytes) -> Any:
    split = _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "little")
    return decode(Message(data[_LENGTH.size : split], data[split:]))


def travels(value: Any) -> bool:
    try:
        _pack(value, [], 8)  # leaves room for the message around it
    except (Untravelable, LimitExceeded):
        return False
    return True


def with_stand_ins(value: Any, path: str, report: Callable[[str, Opaque], None], depth: int = 0) -> Any:
    """`value` with an `Opaque` in place of each part that cannot travel."""
    if travels(value):
        return value
    if depth < 8 and isinstance(value, dict) and travels(list(value)):
        kind = OrderedDict if isinstance(value, OrderedDict) else dict
        return kind((k, with_stand_ins(v, f"{path}[{k!r}]", report, depth + 1)) for k, v in value.items())
    if depth < 8 and type(value) in (list, tuple):
        return type(value)(with_stand_ins(item, path, report, depth + 1) for item in value)
    try:
        text = repr(value)[:1000]
    except Exception:
        text = object.__repr__(value)
    stand_in = Opaque(type(value).__name__, text)
    report(path, stand_in)
    return stand_in


def _find_untravelable(value: Any, path: str) -> tuple[str, Any]:
    children: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict | list | tuple) and path.count("[") < NESTING:
        children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        if not travels(child):
            return _find_untravelable(child, f"{path}[{key!r}]")
    return path, value


def _pack(value: Any, blob: list[Any], depth: int) -> Any:
    kind = type(value)
    if kind is np.ndarray:
        return _pack_array(value, blob, depth)
    if kind is tuple:
        return _pack_items(TUPLE, value, blob, depth)
    if kind is int:
        return value if -(1 << 63) <= value < 1 << 64 else [BIG_INT, hex(value)]
    if kind is dict and all(type(key) is str and key.isascii() for key in value):
        if depth >= NESTING:
            limits.check_nesting(depth + 1)
        return {key: _pack(item, blob, depth + 1) for key, item in value.items()} if value else value
    if kind is list:
        return _pack_items(LIST, value, blob, depth)
    if kind is np.float64:
        return [FLOAT64, float(value)]
    if kind is np.int64:
        return [INT64, int(value)]
    if kind in _ITSELF:
        return value
    if kind is str:
        return value if value.isprintable() else [RAW_STR, value.encode("utf-8", "surrogatepass")]
    if isinstance(value, np.number | np.bool_):
        return [SCALAR, value.dtype.str, value.tobytes()]
    for base, convert in _SUBCLASSES:
        if isinstance(value, base) and not isinstance(value, np.generic | np.ma.MaskedArray):
            return _pack(convert(value), blob, depth)
    return _pack_items(*_take_apart(value), blob, depth)


# The peer may lack a subclass (an IntEnum, np.matrix), so it travels as its base.
_SUBCLASSES: list[tuple[type, Callable[[Any], Any]]] = [
    (int, int.__int__),
    (float, float.__float__),
    (str, str.__str__),
    (np.ndarray, np.asarray),
]


def _pack_items(tag: int, items: Iterable[Any], blob: list[Any], depth: int) -> list[Any]:
    depth += 1
    if depth > NESTING:
        limits.check_nesting(depth)
    node: list[Any] = [tag]
    for item in items:
        node.append(item if type(item) in _ITSELF else _pack(item, blob, depth))
    return node


def _pack_array(array: np.ndarray[Any, Any], blob: list[Any], depth: int) -> list[Any]:
    dtype = array.dtype
    if dtype.kind == "O":
        return _pack_items(OBJECTS, (array.shape, *array.flat), blob, depth)
    if dtype.hasobject or not dtype.itemsize:
        raise Untravelable
    if array.nbytes < _INLINE_BYTES:
        return [ARRAY, _describe_dtype(dtype), array.shape, array.tobytes()]
    blob.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return [ARRAY, _describe_dtype(dtype), array.shape, None]


def _take_apart(value: Any) -> tuple[int, Iterable[Any]]:
    """The tag and the items of a rarer type. `_ASSEMBLE` is the reverse."""
    match value:
        case np.str_():
            return SCALAR, ("U", str(value))
        case np.bytes_():
            return SCALAR, ("S", bytes(value))
        case np.generic():
            return SCALAR, ("0-d", np.asarray(value))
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


class _Reader:
    __slots__ = ("blob", "offset")

    def __init__(self, blob: Buffer) -> None:
        self.blob = blob
        self.offset = 0

    def unpack(self, node: Any, depth: int) -> Any:
        kind = type(node)
        if kind is list:
            tag = node[0]
            if tag == ARRAY:
                return self.array(_read_dtype(node[1]), node[2], node[3])
            if tag == FLOAT64:
                return np.float64(float.__float__(node[1]))
            if tag == INT64:
                return np.int64(int.__int__(node[1]))
        elif kind is not dict:
            if kind not in _LEAVES:
                raise ValueError("MessagePack extensions are not part of the protocol")
            return node
        depth += 1
        if depth > NESTING + 1:  # a scalar's tag counts here, and not when it is packed
            limits.check_nesting(depth)
        if kind is dict:
            return {key: self.unpack(item, depth) for key, item in node.items()} if node else node
        items = []
        for item in node[1:]:
            items.append(item if type(item) in _LEAVES else self.unpack(item, depth))
        if tag == TUPLE:
            return tuple(items)
        return items if tag == LIST else _ASSEMBLE[tag](*items)

    def array(self, dtype: np.dtype[Any], shape: list[int], inline: bytes | None) -> np.ndarray[Any, Any]:
        if type(shape) is not list or len(shape) > NESTING or (shape and min(shape) < 0):
            raise ValueError("impossible shape")
        size = math.prod(shape) * dtype.itemsize
        data = inline if inline is not None else self.blob[self.offset : self.offset + size]
        if size != len(data):
            limits.check("An array's size in bytes", size, len(data), "It cannot exceed the bytes sent.")
            raise ValueError("spare bytes")
        if inline is None:
            self.offset += size
        return np.ndarray(shape, dtype, data).copy()


@functools.lru_cache(256)
def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype is not None:
        return {"base": _describe_dtype(dtype.base), "shape": dtype.shape}
    if dtype.fields is None or dtype.names is None:
        return dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": dtype.names,
        "formats": [_describe_dtype(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }


def _read_dtype(node: Any) -> np.dtype[Any]:
    if type(node) is str:
        return _simple_dtype(node)
    dtype: np.dtype[Any]
    if "base" in node:
        dtype = np.dtype((_read_dtype(node["base"]), tuple(node["shape"])))
    else:
        layout: Any = {key: node[key] for key in ("names", "offsets", "itemsize")}
        dtype = np.dtype(layout | {"formats": [_read_dtype(item) for item in node["formats"]]})
    if dtype.itemsize <= 0:
        raise ValueError("empty dtype")
    return dtype


@functools.lru_cache(256)
def _simple_dtype(text: str) -> np.dtype[Any]:
    if not _DTYPE.fullmatch(text):  # above all no "O": it would read pointers from the wire
        raise ValueError("unknown dtype")
    return np.dtype(text)


def _scalar(form: str, data: Any) -> Any:
    if form == "U":
        return np.str_(str.__str__(data))
    if form == "S":
        return np.bytes_(b"" + data)
    if form == "0-d":
        return data[()]
    (scalar,) = np.frombuffer(data, _simple_dtype(form))
    return scalar


def _objects(shape: tuple[int, ...], *items: Any) -> np.ndarray[Any, Any]:
    return np.fromiter(items, object, len(items)).reshape(shape)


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
    bits.state = state
    return np.random.Generator(bits)


_ASSEMBLE: dict[int, Callable[..., Any]] = {
    SCALAR: _scalar,
    DICT: lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    ORDERED_DICT: lambda *items: OrderedDict(zip(items[::2], items[1::2], strict=True)),
    SET: lambda *items: set(items),
    FROZENSET: lambda *items: frozenset(items),
    BIG_INT: lambda digits: int(digits, 16),
    RAW_STR: lambda data: data.decode("utf-8", "surrogatepass"),
    COMPLEX: complex,
    BYTEARRAY: lambda data: bytearray(b"" + data),
    OBJECTS: _objects,
    NAMED_TUPLE: lambda name, fields, *items: _named_tuple(str.__str__(name), () + fields)(*items),  # noqa: RUF005
    GRAPH: GraphInstance,
    DEQUE: lambda maxlen, *items: deque(items, maxlen),
    RANGE: range,
    GENERATOR: _generator,
    SPACE: spaces.assemble,
    OPAQUE: Opaque,
    SPEC: lambda kept, wrappers: EnvSpec(
        **kept, additional_wrappers=tuple(WrapperSpec(*w) for w in wrappers)
    ),
}
