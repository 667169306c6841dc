"""Which envs and wrappers we know well enough to pack, and to keep a process for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from farm_client.protocol.names import KNOWN_WRAPPERS

_ENVS = (
    "gymnasium.envs.classic_control", "gymnasium.envs.toy_text", "gymnasium.envs.mujoco",
    "gymnasium.envs.box2d", "ale_py.", "minigrid.",
)  # fmt: skip


def is_known_entry_point(entry_point: object) -> bool:
    return isinstance(entry_point, str) and entry_point.startswith(_ENVS)


def is_known(env: gymnasium.Env[Any, Any]) -> bool:
    """It keeps no global state."""
    known_wrappers = all(kind.__module__.startswith(KNOWN_WRAPPERS) for kind in wrapper_classes(env))
    return known_wrappers and type(env.unwrapped).__module__.startswith(_ENVS)


def wrappers(env: gymnasium.Env[Any, Any]) -> Iterator[gymnasium.Wrapper[Any, Any, Any, Any]]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def wrapper_classes(env: gymnasium.Env[Any, Any]) -> Iterator[type]:
    return map(type, wrappers(env))


def pass_spent_checks(env: gymnasium.Env[Any, Any]) -> bool:
    """Lets steps skip the two checking wrappers of `gymnasium.make`, which take 5% of a cheap step.

    It does so only once they have run all their one-time checks. Returns whether to try again later.
    """
    while isinstance(env, gymnasium.Wrapper) and type(env) is not OrderEnforcing:
        env = env.env
    if not isinstance(env, OrderEnforcing) or type(checker := env.env) is not PassiveEnvChecker:
        return False
    if not (env.has_reset and checker.checked_step and getattr(checker, "checked_data_reuse", True)):
        return True
    vars(env)["step"] = checker.env.step
    return False
