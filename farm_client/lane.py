"""A short cut past lease, stream and wire for the commonest call: a step that is just like the last.

Between two steps an env pushes our code out of the caches, so each line costs many times what it would
in a loop. A lane therefore keeps its step off the lease's books. Whatever else uses the lease first has
the lane hand that step over: another call, or a reply that looks different, comes in parts or is late.
"""

from __future__ import annotations

from time import monotonic

from farm_client.lease import Call, Lease
from farm_client.protocol.columns import MARK, view_array
from farm_client.protocol.frames import head_writer
from farm_client.protocol.infos import Array
from farm_client.protocol.values import Message
from farm_client.rooms import LARGEST_BYTES, PatchedRoom, Room
from farm_client.stream import Layout, Request
from farm_client.wire import NOT_NOW


class Lane:
    """Good for one wire, one layout of the actions and one of the replies.

    It is *open* while it is `lease.lane`. All its steps until it is handed over share one `Call`.
    """

    def __init__(self, lease: Lease, step: Call, ids: Array, layout: Layout) -> None:
        group = lease.group
        assert group.stream.wire
        self._lease, self._lock, self._seen = lease, lease.lock, group.seen
        self._stream, self.wire, self._socket = group.stream, group.stream.wire, group.stream.wire.socket
        self.layouts = step.message.tree, layout
        self._call, self._tree, self._blob = step, bytes(step.message.tree), b""
        actions = view_array(step.message)
        self._form = actions.dtype, actions.shape
        self._head, self._rest = head_writer(step.op, self._tree, actions.nbytes)
        tree, size, compressed = layout
        decompressor = self.wire.reader.decompressor
        self.room = PatchedRoom(tree, size, ids, decompressor) if compressed else Room(tree, size, ids)
        self._other_room = Room(tree, size, ids) if self._seen else self.room

    def send(self, actions: Array) -> Call | None:
        """As `Lease.submit`. None if the actions must go that way."""
        stream, wire = self._stream, self.wire
        # First, since a forked child's wires are closed, and its copy of the lock may be held for ever.
        if wire.closed or (actions.dtype, actions.shape) != self._form:
            return None
        with self._lock:
            if stream.broken or not (self._lease.lane is self or self._open()):
                return None
            if not (call := self._call).done:
                return None
            stream.broken = True  # after an interrupt, a new stream finds out what was sent
            stream.number += 1
            self._blob = actions.tobytes()
            call.done = False
            frame = self._head(stream.number, *self._rest) + self._blob
            try:
                sent = self._socket.send(frame)
            except NOT_NOW:
                sent = 0
            except OSError:
                self.hand_over()
                return call
            wire.bytes_moved += sent
            if sent < len(frame):
                wire.sending.append(frame[sent:])
                self.hand_over()
            stream.broken = False
        return call

    def take(self, call: Call) -> bool:
        """As `Lease.poll`, if the whole reply has come and has our layout. Else it is left for that."""
        stream, room = self._stream, self.room
        with self._lock:
            if call.lane is not self or call.done or stream.broken:
                return False
            stream.broken = True
            try:
                count = self._socket.recv_into(room.frame)
            except NOT_NOW:
                count = 0
            except OSError:
                return False
            self.wire.bytes_moved += count
            if not room.accept(count, stream.number):
                self.wire.reader.put(memoryview(room.frame)[:count])
                self.hand_over()
                stream.broken = False
                return False
            call.parts, call.rows, call.done = room.parts, room.rows, True
            if self._seen:
                self._record(call, room)
            stream.broken = False
        return True

    def hand_over(self) -> None:
        """Closes the lane. A step that is under way goes on as if it had been submitted."""
        lease, stream = self._lease, self._stream
        with self._lock:
            if lease.lane is not self:
                return
            call = self._call
            call.lane = None
            if not call.done:
                call.message, call.parts, call.rows = Message(self._tree, self._blob), [], None
                stream.request, stream.reply, stream.deadline = call, None, monotonic() + stream.timeout
                if not lease.calls:  # else an interrupt came between this and the next line
                    lease.calls.append(call)
            lease.lane = None

    def _open(self) -> bool:
        lease, stream = self._lease, self._stream
        group = lease.group
        if lease.lane or lease.calls or group.down or group.former or group.closed:
            return False
        if group.stream is not stream or stream.wire is not self.wire:
            return False
        call = Call(self._call.op, self._call.message)
        call.lane, call.done = self, True
        self._call, lease.lane = call, self
        return True

    def _record(self, call: Call, room: Room) -> None:
        """Recovery's books cannot wait, and it needs this reply until the next is whole."""
        assert self._seen
        self._seen.add(call.op, room.parts)
        self.room, self._other_room = self._other_room, room
        if room.digests is not None:
            step = Request(call.op, Message(self._tree, self._blob))
            self._lease.group.journal.record_step(step, room.digests.tolist())


def lane_after(lease: Lease, step: Call, ids: Array, lane: Lane | None) -> Lane | None:
    """The lane for steps like this finished one: `lane`, a new one, or None."""
    group = lease.group
    stream, layout = group.stream, group.stream.layout
    if group.former or not (stream.request is step and layout and step.message.tree[:2] == MARK):
        return lane
    if (
        lane
        and lane.wire is stream.wire
        and lane.layouts == (step.message.tree, layout)
        and not lane.room.stale
    ):
        return lane
    _, size, compressed = layout
    # Patching the last reply would take it from recovery.
    if group.seen if compressed else size >= LARGEST_BYTES:
        return None
    return Lane(lease, step, ids, layout)
