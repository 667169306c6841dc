"""The flat form of a value that is a tree of arrays and numbers, as most steps and actions are.

Its tree holds only the *layout*: the containers, and the type and shape of each leaf. The blob holds the
arrays, and then the numbers. A layout is the same at every step, so both ends work out once at which byte
each leaf lies, and a step parses nothing.
"""

import functools
import math
import operator
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from farm_client.protocol import limits
from farm_client.protocol.dtypes import read_dtype
from farm_client.protocol.errors import LimitExceeded, ProtocolError
from farm_client.protocol.infos import Array, Boxed, Plain
from farm_client.protocol.kinds import ARRAY, DICT, FLAT, LIST, ORDERED_DICT, TUPLE

Buffer = bytes | bytearray | memoryview
# A layout as a cache's key has a token for each node, parents first. A number's is its type, and None's is
# None. The others are `(ARRAY, dtype, shape, code)`, `(tag, length)`, and `(tag, *keys, *their types)`.
Token = Any

MARK = bytes([0x92, FLAT])  # how the tree of a flat value starts
LAYOUT_BYTES = 4096
SMALL_BYTES = 1 << 14  # up to here, copying an array is the quickest way to get at its bytes
LETTERS: dict[type, str] = {
    bool: "?", int: "q", float: "d", np.bool_: "?", np.float32: "f", np.float64: "d",
    np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q",
    np.uint8: "B", np.uint16: "H", np.uint32: "I", np.uint64: "Q",
}  # fmt: skip

_NAMES = {kind: np.dtype(kind).str if issubclass(kind, np.generic) else kind.__name__ for kind in LETTERS}
_NUMBERS = {name: kind for kind, name in _NAMES.items()}
_NUMBER_TYPES = frozenset(LETTERS)
_CODES = {"C": (np.ndarray, "C"), "F": (np.ndarray, "F"), "P": (Plain, "C"), "B": (Boxed, "C")}
_TAGS: dict[type, int] = {tuple: TUPLE, list: LIST, dict: DICT, OrderedDict: ORDERED_DICT}
_CONTAINERS = {tag: kind for kind, tag in _TAGS.items()}
_MOST_NODES, _DEEPEST, _MOST_AXES = 512, 16, 32
_CACHED = 256
_ndarray = np.ndarray
_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code


class Pieces(NamedTuple):
    """A message whose blob has not been joined, since copying it would take long."""

    tree: bytes
    pieces: list[Any]


class Layout:
    """Where the leaves lie in a blob, and how they make up the value."""

    def __init__(self, root: Any) -> None:
        self.arrays: list[tuple[Any, ...]] = []  # each one's class, shape, dtype, offset and order
        self.numbers: list[type] = []
        self.size = 0
        found: list[tuple[type, Any, list[tuple[int, int]]]] = []
        self._add(root, found, 0)
        if not found and root is None:
            raise ValueError("no leaf")
        starts = 0, 1, 1 + len(self.arrays), 1 + len(self.arrays) + len(self.numbers)
        # Children first: each one's class, its keys if it has any, and the places of its items in `build`.
        self.containers = [(kind, keys, [starts[g] + at for g, at in items]) for kind, keys, items in found]
        self._makers = [(kind, keys, _picker(places)) for kind, keys, places in self.containers]
        packer = struct.Struct("<" + "".join(LETTERS[kind] for kind in self.numbers))
        self.pack, self._unpack, self._numbers_at = packer.pack, packer.unpack_from, self.size
        self.size += packer.size
        self.narrow = [at for at, kind in enumerate(self.numbers) if kind is np.float32]
        self._casts = [
            (at, kind) for at, kind in enumerate(self.numbers, starts[2]) if issubclass(kind, np.generic)
        ]

    def _add(self, node: Any, found: list[Any], depth: int) -> tuple[int, int]:
        """Returns whether the node is None, an array, a number or a container, and which of those."""
        if node is None:
            return 0, 0
        if type(node) is str:
            self.numbers.append(_NUMBERS[node])
            return 2, len(self.numbers) - 1
        if type(node) is not list or depth > _DEEPEST:
            raise ValueError("no node")
        tag, *items = node
        if tag == ARRAY:
            name, shape, code = items
            dtype, (kind, order) = read_dtype(str.__str__(name)), _CODES[code]
            possible = type(shape) is list and all(type(side) is int and side > 0 for side in shape)
            if not possible or len(shape) > _MOST_AXES or dtype.kind not in "biufc":
                raise ValueError("no array of numbers")
            self.arrays.append((kind, tuple(shape), dtype, self.size, order))
            self.size += dtype.itemsize * math.prod(shape)
            return 1, len(self.arrays) - 1
        keys = None
        if tag in (DICT, ORDERED_DICT):
            keys, items = items[::2], items[1::2]
            if not {*map(type, keys)} <= {str, int} or len({*keys}) != len(items) or len(keys) != len(items):
                raise ValueError("no keys")
        places = [self._add(item, found, depth + 1) for item in items]
        found.append((_CONTAINERS[tag], keys, places))
        return 3, len(found) - 1

    def read(self, blob: Buffer, copy: bool = True) -> Any:
        """The value in a blob of at least `size` bytes. Without `copy` its arrays are views of that."""
        nodes: list[Any] = [None]
        for kind, shape, dtype, offset, order in self.arrays:
            array = kind(shape, dtype, blob, offset, None, order)
            nodes.append(array.copy() if copy else array)
        if self.numbers:
            nodes += self._unpack(blob, self._numbers_at)
            for at, kind in self._casts:
                nodes[at] = kind(nodes[at])
        return self.build(nodes) if self._makers else nodes[1]

    def build(self, nodes: list[Any]) -> Any:
        """`nodes` has None, the arrays and the numbers. The containers are added to it."""
        for kind, keys, pick in self._makers:
            nodes.append(kind(zip(keys, pick(nodes)) if keys else pick(nodes)))  # noqa: B905 (it is slower)
        return nodes[-1]

    def outline(self) -> Any:
        """The value, with each leaf's number in its place: the arrays count from 0, and then the numbers."""
        return self.build([None, *range(len(self.arrays) + len(self.numbers))])


def _picker(places: list[int]) -> Callable[[Any], Any]:
    """Gives a sequence for one place or none too."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@functools.lru_cache(_CACHED)
def read_layout(tree: bytes) -> Layout:
    try:
        if len(tree) > LAYOUT_BYTES:
            raise ValueError("too long")
        msgspec.msgpack.decode(tree, type=msgspec.Raw)  # proves that claimed lengths are real
        _, root = msgspec.msgpack.decode(tree)
        layout = Layout(root)
    except (ValueError, TypeError, KeyError, RecursionError, msgspec.DecodeError):
        raise ProtocolError("A flat value's layout is malformed.") from None
    limits.check_message(layout.size + LAYOUT_BYTES)
    return layout


@functools.lru_cache(_CACHED)
def write_layout(*tokens: Token) -> tuple[bytes, Layout] | None:
    """None unless a peer would accept it."""
    try:
        tree = msgspec.msgpack.encode([FLAT, _node(iter(tokens))])
        return tree, read_layout(tree)
    except (ProtocolError, LimitExceeded, ValueError, OverflowError):
        return None


def _node(tokens: Iterator[Token]) -> Any:
    token = next(tokens)
    if type(token) is not tuple:
        return token and _NAMES[token]
    tag, *rest = token
    if tag == ARRAY:
        return [tag, rest[0].str, *rest[1:]]
    if tag in (TUPLE, LIST):
        return [tag, *[_node(tokens) for _ in range(rest[0])]]
    keys, kinds = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    if not {*kinds} <= {str, int}:
        raise ValueError("no keys")
    return [tag, *[part for key in keys for part in (key, _node(tokens))]]


def encode(value: Any) -> Pieces | None:
    """None unless it has a flat form. Large arrays are not copied, and must stay as they are."""
    is_step = type(value) is tuple and len(value) == 5  # whose items then take a call less
    items, tokens = (value, [(TUPLE, 5)]) if is_step else ((value,), [])
    arrays: list[Array] = []
    numbers: list[Any] = []
    if not (_take_apart(items, tokens, arrays, numbers) and (written := write_layout(*tokens))):
        return None
    tree, layout = written
    pieces = [*map(_ndarray.tobytes if layout.size <= SMALL_BYTES else bytes_of, arrays)]
    if numbers:
        for at in layout.narrow:
            if math.isnan(numbers[at]):  # `struct` widens it, which may alter a NaN
                return None
        try:
            pieces.append(layout.pack(*numbers))
        except struct.error:  # a big int
            return None
    return _new(Pieces, (tree, pieces))  # type: ignore[no-any-return]


def _take_apart(
    items: Iterable[Any], tokens: list[Token], arrays: list[Array], numbers: list[Any], depth: int = 0
) -> bool:
    """Adds to the three lists. False if there is more to the items than arrays and numbers."""
    for item in items:
        if (kind := type(item)) in LETTERS:
            tokens.append(kind)
            numbers.append(item)
        elif kind is _ndarray:
            by_column = item.ndim > 1 and item.flags.fnc  # as some simulators have them; slow to undo
            tokens.append((ARRAY, item.dtype, item.shape, "F" if by_column else "C"))
            arrays.append(item.T if by_column else item)
        elif item is None:
            tokens.append(None)
        elif kind not in _TAGS or depth > _DEEPEST or len(tokens) + len(item) > _MOST_NODES:
            return False
        elif kind is tuple or kind is list:
            tokens.append((_TAGS[kind], len(item)))
            if not _take_apart(item, tokens, arrays, numbers, depth + 1):
                return False
        elif not item:
            tokens.append((_TAGS[kind],))
        else:
            tokens.append((_TAGS[kind], *item, *map(type, item)))  # equal keys may differ in type
            kinds = [*map(type, members := item.values())]
            if {*kinds} <= _NUMBER_TYPES:  # as in most infos
                tokens += kinds
                numbers += members
            elif not _take_apart(members, tokens, arrays, numbers, depth + 1):
                return False
    return True


def bytes_of(array: Array) -> Any:
    """In C order, and not copied if it is large."""
    if array.nbytes <= SMALL_BYTES:
        return array.tobytes()
    return np.frombuffer(np.ascontiguousarray(array), np.uint8)
