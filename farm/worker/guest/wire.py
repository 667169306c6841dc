"""The messages between a worker and its guest, for both ends. Pickles would not cross from numpy 2 to 1.

A message is a line with a mark and two lengths, a JSON tree, the bytes of its arrays, and the mark again.
In the tree None, bools, ints, finite floats, strs and dicts with str keys stand for themselves. Anything
else is a list whose first item is a tag.
"""

from __future__ import annotations

import collections
import functools
import io
import json
import math
import struct
from typing import IO, Any, Callable

import numpy as np

MARK = b"\0envfarm\0"
_MOST_BYTES, _LONGEST_RANGE = 1 << 31, 1 << 20
_ITSELF = frozenset({type(None), bool, int, str})
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_SEQUENCES = (tuple, list, set, frozenset)
_write_tree = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

GENERATOR: Any = getattr(np.random, "Generator", ())  # from numpy 1.17 on
# The types that travel. The other end may lack a subclass, so that arrives as its base.
PLAIN = (
    *_ITSELF, *_SEQUENCES, float, complex, bytes, bytearray, dict, range, collections.deque, np.generic,
    np.ndarray, np.dtype, GENERATOR,
)  # fmt: skip


class Malformed(Exception):
    pass


class Described:
    """An object that cannot travel, by its class's name and some facts about it."""

    def __init__(self, name: str, facts: Any) -> None:
        self.name, self.facts = name, facts


def dumps(value: Any, convert: Callable[[Any], Any]) -> bytes:
    """`convert` gives what is to travel in place of an object of any other type."""
    blob: list[bytes] = []
    tree = _write_tree(_pack(value, blob, convert)).encode()
    return b"".join((MARK, b"%d %d\n" % (len(tree), sum(map(len, blob))), tree, *blob, MARK))


def _pack(value: Any, blob: list[bytes], convert: Callable[[Any], Any]) -> Any:
    kind = type(value)
    if kind in _ITSELF or (kind is float and math.isfinite(value)):
        return value
    if kind is np.float64 and math.isfinite(value):  # this and the next are only quicker
        return ["float64", float(value)]
    if kind is tuple or kind is list:
        return [kind.__name__, *[_pack(item, blob, convert) for item in value]]
    if kind is dict and all(type(key) is str for key in value):
        return {key: _pack(item, blob, convert) for key, item in value.items()}
    if kind is np.ndarray or isinstance(value, np.generic):
        array = np.asarray(value)
        if not array.dtype.hasobject and not isinstance(value, (str, bytes)):
            blob.append(array.tobytes())
            form = array.dtype.str if array.dtype.names is None else _pack(array.dtype, blob, convert)
            return ["array", form, array.shape if kind is np.ndarray else None]
    return [_pack(item, blob, convert) for item in _take_apart(value, convert)]


def _take_apart(value: Any, convert: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The tag and the items. `_ASSEMBLE` is the reverse."""
    if isinstance(value, _SEQUENCES):
        if hasattr(value, "_fields"):
            return ("namedtuple", type(value).__name__, value._fields, *value)
        return (next(kind for kind in _SEQUENCES if isinstance(value, kind)).__name__, *value)
    if isinstance(value, dict):
        tag = "OrderedDict" if isinstance(value, collections.OrderedDict) else "dict"
        return (tag, *[item for pair in value.items() for item in pair])
    if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
        if type(value) is not np.ndarray:
            return "same", np.asarray(value)
        if value.dtype.kind == "O":
            return ("objects", value.shape, *value.flat)
    elif isinstance(value, (bytes, bytearray)):
        return type(value).__name__ if type(value) in (bytearray, np.bytes_) else "bytes", _as_array(value)
    elif isinstance(value, str):
        return "str_" if type(value) is np.str_ else "same", "".join(value)
    elif isinstance(value, float):
        return "float", struct.pack("<d", value).hex()  # JSON would lose a NaN's sign
    elif isinstance(value, int):
        return "same", int(value)
    elif isinstance(value, complex):
        return "complex", value.real, value.imag
    elif isinstance(value, range):
        return "range", value.start, value.stop, value.step
    elif isinstance(value, collections.deque):
        return ("deque", value.maxlen, *value)
    elif isinstance(value, np.dtype):
        return "dtype", np.lib.format.dtype_to_descr(value)
    elif isinstance(value, GENERATOR):
        return "Generator", value.bit_generator.state
    elif isinstance(value, Described):
        return "described", value.name, value.facts
    return "same", convert(value)


def _as_array(data: bytes | bytearray) -> Any:
    return np.frombuffer(data, np.uint8) if data else np.zeros(0, np.uint8)


def read(file: IO[bytes], stray: Callable[[bytes], object], revive: Callable[[str, Any], Any]) -> Any:
    """The next message. `stray` gets what others have printed before it, and `revive` each `Described`.

    Raises `EOFError` or `Malformed`.
    """
    mark = b""
    while not mark:
        line = file.readline()
        if not line:
            raise EOFError
        printed, mark, lengths = line.partition(MARK)
        if printed:
            stray(printed)
    try:
        split, rest = map(int, lengths.split())
        if min(split, rest) < 0 or split + rest > _MOST_BYTES:
            raise ValueError("impossible lengths")
        data = file.read(split + rest + len(MARK))
        if len(data) < split + rest + len(MARK):
            raise EOFError
        if not data.endswith(MARK):
            raise ValueError("something else has written into it")
        blob = io.BytesIO(data)
        value = _unpack(json.loads(blob.read(split)), blob, revive)
        if blob.tell() != split + rest:
            raise ValueError("its arrays do not match its bytes")
        return value
    except EOFError:
        raise
    except Exception as error:
        raise Malformed(f"{type(error).__name__}: {error}"[:200]) from error


def _unpack(node: Any, blob: io.BytesIO, revive: Callable[[str, Any], Any]) -> Any:
    if type(node) is dict:
        return {key: _unpack(item, blob, revive) for key, item in node.items()}
    if type(node) is not list:
        return node
    if node[0] == "array":
        _, form, shape = node
        dtype = np.dtype(form if type(form) is str else _unpack(form, blob, revive))
        size = functools.reduce(int.__mul__, shape or (), dtype.itemsize)
        if dtype.hasobject or not dtype.itemsize or size < 0:
            raise ValueError("impossible array")
        array = np.ndarray(shape or (), dtype, blob.read(size)).copy()
        return array[()] if shape is None else array
    items = [_unpack(item, blob, revive) if type(item) in (list, dict) else item for item in node[1:]]
    return revive(*items) if node[0] == "described" else _ASSEMBLE[node[0]](*items)


def _objects(shape: tuple[int, ...], *items: Any) -> Any:
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


@functools.lru_cache(256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def _range(*bounds: int) -> range:
    if len(range(*bounds)) > _LONGEST_RANGE:  # whatever holds it might expand it
        raise ValueError("too long a range")
    return range(*bounds)


def _generator(state: dict[str, Any]) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError("unknown generator")
    bits = getattr(np.random, state["bit_generator"])(0)
    bits.state = state
    return np.random.Generator(bits)


_ASSEMBLE: dict[str, Callable[..., Any]] = {
    "same": lambda value: value,
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "namedtuple": lambda name, fields, *items: _named_tuple(name, fields)(*items),
    "dict": lambda *items: dict(zip(items[::2], items[1::2])),
    "OrderedDict": lambda *items: collections.OrderedDict(zip(items[::2], items[1::2])),
    "objects": _objects,
    "bytes": lambda array: array.tobytes(),
    "bytearray": lambda array: bytearray(array.tobytes()),
    "bytes_": lambda array: np.bytes_(array.tobytes()),
    "str_": np.str_,
    "float": lambda digits: struct.unpack("<d", bytes.fromhex(digits))[0],
    "float64": lambda value: np.float64(float(value)),
    "complex": complex,
    "range": _range,
    "deque": lambda maxlen, *items: collections.deque(items, maxlen),
    "dtype": lambda descr: np.lib.format.descr_to_dtype(descr),
    "Generator": _generator,
}
