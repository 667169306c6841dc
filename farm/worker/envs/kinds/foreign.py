"""What it takes to host an object of another API as a `gymnasium.Env`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, cast

import gymnasium
import numpy as np

from farm.worker.envs.event_loop import awaited
from farm.worker.envs.kinds.interface import Env, Simulator
from farm_client.pickling.annotations import signature


class Foreign(gymnasium.Env[Any, Any]):
    """Passes attributes through, and shows the object's generator, so that checkpoints carry both."""

    def __init__(self, outer: Any) -> None:
        self._outer = outer
        self._core = getattr(outer, "unwrapped", outer)
        self._farm_link = getattr(self._core, "__dict__", {}).get("_farm_link")  # to a guest, if it is in one
        metadata = getattr(outer, "metadata", None)
        self.metadata = dict(metadata) if isinstance(metadata, Mapping) else {}
        self.render_mode = getattr(outer, "render_mode", None)

    @property
    def np_random(self) -> np.random.Generator:
        own = getattr(self._core, "np_random", None)
        if isinstance(own, np.random.RandomState):
            return np.random.Generator(own._bit_generator)  # a view of the same state
        return own if isinstance(own, np.random.Generator) else super().np_random

    @np_random.setter
    def np_random(self, generator: np.random.Generator) -> None:
        if isinstance(getattr(self._core, "np_random", None), np.random.Generator):
            self._core.np_random = generator
        else:
            self._np_random = generator

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_outer", "_core"):
            raise AttributeError(name)
        return self._attribute(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        owner = self._owner(name)
        if force or hasattr(owner, name):
            setattr(owner, name, value)
            return True
        return False

    def check_playable(self) -> None:
        """As `Simulator.check_playable`."""

    def seed_warning(self) -> str | None:
        """For the holder, if the seed of a reset cannot reach the object."""
        return None

    def close(self) -> None:
        if hasattr(self._outer, "close"):
            awaited(self._outer.close())

    def _attribute(self, name: str) -> Any:
        return getattr(self._outer if hasattr(self._outer, name) else self._core, name)

    def _owner(self, name: str) -> Any:
        """The layer that holds `name`. Wrappers of these APIs forward reads, but keep assignments."""
        return next((one for one in self._wrappers() if name in getattr(one, "__dict__", ())), self._core)

    def _wrappers(self) -> Iterator[Any]:
        """The layers around the core, outermost first."""
        layer = self._outer
        while layer is not self._core:
            yield layer
            layer = getattr(layer, "__dict__", {}).get("env", self._core)


class ForeignSimulator(Simulator):
    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._foreign = cast(Foreign, env.unwrapped)

    def check_playable(self) -> None:
        self._foreign.check_playable()

    def ignored_in_reset(self, seed: int | None, options: Any) -> str | None:
        return None if seed is None else self._foreign.seed_warning()

    def as_made(self) -> Any:
        return self.env._outer if isinstance(self.env, Foreign) else self.env

    def draw(self) -> Any:
        return self._force_rgb(self._foreign._core)


def parameters(method: Any) -> set[str]:
    """Their names, with "**" for any keyword."""
    try:
        taken = signature(method).parameters
    except ValueError:  # it has no signature, as in an extension module
        return {"**"}
    return {"**" if one.kind is one.VAR_KEYWORD else name for name, one in taken.items()}
