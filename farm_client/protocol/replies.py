"""Actions and replies, in the flat form wherever they have one."""

import functools
import itertools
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
_MESSAGES = itertools.repeat(Message)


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
    if pieces := flat.encode(action):
        return _new(Message, (pieces[0], b"".join(pieces[1])))  # type: ignore[no-any-return]
    return encode(action, name)


def decode_action(message: Message) -> Any:
    tree, blob = message
    action = _decode_int(tree) if not blob and len(tree) < 8 else None
    return decode(message) if action is None else action


_encode_int = functools.lru_cache(1024, typed=True)(encode)


@functools.lru_cache(1024)
def _decode_int(tree: bytes) -> int | np.int64 | None:
    value = decode(Message(tree, b""))
    return value if isinstance(value, int | np.int64) else None  # only what is immutable may be shared


def encode_actions(actions: Any, indices: Any = None) -> Message:
    """For the envs at `indices` in their worker, or for all."""
    return encode_action((actions, indices), "actions")


def encode_shares(actions: Any, sizes: tuple[int, ...]) -> list[Message] | None:
    """`encode_actions` for each worker's rows, all at once. `actions` is an `array_tree` for all envs."""
    tokens: list[flat.Token] = []
    arrays: list[Any] = []
    if not (flat.take_apart([(actions, None)], tokens, arrays, []) and (plan := _shares(sizes, *tokens))):
        return None
    trees, cuts = plan
    columns = []
    for array, (by_column, spans) in zip(arrays, cuts, strict=True):
        columns.append(map(array.tobytes("F" if by_column else "C").__getitem__, spans))
    blobs = columns[0] if len(columns) == 1 else map(b"".join, zip(*columns, strict=True))
    return [*map(_new, _MESSAGES, zip(trees, blobs, strict=True))]


@functools.lru_cache(16)
def _shares(sizes: tuple[int, ...], *tokens: flat.Token) -> tuple[list[bytes], list[Any]] | None:
    """Each worker's tree. For each array, whether it was transposed, and each worker's span of its bytes."""
    whole = flat.write_layout(*tokens)
    if not whole or not whole[1].arrays:
        return None
    trees, edges = {}, [*itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    for size in set(sizes):
        own = [(*t[:2], (size, *t[2][1:]), "C") if type(t) is tuple and t[0] == ARRAY else t for t in tokens]
        trees[size] = (flat.write_layout(*own) or whole)[0]  # no longer than the whole's, so never refused
    cuts = []
    for _, shape, dtype, _, order in whole[1].arrays:
        row = dtype.itemsize * int(np.prod(shape[1:]))
        cuts.append((order == "F", [slice(row * start, row * stop) for start, stop in edges]))
    return [trees[size] for size in sizes], cuts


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
