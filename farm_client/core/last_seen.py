"""Each env's last observation, which the step that truncates a lost episode repeats."""

from typing import Any

from farm_client.protocol import batches
from farm_client.protocol.batch import columns_of
from farm_client.protocol.messages import BATCHES, RESETS, STEPS
from farm_client.protocol.values import copy_of


class LastSeen:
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

    def of(self, index: int, space: Any) -> tuple[Any, bool] | None:
        """The observation, and whether its episode had ended."""
        batch, row = self._since.get(index, (self._all, index))
        if batch is None:
            return self._single or self._earlier.get(index)
        observations, _, _, flags, _ = columns_of(batch)
        (observation,) = batches.unstack(space, batches.take(space, observations, slice(row, row + 1)))
        return observation, bool(flags[:, row].any())
