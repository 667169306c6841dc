"""What a new worker needs to take over a lease's envs: bases, the requests since, and what was last seen.

Recording a reply twice changes nothing, so a lease may do it again after an interrupt.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from msgspec import Struct, msgpack

from farm_client.protocol import batches
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import BATCHES, JOURNAL_ENTRY_BYTES, RESETS, STEPS, Notes
from farm_client.protocol.replies import stored_request
from farm_client.protocol.transitions import columns_of
from farm_client.protocol.values import copy_of


class BaseKind(enum.IntEnum):
    """The kinds of base, best first."""

    SNAPSHOT = enum.auto()  # a paused fork of the env's worker
    CHECKPOINT = enum.auto()  # all of the env's state. For an unknown env that is the one at its construction
    EPISODE = enum.auto()  # a checkpoint before a reset, which may lack what the env keeps across episodes


class Base(NamedTuple):
    """A saved state from which one env can be replayed."""

    first: int  # the number of the first request that follows it
    kind: BaseKind
    data: Any  # a snapshot's id, or a checkpoint's bytes


Plan = dict[str | None, dict[int, Base]]  # the envs for a copy of each snapshot, then those for a new worker

Requests = list[tuple[int, int, bytes, bytes, float]]  # number, op, tree, blob, and allowed seconds


class Journal:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.bases: dict[int, list[Base]] = {}  # by env: at least one, at most one of a kind, best first
        # Each request as it was sent, the seconds that it was given, and the bytes recorded up to its end.
        self.entries: deque[tuple[Frame, float, int]] = deque()
        self.digests: list[int | None] = []
        self.behind: dict[int, int] = {}  # by env: how many of the lease's workers are newer than its own
        self.starts_at_fork = False  # so it has no history, unless a reset has begun one since
        # What no replay needs any more, but a portable snapshot does, for as long as the limit allows.
        self._origins: dict[int, Base] = {}
        self._older: list[tuple[bytes, int]] = []  # packed requests, and the bytes recorded up to their end

    @classmethod
    def of(cls, saved: Saved | None, limit: int) -> Journal:
        """One that leads to the state in a user's snapshot, or else an empty one."""
        journal = cls(limit)
        if not saved:
            return journal
        journal.starts_at_fork = bool(saved.workers)
        for order, (snapshot, indices) in enumerate(saved.workers):
            journal.bases |= {index: [Base(order, BaseKind.SNAPSHOT, snapshot)] for index in indices}
        if not saved.workers and (history := saved.history):
            for index, (first, checkpoint) in history.checkpoints.items():
                journal.bases[index] = [Base(first, BaseKind.CHECKPOINT, checkpoint)]
            for number, op, tree, blob, seconds in history.requests:
                journal.record(Frame(op, number, stored_request(op, tree, blob)), seconds)
            journal.digests = history.digests
        return journal

    @property
    def last_number(self) -> int:
        firsts = [base.first for base in self._all_bases()]
        return max([0, *firsts, *(request.number for request, _, _ in self.entries)])

    @property
    def snapshots(self) -> set[str]:
        return {bases[0].data for bases in self.bases.values() if bases[0].kind is BaseKind.SNAPSHOT}

    def plan(self, indices: Iterable[int]) -> Plan:
        """The best base of each env that has one.

        Older workers come first. Envs move to the last, and an older one may have closed them for a restart.
        """

        def rank(index: int) -> tuple[int, int, int]:
            first, kind, _ = best[index]
            return kind, -self.behind.get(index, 0) if kind is BaseKind.SNAPSHOT else 0, first

        best = {index: self.bases[index][0] for index in indices if index in self.bases}
        plan: Plan = {}
        for index in sorted(best, key=rank):
            base = best[index]
            plan.setdefault(base.data if base.kind is BaseKind.SNAPSHOT else None, {})[index] = base
        return plan

    def history(self, size: int) -> History | None:
        """If it is enough to rebuild all `size` envs exactly, on any farm."""
        checkpoints = {index: (base.first, base.data) for index, base in self._origins.items()} | {
            index: (base.first, base.data)
            for index, bases in self.bases.items()
            for base in bases
            if base.kind is BaseKind.CHECKPOINT
        }
        if len(checkpoints) < size:
            return None
        older = [request for packed, _ in self._older for request in msgpack.decode(packed, type=Requests)]
        by_number = {request[0]: request for request in older + _as_requests(self.entries)}
        return History(checkpoints, list(by_number.values()), self.digests)

    def record(self, request: Frame, seconds: float) -> int:
        """If the journal is now too long, gives the number of the oldest request that fits, for `trim`."""
        entries = self.entries
        if not self.bases:
            return 0
        last, _, total = entries[-1] if entries else (None, 0, 0)
        if last is None or request.number > last.number:
            total += sum(map(len, request.message)) + JOURNAL_ENTRY_BYTES
            entries.append((request, seconds, total))
        if total - entries[0][2] <= self.limit:
            return 0
        return next(entry[0].number for entry in entries if total - entry[2] <= self.limit)

    def note(self, notes: Notes, number: int) -> None:
        """Takes in what a worker said in its reply to request `number`."""
        if None in notes.digests and self.digests:  # the envs that it does not hold
            pairs = zip(self.digests, notes.digests, strict=True)
            self.digests = [old if new is None else new for old, new in pairs]
        elif notes.digests:
            self.digests = notes.digests
        if not (notes.snapshots or notes.checkpoints or notes.episodes):
            return
        after = number if notes.entry else number + 1  # one from a rollout knows how much of that to skip
        for snapshot, indices in notes.snapshots.items():
            for index in indices:
                self._add(index, Base(number, BaseKind.SNAPSHOT, snapshot))
        for index, checkpoint in notes.checkpoints.items():
            self._add(index, Base(after, BaseKind.CHECKPOINT, checkpoint))
        for index, checkpoint in notes.episodes.items():
            self._add(index, Base(after, BaseKind.EPISODE, checkpoint))
        for snapshot in self.snapshots if notes.checkpoints else ():
            envs = {index: bases for index, bases in self.bases.items() if bases[0].data == snapshot}
            if all(_has_later_checkpoint(bases) for bases in envs.values()):
                self.drop_snapshots(envs)
        self._drop_unneeded()

    def note_places(self, behind: dict[int, int]) -> None:
        self.behind = behind

    def left_after_trim(self, oldest: int) -> list[list[Base]]:
        """For each env that `trim` would leave worse off, the bases that it would still have."""
        left = ((bases, [base for base in bases if base.first >= oldest]) for bases in self.bases.values())
        return [kept for bases, kept in left if not kept or bases[0].kind < kept[0].kind is BaseKind.EPISODE]

    def trim(self, oldest: int) -> None:
        self._keep(self.bases, lambda base, _: base.first >= oldest)

    def can_fall_back(self, indices: Iterable[int]) -> bool:
        return any(len(self.bases.get(index, ())) > 1 for index in indices)

    def fall_back(self) -> bool:
        """Keeps only each env's last base, which has the least of a leak. False if none had another."""
        had_others = self.can_fall_back(self.bases)
        self._keep(self.bases, lambda base, bases: base is bases[-1])
        return had_others

    def start_at_episodes(self, replayed: Iterable[int]) -> bool:
        """An env that was replayed from its episode's reset has no earlier past. True if there is one."""
        indices = [index for index in replayed if self.bases[index][0].kind is BaseKind.EPISODE]
        self.bases |= {index: [self.bases[index][0]._replace(kind=BaseKind.CHECKPOINT)] for index in indices}
        self._origins = {index: base for index, base in self._origins.items() if index not in indices}
        return bool(indices)

    def drop_snapshots(self, indices: Iterable[int]) -> None:
        self._keep(indices, lambda base, _: base.kind is not BaseKind.SNAPSHOT)

    def forget(self, indices: Iterable[int]) -> None:
        """These envs can no longer be replayed."""
        self._keep(indices, lambda base, _: False)

    def _add(self, index: int, new: Base) -> None:
        by_kind = {base.kind: base for base in self.bases.get(index, ())} | {new.kind: new}
        if new.kind is BaseKind.CHECKPOINT:
            by_kind.pop(BaseKind.EPISODE, None)
            self._origins.pop(index, None)
        elif len(by_kind) == len(BaseKind):  # or a replay would grow with the run
            self._origins[index] = by_kind.pop(BaseKind.CHECKPOINT)
        self.bases[index] = [by_kind[kind] for kind in sorted(by_kind)]

    def _keep(self, indices: Iterable[int], wanted: Callable[[Base, list[Base]], bool]) -> None:
        for index in self.bases.keys() & indices:
            if kept := [base for base in self.bases[index] if wanted(base, self.bases[index])]:
                self.bases[index] = kept
            else:
                self._origins.pop(index, None)
                del self.bases[index]
        self._drop_unneeded()

    def _all_bases(self) -> Iterable[Base]:
        return itertools.chain(*self.bases.values())

    def _drop_unneeded(self) -> None:
        needed = min(self._all_bases()).first if self.bases else math.inf
        if self._origins and self.entries and self.entries[0][0].number < needed:
            self._set_aside([*itertools.takewhile(lambda entry: entry[0].number < needed, self.entries)])
        if not self._origins:
            self._older = []
        while self.entries and self.entries[0][0].number < needed:
            self.entries.popleft()

    def _set_aside(self, entries: list[tuple[Frame, float, int]]) -> None:
        size = entries[-1][2] - entries[0][2] + _size_of(entries[0][0])
        if (total := size + (self._older[-1][1] if self._older else 0)) > self.limit:
            self._origins = {}
        else:
            self._older.append((msgpack.encode(_as_requests(entries)), total))


def _size_of(request: Frame) -> int:
    return sum(map(len, request.message)) + JOURNAL_ENTRY_BYTES


def _as_requests(entries: Iterable[tuple[Frame, float, int]]) -> Requests:
    return [(f.number, f.op, f.message[0], bytes(f.message[1]), seconds) for f, seconds, _ in entries]


def _has_later_checkpoint(bases: Collection[Base]) -> bool:
    snapshot, *others = bases
    return any(base.kind is BaseKind.CHECKPOINT and base.first > snapshot.first for base in others)


class History(Struct, frozen=True):
    """A whole journal."""

    checkpoints: dict[int, tuple[int, bytes]]
    requests: Requests
    digests: list[int | None]


class Saved(Struct, frozen=True):
    """One lease's share of a user's snapshot. Users store it, so fields may be added but must stay."""

    env: str  # as the daemon calls it
    build: dict[str, Any]
    first: int | None
    # Each worker's snapshot, by id, and the envs in it. There are several, oldest first, while envs move.
    workers: list[tuple[str, list[int]]]
    history: History | None  # in place of those, for envs that cannot be forked
    attributes: dict[int, dict[str, Any]]
    seen: dict[int, Any]  # for a truncation, as `LastSeen.of` gives it

    def __repr__(self) -> str:  # the ids are secrets
        return f"Saved({self.env!r})"


class LastSeen:
    """Each env's last observation, which the step that truncates a lost episode repeats."""

    def __init__(self, earlier: dict[int, Any] | None = None) -> None:
        """`earlier` has what `of` gave when a snapshot was taken."""
        self._earlier = earlier or {}
        self._single: tuple[Any, bool] | None = None
        self._all: Any = None  # the last batch with every env in it
        self._since: dict[int, tuple[Any, int]] = {}  # by env: a later batch, and the env's row in it

    def add(self, op: int, results: list[Any]) -> None:
        if op in BATCHES:
            for batch in results:
                if type(batch) is dict:  # a record beside the batches
                    continue
                if batch[1] is None:
                    self._all, self._since = batch, {}
                else:
                    self._since |= {index: (batch, row) for row, index in enumerate(batch[1].tolist())}
        elif results and (op in STEPS or op in RESETS):
            self._single = copy_of(columns_of(results[-1])[0]), False  # the learner may edit the original

    def of(self, index: int, space: Any, native: bool) -> tuple[Any, bool] | None:
        """The observation, and whether its episode had ended. A native vector env's is the whole batch."""
        batch, row = self._since.get(index, (self._all, index))
        if batch is None:
            return self._single or self._earlier.get(index)
        observations, _, _, flags, _ = columns_of(batch)
        if native:
            return observations, False
        (observation,) = batches.unstack(space, batches.take(space, observations, slice(row, row + 1)))
        return observation, bool(flags[:, row].any())
