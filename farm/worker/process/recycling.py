"""Counts what a worker has done, and says when it is due to be replaced."""

from __future__ import annotations

import contextlib
import time
from collections import Counter

from farm.worker.config import Config
from farm.worker.process import status_block


def _steps_of(status: status_block.Status) -> float:
    return status.steps + status.replayed_steps


class RecycleRule:
    """The counts are for each env, and go on across the leases that one process serves."""

    def __init__(self, config: Config, status: status_block.Status) -> None:
        self._status = status
        self._resets: Counter[int] = Counter()
        self._threads = config.threads  # which libraries read once, as they are loaded
        self._was_marked = False  # the daemon had found its original due
        self._config, self._exceeded = config, False
        self._earlier_steps = 0.0  # of the workers that this one is a copy of
        self._baseline: int | None = None
        self._children = 0, 0.0  # their memory, and until when that figure will do

    def count_reset(self, index: int) -> None:
        self._resets[index] += 1
        self._status.resets += 1

    def inherit(self, earlier: status_block.Status) -> None:
        """A copy has its original's leaks. `earlier` is the original's status block."""
        self._earlier_steps += _steps_of(earlier)
        self._was_marked = self._was_marked or bool(earlier.due)

    def obey(self, config: Config) -> None:
        """For a copy, whose farm may have other flags than its original had."""
        if config != self._config:
            self._config, self._exceeded = config, config.threads != self._threads

    def is_due(self, index: int) -> bool:
        """Asked between two episodes of the env at `index`."""
        self._exceeded = self._exceeded or self._is_past_a_limit(self._resets[index])
        return self._exceeded or self._was_marked or bool(self._status.due)

    def _is_past_a_limit(self, resets: int) -> bool:
        config, steps = self._config, self._earlier_steps + _steps_of(self._status)
        if config.recycle_resets and resets >= config.recycle_resets:
            return True
        if config.recycle_steps and steps >= config.recycle_steps * max(self._status.envs, 1):
            return True
        if not (config.recycle_memory and resets and steps):
            return False
        memory = self._memory()
        self._baseline = self._baseline or memory  # at the end of the first episode
        return memory - self._baseline >= config.recycle_memory

    def _memory(self) -> int:
        import psutil  # most workers never need it

        process = psutil.Process()
        if time.monotonic() > self._children[1]:  # finding them takes milliseconds
            total = 0
            for child in process.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    total += child.memory_info().rss
            self._children = total, time.monotonic() + 0.25
        return process.memory_info().rss + self._children[0]
