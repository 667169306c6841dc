"""Messages as frames on a byte stream."""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from farm_client.protocol import VERSION, limits
from farm_client.protocol.compression import WORTH_TRYING, Compressor, Decompressor
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.values import Buffer, Message

# A stream starts with this, then a ticket, in the clear: the daemon routes by it.
STREAM_PREFIX = b"FARM" + bytes([VERSION])
TICKET_BYTES = 16

# op, compressed?, call number, tree bytes, blob bytes as sent, blob bytes when decompressed
HEADER = struct.Struct("<BBQIII")

_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code
_COPY_BYTES = 1 << 17  # up to here, one send of a joined frame beats two sends


class Frame(NamedTuple):
    op: int
    number: int
    message: Message


class FrameWriter:
    def __init__(self) -> None:
        self.compressor = Compressor()

    def write(self, op: int, number: int, message: Message) -> list[Buffer]:
        tree, blob = message
        size = len(blob)
        compressed = size >= WORTH_TRYING and self.compressor.should_try()
        if compressed:
            blob = self.compressor.compress(blob)
        head = HEADER.pack(op, compressed, number, len(tree), len(blob), size) + tree
        return [head + blob] if len(blob) < _COPY_BYTES else [head, blob]


class FrameReader:
    """Bytes go into `room()`; `filled` then gives each whole frame, valid until the next `room()`."""

    def __init__(self) -> None:
        self.limit: int | None = None  # a tighter one than the protocol's, for a handshake
        self._buffer = memoryview(bytearray(1 << 16))
        self._start = self._end = 0
        self._decompress = Decompressor().decompress

    @property
    def holds_bytes(self) -> bool:
        return self._end > self._start

    def room(self) -> memoryview:
        if not self._end:
            return self._buffer
        if self._end == len(self._buffer):
            # Grows with the bytes that have come, never with a size that the peer claims.
            held = self._buffer[self._start :]
            self._buffer = memoryview(bytearray(max(2 * len(held), len(self._buffer))))
            self._buffer[: len(held)] = held
            self._start, self._end = 0, len(held)
        return self._buffer[self._end :]

    def filled(self, count: int) -> Frame | None:
        self._end += count
        buffer, tree_at = self._buffer, self._start + HEADER.size
        if self._end < tree_at:
            return None
        op, compressed, number, tree_size, sent_size, blob_size = HEADER.unpack_from(buffer, self._start)
        if (
            compressed
            or sent_size != blob_size
            or tree_size + blob_size > (self.limit or limits.MESSAGE_BYTES)
        ):
            self._check(compressed, tree_size, sent_size, blob_size)
        blob_at = tree_at + tree_size
        end = blob_at + sent_size
        if self._end < end:
            return None
        if self._end == end:
            self._start = self._end = 0
        else:
            self._start = end
        blob = self._decompress(buffer[blob_at:end], blob_size) if compressed else buffer[blob_at:end]
        frame: Frame = _new(Frame, (op, number, _new(Message, (buffer[tree_at:blob_at], blob))))
        return frame

    def _check(self, compressed: int, tree_size: int, sent_size: int, blob_size: int) -> None:
        limits.check_message(tree_size + blob_size)
        if self.limit is not None:
            limits.check("The size of a handshake", tree_size + blob_size, self.limit, "Send a hello first.")
        possible = sent_size <= blob_size + blob_size // 32 + 64
        if compressed != 1 or not possible or self.limit is not None:
            raise ProtocolError("A frame's header is malformed.")
