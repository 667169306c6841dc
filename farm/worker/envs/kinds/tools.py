"""An agent's env that has `reset` and no `step`. Its other methods are tools, which the holder calls."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

from farm.worker.envs.event_loop import awaited
from farm.worker.envs.kinds.agent_envs import Unspecified
from farm.worker.envs.kinds.foreign import Foreign, ForeignSimulator, parameters
from farm_client.pickling.annotations import signature


def has_only_tools(env: Any) -> bool:
    return callable(getattr(env, "reset", None)) and not hasattr(env, "step")


class Tools(Foreign):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = Unspecified(), Unspecified()
        self._reset_takes = parameters(env.reset)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        # A data set's row may have a column that is named "options".
        as_gymnasium = self._reset_takes - {"seed"} == {"options"}
        kwargs: dict[str, Any] = {"options": options} if as_gymnasium else dict(options or {})
        if seed is not None and not self.seed_warning():
            kwargs["seed"] = seed
        result = awaited(self._outer.reset(**kwargs))
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return result if has_info else (result, {})

    def step(self, action: Any) -> Any:
        raise TypeError(
            f"{type(self._outer).__name__} has no step method. Use its other methods with `call(name, ...)`."
        )

    def render(self) -> None:
        return None

    def close(self) -> None:
        with contextlib.suppress(ValueError):  # it has no signature
            try:
                signature(self._outer.close).bind()
            except (AttributeError, TypeError):  # it has no `close`, or that is a tool, as in `close(tab)`
                return
        super().close()

    def seed_warning(self) -> str | None:
        if self._reset_takes & {"seed", "**"}:
            return None
        return "the seed has no effect, since the env's reset takes none. Give it a `seed` parameter."


class ToolSimulator(ForeignSimulator):
    def tool(self, name: str) -> Any:
        outer = self._foreign._outer
        found = inspect.getattr_static(outer, name, None)  # no property is evaluated
        if name == "reset" or not (callable(found) or isinstance(found, classmethod)):
            return None
        # Gymnasium's own names, such as `render` and `metadata`, would hide it.
        return getattr(outer, name) if name in dir(self._foreign) else self.env.get_wrapper_attr(name)
