"""Messages as frames on a byte stream."""

import struct
from typing import Any

import numpy as np
from msgspec import Struct

from farm_client.protocol import VERSION, limits
from farm_client.protocol.compression import WORTH_TRYING, Compress, Compressor, Decompressor
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.values import Buffer, Message
from farm_client.protocol.values import Outgoing as Outgoing

# A stream starts with this, then a ticket, in the clear: the daemon routes by it.
STREAM_PREFIX = b"FARM" + bytes([VERSION])
TICKET_BYTES = 16

# op, compressed?, call number, tree bytes, blob bytes as sent, blob bytes when decompressed
HEADER = struct.Struct("<BBQIII")

_SMALL_BYTES = 4096  # up to here, a copy of a part of a frame is quicker than a view
_READ_BYTES = 1 << 16
_TRUSTED_BYTES = 4 << 20  # we set aside twice this for a frame, or twice the longest so far

_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code
_HEADER_BYTES, _pack, _unpack = HEADER.size, HEADER.pack, HEADER.unpack_from


class Frame(Struct, frozen=True, gc=False):
    op: int
    number: int
    message: Message


class FrameWriter:
    def __init__(self, compress: Compress = False, *, gathers: bool = False) -> None:
        """`gathers` says that several buffers can be sent in one go. Else a copy beats sending each."""
        self._compressor = Compressor(compress)
        self._joins_below = 1 << 15 if gathers else 1 << 17

    def write(self, op: int, number: int, message: Outgoing) -> bytes | list[Buffer]:
        tree, blob = message
        if type(blob) is not list:
            if (size := len(blob)) < WORTH_TRYING:
                return _pack(op, False, number, len(tree), size, size) + tree + blob  # type: ignore[operator]
            blob = [blob]
        elif (size := sum(map(len, blob))) < WORTH_TRYING:
            return _pack(op, False, number, len(tree), size, size) + tree + b"".join(blob)
        sent_size = size
        if compressed := self._compressor.should_try():
            blob = [self._compressor.compress(blob, size)]
            sent_size = len(blob[0])
        pieces = [_pack(op, compressed, number, len(tree), sent_size, size) + tree, *blob]
        return b"".join(pieces) if sent_size < self._joins_below else pieces


class FrameReader:
    """Each frame keeps the bytes that it came in, so arrays may be views of it for as long as they like.

    While there is `room`, receive into that and call `filled`. Else `feed` up to `wanted` bytes.
    """

    def __init__(self, limit: int | None = None) -> None:
        """`limit` is a tighter one than the protocol's, for a handshake."""
        self.held = b""  # what has come after the last frame
        self.room: memoryview | None = None  # for the rest of a frame that has begun
        self.wanted = _READ_BYTES
        self._buffer = memoryview(b"")  # whose end is that room
        self._trusted = _TRUSTED_BYTES
        self._limit = limit or limits.MESSAGE_BYTES
        self._decompressor = Decompressor()

    def lift_limit(self) -> None:
        self._limit = limits.MESSAGE_BYTES

    def feed(self, data: Any) -> Frame | None:
        """The next frame, once it is whole. If bytes are `held` after it, feed b"" to get the next."""
        if self.held:
            data, self.held = self.held + data, b""
        try:
            op, compressed, number, tree_size, sent_size, blob_size = _unpack(data)
        except struct.error:
            self.held = data
            return None
        if compressed or sent_size != blob_size or tree_size + blob_size > self._limit:
            self._check(compressed, tree_size, sent_size, blob_size)
        blob_at = _HEADER_BYTES + tree_size
        if len(data) != (end := blob_at + sent_size):
            if len(data) < end:
                self._make_room(data, end)
                return None
            self.held = data[end:]
        if end <= _SMALL_BYTES:
            tree, blob = data[_HEADER_BYTES:blob_at], data[blob_at:end]
        else:
            tree, blob = bytes(data[_HEADER_BYTES:blob_at]), memoryview(data)[blob_at:end]
        if compressed:
            blob = self._decompressor.decompress(blob, blob_size)
        return Frame(op, number, _new(Message, (tree, blob)))

    def filled(self, count: int) -> Frame | None:
        """As `feed`, for `count` bytes that are now at the start of `room`."""
        assert self.room
        self.room = self.room[count:] or None
        if self.room:
            return None
        buffer, self._buffer = self._buffer, memoryview(b"")
        self._trusted = max(self._trusted, len(buffer))
        return self.feed(buffer if len(buffer) > _SMALL_BYTES else bytes(buffer))

    def _make_room(self, start: Buffer, size: int) -> None:
        """Memory grows with the bytes that have come, and not with a size that the peer merely claims."""
        # What is fed must be copied here. So feed little of the next frame, if it is likely to be long too.
        self.wanted = _SMALL_BYTES if size > _READ_BYTES else _READ_BYTES
        self._buffer = np.empty(min(size, max(2 * self._trusted, 4 * len(start))), np.uint8).data
        self._buffer[: len(start)] = start
        self.room = self._buffer[len(start) :]

    def _check(self, compressed: int, tree_size: int, sent_size: int, blob_size: int) -> None:
        limits.check_message(tree_size + blob_size)
        limits.check("The size of a handshake", tree_size + blob_size, self._limit, "Send a hello first.")
        possible = sent_size <= blob_size + blob_size // 32 + 64
        if compressed != 1 or not possible or self._limit != limits.MESSAGE_BYTES:
            raise ProtocolError("A frame's header is malformed.")
