"""Envs on a farm as a Stable-Baselines3 `VecEnv`."""

from __future__ import annotations

import functools
import numbers
import os
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
    tile_images,
)

from farm_client.building.py_modules import PyModules
from farm_client.building.recipes import EnvLike, WithApi, WrapperLike
from farm_client.core.options import JOURNAL_BYTES, CrashOn, Folder, OnCrash
from farm_client.farms.address import Addresses
from farm_client.protocol import batches, names
from farm_client.protocol.compression import Compress
from farm_client.protocol.transitions import Steps
from farm_client.snapshot import Copyable
from farm_client.support.screen import Screen
from farm_client.vector import RemoteVectorEnv, Selection, make_vec, packing

_MONITOR_KWARGS = ("info_keywords", "allow_early_resets", "override_existing")
# The methods of `Monitor` that list its episodes, and the key of each one's values in `info["episode"]`.
_HISTORIES = {"get_episode_rewards": "r", "get_episode_lengths": "l", "get_episode_times": "t"}
# Of a goal env. They depend on their arguments alone, and HER calls them whenever it samples.
_STATELESS = ("compute_reward", "compute_terminated", "compute_truncated")


class RemoteVecEnv(Copyable, VecEnv):
    """A Stable-Baselines3 `VecEnv` whose envs run on a farm. `make_vec_env` returns it.

    Attributes:
        metadata: The first env's metadata.
        reset_infos: The info of each env's latest reset.
    """

    def __init__(self, envs: RemoteVectorEnv, *, human: bool = False) -> None:
        self._envs = envs
        self._started = time.time()
        self._episodes: list[dict[str, list[Any]]] = [
            {key: [] for key in "rlt"} for _ in range(envs.num_envs)
        ]
        self._writers: list[ResultsWriter] = []
        self._log: tuple[str, int, Sequence[str]] | None = None
        self._in_step = False
        self._player: Any = None  # the playback whose rollouts have moved the envs last
        self._recorded: tuple[Any, Steps] | None = None  # actions that the farm has taken, and their result
        self._seeder = np.random.default_rng()  # for the episodes of evaluations
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata = {key: value for key, value in envs.metadata.items() if key != "autoreset_mode"}
        self._nested_actions = isinstance(self.action_space, spaces.Dict | spaces.Tuple)
        self._screen = Screen(self._tiled, self.metadata) if human else None

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Gives env i the seed `seed + i` at the next reset. Evaluations' seeds follow from it too."""
        seeds = super().seed(seed)
        self._seeder = np.random.default_rng(abs(int(seeds[0] or 0)))
        return seeds

    def reset(self) -> VecEnvObs:
        """Resets all envs, with any seeds and options set since the last reset. Returns the observations."""
        self._hand_to(None)
        seeds = [None if seed is None else int(seed) for seed in self._seeds]
        options = [own or None for own in self._options]
        observations, self.reset_infos = self._envs.reset(seed=seeds, options=options, list_infos=True)
        self._reset_seeds()
        self._reset_options()
        return self._present(observations)

    def step(self, actions: Any) -> VecEnvStepReturn:
        """Steps every env. After Ctrl-C, the interrupted step has run in all envs or in none."""
        was_interrupted, self._in_step = self._in_step, True
        try:
            self.step_async(actions)
        except AlreadyPendingCallError:
            self._in_step = was_interrupted
            if not was_interrupted:
                raise
            self.step_wait()
            self.step_async(actions)
        result, self._in_step = self.step_wait(), False
        return result

    def step_async(self, actions: Any) -> None:
        """Starts a step of every env. `step_wait` returns the result."""
        if self._recorded and actions is self._recorded[0]:
            return
        self._note_call("step")
        self._hand_to(None)
        if self._nested_actions:  # a VecEnv takes one action for each env, and not columns
            actions = batches.stack(self.action_space, actions)
        self._envs.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        """Returns `(observations, rewards, dones, infos)`. Envs that are done have been reset."""
        recorded, self._recorded = self._recorded, None
        try:
            steps = recorded[1] if recorded else self._envs.step_wait(list_infos=True)
        except NoAsyncCallError as error:
            raise RuntimeError(str(error)) from None
        observations, rewards, terminated, truncated, each = steps
        dones = terminated | truncated
        for index, done in enumerate(dones.tolist()):
            if done:
                each[index] = self._end_episode(index, each[index], not terminated[index])
            else:
                each[index]["TimeLimit.truncated"] = False
        return self._present(observations), rewards.astype(np.float32), dones, each

    def close(self) -> None:
        """Closes the envs and the monitor files, and frees the workers."""
        self._envs.close()
        for writer in self._writers:
            writer.close()
        screen, self._screen = self._screen, None
        if screen:
            screen.close()

    def get_images(self) -> Sequence[Any]:
        """Returns each env's frame. The render mode must be "rgb_array"."""
        if self.render_mode != "rgb_array":
            warnings.warn(f"Images need render_mode='rgb_array', not {self.render_mode!r}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        """Returns whether every env has the attribute, itself or in one of its wrappers."""
        return all(self._select(None, "has_attr").has_attr(attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Returns a copy of each env's attribute. For a method, that is a function that calls it."""
        chosen = self._select(indices, "get_attr")
        return [
            functools.partial(self._call_one, index, attr_name) if type(value) is functools.partial else value
            for index, value in zip(chosen.indices, chosen.get_attr(attr_name), strict=True)
        ]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Sets the attribute on the wrapper or env that has it. `DummyVecEnv` sets it on the outermost."""
        chosen = self._select(indices, "set_attr")
        chosen.set_attr(attr_name, [value] * len(chosen.indices))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Calls a method of each env on the farm, and returns a list of the results."""
        chosen = self._select(indices, method_name)
        results = chosen.call(method_name, *method_args, **method_kwargs)
        if method_name in _HISTORIES or method_name == "get_total_steps":
            each = zip(chosen.indices, chosen.call("get_episode_lengths"), results, strict=True)
            return [self._whole_history(method_name, index, len(own), result) for index, own, result in each]
        return results

    def apply(
        self, function: Callable[..., Any], /, *args: Any, each: Any = None, indices: VecEnvIndices = None
    ) -> list[Any]:
        """Runs `function(env, *args)` on the farm for each env. `each` adds one argument for each env."""
        return self._select(indices, "apply").apply(function, *args, each=each)

    def restart(self, indices: VecEnvIndices = None) -> None:
        """Closes the envs, and builds new ones in new processes. Call `reset` next."""
        self._select(indices, "restart").restart()

    def fetch(self) -> None:
        """Brings the files that the envs have written to `fetch_to` now. `close` does that too."""
        self._envs.fetch()

    def logs(self) -> str:
        """Returns what the envs have printed, with the env's index before each line."""
        return self._envs.logs()

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """Returns for each env whether it has a wrapper of that class, compared by module and name."""
        wanted = {names.of_class(wrapper_class), *([names.MONITOR] if wrapper_class is Monitor else [])}
        return [bool(wanted & classes) for classes in self._select(indices).get_attr(names.WRAPPER_CLASSES)]

    def __enter__(self) -> RemoteVecEnv:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _inner(self) -> RemoteVectorEnv:
        return self._envs

    def _form(self) -> str:
        return f"a VecEnv around {self._envs._form()}"

    def _check_at_rest(self) -> None:
        self._note_call("snapshot")

    def _client_state(self) -> dict[str, Any]:
        pending = self._seeds, self._options, self.reset_infos
        seconds, human = time.time() - self._started, self._screen is not None
        return {
            "pending": pending,
            "human": human,
            "seconds": seconds,
            "episodes": self._episodes,
            "log": self._log,
            "logged": [
                writer.file_handler.tell() for writer in self._writers if not writer.file_handler.closed
            ],
            "seeder": self._seeder,
        }

    def _rewind(self, state: dict[str, Any]) -> None:
        self._hand_to(None)
        self._seeds, self._options, self.reset_infos = state["pending"]
        self._episodes = state.get("episodes", self._episodes)
        self._seeder = state.get("seeder", self._seeder)

    @classmethod
    def _copy_around(cls, inner: RemoteVectorEnv, state: dict[str, Any]) -> RemoteVecEnv:
        envs = cls(inner, human=state["human"])
        envs._rewind(state)
        envs._started -= state["seconds"]
        return envs

    def _resumed(self, state: dict[str, Any]) -> None:
        if log := state.get("log"):
            folder, first, keywords = log
            for rank, size in enumerate(state.get("logged", ()), first):
                _cut_back(Path(folder, f"{rank}.{Monitor.EXT}"), size)
            self._log_episodes(folder, first, keywords, override=False)

    def _hand_to(self, player: object) -> bool:
        """Says who moves the envs next. Returns whether another has moved them since that one's last turn."""
        moved, self._player, self._recorded = self._player is not player, player, None
        return moved

    def _expect(self, actions: Any, steps: Steps) -> None:
        """A step with these very actions returns `steps`, which the farm has taken already."""
        self._recorded = actions, steps

    def _note_call(self, method: str | None) -> None:
        if self._player and method and method not in _STATELESS:
            self._player.note_call(method)

    def _call_one(self, index: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._select(index, name).call(name, *args, **kwargs)[0]

    def _episode_seeds(self, count: int) -> list[int]:
        """Seeds that wait for the next reset come first, so SB3 would play those episodes too."""
        waiting = [int(seed) for seed in self._seeds if seed is not None]
        return [*waiting, *self._seeder.integers(1 << 31, size=count).tolist()][:count]

    def _write_episode(self, index: int, episode: Any) -> None:
        if isinstance(episode, dict):
            episode["t"] = round(time.time() - self._started, 6)  # a worker's clock starts anew with it
            if self._writers:
                self._writers[index].write_row(episode)

    def _log_episodes(self, folder: str, first: int, keywords: Sequence[str], override: bool) -> None:
        self._log = folder, first, keywords
        header: dict[str, float | str] = {"t_start": self._started, "env_id": str(self._envs.spec_id)}
        for rank in range(first, first + self.num_envs):
            path = os.path.join(folder, str(rank))
            is_new = override or not os.path.exists(f"{path}.{Monitor.EXT}")  # it then gets a header
            self._writers.append(ResultsWriter(path, header, (*keywords,), is_new))

    def _whole_history(self, method: str, index: int, count: int, result: Any) -> Any:
        """The `Monitor` of a new worker knows only the last `count` episodes. We saw the earlier ones."""
        seen = self._episodes[index]
        earlier = max(len(seen["l"]) - count, 0)
        if method == "get_total_steps":
            return sum(seen["l"][:earlier]) + result
        if method == "get_episode_times" and earlier:  # its clock has started anew
            return seen["t"].copy()
        return seen[_HISTORIES[method]][:earlier] + result

    def _end_episode(self, index: int, merged: dict[str, Any], timed_out: bool) -> dict[str, Any]:
        """Parts a same-step autoreset's info into the step's and the reset's."""
        info: dict[str, Any] = merged.pop("final_info")
        info["TimeLimit.truncated"] = timed_out
        info["terminal_observation"] = merged.pop("final_obs")
        self.reset_infos[index] = merged
        if isinstance(episode := info.get("episode"), dict):
            self._write_episode(index, episode)
            for key, values in self._episodes[index].items():
                values.append(episode.get(key))
        return info

    def _present(self, observations: VecEnvObs) -> VecEnvObs:
        if self._screen:
            self._screen.show()
        return OrderedDict(observations) if type(observations) is dict else observations

    def _tiled(self) -> Any:
        return tile_images(self.get_images())

    def _select(self, indices: Any, method: str | None = None) -> Selection:
        self._note_call(method)
        return self._envs.select([int(indices)] if isinstance(indices, numbers.Integral) else indices)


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
    crash_on: CrashOn = None,
    compress: Compress = "auto",
    journal_bytes: int = JOURNAL_BYTES,
    py_modules: PyModules = None,
    forward_output: bool = False,
    fetch_to: Folder = None,
    **kwargs: Any,
) -> RemoteVecEnv:
    """Takes the place of Stable-Baselines3's `make_vec_env`, and returns a `RemoteVecEnv`.

    Each env is `wrapper_class(Monitor(wrappers(env)))`. `vec_env_cls` and `vec_env_kwargs` only say where
    envs run, so they are ignored. `envs_per_worker` and the arguments after it are those of
    `farm_client.make_vec`. See docs/guide/training.md.
    """
    if isinstance(address, numbers.Integral):
        raise ValueError(f"The third argument is the farm's address. For a seed, write seed={address}.")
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
    kwargs |= {"render_mode": "rgb_array"} if human else {}
    remote = make_vec(
        [WithApi("sb3", one) for one in env] if isinstance(env, list | tuple) else WithApi("sb3", env),
        count,
        address,
        envs_per_worker=envs_per_worker,
        autoreset_mode=AutoresetMode.SAME_STEP,
        token=token,
        wrappers=packing.per_env_wrappers(wrappers, count, outer),
        call_timeout=call_timeout,
        acquire_timeout=acquire_timeout,
        on_crash=on_crash,
        crash_on=crash_on,
        compress=compress,
        journal_bytes=journal_bytes,
        py_modules=py_modules,
        forward_output=forward_output,
        fetch_to=fetch_to,
        env_kwargs=kwargs if env_kwargs is None else [kwargs | (own or {}) for own in env_kwargs],
    )
    try:
        envs = RemoteVecEnv(remote, human=human)
        if seed is not None:
            first = int(seed) + start_index
            envs.action_space.seed(first)
            remote.set_attr("monitor_action_seed", list(range(first, first + count)))
        envs.seed(seed)
        if monitor_dir is not None:
            keywords, override = monitor.get("info_keywords", ()), monitor.get("override_existing", True)
            envs._log_episodes(os.fspath(monitor_dir), start_index, keywords, override)
    except BaseException:
        remote.close()
        raise
    return envs


def _cut_back(file: Path, size: int) -> None:
    """Later episodes would count twice. The whole file is set aside, since its writer may still run."""
    if file.exists() and len(data := file.read_bytes()) > size:
        file.rename(f"{file}.until-{time.time_ns()}")
        file.write_bytes(data[: data.rfind(b"\n", 0, size) + 1])


def _with_kwargs(wrapper: WrapperLike, kwargs: dict[str, Any] | None) -> WrapperLike:
    if not kwargs:
        return wrapper
    return functools.partial(wrapper, **kwargs) if callable(wrapper) else {"name": wrapper, "kwargs": kwargs}
