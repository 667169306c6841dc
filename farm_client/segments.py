"""Cuts the steps of a vector env, which come in any order of envs, into each env's segments."""

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Space

from farm_client.protocol import batches
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.infos import Array
from farm_client.protocol.transitions import Steps
from farm_client.rollout import Rollout


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """Consecutive steps of one episode of one env, from a `Collector`. `len(segment)` counts them.

    Attributes:
        env_id: The env's index in the vector.
        observations: What the policy saw, with a row for each step.
        actions: What the policy chose, with a row for each step.
        rewards: A float64 for each step.
        extras: The policy's further outputs by name, each with a row for each step.
        versions: For each step, the version of the policy that chose its action.
        infos: A list of each step's info.
        next_observation: The observation after the last step. At the end of an episode it is the final one,
            never the first of the next episode.
        terminated: Whether the last step terminated the episode.
        truncated: Whether the last step truncated the episode.
    """

    env_id: int
    observations: Any  # what the policy saw
    actions: Any
    rewards: Array
    extras: dict[Any, Array]
    versions: Array  # of the policy that chose each action
    infos: list[dict[Any, Any]]
    next_observation: Any  # after the last step, and never of the next episode: bootstrap from it
    terminated: bool
    truncated: bool

    def __len__(self) -> int:
        return len(self.rewards)


class _Choice(NamedTuple):
    observation: Any
    action: Any
    version: int
    row: int
    extras: Mapping[Any, Array]  # of the whole batch
    shapes: dict[Any, tuple[int, ...]]  # of one row of each


class Cutter:
    """Call `took` with what `recv` gave, then `chose` with what the policy made of it, and so on."""

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], n_steps: int, same_step: bool
    ):
        self._observation_space = observation_space
        self._action_space = action_space
        self._n_steps = n_steps
        self._same_step = same_step
        self._batch: list[tuple[int, Any]] = []  # envs that wait for an action, with their observations
        self._resetting: set[int] = set()  # their next step is an autoreset's filler
        self._under_way: dict[int, _Choice] = {}
        self._open: dict[int, list[tuple[_Choice, float, dict[Any, Any]]]] = {}

    def took(self, steps: Steps) -> list[Segment]:
        """The segments that these steps complete."""
        observations, *outcome, merged = steps
        ids = merged["env_id"].tolist()
        own = copy.deepcopy(observations)  # the policy may edit what it is given
        return self._took(ids, own, outcome, _split(merged, len(ids)))

    def _took(self, ids: list[int], observations: Any, outcome: Any, infos: list[Any]) -> list[Segment]:
        self._batch = list(zip(ids, batches.unstack(self._observation_space, observations), strict=True))
        outcomes = zip(*(column.tolist() for column in outcome), strict=True)
        complete = []
        rows = zip(self._batch, outcomes, infos, strict=True)
        for (env, observation), (reward, *flags), info in rows:
            if (choice := self._under_way.pop(env, None)) is None:  # a reset, which is no step
                self._resetting.discard(env)
                continue
            ended = any(flags)
            if ended and self._same_step:
                observation, info = self._final(env, info)
            elif ended:
                self._resetting.add(env)
            taken = self._open.setdefault(env, [])
            taken.append((choice, reward, info))
            if ended or len(taken) == self._n_steps:
                complete.append(self._cut(env, observation, *flags))
        return complete

    def chose(self, actions: Any, extras: Mapping[Any, Array], version: int) -> list[Segment]:
        """The segments that end here because their extras would not stack with these."""
        own = batches.unstack(self._action_space, copy.deepcopy(actions))  # the policy may reuse its arrays
        shapes = {key: column.shape[1:] for key, column in extras.items()}
        complete = []
        for row, ((env, observation), action) in enumerate(zip(self._batch, own, strict=True)):
            if env in self._resetting:
                continue
            if (taken := self._open.get(env)) and taken[-1][0].shapes != shapes:
                complete.append(self._cut(env, observation, False, False))
            self._under_way[env] = _Choice(observation, action, version, row, extras, shapes)
        return complete

    def begin(self, observations: Any) -> None:
        """In place of the first `took`, for `cut_rollout`: the observations of all envs, in order."""
        self._batch = list(enumerate(batches.unstack(self._observation_space, observations)))

    def cut_rollout(self, rollout: Rollout, version: int) -> list[Segment]:
        """The segments that it completes. After an error, some envs have got further than others."""
        complete, space, count = [], self._observation_space, len(rollout.lengths)
        for step in range(rollout.lengths.max()):
            ids = np.flatnonzero(rollout.lengths > step)
            self._batch = [pair for pair in self._batch if rollout.lengths[pair[0]] > step]
            extras = {key: column[step, ids] for key, column in rollout.extras.items()}
            actions = batches.take(self._action_space, _at(rollout.actions, step), ids)
            complete += self.chose(actions, extras, version)
            # The row after an env's last step holds no observation.
            after = _at(rollout.observations, min(step + 1, len(rollout) - 1))
            rows = np.where(rollout.lengths[ids] > step + 1, ids, ids + count)
            seen = batches.take(space, batches.join(space, [after, rollout.next_observations]), rows)
            outcome = rollout.rewards[step, ids], rollout.terminated[step, ids], rollout.truncated[step, ids]
            infos = _split(rollout.infos[step], count)
            complete += self._took(ids.tolist(), seen, outcome, [infos[env] for env in ids])
        return complete

    def _final(self, env: int, info: dict[Any, Any]) -> tuple[Any, dict[Any, Any]]:
        if "final_obs" not in info:
            raise ProtocolError(f"Env {env} ended without info['final_obs']. Use AutoresetMode.NEXT_STEP.")
        space = self._observation_space
        (observation,) = batches.unstack(space, batches.stack(space, [info.pop("final_obs")]))  # as any row
        return observation, info.get("final_info", info)

    def _cut(self, env: int, following: Any, terminated: bool, truncated: bool) -> Segment:
        choices, rewards, infos = zip(*self._open.pop(env), strict=True)
        observations, actions, versions, *_ = zip(*choices, strict=True)
        return Segment(
            env,
            batches.stack(self._observation_space, observations, cast=False),
            batches.stack(self._action_space, actions, cast=False),  # as the env got them
            np.array(rewards, np.float64),
            {key: np.array([one.extras[key][one.row] for one in choices]) for key in choices[0].extras},
            np.array(versions, np.int64),
            list(infos),
            copy.deepcopy(following),  # the next segment starts with it
            terminated,
            truncated,
        )


def _at(columns: Any, step: int) -> Any:
    if isinstance(columns, dict):
        return {key: _at(column, step) for key, column in columns.items()}
    return tuple(_at(column, step) for column in columns) if isinstance(columns, tuple) else columns[step]


def _split(merged: dict[Any, Any], count: int) -> list[dict[Any, Any]]:
    """Each row's own info, from a vector env's."""
    infos: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key, column in merged.items():
        if (mask := merged.get(f"_{key}")) is not None:  # the masks themselves have none
            values = _split(column, count) if isinstance(column, dict) else column
            for row in np.flatnonzero(mask).tolist():
                infos[row][key] = values[row]
    return infos


def read_choice(result: Any, space: spaces.Space[Any], count: int) -> tuple[Any, dict[Any, Array]]:
    """What a policy returned, as actions and a copy of the extras."""
    if isinstance(space, spaces.Tuple):  # its actions may be a pair that ends with a dict, too
        with contextlib.suppress(ValueError):
            return batches.checked(space, result, count), {}
    paired = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)
    actions, given = result if paired else (result, None)
    try:
        actions = batches.checked(space, actions, count)
    except ValueError as error:
        raise ValueError(
            f"The policy must return actions, or actions and a dict of extras, for {count} envs: {error}"
        ) from None
    extras = {key: np.asarray(column).copy() for key, column in (given or {}).items()}
    for key, column in extras.items():
        if column.shape[:1] != (count,):
            raise ValueError(
                f"The policy's extra {key!r} must have a row for each of the {count} envs, "
                f"but has the shape {column.shape}."
            )
    return actions, extras
