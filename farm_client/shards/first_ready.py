"""First-ready stepping: results are handed out in the order that they come."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from farm_client.flight import Flight
from farm_client.lease import Call
from farm_client.protocol import batches
from farm_client.protocol.errors import FarmError
from farm_client.protocol.infos import Array
from farm_client.protocol.rows import Rows
from farm_client.shards.shard import NativeShard, Shard
from farm_client.transport.wire import Wait


class FirstReady:
    """An env is *out* from the moment that its action is sent until `recv` has returned its row."""

    def __init__(
        self, shards: Sequence[Shard], observation_space: Space[Any], action_space: Space[Any], wait: Wait
    ) -> None:
        self._shards = shards
        self._observation_space = observation_space
        self._action_space = action_space
        self._owners = np.repeat(np.arange(len(shards)), [len(shard.ids) for shard in shards])
        self._out_bytes = bytearray(len(self._owners))  # quicker to search than the array
        self._out = np.frombuffer(self._out_bytes, np.bool_)
        self._flight = Flight(wait)
        self._aboard: dict[Shard, Array] = {}  # the envs of that call
        self._backlog: dict[Shard, list[tuple[Any, Array]]] = {}  # sent as one, when the worker is free
        self._ready: deque[Rows] = deque()
        self._ready_count = 0
        self._errors: deque[FarmError] = deque()
        self._whole = {(shard.ids.dtype, 1, shard.ids.tobytes()): shard for shard in shards}
        self._wait = wait

    @property
    def busy(self) -> bool:
        return bool(self._flight.calls or self._ready)

    def clear(self) -> None:
        """Forgets all that is out. Each lease still runs its calls in order."""
        for container in (self._backlog, self._ready, self._errors):
            container.clear()
        self._flight, self._ready_count = Flight(self._wait), 0
        self._out[:] = False

    def review(self) -> None:
        """Called after other calls on the same leases, which have finished ours."""
        if self._flight.calls:
            self._flight.review()

    def expect(self, calls: Sequence[Call]) -> None:
        """Takes over one call for each shard, with all its envs."""
        for shard, call in zip(self._shards, calls, strict=True):
            self._flight.add(shard, call)
        self._aboard = {shard: shard.ids for shard in self._shards}
        self._out[:] = True

    def send(self, actions: Any, ids: Array) -> None:
        # The usual case is the quickest to check: actions for all the envs of one idle worker.
        shard = self._whole.get((ids.dtype, ids.ndim, ids.tobytes()))
        if shard and shard not in self._flight.calls and 1 not in self._out_bytes[shard.span]:
            # A lane takes only actions of a form that has been checked before.
            call = shard.lane.send(actions) if shard.lane and type(actions) is np.ndarray else None
            call = call or shard.step(batches.checked(self._action_space, actions, len(ids)))
            self._flight.add(shard, call)
            self._aboard[shard] = shard.ids
            self._out[shard.span] = True
            return
        actions = batches.checked(self._action_space, actions, ids.size)
        self._check(ids)
        if not len(ids):
            return
        if not (ids[1:] > ids[:-1]).all():
            order = ids.argsort(kind="stable")
            actions, ids = batches.take(self._action_space, actions, order), ids[order]
            if (ids[1:] == ids[:-1]).any():
                raise ValueError("env_id names an env twice. Send one action for each env.")
        owners = self._owners[ids]
        edges = [] if owners[0] == owners[-1] else (np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist()
        spans = [slice(start, stop) for start, stop in zip([0, *edges], [*edges, len(ids)], strict=True)]
        for span in spans:
            shard = self._shards[owners[span.start]]
            if isinstance(shard, NativeShard) and span.stop - span.start != len(shard.ids):
                raise ValueError("With native=True a worker's envs step together: send for all of them.")
        for span in spans:
            shard, own = self._shards[owners[span.start]], batches.take(self._action_space, actions, span)
            if shard in self._flight.calls:
                # Joining copies: the caller may reuse its arrays.
                waiting = batches.join(self._action_space, [own]), ids[span].copy()
                self._backlog.setdefault(shard, []).append(waiting)
            else:
                self._launch(shard, own, ids[span].copy())
            self._out[ids[span]] = True

    def wait(self, count: int, until: float) -> bool:
        if self._backlog:
            self._collect(0)
        while self._ready_count < count and not self._errors:
            out = self._out_bytes.count(1) if self._flight.calls else self._ready_count
            if out < count:
                raise ValueError(
                    f"recv would wait forever for {count} envs: only {out} are out. "
                    "Call async_reset first, and send an action for each env that recv returns."
                )
            self._collect(until)
            if self._ready_count < count and time.monotonic() >= until:
                return bool(self._errors)
        return True

    def recv(self, count: int) -> tuple[list[Rows], Array]:
        """The rows, which last until the next `send`, and their ids."""
        self.wait(count, math.inf)  # each call that it waits for has a deadline
        if self._errors:
            raise self._errors.popleft()
        if len(self._ready[0].ids) == count:
            pieces = [self._ready.popleft()]
            ids = np.array(pieces[0].ids)
        else:
            pieces = self._cut(count)
            ids = np.concatenate([piece.ids for piece in pieces])
        self._ready_count -= count
        self._out[ids] = False
        return pieces, ids

    def _cut(self, missing: int) -> list[Rows]:
        pieces = []
        while missing:
            piece = self._ready.popleft()
            if len(piece.ids) > missing:
                self._ready.appendleft(piece.select(self._observation_space, slice(missing, None)))
                piece = piece.select(self._observation_space, slice(missing))
            pieces.append(piece)
            missing -= len(piece.ids)
        return pieces

    def _check(self, ids: Array) -> None:
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise ValueError("env_id must be a list of env indices, such as recv's info['env_id'].")
        if len(ids) and not (ids.min() >= 0 and ids.max() < len(self._out)):
            raise ValueError(f"env_id must lie between 0 and {len(self._out) - 1}.")
        if len(ids) and self._out[ids].any():
            early = ids[self._out[ids]].tolist()
            raise ValueError(f"Envs {early} have a step under way. Wait until recv returns them.")

    def _launch(self, shard: Shard, actions: Any, ids: Array) -> None:
        whole = len(ids) == len(shard.ids) and shard not in self._backlog  # a backlog is in no order
        self._aboard[shard] = ids
        self._flight.add(shard, shard.step(actions, None if whole else ids - shard.span.start))

    def _collect(self, until: float) -> None:
        """Takes in every reply that has come, so that no worker is starved by a quicker one."""
        for shard, call in self._flight.landed(until):
            self._land(shard, call)

    def _land(self, shard: Shard, call: Call) -> None:
        pieces = shard.rows(call)
        if call.errors:  # those envs are no longer out; the others' rows wait for the next recv
            self._errors += call.errors
            self._out[self._aboard[shard]] = False
        for piece in pieces:
            self._ready.append(piece)
            self._ready_count += len(piece.ids)
            if call.errors:
                self._out[piece.ids] = True
        if waiting := self._backlog.get(shard):
            actions, id_lists = zip(*waiting, strict=True)
            self._launch(shard, batches.join(self._action_space, actions), np.concatenate(id_lists))
            del self._backlog[shard]
