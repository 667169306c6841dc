"""What the envs of one lease share: its settings, and the notes for the reply that is being made."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from time import monotonic
from typing import Any

from gymnasium.error import ResetNeeded
from msgspec.structs import replace

from farm.worker.config import Config
from farm.worker.envs.stand_ins import with_stand_ins
from farm.worker.process import helpers, status_block
from farm.worker.process.progress import Progress
from farm.worker.process.recycling import RecycleRule
from farm_client.protocol import limits
from farm_client.protocol.errors import Failure, FarmError
from farm_client.protocol.messages import Build, EnvWarning, Notes
from farm_client.protocol.values import Opaque

_MOST_WARNINGS = 100
_LARGEST_REWARD = 1 << 16


class LeaseState:
    def __init__(
        self,
        config: Config,
        status: status_block.Status,
        progress: Progress,
        rule: RecycleRule,
        build: Build,
        *,
        exact: bool,
        owns_globals: bool,
    ) -> None:
        self.config = config
        self.status, self.progress = status, progress
        self.recycle_rule = rule
        self.autoreset = build.autoreset
        self.track = build.track
        self._crash_on = build.crash_on
        self._checkpointed: set[int] = set()
        self.owns_globals = owns_globals
        # One env has the process, and so its global generators, to itself.
        self.with_globals = owns_globals and len(build.recipes) == 1
        self.holder_expects_exact = exact  # it was told that they are, and has not been warned since
        self.reward_shape: tuple[int, ...] = ()  # of one env's reward, which a filler needs too
        self.replaying = False
        self.steps_played: int | None = None  # so far in a rollout, counting the step that is running
        self.notes: Notes | None = None
        self.sent_notes: Notes | None = None
        self._warned: set[str] = set()

    def reconfigure(self, config: Config) -> None:
        self.config = config

    def note(self) -> Notes:
        if self.notes is None:
            self.notes = Notes()
        return self.notes

    def offer_checkpoint(self, index: int, data: bytes) -> None:
        self.note().checkpoints[index] = data
        self._checkpointed.add(index)

    def take_checkpointed(self) -> set[int]:
        """The envs that have had a checkpoint since this was last asked."""
        checkpointed, self._checkpointed = self._checkpointed, set()
        return checkpointed

    def offer_snapshot(self, snapshot_id: str, indices: list[int]) -> None:
        self.note().snapshots[snapshot_id] = indices

    def offer_entry(self, op: int, record: bytes) -> None:
        self.notes = replace(self.note(), entry=(op, [record]))

    def clear_notes(self) -> None:
        """Once they are in a reply."""
        self.sent_notes, self.notes = self.notes, None

    def take_sent_notes(self) -> Notes:
        notes, self.sent_notes = self.sent_notes or Notes(), None
        return notes

    def fail(self, error: Exception, index: int | None) -> None:
        """Raises `Fatal` if the env at `index` cannot go on after this error."""
        failure = Failure.of(error, index)
        if index is not None and not isinstance(error, FarmError | ResetNeeded):
            if self.owns_globals:
                helpers.OF_PROCESS.check(error)
            if any(_is_of_class(error, name) for name in self._crash_on):
                text = " ".join(failure.message.split())[:300]
                raise helpers.Fatal(f"ended for {failure.type_name} ({text}), as crash_on asks") from error
        self.note().failures.append(failure)

    def warn(self, text: str) -> None:
        """Once for each text."""
        if text not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(text)
            self.note().warnings.append(text)

    def pass_on(self, warning: EnvWarning) -> None:
        self.note().env_warnings.append(warning)

    def learn_reward_shape(self, shape: tuple[int, ...]) -> None:
        limits.check("The size of a reward", math.prod(shape), _LARGEST_REWARD, "Put the rest in the info.")
        self.reward_shape = shape

    def count_played(self, steps: int | None) -> None:
        self.steps_played = steps

    def count_step_time(self, start: float) -> None:
        """In a request of many steps, whose count rises with each."""
        if not self.replaying:
            self.status.step_seconds += monotonic() - start

    def note_inexact(self) -> None:
        """The holder has been warned that a checkpoint no longer holds all that its envs keep."""
        self.holder_expects_exact = False

    @contextlib.contextmanager
    def replay(self) -> Iterator[None]:
        """Drops the notes of what runs inside, which the holder got the first time."""
        before, self.notes, self.replaying = self.notes, None, True
        try:
            yield
        finally:
            self.replaying, self.notes = False, before

    @contextlib.contextmanager
    def without_autoreset(self, wanted: bool = True) -> Iterator[None]:
        mode, self.autoreset = self.autoreset, "Disabled" if wanted else self.autoreset
        try:
            yield
        finally:
            self.autoreset = mode

    def travelling(self, info: Any) -> Any:
        """`info` with a stand-in, and a warning, for each part that cannot travel."""
        return with_stand_ins(info, "info", self._warn_of_stand_in)

    def _warn_of_stand_in(self, path: str, stand_in: Opaque) -> None:
        self.warn(
            f"{path} has the type {stand_in.type_name}, which cannot travel, so it arrives as a "
            "farm_client.Opaque with its repr."
        )


def _is_of_class(error: Exception, name: str) -> bool:
    """By where the class is defined, or by a module that offers it. Nothing is imported for a holder."""
    module, _, last = name.rpartition(".")
    offered = getattr(sys.modules.get(module or "builtins"), "__dict__", {}).get(last)
    return any(
        kind is offered or f"{kind.__module__}.{kind.__qualname__}" == name for kind in type(error).__mro__
    )
