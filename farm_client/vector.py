"""Many envs on a farm or a fleet, as a `gymnasium.vector.VectorEnv`."""

from __future__ import annotations

import itertools
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from farm_client import flight
from farm_client.convoy import Convoy, convoy_after
from farm_client.launch import packing
from farm_client.lease import Call
from farm_client.protocol import batches, infos, rows
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.infos import Array
from farm_client.protocol.joining import Columns, Steps
from farm_client.protocol.messages import Description, Op
from farm_client.protocol.rows import Rows
from farm_client.protocol.values import encode
from farm_client.shards.first_ready import FirstReady
from farm_client.shards.shard import NativeShard, Shard
from farm_client.spec import without_token
from farm_client.support.parallel import in_parallel
from farm_client.transport.wire import Waiter, sleep_on

Seed = int | Sequence[int | None] | None

_vectors: weakref.WeakSet[RemoteVectorEnv] = weakref.WeakSet()


class RemoteVectorEnv(VectorEnv[Any, Any, Any]):
    """Made by `make_vec`. Step it in lockstep with `step`, or first-ready with `send` and `recv`."""

    def __init__(
        self, shards: list[Shard], description: Description, autoreset_mode: AutoresetMode, batch_size: int
    ) -> None:
        self.num_envs = sum(len(shard.ids) for shard in shards)
        self.batch_size = batch_size
        own = description.metadata.get("autoreset_mode") if isinstance(shards[0], NativeShard) else None
        self.autoreset_mode = AutoresetMode(own or autoreset_mode)
        self.single_observation_space = description.observation_space
        self.single_action_space = description.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = description.metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = description.render_mode
        self._lock = threading.RLock()  # a reply's views must be copied before the next call is answered
        _vectors.add(self)
        self._shards = shards
        self._actions_shape = batches.form(self.single_action_space) and self.action_space.shape
        self._flat = batches.form(self.single_observation_space)
        self._convoy: Convoy | None = None
        self._spans = [shard.span for shard in shards]
        self._ids = np.arange(self.num_envs)
        self._wait = Waiter().wait if len(shards) < (os.cpu_count() or 1) else sleep_on
        self._spec: EnvSpec | None = None
        self._first_ready = FirstReady(
            shards, self.single_observation_space, self.single_action_space, self._wait
        )

    @property
    def bytes_moved(self) -> int:
        """Both ways, on the streams that are open now."""
        return sum(shard.lease.bytes_moved for shard in self._shards)

    @property
    def spec(self) -> EnvSpec | None:
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        self._spec = without_token(spec)

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return self.get_attr("np_random")

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        with self._lock:
            return _as_steps(self.gather(self._start_reset(seed, options)))[::4]

    def step(self, actions: Any) -> Steps:
        with self._lock:
            convoy = self._convoy
            if convoy and not self._first_ready.busy and convoy.depart(actions):
                return convoy.arrive() or _as_steps(self.gather(convoy.calls))
            steps = _as_steps(self.gather(self.start_step(actions)))
            if self._flat and self._actions_shape:
                self._convoy = convoy_after(self._shards, self._actions_shape, self._wait, convoy)
            return steps

    def async_reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> None:
        """Starts a reset of all envs, and forgets the steps that are under way."""
        if options and "reset_mask" in options:
            raise ValueError("async_reset resets every env. Use reset for a reset_mask.")
        self._first_ready.expect(self._start_reset(seed, options))

    def send(self, actions: Any, env_id: Any = None) -> None:
        """Starts a step of the envs in `env_id`, or of all."""
        ids = self._ids if env_id is None else np.asarray(env_id)
        self._first_ready.send(actions, ids)

    def poll(self, timeout: float = 0) -> bool:
        """Waits up to `timeout` seconds for `recv` to have a batch or an error, and says whether it has."""
        return self._first_ready.wait(self.batch_size, time.monotonic() + timeout)

    def recv(self) -> Steps:
        """The first `batch_size` results to come. `info["env_id"]` says whose they are."""
        pieces, ids = self._first_ready.recv(self.batch_size)
        columns = self._flat and (pieces[0].columns if len(pieces) == 1 else Columns.side_by_side(pieces))
        steps = columns.steps() if columns else _as_steps(rows.join(self.single_observation_space, pieces))
        steps[4]["env_id"] = ids
        return steps

    def render(self) -> tuple[Any, ...]:
        frames = self.call("render")
        return tuple(itertools.chain(*frames)) if isinstance(self._shards[0], NativeShard) else frames

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of the method `name`, or its value if that is no method."""
        return tuple(part[1] for part in self.each(Op.CALL, name, args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple gives each env its own value."""
        sizes = [shard.lease.group.size for shard in self._shards]
        each = iter(packing.per_env("values", values, sum(sizes)))
        encode(values, "values")  # all travel, or none is set
        self._ask(Op.SET, [(name, list(itertools.islice(each, size)), True) for size in sizes])

    def close_extras(self, **kwargs: Any) -> None:
        free = self._lock.acquire(blocking=False)  # else a convoy may be under way in another thread
        try:
            in_parallel(lambda shard: shard.lease.close(in_use=not free), self._shards)
        finally:
            if free:
                self._lock.release()

    def __del__(self) -> None:
        """Older Gymnasiums close here, where no thread may be started. The grace time frees the envs."""

    def __enter__(self) -> RemoteVectorEnv:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    # For our adapters, which want each env's own info and must not invoke attributes.

    def start_step(self, actions: Any) -> list[Call]:
        if self._first_ready.busy:
            raise ValueError("Steps begun with send are under way. Collect them with recv, or reset.")
        numbers = type(actions) is np.ndarray and actions.dtype.kind in "biuf"
        if numbers and actions.shape == self._actions_shape:
            return [shard.step(actions[shard.span]) for shard in self._shards]
        space = self.single_action_space
        actions = batches.checked(space, actions, self.num_envs)
        encode(actions, "actions")  # all travel, or no env steps
        return [shard.step(batches.take(space, actions, shard.span)) for shard in self._shards]

    def gather(self, calls: list[Call]) -> Rows:
        self._finish(calls)
        space = self.single_observation_space
        if batch := rows.join_whole(space, [call.parts for call in calls], self._spans, self._ids):
            return batch
        pieces = [
            piece for shard, call in zip(self._shards, calls, strict=True) for piece in shard.rows(call)
        ]
        batch = rows.join(space, pieces)
        if len(batch.ids) != self.num_envs:
            raise ProtocolError(f"The farm sent {len(batch.ids)} rows for {self.num_envs} envs.")
        return batch.select(space, batch.ids.argsort())  # a worker that is being replaced answers in pieces

    def each(self, op: int, *args: Any) -> list[Any]:
        """Every env's answer to one request, in order."""
        calls = self._ask(op, [args] * len(self._shards))
        return [part for call in calls for part in sorted(call.parts, key=lambda part: part[0])]

    def _ask(self, op: int, arguments: list[tuple[Any, ...]]) -> list[Call]:
        with self._lock:
            calls = [shard.lease.submit(op, own) for shard, own in zip(self._shards, arguments, strict=True)]
            self._finish(calls)
        return calls

    def _start_reset(self, seed: Seed, options: dict[str, Any] | None) -> list[Call]:
        if isinstance(seed, int | np.integer):
            seed = range(int(seed), int(seed) + self.num_envs)
        given = packing.per_env("seed", None if seed is None else list(seed), self.num_envs)
        seeds = [int(one) if isinstance(one, np.integer) else one for one in given]
        mask = None
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = _checked_mask(options.pop("reset_mask"), self.num_envs)
        calls = [shard.reset(seeds, options, mask) for shard in self._shards]
        self._first_ready.clear()
        return calls

    def _finish(self, calls: list[Call]) -> None:
        flight.finish_all(self._shards, calls, self._wait)
        self._first_ready.review()
        for call in calls:
            if call.errors:
                raise call.errors[0]


def _as_steps(batch: Rows) -> Steps:
    try:
        info = infos.merge(batch.tables, len(batch.ids)) if batch.tables else {}
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ProtocolError("The farm sent infos that do not match their envs.") from error
    return batch.observations, batch.rewards, batch.flags[0], batch.flags[1], info


def _checked_mask(mask: Any, count: int) -> Array:
    if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
        raise TypeError("options['reset_mask'] must be a numpy array of bools.")
    if mask.shape != (count,) or not mask.any():
        raise ValueError(f"options['reset_mask'] must have the shape ({count},) and at least one True.")
    return mask


def _unlock_inherited() -> None:
    # The thread that held a lock is not in a forked child, which should get an error and not wait for ever.
    for vector in _vectors:
        vector._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_inherited)
