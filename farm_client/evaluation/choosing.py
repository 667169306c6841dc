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
class Turn:
    """An episode's wish for actions."""

    chooser: Kind
    observation: Any
    state: EpisodeState
    env: int  # its index in a vector
    actions: Any = None  # a batch with a row for each step


class Chooser:
    def __init__(self, policy: Any, chunk: int | None) -> None:
        self.policy, self.chunk = policy, chunk
        self.begun, self.ended = set[int](), deque[int]()
        self._kinds: dict[str, Kind] = {}
        act = getattr(policy, "act", None)
        # A module that is called may have an `act` of its own, such as an activation.
        self.acts = callable(act) and (not callable(policy) or "episodes" in _parameters(act))
        if not (self.acts or callable(policy)):
            raise TypeError(
                "policy must be a Policy, a function, or an object with act(observations, episodes), "
                f"not a {type(policy).__name__}."
            )

    def for_spaces(self, observations: spaces.Space[Any], actions: spaces.Space[Any]) -> Kind:
        """Tasks share batches if their observations stack, and their actions are of one space."""
        form = [(type(one), batches.form(one), [*getattr(one, "keys", list)()]) for one in walk(observations)]
        return self._kinds.setdefault(f"{form} {actions}", Kind(self, observations, actions))

    def tell_of_ends(self, *, all_over: bool = False) -> None:
        """Of those that the policy has seen: an episode may fail at its reset, or between two tries."""
        if all_over:
            self.ended.extend(self.begun)
        while self.ended:
            if (id := self.ended.popleft()) in self.begun:
                self.begun.remove(id)
                if hasattr(self.policy, "end_episode"):
                    self.policy.end_episode(id)


class Kind:
    """A policy, for the episodes that can share a batch."""

    def __init__(self, chooser: Chooser, observations: spaces.Space[Any], actions: spaces.Space[Any]) -> None:
        self.size = chooser.chunk or 1
        self._chooser, self._observations, self._actions = chooser, observations, actions
        self._returned = _chunks_of(actions, self.size) if chooser.chunk else actions

    def note_end(self, episode: int) -> None:
        self._chooser.ended.append(episode)

    def choose(self, turns: Sequence[Turn]) -> None:
        chooser, space = self._chooser, self._actions
        chooser.tell_of_ends()
        observations = batches.stack(self._observations, [turn.observation for turn in turns])
        if chooser.acts:
            chooser.begun.update(turn.state.id for turn in turns)
            result = chooser.policy.act(observations, [turn.state for turn in turns])
        else:
            result = chooser.policy(observations)
        try:  # a copy, since the policy may reuse its arrays
            actions = copy_of(with_arrays(read_choice(result, self._returned, len(turns))[0]))
        except ValueError as error:
            rule = f"chunk={self.size} asks for that many" if chooser.chunk else "Pass chunk=K for K"
            raise ValueError(f"{error} The task is {turns[0].state.task}. {rule} actions at once.") from None
        if chooser.chunk:
            for turn, row in zip(turns, batches.unstack(self._returned, actions), strict=True):
                turn.actions = batches.checked(space, row, self.size, "Each row's chunk")
        else:
            for row, turn in enumerate(turns):
                turn.actions = batches.take(space, actions, slice(row, row + 1))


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
        self._asked = queue.SimpleQueue[tuple[Turn, Any, float] | None]()
        self._ready: dict[Turn, Any] = {}  # oldest first, each with the lock that its thread waits for
        self._away: dict[int, tuple[Kind, float]] = {}  # by episode: since when it has been stepping
        self._seconds: dict[Kind, tuple[float, float]] = {}  # of the last batch, and of the last steps

    def ask(self, turns: list[Turn]) -> None:
        (turn,), answered = turns, threading.Lock()
        answered.acquire()
        self._asked.put((turn, answered, monotonic()))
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
        kind = next(iter(self._ready)).chooser
        turns = [turn for turn in self._ready if turn.chooser is kind][: self._most]
        if len(turns) < self._most and (pause := self._pause(kind, len(turns))):
            self._collect(pause)
            return
        began = monotonic()
        kind.choose(turns)
        now = monotonic()
        self._seconds[kind] = now - began, self._seconds.get(kind, (0, 0))[1]
        for turn in turns:
            self._away[turn.state.id] = kind, now
            self._ready.pop(turn).release()

    def _collect(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            while asked := self._asked.get(seconds > 0, seconds):
                (turn, self._ready[turn], at), seconds = asked, 0
                if away := self._away.pop(turn.state.id, None):
                    self._seconds[away[0]] = self._seconds[away[0]][0], at - away[1]

    def _pause(self, kind: Kind, ready: int) -> float:
        """An episode that just misses a batch waits for all of it. So wait, if that saves waiting in all."""
        now, (batch, steps) = monotonic(), self._seconds.get(kind, (0, 0))
        # One that is late may take as long again, and one that is very late has ended.
        waits = {id: since + steps - now for id, (own, since) in self._away.items() if own is kind}
        for id in [id for id, wait in waits.items() if steps and wait < -batch - steps]:
            del self._away[id]
        soonest = enumerate(sorted(map(abs, waits.values())), 1)
        worth_it = batch > 10 * _LEAST_PAUSE and any(n * (batch - wait) > ready * wait for n, wait in soonest)
        return batch / 10 if worth_it else 0
