"""Values as docs/internals/protocol.md describes them. Nothing here comes from the product."""

import io
import math
import struct
from collections import OrderedDict
from dataclasses import dataclass

import msgspec
import numpy as np

FLAT = b"\x92\x17"
_PYTHONS = {"bool": "|b1", "int": "<i8", "float": "<f8"}


@dataclass
class Tagged:
    """A value of a kind that this client has no class for."""

    tag: int
    items: list


@dataclass
class Tree:
    """A part of a tree that is sent just as it is written."""

    node: object


def encode(value):
    """The tree and the blob. Arrays of 1 KiB and more go in the blob."""
    blob = io.BytesIO()
    return msgspec.msgpack.encode(_pack(value, blob)), blob.getvalue()


def decode(tree, blob=b""):
    return _unpack(msgspec.msgpack.decode(tree), io.BytesIO(blob))


def as_bytes(value):
    """The form of a recipe."""
    tree, blob = encode(value)
    return struct.pack("<I", len(tree)) + tree + blob


def flat_request(array, order="C", *, batch=False):
    """An action, or with `batch` the actions of all envs."""
    leaf = [2, array.dtype.str, array.shape, order]
    return msgspec.msgpack.encode([23, [0, leaf, None] if batch else leaf]), array.tobytes(order)


def decode_reply(tree, blob):
    """The results and the notes, whichever of the two forms they came in."""
    if tree.startswith(FLAT):
        result, rest = _unpack(msgspec.msgpack.decode(tree), blob := io.BytesIO(blob)), blob.read()
        return [result], {"digests": np.frombuffer(rest, "<u4").tolist()} if rest else {}
    results, notes = decode(tree, blob)
    return results, notes or {}


def _pack(value, blob):
    def tagged(tag, items):
        return [tag, *(_pack(item, blob) for item in items)]

    match value:
        case Tree():
            return value.node
        case Tagged():
            return tagged(value.tag, value.items)
        case tuple():
            return tagged(0, value)
        case list():
            return tagged(1, value)
        case np.ndarray() if value.nbytes < 1024:
            return [2, value.dtype.str, value.shape, value.tobytes()]
        case np.ndarray():
            blob.write(value.tobytes())
            return [2, value.dtype.str, value.shape, None]
        case np.generic():
            return [5, value.dtype.str, value.tobytes()]
        case int() if not -(1 << 63) <= value < 1 << 64:
            return [10, f"{value:x}"]
        case dict() if all(isinstance(key, str) for key in value):
            return {key: _pack(item, blob) for key, item in value.items()}
        case dict():
            return tagged(6, [item for pair in value.items() for item in pair])
    return value


def _unpack(node, blob):
    if isinstance(node, dict):
        return {key: _unpack(item, blob) for key, item in node.items()}
    if not isinstance(node, list):
        return node
    tag, *items = node
    if tag == 2:
        dtype, shape, inline = items
        return _read_array(blob if inline is None else io.BytesIO(inline), _dtype(dtype), shape)
    if tag == 23:
        return _with_numbers(_with_arrays(*items, blob), blob)
    items = [_unpack(item, blob) for item in items]
    match tag, items:
        case 0, _:
            return tuple(items)
        case 1, _:
            return items
        case 3 | 4, [number]:
            return np.float64(number) if tag == 3 else np.int64(number)
        case 5, ["U" | "S" | "0-d", content]:
            return np.asarray(content)[()]
        case 5, [dtype, data]:
            return np.frombuffer(data, dtype)[0]
        case 6, _:
            return dict(zip(items[::2], items[1::2], strict=True))
        case 10, [digits]:
            return int(digits, 16)
        case 11, [data]:
            return data.decode("utf-8", "surrogatepass")
    return Tagged(tag, items)


def _dtype(node):
    if isinstance(node, str):
        return np.dtype(node)
    if "base" in node:
        return np.dtype((_dtype(node["base"]), tuple(node["shape"])))
    layout = {key: node[key] for key in ("names", "offsets", "itemsize")}
    return np.dtype(layout | {"formats": [_dtype(item) for item in node["formats"]]})


def _read_array(blob, dtype, shape, order="C"):
    data = blob.read(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy()


def _with_arrays(node, blob):
    """A layout, in which each array has been read."""
    match node:
        case [2, dtype, shape, code]:
            array = _read_array(blob, dtype, shape, "F" if code == "F" else "C")
            return Tree(array.tolist() if code == "P" else list(array) if code == "B" else array)
        case [tag, *items]:
            return [tag, *(_with_arrays(item, blob) for item in items)]
    return node


def _with_numbers(node, blob):
    match node:
        case Tree():
            return node.node
        case str():
            number = _read_array(blob, _PYTHONS.get(node, node), ())[()]
            return number.item() if node in _PYTHONS else number
        case [0 | 1 as tag, *items]:
            return (tuple, list)[tag](_with_numbers(item, blob) for item in items)
        case [6 | 7 as tag, *items]:
            pairs = zip(items[::2], items[1::2], strict=True)
            return (dict if tag == 6 else OrderedDict)((key, _with_numbers(one, blob)) for key, one in pairs)
    assert node is None
    return None
