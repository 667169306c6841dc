"""A short cut through lease, stream and wire for the commonest call: a step that is just like the last.

Between two steps an env pushes our code out of the caches, so each layer costs many times what it would
in a loop. A lane does their work in one piece and keeps their books, so that they can take over at any
point: when a reply looks different, comes in parts or does not come.
"""

from __future__ import annotations

from time import monotonic
from typing import Any

import numpy as np

from farm_client.lease import Call, Lease
from farm_client.protocol.columns import MARK, decode_array, decode_batch
from farm_client.protocol.frames import HEADER
from farm_client.protocol.infos import Array
from farm_client.protocol.messages import Notes, Op
from farm_client.protocol.values import Message
from farm_client.wire import NOT_NOW

_LARGEST_BYTES = 1 << 18  # past this, the layers are too small a part of the cost
_pack = HEADER.pack
_new: Any = tuple.__new__  # skips a named tuple's constructor, which is Python code


class _Room:
    """Takes one reply's frame. `parts` are views of it, so they last only until the next."""

    def __init__(self, tree: bytes, size: int) -> None:
        self.frame = bytearray(HEADER.size + len(tree) + size)
        blob = memoryview(self.frame)[-size:].toreadonly()
        self.parts, notes = decode_batch(Message(tree, blob), lambda blob: blob)
        self.digests = np.frombuffer(blob[size - 4 * len(notes.digests) :], "<u4") if notes else None


class Lane:
    """Good for one wire, one layout of the actions and one of the replies."""

    def __init__(self, lease: Lease, step: Call, tree: bytes, size: int) -> None:
        self._lease, self._group, self._stream = lease, lease.group, lease.group.stream
        assert self._stream.wire
        self.wire = self._stream.wire
        self.layouts = step.message.tree, (tree, size)
        self._op, self._tree = step.op, step.message.tree
        actions = decode_array(step.message)
        self._form = actions.dtype, actions.shape
        self._sizes = len(self._tree), len(step.message.blob), len(step.message.blob)
        self._reply_tree, self._reply_sizes = tree, (len(tree), size, size)
        self._room = _Room(tree, size)
        # Recovery needs the last reply until the next is whole.
        self._other_room = _Room(tree, size) if self._group.seen else self._room
        self._sent: Call | None = None

    def send(self, actions: Array) -> Call | None:
        """As `Lease.submit`. None if the actions must go that way."""
        lease, stream, wire = self._lease, self._stream, self.wire
        # First, since a forked child's wires are closed, and its copy of the lock may be held for ever.
        if wire.closed or (actions.dtype, actions.shape) != self._form:
            return None
        with lease.lock:
            if lease.calls or stream.broken or stream.wire is not wire or self._group.stream is not stream:
                return None
            blob = actions.tobytes()
            self._sent = call = Call(self._op, _new(Message, (self._tree, blob)))
            lease.calls.append(call)
            stream.broken = True
            stream.number += 1
            stream.reply = None
            stream.request = call
            stream.deadline = monotonic() + stream.timeout
            frame = _pack(self._op, False, stream.number, *self._sizes) + self._tree + blob
            try:
                sent = wire.socket.send(frame)
            except NOT_NOW:
                sent = 0
            except OSError:
                return call
            wire.bytes_moved += sent
            if sent < len(frame):
                wire.sending.append(frame[sent:])
            stream.broken = False
        return call

    def take(self, call: Call) -> bool:
        """As `Lease.poll`, if the whole reply has come and has our layout. Else it is left for that."""
        lease, stream, wire, room = self._lease, self._stream, self.wire, self._room
        if call is not self._sent or stream.request is not call:
            return False
        with lease.lock:
            self._sent = None  # one try: after it, the wire's reader may hold a part
            if stream.broken or stream.reply or stream.wire is not wire or len(lease.calls) != 1:
                return False
            frame, stream.broken = room.frame, True
            try:
                count = wire.socket.recv_into(frame)
            except NOT_NOW:
                count = 0
            except OSError:
                return False
            wire.bytes_moved += count
            head = _pack(Op.REPLY, False, stream.number, *self._reply_sizes) + self._reply_tree
            if count != len(frame) or not frame.startswith(head):
                wire.reader.put(memoryview(frame)[:count])
                stream.broken = False
                return False
            notes = None if room.digests is None else Notes(digests=room.digests.tolist())
            self._room, self._other_room = self._other_room, room
            stream.reply, stream.broken = (room.parts, notes), False
            if self._group.seen:  # recovery has books of its own
                return lease.finish(call).done
            call.parts, call.done = room.parts, True
            lease.calls.popleft()
        return True


def lane_after(lease: Lease, step: Call, lane: Lane | None) -> Lane | None:
    """The lane for steps like this finished one: `lane`, a new one, or None."""
    stream = lease.group.stream
    if lease.group.former or not (stream.request is step and stream.layout and step.message.tree[:2] == MARK):
        return lane
    if lane and lane.wire is stream.wire and lane.layouts == (step.message.tree, stream.layout):
        return lane
    return Lane(lease, step, *stream.layout) if stream.layout[1] < _LARGEST_BYTES else None
