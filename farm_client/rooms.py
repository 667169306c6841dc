"""Where a lane's replies land. A room's arrays are made once, and each reply fills them anew."""

from __future__ import annotations

import weakref

import numpy as np

from farm_client.protocol.columns import decode_batch
from farm_client.protocol.compression import Decompressor
from farm_client.protocol.frames import HEADER, head_writer
from farm_client.protocol.infos import Array
from farm_client.protocol.messages import Op
from farm_client.protocol.rows import Rows
from farm_client.protocol.values import Message

LARGEST_BYTES = 1 << 18  # a larger frame seldom comes in one part


class Room:
    """`parts`, `rows` and `digests` are views of `frame`, so they last only until the next reply."""

    def __init__(self, tree: bytes, size: int, ids: Array) -> None:
        self.frame = bytearray(HEADER.size + len(tree) + size)
        self._head, self._rest = head_writer(Op.REPLY, tree, size)
        self._view(tree, memoryview(self.frame)[-size:], ids)

    @property
    def stale(self) -> bool:
        return False

    def accept(self, count: int, number: int) -> bool:
        """Whether the `count` bytes that have come into `frame` are all of reply `number`, in our layout."""
        return count == len(self.frame) and self.frame.startswith(self._head(number, *self._rest))

    def _view(self, tree: bytes, blob: memoryview, ids: Array) -> None:
        self.parts, notes = decode_batch(Message(tree, blob.toreadonly()), lambda blob: blob)
        self.rows = Rows.read(self.parts[0], ids).with_columns()
        self.digests = np.frombuffer(blob[len(blob) - 4 * len(notes.digests) :], "<u4") if notes else None


class PatchedRoom(Room):
    """For compressed replies. Its views are of the decompressor's history, which each reply patches."""

    def __init__(self, tree: bytes, size: int, ids: Array, decompressor: Decompressor) -> None:
        self.frame = bytearray(LARGEST_BYTES)
        self._tree, self._size = tree, size
        self._decompressor, self._history = decompressor, decompressor.history
        self._view(tree, self._history.view(np.uint8)[:size].data, ids)

    @property
    def stale(self) -> bool:
        """Another reply came while our rows were in use, and the history moved out."""
        return self._decompressor.history is not self._history

    def accept(self, count: int, number: int) -> bool:
        tree, decompressor = self._tree, self._decompressor
        decompressor.loan = None  # the last step's rows were handed out before this one could begin
        sent = count - HEADER.size - len(tree)
        if sent <= 0 or decompressor.history is not self._history:
            return False
        if not self.frame.startswith(HEADER.pack(Op.REPLY, True, number, len(tree), sent, self._size) + tree):
            return False
        decompressor.decompress(memoryview(self.frame)[count - sent : count], self._size)
        decompressor.loan = weakref.ref(self)
        return True
