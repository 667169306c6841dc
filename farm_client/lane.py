"""A short cut past lease, stream and wire for the commonest call: a step that is just like the last.

Between two steps an env pushes our code out of the caches, so each line costs many times what it would
in a loop. A lane therefore keeps its step off the lease's books. Whatever else uses the lease first has
the lane hand that step over: another call, or a reply that looks different or is late.
"""

from __future__ import annotations

from time import monotonic

from farm_client.lease import Call, Lease
from farm_client.protocol.columns import MARK, view_array
from farm_client.protocol.frames import NUMBER, around_number
from farm_client.protocol.infos import Array
from farm_client.protocol.values import Message
from farm_client.rooms import LARGEST_BYTES, PatchedRoom, Room
from farm_client.stream import Layout, Request
from farm_client.transport.wire import NOT_NOW

# A lane is torn while it is closed or at work. If an interrupt leaves it so, a new stream sorts things out.
IDLE, AWAITING, TORN = range(3)
_pack = NUMBER.pack


class Lane:
    """Good for one wire, one layout of the actions and one of the replies.

    It is open while it is `lease.lane`, and all its steps in that time share one `Call`.
    """

    def __init__(self, lease: Lease, step: Call, ids: Array, layout: Layout) -> None:
        group = lease.group
        assert group.stream.wire
        self._lease, self._lock, self._seen = lease, lease.lock, group.seen
        self._stream, self.wire, self._socket = group.stream, group.stream.wire, group.stream.wire.socket
        self.layouts = step.message.tree, layout
        self.state, self.call = TORN, step
        self._number = self._late_number = 0
        self._tree, self._blob = bytes(step.message.tree), b""
        actions = view_array(step.message)
        self.dtype, self._shape = actions.dtype, actions.shape
        self._before, self._after = around_number(step.op, self._tree, actions.nbytes)
        tree, size, compressed = layout
        decompressor = self.wire.reader.decompressor
        self.room = PatchedRoom(tree, size, ids, decompressor) if compressed else Room(tree, size, ids)
        self._other_room = Room(tree, size, ids) if self._seen else self.room
        self._unrecorded: tuple[Request, Room] | None = None
        self._count = 0  # of the reply's bytes that have come

    def send(self, actions: Array) -> Call | None:
        """As `Lease.submit`. None if the actions must go that way."""
        # First, since a forked child's wires are closed, and its copy of the lock may be held for ever.
        if self.wire.closed or actions.dtype != self.dtype or actions.shape != self._shape:
            return None
        with self._lock:
            return self.depart(actions) if self.state == IDLE or self._open() else None

    def take(self) -> bool:
        """As `Lease.poll`. If the reply is not in our layout, the lease takes over."""
        with self._lock:
            if self.state == AWAITING:
                return self.arrive()
            self.hand_over()
        return False

    def depart(self, actions: Array) -> Call:
        """As `send`, for an idle lane that no other thread can reach, and actions of its form."""
        self.state = TORN
        self._number += 1
        self._blob = actions.tobytes()
        call = self.call
        call.done = False
        frame = self._before + _pack(self._number) + self._after + self._blob
        try:
            sent = self._socket.send(frame)
        except OSError:  # the wire will meet it again, and deal with it
            sent = 0
        self.wire.bytes_moved += sent
        if sent == len(frame):
            self.state = AWAITING
        else:
            self.wire.sending.append(frame[sent:])
            self.state = AWAITING
            self.hand_over()
        return call

    def arrive(self) -> bool:
        """As `take`, for an awaiting lane that no other thread can reach."""
        self.state = TORN
        room, count = self.room, self._count
        try:
            while more := self._socket.recv_into(memoryview(room.frame)[count:] if count else room.frame):
                count += more
                if room.accept(count, _pack(self._number)):
                    self.wire.bytes_moved += count
                    if self._seen:
                        self._finish_for_recovery(room)
                    self._count, self.call.done, self.state = 0, True, IDLE
                    return True
                if not room.awaits_more(count):
                    break
        except NOT_NOW:
            self._count, self.state = count, AWAITING
            return False
        except OSError:  # reading again will tell
            pass
        self._count, self.state = count, AWAITING
        self.hand_over()
        return False

    def hand_over_if_late(self) -> None:
        """A lane keeps no deadline, so a step that is still there at the next look goes to the lease."""
        if self.state != AWAITING or self._number == self._late_number:
            self.hand_over()
        self._late_number = self._number

    def hand_over(self) -> None:
        """Closes the lane. A step that is under way goes on as if it had been submitted."""
        lease, stream, call = self._lease, self._stream, self.call
        with self._lock:
            if lease.lane is not self:
                return
            state, self.state = self.state, TORN
            call.lane, stream.number = None, self._number
            self._record()
            if not call.done:
                self.room.vacate()
                self.wire.reader.put(memoryview(self.room.frame)[: self._count])
                self.wire.bytes_moved += self._count
                call.message, call.parts, call.rows = Message(self._tree, self._blob), [], None
                stream.request, stream.reply, stream.deadline = call, None, monotonic() + stream.timeout
                if not lease.calls:  # else an interrupt has made us do this twice
                    lease.calls.append(call)
            stream.broken = state == TORN
            lease.lane = None

    def _open(self) -> bool:
        lease, stream, group = self._lease, self._stream, self._lease.group
        if lease.lane or lease.calls or group.down or group.former or group.closed or stream.broken:
            return False
        if group.stream is not stream or stream.wire is not self.wire or self.wire.reader.end:
            return False
        call = self.call = Call(self.call.op, self.call.message)
        call.lane, call.parts, call.rows, call.done = self, self.room.parts, self.room.rows, True
        self._number, self._count = stream.number, 0
        lease.lane = self
        return True

    def _finish_for_recovery(self, room: Room) -> None:
        """Recovery needs this reply until the next is whole, so the rooms take turns."""
        call = self.call
        call.parts, call.rows = room.parts, room.rows
        self._unrecorded = Request(call.op, Message(self._tree, self._blob)), room
        self.room, self._other_room, call.done = self._other_room, room, True
        self._record()

    def _record(self) -> None:
        """Safe to repeat, which `hand_over` does after an interrupt."""
        if self._seen and self._unrecorded and self.call.done:
            step, room = self._unrecorded
            self._seen.add(step.op, room.parts)
            if room.digests is not None:
                self._lease.group.journal.record_step(step, room.digests.tolist())
        self._unrecorded = None


def lane_after(lease: Lease, step: Call, ids: Array, lane: Lane | None) -> Lane | None:
    """The lane for steps like this finished one: `lane`, a new one, or None."""
    group = lease.group
    stream, layout = group.stream, group.stream.layout
    if group.former or not (stream.request is step and layout and step.message.tree[:2] == MARK):
        return lane
    fits = lane and lane.wire is stream.wire and lane.layouts == (step.message.tree, layout)
    if lane and fits and not lane.room.stale:
        return lane
    _, size, compressed = layout
    # Patching would take the last reply from recovery.
    if size > LARGEST_BYTES or (compressed and group.seen):
        return None
    try:
        return Lane(lease, step, ids, layout)
    except ValueError:  # the reply does not fit its envs, which the long way reports
        return None
