"""A reply's results and notes, with a flat form for the commonest reply: one step made of numbers.

Walking a value costs more than a cheap env's step. A flat step's tree only describes its layout, so it
is the same at every step and both ends cache it; one `struct` call then moves all the numbers.
"""

import functools
import struct
from typing import Any

import numpy as np

from farm_client.protocol import columns
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.messages import Notes, fields, parse
from farm_client.protocol.values import Message, decode, encode

Reply = tuple[list[Any], Notes | None]

STEP_MARK = 0xC1  # no MessagePack starts with this byte
STEP_NUMBERS: dict[str, tuple[type, str]] = {
    "?": (bool, "?"), "i": (int, "q"), "d": (float, "d"),
    "B": (np.bool_, "?"), "I": (np.int64, "q"), "D": (np.float64, "d"), "F": (np.float32, "f"),
}  # fmt: skip


def encode_action(action: Any, name: str = "action") -> Message:
    """As `encode`. The few actions of a Discrete space are looked up, here and in `decode_action`."""
    kind = type(action)
    if kind is int or kind is np.int64:
        return _encode_int(action)
    return (kind is np.ndarray and columns.encode_array(action)) or encode(action, name)


def decode_action(message: Message) -> Any:
    tree, blob = message
    if blob:
        return columns.decode_array(message) if tree[:2] == columns.MARK else decode(message)
    action = _decode_int(tree) if len(tree) < 8 else None
    return decode(message) if action is None else action


def encode_actions(actions: Any, indices: Any = None) -> Message:
    """For the envs at `indices` in their worker, or for all."""
    flat = indices is None and type(actions) is np.ndarray and columns.encode_array(actions)
    return flat or encode((actions, indices), "actions")


def decode_actions(message: Message) -> Any:
    return (columns.decode_array(message), None) if message[0][:2] == columns.MARK else decode(message)


_encode_int = functools.lru_cache(1024, typed=True)(encode)


@functools.lru_cache(1024)
def _decode_int(tree: bytes) -> int | np.int64 | None:
    value = decode(Message(tree, b""))
    return value if isinstance(value, int | np.int64) else None  # only what is immutable may be shared


def encode_reply(results: list[Any], notes: Notes | None = None) -> Message:
    said = notes and {name: value for name, value in fields(notes).items() if value}
    return encode((results, said), borrow=True)


def decode_reply(message: Message) -> Reply:
    tree, blob = message
    if tree[:2] == columns.MARK:
        return columns.decode_batch(message)
    if not tree or tree[0] != STEP_MARK:
        reply = decode(message)
        if type(reply) is not tuple or len(reply) != 2 or type(reply[0]) is not list:
            raise ProtocolError("A reply is malformed.")
        return reply if reply[1] is None else (reply[0], parse(reply[1], Notes))
    dtype, shape, size, keys, kinds, packer, tracked = _read_layout(tree[: columns.LAYOUT_BYTES + 1])
    if len(blob) != size + packer.size:
        raise ProtocolError("A flat step's length differs from its layout.")
    numbers = packer.unpack_from(blob, size)
    if kinds:
        numbers = tuple([kind(number) for kind, number in zip(kinds, numbers, strict=True)])
    info = dict(zip(keys, numbers[3:], strict=False)) if keys else {}
    notes = Notes(digests=[numbers[-1]]) if tracked else None
    return [(np.ndarray(shape, dtype, blob).copy(), numbers[0], numbers[1], numbers[2], info)], notes


def packer_for(codes: str) -> struct.Struct:
    return struct.Struct("<" + "".join(STEP_NUMBERS[code][1] for code in codes))


@functools.lru_cache(64)
def _read_layout(tree: bytes) -> tuple[np.dtype[Any], Any, int, Any, tuple[type, ...], struct.Struct, bool]:
    layout = decode(Message(tree[1:], b""))
    name, shape, keys, codes = parse(layout, tuple[str, tuple[int, ...], tuple[str, ...], str])
    tracked = codes[len(keys) + 3 :] == "i"  # the env's digest comes last
    try:
        if len(name) > 4 or name[1:2] not in "biuf" or len(codes) != len(keys) + 3 + tracked or 0 in shape:
            raise ValueError
        dtype = np.dtype(name)
        size = np.broadcast_to(np.zeros((), dtype), shape).nbytes  # checks the shape, and allocates nothing
        if dtype.kind not in "biuf":
            raise ValueError
        kinds = tuple(STEP_NUMBERS[code][0] for code in codes)
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError):
        raise ProtocolError("A flat step's layout is malformed.") from None
    # `struct` gives Python's own numbers as they are.
    return dtype, shape, size, keys, kinds if any(map(str.isupper, codes)) else (), packer_for(codes), tracked
