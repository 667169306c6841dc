"""What a new worker needs to take over a lease's envs.

Recording a reply twice changes nothing, so a lease may do it again after an interrupt.
"""

import math
import operator
from collections import deque
from collections.abc import Iterable
from typing import Any

from farm_client.core.saved import History
from farm_client.protocol import batches
from farm_client.protocol.batch import columns_of
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import BATCHES, JOURNAL_ENTRY_BYTES, RESETS, STEPS, Notes, Op
from farm_client.protocol.values import Message, copy_of

_start_of = operator.itemgetter(0)
Base = tuple[int, bytes]  # the number of the first request that follows a checkpoint, and its state


class Journal:
    """For a replay: bases to start from (see rebuilding.py), the requests since, and digests."""

    def __init__(self, limit: int, history: History | None = None) -> None:
        # Each request as it was sent, the seconds that it was given, and the bytes recorded up to its end.
        self.entries: deque[tuple[Frame, float, int]] = deque()
        self.snapshot: tuple[int, str] | None = None  # of all the envs: as a base, but with its id
        self.checkpoints: dict[int, Base] = dict(history.checkpoints) if history else {}
        self.episodes: dict[int, Base] = {}
        self.digests: list[int | None] = history.digests if history else []
        self.limit = limit
        for number, op, tree, blob, seconds in history.requests if history else ():
            self.record(Frame(op, number, Message(tree, blob)), seconds)

    def replayable(self, indices: Iterable[int]) -> set[int]:
        return (
            set(indices) if self.snapshot else (self.checkpoints.keys() | self.episodes.keys()) & set(indices)
        )

    def history(self, size: int) -> History | None:
        """If it is enough to rebuild all `size` envs exactly, on any farm."""
        if len(self.checkpoints) < size:
            return None
        requests = [(f.number, f.op, f.message[0], bytes(f.message[1]), s) for f, s, _ in self.entries]
        return History(dict(self.checkpoints), requests, self.digests)

    def record(self, request: Frame, seconds: float) -> int:
        """If the journal is now too long, gives the number of the oldest request that fits, for `trim`."""
        entries = self.entries
        if not (self.checkpoints or self.snapshot or self.episodes):
            return 0
        last, _, total = entries[-1] if entries else (None, 0, 0)
        if last is None or request.number > last.number:
            total += sum(map(len, request.message)) + JOURNAL_ENTRY_BYTES
            entries.append((request, seconds, total))
        if total - entries[0][2] <= self.limit:
            return 0
        return next(entry[0].number for entry in entries if total - entry[2] <= self.limit)

    def losses(self, oldest: int) -> set[int]:
        """The envs whose best bases lie before request `oldest`."""
        if self.snapshot and self.snapshot[0] >= oldest:
            return set()
        best = dict.fromkeys(range(len(self.digests)), (0, b"")) if self.snapshot else self.episodes
        return {index for index, (start, _) in (best | self.checkpoints).items() if start < oldest}

    def trim(self, oldest: int) -> None:
        self.snapshot = self.snapshot if self.snapshot and self.snapshot[0] >= oldest else None
        self.checkpoints = {index: base for index, base in self.checkpoints.items() if base[0] >= oldest}
        self.episodes = {index: base for index, base in self.episodes.items() if base[0] >= oldest}
        self._drop_unneeded()

    def note(self, notes: Notes, number: int) -> None:
        """Takes in what a worker said in its reply to request `number`."""
        if None in notes.digests and self.digests:  # the envs that it does not hold
            pairs = zip(self.digests, notes.digests, strict=True)
            self.digests = [old if new is None else new for old, new in pairs]
        elif notes.digests:
            self.digests = notes.digests
        if notes.snapshot or notes.checkpoints or notes.episodes:
            self._note_bases(notes, number)

    def fall_back(self) -> bool:
        """Keeps only each env's latest base, which has the least of a leak. False if it had no other."""
        had_others = bool(self.snapshot or self.checkpoints.keys() & self.episodes.keys())
        self.snapshot = None
        self._prefer_episodes()
        self._drop_unneeded()
        return had_others

    def settle_for_episodes(self, replayed: set[int]) -> bool:
        """An env that was replayed from its episode's reset has no earlier past. True if there is one."""
        settled = {index: self.episodes.pop(index) for index in replayed - self.checkpoints.keys()}
        self.checkpoints |= settled
        return bool(settled)

    def drop_snapshot(self) -> None:
        self.snapshot = None
        self._drop_unneeded()

    def forget(self, indices: Iterable[int]) -> None:
        """These envs can no longer be replayed."""
        for index in indices:
            self.snapshot = None
            self.checkpoints.pop(index, None)
            self.episodes.pop(index, None)
        self._drop_unneeded()

    def _note_bases(self, notes: Notes, number: int) -> None:
        after = number if notes.played else number + 1  # one from a rollout knows how much of that to skip
        for index, state in notes.checkpoints.items():
            self.checkpoints[index] = after, state
            self.episodes.pop(index, None)
        for index, state in notes.episodes.items():
            self.episodes[index] = after, state
        if notes.snapshot:
            self.snapshot = number, notes.snapshot
        if self.snapshot:
            self._prefer_episodes()
            everyone = len(self.checkpoints) == len(self.digests)
            if everyone and min(self.checkpoints.values())[0] > self.snapshot[0]:
                self.snapshot = None
        self._drop_unneeded()

    def _prefer_episodes(self) -> None:
        for index in self.episodes if self.checkpoints else ():
            self.checkpoints.pop(index, None)

    def _drop_unneeded(self) -> None:
        bases = [*self.checkpoints.values(), *self.episodes.values(), *filter(None, [self.snapshot])]
        needed = min(map(_start_of, bases), default=math.inf)
        while self.entries and self.entries[0][0].number < needed:
            self.entries.popleft()


class LastSeen:
    """For a truncation: each env's last observation."""

    def __init__(self, earlier: dict[int, Any] | None = None) -> None:
        """`earlier` has what `of` gave when a snapshot was taken."""
        self._earlier = earlier or {}
        self._single: tuple[Any, bool] | None = None
        self._all: Any = None  # the last batch with every env in it
        self._since: dict[int, tuple[Any, int]] = {}  # by env: a later batch, and the env's row in it

    def add(self, op: int, results: list[Any]) -> None:
        if op == Op.ROLLOUT:
            results = [batch for one in results for batch in (one["last"] if type(one) is dict else [one])]
        if op in BATCHES:
            for batch in results:
                if batch[1] is None:
                    self._all, self._since = batch, {}
                else:
                    self._since |= {index: (batch, row) for row, index in enumerate(batch[1].tolist())}
        elif results and (op in STEPS or op in RESETS):
            self._single = copy_of(columns_of(results[-1])[0]), False  # the learner may edit the original

    def of(self, index: int, space: Any) -> tuple[Any, bool] | None:
        """The observation, and whether its episode had ended."""
        batch, row = self._since.get(index, (self._all, index))
        if batch is None:
            return self._single or self._earlier.get(index)
        observations, _, _, flags, _ = columns_of(batch)
        (observation,) = batches.unstack(space, batches.take(space, observations, slice(row, row + 1)))
        return observation, bool(flags[:, row].any())
