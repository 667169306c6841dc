"""Gymnasium's envs with the two touches that Stable-Baselines3 expects."""

from __future__ import annotations

import contextlib
from typing import Any

from farm.worker.envs import known
from farm.worker.envs.kinds import plain
from farm.worker.envs.kinds.interface import Env, Kind, Simulator, Source, Wrapper
from farm_client.protocol import names


def _build(source: Source, kwargs: dict[str, Any], wrappers: list[Wrapper]) -> Simulator:
    return plain.adapt(*_make(source, kwargs), [*wrappers, _list_wrappers])


def _make(source: Source, kwargs: dict[str, Any]) -> tuple[Env, type[Simulator]]:
    """Stable-Baselines3 makes an id ready for video, if the env takes a render mode."""
    if isinstance(source, str) and "render_mode" not in kwargs:
        with contextlib.suppress(TypeError):
            return plain.make(source, kwargs | {"render_mode": "rgb_array"})
    return plain.make(source, kwargs)


def _list_wrappers(env: Env) -> Env:
    """For `env_is_wrapped`. By name, since classes do not travel to a client."""
    classes = {names.of_class(base) for kind in known.wrapper_classes(env) for base in kind.__mro__}
    setattr(env, names.WRAPPER_CLASSES, classes)
    return env


KIND = Kind(plain.find, plain.wrapper, _build)
