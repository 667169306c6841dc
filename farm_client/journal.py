"""What it takes to rebuild a worker's envs: a checkpoint for each, and the calls since."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable
from typing import Any

from farm_client.protocol import batches
from farm_client.protocol.messages import BATCHES, RESETS, STEPS, Notes
from farm_client.stream import Request

_ENTRY_BYTES = 250  # what Python spends on an entry beside its payload


def _size(request: Request) -> int:
    return len(request.message.tree) + len(request.message.blob) + _ENTRY_BYTES


class Journal:
    """Entries are whole requests, as they were sent, so keeping one costs a step next to nothing."""

    def __init__(self, limit: int) -> None:
        self.entries: deque[Request] = deque()
        self.first = 0  # the number of entries[0]
        self.checkpoints: dict[int, bytes] = {}  # only of the envs that can be replayed
        self.starts: dict[int, int] = {}  # the first entry after each checkpoint
        self.digests: list[int | None] = []
        self._limit = limit
        self._bytes = 0

    def record(self, request: Request) -> None:
        self.entries.append(request)
        self._bytes += _size(request)

    def note(self, notes: Notes) -> None:
        """Takes in what a worker said about the latest entry."""
        if None in notes.digests and self.digests:
            pairs = zip(self.digests, notes.digests, strict=True)
            self.digests = [old if new is None else new for old, new in pairs]
        elif notes.digests:
            self.digests = notes.digests
        if notes.checkpoints:
            self.checkpoints |= notes.checkpoints
            self.starts |= dict.fromkeys(notes.checkpoints, self.first + len(self.entries))
            self._trim()
        self._keep_within_limit()

    def record_step(self, request: Request, digests: list[int | None]) -> None:
        """As `record` and `note`, for a step of all envs that brought no checkpoint. Safe to repeat."""
        if not self.entries or self.entries[-1] is not request:
            self.record(request)
        self.digests = digests
        self._keep_within_limit()

    def forget(self, places: Iterable[int]) -> None:
        for place in places:
            self.checkpoints.pop(place, None)
            self.starts.pop(place, None)
        self._trim()

    def _keep_within_limit(self) -> None:
        while self._bytes > self._limit:
            self.forget([place for place, start in self.starts.items() if start == self.first])

    def _trim(self) -> None:
        needed = min(self.starts.values(), default=self.first + len(self.entries))
        while self.first < needed:
            self._bytes -= _size(self.entries.popleft())
            self.first += 1


class LastSeen:
    """Each env's last observation, for the step that ends an episode which a crash has cut short."""

    def __init__(self) -> None:
        self.space: Any = None
        self._single: tuple[Any, bool] | None = None
        self._all: Any = None  # the last batch with every env in it
        self._since: dict[int, tuple[Any, int]] = {}  # by place: a later batch, and the env's row in it

    def add(self, op: int, parts: list[Any]) -> None:
        if op in BATCHES:
            for part in parts:
                if part[1] is None:
                    self._all = part
                    self._since.clear()
                else:
                    self._since.update((place, (part, row)) for row, place in enumerate(part[1].tolist()))
        elif parts and (op in STEPS or op in RESETS):
            self._single = copy.deepcopy(parts[-1][0]), False  # the learner may edit the original

    def of(self, place: int) -> tuple[Any, bool] | None:
        """The observation, and whether its episode had ended."""
        part, row = self._since.get(place, (self._all, place))
        if part is None:
            return self._single
        observations, _, _, flags, _ = part
        (observation,) = batches.unstack(
            self.space, batches.take(self.space, observations, slice(row, row + 1))
        )
        return observation, bool(flags[:, row].any())
