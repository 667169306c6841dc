"""A simulator's own vector env, hosted as one env whose values are batches."""

from __future__ import annotations

from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from farm.worker.envs.kinds import gymnasium_envs
from farm.worker.envs.kinds.interface import (
    Kind,
    NoPicture,
    Simulator,
    Source,
    Step,
    Wrapper,
    declared_reward_shape,
)
from farm_client.pickling.annotations import signature
from farm_client.protocol import infos, limits
from farm_client.protocol.errors import ProtocolError, UnknownEnv
from farm_client.protocol.values import with_arrays

_STARTS_OVER = (
    "this native vector env has been built anew in another worker, and the state of its own random "
    "generators could not come along. If it is seeded when it is built, as an EnvPool is, it goes on from "
    "another seed, which is derived from the first."
)


class NativeEnv(gymnasium.Env[Any, Any]):
    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self._core = getattr(envs, "unwrapped", envs)
        # An EnvPool may give its single spaces under the plain names.
        self.observation_space = getattr(envs, "single_observation_space", envs.observation_space)
        self.action_space = getattr(envs, "single_action_space", envs.action_space)
        self.metadata = dict(getattr(envs, "metadata", {}))
        if mode := self.metadata.get("autoreset_mode"):
            self.metadata["autoreset_mode"] = getattr(mode, "value", mode)
        self.render_mode = getattr(envs, "render_mode", None)
        self._takes_arrays = self.action_space.shape is not None
        # So that a replay has a generator to start from. A vector env makes it only on first use.
        self._unused = self._core.np_random.bit_generator.state if isinstance(self._core, VectorEnv) else None
        self._has_reset = False
        self.takes_seed = "seed" in signature(envs.reset).parameters

    @property
    def np_random(self) -> Any:
        """For checkpoints. None if the vector env draws from generators that Gymnasium does not manage."""
        generator = getattr(self._core, "_np_random", None)
        if self._has_reset and isinstance(generator, np.random.Generator):
            return None if generator.bit_generator.state == self._unused else generator
        return generator

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        self._core._np_random = generator

    @property
    def _np_random_seed(self) -> int | None:
        return getattr(self._core, "_np_random_seed", None)

    @_np_random_seed.setter
    def _np_random_seed(self, seed: int | None) -> None:
        self._core._np_random_seed = seed

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._has_reset = True
        return self.envs.reset(seed=seed, options=options) if self.takes_seed else self.envs.reset()

    def step(self, action: Any) -> Any:
        return self.envs.step(np.asarray(action) if self._takes_arrays else action)

    def close(self) -> None:
        self.envs.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.envs, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.envs, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self.envs, name, value)
        return True


class NativeSimulator(Simulator):
    resets_itself = True

    def __init__(self, envs: Any, size: int, first: int, *, built_with_seed: bool) -> None:
        super().__init__(env := NativeEnv(envs))
        self._takes_options = env.takes_seed
        # A recent EnvPool's reset accepts a seed, and then ignores it.
        classes = type(getattr(envs, "unwrapped", envs)).__mro__
        self._heeds_seed = env.takes_seed and not any(one.__module__.startswith("envpool") for one in classes)
        self.size = size
        self._built_with_seed = built_with_seed
        self._reward_shape = declared_reward_shape(envs)
        self._first = first  # the index of our first env in the holder's vector

    def as_made(self) -> Any:
        return cast(NativeEnv, self.env).envs

    def filler(self, observation: Any, info: dict[str, Any], *, truncated: bool) -> Step:
        size, rewards = self.size, np.zeros((self.size, *self._reward_shape))
        return observation, rewards, np.zeros(size, bool), np.full(size, truncated), info

    def starts_over(self, state: dict[str, Any] | None) -> str | None:
        repeats = self._built_with_seed if state is None else "generator" not in state
        return _STARTS_OVER if repeats else None

    def ignored_in_reset(self, seed: int | None, options: Any) -> str | None:
        if seed is not None and not self._heeds_seed:
            return (
                "this native vector env ignores the seed of a reset. For repeatable runs, give the seed to "
                "make_vec(..., native=True, seed=...), and reset without one."
            )
        if options and not self._takes_options:
            return "this native vector env ignores the options of a reset. Give them to its factory."
        return None

    def as_batch(self, step: Step) -> tuple[Any, ...]:
        """In the protocol's form."""
        observations, rewards, terminated, truncated, info = step
        tables = _tables(self._for_holder(info), self.size) if info else []
        return observations, None, rewards, np.array((terminated, truncated)), tables

    def draw(self) -> Any:
        raise NoPicture("A native vector env can only draw all its envs at once, so it is not drawn.")

    def _for_holder(self, info: dict[Any, Any]) -> dict[Any, Any]:
        own = {key: self._for_holder(item) if type(item) is dict else item for key, item in info.items()}
        if "env_id" in info:  # a pool counts from 0 in every worker
            own["env_id"] = info["env_id"] + self._first
        if "final_obs" in info:
            own["final_obs"] = with_arrays(info["final_obs"])
        return own


def _build(source: Source, kwargs: dict[str, Any], wrappers: list[Wrapper]) -> Simulator:
    count, seed, first = kwargs.pop("num_envs"), kwargs.pop("seed"), kwargs.pop("first", 0)
    if wrappers:
        raise ProtocolError("A native vector env takes no wrappers. Apply them inside its factory.")
    if type(count) is not int or count < 1:
        raise ProtocolError("num_envs must be a whole number above 0.")
    limits.check("The number of envs", count, limits.ENVS, "Use several vector envs.")
    if not isinstance(source, str):
        envs = source(num_envs=count, seed=seed, **kwargs)
        return NativeSimulator(envs, count, first, built_with_seed=True)
    if gymnasium.registry[source].vector_entry_point is None:
        raise UnknownEnv(f"{source} has no vector implementation of its own. Leave native off.")
    envs = gymnasium.make_vec(source, count, "vector_entry_point", **kwargs)
    return NativeSimulator(envs, count, first, built_with_seed=False)


KIND = Kind(gymnasium_envs.find, gymnasium_envs.wrapper, _build)


def _tables(info: dict[Any, Any], count: int) -> list[infos.Table]:
    """Tables for an info that a vector env has batched already, with or without masks."""
    tables: list[infos.Table] = []
    for key, column in info.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in info:
            continue
        if isinstance(column, dict):
            tables += [(rows, {key: nested}) for rows, nested in _tables(column, count)]
            continue
        if not isinstance(column, np.ndarray) or column.shape[:1] != (count,):
            column = [column] * count
        mask = info.get(f"_{key}")
        rows = None if mask is None or mask.all() else np.flatnonzero(mask)
        if rows is None and tables and tables[-1][0] is None:
            tables[-1][1][key] = column
        else:
            tables.append((rows, {key: column if rows is None else infos.pick(column, rows)}))
    return tables
