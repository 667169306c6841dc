"""The envs of a vector that one lease holds."""

from typing import Any

import numpy as np

from farm_client.core.lease import Call, Lease
from farm_client.protocol.infos import Array
from farm_client.protocol.messages import Op
from farm_client.protocol.replies import encode_action, encode_actions
from farm_client.protocol.transitions import Batch
from farm_client.protocol.values import encode


class Shard:
    """Envs that a worker steps one by one and answers for in a batch. Its methods submit nothing."""

    def __init__(self, lease: Lease, count: int) -> None:
        self.lease, start = lease, lease.first or 0
        self.span, self.ids = slice(start, start + count), np.arange(start, start + count)

    def reset(self, seeds: list[int | None], options: Any, mask: Array | None, persistent: bool) -> Call:
        """Takes the arguments of the whole vector. `persistent` is as for a `Call`."""
        own = options[self.span] if isinstance(options, list) else options
        request = seeds[self.span], own, None if mask is None else mask[self.span]
        return Call(self.lease, Op.RESET_BATCH, encode(request, "reset"), persistent)

    def step(self, actions: Any, indices: Array | None, persistent: bool) -> Call:
        """Takes the actions of the envs at `indices` in the worker, or of all its envs."""
        return Call(self.lease, Op.STEP_BATCH, encode_actions(actions, indices), persistent)

    def ids_in(self, batch: Batch) -> Array:
        return self.ids if batch[1] is None else self.ids[batch[1]]


class NativeShard(Shard):
    """A vector env of the simulator's own. Its worker hosts it as one env whose values are batches."""

    def reset(self, seeds: list[int | None], options: Any, mask: Array | None, persistent: bool) -> Call:
        if mask is not None or isinstance(options, list):
            raise ValueError(
                "native=True takes no reset_mask and no list of options. Reset all, or leave native off."
            )
        request = {"seed": seeds[self.span.start], "options": options}
        return Call(self.lease, Op.RESET, encode(request, "reset"), persistent)

    def step(self, actions: Any, indices: Array | None, persistent: bool) -> Call:
        if indices is not None:
            raise ValueError("With native=True a worker's envs step together: send for all of them.")
        return Call(self.lease, Op.STEP, encode_action(actions, "actions"), persistent)
