"""Where a lane's replies land. A room's arrays are made once, and each reply fills them anew."""

from __future__ import annotations

import weakref

import numpy as np

from farm_client.protocol.columns import decode_batch
from farm_client.protocol.compression import Decompressor
from farm_client.protocol.frames import HEADER, NUMBER, around_number, frame_size
from farm_client.protocol.infos import Array
from farm_client.protocol.joining import Columns
from farm_client.protocol.messages import Op
from farm_client.protocol.rows import Rows
from farm_client.protocol.values import Message

LARGEST_BYTES = 1 << 22  # past this, a lane saves too small a part of the cost to be worth its memory


class Room:
    """`parts`, `rows` and `digests` are views of `frame`, so they last only until the next reply."""

    def __init__(self, tree: bytes, size: int, ids: Array) -> None:
        self.frame = bytearray(HEADER.size + len(tree) + size)
        self._before, self._after = around_number(Op.REPLY, tree, size)
        self._view(tree, memoryview(self.frame)[-size:], ids)

    @property
    def stale(self) -> bool:
        return False

    def accept(self, count: int, number: bytes) -> bool:
        """Whether the `count` bytes that have come into `frame` are all of that reply, in our layout."""
        return count == len(self.frame) and self.frame.startswith(self._before + number + self._after)

    def awaits_more(self, count: int) -> bool:
        """Whether they are only a part of a frame that fits."""
        return count < HEADER.size or count < frame_size(self.frame) <= len(self.frame)

    def vacate(self) -> None:
        """Says that the last reply's rows have been handed out."""

    def _view(self, tree: bytes, blob: memoryview, ids: Array) -> None:
        self.parts, notes = decode_batch(Message(tree, blob.toreadonly()), lambda blob: blob)
        self.rows = Rows.read(self.parts[0], ids)
        self.rows.columns = Columns.of(self.rows)
        self.digests = np.frombuffer(blob[len(blob) - 4 * len(notes.digests) :], "<u4") if notes else None


class PatchedRoom(Room):
    """For compressed replies. Its views are of the decompressor's history, which each reply patches."""

    def __init__(self, tree: bytes, size: int, ids: Array, decompressor: Decompressor) -> None:
        self.frame = bytearray(HEADER.size + len(tree) + size // 2)  # a larger one is seldom compressed
        self._tree, self._size = tree, size
        self._decompressor, self._history = decompressor, decompressor.history
        self._view(tree, self._history.view(np.uint8)[:size].data, ids)

    @property
    def stale(self) -> bool:
        """Another reply came while our rows were in use, and the history moved out."""
        return self._decompressor.history is not self._history

    def accept(self, count: int, number: bytes) -> bool:
        tree, decompressor = self._tree, self._decompressor
        sent = count - HEADER.size - len(tree)
        if sent <= 0 or decompressor.history is not self._history:
            return False
        head = HEADER.pack(Op.REPLY, True, *NUMBER.unpack(number), len(tree), sent, self._size)
        if not self.frame.startswith(head + tree):
            return False
        decompressor.loan = None
        decompressor.decompress(memoryview(self.frame)[count - sent : count], self._size)
        decompressor.loan = weakref.ref(self)
        return True

    def vacate(self) -> None:
        self._decompressor.loan = None
