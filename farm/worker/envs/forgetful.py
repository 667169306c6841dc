"""The envs that keep nothing across episodes but what a checkpoint holds.

Nothing is assumed: tests/faults/test_forgetful_envs.py sweeps every id, argument, wrapper and method here.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import gymnasium

from farm.worker.envs import known

WRAPPERS = frozenset({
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


@functools.cache
def ids() -> frozenset[str]:
    lines = Path(__file__).with_name("forgetful_ids.txt").read_text().splitlines()
    return frozenset(word for line in lines if not line.startswith("#") for word in line.split())


def arguments(env_id: str) -> dict[str, Any]:
    """The values that its arguments may have beside the registered ones. A time limit is a wrapper."""
    if env_id.startswith("ALE/"):
        return {"render_mode": "rgb_array", "frameskip": 1}
    if env_id.startswith("FrozenLake"):
        return {"render_mode": "rgb_array", "is_slippery": False}
    return {"render_mode": "rgb_array"}


def is_forgetful(env: gymnasium.Env[Any, Any]) -> bool:
    if not known.is_known(env) or any(kind.__name__ not in WRAPPERS for kind in known.wrapper_classes(env)):
        return False
    spec = env.unwrapped.spec
    if spec is None or spec.id not in ids() or spec.id not in gymnasium.registry:
        return False
    allowed = (gymnasium.registry[spec.id].kwargs, arguments(spec.id), {"render_mode": None})
    # By repr, since an argument may be an array, whose == gives no bool.
    return all(
        any(name in values and repr(values[name]) == repr(value) for values in allowed)
        for name, value in spec.kwargs.items()
    )
