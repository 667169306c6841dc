"""The envs of a vector that one lease holds."""

from typing import Any

import numpy as np

from farm_client.core.calls import Call
from farm_client.core.lease import Lease
from farm_client.protocol.infos import Array
from farm_client.protocol.messages import Op
from farm_client.protocol.replies import encode_actions
from farm_client.protocol.transitions import Batch
from farm_client.protocol.values import encode


class Shard:
    """Envs that a worker answers for in a batch, packed or native. Its methods submit nothing."""

    def __init__(self, lease: Lease, count: int, native: bool = False) -> None:
        self.lease, self.native, start = lease, native, lease.first or 0
        self.span, self.ids = slice(start, start + count), np.arange(start, start + count)

    def reset(self, seeds: list[int | None], options: Any, mask: Array | None, persistent: bool) -> Call:
        """Takes the arguments of the whole vector. `persistent` is as for a `Call`."""
        if self.native and (mask is not None or isinstance(options, list)):
            raise ValueError(
                "native=True takes no reset_mask and no list of options. Reset all, or leave native off."
            )
        own = options[self.span] if isinstance(options, list) else options
        request = seeds[self.span], own, None if mask is None else mask[self.span]
        return Call(self.lease, Op.RESET_BATCH, encode(request, "reset"), persistent)

    def step(self, actions: Any, indices: Array | None, persistent: bool) -> Call:
        """Takes the actions of the envs at `indices` in the worker, or of all its envs."""
        return Call(self.lease, Op.STEP_BATCH, encode_actions(actions, indices), persistent)

    def indices_of(self, ids: Array) -> Array:
        """In the worker, for a step of only some of its envs."""
        if self.native:
            raise ValueError("With native=True a worker's envs step together: send for all of them.")
        return ids - self.span.start

    def ids_in(self, batch: Batch) -> Array:
        if (indices := batch[1]) is None:
            return self.ids
        if type(indices) is not np.ndarray:  # a range of a few bytes could be vast
            raise TypeError("a batch's indices are not an array")
        return self.ids[indices]
