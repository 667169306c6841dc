"""`evaluate`: exactly one episode for each seed, however many envs share the work."""

from __future__ import annotations

import numbers
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from farm_client.policy import Policy
from farm_client.protocol import batches
from farm_client.protocol.errors import EnvCrashed
from farm_client.protocol.infos import Array
from farm_client.segments import read_choice
from farm_client.support import progress
from farm_client.vector import RemoteVectorEnv

_STEPS = 200  # in one rollout. An env whose episode ends sooner waits for its next seed that long at most
_ATTEMPTS = 3

Stretch = tuple[int, Array, bool, bool]  # an env, its rewards, and whether its episode ended, and crashed


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        returns: The sum of each episode's rewards, in the order of the seeds.
        lengths: The number of steps in each episode, in the same order.
    """

    returns: Array
    lengths: Array


def evaluate(
    envs: RemoteVectorEnv,
    policy: Policy | Callable[[Any], Any],
    seeds: Iterable[int] = range(100),
    *,
    deterministic: bool = False,
) -> Evaluation:
    """Plays exactly one episode for each seed, spread over `envs`, and returns an `Evaluation`.

    A `Policy` runs on the farm. A plain function runs in this process, on a batch with the observations of
    the envs that are playing. An episode that a crash has truncated is played again. Afterwards, call `reset`
    before you step the envs. With `deterministic` a `Policy` takes its distribution's mode.
    """
    if not isinstance(envs, RemoteVectorEnv):
        raise TypeError(
            f"evaluate needs a vector env from farm_client.make_vec, not a {type(envs).__name__}."
        )
    if not (isinstance(policy, Policy) or callable(policy)):
        raise TypeError(f"policy must be a Policy or a function, not a {type(policy).__name__}.")
    wanted = list(seeds) if isinstance(seeds, Iterable) else [None]
    if not all(isinstance(seed, numbers.Integral) and seed >= 0 for seed in wanted):
        raise ValueError("seeds must list whole numbers from 0 up, as range(100) does.")
    player = (
        _OnFarm(envs, policy.pack(bool(deterministic))) if isinstance(policy, Policy) else _Here(envs, policy)
    )
    returns: list[Any] = [0.0] * len(wanted)
    lengths, waiting, attempts = np.zeros(len(wanted), np.int64), deque(range(len(wanted))), Counter[int]()
    playing: dict[int, int] = {}  # by env: its seed's position
    with progress.bar("Evaluating", len(wanted), show=True) as report:
        while waiting or playing:
            free = [env for env in range(envs.num_envs) if env not in playing]
            if starting := {env: waiting.popleft() for env in free[: len(waiting)]}:
                # Nothing else is under way the first time, and a reset must have an observation of each env.
                mask = np.isin(np.arange(envs.num_envs), list(starting)) if playing else None
                each = [wanted[starting[env]] if env in starting else None for env in range(envs.num_envs)]
                player.begin(envs.reset(seed=each, mask=mask)[0])
                playing |= starting
            for env, rewards, ended, crashed in player.play(sorted(playing)):
                at = playing.pop(env) if ended else playing[env]
                returns[at], lengths[at] = sum(rewards, returns[at]), lengths[at] + len(rewards)
                if crashed:
                    returns[at], lengths[at], attempts[at] = 0.0, 0, attempts[at] + 1
                    waiting.append(at)
                if attempts[at] == _ATTEMPTS:
                    raise EnvCrashed(f"The episode of seed {wanted[at]} has crashed {_ATTEMPTS} times.")
            if report:
                report(len(wanted) - len(waiting) - len(playing))
    return Evaluation(np.array(returns), lengths)


class _OnFarm:
    def __init__(self, envs: RemoteVectorEnv, packed: Any) -> None:
        self._envs, self._policies = envs, [packed] * envs.num_envs  # one version for all episodes

    def begin(self, observations: Any) -> None:
        """The farm has them."""

    def play(self, ids: list[int]) -> Iterator[Stretch]:
        steps = [_STEPS * (env in ids) for env in range(self._envs.num_envs)]
        rollout = self._envs._start_rollout(self._policies, steps, until_end=True).result()
        for env in ids:
            last = rollout.lengths[env] - 1
            truncated = bool(rollout.truncated[last, env])
            crashed = truncated and _has_crashed(rollout.infos[last], env)
            yield env, rollout.rewards[: last + 1, env], truncated or rollout.terminated[last, env], crashed


class _Here:
    def __init__(self, envs: RemoteVectorEnv, function: Callable[[Any], Any]) -> None:
        self._envs, self._function = envs, function
        self._seen: dict[int, Any] = {}

    def begin(self, observations: Any) -> None:
        self._seen = dict(enumerate(batches.unstack(self._envs.single_observation_space, observations)))

    def play(self, ids: list[int]) -> Iterator[Stretch]:
        envs, space = self._envs, self._envs.single_observation_space
        chosen = self._function(batches.stack(space, [self._seen[env] for env in ids]))
        envs.send(read_choice(chosen, envs.single_action_space, len(ids))[0], ids)
        observations, rewards, terminated, truncated, info = envs.recv(len(ids))
        self._seen.update(zip(info["env_id"].tolist(), batches.unstack(space, observations), strict=True))
        for row, env in enumerate(info["env_id"].tolist()):
            yield env, rewards[row : row + 1], terminated[row] or truncated[row], _has_crashed(info, row)


def _has_crashed(info: dict[Any, Any], row: int) -> bool:
    return any(
        "_env_crashed" in own and own["_env_crashed"][row] for own in (info, info.get("final_info", {}))
    )
