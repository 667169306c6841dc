"""Spaces for robosuite's envs, which declare none."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from . import wire

_known: dict[tuple[Any, ...], wire.Described] = {}


def of_actions(env: Any) -> wire.Described | None:
    bounds = getattr(env, "action_spec", None)
    is_box = type(bounds) is tuple and [*map(type, bounds)] == [np.ndarray] * 2
    return _box(bounds[0], bounds[1], bounds[0]) if bounds and is_box else None


def of_observations(layers: list[Any]) -> wire.Described | None:
    """None if other code than robosuite's own has a hand in the observations."""
    if not all(_is_robosuites(layer.reset) for layer in layers):
        return None
    sensors = getattr(layers[-1], "_observables", {})
    if not (sensors and all(_is_robosuites(one._filter, one._corrupter) for one in sensors.values())):
        return None
    facts = tuple((name, one.is_enabled(), one.is_active(), one._corrupter) for name, one in sensors.items())
    if facts not in _known:
        _known.clear()
        boxes = {name: _box_around(np.asarray(one)) for name, one in _sample(layers[-1]).items()}
        _known[facts] = wire.Described("Dict", {"spaces": boxes})
    return _known[facts]


def _sample(env: Any) -> Any:
    """Until a reset `observation_spec` has only float zeros, and a reset would change later episodes."""
    kept, state = (env._observables, env._obs_cache), np.random.get_state()
    env._observables, env._obs_cache = {name: copy.copy(one) for name, one in kept[0].items()}, {}
    try:
        return env._get_observations(force_update=True)
    finally:
        env._observables, env._obs_cache = kept
        np.random.set_state(state)


def _is_robosuites(*functions: Any) -> bool:
    return all(str(getattr(one, "__module__", "")).startswith("robosuite.") for one in functions)


def _box_around(array: Any) -> wire.Described:
    if array.dtype.kind in "iu":
        return _box(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max, array)
    return _box(0, 1, array) if array.dtype.kind == "b" else _box(-np.inf, np.inf, array)


def _box(low: Any, high: Any, like: Any) -> wire.Described:
    return wire.Described("Box", {"low": low, "high": high, "shape": like.shape, "dtype": like.dtype})
