"""Actions and replies, in the flat form wherever they have one."""

import functools
import struct
from typing import Any, NamedTuple

import numpy as np

from farm_client.protocol import flat
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.flat import MARK, Buffer, Layout
from farm_client.protocol.kinds import ARRAY
from farm_client.protocol.messages import Notes, Op, fields, parse
from farm_client.protocol.values import Message, Outgoing, decode, encode, lend

Reply = tuple[list[Any], Notes | None]

_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code


class Flat(NamedTuple):
    """A batch that is still in the bytes of its frame."""

    layout: Layout
    indices: None  # it has a row for every env of its worker
    blob: Buffer


def encode_action(action: Any, name: str = "action") -> Message:
    """As `encode`. The few actions of a Discrete space are looked up, here and in `decode_action`."""
    kind = type(action)
    if kind is int or kind is np.int64:
        return _encode_int(action)
    if kind is np.ndarray and (written := flat.write_layout((ARRAY, action.dtype, action.shape, "C"))):
        return _new(Message, (written[0], action.tobytes()))  # type: ignore[no-any-return]
    if pieces := flat.encode(action):
        return _new(Message, (pieces[0], b"".join(pieces[1])))  # type: ignore[no-any-return]
    return encode(action, name)


def decode_action(message: Message) -> Any:
    tree, blob = message
    if blob or len(tree) >= 8 or (action := _decode_int(tree)) is None:
        return decode(message)
    return action


_encode_int = functools.lru_cache(1024, typed=True)(encode)


@functools.lru_cache(1024)
def _decode_int(tree: bytes) -> int | np.int64 | None:
    value = decode(Message(tree, b""))
    return value if isinstance(value, int | np.int64) else None  # only what is immutable may be shared


def encode_actions(actions: Any, indices: Any = None) -> Message:
    """For the envs at `indices` in their worker, or for all."""
    return encode_action((actions, indices), "actions")


def stored_request(op: int, tree: bytes, blob: bytes) -> Message:
    """From a history that a user has stored. The first releases wrote an array of actions in another way."""
    if not tree.startswith(b"\xc1\xc1"):
        return Message(tree, blob)
    _, ((dtype, shape, _),) = decode(Message(tree[2:], b""))
    actions = np.ndarray(shape, dtype, blob)
    return encode_action(actions) if op == Op.STEP else encode_actions(actions)


def encode_reply(results: list[Any], notes: Notes | None = None) -> Outgoing:
    """A batch, or the observations or actions in one, may be given as the `Pieces` of its flat form."""
    said = notes and {name: value for name, value in fields(notes).items() if value}
    return lend((results, said))


def decode_reply(message: Message) -> Reply:
    """What was flat in a batch or a rollout stays in the frame, until it is copied into the result."""
    tree, blob = message
    if tree[:2] != MARK:
        reply = decode(message, _in_place)
        if type(reply) is not tuple or len(reply) != 2 or type(reply[0]) is not list:
            raise ProtocolError("A reply is malformed.")
        return reply if reply[1] is None else (reply[0], parse(reply[1], Notes))
    layout, is_batch = _read_result(tree)
    notes = None
    if spare := len(blob) - layout.size:
        if spare < 0 or spare % 4:
            raise ProtocolError("A flat reply's length differs from its layout.")
        notes = Notes(digests=[*struct.unpack_from(f"<{spare // 4}I", blob, layout.size)])
    return [_new(Flat, (layout, None, blob)) if is_batch else layout.read(blob)], notes


def _in_place(tree: bytes, blob: Buffer) -> Any:
    layout, is_batch = _read_result(tree)
    return Flat(layout, None, blob) if is_batch else layout.read(blob, False)


@functools.lru_cache(256)
def _read_result(tree: bytes) -> tuple[Layout, bool]:
    """Also whether it is a batch."""
    layout = flat.read_layout(tree)
    match layout.outline():
        case tuple((_, None, int(), int(), list(tables))) if not layout.numbers:
            return layout, all(
                type(one) is tuple and [*map(type, one)] == [type(None), dict] for one in tables
            )
    return layout, False
