"""First-ready stepping: results are handed out in the order that they come.

An env is *out* from `send` until `recv` has returned its row. Meanwhile it is in the backlog, if its worker
was busy; then in a running call; then among the ready rows. Each of those moves is a single assignment, so
Ctrl-C loses no env between two of them.
"""

import math
from collections.abc import Iterator, Sequence
from time import monotonic
from typing import Any

import numpy as np

from farm_client.core.calls import Call
from farm_client.protocol import batches, transitions
from farm_client.protocol.errors import MALFORMED, Closed, FarmError, malformed
from farm_client.protocol.infos import Array
from farm_client.protocol.transitions import Batch, Steps
from farm_client.transport.driver import Driver
from farm_client.vector.shard import Shard

Rows = tuple[Array, int, Batch]  # some envs' ids, their bits, and a row for each


class FirstReady:
    """A set of envs is an int here, with a bit for each."""

    def __init__(self, driver: Driver, shards: Sequence[Shard]) -> None:
        built = shards[0].lease.as_built
        self.out = 0
        self._driver, self._shards = driver, shards
        self._observation_space, self._action_space = built.observation_space, built.action_space
        self._joiner = transitions.Joiner(built.observation_space)
        self._owners = np.repeat(np.arange(len(shards)), [len(shard.ids) for shard in shards])
        self._whole = {(s.ids.dtype, 1, s.ids.tobytes()): (s, self._bits(s.ids)) for s in shards}
        self._backlog: dict[Shard, list[tuple[Any, Array]]] = {}  # actions and ids, later sent as one call
        self._running: dict[Shard, tuple[Call, int]] = {}
        self._unsubmitted: Sequence[Call] = ()  # running calls that the driver may not have yet
        self._ready: list[Rows] = []
        self._count = 0  # of the ready rows
        self._errors: list[FarmError] = []

    def restart(self, resets: Sequence[Call]) -> None:
        """Forgets all that is out. `resets` has a call for each shard, whose rows `recv` is to return."""
        pairs = zip(self._whole.values(), resets, strict=False)
        running = {shard: (call, bits) for (shard, bits), call in pairs}
        out = sum(bits for _, bits in running.values())
        self._backlog, self._running, self._unsubmitted, self._ready, self._count, self._errors, self.out = (
            {}, running, resets, [], 0, [], out
        )  # fmt: skip
        self._submit()

    def forget(self, mask: Array) -> None:
        """Waits for the steps that are under way, and drops the rows of the envs in `mask`."""
        while self._running:
            self._collect(math.inf)
        ready = [self._pick(rows, at) for rows in self._ready if len(at := np.flatnonzero(~mask[rows[0]]))]
        count, out = sum(len(ids) for ids, _, _ in ready), sum(bits for _, bits, _ in ready)
        self._ready, self._count, self.out = ready, count, out

    def check_none_out(self) -> None:
        if self.out and not self._driver.closed:
            raise ValueError("Steps begun with send are under way. Collect them with recv, or reset.")

    def send(self, actions: Any, ids: Array) -> None:
        if self._driver.closed:
            raise Closed
        actions = batches.checked(self._action_space, actions, ids.size)
        if ids.shape == (0,):
            return
        shard, bits = self._whole.get((ids.dtype, ids.ndim, ids.tobytes())) or (None, self._checked(ids))
        if self.out & bits:
            early = [index for index in ids.tolist() if self.out >> index & 1]
            raise ValueError(f"Envs {early} have a step under way. Wait until recv returns them.")
        backlog, running, calls = self._backlog, self._running.copy(), [*self._unsubmitted]
        shares = [(shard, actions, ids, bits)] if shard else self._split(actions, ids)
        for owner, own, own_ids, own_bits in shares:
            indices = None if len(own_ids) == len(owner.ids) else owner.indices_of(own_ids)
            call = owner.step(own, indices, True)  # even for the backlog, so that a bad action is refused now
            if owner in running:
                copied = batches.join(self._action_space, [own]), own_ids.copy()  # the caller may reuse them
                backlog = backlog | {owner: [*backlog.get(owner, ()), copied]}
            else:
                running[owner] = call, own_bits
                calls.append(call)
        self._backlog, self._running, self._unsubmitted, self.out = backlog, running, calls, self.out | bits
        self._submit()

    def wait(self, count: int, until: float) -> bool:
        """Whether `recv(count)` would now return or raise at once."""
        if self._driver.closed:
            raise Closed
        if self._backlog:  # or a worker would idle for as long as others keep rows ready
            self._collect(0)
        while self._count < count and not self._errors:
            if (out := self.out.bit_count() if self._running else self._count) < count:
                raise ValueError(
                    f"recv would wait forever for {count} envs: only {out} are out. "
                    "Call async_reset first, and send an action for each env that recv returns."
                )
            self._collect(until)
            if self._count < count and monotonic() >= until:
                return bool(self._errors)
        return True

    def recv(self, count: int, list_infos: bool = False) -> Steps:
        self.wait(count, math.inf)  # each call that it waits for has a deadline
        if self._errors:
            raise self._errors.pop(0)
        before = ready, _, _ = self._ready, self._count, self.out
        try:
            taken, missing = 0, count
            while missing > 0:
                missing, taken = missing - len(ready[taken][0]), taken + 1
            given, rest = ready[:taken], ready[taken:]
            if missing:
                rest.insert(0, self._pick(given[-1], slice(missing, None)))
                given[-1] = self._pick(given[-1], slice(missing))
            ids, bits, pieces = zip(*given, strict=True)
            steps = self._joiner.join(pieces, count, None, list_infos)
            env_ids = np.concatenate(ids) if taken > 1 else ids[0].copy()
            if list_infos:
                for info, env_id in zip(steps[4], env_ids.tolist(), strict=True):
                    info["env_id"] = env_id
            else:
                steps[4]["env_id"] = env_ids
        except MALFORMED as error:
            raise malformed("The farm", error) from error
        try:
            self._ready, self._count, self.out = rest, self._count - count, self.out - sum(bits)
            return steps
        except BaseException:  # Ctrl-C: the next recv gets these rows
            self._ready, self._count, self.out = before
            raise

    def _submit(self) -> None:
        if self._unsubmitted:
            self._driver.submit(self._unsubmitted)
            self._unsubmitted = ()

    def _collect(self, until: float) -> None:
        """Takes in every reply that has come, so that no worker is starved by a quicker one."""
        if self._unsubmitted:
            self._submit()
        for call, _ in self._running.values():
            if call.done:  # during another call on the vector
                until = 0
        self._driver.poll(until)
        for shard, (call, bits) in self._running.items():
            if call.done:
                self._finish(shard, call, bits)

    def _finish(self, shard: Shard, call: Call, bits: int) -> None:
        ready, count, out = self._ready.copy(), self._count, self.out - bits  # an env that raised has no row
        try:
            for piece in call.results:
                ids = shard.ids_in(piece)
                ready.append((ids, bits if ids is shard.ids else self._bits(ids), piece))
                count, out = count + len(ids), out | ready[-1][1]
        except MALFORMED as error:
            raise malformed(shard.lease.where(), error) from error
        backlog, running, calls = self._backlog, self._running.copy(), []
        errors = [*self._errors, *call.errors]
        del running[shard]
        if shard in backlog:
            backlog = backlog.copy()
            actions, each_ids = zip(*backlog.pop(shard), strict=True)
            ids = np.concatenate(each_ids)
            call = shard.step(batches.join(self._action_space, actions), shard.indices_of(ids), True)
            running[shard], calls = (call, self._bits(ids)), [call]
        self._backlog, self._running, self._unsubmitted, self._ready, self._count, self._errors, self.out = (
            backlog, running, calls, ready, count, errors, out
        )  # fmt: skip
        if calls:
            self._submit()

    def _split(self, actions: Any, ids: Array) -> Iterator[tuple[Shard, Any, Array, int]]:
        """Each shard's share of the actions, with their ids in order."""
        order = ids.argsort()
        for rows in np.split(order, np.flatnonzero(np.diff(self._owners[ids[order]])) + 1):
            own, actions_of = ids[rows].astype(np.int64), batches.take(self._action_space, actions, rows)
            yield self._shards[self._owners[own[0]]], actions_of, own, self._bits(own)

    def _pick(self, rows: Rows, picked: batches.Index) -> Rows:
        ids = rows[0][picked]
        return ids, self._bits(ids), transitions.select(self._observation_space, rows[2], picked)

    def _bits(self, ids: Array) -> int:
        chosen = np.zeros(len(self._owners), np.bool_)
        chosen[ids] = True
        return int.from_bytes(np.packbits(chosen, bitorder="little").tobytes(), "little")

    def _checked(self, ids: Array) -> int:
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise ValueError("env_id must be a list of env indices, such as recv's info['env_id'].")
        if not (ids.min() >= 0 and ids.max() < len(self._owners)):
            raise ValueError(f"env_id must lie between 0 and {len(self._owners) - 1}.")
        if (bits := self._bits(ids)).bit_count() != len(ids):
            raise ValueError("env_id names an env twice. Send one action for each env.")
        return bits
