"""Messages as frames on a byte stream."""

import struct
from typing import Any, NamedTuple

from msgspec import Struct

from farm_client.protocol import VERSION, limits
from farm_client.protocol.compression import WORTH_TRYING, Compress, Compressor, Decompressor
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.values import Buffer, Message

# A stream starts with this, then a ticket, in the clear: the daemon routes by it.
STREAM_PREFIX = b"FARM" + bytes([VERSION])
TICKET_BYTES = 16

# op, compressed?, call number, tree bytes, blob bytes as sent, blob bytes when decompressed
HEADER = struct.Struct("<BBQIII")

_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code
_HEADER_BYTES, _pack, _unpack = HEADER.size, HEADER.pack, HEADER.unpack_from


class Frame(Struct, frozen=True, gc=False):
    op: int
    number: int
    message: Message


class Pieces(NamedTuple):
    """A message whose blob has not been joined, since copying it would take long."""

    tree: bytes
    pieces: list[Buffer]


Outgoing = Message | Pieces


class FrameWriter:
    def __init__(self, compress: Compress = False, *, gathers: bool = False) -> None:
        """`gathers` says that several buffers can be sent in one go. Else a copy beats sending each."""
        self._compressor = Compressor(compress)
        self._joins_below = 1 << 15 if gathers else 1 << 17

    def write(self, op: int, number: int, message: Outgoing) -> bytes | list[Buffer]:
        tree, blob = message
        if type(blob) is not list and (size := len(blob)) < WORTH_TRYING:
            return _pack(op, False, number, len(tree), size, size) + tree + blob  # type: ignore[operator]
        pieces = blob if isinstance(blob, list) else [blob]
        size = sent_size = sum(map(len, pieces))
        if compressed := size >= WORTH_TRYING and self._compressor.should_try():
            pieces = [self._compressor.compress(pieces, size)]
            sent_size = len(pieces[0])
        pieces = [_pack(op, compressed, number, len(tree), sent_size, size) + tree, *pieces]
        return b"".join(pieces) if sent_size < self._joins_below else pieces


class FrameReader:
    """Each frame keeps the bytes that it came in, so arrays may be views of it for as long as they like."""

    def __init__(self, limit: int | None = None) -> None:
        """`limit` is a tighter one than the protocol's, for a handshake."""
        self.held = bytearray()  # grows with the bytes that have come, never with a size that the peer claims
        self._needed = 0  # before it is worth looking at `held` again
        self._limit = limit or limits.MESSAGE_BYTES
        self._decompressor = Decompressor()

    def lift_limit(self) -> None:
        self._limit = limits.MESSAGE_BYTES

    def feed(self, data: bytes | bytearray) -> Frame | None:
        """The next frame, once it is whole. If bytes are `held` after it, feed b"" to get the next."""
        if self.held:
            self.held += data
            if len(self.held) < self._needed:
                return None
            data, self.held = self.held, bytearray()
        try:
            op, compressed, number, tree_size, sent_size, blob_size = _unpack(data)
        except struct.error:
            self.held, self._needed = bytearray(data), _HEADER_BYTES
            return None
        if compressed or sent_size != blob_size or tree_size + blob_size > self._limit:
            self._check(compressed, tree_size, sent_size, blob_size)
        blob = memoryview(data)[(blob_at := _HEADER_BYTES + tree_size) :]
        if len(data) != (end := blob_at + sent_size):
            if len(data) < end:
                self.held, self._needed = bytearray(data), end
                return None
            blob, self.held, self._needed = blob[:sent_size], bytearray(data[end:]), 0
        if compressed:
            blob = self._decompressor.decompress(blob, blob_size)
        return Frame(op, number, _new(Message, (bytes(data[_HEADER_BYTES:blob_at]), blob)))

    def _check(self, compressed: int, tree_size: int, sent_size: int, blob_size: int) -> None:
        limits.check_message(tree_size + blob_size)
        limits.check("The size of a handshake", tree_size + blob_size, self._limit, "Send a hello first.")
        possible = sent_size <= blob_size + blob_size // 32 + 64
        if compressed != 1 or not possible or self._limit != limits.MESSAGE_BYTES:
            raise ProtocolError("A frame's header is malformed.")
