"""Envs on a farm as a Tianshou `BaseVectorEnv`."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from farm_client.building.recipes import EnvLike
from farm_client.core.options import positive
from farm_client.farms.address import Addresses
from farm_client.protocol import batches
from farm_client.protocol.infos import Array
from farm_client.protocol.transitions import Steps
from farm_client.support import extras
from farm_client.vector import RemoteVectorEnv, make_vec, packing

with extras.needed("tianshou"):
    from tianshou.env import BaseVectorEnv

__all__ = ["RemoteVecEnv", "make_vec_env"]

Ids = int | list[int] | Array | None

_REFUSED = {
    "autoreset_mode": "Tianshou resets envs itself",
    "batch_size": "its name here is wait_num",
    "native": "Tianshou steps and resets single envs, which a native vector env cannot",
}


class RemoteVecEnv(BaseVectorEnv):
    """A Tianshou `BaseVectorEnv` whose envs run on a farm. `make_vec_env` returns it.

    Attributes:
        env_num: How many envs it has.
        wait_num: In async mode, how many envs `step` waits for.
        timeout: In async mode, the seconds after which `step` waits for one env only, or None.
        is_async: Whether `step` may return before all envs have finished.
        is_closed: Whether `close` has been called.
        waiting_id: The indices of the envs that have a step under way.
        ready_id: The indices of the other envs.
    """

    def __init__(self, envs: RemoteVectorEnv, timeout: float | None = None) -> None:
        # The base's constructor is for one `EnvWorker` an env, and so one message an env at each step.
        self.env_num, self.wait_num, self.timeout = envs.num_envs, envs.batch_size, timeout
        self.is_async = self.wait_num != self.env_num or timeout is not None
        self.is_closed = False
        self._envs = envs
        self._never_reset = np.ones(self.env_num, np.bool_)
        self._own_spaces = {  # Tianshou draws each env's random actions from that env's space
            "observation_space": [copy.deepcopy(envs.single_observation_space) for _ in range(self.env_num)],
            "action_space": [copy.deepcopy(envs.single_action_space) for _ in range(self.env_num)],
        }
        self._set_waiting(set())

    def reset(self, env_id: Ids = None, **kwargs: Any) -> tuple[Array, Array]:
        """Resets the envs in `env_id`, or all, and returns `(observations, infos)`.

        Each gets the same `seed` and `options`. If one has a step under way, its result is dropped.
        """
        if unknown := kwargs.keys() - {"seed", "options"}:
            raise TypeError(f"reset takes seed and options, but not {min(unknown)}. Put it in options.")
        ids = self._checked(env_id)
        return self._reset(ids, [kwargs.get("seed")] * len(ids), kwargs.get("options"))

    def step(self, action: Any, id: Ids = None) -> Steps:
        """Steps the envs in `id`, or all. Returns `(observations, rewards, terminated, truncated, infos)`.

        In async mode the rows are those of the envs that have finished, and `action` may be None.
        """
        if self.is_async:
            if action is not None:
                self._send(action, self._checked(id))
            observations, rewards, terminated, truncated, infos = self._receive(self._count_finished())
            return self._present(observations), rewards, terminated, truncated, np.array(infos)
        if action is None:
            raise ValueError("action may be None only in async mode. Give wait_num or timeout for that.")
        if self.waiting_id:
            raise ResetNeeded(f"The last step of envs {self.waiting_id} was cut short. Reset them.")
        ids = self._checked(id)
        self._send(action, ids)
        observations, rewards, terminated, truncated, infos = self._receive(len(ids))
        row_of = {info["env_id"]: row for row, info in enumerate(infos)}
        rows = np.array([row_of[index] for index in ids])
        ordered = np.array([infos[row] | {"env_id": index} for row, index in zip(rows, ids, strict=True)])
        return self._present(observations, rows), rewards[rows], terminated[rows], truncated[rows], ordered

    def seed(self, seed: int | list[int] | None = None) -> list[Any]:
        """Seeds each env's action space, and resets the env with its seed."""
        ids = self._checked(None)
        given = [int(seed) + index for index in ids] if isinstance(seed, numbers.Integral) else seed
        listed = packing.per_env("seed", given.tolist() if isinstance(given, np.ndarray) else given, len(ids))
        seeds = [None if one is None else int(one) for one in listed]
        for space, one in zip(self._own_spaces["action_space"], seeds, strict=True):
            space.seed(one)
        self._reset(ids, seeds, None)
        return [[one] for one in seeds]

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        """Returns a copy of each env's attribute. For a method, that is a function that calls it."""
        ids = self._checked(id)
        if key in self._own_spaces:
            return [self._own_spaces[key][index] for index in ids]
        return self._envs.select(ids).get_attr(key)

    def set_env_attr(self, key: str, value: Any, id: Ids = None) -> None:
        """Sets the attribute on the wrapper or env that has it. A new one goes on the unwrapped env."""
        ids = self._checked(id)
        chosen = self._envs.select(ids)
        chosen.set_attr(key if all(chosen.has_attr(key)) else f"unwrapped.{key}", [value] * len(ids))
        if key in self._own_spaces:
            for index in ids:
                self._own_spaces[key][index] = value

    def render(self, **kwargs: Any) -> list[Any]:
        """Returns a list with each env's frame."""
        return self._envs.select().call("render", **kwargs)

    def apply(
        self, function: Callable[..., Any], /, *args: Any, each: Any = None, id: Ids = None
    ) -> list[Any]:
        """Runs `function(env, *args)` on the farm for each env. `each` adds one argument for each env."""
        return self._envs.select(self._checked(id)).apply(function, *args, each=each)

    def restart(self, id: Ids = None) -> None:
        """Closes the envs in `id`, or all, and builds new ones in new processes. Reset them next."""
        self._never_reset[ids := self._checked(id)] = True
        self._envs.select(ids).restart()

    def fetch(self) -> None:
        """Brings the files that the envs have written to `fetch_to` now. `close` does that too."""
        self._envs.fetch()

    def logs(self) -> str:
        """Returns what the envs have printed, with the env's index before each line."""
        return self._envs.logs()

    def close(self) -> None:
        """Closes the envs and frees their workers."""
        self._envs.close()
        self.is_closed = True

    def __enter__(self) -> RemoteVecEnv:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _checked(self, given: Ids) -> list[Any]:
        """The ids keep their type, since `info["env_id"]` hands them back."""
        ids = list(self._wrap_id(given))
        known = all(isinstance(index, int | np.integer) and 0 <= index < self.env_num for index in ids)
        if not (ids and known and len(set(ids)) == len(ids)):
            raise ValueError(f"Env ids must be distinct integers from 0 to {self.env_num - 1}, not {given}.")
        return ids

    def _reset(self, ids: list[Any], seeds: list[Any], options: Any) -> tuple[Array, Array]:
        mask = self._never_reset.copy()  # a reset answers for every env, so each needs an observation
        mask[ids] = True
        seed_of, everyone = dict(zip(ids, seeds, strict=True)), range(self.env_num)
        observations, infos = self._envs.reset(
            seed=[seed_of.get(index) for index in everyone],
            options=[options if index in seed_of else None for index in everyone],
            mask=None if mask.all() else mask,
            list_infos=True,
        )
        self._never_reset[:] = False
        self._set_waiting({index for index in self.waiting_id if not mask[index]})
        return self._present(observations, np.array(ids)), np.array([infos[index] for index in ids])

    def _send(self, actions: Any, ids: list[Any]) -> None:
        space = self._envs.single_action_space
        if isinstance(space, spaces.Dict | spaces.Tuple):  # Tianshou has an action for each env, not columns
            actions = batches.stack(space, [actions[row] for row in range(len(actions))], cast=False)
        self._envs.send(actions, ids)
        self._set_waiting({*self.waiting_id, *map(int, ids)})

    def _count_finished(self) -> int:
        """Waits for `wait_num` envs, or after `timeout` for one, and counts all that are there by then."""
        if not (waiting := len(self.waiting_id)):
            raise ValueError("No env has a step under way. Give step an action.")
        count = min(self.wait_num, waiting)
        if self.timeout is not None and not self._envs.poll(self.timeout, count):
            count = 1
        while count < waiting and self._envs.poll(0, count + 1):
            count += 1
        return count

    def _receive(self, count: int) -> Steps:
        steps = self._envs.recv(count, list_infos=True)
        self._set_waiting({*self.waiting_id} - {info["env_id"] for info in steps[4]})
        return steps

    def _set_waiting(self, waiting: set[int]) -> None:
        self.waiting_id = sorted(waiting)
        self.ready_id = [index for index in range(self.env_num) if index not in waiting]

    def _present(self, observations: Any, rows: batches.Index = slice(None)) -> Array:
        """As Tianshou stacks them: dicts, for example, become an array of dicts."""
        space = self._envs.single_observation_space
        chosen = batches.take(space, observations, rows)
        if isinstance(chosen, np.ndarray):
            return chosen
        each = list(batches.unstack(space, chosen))
        try:
            return np.stack(each)
        except ValueError:  # their shapes differ
            return np.fromiter(each, object)


def make_vec_env(
    env: EnvLike | Sequence[EnvLike] = None,
    num_envs: int | None = None,
    address: Addresses = None,
    *,
    wait_num: int | None = None,
    timeout: float | None = None,
    **kwargs: Any,
) -> RemoteVecEnv:
    """Takes the place of Tianshou's `SubprocVectorEnv`, and returns a `RemoteVecEnv`.

    `wait_num` and `timeout` turn on Tianshou's async mode. The other arguments are those of
    `farm_client.make_vec`. See docs/guide/training.md.
    """
    for name, reason in _REFUSED.items():
        if name in kwargs:
            raise ValueError(f"make_vec_env takes no {name}: {reason}.")
    count = packing.count_envs("num_envs", num_envs, env, kwargs.get("env_kwargs"))
    if wait_num is not None and positive("wait_num", wait_num) > count:
        raise ValueError(f"wait_num is {wait_num}, but there are only {count} envs.")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}.")
    remote = make_vec(
        env, count, address, batch_size=wait_num, autoreset_mode=AutoresetMode.DISABLED, **kwargs
    )
    try:
        if isinstance(remote.single_observation_space, spaces.Tuple):
            raise TypeError(
                "Tianshou takes no Tuple observations. Pass wrappers=[gymnasium.wrappers.FlattenObservation]."
            )
        return RemoteVecEnv(remote, timeout)
    except BaseException:
        remote.close()
        raise
