"""Brings a lease's envs up on new workers from the bases in a journal: after a crash, or from a snapshot.

Each env starts from its best base (journal.py). The requests since then run again, and digests check the
outcome. After a crash a base that fails gives way to the next, and with none left the episode is lost.
A user's snapshot has one base for each env, so there a failure is an error.
"""

import contextlib
import logging
import math
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from farm_client.core import acquiring, workers
from farm_client.core.effects import NOW, Procedure, Sleep
from farm_client.core.fleet import LACKING
from farm_client.core.journal import Base, BaseKind, Journal, Saved
from farm_client.core.lease import Lease
from farm_client.core.states import Event, State
from farm_client.core.stream import Crashed
from farm_client.protocol.errors import CannotSnapshot, EnvCrashed, EnvError, FarmFull, SnapshotLost
from farm_client.protocol.messages import SPACES, Description, Op, parse

log = logging.getLogger("farm_client")

MOST_CRASHES = 10  # for one call, whatever their causes
START_ATTEMPTS = 3
_CHUNK_SECONDS, _CHUNK_REQUESTS = 0.25, 512  # a replay goes in chunks, between which we look at the clock
_FIRST_REPORT_SECONDS = 2.0
_PAUSE_SECONDS = 0.2


class _TryAgain(Exception):
    """A base or a farm has been ruled out, so the next attempt goes another way."""


class _TooSlow(Exception):
    """The replay would pass its deadline."""


def bring_up(
    lease: Lease, saved: Saved | None = None, suspended: Collection[int] = (), *, restart: bool = False
) -> Procedure[None]:
    """To the state in `saved`, to none for a `restart`, or else to the one before the crash.

    `suspended` envs are left vacant.
    A lease that is still starting has its first worker: a copy of the oldest in `saved`, if that has any.
    """
    has_worker, crashes, failures, failed_replays = lease.state is State.STARTING, 0, 0, 0
    failure: Exception
    while True:
        attempt, has_worker = _Attempt(lease, saved, suspended, has_worker, restart), False
        try:
            yield from attempt.run()
            return lease.fire(Event.BUILT)
        except _TryAgain:
            continue
        except Crashed as crashed:
            failure, blame = crashed.to_error(lease.where()), crashed.died
        except EnvError as error:
            if saved:
                raise
            failure, blame = error, True
        log.warning("Attempt %d to rebuild failed. %s", crashes := crashes + 1, failure)
        failures += blame
        failed_replays += blame and attempt.replaying and not saved
        if failed_replays == 2 and lease.journal.fall_back():
            log.warning(
                "%s: the replay has failed twice, so it starts from each episode's reset.", lease.where()
            )
            failures = failed_replays = 0
        elif failed_replays == 2 and lease.journal.bases:
            log.warning("%s: the replay has failed twice, so its episodes end.", lease.where())
            lease.journal.forget(range(lease.size))
        if failures == START_ATTEMPTS or crashes == MOST_CRASHES:
            raise EnvCrashed(f"The env failed to start {crashes} times in a row. Last: {failure}")
        yield Sleep(0.1 * 2**failures)


class _Attempt:
    """It takes one worker for each snapshot in the plan, and a new one for the other envs."""

    def __init__(
        self, lease: Lease, saved: Saved | None, suspended: Collection[int], has_worker: bool, restart: bool
    ) -> None:
        self.replaying = False  # and no longer starting a worker
        self._lease, self._saved, self._has_worker = lease, saved, has_worker
        self._reason = "restore" if saved else "restart" if restart else "crash"
        journal = Journal.of(saved, lease.journal.limit) if saved or restart else lease.journal
        self._journal = journal
        self._has_digests = bool(journal.digests)  # which a user's snapshot lacks, if it is a fork
        indices = [index for index in range(lease.size) if index not in suspended]
        self._plan = journal.plan(indices)
        self._baseless = [index for index in indices if index not in journal.bases]
        # Those that have left all the snapshots' workers may be closed there, and so need a new one too.
        newest = min((journal.behind.get(index, 0) for index in journal.bases), default=0)
        have_left = suspended or any(journal.behind.get(index, 0) < newest for index in self._baseless)
        if have_left or not self._plan:  # a copy would bring along the leaks that they are leaving
            self._plan.setdefault(None, {})

    def run(self) -> Procedure[None]:
        lease = self._lease
        for number, (snapshot, bases) in enumerate(self._plan.items(), 1):
            self.replaying = False
            yield from self._start_worker(snapshot, bases, overlap=number > 1)
            if self._saved and number == 1:
                lease.restore_from(self._saved, self._journal)
            elif self._reason == "restart":
                lease.start_over(self._journal)
            if not snapshot:
                yield from self._build()
            self.replaying = True
            lost = yield from self._replay(snapshot, bases)
            lost += self._baseless if number == len(self._plan) else []
            if self._saved:
                yield from self._resume(snapshot, bases, lost)
            elif lost:
                yield from self._lose(snapshot, lost)
        lease.assign_envs([list(bases) for bases in self._plan.values()])
        yield from workers.end_other_snapshots(lease)

    def _start_worker(
        self, snapshot: str | None, bases: dict[int, Base], *, overlap: bool
    ) -> Procedure[None]:
        lease, olds = self._lease, self._lease.streams
        if self._has_worker and not overlap:
            return
        # Envs may have been moving to another farm, and an automatic snapshot stays with its lease.
        home = olds[-1 if snapshot and not (overlap or self._saved) else 0].grant.lease
        old = next(one for one in olds if one.grant.lease == home)
        # After "overlap" the envs move on at their resets, and all but exact ones lose something by that.
        beside = "overlap" if lease.description and lease.description.exact else "split"
        reason = beside if overlap else self._reason
        try:
            granted = yield from acquiring.replacement(lease, old, reason, snapshot)
        except (SnapshotLost, FarmFull) as error:
            if self._saved or not (overlap or isinstance(error, SnapshotLost)):
                raise
            self._journal.drop_snapshots(bases if snapshot else range(lease.size))
            has_others = self._journal.bases.keys() >= set(bases)
            outcome = "it starts from checkpoints" if has_others else "its episodes end"
            why = "is gone too" if isinstance(error, SnapshotLost) else "needs a worker that the farm lacks"
            log.warning("%s: the snapshot for its replay %s, so %s.", lease.where(), why, outcome)
            raise _TryAgain from None
        kinds = {base.kind for base in bases.values()}
        lease.switch(*granted, overlap=overlap, repeats=bool(kinds) and BaseKind.EPISODE not in kinds)
        lease.fire(Event.REPLACED)
        for one in () if overlap else olds:
            yield from workers.await_close(lease, one)
            # After a crash the lease only changes if its farm is out of reach, or has forgotten it.
            if one.grant.lease != lease.grant.lease and (reason != "crash" or one is not old):
                yield from workers.leave(one)

    def _build(self) -> Procedure[None]:
        lease, stream = self._lease, self._lease.streams[0]
        if not self._plan[None]:
            lease.reseed()
        if self._saved:
            lease.build_as_copy()
        try:
            yield from workers.build(lease, vacant=True, anew=self._reason == "restart")
        except LACKING as error:
            if not (yield from lease.fleet.pass_over(stream.farm, error, lease.need)):
                raise
            yield from workers.release(stream, lease.request(Op.CLOSE))
            raise _TryAgain from None

    def _replay(self, snapshot: str | None, bases: dict[int, Base]) -> Procedure[list[int]]:
        """Returns the envs that have not come out as they were."""
        lease, journal, stream = self._lease, self._journal, self._lease.streams[0]
        if not (bases and self._has_digests):
            return []
        if not snapshot:
            request = lease.request(Op.LOAD_CHECKPOINTS, {index: base.data for index, base in bases.items()})
            yield from workers.exchange(stream, request, stream.timeout)
        may_fall_back = not snapshot and journal.can_fall_back(bases)
        seconds = math.inf if self._saved else stream.timeout if may_fall_back else stream.start_timeout
        try:
            same = yield from _run_again(lease, {index: base.first for index, base in bases.items()}, seconds)
        except _TooSlow as error:
            if may_fall_back:
                log.warning("%s, so it starts from each episode's reset.", error)
                journal.fall_back()
                raise _TryAgain from None
            log.warning("%s, so its episodes end. Raise call_timeout to wait for it.", error)
            return list(bases)
        if journal.start_at_episodes(same):
            lease.warn_once(
                "was replayed from the start of its episode. Its generators and the attributes that you "
                "set came along; whatever else it or its wrappers keep across episodes starts afresh."
            )
        differing = sorted(bases.keys() - same)
        for index in () if self._saved else differing:
            log.warning("%s: the replay differs from what was seen, so its episode ends.", lease.where(index))
        return differing

    def _lose(self, snapshot: str | None, lost: list[int]) -> Procedure[None]:
        lease, stream = self._lease, self._lease.streams[0]
        lease.journal.forget(lost)
        lease.forget_changed_spaces()
        seen, space, native = lease.last_seen, lease.as_built.observation_space, lease.is_native
        each = {
            index: (lease.attributes.get(index, {}), seen and seen.of(index, space, native)) for index in lost
        }
        yield from workers.ask(lease, stream.timeout, Op.LOSE, each, lease.cause, lease.used)
        if snapshot:  # so that one worker will do for the next replay
            with contextlib.suppress(CannotSnapshot):
                yield from workers.ask(lease, stream.start_timeout, Op.RESUME, False, True)

    def _resume(self, snapshot: str | None, bases: Collection[int], lost: list[int]) -> Procedure[None]:
        lease = self._lease
        if lost:
            raise CannotSnapshot(
                f"{lease.where(lost[0])} cannot be forked, and a replay of its history came out "
                "differently. Seed all of its randomness from the seed of `reset`."
            )
        lease.journal.drop_snapshots(bases)  # the user may close it, so the copy takes one of its own
        # An exact env leaves its spaces alone, and describing it again would be much of a restore's time.
        describe = lease.description is None or not lease.description.exact
        give_up = (yield NOW) + lease.options.acquire_timeout
        while True:
            try:
                seconds = lease.streams[0].start_timeout
                results = yield from workers.ask(lease, seconds, Op.RESUME, describe, bool(snapshot))
                break
            except CannotSnapshot as error:  # a replay would have no other base, so wait for room
                if (yield Sleep(_PAUSE_SECONDS)) > give_up:
                    error.add_remark("Under on_crash='replay' each copy needs a snapshot of its own.")
                    raise
        if describe:
            now, spaces = parse(next(iter(results), None), tuple[Description, tuple[Any, Any] | None])
            lease.describe(now, as_built=spaces and replace(now, **dict(zip(SPACES, spaces, strict=True))))


def _run_again(lease: Lease, starts: dict[int, int], seconds: float) -> Procedure[set[int]]:
    """`starts` has the number of each env's first request. Returns the envs whose digests match."""
    stream, first = lease.streams[0], min(starts.values())
    entries = [entry for entry in lease.journal.entries if entry[0].number >= first]
    # The first chunk is empty. It waits for the worker, and gives the digests if there is nothing to replay.
    _, notes = yield from workers.exchange(stream, lease.request(Op.REPLAY, starts, []), stream.timeout)
    for text in notes.warnings if notes else ():
        lease.warn_once(text)
    began = now = yield NOW
    done, size, report_after, quickest = 0, 1, _FIRST_REPORT_SECONDS, _CHUNK_SECONDS
    while done < len(entries):
        # The pace of a few calls says little about the rest.
        if now - began > seconds / 4 and (needed := (now - began) * len(entries) / done) > seconds:
            raise _TooSlow(f"{lease.where()}: its replay would take {needed:.3g} s, and may take {seconds:g}")
        if now - began > report_after:
            log.warning(
                "%s: replayed %d of %d calls in %.0f s.", lease.where(), done, len(entries), now - began
            )
            report_after += min(report_after, 30)
        frames, allowed, _ = zip(*entries[done : done + size], strict=True)
        request = lease.request(Op.REPLAY, starts, [(f.number, f.op, *f.message) for f in frames])
        _, notes = yield from workers.exchange(stream, request, max(allowed))
        for text in notes.warnings if notes else ():
            lease.warn_once(text)
        before, now, done = now, (yield NOW), done + len(frames)
        quickest = min(quickest, now - before)  # the round trip, which a smaller chunk would not save
        size = (
            min(2 * size, _CHUNK_REQUESTS) if now - before < quickest + _CHUNK_SECONDS else max(size // 2, 1)
        )
    pairs = enumerate(zip(notes.digests if notes else (), lease.journal.digests, strict=False))
    return starts.keys() & {index for index, (replayed, seen) in pairs if replayed == seen}
