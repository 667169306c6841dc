"""Waits for whichever of many workers answers first."""

from __future__ import annotations

from time import monotonic

from farm_client.lease import Call
from farm_client.parallel import in_parallel
from farm_client.shard import Shard
from farm_client.wire import HUNG_UP, READ, WRITE, Waiter, new_poller

_REVIEW_SECONDS = 0.1


class Flight:
    """Calls that are under way, one for each shard at most. A wait costs the same however many there are."""

    def __init__(self, waiter: Waiter) -> None:
        self.calls: dict[Shard, Call] = {}
        self._waiter = waiter
        self._poller = new_poller()
        self._watched: dict[int, Shard] = {}  # by descriptor
        self._due: list[Shard] = []  # done, broken or late: no wire will tell
        self._review_at = 0.0

    def add(self, shard: Shard, call: Call) -> None:
        self.calls[shard] = call
        if wire := shard.lease.awaited(call, monotonic()):
            self._watched[wire.fd] = shard
            self._poller.register(wire.fd, READ | HUNG_UP | (WRITE if wire.sending else 0))
        else:
            self._due.append(shard)

    def review(self) -> None:
        """Looks at each call anew: its deadline may have passed, or a later call may have finished it."""
        self._poller, self._watched, self._due = new_poller(), {}, []
        self._review_at = monotonic() + _REVIEW_SECONDS
        for shard, call in self.calls.items():
            self.add(shard, call)

    def landed(self, until: float) -> list[tuple[Shard, Call]]:
        """Finishes the calls that can be. It may return none before `until`."""
        if monotonic() > self._review_at:
            self.review()
        if self._due or not until:
            events = self._poller.poll(0)
        else:
            events = self._waiter.wait(self._poller, min(until, self._review_at))
        review_at, self._review_at = self._review_at, 0.0  # an exception from here on loses no call
        broken, self._due = self._due, []
        shards = list(broken)
        for fd, what in events:
            self._poller.unregister(fd)
            shards.append(self._watched.pop(fd))
            if what > READ | WRITE:
                broken.append(shards[-1])
        if len(broken) > 1:  # each may have to start a worker and replay
            in_parallel(lambda shard: shard.lease.finish(self.calls[shard]), broken, fail_fast=True)
        for shard in shards:
            shard.lease.finish(self.calls[shard])
        self._review_at = review_at
        return [(shard, self.calls.pop(shard)) for shard in shards]
