"""Lossless compression of blobs: lz4 of the 8-byte words that differ from the last compressed blob.

One image differs little from the next. Finding the changes takes a single pass over the blob, and
the receiver only patches its copy: both are far quicker than lz4 over all the bytes.
"""

import weakref
from typing import Any, Literal

import lz4.block
import numpy as np

from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.values import Buffer

Compress = bool | Literal["auto"]
Words = np.ndarray[Any, Any]

WORTH_TRYING = 4096
_PAYS = 3  # at this ratio compressing is quick enough to beat a fast link
_LZ4_BEST_RATIO = 255


def _grown(history: Words, size: int) -> Words:
    """Room for `size` bytes. What has never been sent counts as zeros."""
    words = -(-size // 8)
    if len(history) >= words:
        return history
    return np.concatenate([history, np.zeros(words - len(history), np.uint64)])


def _runs(pieces: list[Buffer]) -> list[Buffer]:
    """The same bytes, in runs that start on a word. Only the large pieces at the front escape a copy."""
    for count, piece in enumerate(pieces[:-1]):
        if len(piece) % 8 or len(piece) < WORTH_TRYING:
            return [*pieces[:count], b"".join(pieces[count:])]
    return pieces


class Compressor:
    def __init__(self, mode: Compress) -> None:
        self._mode = mode
        self._history: Words = np.zeros(0, np.uint64)
        self._poor = 0  # tries in a row that did not pay
        self._rest = 0  # blobs to pass over before the next try

    def should_try(self) -> bool:
        if self._mode != "auto":
            return bool(self._mode)
        self._rest -= 1
        return self._rest < 0

    def compress(self, pieces: list[Buffer], size: int) -> bytes:
        """A bit for each word, the words whose bit is set, and the bytes past the last whole word."""
        self._history = history = _grown(self._history, size)
        differs = np.empty(size // 8, np.bool_)
        news, start = [], 0
        for run in _runs(pieces):
            stop = start + len(run) // 8
            words, old = np.frombuffer(run, np.uint64, stop - start), history[start:stop]
            changed = np.not_equal(words, old, differs[start:stop]).nonzero()[0]
            old[changed] = new = words[changed]
            news.append(new.tobytes())
            start = stop
        if tail := bytes(run[len(run) - size % 8 :]):
            history.view(np.uint8)[8 * start : size] = np.frombuffer(tail, np.uint8)
        packed: bytes = lz4.block.compress(b"".join([np.packbits(differs).tobytes(), *news, tail]))
        self._poor = 0 if len(packed) * _PAYS <= size else self._poor + 1
        # Tries come in pairs: the first is compared with a stale blob, so it seldom pays.
        if self._poor and self._poor % 2 == 0:
            self._rest = 8 << min(self._poor, 8)
        return packed


class Decompressor:
    def __init__(self) -> None:
        self._history: Words = np.zeros(0, np.uint64)
        self._last: weakref.ref[Any] | None = None  # the last blob, for as long as anything refers to it

    def decompress(self, packed: Buffer, size: int) -> memoryview:
        """The blob of `size` bytes, as a view of the history. If the last is still in use, that is copied."""
        if self._last and self._last() is not None:
            self._history = self._history.copy()
        count, tail = divmod(size, 8)
        mask_size = -(-count // 8)
        claimed = int.from_bytes(packed[:4], "little")
        if not mask_size + tail <= claimed <= min(mask_size + size, len(packed) * _LZ4_BEST_RATIO):
            raise ProtocolError("A compressed blob claims an impossible size.")
        try:
            data = np.frombuffer(lz4.block.decompress(packed), np.uint8)
        except (lz4.block.LZ4BlockError, ValueError) as error:
            raise ProtocolError("A compressed blob is malformed.") from error
        changed = np.unpackbits(data[:mask_size], count=count).view(np.bool_).nonzero()[0]
        if len(data) != mask_size + 8 * len(changed) + tail:
            raise ProtocolError("A compressed blob's length does not match its changes.")
        self._history = history = _grown(self._history, size)
        history[changed] = data[mask_size : len(data) - tail].view(np.uint64)
        # Through a memoryview, so that numpy makes this array, and not the history, the base of its views.
        blob = np.frombuffer(history.data, np.uint8, size)
        self._last = weakref.ref(blob)
        blob[8 * count :] = data[len(data) - tail :]
        return blob.data
