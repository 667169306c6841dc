"""Shows `render_mode="human"` where the human is: at the client."""

import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.wrappers import HumanRendering


class _Frames(gymnasium.Env[Any, Any]):
    """An env that only renders, so that Gymnasium's own window can show its frames."""

    render_mode = "rgb_array"

    def __init__(self, frame: Callable[[], Any], fps: float) -> None:
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        self._frame = frame

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return None, {}

    def render(self) -> Any:
        return self._frame()


class Screen:
    def __init__(self, frame: Callable[[], Any], metadata: dict[str, Any]) -> None:
        self._window: gymnasium.Env[Any, Any] | None = None
        if importlib.util.find_spec("pygame") is None:
            warnings.warn("render_mode='human' shows nothing until you `pip install pygame`.", stacklevel=4)
        else:
            self._window = HumanRendering(_Frames(frame, metadata.get("render_fps") or 30))

    def show(self) -> None:
        if self._window:
            self._window.reset()

    def close(self) -> None:
        if self._window:
            self._window.close()
