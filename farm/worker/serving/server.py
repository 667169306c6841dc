"""A worker's loop: it answers one stream at a time, and runs each request once."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
import sys
from pathlib import Path
from time import monotonic

import msgspec

from farm.worker.config import Assignment
from farm.worker.envs import user_modules
from farm.worker.process import files, forkable, helpers, status_block
from farm.worker.process.control_socket import Command
from farm.worker.process.progress import Progress
from farm.worker.process.snapshot_process import Copied
from farm.worker.process.state_paths import StatePaths
from farm.worker.process.token_files import Token
from farm.worker.serving import picture, requests
from farm.worker.serving.built_envs import BuiltEnvs
from farm.worker.serving.handshakes import SILENCE_SECONDS, WRONG_ID, Greeted, Handshakes, refuse
from farm.worker.serving.isolation import isolation_of
from farm.worker.serving.snapshots import Snapshots
from farm_client.protocol.errors import Failure, FarmError
from farm_client.protocol.frames import Frame, Outgoing
from farm_client.protocol.messages import CHANGES, STEPS, Hello, Notes, Op
from farm_client.protocol.replies import encode_reply
from farm_client.protocol.values import Message, encode
from farm_client.transport.wire import Wire

_NOTHING, _NO_NOTES = encode_reply([]), Notes()
_ONE_STEP = frozenset({Op.STEP, Op.STEP_BATCH})  # a request of many steps times each by itself
_TAKEN_OVER = "Another holder has attached to this lease."


class Server:
    def __init__(self, folder: str, control: socket.socket, assignment: Assignment) -> None:
        self._status = status_block.open_block(folder)
        self._progress = Progress(self._status, self._say_working, self._flush)
        self._isolation = isolation_of(assignment.config)
        self._snapshots = Snapshots(folder, assignment.config, self._isolation, self._descriptors)
        self._built = BuiltEnvs(
            folder, assignment, self._status, self._progress, self._snapshots, self._isolation
        )
        self._helpers = helpers.OF_PROCESS if self._isolation.owns_globals else None
        self._farm_timeout = assignment.config.call_timeout
        self._set_up: str | None = None  # as in the hellos of the leases so far
        self._start(folder, control)

    def _start(self, folder: str, control: socket.socket) -> None:
        """All that a copy of this worker must have anew."""
        self._isolation.start(self._status)
        self._status.pid = os.getpid()
        self._running = True
        self._folder = folder
        self._handshakes = Handshakes(control)
        self._wire: Wire | None = None
        self._hello: Hello | None = None  # the holder's
        self._ended = ""  # the last lease
        self._forget_requests()

    def _forget_requests(self) -> None:
        self._number = 0  # of the last request
        # To the last two, with their numbers, in case they come again.
        self._replies: tuple[tuple[int, Outgoing], ...] = ((0, _NOTHING),) * 2
        self._notes = _NO_NOTES  # of the last reply

    @property
    def closing(self) -> bool:
        """Envs are being closed, which a stop must not interrupt."""
        return self._status.phase == status_block.CLEARING

    def run(self) -> None:
        self._built.import_modules()
        self._become_idle()
        while self._running:
            wire = self._wire
            try:
                if wire and (frame := wire.receive(monotonic() + status_block.AWAKE_SECONDS)):
                    self._answer(wire, frame)
                    continue
                self._status.awake = monotonic()
                if wire and _has_vanished(wire.socket):
                    raise TimeoutError
            except Copied as copied:
                self._go_on_as_copy(*copied.birth)
            except helpers.Fatal as fatal:
                with contextlib.suppress(OSError):
                    Path(self._folder, files.CAUSE).write_text(str(fatal), errors="replace")
                raise
            except OSError:
                self._hang_up()
            except FarmError as error:  # a frame that cannot be read, after which no other can
                self._say(Op.GOODBYE, 0, encode(f"{type(error).__name__}: {error}"))
                self._hang_up()
            if self._running:
                self._serve_control_socket()

    def stop(self) -> None:
        """Makes `run` return when it next wakes. A signal handler or another thread may call it."""
        self._running = False

    def close(self) -> None:
        self._progress.begin(self._timeout, False)
        self._status.phase = status_block.CLEARING
        if not self._built.group or self._built.group.present():  # else its holder awaits a successor
            self._hang_up()
        self._say(Op.CLOSE, 0, encode_reply([False], None))
        failures = self._built.close(self._timeout)
        self._say(Op.CLOSE, 0, encode_reply([True], Notes(failures)))
        self._hang_up()

    def close_in_child(self) -> None:
        """In a forked child, where the worker's sockets would hide its death. Wires close by themselves."""
        self._handshakes.close_in_child()

    def allow_exit(self, at_least: float) -> None:
        """Sets the deadline for what runs as the interpreter exits."""
        status_block.set_deadline(self._status, max(self._farm_timeout, at_least))

    @property
    def _timeout(self) -> float:
        return self._hello.timeout if self._hello else self._farm_timeout

    def _descriptors(self) -> set[int]:
        return self._handshakes.descriptors() | ({self._wire.fd} if self._wire else set())

    def _go_on_as_copy(self, folder: str, control: socket.socket) -> None:
        status_block.move(self._status, folder)
        self._start(folder, control)
        self._status.index, self._status.quiet_since = -1, monotonic()
        config = msgspec.json.decode(Path(folder, files.CONFIG).read_bytes(), type=Assignment).config
        self._farm_timeout = config.call_timeout
        self._built.reconfigure(config)
        self._built.go_on_as_copy()

    def _answer(self, wire: Wire, frame: Frame) -> None:
        op, number, hello = frame.op, frame.number, self._hello
        assert hello
        if op == Op.CLOSE:
            self._close_lease(hello.lease, number)
        elif number <= self._number:
            if kept := dict(self._replies).get(number):
                wire.send(Op.REPLY, number, kept)
        # A request that was sent ahead must not run in the middle of a call. Its holder sends it again.
        elif not self._notes.unfinished or number > self._number + 1:
            self._number = number
            self._replies = self._replies[1], (number, reply := self._run(hello, op, frame.message))
            try:
                wire.send(Op.REPLY, number, reply)
            finally:  # after the send, so that the holder does not wait for it
                self._status.index = -1

    def _run(self, hello: Hello, op: int, message: Message) -> Outgoing:
        start, status, built = self._progress.begin(hello.timeout, True), self._status, self._built
        if (schedule := built.schedule) and schedule.due and op in CHANGES:
            # A rollout may have been sent before the last reply arrived.
            schedule.run(unconfirmed=len(self._notes.snapshots) if op == Op.ROLLOUT else 0)
            start = monotonic()
        reply = requests.answer(built, op, message)
        status.quiet_since = end = monotonic()
        status.deadline = 0
        group = built.group
        notes = self._notes = group.lease.take_sent_notes() if group and group.lease.sent_notes else _NO_NOTES
        if is_step := op in _ONE_STEP:
            status.step_seconds += end - start
        else:
            is_step = op in STEPS
        if self._helpers and (self._helpers.watching or not is_step):
            self._helpers.look(thoroughly=not is_step)
        if schedule:
            size = schedule.size_of(notes.entry[1]) if notes.entry else sum(map(len, message))
            schedule.count(end - start, size, hello.timeout, end)
        return reply

    def _serve_control_socket(self) -> None:
        match self._handshakes.poll(wait=self._wire is None):
            case Greeted(wire, hello, token):
                self._admit(wire, hello, token)
            case Command("clear", lease, reason) if lease != self._ended:
                if reason:  # or else the holder asks the daemon, and gets a new worker
                    self._say(Op.GOODBYE, 0, encode(reason))
                self._end_lease(lease)
                self._await_next_lease()
            case Command("flush", reply_fd=int(fd)):
                with socket.socket(fileno=fd):
                    forkable.flush_files()
                    for env in self._built.group.envs if self._built.group else ():
                        env.simulator.flush_elsewhere()
            case Command("picture", index=index, reply_fd=int(fd)):
                envs = self._built.group.envs if self._built.group else []
                picture.send(envs, index, socket.socket(fileno=fd), self._snapshots.watch)

    def _admit(self, wire: Wire, hello: Hello, token: Token) -> None:
        """A new stream replaces the old one, whose unread requests never run."""
        same_holder = self._hello is not None and self._hello.holder == hello.holder
        if hello.lease == self._ended or (hello.resume and not same_holder):
            refuse(wire, WRONG_ID if hello.lease == self._ended else _TAKEN_OVER)
            return
        begins = not self._hello and not self._built.group
        if begins and self._isolation.owns_globals and self._leave_if_outdated(hello):
            wire.close()
            return
        if not same_holder:
            self._say(Op.GOODBYE, 0, encode(_TAKEN_OVER))
            self._forget_requests()
        self._hang_up()
        self._hello, self._wire = hello, wire
        wire.wake_on(self._handshakes.fileno())
        self._status.attached = 1
        self._status.shortest_seconds = hello.timeout
        status_block.wake_keeper(self._status)
        self._built.serve(token)
        self._snapshots.serve(hello.lease, os.path.basename(self._folder), token)
        self._say(Op.HELLO, 0, encode(()))

    def _leave_if_outdated(self, hello: Hello) -> bool:
        """Before a lease begins. The daemon starts this worker again, and the holder just reconnects."""
        changed = user_modules.changed()
        if not changed and self._set_up in (None, hello.set_up) and self._built.may_serve(hello.recipes):
            self._set_up = hello.set_up
            return False
        with_template = any(map(user_modules.is_preloaded, changed))
        self._status.outdated = (
            status_block.OUTDATED_WITH_TEMPLATE if with_template else status_block.OUTDATED_ITSELF
        )
        self.stop()
        return True

    def _close_lease(self, lease: str, number: int) -> None:
        self._number = number
        self._say_working()
        failures = self._end_lease(lease, reporting=True)
        self._say(Op.REPLY, number, encode_reply([], Notes(failures) if failures else None))
        self._await_next_lease()

    def _end_lease(self, lease: str, reporting: bool = False) -> list[Failure]:
        self._handshakes.drop_all_of(lease)
        self._progress.begin(self._timeout, reporting)
        reusable, failures = self._built.end_lease(lease, self._timeout)
        self._hello, self._ended = None, lease
        self._forget_requests()
        if not reusable:
            self.stop()
            return failures
        self._isolation.mark_log(lease)
        if self._running:  # before the holder hears, so that its next acquire finds us idle
            self._status.phase = status_block.IDLE
        return failures

    def _await_next_lease(self) -> None:
        self._hang_up()
        if self._running:
            self._become_idle()

    def _become_idle(self) -> None:
        self._built.build_ahead()
        status = self._status
        status.phase, status.index = status_block.IDLE, -1
        status.quiet_since, status.deadline = monotonic(), 0
        StatePaths.above(self._folder).wake_daemon()

    def _say_working(self) -> None:
        self._say(Op.WORKING, self._number, encode(()))

    def _flush(self) -> None:
        if self._wire and self._wire.unsent:
            with contextlib.suppress(OSError):
                self._wire.flush()

    def _say(self, op: int, number: int, message: Outgoing) -> None:
        if self._wire:
            with contextlib.suppress(OSError):
                self._wire.send(op, number, message)

    def _hang_up(self) -> None:
        if self._wire:
            self._wire.close()
            self._wire = None
        self._status.quiet_since, self._status.attached = monotonic(), 0


def _has_vanished(sock: socket.socket) -> bool:
    """Whether the holder's host has gone silent with a reply unacknowledged, when TCP sends no keepalives.

    TCP_USER_TIMEOUT would cover that, but it also ends the stream of a trainer that merely isn't reading.
    """
    if sock.family == socket.AF_UNIX or sys.platform != "linux":
        return False
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 60)
    retransmits, probes, since_last_ack = struct.unpack("2xBB52xI", info)
    return bool((retransmits or probes > 1) and since_last_ack > SILENCE_SECONDS * 1000)
