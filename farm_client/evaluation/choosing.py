"""A policy at the trainer: what it is given, what it returns, and which episodes share a batch."""

from __future__ import annotations

import contextlib
import inspect
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from farm_client.core.effects import Cancelled
from farm_client.protocol import batches
from farm_client.protocol.spaces import walk
from farm_client.protocol.values import copy_of, with_arrays
from farm_client.segments import read_choice

_CHECK_SECONDS = 0.1
_LEAST_PAUSE = 0.0005  # a shorter wait costs more than it saves


class EpisodeState(NamedTuple):
    """What a policy's `act` is told of a row."""

    id: int
    task: str
    seed: int
    step: int
    info: dict[Any, Any]


@dataclass(eq=False, slots=True)
class ActionRequest:
    """An episode's observation, for the policy to answer with `actions`."""

    policy: BatchedPolicy
    observation: Any
    state: EpisodeState
    env: int  # its index in a vector
    actions: Any = None  # a batch with a row for each step


class Chooser:
    """The user's policy, and the episodes that it has seen."""

    def __init__(self, policy: Any, chunk: int | None) -> None:
        self.policy, self.chunk = policy, chunk
        self.begun, self.ended = set[int](), deque[int]()
        self._by_spaces: dict[str, BatchedPolicy] = {}
        act = getattr(policy, "act", None)
        # A module that is called may have an `act` of its own, such as an activation.
        self.acts = callable(act) and (not callable(policy) or "episodes" in _parameters(act))
        if not (self.acts or callable(policy)):
            raise TypeError(
                "policy must be a Policy, a function, or an object with act(observations, episodes), "
                f"not a {type(policy).__name__}."
            )

    def for_spaces(self, observations: spaces.Space[Any], actions: spaces.Space[Any]) -> BatchedPolicy:
        """Tasks share batches if their observations stack, and their actions are of one space."""
        form = [(type(one), batches.form(one), [*getattr(one, "keys", list)()]) for one in walk(observations)]
        return self._by_spaces.setdefault(f"{form} {actions}", BatchedPolicy(self, observations, actions))

    def tell_of_ends(self, *, all_over: bool = False) -> None:
        """Calls `end_episode`, but not for an episode that failed before the policy saw it."""
        if all_over:
            self.ended.extend(self.begun)
        while self.ended:
            if (id := self.ended.popleft()) in self.begun:
                self.begun.remove(id)
                if hasattr(self.policy, "end_episode"):
                    self.policy.end_episode(id)


class BatchedPolicy:
    """A policy, for the episodes that can share a batch."""

    def __init__(self, chooser: Chooser, observations: spaces.Space[Any], actions: spaces.Space[Any]) -> None:
        self.size = chooser.chunk or 1
        self._chooser, self._observations, self._actions = chooser, observations, actions
        self._returned = _chunks_of(actions, self.size) if chooser.chunk else actions

    def note_end(self, episode: int) -> None:
        self._chooser.ended.append(episode)

    def choose(self, requests: Sequence[ActionRequest]) -> None:
        chooser, space = self._chooser, self._actions
        chooser.tell_of_ends()
        observations = batches.stack(self._observations, [request.observation for request in requests])
        if chooser.acts:
            chooser.begun.update(request.state.id for request in requests)
            result = chooser.policy.act(observations, [request.state for request in requests])
        else:
            result = chooser.policy(observations)
        try:  # a copy, since the policy may reuse its arrays
            actions = copy_of(with_arrays(read_choice(result, self._returned, len(requests))[0]))
        except ValueError as error:
            rule = f"chunk={self.size} asks for that many" if chooser.chunk else "Pass chunk=K for K"
            raise ValueError(
                f"{error} The task is {requests[0].state.task}. {rule} actions at once."
            ) from None
        if chooser.chunk:
            for request, row in zip(requests, batches.unstack(self._returned, actions), strict=True):
                request.actions = batches.checked(space, row, self.size, "Each row's chunk")
        else:
            for row, request in enumerate(requests):
                request.actions = batches.take(space, actions, slice(row, row + 1))


def _parameters(function: Any) -> Any:
    with contextlib.suppress(ValueError, TypeError):
        return inspect.signature(function).parameters
    return ()


def _chunks_of(space: spaces.Space[Any], size: int) -> spaces.Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _chunks_of(member, size)) for key, member in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_chunks_of(member, size) for member in space])
    return batch_space(space, size) if batches.form(space) else space


class Batcher:
    """Other threads ask for actions, and the thread that called `evaluate` runs the policy."""

    def __init__(self, most: int, stopped: Callable[[], bool]) -> None:
        self._most, self._stopped = most, stopped
        self._asked = queue.SimpleQueue[tuple[ActionRequest, Any, float] | None]()
        self._ready: dict[ActionRequest, Any] = {}  # oldest first, with the lock that its thread waits for
        self._away: dict[int, tuple[BatchedPolicy, float]] = {}  # by episode: since when it has been stepping
        self._seconds: dict[BatchedPolicy, tuple[float, float]] = {}  # of its last batch and last steps

    def ask(self, requests: list[ActionRequest]) -> None:
        (request,), answered = requests, threading.Lock()
        answered.acquire()
        self._asked.put((request, answered, monotonic()))
        while not answered.acquire(timeout=_CHECK_SECONDS):
            if self._stopped():
                raise Cancelled

    def wake(self) -> None:
        self._asked.put(None)

    def serve(self) -> None:
        """Answers one batch, or waits a little."""
        self._collect(0 if self._ready else _CHECK_SECONDS)
        if not self._ready:
            return
        policy = next(iter(self._ready)).policy
        requests = [request for request in self._ready if request.policy is policy][: self._most]
        if len(requests) < self._most and (pause := self._pause(policy, len(requests))):
            self._collect(pause)
            return
        began = monotonic()
        policy.choose(requests)
        now = monotonic()
        self._seconds[policy] = now - began, self._seconds.get(policy, (0, 0))[1]
        for request in requests:
            self._away[request.state.id] = policy, now
            self._ready.pop(request).release()

    def _collect(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            while asked := self._asked.get(seconds > 0, seconds):
                (request, self._ready[request], at), seconds = asked, 0
                if away := self._away.pop(request.state.id, None):
                    self._seconds[away[0]] = self._seconds[away[0]][0], at - away[1]

    def _pause(self, policy: BatchedPolicy, ready: int) -> float:
        """How long to hold a batch for episodes that are nearly ready: one that misses it waits it out."""
        now, (batch, steps) = monotonic(), self._seconds.get(policy, (0, 0))
        # One that is late may take as long again, and one that is very late has ended.
        waits = {id: since + steps - now for id, (own, since) in self._away.items() if own is policy}
        for id in [id for id, wait in waits.items() if steps and wait < -batch - steps]:
            del self._away[id]
        soonest = enumerate(sorted(map(abs, waits.values())), 1)
        worth_it = batch > 10 * _LEAST_PAUSE and any(n * (batch - wait) > ready * wait for n, wait in soonest)
        return batch / 10 if worth_it else 0
