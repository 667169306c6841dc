"""Envs on a farm as a Stable-Baselines3 `VecEnv`."""

from __future__ import annotations

import functools
import numbers
import os
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from farm_client.core.options import JOURNAL_BYTES, OnCrash, Options
from farm_client.farms.address import Addresses
from farm_client.farms.fleet import Fleet
from farm_client.launch import making, packing
from farm_client.launch.recipes import EnvLike, WrapperLike
from farm_client.lease import Call
from farm_client.protocol import batches, infos, names
from farm_client.protocol.compression import Compress
from farm_client.protocol.messages import Description, Op
from farm_client.protocol.values import encode
from farm_client.shards.shard import Shard
from farm_client.support import extras
from farm_client.support.screen import Screen
from farm_client.vector import RemoteVectorEnv

with extras.needed("sb3"):
    from stable_baselines3.common.monitor import Monitor, ResultsWriter
    from stable_baselines3.common.vec_env.base_vec_env import (
        VecEnv,
        VecEnvIndices,
        VecEnvObs,
        VecEnvStepReturn,
        tile_images,
    )

__all__ = ["RemoteVecEnv", "make_vec_env"]

_MONITOR_KWARGS = ("info_keywords", "allow_early_resets", "override_existing")


class RemoteVecEnv(VecEnv):
    """Made by `make_vec_env`."""

    def __init__(self, shards: list[Shard], description: Description, *, human: bool = False) -> None:
        count = shards[-1].span.stop
        self._shards = shards
        self._envs = RemoteVectorEnv(shards, description, AutoresetMode.SAME_STEP, count)
        self._stepping: list[Call] | None = None
        self._started = time.time()
        self._writers: list[ResultsWriter] = []
        self._env_id = description.spec and description.spec["id"]
        super().__init__(count, description.observation_space, description.action_space)
        self.metadata = description.metadata
        self._nested_actions = isinstance(self.action_space, spaces.Dict | spaces.Tuple)
        self._screen = Screen(self._tiled, self.metadata) if human else None

    def reset(self) -> VecEnvObs:
        self._stepping = None
        seeds = [None if seed is None else int(seed) for seed in self._seeds]
        options = packing.per_env("options", [own or None for own in self._options], self.num_envs)
        encode(options, "options")  # all travel, or no env is reset
        batch = self._envs.gather([
            shard.lease.submit(Op.RESET_BATCH, (seeds[shard.span], _listed(options[shard.span]), None))
            for shard in self._shards
        ])  # fmt: skip
        self.reset_infos = infos.split(batch.tables, self.num_envs)
        self._reset_seeds()
        self._reset_options()
        return self._present(batch.observations)

    def step_async(self, actions: Any) -> None:
        if self._nested_actions:  # a VecEnv takes one action for each env, and not columns
            actions = batches.stack(self.action_space, actions)
        self._stepping = self._envs.start_step(actions)

    def step_wait(self) -> VecEnvStepReturn:
        calls, self._stepping = self._stepping, None
        if calls is None:
            raise RuntimeError("No step is under way. Call step_async before step_wait.")
        batch = self._envs.gather(calls)
        terminated, truncated = batch.flags
        dones = terminated | truncated
        each = infos.split(batch.tables, self.num_envs)
        for index, done in enumerate(dones.tolist()):
            if done:
                each[index] = self._end_episode(index, each[index], not terminated[index])
            else:
                each[index]["TimeLimit.truncated"] = False
        return self._present(batch.observations), batch.rewards.astype(np.float32), dones, each

    def close(self) -> None:
        self._envs.close()
        for writer in self._writers:
            writer.close()
        screen, self._screen = self._screen, None
        if screen:
            screen.close()

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"Images need render_mode='rgb_array', not {self.render_mode!r}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(found for _, found in self._ask(Op.HAS, None, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Copies of the attributes; for a method, a function that calls it."""
        return [
            functools.partial(self._call_one, index, attr_name) if is_method else value
            for index, is_method, value in self._ask(Op.GET, indices, attr_name)
        ]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Sets it on the wrapper or env that has it, where `DummyVecEnv` stops at the outermost."""
        self._set(attr_name, dict.fromkeys(self._chosen(indices), value))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return [result for _, result in self._ask(Op.CALL, indices, method_name, method_args, method_kwargs)]

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        wanted = {names.of_class(wrapper_class), *([names.MONITOR] if wrapper_class is Monitor else [])}
        return [bool(wanted & classes) for classes in self.get_attr(names.WRAPPER_CLASSES, indices)]

    def __enter__(self) -> RemoteVecEnv:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _log_episodes(self, folder: str, first: int, keywords: Sequence[str], override: bool) -> None:
        header: dict[str, float | str] = {"t_start": self._started, "env_id": str(self._env_id)}
        for rank in range(first, first + self.num_envs):
            self._writers.append(
                ResultsWriter(os.path.join(folder, str(rank)), header, (*keywords,), override)
            )

    def _end_episode(self, index: int, merged: dict[str, Any], timed_out: bool) -> dict[str, Any]:
        """Parts a same-step autoreset's info into the step's and the reset's."""
        info: dict[str, Any] = merged.pop("final_info")
        info["TimeLimit.truncated"] = timed_out
        info["terminal_observation"] = merged.pop("final_obs")
        self.reset_infos[index] = merged
        if isinstance(episode := info.get("episode"), dict):
            episode["t"] = round(time.time() - self._started, 6)  # a worker's clock starts anew with it
            if self._writers:
                self._writers[index].write_row(episode)
        return info

    def _present(self, observations: VecEnvObs) -> VecEnvObs:
        if self._screen:
            self._screen.show()
        return OrderedDict(observations) if type(observations) is dict else observations

    def _tiled(self) -> Any:
        return tile_images(self.get_images())

    def _call_one(self, index: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._ask(Op.CALL, index, name, args, kwargs)[0][1]

    def _chosen(self, indices: VecEnvIndices) -> list[int]:
        everyone = range(self._envs.num_envs)
        given: Any = [indices] if isinstance(indices, numbers.Integral) else indices
        try:
            return list(everyone) if given is None else [everyone[index] for index in given]
        except IndexError:
            raise IndexError(f"indices is {indices}, but there are only {len(everyone)} envs.") from None

    def _ask(self, op: int, indices: VecEnvIndices, *args: Any) -> list[tuple[Any, ...]]:
        return self._request(op, self._chosen(indices), lambda shard: args)

    def _set(self, name: str, values: dict[int, Any]) -> None:
        self._request(
            Op.SET, list(values), lambda shard: (name, [*map(values.get, shard.ids.tolist())], True)
        )

    def _request(
        self, op: int, chosen: list[int], arguments: Callable[[Shard], tuple[Any, ...]]
    ) -> list[tuple[Any, ...]]:
        """Each chosen env's index and answer, in the order asked for."""
        calls = []
        for shard in self._shards:
            first, stop = shard.span.start, shard.span.stop
            if places := [index - first for index in chosen if first <= index < stop]:
                calls.append((shard, shard.lease.submit(op, (*arguments(shard), places))))
        for shard, call in calls:
            shard.lease.finish(call)
        answers = {
            shard.span.start + place: answer
            for shard, call in calls
            for place, *answer in shard.lease.result(call)
        }
        return [(index, *answers[index]) for index in chosen]


def _listed(options: list[Any]) -> list[Any] | None:
    return options if any(options) else None


def make_vec_env(
    env: EnvLike | Sequence[EnvLike] = None,
    n_envs: int | None = None,
    address: Addresses = None,
    seed: int | None = None,
    *,
    env_id: EnvLike = None,
    start_index: int = 0,
    monitor_dir: str | os.PathLike[str] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_class: WrapperLike | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    env_kwargs: dict[str, Any] | Sequence[dict[str, Any] | None] | None = None,
    vec_env_cls: object = None,
    vec_env_kwargs: object = None,
    envs_per_worker: int | None = None,
    token: str | None = None,
    wrappers: Sequence[Any] = (),
    call_timeout: float | None = None,
    acquire_timeout: float = 60,
    on_crash: OnCrash = "raise",
    compress: Compress = "auto",
    journal_bytes: int = JOURNAL_BYTES,
    **kwargs: Any,
) -> RemoteVecEnv:
    """Stable-Baselines3's `make_vec_env`, with the envs on a farm.

    Each env is `wrapper_class(Monitor(wrappers(env)))`. `vec_env_cls` and `vec_env_kwargs` only say where
    envs run, so they are ignored. The arguments from `envs_per_worker` on are those of
    `farm_client.make_vec`; docs/trainers.md has the rest.
    """
    if isinstance(address, numbers.Integral):
        raise ValueError(f"The third argument is the farm's address. For a seed, write seed={address}.")
    options = Options(call_timeout, acquire_timeout, on_crash, compress, journal_bytes)
    env = env_id if env is None else env
    count = packing.count_envs("n_envs", n_envs, env, env_kwargs)
    monitor = dict(monitor_kwargs or {})
    if unknown := [name for name, value in monitor.items() if value and name not in _MONITOR_KWARGS]:
        raise ValueError(f"monitor_kwargs takes {', '.join(_MONITOR_KWARGS)}, but not {unknown[0]}.")
    on_farm = {name: monitor[name] for name in _MONITOR_KWARGS[:2] if name in monitor}
    outer: list[WrapperLike] = [{"name": names.MONITOR, "kwargs": on_farm}]
    if wrapper_class is not None:
        outer.append(_with_kwargs(wrapper_class, wrapper_kwargs))
    if isinstance(env_kwargs, dict):
        kwargs, env_kwargs = kwargs | env_kwargs, None
    human = kwargs.get("render_mode") == "human"
    members = making.Members(
        packing.per_env("env", env, count),
        packing.per_env_wrappers(wrappers, count, outer),
        packing.per_env("env_kwargs", env_kwargs, count),
        kwargs | {"render_mode": "rgb_array"} if human else kwargs,
        "sb3",
    )
    shards, description = making.open_shards(
        Fleet(address, token), members, options, AutoresetMode.SAME_STEP, count, envs_per_worker
    )
    with making.closed_on_error(shards):
        envs = RemoteVecEnv(shards, description, human=human)
        if seed is not None:
            first = int(seed) + start_index
            envs.action_space.seed(first)
            envs._set("monitor_action_seed", {index: first + index for index in range(count)})
        envs.seed(seed)
        if monitor_dir is not None:
            keywords, override = monitor.get("info_keywords", ()), monitor.get("override_existing", True)
            envs._log_episodes(os.fspath(monitor_dir), start_index, keywords, override)
        return envs


def _with_kwargs(wrapper: WrapperLike, kwargs: dict[str, Any] | None) -> WrapperLike:
    if not kwargs:
        return wrapper
    return functools.partial(wrapper, **kwargs) if callable(wrapper) else {"name": wrapper, "kwargs": kwargs}
