"""Waits for many workers: for all of them, or for whichever answers first."""

from __future__ import annotations

import contextlib
import math
import queue
from collections.abc import Iterator, Sequence
from time import monotonic

from farm_client.lease import Call
from farm_client.protocol.errors import EnvCrashed
from farm_client.shards.shard import Shard
from farm_client.support.parallel import start_thread
from farm_client.transport.wire import READ, WRITE, Wait, new_poller

IN_TURN_SECONDS = 0.05
_REVIEW_SECONDS = 0.1
_GLANCE_SECONDS = 0.002


def finish_all(shards: Sequence[Shard], calls: Sequence[Call], wait: Wait) -> None:
    """Quick answers are cheapest to take in turn. But a slow worker must hide no other's death."""
    until = monotonic() + IN_TURN_SECONDS
    for shard, call in zip(shards, calls, strict=True):
        while not call.done:
            wire = lane.wire if (lane := call.lane) else shard.lease.awaited(call)
            heard = wire and not wire.sending and wait(wire.poller, until)
            if not heard or not (shard.poll(call) or monotonic() < until):
                _finish_as_they_come(shards, calls, wait)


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
                if lane := call.lane:
                    lane.hand_over_if_late()
                self.add(shard, call)
        self._review_at = monotonic() + _REVIEW_SECONDS

    def landed(self, until: float) -> list[tuple[Shard, Call]]:
        """The calls that have finished. It may return none before `until`."""
        if (now := monotonic()) > self._review_at:
            self.review()
        review_at, self._review_at = self._review_at, 0.0  # an exception from here on loses no call
        until = until if until < review_at else review_at
        if self._aside:
            until = self._await_aside(until)
        landed = []
        patient = self._watched and until > now
        for fd, _ in self._wait(self._poller, until) if patient else self._poller.poll(0):
            self._poller.unregister(fd)
            shard = self._watched.pop(fd)
            if shard.poll(call := self.calls[shard]):
                landed.append((shard, call))
            else:
                self.add(shard, call)
        if self._aside:
            landed += self._landed_aside()
        self._review_at = review_at
        for shard, _ in landed:
            del self.calls[shard]
        return landed

    def _await_aside(self, until: float) -> float:
        """Waits for a thread if there is no wire to watch. Returns until when wires may be waited for."""
        if self._watched:
            return min(until, monotonic() + _GLANCE_SECONDS)  # the poller does not hear a thread end
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=max(until - monotonic(), 0))
        return until

    def _landed_aside(self) -> Iterator[tuple[Shard, Call]]:
        for shard, raised in list(self._aside.items()):
            if raised or self.calls[shard].done:
                del self._aside[shard]
                if raised:
                    raise raised[0]
                yield shard, self.calls[shard]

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
