"""A short cut through wire and decoder for a step whose actions are laid out like the last.

It is the worker's half of `farm_client.lane`, and has the same reason.
"""

from __future__ import annotations

from time import monotonic

from farm_client.protocol.columns import MARK, view_array
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.frames import HEADER, NUMBER, Frame, around_number
from farm_client.protocol.infos import Array
from farm_client.protocol.messages import Op
from farm_client.protocol.values import Message
from farm_client.transport.wire import NOT_NOW, READ, Wire

_LARGEST_BYTES = 1 << 18  # a larger request seldom comes in one part
_PATIENCE_SECONDS = 1.0
_pack = NUMBER.pack


class Lane:
    """Good for one wire and one layout of the actions."""

    def __init__(self, wire: Wire, op: int, tree: bytes, size: int) -> None:
        self.wire, self.layout = wire, (op, tree, size)
        self._before, self._after = around_number(op, tree, size)
        self._frame = bytearray(HEADER.size + len(tree) + size)
        self._actions = view_array(Message(tree, memoryview(self._frame)[-size:]))
        self._only_ours = [(wire.fd, READ)]

    def take(self, number: int) -> Array | None:
        """The actions of step `number`, if they are what comes next. Anything else is left for the wire."""
        wire, frame = self.wire, self._frame
        if wire.sending or wire.reader.end:
            return None
        if wire.wait(wire.poller, monotonic() + _PATIENCE_SECONDS) != self._only_ours:
            return None
        try:
            count = wire.socket.recv_into(frame)
        except NOT_NOW:
            return None
        if count != len(frame) or not frame.startswith(self._before + _pack(number) + self._after):
            wire.reader.put(memoryview(frame)[:count])
            return None
        return self._actions.copy()


def lane_after(wire: Wire, frame: Frame, lane: Lane | None) -> Lane | None:
    """The lane for steps like this one: `lane`, a new one, or None."""
    op, _, (tree, blob) = frame
    if op not in (Op.STEP, Op.STEP_BATCH) or tree[:2] != MARK or not 0 < len(blob) < _LARGEST_BYTES:
        return None
    layout = op, bytes(tree), len(blob)
    if lane and lane.wire is wire and lane.layout == layout:
        return lane
    try:
        return Lane(wire, *layout)
    except ProtocolError:  # the holder has been told
        return None
