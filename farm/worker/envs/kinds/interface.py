"""What a kind of env provides: a `Kind` to build one, and the `Simulator` that results."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import gymnasium

from farm.worker.config import Config
from farm.worker.envs.checkpoint import Carryover
from farm.worker.envs.event_loop import awaited
from farm_client.protocol.messages import WrapperRecipe

if TYPE_CHECKING:  # it needs Unix, and the commands import this module
    from farm.worker.process.judge import Judge

Env = gymnasium.Env[Any, Any]
Source = str | Callable[..., Any]  # a registered id, or a factory
Wrapper = Callable[[Any], Any]
Step = tuple[Any, ...]  # observation, reward, terminated, truncated, info


class NoPicture(Exception):
    """Its text tells the operator why an env cannot be drawn."""


class Simulator:
    """A built env, with all that depends on its API. This class serves Gymnasium's; others subclass it."""

    size = 1  # how many envs it steps at once
    resets_itself = False  # so its holder never resets it between episodes

    def __init__(self, env: Env) -> None:
        self.env = env
        self.carryover = Carryover(env)

    def check_playable(self) -> None:
        """Raises if it is of another API than its holder asked for."""

    def as_made(self) -> Any:
        """The object that the user knows, for `apply`."""
        return self.env

    def tool(self, name: str) -> Any:
        """The method of that name, if calls of it take the place of steps. Otherwise None."""

    def check_can_fork(self) -> None:
        """Raises `CannotSnapshot` if the env is not in this process, whatever its author vouches for."""

    def set_judge(self, judge: Judge) -> None:
        """For its outside state, if the worker's watch cannot see that."""

    def flush_elsewhere(self) -> None:
        """Flushes the files of its process, if that is not this one."""

    def own_versions(self) -> dict[str, str] | None:
        """Those of its packages, if they are not in this process."""
        return None

    def seed_elsewhere(self, seed: int) -> None:
        """Seeds the global generators of its process, if that is not this one."""

    def reward_shape(self) -> tuple[int, ...]:
        """As `reward_space` declares it, which is MO-Gymnasium's convention. () for plain numbers."""
        env = self.env
        while isinstance(env, gymnasium.Wrapper) and not hasattr(env, "reward_space"):
            if isinstance(env, gymnasium.RewardWrapper) or not type(env).__module__.startswith("gymnasium."):
                return ()  # it may turn them into numbers, as LinearReward does. The first step will tell
            env = env.env
        return declared_reward_shape(env)

    def filler(self, observation: Any, info: dict[str, Any], *, truncated: bool) -> Step:
        """A step in which the env did not step: an autoreset, or the truncation after a crash."""
        return observation, 0.0, False, truncated, info

    def starts_over(self, state: dict[str, Any] | None) -> str | None:
        """A warning if its episodes may repeat in this new worker. `state` came along, or None in a crash."""
        return None

    def ignored_in_reset(self, seed: int | None, options: Any) -> str | None:
        """A warning for the holder, if `reset` would pass over one of these."""
        return None

    def draw(self) -> Any:
        """An RGB frame, whatever the render mode. It may disturb the env, so call it in a forked copy."""
        if self.env.render_mode == "rgb_array":
            return self.env.render()
        return self._force_rgb(self.env.unwrapped)

    def _force_rgb(self, core: Any) -> Any:
        if "rgb_array" not in self.env.unwrapped.metadata.get("render_modes", ()):
            raise NoPicture("This env has no rgb_array render mode.")
        core.render_mode = "rgb_array"
        return core.render()


def declared_reward_shape(env: Any) -> tuple[int, ...]:
    shape = tuple(map(int, getattr(getattr(env, "reward_space", None), "shape", None) or ()))
    return shape if math.prod(shape) > 1 else ()


@dataclass(frozen=True)
class Kind:
    """How to follow a recipe of one API."""

    find: Callable[[Config, str], Source]  # takes the env's name
    wrapper: Callable[[Config, WrapperRecipe, str | None], Wrapper]  # takes the Python that pickled it
    build: Callable[[Source, dict[str, Any], list[Wrapper]], Simulator]  # takes kwargs and wrappers


def wrapped(env: Any, wrappers: Iterable[Wrapper]) -> Env:
    """Closes the env if a wrapper raises."""
    try:
        for wrapper in wrappers:
            env = wrapper(env)
    except Exception:
        with contextlib.suppress(Exception):
            awaited(env.close())
        raise
    return cast(Env, env)
