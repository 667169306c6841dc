"""Waits for many workers: for all of them, or for whichever answers first."""

from __future__ import annotations

import contextlib
import math
import queue
from collections.abc import Sequence
from time import monotonic

from farm_client.lease import Call
from farm_client.parallel import start_thread
from farm_client.protocol.errors import EnvCrashed
from farm_client.shard import Shard
from farm_client.wire import READ, WRITE, Wait, new_poller

_IN_TURN_SECONDS = 0.05
_REVIEW_SECONDS = 0.1
_GLANCE_SECONDS = 0.002


def finish_all(shards: Sequence[Shard], calls: Sequence[Call], wait: Wait) -> None:
    """Quick answers are cheapest to take in turn. But a slow worker must hide no other's death."""
    until = monotonic() + _IN_TURN_SECONDS
    for shard, call in zip(shards, calls, strict=True):
        if (lane := call.lane) and not call.done and wait(lane.wire.poller, until) and not lane.take(call):
            shard.poll(call)
        while not call.done:
            wire = shard.lease.awaited(call)
            if not wire or wire.sending or monotonic() > until:
                _finish_as_they_come(shards, calls, wait)
            elif wait(wire.poller, until):
                shard.poll(call)


def _finish_as_they_come(shards: Sequence[Shard], calls: Sequence[Call], wait: Wait) -> None:
    flight = Flight(wait)
    for shard, call in zip(shards, calls, strict=True):
        if not call.done:
            flight.add(shard, call)
    while flight.calls:
        for _, call in flight.landed(math.inf):
            if call.errors and isinstance(call.errors[0], EnvCrashed):
                raise call.errors[0]


class Flight:
    """Calls that are under way, one for each shard at most.

    Most need only their wire watched. One that needs more, such as a new stream or a new worker, is
    finished in a thread of its own, so that it holds up no other.
    """

    def __init__(self, wait: Wait) -> None:
        self.calls: dict[Shard, Call] = {}
        self._wait = wait
        self._poller = new_poller()
        self._watched: dict[int, Shard] = {}  # by descriptor
        # No futures: Ctrl-C can leave their locks held, and these calls must outlast one.
        self._aside: dict[Shard, list[Exception]] = {}  # with what its thread has raised
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._review_at = 0.0

    def add(self, shard: Shard, call: Call) -> None:
        self.calls[shard] = call
        if wire := call.lane.wire if call.lane else shard.lease.awaited(call):
            self._watched[wire.fd] = shard
            self._poller.register(wire.fd, READ | WRITE if wire.sending else READ)
        else:
            self._aside[shard] = self._set_aside(shard, call)

    def review(self) -> None:
        """Looks at each call anew: its deadline may have passed, or a later call may have finished it."""
        self._poller, self._watched = new_poller(), {}
        for shard, call in self.calls.items():
            if shard not in self._aside:
                if lane := call.lane:  # it keeps no deadline
                    lane.hand_over()
                self.add(shard, call)
        self._review_at = monotonic() + _REVIEW_SECONDS

    def landed(self, until: float) -> list[tuple[Shard, Call]]:
        """The calls that have finished. It may return none before `until`."""
        if monotonic() > self._review_at:
            self.review()
        review_at, self._review_at = self._review_at, 0.0  # an exception from here on loses no call
        until = min(until, review_at)
        if self._aside and self._watched:
            until = min(until, monotonic() + _GLANCE_SECONDS)  # the poller does not hear a thread end
        elif self._aside:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=max(until - monotonic(), 0))
        patient = self._watched and until > monotonic()
        shards = []
        for fd, _ in self._wait(self._poller, until) if patient else self._poller.poll(0):
            self._poller.unregister(fd)
            shard = self._watched.pop(fd)
            if shard.poll(call := self.calls[shard]):
                shards.append(shard)
            else:
                self.add(shard, call)
        for shard, raised in list(self._aside.items()):
            if raised or self.calls[shard].done:
                del self._aside[shard]
                if raised:
                    raise raised[0]
                shards.append(shard)
        self._review_at = review_at
        return [(shard, self.calls.pop(shard)) for shard in shards]

    def _set_aside(self, shard: Shard, call: Call) -> list[Exception]:
        raised: list[Exception] = []

        def finish() -> None:
            try:
                shard.lease.finish(call)
            except Exception as error:
                raised.append(error)
            if self._bell.empty():  # one ring is enough, and nobody may be listening
                self._bell.put(None)

        if call.done:
            finish()
        else:
            start_thread(finish)
        return raised
