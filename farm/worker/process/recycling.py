"""Counts what a worker has done, and says when it is due to be replaced."""

from __future__ import annotations

import contextlib
import time
from collections import Counter

from farm.worker.config import Config
from farm.worker.process import status_block


class Wear:
    """The counts are for each env, and go on across the leases that one process serves."""

    def __init__(self, config: Config, status: memoryview[float]) -> None:
        self._config = config
        self._page = status
        self._resets: Counter[int] = Counter()
        self._worn = False
        self._baseline: int | None = None
        self._children = 0, 0.0  # their memory, and until when that figure will do

    def count_reset(self, place: int) -> None:
        self._resets[place] += 1
        self._page[status_block.RESETS] += 1

    def is_due(self, place: int) -> bool:
        """Asked between two episodes of the env at `place`."""
        config, status = self._config, self._page
        if config.recycle_resets and self._resets[place] >= config.recycle_resets:
            self._worn = True
        if config.recycle_steps and status[status_block.STEPS] >= config.recycle_steps * max(
            status[status_block.ENVS], 1
        ):
            self._worn = True
        if config.recycle_memory and not self._worn and self._resets[place] and status[status_block.STEPS]:
            memory = self._memory()
            self._baseline = self._baseline or memory
            self._worn = memory - self._baseline >= config.recycle_memory
        return self._worn or bool(status[status_block.DUE])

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
