"""Brings a lease's envs to a new worker after a crash.

A replay is a base, the calls since, and digests that check the outcome. The bases, best first:
1. the newest snapshot;
2. a checkpoint that holds all of the env's state, which for an unknown env is the one at its construction;
3. the checkpoint before this episode's reset, which may lack what the env keeps across episodes.
With none left, the episode is truncated.
"""

import logging
from collections.abc import Mapping

from farm_client.core import asking, connecting
from farm_client.core.connecting import Crashed
from farm_client.core.effects import LACKING, NOW, Fork, PassOver, Procedure, Replace, Sleep
from farm_client.core.lease import Call, Lease
from farm_client.core.states import Event
from farm_client.protocol.errors import EnvCrashed, EnvError, FarmError, LeaseLost, SnapshotLost
from farm_client.protocol.messages import Op

log = logging.getLogger("farm_client")

MOST_CRASHES = 10  # for one call, whatever their causes
_START_ATTEMPTS = 3
_CHUNK_SECONDS, _CHUNK_REQUESTS = 0.25, 512  # a replay goes in chunks, between which we look at the clock
_FIRST_REPORT_SECONDS = 2.0


class _TooSlow(Exception):
    """The replay would pass its deadline."""


def rebuild(lease: Lease, call: Call) -> Procedure[None]:
    """A new worker, with each env replayed if the journal allows, and otherwise marked as lost."""
    for old in lease.streams[1:]:  # if envs were moving, one new worker takes them all
        if old.grant.lease != lease.grant.lease:
            yield from asking.let_go(lease, old)
        yield from connecting.disconnect(old)
        lease.drop(old)
    if call.suspended:  # the worker was being recycled, and a snapshot would bring its leaks along
        lease.journal.drop_snapshot()
    try:
        yield from _try_workers(lease, [i for i in range(lease.size) if i not in call.suspended])
    except FarmError as error:
        if isinstance(error, LeaseLost) or call.persistent:
            raise
        return lease.fail(call, error)  # no worker has the call, so it can fail for good
    if call.suspended:
        lease.plan_continuation(call)  # this worker is new, so they need no successor
    return lease.fire(Event.BUILT)


def replay_from_checkpoints(
    lease: Lease, saved: Mapping[int, tuple[int, bytes]], seconds: float
) -> Procedure[set[int]]:
    """Returns the envs that have come out as they were."""
    stream = lease.streams[0]
    request = lease.request(Op.RESTORE, {index: state for index, (_, state) in saved.items()})
    yield from connecting.exchange(stream, request, stream.timeout * len(saved))
    return (yield from _replay(lease, {index: first for index, (first, _) in saved.items()}, seconds))


def _try_workers(lease: Lease, indices: list[int]) -> Procedure[None]:
    journal, failures, failed_replays = lease.journal, 0, 0
    for attempt in range(1, MOST_CRASHES + 1):
        replaying = False
        try:
            yield from _restart(lease)
            replaying = True
            return (yield from _restore(lease, indices))
        except _TooSlow as error:
            failure: Exception = error
            log.warning("%s, so it starts from each episode's reset.", error)
            journal.fall_back()
            continue
        except (Crashed, EnvError) as error:
            failure = error.to_error(lease.where()) if isinstance(error, Crashed) else error
            blame = not isinstance(error, Crashed) or error.died
        log.warning("Attempt %d to rebuild failed. %s", attempt, failure)
        failures, failed_replays = failures + blame, failed_replays + (blame and replaying)
        if failed_replays == 2 and journal.fall_back():
            log.warning(
                "%s: the replay has failed twice, so it starts from each episode's reset.", lease.where()
            )
            failures = failed_replays = 0
        elif failures == _START_ATTEMPTS:
            break
        elif failed_replays == 2 and journal.replayable(indices):
            log.warning("%s: the replay has failed twice, so its episodes end.", lease.where())
            journal.forget(indices)
        yield Sleep(0.1 * 2**failures)
    raise EnvCrashed(f"The env failed to start {attempt} times in a row. Last: {failure}")


def _restart(lease: Lease) -> Procedure[None]:
    """If the journal still has a snapshot afterwards, the new worker is a copy of it."""
    journal, seconds, old = lease.journal, lease.options.acquire_timeout, lease.streams[0]
    yield from connecting.disconnect(old)
    if journal.snapshot and not old.released:
        try:
            lease.switch(*(yield Fork(old.farm, old.grant, journal.snapshot[1], "crash", seconds)))
            return
        except SnapshotLost:
            journal.drop_snapshot()
            outcome = (
                "it starts from checkpoints" if journal.replayable(range(lease.size)) else "its episodes end"
            )
            log.warning("%s: the snapshot for its replay is gone too, so %s.", lease.where(), outcome)
    journal.drop_snapshot()
    while True:
        old = lease.streams[0]
        new = lease.switch(*(yield Replace(old.farm, old.grant, old.released, seconds)))
        try:
            yield from asking.build(lease, vacant=True)
            return
        except LACKING as error:
            if not (yield PassOver(new.farm, error)):
                raise
        yield from connecting.release(new, lease.request(Op.CLOSE))


def _restore(lease: Lease, indices: list[int]) -> Procedure[None]:
    journal, stream = lease.journal, lease.streams[0]
    tried, same = journal.replayable(indices), set[int]()
    may_fall_back = not journal.snapshot and bool(journal.checkpoints.keys() & journal.episodes.keys())
    try:
        if journal.snapshot:
            same = yield from _replay(
                lease, dict.fromkeys(indices, journal.snapshot[0]), stream.start_timeout
            )
        elif tried:
            bases = {index: journal.checkpoints.get(index) or journal.episodes[index] for index in tried}
            seconds = stream.timeout if may_fall_back else stream.start_timeout
            same = yield from replay_from_checkpoints(lease, bases, seconds)
            if journal.settle_for_episodes(same):
                lease.warn_once(
                    "was replayed from the start of its episode. Its generators and the attributes that you "
                    "set came along; whatever else it or its wrappers keep across episodes starts afresh."
                )
    except _TooSlow as error:
        if may_fall_back:
            raise
        log.warning("%s, so its episodes end. Raise call_timeout to wait for it.", error)
        tried = set()
    for index in tried - same:
        log.warning("%s: the replay differs from what was seen, so its episode ends.", lease.where(index))
    if lost := [index for index in indices if index not in same]:
        journal.forget(lost)
        lease.forget_changed_spaces()
        seen, space = lease.last_seen, lease.as_built.observation_space
        each = {index: (lease.attributes.get(index, {}), seen and seen.of(index, space)) for index in lost}
        yield from asking.ask(lease, stream.timeout, Op.LOSE, each)


def _replay(lease: Lease, starts: dict[int, int], seconds: float) -> Procedure[set[int]]:
    """`starts` has the number of each env's first request. Returns the envs whose digests match."""
    stream, first = lease.streams[0], min(starts.values())
    entries = [entry for entry in lease.journal.entries if entry[0].number >= first]
    # The first chunk is empty. It waits for the worker, and gives the digests if there is nothing to replay.
    _, notes = yield from connecting.exchange(stream, lease.request(Op.REPLAY, starts, []), stream.timeout)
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
        _, notes = yield from connecting.exchange(stream, request, max(allowed))
        before, now, done = now, (yield NOW), done + len(frames)
        quickest = min(quickest, now - before)  # the round trip, which a smaller chunk would not save
        size = (
            min(2 * size, _CHUNK_REQUESTS) if now - before < quickest + _CHUNK_SECONDS else max(size // 2, 1)
        )
    pairs = enumerate(zip(notes.digests if notes else (), lease.journal.digests, strict=False))
    return starts.keys() & {index for index, (replayed, seen) in pairs if replayed == seen}
