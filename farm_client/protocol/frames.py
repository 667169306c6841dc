"""Messages as frames on a byte stream, with lossless compression of their arrays."""

from __future__ import annotations

import struct
from typing import Any, Literal, NamedTuple

import lz4.block
import numpy as np

from farm_client.protocol import VERSION, limits
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.values import Buffer, Message

Compress = bool | Literal["auto"]

# A stream starts with this, then a ticket, in the clear: the daemon routes by it.
STREAM_PREFIX = b"FARM" + bytes([VERSION])
TICKET_BYTES = 16

# op, compressed?, call number, tree bytes, blob bytes as sent, blob bytes when decompressed
HEADER = struct.Struct("<BBQIII")

_WORTH_TRYING = 4096
_PAYS = 3  # at this ratio lz4 is quick enough to beat a fast link
_LZ4_BEST_RATIO = 255
_NOTHING = np.empty(0, np.uint8)


class Frame(NamedTuple):
    op: int
    number: int
    message: Message


def _xor(data: np.ndarray[Any, Any], previous: np.ndarray[Any, Any], out: np.ndarray[Any, Any]) -> None:
    shared = min(len(data), len(previous))
    np.bitwise_xor(data[:shared], previous[:shared], out=out[:shared])
    out[shared:] = data[shared:]


class FrameWriter:
    """Compresses a blob as its XOR with the last compressed one, since frames differ little."""

    def __init__(self, compress: Compress = False) -> None:
        self.compress = compress
        self._previous = self._delta = _NOTHING
        self._poor = 0  # tries in a row that did not pay
        self._rest = 0  # blobs to pass over before the next try

    def write(self, op: int, number: int, message: Message) -> list[Buffer]:
        tree, blob = message
        size = len(blob)
        compressed = size >= _WORTH_TRYING and self._should_try()
        if compressed:
            blob = self._compress(blob)
        head = HEADER.pack(op, compressed, number, len(tree), len(blob), size)
        return [b"".join((head, tree, blob))] if len(blob) < 1 << 18 else [head + tree, blob]

    def _should_try(self) -> bool:
        if self.compress != "auto":
            return bool(self.compress)
        self._rest -= 1
        return self._rest < 0

    def _compress(self, blob: Buffer) -> bytes:
        data = np.frombuffer(blob, np.uint8)
        if len(self._delta) != len(data):
            self._delta = np.empty_like(data)
        _xor(data, self._previous, self._delta)
        self._previous = data
        packed: bytes = lz4.block.compress(self._delta, store_size=False)
        self._poor = 0 if len(packed) * _PAYS <= len(data) else self._poor + 1
        # Tries come in pairs: the first has only an old blob to lean on.
        if self._poor and self._poor % 2 == 0:
            self._rest = 8 << min(self._poor, 8)
        return packed


class FrameReader:
    """Bytes go into `room()`; `filled` then gives each whole frame, valid until the next `room()`."""

    def __init__(self) -> None:
        self.limit: int | None = None  # a tighter one than the protocol's, for a handshake
        self._buffer = memoryview(bytearray(1 << 16))
        self._start = self._end = 0
        self._previous = _NOTHING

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
        return Frame(op, number, Message(buffer[tree_at:blob_at], blob))

    def _check(self, compressed: int, tree_size: int, sent_size: int, blob_size: int) -> None:
        limits.check_message(tree_size + blob_size)
        if self.limit is not None:
            limits.check("The size of a handshake", tree_size + blob_size, self.limit, "Send a hello first.")
        possible = blob_size // _LZ4_BEST_RATIO <= sent_size <= blob_size + blob_size // 128 + 64
        if compressed != 1 or not possible or self.limit is not None:
            raise ProtocolError("A frame's header is malformed.")

    def _decompress(self, packed: memoryview, size: int) -> memoryview:
        try:
            delta = lz4.block.decompress(packed, uncompressed_size=size, return_bytearray=True)
        except (lz4.block.LZ4BlockError, ValueError) as error:
            raise ProtocolError("A frame's compressed blob is malformed.") from error
        if len(delta) != size:
            raise ProtocolError("A frame's compressed blob is shorter than its header says.")
        data = np.frombuffer(delta, np.uint8)
        _xor(data, self._previous, data)
        self._previous = data
        return memoryview(delta)
