"""What the suite `many_cores` steps, and the random actions of its rollouts. Workers import this."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

CAMERAS, SIDE = ("front", "wrist"), 224


def pong() -> gymnasium.Env:
    import ale_py
    import cv2

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    cv2.setNumThreads(0)  # or each process would start a thread for every core
    return FrameStackObservation(AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1)), 4)


class Cameras(gymnasium.ObservationWrapper):
    """A robot arm's state, and two pictures with sensor noise. NumPy draws them, so no OpenGL is needed."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pusher-v5"))
        pictures = {name: Box(0, 255, (SIDE, SIDE, 3), np.uint8) for name in CAMERAS}
        self.observation_space = Dict(pictures | {"state": self.env.observation_space})
        self._ramp = np.linspace(0, 6, 3 * SIDE, dtype=np.float32).reshape(SIDE, 3)

    def observation(self, state: np.ndarray) -> dict[str, np.ndarray]:
        seen = {"state": state}
        for name, (row, column) in zip(CAMERAS, state[:4].reshape(2, 2).tolist(), strict=True):
            scene = 128 + 90 * np.sin(self._ramp + row)[:, None] * np.cos(self._ramp + column)
            noise = self.np_random.standard_normal(scene.shape, np.float32)
            seen[name] = (scene + 4 * noise).astype(np.uint8)
        return seen


def any_of(actions: np.ndarray, observations: Any) -> np.ndarray:
    rows = len(observations["state"] if isinstance(observations, dict) else observations)
    return actions[np.random.randint(len(actions), size=rows)]
