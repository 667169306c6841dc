"""The envs of a vector that one lease holds."""

import itertools
import operator
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from farm_client.core.calls import Call
from farm_client.core.lease import Lease
from farm_client.protocol import batches
from farm_client.protocol.flat import MARK
from farm_client.protocol.infos import Array
from farm_client.protocol.messages import Op
from farm_client.protocol.replies import encode_actions
from farm_client.protocol.transitions import Batch
from farm_client.protocol.values import Message, encode

_form_of = operator.attrgetter("dtype", "shape")
_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code
_MESSAGES = itertools.repeat(Message)


class Shard:
    """Envs that a worker answers for in a batch, packed or native. Its methods submit nothing."""

    def __init__(self, lease: Lease, count: int, native: bool = False) -> None:
        self.lease, self.native, start = lease, native, lease.first or 0
        self.span, self.ids = slice(start, start + count), np.arange(start, start + count)

    def reset(self, seeds: list[int | None], options: Any, mask: Array | None, persistent: bool) -> Call:
        """Takes the arguments of the whole vector. `persistent` is as for a `Call`."""
        if self.native and (mask is not None or isinstance(options, list)):
            raise ValueError(
                "native=True takes no reset_mask and no list of options. Reset all, or leave native off."
            )
        own = options[self.span] if isinstance(options, list) else options
        request = seeds[self.span], own, None if mask is None else mask[self.span]
        return Call(self.lease, Op.RESET_BATCH, encode(request, "reset"), persistent)

    def step(self, actions: Any, indices: Array | None, persistent: bool) -> Call:
        """Takes the actions of the envs at `indices` in the worker, or of all its envs."""
        return Call(self.lease, Op.STEP_BATCH, encode_actions(actions, indices), persistent)

    def indices_of(self, ids: Array) -> Array:
        """In the worker, for a step of only some of its envs."""
        if self.native:
            raise ValueError("With native=True a worker's envs step together: send for all of them.")
        return ids - self.span.start

    def ids_in(self, batch: Batch) -> Array:
        if (indices := batch[1]) is None:
            return self.ids
        if type(indices) is not np.ndarray:  # a range of a few bytes could be vast
            raise TypeError("a batch's indices are not an array")
        return self.ids[indices]


class ActionSplitter:
    """Encodes each shard's rows of a vector's actions. While their layout stays, it only cuts their bytes."""

    def __init__(self, space: Space[Any], shards: Sequence[Shard]) -> None:
        self._space, self._shards, self._forms = space, shards, batches.forms(space)
        # The dtype and shape of each array, what cuts each into the shards' bytes, and the shards' trees.
        self._last: tuple[Any, list[Any], list[bytes]] = None, [], []

    def encode(self, actions: Any) -> list[Message]:
        arrays: list[Array] = []
        fits = batches.array_tree(self._forms, actions, arrays) is not None
        forms, cutters, trees = self._last
        if fits and [*map(_form_of, arrays)] == forms:
            if len(arrays) == 1:
                blobs = cutters[0](arrays[0].tobytes())
            else:
                columns = [cut(array.tobytes()) for cut, array in zip(cutters, arrays, strict=True)]
                blobs = map(b"".join, zip(*columns, strict=True))
            return [*map(_new, _MESSAGES, zip(trees, blobs))]  # noqa: B905 (it is slower)
        actions = batches.checked(self._space, actions, self._shards[-1].span.stop)
        messages = [encode_actions(batches.take(self._space, actions, shard.span)) for shard in self._shards]
        trees = [message.tree for message in messages]
        fits = fits and all(array.flags.c_contiguous for array in arrays)
        if fits and arrays and all(tree.startswith(MARK) for tree in trees):
            self._last = [*map(_form_of, arrays)], [*map(self._cutter, arrays)], trees
        return messages

    def _cutter(self, array: Array) -> Any:
        return struct.Struct("".join(f"{array[shard.span].nbytes}s" for shard in self._shards)).unpack
