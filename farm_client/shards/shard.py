"""The envs of a vector that one lease holds."""

from __future__ import annotations

from typing import Any

import numpy as np

from farm_client.lane import Lane, lane_after
from farm_client.lease import Call, Lease
from farm_client.protocol.infos import Array
from farm_client.protocol.messages import Op
from farm_client.protocol.rows import Rows


class Shard:
    """Envs that a worker steps one by one and answers for in columns."""

    def __init__(self, lease: Lease, start: int, stop: int) -> None:
        self.lease = lease
        self.span = slice(start, stop)
        self.ids = np.arange(start, stop)
        self.lane: Lane | None = None

    def reset(self, seeds: list[int | None], options: dict[str, Any] | None, mask: Array | None) -> Call:
        chosen = None if mask is None else mask[self.span]
        return self.lease.submit(Op.RESET_BATCH, (seeds[self.span], options, chosen), "reset", len(self.ids))

    def step(self, actions: Any, places: Array | None = None) -> Call:
        """Steps the envs at `places` in the worker, or all."""
        if self.lane and places is None and type(actions) is np.ndarray and (call := self.lane.send(actions)):
            return call
        return self._submit_step(actions, places)

    def poll(self, call: Call) -> bool:
        """As `Lease.poll`."""
        if (lane := call.lane) and lane.take():
            return True
        if call.lane or not self.lease.poll(call):
            return False
        self.lane = lane_after(self.lease, call, self.ids, self.lane)
        return True

    def rows(self, call: Call) -> list[Rows]:
        """Of a finished call. Envs that raised have no row."""
        if call.rows:
            return [call.rows]
        try:
            return [Rows.read(part, self.ids) for part in call.parts]
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise self.lease.malformed() from error

    def _submit_step(self, actions: Any, places: Array | None) -> Call:
        return self.lease.submit(Op.STEP_BATCH, (actions, places), "actions")


class NativeShard(Shard):
    """A vector env of the simulator's own. Its worker hosts it as one env whose values are batches."""

    def reset(self, seeds: list[int | None], options: dict[str, Any] | None, mask: Array | None) -> Call:
        if mask is not None:
            raise ValueError("native=True takes no reset_mask. Reset all envs, or leave native off.")
        return self.lease.submit(Op.RESET, {"seed": seeds[self.span.start], "options": options}, "reset")

    def _submit_step(self, actions: Any, places: Array | None) -> Call:
        if places is not None:
            raise ValueError("With native=True a worker's envs step together: send for all that recv gave.")
        return self.lease.submit(Op.STEP, actions, "actions")
