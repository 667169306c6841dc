"""Gymnasium's spaces as lists of values, and a stand-in for custom ones."""

from __future__ import annotations

import contextlib
import copy
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from farm_client.protocol.errors import FarmError, LeaseLost, Untravelable
from farm_client.protocol.text import printable

_ITEMS_PER_SPACE = 4096  # copying a space object costs about as much as so many items
_STANDARD = (
    spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text, spaces.Dict,
    spaces.Tuple, spaces.OneOf, spaces.Sequence, spaces.Graph,
)  # fmt: skip

EXAMPLES = 8  # samples that come with a custom space


class CustomSpace(Space[Any]):
    """Stands in for a space whose class exists only on the farm.

    While its env is open, the real space answers `sample` and `contains`. After that, or once this object has
    been pickled, they rely on `examples`.

    Attributes:
        type_name: The name of the real space's class.
        examples: A few samples of the real space.
        ask: Internal. See `bind`.
    """

    def __init__(self, type_name: str, shape: Any, dtype: str | None, examples: list[Any]) -> None:
        super().__init__(shape, dtype)
        self.type_name = type_name
        self.examples = examples
        self.ask: Callable[..., Any] | None = None

    def bind(self, ask: Callable[..., Any]) -> None:
        """Internal. `ask(method, *args)` is to call the real space."""
        self.ask = ask

    @property
    def is_np_flattenable(self) -> bool:
        """Always False."""
        return False

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        """Returns a sample of the real space, or one of `examples` if the env is closed."""
        given = {k: v for k, v in (("mask", mask), ("probability", probability)) if v is not None}
        if self.ask is not None:
            with contextlib.suppress(LeaseLost):
                sample, self._np_random = self.ask("sample", self.np_random, given)
                return sample
        if given:  # the examples know of neither
            raise FarmError(f"{self} takes a {min(given)} only while its env is open.")
        if not self.examples:
            raise FarmError(f"{self} can be sampled only while its env is open.")
        return copy.deepcopy(self.examples[self.np_random.integers(len(self.examples))])

    def contains(self, x: Any) -> bool:
        """Asks the real space. If it cannot, returns whether `x` has the type of one of `examples`."""
        if self.ask is not None:
            with contextlib.suppress(LeaseLost, Untravelable):
                return bool(self.ask("contains", x))
        return any(type(x) is type(example) for example in self.examples)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CustomSpace) and self._identity() == other._identity()

    def _identity(self) -> tuple[Any, ...]:
        return self.type_name, self.shape, str(self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> CustomSpace:
        twin = copy.copy(self)
        twin.ask, twin._np_random = self.ask, copy.deepcopy(self._np_random, memo)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"ask": None}

    def __repr__(self) -> str:
        return f"CustomSpace({self.type_name})"


def _members(space: Space[Any]) -> Iterable[Space[Any]]:
    match space:
        case spaces.Dict():
            return space.spaces.values()
        case spaces.Tuple() | spaces.OneOf():
            return space.spaces
        case spaces.Sequence():
            return [space.feature_space]
        case spaces.Graph():
            return [member for member in (space.node_space, space.edge_space) if member is not None]
    return ()


def walk(*roots: Space[Any]) -> Iterator[Space[Any]]:
    """Each space and then its members, in an order that both ends agree on."""
    for space in roots:
        yield space
        yield from walk(*_members(space))


def custom_spaces(*roots: Space[Any]) -> list[Space[Any]]:
    return [space for space in walk(*roots) if isinstance(space, Space) and not isinstance(space, _STANDARD)]


def sample_bytes(space: Space[Any]) -> int:
    """The size of the fixed-shape arrays in one of its values."""
    arrays = [one for one in walk(space) if one.shape is not None and one.dtype is not None]
    return sum(math.prod(one.shape or ()) * np.dtype(one.dtype).itemsize for one in arrays)


def share_generators(old: Space[Any], new: Space[Any]) -> None:
    """For a space that its env has changed. A part of `new` has a generator only if the env seeded it."""
    for before, after in zip(walk(old), walk(new), strict=False):
        before._np_random = after._np_random = after._np_random or before._np_random


def take_apart(space: Space[Any]) -> tuple[Any, ...]:
    """The arguments for `assemble`. The generator comes too, since an env may seed its own spaces."""
    generator = getattr(space, "_np_random", None)
    return (generator if isinstance(generator, np.random.Generator) else None, *_fields(space))


def _fields(space: Any) -> tuple[Any, ...]:
    match space:
        case spaces.Box():
            return "Box", space.low, space.high, space.bounded_below, space.bounded_above
        case spaces.Discrete():
            return "Discrete", int(space.n), int(space.start), np.dtype(space.dtype).name
        case spaces.MultiDiscrete():
            return "MultiDiscrete", space.nvec, space.start
        case spaces.MultiBinary():
            return "MultiBinary", space.n
        case spaces.Text():
            return "Text", space.min_length, space.max_length, tuple(space.character_list)
        case spaces.Dict():
            return "Dict", dict(space.spaces), bool(getattr(space, "sort_keys", True))
        case spaces.Tuple():
            return "Tuple", *space.spaces
        case spaces.OneOf():
            return "OneOf", *space.spaces
        case spaces.Sequence():
            return "Sequence", space.feature_space, bool(space.stack)
        case spaces.Graph():
            return "Graph", space.node_space, space.edge_space
    dtype = None if space.dtype is None else np.dtype(space.dtype).str
    shape = None if space.shape is None else tuple(space.shape)
    if isinstance(space, CustomSpace):
        return "Custom", space.type_name, shape, dtype, space.examples
    return "Custom", type(space).__name__, shape, dtype, _examples(space)


def _examples(space: Space[Any]) -> list[Any]:
    with contextlib.suppress(Exception):  # a custom space need not implement `sample`
        twin = copy.deepcopy(space)  # sampling the real one would advance its generator
        samples = [twin.sample() for _ in range(EXAMPLES)]
        return [s for s in samples if isinstance(s, str | bytes | int | float | np.generic | np.ndarray)]
    return []


def implied_items(generator: Any, kind: str, *fields: Any) -> int:
    """What assembling or batching this space would allocate, though its bytes were never sent."""
    if kind == "MultiBinary":
        return abs(math.prod(_sizes(fields[0] if isinstance(fields[0], tuple) else fields[:1])))
    # A stacked Sequence keeps a batched copy of its member, so nested ones double at each level.
    return _weight(fields[0]) if kind == "Sequence" and fields[1] else 0


def _weight(space: Any) -> int:
    if isinstance(space, spaces.Text):
        return _ITEMS_PER_SPACE + 16 * len(space.character_list)
    if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        return _ITEMS_PER_SPACE + math.prod(space.shape)
    stacked = isinstance(space, spaces.Sequence) and space.stack
    return _ITEMS_PER_SPACE + (1 + stacked) * sum(map(_weight, _members(space)))


def assemble(generator: np.random.Generator | None, kind: str, *fields: Any) -> Space[Any]:
    """The fields are a peer's, and Gymnasium would expand a range of any length: so types come first."""
    build, *kinds = _ASSEMBLE[kind]
    kinds = [Space] * len(fields) if kind in ("Tuple", "OneOf") else kinds
    if not all(isinstance(field, wanted) for field, wanted in zip(fields, kinds, strict=True)):
        raise TypeError("a field of the wrong type")
    space: Space[Any] = build(*fields)
    if isinstance(generator, np.random.Generator):
        space._np_random = generator
    return space


def _sizes(shape: tuple[Any, ...]) -> tuple[int, ...]:
    if len(shape) > 64:
        raise ValueError("too many dimensions")
    return tuple(map(operator.index, shape))


def _box(low: Any, high: Any, bounded_below: Any, bounded_above: Any) -> Space[Any]:
    box = spaces.Box(low, high, low.shape, low.dtype)
    # Integer bounds cannot hold an infinity, so only these say how to sample.
    box.bounded_below, box.bounded_above = bounded_below, bounded_above
    return box


def _discrete(n: int, start: int, dtype: str) -> Space[Any]:
    if dtype == "int64":  # older Gymnasiums have no other, and no such argument
        return spaces.Discrete(n, start=start)
    if not re.fullmatch("u?int(8|16|32|64)", dtype):
        raise ValueError("not an integer dtype")
    space = spaces.Discrete(n, start=start)
    space.dtype = np.dtype(dtype)
    space.n, space.start = space.dtype.type(n), space.dtype.type(start)
    return space


def _dict(members: dict[Any, Space[Any]], sort_keys: bool) -> Space[Any]:
    space = spaces.Dict(list(members.items()))  # a list of pairs is not sorted
    space.sort_keys = sort_keys  # batching goes by it. Older Gymnasiums have no such argument
    return space


def _custom(type_name: str, shape: Any, dtype: str | None, examples: list[Any]) -> Space[Any]:
    if dtype is not None and not re.fullmatch(r"[<>|][a-zA-Z]\d*(\[\w+\])?", dtype):
        raise ValueError("unknown dtype")
    return CustomSpace(printable(type_name, 200), shape, dtype, examples)


def _text(min_length: int, max_length: int, characters: tuple[str, ...]) -> Space[Any]:
    text = spaces.Text(max_length, min_length=min_length, charset="".join(characters))
    # Sampling and flattening go by this order, which a set's hash decided on the farm.
    text._char_list = tuple(characters)
    text._char_index = {c: np.int32(i) for i, c in enumerate(characters)}
    return text


_BOUND = np.ndarray | np.generic  # comparing 0-d arrays gives scalars

# How to build each kind, and the types of its fields.
_ASSEMBLE: dict[str, tuple[Any, ...]] = {
    "Box": (_box, _BOUND, _BOUND | float | int, _BOUND, _BOUND),
    "Discrete": (_discrete, int, int, str),
    "MultiDiscrete": (lambda n, start: spaces.MultiDiscrete(n, n.dtype, start=start), _BOUND, _BOUND),
    "MultiBinary": (spaces.MultiBinary, int | np.integer | tuple),
    "Text": (_text, int, int, tuple),
    "Dict": (_dict, dict, bool),
    "Tuple": (lambda *members: spaces.Tuple(members),),
    "OneOf": (lambda *members: spaces.OneOf(members),),
    "Sequence": (lambda member, stack: spaces.Sequence(member, stack=stack), Space, bool),
    "Graph": (spaces.Graph, Space, (Space, type(None))),
    "Custom": (_custom, str, tuple | None, str | None, list),
}
