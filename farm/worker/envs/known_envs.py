"""The envs and wrappers that we know: which may be packed, and which of those are forgetful.

A forgetful env keeps nothing across episodes but what a checkpoint holds. Nothing is assumed:
tests/faults/test_forgetful_envs.py sweeps every id, argument, wrapper and method here.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from farm_client.protocol.names import KNOWN_WRAPPERS

_ENVS = (
    "gymnasium.envs.classic_control", "gymnasium.envs.toy_text", "gymnasium.envs.mujoco",
    "gymnasium.envs.box2d", "ale_py.", "minigrid.",
)  # fmt: skip

FORGETFUL_WRAPPERS = frozenset({
    "AddRenderObservation", "AtariPreprocessing", "ClipAction", "ClipReward", "DelayObservation",
    "DtypeObservation", "FilterObservation", "FlattenObservation", "FrameStackObservation",
    "GrayscaleObservation", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics",
    "RescaleAction", "RescaleObservation", "ReshapeObservation", "ResizeObservation", "StickyAction",
    "TimeAwareObservation", "TimeLimit", "Monitor",
    "FlatObsWrapper", "FullyObsWrapper", "ImgObsWrapper", "OneHotPartialObsWrapper", "RGBImgObsWrapper",
    "RGBImgPartialObsWrapper", "ViewSizeWrapper",
})  # fmt: skip

# Methods of those envs and wrappers that change nothing.
READERS = frozenset({
    "render", "class_name", "action_mask", "state_vector", "get_body_com", "get_action_meanings",
    "get_keys_to_action", "clone_state", "ale.lives", "ale.getRAM", "get_frame", "hash",
    "get_total_steps", "get_episode_rewards", "get_episode_lengths", "get_episode_times",
})  # fmt: skip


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


@functools.cache
def forgetful_ids() -> frozenset[str]:
    lines = Path(__file__).with_name("forgetful_ids.txt").read_text().splitlines()
    return frozenset(word for line in lines if not line.startswith("#") for word in line.split())


def forgetful_arguments(env_id: str) -> dict[str, Any]:
    """The values that its arguments may have beside the registered ones. A time limit is a wrapper."""
    if env_id.startswith("ALE/"):
        return {"render_mode": "rgb_array", "frameskip": 1}
    if env_id.startswith("FrozenLake"):
        return {"render_mode": "rgb_array", "is_slippery": False}
    return {"render_mode": "rgb_array"}


def is_forgetful(env: gymnasium.Env[Any, Any]) -> bool:
    if not is_known(env) or any(kind.__name__ not in FORGETFUL_WRAPPERS for kind in wrapper_classes(env)):
        return False
    spec = env.unwrapped.spec
    if spec is None or spec.id not in forgetful_ids() or spec.id not in gymnasium.registry:
        return False
    allowed = (gymnasium.registry[spec.id].kwargs, forgetful_arguments(spec.id), {"render_mode": None})
    # By repr, since an argument may be an array, whose == gives no bool.
    return all(
        any(name in values and repr(values[name]) == repr(value) for values in allowed)
        for name, value in spec.kwargs.items()
    )
