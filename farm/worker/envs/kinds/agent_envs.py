"""What agents' envs do differently: they have no spaces, await their I/O, and take records as actions."""

from __future__ import annotations

import inspect
from typing import Any

import gymnasium

from farm.worker.envs import known_envs
from farm.worker.envs.event_loop import awaited
from farm.worker.envs.kinds import actions
from farm.worker.envs.kinds.foreign import Foreign
from farm.worker.envs.kinds.interface import Env


class Unspecified(gymnasium.Space[Any]):
    """In place of a space that the env does not declare. A client gets a `CustomSpace` of this name."""

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def contains(self, x: Any) -> bool:
        return True

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        raise NotImplementedError("The env declares no such space, so there is nothing to sample from.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unspecified)

    def __repr__(self) -> str:
        return "Unspecified()"


class Blocking(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Validates actions and awaits results, so that all around it sees an ordinary Gymnasium env."""

    def __init__(self, env: Env, validate: actions.Validate | None) -> None:
        super().__init__(env)
        self._validate = validate

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return awaited(self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return awaited(self.env.step(self._validate(action) if self._validate else action))

    def close(self) -> None:
        awaited(self.env.close())  # type: ignore[func-returns-value]


def ordinary(env: Env) -> Env:
    """A Gymnasium env with spaces and blocking methods. One that has those comes back untouched."""
    if known_envs.is_known(env):  # these are built by the hundred, and reading annotations takes time
        return env
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            setattr(env.unwrapped, name, Unspecified())
    return _blocking(env)


def _blocking(env: Env, *, validated: bool = False) -> Env:
    """Puts `Blocking` right around each layer that needs it: `TimeLimit` cannot unpack a coroutine."""
    has_space = not isinstance(getattr(env, "action_space", None), Unspecified)
    validate = None if validated else actions.validator_of(env, has_space=has_space)
    if any(map(_is_async, (env.reset, env.step, env.close))):
        return Blocking(env, validate)  # if it is a wrapper, it awaits what it wraps
    if isinstance(env, gymnasium.Wrapper):
        inner = _blocking(env.env, validated=validated or validate is not None)
        if inner is not env.env:
            vars(env)["env"] = inner
    return Blocking(env, validate) if validate else env


def validates(env: Any) -> bool:
    """Whether one of its layers names the class of its actions."""
    if not isinstance(env, gymnasium.Wrapper):
        return isinstance(env, Foreign) and bool(vars(env).get("_validate"))
    return (isinstance(env, Blocking) and bool(env._validate)) or validates(env.env)


def _is_async(method: Any) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.iscoroutinefunction(inspect.unwrap(method))
