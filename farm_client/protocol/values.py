"""Python and numpy values as data, by their actual type.

A value becomes a *tree* (MessagePack) and a *blob* (the bytes of its large arrays, in order). None, bools,
floats, bytes, most ints and strs, and dicts with str keys stand for themselves. Everything else is a
list whose first item is a tag. A value, or a part of one, may also be in the form of flat.py.
"""

import contextlib
import functools
import math
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from farm_client.protocol import flat, limits, spaces
from farm_client.protocol.dtypes import describe_dtype, read_dtype
from farm_client.protocol.errors import FarmError, LimitExceeded, ProtocolError, Untravelable
from farm_client.protocol.flat import MARK, Pieces
from farm_client.protocol.flat import Buffer as Buffer
from farm_client.protocol.kinds import (
    ARRAY,
    ASSEMBLE,
    BIG_INT,
    FLAT,
    FLOAT64,
    INT64,
    LIST,
    OBJECTS,
    RAW_STR,
    SCALAR,
    SPACE,
    TUPLE,
    take_apart,
)
from farm_client.protocol.kinds import Opaque as Opaque
from farm_client.protocol.limits import NESTING
from farm_client.protocol.records import as_dict, like

_ITSELF = frozenset({type(None), bool, float, bytes})
_LEAVES = _ITSELF | {int, str}
_INLINE_BYTES = 4096  # smaller arrays lie in the tree
_LENGTH = struct.Struct("<I")
_write_tree = msgspec.msgpack.Encoder().encode
_read_tree = msgspec.msgpack.Decoder().decode
_skim_tree = msgspec.msgpack.Decoder(msgspec.Raw).decode


class Message(NamedTuple):
    tree: bytes
    blob: Buffer


Outgoing = Message | Pieces


def encode(value: Any, name: str = "value") -> Message:
    """A copy of `value`. `name` starts the path in the error for what cannot travel.

    If `name` is "action" or "actions", array-likes travel as arrays and records as dicts. Elsewhere that
    would silently turn a table, a model's weights or a config object into something else.
    """
    tree, blob = _encode(value, name)
    return Message(tree, b"".join(blob))


def lend(value: Any) -> Outgoing:
    """As `encode`, but neither a lone large array nor the `Pieces` of a flat part are copied.

    So they must stay as they are while the message lives.
    """
    tree, blob = _encode(value, "value")
    if len(blob) < 2:
        return Message(tree, blob[0] if blob else b"")
    return Pieces(tree, [bytes(piece) if type(piece) is memoryview else piece for piece in blob])


def _encode(value: Any, name: str) -> tuple[bytes, list[Any]]:
    blob: list[Any] = []
    try:
        tree = _write_tree(_pack(value, blob, 0))
    except Untravelable:
        if name in ("action", "actions") and travels(value := with_arrays(value, as_input=True)):
            return _encode(value, name)
        path, culprit = _find_untravelable(value, name)
        raise Untravelable(
            f"{path} has the type {type(culprit).__name__}, which cannot travel. "
            "Convert it to numbers, strings, numpy arrays or containers of those."
        ) from None
    if blob or len(tree) > limits.MESSAGE_BYTES:
        limits.check_message(len(tree) + sum(map(len, blob)))
    return tree, blob


def _copy_flat(tree: bytes, blob: Buffer) -> Any:
    layout = flat.read_layout(tree)
    if len(blob) != layout.size:
        raise ProtocolError("A flat value's length differs from its layout.")
    return layout.read(blob)


def decode(message: Message, read_flat: Callable[[bytes, Buffer], Any] = _copy_flat) -> Any:
    """A value that shares no memory with the message, unless `read_flat` leaves its flat parts there."""
    tree, blob = message
    if tree[:2] == MARK:
        return _copy_flat(tree, blob)
    try:
        _skim_tree(tree)  # proves that claimed lengths are real, before any list is allocated
        return _Reader(blob, read_flat).unpack(_read_tree(tree), 0)
    except FarmError:
        raise
    except RecursionError:
        raise limits.far_too_deep() from None
    except Exception as error:
        raise ProtocolError(f"A value on the wire is malformed ({type(error).__name__}).") from error


def dumps(value: Any) -> bytes:
    """One string of bytes, for a value that the peer keeps without looking inside."""
    tree, blob = encode(value)
    return b"".join((_LENGTH.pack(len(tree)), tree, blob))


def loads(data: bytes) -> Any:
    split = _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "little")
    return decode(Message(data[_LENGTH.size : split], data[split:]))


def copy_of(value: Any, depth: int = 0) -> Any:
    """A copy that an env cannot write into later. Records become dicts; what cannot travel stays as it is."""
    kind = type(value)
    if kind in _LEAVES or isinstance(value, np.number) or kind is np.bool_:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict and depth < 8:
        return {key: copy_of(item, depth + 1) for key, item in value.items()}
    if kind in (list, tuple) and depth < 8:
        return kind([copy_of(item, depth + 1) for item in value])
    if kind is OrderedDict and depth < 8:
        return OrderedDict(copy_of(dict(value), depth))
    if travels(value):
        return decode(encode(value))
    fields = as_dict(value)
    return value if fields is value else copy_of(fields, depth + 1)


def travels(value: Any) -> bool:
    try:
        _pack(value, [], 8)  # leaves room for the message around it
    except (Untravelable, LimitExceeded):
        return False
    return True


def with_arrays(value: Any, depth: int = 0, *, as_input: bool = False) -> Any:
    """`value` with an array for each tensor or other array-like, and a dict for each record.

    The arrays are copies, since a tensor shares its memory with the array that it gives.
    `as_input` is that of `records.as_dict`.
    """
    if type(value) in _LEAVES or depth > NESTING or travels(value):
        return value
    convert = functools.partial(with_arrays, depth=depth + 1, as_input=as_input)
    if isinstance(value, dict):
        return like(value, {key: convert(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        members = [convert(item) for item in value]
        if isinstance(value, list):
            return members
        return value._make(members) if hasattr(value, "_make") else tuple(members)
    if type(value) is np.ndarray and value.dtype.kind == "O":
        return np.fromiter((convert(item) for item in value.flat), object).reshape(value.shape)
    if isinstance(value, np.ndarray):
        return value  # a masked array would lose its mask
    if not hasattr(type(value), "__array__"):
        fields = as_dict(value, as_input=as_input)
        return _as_numbers(value) if fields is value else convert(fields)
    if hasattr(value, "detach") and hasattr(value, "cpu"):  # torch refuses with a gradient, or on a GPU
        value = value.detach().cpu()
    return np.asarray(value).copy()


def _as_numbers(value: Any) -> Any:
    """An image, a buffer or a sequence as the array that numpy reads it as. Anything else as it is."""
    if not hasattr(value, "keys"):  # numpy would take the keys
        with contextlib.suppress(Exception):
            if (array := np.array(value)).dtype.kind in "biufc" and array.ndim:
                return array
    return value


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
    if kind is Pieces:
        blob += value.pieces
        return msgspec.Raw(value.tree)
    for base, convert in _SUBCLASSES:
        if isinstance(value, base) and not isinstance(value, np.generic | np.ma.MaskedArray):
            return _pack(convert(value), blob, depth)
    return _pack_items(*take_apart(value), blob, depth)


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
        return [ARRAY, describe_dtype(dtype), array.shape, array.tobytes()]
    blob.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return [ARRAY, describe_dtype(dtype), array.shape, None]


class _Reader:
    __slots__ = ("blob", "implied", "offset", "read_flat")

    def __init__(self, blob: Buffer, read_flat: Callable[[bytes, Buffer], Any]) -> None:
        self.blob, self.read_flat = blob, read_flat
        self.offset = self.implied = 0

    def unpack(self, node: Any, depth: int) -> Any:
        kind = type(node)
        if kind is list:
            tag = node[0]
            if tag == ARRAY:
                return self.array(read_dtype(node[1]), node[2], node[3])
            if tag == FLOAT64:
                return np.float64(float.__float__(node[1]))
            if tag == INT64:
                return np.int64(int.__int__(node[1]))
            if tag == FLAT:
                return self.flat_part(_write_tree(node))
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
        if tag == LIST:
            return items
        if tag == SPACE:
            self.imply(spaces.implied_items(*items))
        return ASSEMBLE[tag](*items)

    def flat_part(self, tree: bytes) -> Any:
        start, self.offset = self.offset, self.offset + flat.read_layout(tree).size
        if self.offset > len(self.blob):
            raise ValueError("too few bytes")
        return self.read_flat(tree, self.blob[start : self.offset])

    def imply(self, count: int) -> None:
        self.implied += count
        what = "The number of items that a value implies without carrying them"
        limits.check(what, self.implied, limits.IMPLIED_ITEMS, "Use a smaller space or shape.")

    def array(self, dtype: np.dtype[Any], shape: list[int], inline: bytes | None) -> np.ndarray[Any, Any]:
        if type(shape) is not list or len(shape) > NESTING or (shape and min(shape) < 0):
            raise ValueError("impossible shape")
        size = math.prod(shape) * dtype.itemsize
        data = inline if inline is not None else self.blob[self.offset : self.offset + size]
        if size != len(data):
            limits.check("An array's size in bytes", size, len(data), "It cannot exceed the bytes sent.")
            raise ValueError("spare bytes")
        if not size:  # iterating over it would still yield each of its empty rows
            self.imply(math.prod(shape[: shape.index(0)]) * (shape[0] > 0))
        elif inline is None:
            self.offset += size
        return np.ndarray(shape, dtype, data).copy()
