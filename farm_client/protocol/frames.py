"""Messages as frames on a byte stream."""

from __future__ import annotations

import struct
import weakref
from typing import Any, NamedTuple

import numpy as np

from farm_client.protocol import VERSION, limits
from farm_client.protocol.compression import WORTH_TRYING, Compressor, Decompressor
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.values import Buffer, Message

# A stream starts with this, then a ticket, in the clear: the daemon routes by it.
STREAM_PREFIX = b"FARM" + bytes([VERSION])
TICKET_BYTES = 16

# op, compressed?, call number, tree bytes, blob bytes as sent, blob bytes when decompressed
HEADER = struct.Struct("<BBQIII")
NUMBER = struct.Struct("<Q")

_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code
_HEADER_BYTES = HEADER.size
_LOAN_BYTES = 1 << 14


class Frame(NamedTuple):
    op: int
    number: int
    message: Message


class Pieces(NamedTuple):
    """A message whose blob has not been joined, since copying it would take long."""

    tree: Buffer
    pieces: list[Buffer]


Outgoing = Message | Pieces


def around_number(op: int, tree: bytes, size: int) -> tuple[bytes, bytes]:
    """For many plain frames of one layout: what comes before the call number, and from there to the blob."""
    head = HEADER.pack(op, False, 0, len(tree), size, size) + tree
    return head[:2], head[2 + NUMBER.size :]


def frame_size(data: Buffer, start: int = 0) -> int:
    """Of the frame whose header is at `start`."""
    *_, tree_size, sent_size, _ = HEADER.unpack_from(data, start)
    return int(HEADER.size + tree_size + sent_size)


class FrameWriter:
    def __init__(self, *, gathers: bool = False) -> None:
        """`gathers` says that several buffers can be sent in one go. Else a copy beats sending each."""
        self.compressor = Compressor()
        self._joins_below = 1 << 15 if gathers else 1 << 17

    def write(self, op: int, number: int, message: Outgoing) -> list[Buffer]:
        tree, blob = message
        if type(blob) is not list and (size := len(blob)) < WORTH_TRYING:
            return [HEADER.pack(op, False, number, len(tree), size, size) + tree + blob]  # type: ignore[operator]
        pieces = blob if isinstance(blob, list) else [blob]
        size = sent_size = sum(map(len, pieces))
        if compressed := size >= WORTH_TRYING and self.compressor.should_try():
            pieces = [self.compressor.compress(pieces, size)]
            sent_size = len(pieces[0])
        pieces = [HEADER.pack(op, compressed, number, len(tree), sent_size, size) + tree, *pieces]
        return [b"".join(pieces)] if sent_size < self._joins_below else pieces


class FrameReader:
    """Bytes go into `room()`; `filled` then gives each whole frame, valid until the next `room()`."""

    def __init__(self) -> None:
        self.limit: int | None = None  # a tighter one than the protocol's, for a handshake
        self._buffer = memoryview(bytearray(1 << 16))
        self._start = 0
        self.end = 0  # of the bytes that are held, and 0 with none
        self.decompressor = Decompressor()
        self.compressed = False  # the latest frame
        self.loan: weakref.ref[Any] | None = None

    def room(self) -> memoryview:
        if self.loan:
            self._end_loan()
        if not self.end:
            return self._buffer
        if self.end == len(self._buffer):
            # Grows with the bytes that have come, never with a size that the peer claims.
            self._move_out(max(2 * (self.end - self._start), len(self._buffer)))
        return self._buffer[self.end :]

    def put(self, data: Buffer) -> None:
        """Takes bytes that were received elsewhere. `filled(0)` then looks for a frame."""
        self._end_loan()
        if len(self._buffer) - self.end < len(data):
            self._move_out(2 * (self.end - self._start + len(data)))
        self._buffer[self.end : self.end + len(data)] = data
        self.end += len(data)

    def holds_frame(self) -> bool:
        held = self.end - self._start
        return held >= _HEADER_BYTES and held >= frame_size(self._buffer, self._start)

    def keep(self, blob: Buffer) -> Any:
        """The latest frame's blob, read-only, for as long as something refers to it.

        A large one is only lent. Most are let go of before the next frame, and then nothing is copied.
        """
        if len(blob) < _LOAN_BYTES:
            return bytes(blob)
        loan = np.frombuffer(memoryview(blob).toreadonly(), np.uint8)
        (self.decompressor if self.compressed else self).loan = weakref.ref(loan)
        return loan

    def filled(self, count: int) -> Frame | None:
        self.end = held = self.end + count
        buffer, start = self._buffer, self._start
        if held < (tree_at := start + _HEADER_BYTES):
            return None
        op, compressed, number, tree_size, sent_size, blob_size = HEADER.unpack_from(buffer, start)
        if (
            compressed
            or sent_size != blob_size
            or tree_size + blob_size > (self.limit or limits.MESSAGE_BYTES)
        ):
            self._check(compressed, tree_size, sent_size, blob_size)
        blob_at = tree_at + tree_size
        end = blob_at + sent_size
        if held == end:
            self._start = self.end = 0
        elif held < end:
            return None
        else:
            self._start = end
        blob = buffer[blob_at:end]
        self.compressed = compressed
        if compressed:
            blob = self.decompressor.decompress(blob, blob_size)
        frame: Frame = _new(Frame, (op, number, _new(Message, (buffer[tree_at:blob_at], blob))))
        return frame

    def _end_loan(self) -> None:
        if self.loan and self.loan() is not None:
            self._move_out(len(self._buffer))
        self.loan = None

    def _move_out(self, size: int) -> None:
        held = self._buffer[self._start : self.end]
        self._buffer = np.empty(size, np.uint8).data
        self._buffer[: len(held)] = held
        self._start, self.end = 0, len(held)

    def _check(self, compressed: int, tree_size: int, sent_size: int, blob_size: int) -> None:
        limits.check_message(tree_size + blob_size)
        if self.limit is not None:
            limits.check("The size of a handshake", tree_size + blob_size, self.limit, "Send a hello first.")
        possible = sent_size <= blob_size + blob_size // 32 + 64
        if compressed != 1 or not possible or self.limit is not None:
            raise ProtocolError("A frame's header is malformed.")
