"""Lockstep through the lanes of all shards, with as little code as can be between two steps."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np

from farm_client.flight import IN_TURN_SECONDS
from farm_client.lane import AWAITING, IDLE, Lane
from farm_client.lease import Call
from farm_client.protocol.joining import Columns, Steps
from farm_client.shards.shard import Shard
from farm_client.transport.wire import Wait, sleep_on


class Convoy:
    """It takes no lease's lock, so its caller must keep other threads away from the lanes."""

    def __init__(self, shards: Sequence[Shard], lanes: list[Lane], shape: Any, wait: Wait) -> None:
        self.lanes, self._shards = lanes, shards
        self._shares = [(lane, shard.span) for lane, shard in zip(lanes, shards, strict=True)]
        self._wire, self._dtype, self._shape = lanes[0].wire, lanes[0].dtype, shape
        self._spin = None if wait is sleep_on else wait
        self._milliseconds = 1000 * IN_TURN_SECONDS / len(lanes)
        self._side_by_side = functools.lru_cache(2)(Columns.side_by_side)
        self._changes_rooms = shards[0].lease.group.seen is not None
        self._columns: Columns | None = None

    @property
    def calls(self) -> list[Call]:
        return [lane.call for lane in self.lanes]

    def depart(self, actions: Any) -> bool:
        """Sends every lane its share, or sends nothing."""
        if type(actions) is not np.ndarray or actions.dtype != self._dtype or actions.shape != self._shape:
            return False
        if self._wire.closed:  # as in a forked child
            return False
        for lane in self.lanes:
            if lane.state != IDLE:
                return False
        for lane, span in self._shares:
            lane.depart(actions[span])
        return True

    def arrive(self) -> Steps | None:
        """The step, if every reply comes soon and in its lane. Else `calls` are left to be finished."""
        spin, milliseconds = self._spin, self._milliseconds
        for lane in self.lanes:
            poller = lane.wire.poller
            heard = spin(poller, monotonic() + milliseconds / 1000) if spin else poller.poll(milliseconds)
            if not (heard and lane.state == AWAITING and lane.arrive()):
                self._shards[self.lanes.index(lane)].poll(lane.call)  # it may have read another reply
                return None
        if self._changes_rooms or not self._columns:
            self._columns = self._side_by_side(tuple(lane.call.rows for lane in self.lanes))
        return self._columns.steps() if self._columns else None


def convoy_after(shards: Sequence[Shard], shape: Any, wait: Wait, convoy: Convoy | None) -> Convoy | None:
    """The convoy for the lanes that the shards have now: `convoy`, a new one, or None."""
    lanes = [shard.lane for shard in shards if shard.lane]
    if convoy and convoy.lanes == lanes:
        return convoy
    alike = len(lanes) == len(shards) and len({lane.dtype for lane in lanes}) == 1
    return Convoy(shards, lanes, shape, wait) if alike else None
