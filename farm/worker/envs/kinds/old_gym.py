"""Envs written for `gym`, of any version, or merely in its style, with spaces or without."""

from __future__ import annotations

import functools
import reprlib
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api

from farm.worker.envs.event_loop import awaited
from farm.worker.envs.kinds import actions
from farm.worker.envs.kinds.agent_envs import Unspecified
from farm.worker.envs.kinds.foreign import Foreign, parameters


def registered(env_id: str) -> Callable[..., Any] | None:
    """A factory, if a module that has been imported registered this id with `gym`."""
    gym: Any = sys.modules.get("gym")
    registry = getattr(getattr(gym, "envs", None), "registry", {})
    ids = registry if isinstance(registry, dict) else getattr(registry, "env_specs", ())
    return functools.partial(gym.make, env_id) if env_id in ids else None


def is_old(env: Any) -> bool:
    if isinstance(env, gymnasium.Wrapper) or not (hasattr(env, "reset") and hasattr(env, "step")):
        return False
    if not hasattr(env, "action_space") and hasattr(env, "action_spec"):
        return False  # dm_env's steps have four values too, with other meanings
    space = getattr(env, "observation_space", None)
    if not isinstance(env, gymnasium.Env) or not isinstance(space, spaces.Space | None):
        return True
    takes = parameters(env.reset)  # its author may have changed the import and nothing else
    if space is None and not takes & {"options", "**"}:  # as GEM's and other agents' envs write it
        return True
    return "return_info" in takes or not takes & {"seed", "**"}


class OldEnv(Foreign):
    """Shimmy's env adapters need `gym` itself, render at every step and drop the options of a reset."""

    def __init__(self, env: Any, render_mode: str | None) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = Unspecified(), Unspecified()
        self._own_spaces: tuple[Any, Any] = None, None
        self._follow_spaces()
        self.render_mode = render_mode or self.render_mode
        for old, new in (("render.modes", "render_modes"), ("video.frames_per_second", "render_fps")):
            if old in self.metadata:
                self.metadata.setdefault(new, self.metadata[old])
        self.metadata.setdefault("render_modes", [])
        self._reset_takes = self._takes("reset")
        self._validate = actions.validator_of(env, has_space=not isinstance(self.action_space, Unspecified))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        takes = self._reset_takes
        kwargs: dict[str, Any] = {"options": options} if "options" in takes else dict(options or {})
        if "return_info" in takes:
            kwargs["return_info"] = True
        if seed is not None and self._reset_takes_seed():
            kwargs["seed"] = seed
        elif seed is not None and not self.seed_warning():
            awaited(self._outer.seed(seed))
        result = awaited(self._outer.reset(**kwargs))
        self._follow_spaces()
        return result if self._has_info(result) else (result, {})

    def step(self, action: Any, *args: Any, **kwargs: Any) -> Any:
        action = self._validate(action) if self._validate else action
        step = awaited(self._outer.step(action, *args, **kwargs))
        self._follow_spaces()
        if not isinstance(step, tuple | list):
            raise TypeError(
                "step must return (observation, reward, terminated, truncated, info) or "
                f"(observation, reward, done, info), but it returned {reprlib.repr(step)}."
            )
        if len(step) == 5:
            return step
        if len(step) == 6 and isinstance(step[5], dict):  # safety-gymnasium's, converted as its wrapper does
            observation, reward, cost, terminated, truncated, info = step
            return observation, reward, terminated, truncated, {**info, "cost": cost}
        if len(step) != 4:
            return step
        observation, reward, done, info = step
        return convert_to_terminated_truncated_step_api((observation, reward, bool(done), dict(info or {})))

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        takes_mode = "mode" in self._takes("render")
        return self._outer.render(mode=self.render_mode) if takes_mode else self._outer.render()

    def seed_warning(self) -> str | None:
        if self._reset_takes_seed() or callable(getattr(self._outer, "seed", None)):
            return None
        return "the seed has no effect, since the env's reset takes none. Give the env a seed method."

    def _follow_spaces(self) -> None:
        """Converts each space that the env has replaced."""
        own = getattr(self._outer, "observation_space", None), getattr(self._outer, "action_space", None)
        if own[0] is not self._own_spaces[0]:
            self.observation_space = _successor(self.observation_space, own[0])
        if own[1] is not self._own_spaces[1]:
            self.action_space = _successor(self.action_space, own[1])
        self._own_spaces = own

    def _reset_takes_seed(self) -> bool:
        takes = self._reset_takes
        return "seed" in takes or ("**" in takes and not hasattr(self._outer, "seed"))

    def _takes(self, method: str) -> set[str]:
        """The parameters of the outermost layer that does not just pass on whatever it gets."""
        for wrapper in self._wrappers():
            if hasattr(wrapper, method) and "**" not in (takes := parameters(getattr(wrapper, method))):
                return takes
        return parameters(getattr(self._core, method))

    def _has_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        return not (isinstance(self.observation_space, spaces.Tuple) and result in self.observation_space)


def _successor(before: spaces.Space[Any], own: Any) -> spaces.Space[Any]:
    """A property may make an equal space each time that it is read. The holder's then keeps its seed."""
    space = convert_space(own)
    return before if space is not own and space == before else space


def convert_space(space: Any) -> spaces.Space[Any]:
    """By class name, so it serves every version of `gym` and the copies that simulators bring along."""
    if isinstance(space, spaces.Space):
        return space
    if space is None or type(space) in (list, tuple, set, dict, str):  # GEM's Sokoban lists its moves there
        return Unspecified()
    for kind in type(space).__mro__:
        match kind.__name__.removesuffix("Space"):  # as crafter names them
            case "Box":
                shape = np.shape(space.low) or tuple(map(int, space.shape))
                return spaces.Box(space.low, space.high, shape, getattr(space, "dtype", float))
            case "Discrete":
                return spaces.Discrete(space.n, start=getattr(space, "start", 0))
            case "MultiDiscrete":
                return spaces.MultiDiscrete(space.nvec, space.dtype, start=getattr(space, "start", None))
            case "MultiBinary":
                return spaces.MultiBinary(space.n)
            case "Tuple":
                return spaces.Tuple(map(convert_space, space.spaces))
            case "Dict":  # a list of pairs keeps its order
                return spaces.Dict([(key, convert_space(member)) for key, member in space.spaces.items()])
    return _convert_with_shimmy(space)


def _convert_with_shimmy(space: Any) -> spaces.Space[Any]:
    if not any(kind.__module__.startswith("gym.") for kind in type(space).__mro__):
        raise TypeError(f"The env's spaces must be Gymnasium's or gym's, not {type(space).__name__}.")
    try:
        from shimmy.openai_gym_compatibility import _convert_space
    except ModuleNotFoundError:
        raise TypeError(
            f"gym's {type(space).__name__} space needs `pip install shimmy` on the farm."
        ) from None
    converted: spaces.Space[Any] = _convert_space(space)
    return converted
