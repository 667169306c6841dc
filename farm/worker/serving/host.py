"""The envs of one lease, which each request's handler is given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from farm.worker.envs.context import Context
from farm.worker.envs.hosted import Absent, Hosted
from farm.worker.envs.kinds.interface import Simulator
from farm.worker.envs.space_watch import SpaceWatch
from farm_client.protocol import batches
from farm_client.protocol.errors import ProtocolError

T = TypeVar("T")


class Host:
    def __init__(self, simulators: Sequence[Simulator], context: Context, *, vacant: bool) -> None:
        context.learn_reward_shape(simulators[0].reward_shape())
        self.envs = [Hosted(one, index, context, vacant=vacant) for index, one in enumerate(simulators)]
        self.context = context
        self.status = context.status
        self.simulator = first = simulators[0]
        # As in SyncVectorEnv, batches go by the spaces that the first env had at the start.
        self.observation_space, self.action_space = first.env.observation_space, first.env.action_space
        self.form = batches.form(self.observation_space)
        single = len(simulators) == 1 and not first.batched and context.autoreset == "Disabled"
        for simulator in () if single else simulators:
            simulator.check_playable()
        self._watch = SpaceWatch(first.env) if single else None
        self.status.envs = len(simulators) * first.size

    @functools.cached_property
    def batched_action_space(self) -> Space[Any]:
        return _in_batch_order(self.action_space)

    def note_spaces(self, *, after_step: bool = False) -> None:
        """Tells the holder of one env what has become of its spaces."""
        watch = self._watch
        if watch and (not after_step or watch.replaced_or_seeded()) and (changes := watch.changes()):
            self.context.note().spaces.update(changes)

    def holders_spaces(self) -> tuple[Space[Any], Space[Any]]:
        source = self.simulator.env if self._watch else self
        return source.observation_space, source.action_space

    def pick(self, indices: Iterable[int] | None) -> list[Hosted]:
        """None means all."""
        if indices is None:
            return self.envs
        count = len(self.envs)
        for index in (indices := list(indices)):
            if type(index) is not int or not 0 <= index < count:
                raise ProtocolError(f"A request names env {index!r}, but this worker has {count}.")
        return [self.envs[index] for index in indices]

    def present(self, indices: Iterable[int] | None = None) -> list[Hosted]:
        return [env for env in self.pick(indices) if env.present]

    def each(self, function: Callable[[Hosted], T], envs: Iterable[Hosted]) -> list[tuple[int, T]]:
        """Each env's index and result. Each has its own deadline, and one that raises stops no other."""
        results = []
        for env in envs:
            self.status.index = env.index
            self.context.progress.renew()
            try:
                results.append((env.index, function(env)))
            except Absent:
                continue
            except Exception as error:
                self.context.fail(error, env.index)
        return results

    def check_one_each(self, what: str, items: Sequence[Any]) -> None:
        if len(items) != len(self.envs):
            raise ProtocolError(f"A request has {len(items)} {what} for {len(self.envs)} envs.")

    def fail(self, error: Exception) -> None:
        """Notes that the request has failed as a whole."""
        if not isinstance(error, Absent):
            self.context.fail(error, 0 if len(self.envs) == 1 else None)


def _in_batch_order(space: Space[Any]) -> Space[Any]:
    """Gymnasium may sort a Dict's keys when it batches it, and hands envs their actions in that order."""
    if isinstance(space, spaces.Dict):
        batched: Any = batch_space(space, 1)
        return spaces.Dict([(key, _in_batch_order(space[key])) for key in batched])
    return spaces.Tuple(map(_in_batch_order, space)) if isinstance(space, spaces.Tuple) else space
