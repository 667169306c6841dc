"""What a new worker needs to take over a lease's envs.

Recording a reply twice changes nothing, so a lease may do it again after an interrupt.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

from farm_client.protocol import batches
from farm_client.protocol.batch import columns_of
from farm_client.protocol.frames import Frame
from farm_client.protocol.messages import BATCHES, RESETS, STEPS, Notes
from farm_client.protocol.values import copy_of

_ENTRY_BYTES = 350  # what Python spends on an entry beside its payload


class Journal:
    """For a replay: a checkpoint for each env, the requests since, and digests that check the outcome."""

    def __init__(self, limit: int) -> None:
        # Each request as it was sent, the seconds that it was given, and the bytes recorded up to its end.
        self.entries: deque[tuple[Frame, float, int]] = deque()
        # For each env that can be replayed: the number of the first request that follows, and the state.
        self.checkpoints: dict[int, tuple[int, bytes]] = {}
        self.digests: list[int | None] = []
        self.limit = limit

    def record(self, request: Frame, seconds: float) -> list[int]:
        """Returns the envs whose checkpoints no longer fit the limit. The caller must `forget` them."""
        entries = self.entries
        if not self.checkpoints:
            return []
        last, _, total = entries[-1] if entries else (None, 0, 0)
        if request is not last:
            total += sum(map(len, request.message)) + _ENTRY_BYTES
            entries.append((request, seconds, total))
        if total - entries[0][2] <= self.limit:
            return []
        oldest_kept = next(entry[0].number for entry in entries if total - entry[2] <= self.limit)
        return [index for index, (start, _) in self.checkpoints.items() if start < oldest_kept]

    def note(self, notes: Notes, number: int) -> None:
        """Takes in what a worker said in its reply to request `number`."""
        if None in notes.digests and self.digests:  # the envs that it does not hold
            pairs = zip(self.digests, notes.digests, strict=True)
            self.digests = [old if new is None else new for old, new in pairs]
        elif notes.digests:
            self.digests = notes.digests
        if notes.checkpoints:
            self.checkpoints |= {index: (number + 1, state) for index, state in notes.checkpoints.items()}
            self.forget(())

    def forget(self, indices: Iterable[int]) -> None:
        """Drops these envs' checkpoints, and the requests that no other env needs."""
        for index in indices:
            self.checkpoints.pop(index, None)
        needed = min(self.checkpoints.values(), default=None)
        while self.entries and (needed is None or self.entries[0][0].number < needed[0]):
            self.entries.popleft()


class LastSeen:
    """For a truncation: each env's last observation."""

    def __init__(self) -> None:
        self._single: tuple[Any, bool] | None = None
        self._all: Any = None  # the last batch with every env in it
        self._since: dict[int, tuple[Any, int]] = {}  # by env: a later batch, and the env's row in it

    def add(self, op: int, results: list[Any]) -> None:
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
            return self._single
        observations, _, _, flags, _ = columns_of(batch)
        (observation,) = batches.unstack(space, batches.take(space, observations, slice(row, row + 1)))
        return observation, bool(flags[:, row].any())
