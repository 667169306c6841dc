"""Mutates a value's tree node by node, so that each tag meets the fields of every other."""

import functools
import random
from collections.abc import Iterator
from typing import Any

import msgspec

from farm_client.protocol import kinds, values
from fuzzing import seeds

_EDGES = [
    0,
    1,
    -1,
    64,
    255,
    1 << 20,
    (1 << 31) - 1,
    1 << 40,
    (1 << 63) - 1,
    1e308,
    "",
    "O",
    "|O8",
    None,
    True,
]
_HUGE_RANGE = [kinds.RANGE, 0, 1 << 30, 1]


def join(tree: bytes, blob: bytes = b"") -> bytes:
    """As `values.dumps` lays a message out."""
    return len(tree).to_bytes(4, "little") + tree + blob


def split(data: bytes) -> values.Message:
    end = 4 + int.from_bytes(data[:4], "little")
    return values.Message(data[4:end], data[end:])


def mutate(data: bytes, draw: random.Random) -> bytes | None:
    tree, blob = split(data)
    try:
        root = [msgspec.msgpack.decode(msgspec.msgpack.decode(tree, type=msgspec.Raw))]
        parent, key = draw.choice(list(_places(root)))
        other = draw.choice(draw.choice([_EDGES, donors(), range(kinds.FLAT + 2), [_HUGE_RANGE]]))
        match draw.randrange(5):
            case 0 if parent is not root:
                del parent[key]
            case 1 if type(parent) is list:
                parent.insert(key, other)
            case 2:  # one level deeper
                parent[key] = (
                    [*parent[:key], parent[key], *parent[key + 1 :]] if type(parent) is list else other
                )
            case _:
                parent[key] = other
        return join(msgspec.msgpack.encode(root[0]), blob)
    except (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError):
        return None  # not a tree any more


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, list | dict):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


@functools.cache
def donors() -> list[Any]:
    whole = [msgspec.msgpack.decode(values.encode(value).tree) for value in (*seeds.VALUES, *seeds.SPACES)]
    whole += [msgspec.msgpack.decode(reply.tree) for reply in seeds.replies()]
    return [parent[key] for parent, key in _places(whole)]
