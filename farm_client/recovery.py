"""A lease's envs and where they run: built, rebuilt after a crash, and moved at a reset."""

from __future__ import annotations

import itertools
import logging
import time
import warnings
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from farm_client.core.options import Options
from farm_client.farms.connection import Connection
from farm_client.farms.fleet import LACKING, Fleet, Granted
from farm_client.journal import Journal, LastSeen
from farm_client.protocol.errors import (
    AuthError,
    EnvCrashed,
    EnvError,
    FarmFull,
    FarmUnavailable,
    NotAllowed,
    UnknownEnv,
)
from farm_client.protocol.messages import Build, Crash, Description, Grant, Op, fields, parse
from farm_client.protocol.replies import Reply
from farm_client.protocol.text import printable
from farm_client.protocol.values import encode
from farm_client.stream import Crashed, Request, Stream

log = logging.getLogger("farm_client")

_START_ATTEMPTS = 3
_REPLAY_CHUNK = 256
_REPLACE_SECONDS = 20.0  # the old worker must be gone first


class Group:
    """The envs of one lease. While they move, some are on `stream` and the rest still on `former`."""

    def __init__(
        self, fleet: Fleet, stream: Stream, build: Build, options: Options, first: int | None
    ) -> None:
        self.fleet = fleet
        self.options = options
        self.build = build
        self.first = first  # the vector's index of our first env; None for a single env
        self.stream = stream
        self.former: Stream | None = None
        self.down = False  # `stream` leads to no envs
        self.closed = False
        self.journal = Journal(options.journal_bytes)
        self.attributes: dict[int, dict[str, Any]] = {}  # what the holder set, by place
        self.seen = LastSeen() if options.carries_on else None
        self.exact = True
        self._staying: set[int] = set()  # the envs on `former`
        self._stay_until = 0.0
        self._arrival: Request | None = None
        self._awaits_arrivals = False  # `stream` is fresh, and envs parked before it was started
        self._warned = False

    @property
    def size(self) -> int:
        return len(self.build.recipes)

    def index(self, place: int | None) -> int | None:
        return None if self.first is None or place is None else self.first + place

    def where(self, place: int | None = None) -> str:
        who = env = printable(self.stream.grant.env)
        if self.first is not None and (place is not None or self.size == 1):
            who = f"Env {self.first + (place or 0)} ({env})"
        elif self.first is not None:
            who = f"Envs {self.first} to {self.first + self.size - 1} ({env})"
        return f"{who} on farm {self.stream.farm.name}"

    def start(self, *, vacant: bool = False) -> Description:
        """Builds the envs on `stream`."""
        stream = self.stream
        build = replace(self.build, vacant=vacant, timeout=stream.start_timeout)
        # The farm's own timeout covers the wait for a turn under --start-concurrency.
        seconds = stream.start_timeout * self.size + stream.grant.call_timeout
        return self.describe(stream.call(Op.BUILD, fields(build), seconds=seconds))

    def describe(self, reply: Reply) -> Description:
        description = parse(next(iter(self.checked(reply)), None), Description)
        self.exact = description.exact
        if self.seen:
            self.seen.space = description.observation_space
        return description

    def abandon(self) -> None:
        """After a crash. If the envs were moving, both workers go, and one successor takes all."""
        self.down, self._arrival = True, None
        former, self.former = self.former, None
        self.stream.drop()
        if former and former.grant.lease != self.stream.grant.lease:
            former.close()
        elif former:
            former.drop()

    def rebuild(self, parked: Collection[int]) -> None:
        """A new worker, with each env replayed if the journal allows, and otherwise marked as lost."""
        self.abandon()
        places = [place for place in range(self.size) if place not in parked]
        for attempt in range(1, _START_ATTEMPTS + 1):
            replaying = False
            try:
                self._restart()
                replaying = True
                self._lose(sorted(set(places) - self._replay(places)))
            except (Crashed, EnvError) as error:
                failure = error.to_error(self.where()) if isinstance(error, Crashed) else error
                log.warning("Attempt %d to rebuild failed. %s", attempt, failure)
                self.stream.drop()
                if replaying and attempt == _START_ATTEMPTS - 1:
                    self.journal.forget(places)  # the replay itself is what kills it
                if attempt < _START_ATTEMPTS:
                    time.sleep(0.1 * 2**attempt)
            else:
                self.down, self._awaits_arrivals = False, bool(parked)
                return
        raise EnvCrashed(f"The env failed to start {_START_ATTEMPTS} times in a row. Last: {failure}")

    def move(self, parked: dict[int, bytes], op: int) -> Reply:
        """Runs the resets before which envs have parked, on a successor if one can be had."""
        if self._arrival is None:  # else an interrupt came, and the resets may be running
            if not (self.former or self._awaits_arrivals) and time.monotonic() > self._stay_until:
                start = time.monotonic()
                if not self._begin_move():  # ask again at a later reset, but spend little time on asking
                    self._stay_until = time.monotonic() + max(10 * (time.monotonic() - start), 0.05)
            self._arrival = Request(Op.CONTINUE, encode((parked, op)), self.stream.timeout * len(parked))
        reply = self.stream.exchange(self._arrival)
        self._arrival, self._awaits_arrivals = None, False
        self._staying -= parked.keys()
        if self.former and not self._staying:
            former, self.former = self.former, None
            former.close()
        return reply

    def close(self, *, in_use: bool = False) -> None:
        self.closed = True
        for stream in (self.former, self.stream):
            if stream:
                stream.close(in_use=in_use)

    def _begin_move(self) -> bool:
        old = self.stream
        request = {"id": old.grant.lease, "worker": old.grant.worker, "timeout": _REPLACE_SECONDS}
        try:
            try:
                reason = "overlap" if self.size > 1 else "move"
                answer = old.farm.call("replace", 2 * _REPLACE_SECONDS, reason=reason, **request)
                farm, grant = old.farm, parse(answer, Grant)
            except FarmFull:  # it is draining
                farm, grant = self.fleet.acquire(old.grant.env, 1, 0, avoid=[old.farm])[0]
        except (FarmUnavailable, FarmFull, AuthError):
            return False
        self.down = True
        if self.size > 1 or farm is not old.farm:
            self.former, self._staying = old, set(range(self.size))
        else:
            old.drop()
        try:
            self._start_on(farm, grant)
        except (UnknownEnv, NotAllowed, EnvError, Crashed) as error:
            failure = error.to_error(self.where()) if isinstance(error, Crashed) else error
            log.warning("A successor could not build the env. %s", failure)
            if self.former is None:
                raise Crashed(Crash(grant.worker, grant.env, "could not build the env")) from None
            if farm is not old.farm:
                self.fleet.pass_over(farm, failure)
            self.stream.close()  # the envs are still whole where they were
            self.stream, self.former = old, None
        self.down = False
        if self.stream is not old and not self.exact and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.where()} moved to a new worker at a reset. Its generators and the attributes that "
                "you set came along; whatever else it or its wrappers keep across episodes starts afresh.",
                stacklevel=2,
            )
        return self.stream is not old

    def _restart(self) -> None:
        while True:
            farm, grant = (
                self._replacement()
                or self.fleet.acquire(self.stream.grant.env, 1, self.options.acquire_timeout)[0]
            )
            try:
                return self._start_on(farm, grant)
            except LACKING as error:
                if not self.fleet.pass_over(farm, error):
                    raise
                self.stream.close()

    def _replacement(self) -> Granted | None:
        """A new worker under the same id, unless the farm is gone or has forgotten the lease."""
        farm, grant = self.stream.farm, self.stream.grant
        if self.stream.lost:
            return None
        until = self.fleet.patience(farm, max(self.options.acquire_timeout, _REPLACE_SECONDS / 4))
        try:
            answer = farm.insist("replace", until, waits=True, id=grant.lease, worker=grant.worker)
        except (FarmUnavailable, FarmFull, AuthError):
            if self.fleet.alone() is farm:
                raise
            return None
        return None if answer is None else (farm, parse(answer, Grant))

    def _start_on(self, farm: Connection, grant: Grant) -> None:
        self.stream = Stream(self.fleet, farm, grant, self.options)
        if self.closed:  # by another thread, meanwhile
            self.close()
        self.start(vacant=True)

    def _replay(self, places: list[int]) -> set[int]:
        """The envs that have come back just as they were."""
        journal, stream = self.journal, self.stream
        starts = {place: journal.starts[place] for place in places if place in journal.starts}
        if not starts:
            return set()
        checkpoints = {place: journal.checkpoints[place] for place in starts}
        _, notes = stream.call(Op.RESTORE, checkpoints, seconds=stream.timeout * len(starts))
        entries = iter(enumerate(journal.entries, journal.first))
        while chunk := list(itertools.islice(entries, _REPLAY_CHUNK)):
            calls = [(number, request.op, *request.message) for number, request in chunk]
            seconds = sum(request.seconds or stream.timeout for _, request in chunk)
            _, notes = stream.call(Op.REPLAY, starts, calls, seconds=seconds)
        digests = dict(enumerate(notes.digests if notes else ()))
        same = {place for place in starts if digests.get(place) == journal.digests[place]}
        for place in starts.keys() - same:
            log.warning("%s: the replay differs from what was seen, so its episode ends.", self.where(place))
        return same

    def _lose(self, places: list[int]) -> None:
        if places:
            self.journal.forget(places)
            lost = {
                place: (self.attributes.get(place, {}), self.seen and self.seen.of(place)) for place in places
            }
            self.checked(self.stream.call(Op.LOSE, lost))

    def checked(self, reply: Reply) -> list[Any]:
        parts, notes = reply
        if notes and notes.failures:
            failure = notes.failures[0]
            raise failure.to_error(self.where(failure.index), self.index(failure.index))
        if notes:
            self.journal.note(notes)
        return parts
