"""The envs of one lease, as a group with `reset` and `step`: packed envs, or a native vector env.

`EnvGroup` is all that a request's handler sees of them. Running a request and encoding its reply are apart,
since a replay only runs it.
"""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from farm.worker.envs.kinds.interface import Simulator, Step
from farm.worker.envs.kinds.native import NativeSimulator
from farm.worker.envs.lease_state import LeaseState
from farm.worker.envs.member import Absent, Member, Phase, digests_of, step_each
from farm.worker.envs.space_watch import SpaceWatch
from farm.worker.serving.flat_replies import BatchWriter, with_digests
from farm_client.protocol import batches, flat, infos
from farm_client.protocol.errors import LimitExceeded, ProtocolError, Untravelable
from farm_client.protocol.flat import Pieces
from farm_client.protocol.frames import Outgoing
from farm_client.protocol.records import Named, with_dicts
from farm_client.protocol.replies import encode_reply
from farm_client.protocol.rollouts import Outcomes
from farm_client.protocol.values import encode, with_arrays

T = TypeVar("T")
Rows = tuple[list[Step], Any]  # steps, and an array of their envs' indices or None for all
_RUNNING = Phase.RUNNING  # looking it up on its class is slow before Python 3.12
_observation_of = operator.itemgetter(0)


def group_of(simulators: Sequence[Simulator], lease: LeaseState, *, vacant: bool) -> EnvGroup:
    kind = NativeGroup if isinstance(simulators[0], NativeSimulator) else PackedGroup
    return kind(simulators, lease, vacant=vacant)


class EnvGroup(abc.ABC):
    def __init__(self, simulators: Sequence[Simulator], lease: LeaseState, *, vacant: bool) -> None:
        lease.learn_reward_shape(simulators[0].reward_shape())
        self.envs = [Member(one, index, lease, vacant=vacant) for index, one in enumerate(simulators)]
        self.lease = lease
        self.status = lease.status
        self.simulator = first = simulators[0]
        # As in SyncVectorEnv, batches go by the spaces that the first env had at the start.
        self.observation_space, self.action_space = first.env.observation_space, first.env.action_space
        single = len(simulators) == 1 and not first.resets_itself and lease.autoreset == "Disabled"
        for simulator in () if single else simulators:
            simulator.check_playable()
        self._watch = SpaceWatch(first.env) if single else None
        self.status.envs = len(simulators) * first.size

    @functools.cached_property
    def writer(self) -> BatchWriter:
        return BatchWriter(self.observation_space, len(self.envs))

    @abc.abstractmethod
    def reset(self, seeds: list[Any], options: Any, mask: Any) -> Rows:
        """`options` is one for all, or a list with one for each. Envs outside `mask` repeat their row."""

    @abc.abstractmethod
    def step(self, actions: Any, indices: Any) -> Rows:
        """The envs at `indices`, which is an array, or None for all. Each resets as its autoreset says."""

    @abc.abstractmethod
    def reply_with_rows(self, rows: Rows) -> Outgoing:
        """As one batch."""

    @abc.abstractmethod
    def skip_reply(self, rows: Rows) -> None:
        """For a replayed step: keeps what `reply_with_rows` would have learnt."""

    # The first env alone, for a holder of one

    def reset_one(self, seed: Any, options: Any) -> list[Step]:
        """The env judges the seed, and raises what it would raise locally."""
        resets = self.each(lambda env: self._reset(env, seed, options), self.present([0]))
        if not self.envs[0].carryover.exact:
            self.note_spaces()
        return [first_step for _, first_step in resets]

    def step_one(self, action: Any) -> Step:
        env = self.envs[0]
        if Named.in_use:
            action = env.as_taken(action)
        observation, reward, terminated, truncated, info = (
            env.play(action) if env.phase is _RUNNING else env.step(action)
        )
        if self._watch and not env.carryover.exact and self._watch.replaced_or_seeded():
            self.note_spaces()  # the sweep shows that exact envs leave theirs alone
        self._count_steps(1)
        return observation, reward, terminated, truncated, info

    def reply_with_step(self, step: Step) -> Outgoing:
        reply = flat.encode(step) if self.lease.notes is None and type(step[4]) is dict else None
        if reply and self.lease.track:
            reply = with_digests(reply, (self.envs[0].digest,))
        return reply or self.reply_with_steps([step])

    def reply_with_resets(self, resets: list[Step]) -> Outgoing:
        return self.reply_with_steps([(one[0], one[4]) for one in resets])

    def note_spaces(self) -> None:
        """Tells the holder of one env what has become of its spaces."""
        if self._watch and (changes := self._watch.changes()):
            self.lease.note().spaces.update(changes)

    def holders_spaces(self) -> tuple[Space[Any], Space[Any]]:
        source = self.simulator.env if self._watch else self
        return source.observation_space, source.action_space

    # Choosing envs

    def pick(self, indices: Iterable[int] | None) -> list[Member]:
        """None means all."""
        if indices is None:
            return self.envs
        count = len(self.envs)
        for index in (indices := list(indices)):
            if type(index) is not int or not 0 <= index < count:
                raise ProtocolError(f"A request names env {index!r}, but this worker has {count}.")
        return [self.envs[index] for index in indices]

    def present(self, indices: Iterable[int] | None = None) -> list[Member]:
        return [env for env in self.pick(indices) if env.present]

    def each(self, function: Callable[[Member], T], envs: Iterable[Member]) -> list[tuple[int, T]]:
        """Each env's index and result. Each has its own deadline, and one that raises stops no other."""
        results = []
        for env in envs:
            self.status.index = env.index
            self.lease.progress.renew()
            try:
                results.append((env.index, function(env)))
            except Absent:
                continue
            except Exception as error:
                self.lease.fail(error, env.index)
        return results

    def check_one_each(self, what: str, items: Sequence[Any]) -> None:
        if len(items) != len(self.envs):
            raise ProtocolError(f"A request has {len(items)} {what} for {len(self.envs)} envs.")

    def rows_of(self, indexed: list[tuple[int, Step]]) -> Rows:
        indices = [index for index, _ in indexed]
        whole = indices == list(range(len(self.envs)))
        return [step for _, step in indexed], None if whole else np.array(indices, np.int64)

    # Replies, each with the notes that its request has left

    def fail(self, error: Exception) -> None:
        """Notes that the request has failed as a whole."""
        if not isinstance(error, Absent):
            self.lease.fail(error, 0 if len(self.envs) == 1 else None)

    def reply_with_values(self, results: list[Any]) -> Outgoing:
        return self.reply(results, _travelling_value)

    def reply_with_steps(self, results: list[Any]) -> Outgoing:
        return self.reply(results, self.travelling_step)

    def reply(self, results: list[Any], convert: Callable[[Any], Any]) -> Outgoing:
        """If a result cannot travel, `convert` gives one that can, or raises an error that names the part."""
        lease = self.lease
        if lease.track:
            lease.note().digests[:] = digests_of(self.envs)
        try:
            reply = encode_reply(results, lease.notes)
        except (Untravelable, LimitExceeded):
            results = [*map(convert, results)]  # this may leave notes
            reply = encode_reply(results, lease.notes)
        lease.clear_notes()
        return reply

    def travelling_step(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        """For a reset, a step or a batch. Only its info may have stand-ins: the rest travels, or raises."""
        if type(result) is Pieces:
            return result
        shown = with_arrays(result[:-1])
        encode(shown[0], "observation")
        encode(shown[1:], "reward or flag")
        return (*shown, self.lease.travelling(result[-1]))

    def _reply_with_batch(self, batch: Any) -> Outgoing:
        """For one that the `writer` has given."""
        if type(batch) is Pieces and self.lease.notes is None:
            reply = with_digests(batch, digests_of(self.envs)) if self.lease.track else batch
            if reply:
                return reply
        return self.reply_with_steps([batch])

    def _reply_with_stacked(self, batch: list[Any]) -> Outgoing:
        """`batch` has one, or none if there are no rows."""
        return self._reply_with_batch(self.writer.from_batch(*batch)) if batch else self.reply_with_steps([])

    def _count_steps(self, count: int) -> None:
        if self.lease.replaying:
            self.status.replayed_steps += count
        else:
            self.status.steps += count

    def _reset(self, env: Member, seed: Any, options: Any) -> Step:
        if warning := env.simulator.ignored_in_reset(seed, options):
            self.lease.warn(warning)
        return env.reset(seed, options)


class PackedGroup(EnvGroup):
    """Envs that are stepped one by one, and whose steps are stacked."""

    @functools.cached_property
    def batched_action_space(self) -> Space[Any]:
        return _in_batch_order(self.action_space)

    def reset(self, seeds: list[Any], options: Any, mask: Any) -> Rows:
        self.check_one_each("seeds", seeds)
        if type(options) is list:
            self.check_one_each("options", options)
        if mask is not None and np.shape(mask) != (len(seeds),):
            raise ProtocolError(f"A reset's mask must have a flag for each of the {len(seeds)} envs.")

        def row(env: Member) -> Step:
            if mask is None or mask[env.index]:
                own = options[env.index] if type(options) is list else copy.deepcopy(options)
                return self._reset(env, seeds[env.index], own)
            if env.last is None:
                raise gymnasium.error.ResetNeeded(
                    "It has no episode under way, so reset_mask must include it."
                )
            return (*env.last[:4], {})

        return self.rows_of(self.each(row, self.present()))

    def step(self, actions: Any, indices: Any) -> Rows:
        if indices is None:
            envs = self.envs
        elif type(indices) is np.ndarray and indices.ndim == 1:
            envs = self.pick(indices.tolist())
        else:
            raise ProtocolError("A step's indices must be None, or an array of them.")
        steps, stepped = step_each(envs, batches.unstack(self.batched_action_space, actions), self.lease)
        return steps, indices if stepped is envs else np.array([env.index for env in stepped], np.int64)

    def reply_with_rows(self, rows: Rows) -> Outgoing:
        steps, indices = rows
        if indices is None and not self.lease.reward_shape and (batch := self.writer.from_steps(steps)):
            return self._reply_with_batch(batch)
        return self._reply_with_stacked(self.stack(rows))

    def skip_reply(self, rows: Rows) -> None:
        if not self.lease.reward_shape:  # a filler may come next
            self._stack_rewards([step[1] for step in rows[0]])

    def stack(self, rows: Rows) -> list[Any]:
        """One batch, or none if there are no rows."""
        steps, indices = rows
        if not steps:
            return []
        try:
            observations = batches.stack(self.observation_space, [*map(_observation_of, steps)])
        except (ValueError, TypeError, LookupError):
            return self.stack(self._those_that_fit(rows))
        return [(observations, indices, *self._stack_outcomes(steps))]

    def outcomes(self, envs: list[Member], steps: list[Step]) -> Outcomes:
        """`steps` has rounds of one step for each of the envs."""
        return Outcomes([env.index for env in envs], len(steps) // len(envs), *self._stack_outcomes(steps))

    def _stack_outcomes(self, steps: list[Step]) -> tuple[Any, Any, Any]:
        """Their rewards, flags and infos."""
        _, rewards, terminated, truncated, info = zip(*steps, strict=True)
        flags = np.frombuffer(bytes(map(bool, terminated + truncated)), np.bool_).reshape(2, -1)
        return self._stack_rewards(rewards), flags, infos.tabulate(info)

    def _stack_rewards(self, rewards: Sequence[Any]) -> np.ndarray[Any, Any]:
        """Rewards of shape (k,) give (n, k), with a row of zeros for a filler. The lease remembers k."""
        if not self.lease.reward_shape:
            with contextlib.suppress(TypeError, ValueError):
                return np.fromiter(rewards, np.float64, len(rewards))
        arrays = [np.asarray(with_arrays(reward), np.float64) for reward in rewards]
        shapes = {array.shape for array in arrays if array.size != 1}
        if len(shapes) > 1:
            raise ValueError(
                f"All envs of a vector need rewards of one shape, but they gave {sorted(shapes)}."
            )
        if shapes:
            self.lease.learn_reward_shape(shapes.pop())
        stacked = np.empty((len(arrays), *self.lease.reward_shape))
        for row, array in enumerate(arrays):
            stacked[row] = array.item() if array.size == 1 else array
        return stacked

    def _those_that_fit(self, rows: Rows) -> Rows:
        steps, indices = rows
        fitting = []
        for index, step in zip(
            range(len(steps)) if indices is None else indices.tolist(), steps, strict=True
        ):
            try:
                batches.stack(self.observation_space, [step[0]])
                fitting.append((index, step))
            except (ValueError, TypeError, LookupError) as error:
                misfit = ValueError(f"Its observation does not fit its observation space: {error}")
                self.lease.fail(misfit, index)
        if len(fitting) == len(steps):
            raise ValueError("The envs' observations cannot be stacked into one batch.")
        return self.rows_of(fitting)


class NativeGroup(EnvGroup):
    """A simulator's own vector env. It is the only member, and its step has a row for each env."""

    simulator: NativeSimulator

    def reset(self, seeds: list[Any], options: Any, mask: Any) -> Rows:
        """It takes the first seed, and derives the others as it sees fit."""
        if len(seeds) != self.simulator.size or mask is not None or type(options) is list:
            raise ProtocolError("A native vector env takes a seed for each env, and no mask or list.")
        return self.rows_of([*enumerate(self.reset_one(seeds[0], options))])

    def rows_of(self, indexed: list[tuple[int, Step]]) -> Rows:
        """Of a reset, whose reward and flags must be batches too."""
        return [self.simulator.filler(step[0], step[4], truncated=False) for _, step in indexed], None

    def step(self, actions: Any, indices: Any) -> Rows:
        if indices is not None:
            raise ProtocolError("A native vector env steps all its envs together.")
        env = self.envs[0]
        actions = env.as_taken(actions) if Named.in_use else actions
        step = env.play(actions) if env.phase is _RUNNING else env.step(actions)
        self._count_steps(self.simulator.size)
        return [step], None

    def reply_with_rows(self, rows: Rows) -> Outgoing:
        return self._reply_with_stacked([*map(self.simulator.as_batch, rows[0])])

    def skip_reply(self, rows: Rows) -> None:
        """Its fillers go by the reward space that it declares."""


def _travelling_value(result: Any) -> Any:
    value = with_dicts(result[-1])
    encode(value, "result")
    return (*result[:-1], value)


def _in_batch_order(space: Space[Any]) -> Space[Any]:
    """Gymnasium may sort a Dict's keys when it batches it, and hands envs their actions in that order."""
    if isinstance(space, spaces.Dict):
        batched: Any = batch_space(space, 1)
        return spaces.Dict([(key, _in_batch_order(space[key])) for key in batched])
    return spaces.Tuple(map(_in_batch_order, space)) if isinstance(space, spaces.Tuple) else space
