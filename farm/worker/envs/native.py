"""A simulator's own vector env, hosted as one env whose values are batches."""

from __future__ import annotations

import inspect
from typing import Any

import gymnasium
import numpy as np

from farm_client.protocol import infos


class NativeEnv(gymnasium.Env[Any, Any]):
    def __init__(self, envs: Any, count: int, first: int) -> None:
        self.envs = envs
        self.count = count
        self._first = first  # the index of our first env in the holder's vector
        # An EnvPool may give its single spaces under the plain names.
        self.observation_space = getattr(envs, "single_observation_space", envs.observation_space)
        self.action_space = getattr(envs, "single_action_space", envs.action_space)
        self.metadata = dict(getattr(envs, "metadata", {}))
        if mode := self.metadata.get("autoreset_mode"):
            self.metadata["autoreset_mode"] = getattr(mode, "value", mode)
        self.render_mode = getattr(envs, "render_mode", None)
        self._takes_arrays = self.action_space.shape is not None
        self._takes_seed = "seed" in inspect.signature(envs.reset).parameters

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.envs.reset(seed=seed, options=options) if self._takes_seed else self.envs.reset()

    def step(self, action: Any) -> Any:
        return self.envs.step(np.asarray(action) if self._takes_arrays else action)

    def filler(self, observations: Any, info: dict[str, Any], *, truncated: bool) -> tuple[Any, ...]:
        """A step in which no env stepped."""
        return (
            observations,
            np.zeros(self.count),
            np.zeros(self.count, bool),
            np.full(self.count, truncated),
            info,
        )

    def as_batch(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        """A reset's or a step's result, in the form that packed envs answer in."""
        if len(result) == 2:
            result = self.filler(*result, truncated=False)
        observations, rewards, terminated, truncated, info = result
        if "env_id" in info:  # an EnvPool counts from 0 in every worker
            info = {**info, "env_id": info["env_id"] + self._first}
        tables = infos.from_vector_info(info, self.count) if info else []
        return observations, None, rewards, np.array((terminated, truncated)), tables

    def close(self) -> None:
        self.envs.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self.envs, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.envs, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        setattr(self.envs, name, value)
        return True
