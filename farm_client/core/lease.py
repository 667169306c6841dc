"""The client's side of one lease: a state machine that is given frames and the time, and does no I/O.

While it is live, a driver takes each call through `submit`, `outgoing` and `receive`. In any other state
calls wait, and the driver runs that state's procedure from recovery.py.

Ctrl-C may end those three methods at any line. So each changes its state in single assignments, or in
ways that are harmless to repeat, and `check` finishes whatever was left half done.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Collection
from typing import Any
from zlib import crc32

from msgspec.structs import replace

from farm_client.core.calls import Call
from farm_client.core.fleet import Farm, Fleet, Granted, Need
from farm_client.core.journal import Journal, LastSeen, Saved
from farm_client.core.options import Options
from farm_client.core.states import LIVE, TRANSITIONS, Event, State
from farm_client.core.stream import Crashed, Stream, merged_reply
from farm_client.protocol.errors import MALFORMED, FarmError, LeaseLost, ProtocolError, malformed
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import (
    JOURNALLED,
    RESETS,
    SPACES,
    Build,
    Description,
    EnvWarning,
    Grant,
    Notes,
    Op,
    Recipe,
    fields,
    parse,
)
from farm_client.protocol.text import printable
from farm_client.protocol.values import Message, copy_of, decode, dumps, encode, loads

_REMEMBERED_WORKERS = 16
_USES = RESETS | {Op.CALL, Op.APPLY}  # after these an env has state that a crash can lose
_REMEMBERED = _USES | {Op.SET, Op.SNAPSHOT}
_MOST_STALLS = 3


class Lease:
    """Envs go by their index in the lease. `first` is the vector's index of env 0, or None for one env."""

    def __init__(
        self, fleet: Fleet, granted: Granted, build: Build, options: Options, first: int | None = None
    ):
        farm, grant = granted
        self.fleet, self.need = fleet, Need(grant.env, frozenset(build.recipes))
        self.state = State.STARTING
        self.build, self.options, self.first = build, options, first
        self.description: Any = None  # with the spaces that one env has now
        self.as_built: Any = None  # the same, with those that its constructor gave it
        self.streams = [Stream(farm, grant, options, build.recipes)]  # newest first; more while envs move
        self.calls: deque[Call] = deque()  # the oldest is in flight
        self.workers = deque([(farm, grant.worker, grant.lease[:8])], _REMEMBERED_WORKERS)  # for their logs
        # Each worker until its files are being fetched, and whether it repeats what the one before it did.
        self.unfetched = deque([(farm, grant, False)], None if options.fetch_to else 0)
        self.is_copy = False
        self.modules: dict[str, int] = {}  # as in the description of its latest build
        self.built_on: Farm | None = None  # the farm of that build
        self.warnings: deque[str | EnvWarning] = deque()  # for the driver to issue
        self.journal = Journal(options.journal_bytes)
        self.last_seen = LastSeen() if options.recovers else None
        self.attributes: dict[int, dict[str, Any]] = {}  # what the holder has set, by env
        self.used = False
        self.cause = ""  # of the latest crash
        self._unreported: Crashed | None = None  # a crash that came while no call waited
        self._stay_until = 0.0  # before this time we ask for no successor
        self._left_behind: dict[int, Stream] = {}  # the envs that are not on the newest stream yet
        self._number = 0
        self._warned: set[str] = set()
        self._end = LeaseLost()

    @property
    def size(self) -> int:
        return len(self.build.recipes)

    @property
    def is_native(self) -> bool:
        return self.size == 1 and parse(loads(self.build.recipes[0]), Recipe).api == "native"

    @property
    def grant(self) -> Grant:
        return self.streams[0].grant

    @property
    def needs_procedure(self) -> bool:
        """Whether its oldest call has to wait for one."""
        has_no_request = self.state is LIVE and bool(self.calls) and not self.calls[0].op
        return has_no_request or self.state in (State.RECONNECTING, State.MOVING, State.REBUILDING)

    def where(self, index: int | None = None) -> str:
        """Names the env at `index`, or all of ours, for a message."""
        who = env = printable(self.grant.env)
        if self.first is not None and (index is not None or self.size == 1):
            who = f"Env {self.first + (index or 0)} ({env})"
        elif self.first is not None:
            who = f"Envs {self.first} to {self.first + self.size - 1} ({env})"
        return f"{who} on farm {self.streams[0].farm.name}"

    def fire(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state, event]

    # The path of a call

    def submit(self, call: Call) -> None:
        """Queues the call, unless it has been."""
        calls = self.calls
        if not (call.queued or (calls and calls[-1] is call)):
            calls.append(call)
        call.queued = True

    def outgoing(self, now: float) -> list[tuple[Stream, Frame]]:
        """The requests that the driver must now send. Only for a live lease with a call."""
        call = self.calls[0]
        unsent: list[tuple[Stream, Frame]] = []
        if not call.number:
            if not call.op:
                return unsent
            self._number = call.number = self._number + 1
        for stream in self.streams:
            if stream.number == call.number:
                request = stream.request
            else:
                request = (
                    self._continuation(call, stream)
                    if call.rest
                    else Frame(call.op, call.number, call.message)
                )
            if stream.begin(request, stream.timeout, now):
                unsent.append((stream, request))
        if call.series and (following := self._following()):
            self._number = following.number = call.number + 1
            if stream.send_ahead(following.number):
                unsent.append((stream, Frame(following.op, following.number, following.message)))
        return unsent

    def _following(self) -> Call | None:
        """The second call, if it may be in flight too. Its worker then starts on it a round trip sooner."""
        usual = len(self.calls) > 1 and len(self.streams) == 1 and not self.calls[0].crashes
        return self.calls[1] if usual and self.calls[1].series else None

    def _continuation(self, call: Call, stream: Stream) -> Frame:
        """For the unfinished envs that this stream's worker holds."""
        rest: Any = call.rest
        newest = self.streams[0]
        own = {i: one for i, one in rest.unfinished.items() if self._left_behind.get(i, newest) is stream}
        has_seen_call = stream.request and stream.request.op in (call.op, Op.CONTINUE) and not rest.stalls
        arguments = call.series and call.series.arguments(not has_seen_call)
        return Frame(Op.CONTINUE, call.number, encode((call.op, arguments, own, rest.most_steps)))

    def receive(self, stream: Stream, frame: Frame, now: float) -> bool:
        """True if no further frame is awaited. If this raises a FarmError, pass that to `reject`."""
        if not stream.read(frame, now):
            return False
        if self._advance(self.calls[0]) and self.calls and stream.sent == (call := self.calls[0]).number:
            stream.begin(Frame(call.op, call.number, call.message), stream.timeout, now)
            return False
        return True

    def reject(self, error: FarmError) -> None:
        """The worker has ended the lease, or has sent what cannot be read."""
        self.disconnect()
        if isinstance(error, LeaseLost):
            self.end(error)
        elif self.calls:
            self.fail(self.calls[0], error)

    def disconnect(self) -> None:
        """Bytes may have been lost, as when an interrupt came while the driver was sending or reading."""
        for stream in self.streams:
            stream.disconnect()

    def check(self, polled: float) -> None:
        """Finishes the calls that can be finished, and notices streams that are broken or late."""
        while self.calls:
            if self.state is State.CLOSED and not self.calls[0].done:
                self.fail(self.calls[0], type(self._end)(*self._end.args))
            if not self._advance(self.calls[0]):
                break
        for stream in self.streams:
            stream.check_deadline(polled)
            if self.state is LIVE and not stream.connected:
                self.fire(Event.DISCONNECTED)

    def _advance(self, call: Call) -> bool:
        """Applies the oldest call's replies if all have come. True if that call is done."""
        if call.results is None and call.number:
            for stream in self.streams:
                if (reply := stream.reply) is None or stream.number != call.number:
                    return False
            results, notes = reply if len(self.streams) == 1 else merged_reply(self.streams)  # type: ignore[misc]
            if notes or self.last_seen or call.op in _REMEMBERED or call.rest:
                self._apply(call, results, notes)
            else:  # there is nothing to remember
                call.results = results
        if call.results is None:
            if call.moves and self.state is LIVE:
                self.fire(Event.SUSPENDED)
            return False
        call.done = True
        self.calls.popleft()
        return True

    def _apply(self, call: Call, results: list[Any], notes: Notes | None) -> None:
        errors, unfinished = call.errors, notes.unfinished if notes else None
        if unfinished:  # a worker then passes over the next number, in case that request is on its way
            self._number = max(self._number, call.number + 1)
            self._renumber_following()
        try:
            if notes:
                errors = [*errors, *self.note(notes, call.number)]
            results = self._remember(call, results, notes, failed=bool(errors))
        except MALFORMED as error:
            errors, unfinished = [malformed(self.where(), error)], None
        if call.rest:
            results = call.rest.results + results
        if unfinished and (rest := call.what_is_left(unfinished, results, failed=bool(errors))):
            if rest.stalls < _MOST_STALLS:
                moves = any(checkpoint for _, checkpoint in unfinished.values())
                call.rest, call.moves, call.errors, call.number, call.crashes, call.blamed = (
                    rest,
                    moves,
                    errors,
                    0,
                    0,
                    0,
                )
                return
            errors = [
                ProtocolError(f"{self.where()} answers each request for this call, and does none of it.")
            ]
        call.results, call.errors, call.rest = results, errors, None

    def _remember(self, call: Call, results: list[Any], notes: Notes | None, *, failed: bool) -> list[Any]:
        """Keeps what a new worker would need of this request. Returns the results for the caller."""
        stream = self.streams[0]
        self.used = self.used or call.op in _USES
        if self.last_seen:
            self.last_seen.add(call.op, results)
        request = stream.request
        if notes and notes.entry:
            request = Frame(notes.entry[0], call.number, encode((notes.entry[1],)))
        if request.op in JOURNALLED and (oldest := self.journal.record(request, stream.seconds)):
            self._overflow(oldest)
        if call.op == Op.SET:
            self._remember_attribute(call.message, results)
        return (
            [self._save(results, whole=bool(results) and not failed)] if call.op == Op.SNAPSHOT else results
        )

    def _renumber_following(self) -> None:
        if len(self.calls) > 1:
            self.calls[1].number = 0

    def _overflow(self, oldest: int) -> None:
        journal = self.journal
        if left := journal.left_after_trim(oldest):
            outcome = (
                "replays only its episode, and what it keeps across episodes starts afresh"
                if all(left)
                else "ends its episode, as under on_crash='truncate'"
            )
            self.warn_once(
                f"has more calls to replay than its share of journal_bytes holds ({journal.limit:,} bytes). "
                f"A crash now {outcome}. Raise journal_bytes to prevent that."
            )
        journal.trim(oldest)

    def _save(self, results: list[Any], *, whole: bool) -> Saved:
        """Unless the workers' snapshots are `whole`, it has the history too, if there is one."""
        seen, space = self.last_seen, self.as_built.observation_space
        return Saved(
            self.grant.env,
            fields(self.build),
            self.first,
            parse(results[::-1], list[tuple[str, list[int]]]),
            None if whole else self.journal.history(self.size),
            {index: dict(values) for index, values in self.attributes.items()},
            {index: copy_of(seen.of(index, space, self.is_native)) for index in range(self.size)}
            if seen
            else {},
        )

    def _remember_attribute(self, message: Message, results: list[Any]) -> None:
        name, values, *_ = decode(message)
        for index, was_set in results:
            if was_set:
                self.attributes.setdefault(index, {})[name] = values[index]

    def note(self, notes: Notes, number: int) -> list[FarmError]:
        """Takes in the notes of the reply to request `number`, and returns their failures as errors."""
        self.journal.note(notes, number)
        if notes.spaces:
            changed = {name: notes.spaces[name] for name in SPACES if name in notes.spaces}
            self.description = replace(self.description, **changed)
        if notes.warnings:
            self.warnings += [f"{self.where()}: {printable(text)}" for text in notes.warnings]
        return self.errors_in(notes) if notes.failures or notes.env_warnings else []

    def errors_in(self, notes: Notes) -> list[FarmError]:
        own = self.options.with_own_paths
        self.warnings += [replace(one, file=own(f'"{one.file}')[1:]) for one in notes.env_warnings]
        failures = [
            replace(one, message=own(one.message), traceback=own(one.traceback)) for one in notes.failures
        ]
        return [failure.to_error(self.where(failure.index), self.first) for failure in failures]

    def note_versions(self, versions: dict[str, str]) -> None:
        self.build = replace(self.build, versions=self.build.versions | versions)
        self.built_on = self.streams[0].farm

    def note_modules(self, modules: dict[str, int]) -> None:
        if changed := differing(self.modules, modules):
            self.warnings.append(
                f"{self.where()} has been built anew, and now runs other code than before: {changed} "
                "changed on the box. Send your code with py_modules to keep one version for a whole run."
            )
        self.modules |= modules

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self.warnings.append(f"{self.where()} {text}")
            self._warned.add(text)

    def fail(self, call: Call, error: FarmError) -> None:
        self.journal.forget(call.suspended)  # their resets will never run
        call.results, call.errors, call.rest = call.rest.results if call.rest else [], [error], None

    def end(self, error: LeaseLost) -> None:
        if self.state is not State.CLOSED:
            self._end = error
        self.fire(Event.ENDED)

    # What the procedures do to a lease

    def request(self, op: int, *args: Any) -> Frame:
        self._number += 1
        return Frame(op, self._number, encode(args))

    def describe(self, description: Description, *, as_built: Any = None) -> None:
        self.description, self.as_built = description, as_built or description
        self.modules = description.modules | self.modules

    def adopt(self, described: list[Any]) -> None:
        """For envs that another holder has built. The results of DESCRIBE tell how to build them again."""
        description, self.attributes = parse(described, tuple[Description, dict[int, dict[str, Any]]])
        self.describe(description)
        self.note_versions(description.versions)
        self.build, self.used = replace(self.build, recipes=description.recipes), True
        self.options = dataclasses.replace(self.options, code=description.code)

    def restore_from(self, saved: Saved, journal: Journal) -> None:
        """Replaces its journal, attributes and last observations with the snapshot's."""
        self.build, self.is_copy = parse(saved.build, Build), self.is_copy or self.state is State.STARTING
        self.journal, self.used, self._unreported = journal, True, None
        self.last_seen = self.last_seen and LastSeen(saved.seen)
        self.attributes = {index: dict(values) for index, values in saved.attributes.items()}
        self._number = max(self._number, journal.last_number)

    def start_over(self, journal: Journal) -> None:
        """Forgets its past, for a restart."""
        self.journal, self.used, self._unreported = journal, False, None
        self.last_seen = self.last_seen and LastSeen()

    def build_as_copy(self) -> None:
        self.build = replace(self.build, copy=True)

    def reseed(self) -> None:
        """A native vector env that is built anew must not repeat the episodes that its seed gave before."""
        if self.is_native:
            recipe = parse(loads(self.build.recipes[0]), Recipe)
            kwargs = recipe.kwargs | {"seed": crc32(self.build.recipes[0]) >> 2}
            self.build = replace(self.build, recipes=[dumps(fields(replace(recipe, kwargs=kwargs)))])

    def assign_envs(self, indices: list[list[int]]) -> None:
        """Says which envs each of its workers holds, the oldest first."""
        olds = zip(reversed(self.streams[1:]), indices, strict=False)
        self._place({index: old for old, own in olds for index in own})

    def _place(self, left_behind: dict[int, Stream]) -> None:
        self._left_behind = left_behind
        self.journal.note_places({index: self.streams.index(old) for index, old in left_behind.items()})

    def forget_changed_spaces(self) -> None:
        """The envs are on a new worker, and have not been replayed there."""
        self.description = self.as_built

    def switch(self, farm: Farm, grant: Grant, *, overlap: bool = False, repeats: bool = False) -> Stream:
        """Turns to a new worker. With `overlap`, each env stays on its old one until its next reset."""
        stream, newest = Stream(farm, grant, self.options, self.build.recipes), self.streams[0]
        self._left_behind = dict.fromkeys(range(self.size), newest) | self._left_behind if overlap else {}
        self.workers.append((farm, grant.worker, grant.lease[:8]))
        self.streams = [stream, *self.streams] if overlap else [stream]
        self.unfetched.append((farm, grant, repeats))
        return stream

    def wants_successor(self, call: Call, now: float) -> bool:
        """Whether the newest worker is itself due to be replaced."""
        return now > self._stay_until and not self._left_behind.keys() >= call.suspended

    def postpone_moving(self, until: float) -> None:
        self._stay_until = until

    def move(self, call: Call) -> None:
        """Gives the call's suspended envs to the newest worker."""
        self.journal.drop_snapshots(self._left_behind.keys() & call.suspended)
        self.hand_to_newest(call.suspended)
        call.moves = False

    def hand_to_newest(self, indices: Collection[int]) -> None:
        if indices:
            self._place({i: old for i, old in self._left_behind.items() if i not in indices})

    def emptied(self) -> list[Stream]:
        """The older streams that no env is left on."""
        return [old for old in self.streams[1:] if old not in self._left_behind.values()]

    def drop(self, gone: Stream) -> None:
        self.streams = [stream for stream in self.streams if stream is not gone]
        self._left_behind = {i: old for i, old in self._left_behind.items() if old is not self.streams[0]}

    def keep_for_next_call(self, crashed: Crashed) -> None:
        self._unreported = crashed

    def take_unreported(self) -> Crashed | None:
        crashed, self._unreported = self._unreported, None
        return crashed

    def crashed(self, call: Call | None, cause: str, *, blame: bool) -> None:
        self.cause = cause
        if call:
            self._renumber_following()
            call.note_crash(self.size, blame=blame)
        self.fire(Event.CRASHED)


def differing(modules: dict[str, int], others: dict[str, int]) -> str:
    """The names of those that both have, in different versions."""
    return printable(
        ", ".join(name for name, version in modules.items() if others.get(name, version) != version), 200
    )
