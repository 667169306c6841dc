"""A user's own simulator at its lightest. It imports only Gymnasium, and keeps state across episodes."""

from typing import Any

import gymnasium
import numpy as np


class Light(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)
    total = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.time, self.position = 0, self.np_random.normal(size=4)
        return self.position, {}

    def step(self, action: Any) -> Any:
        self.time, self.total = self.time + 1, self.total + 1
        self.position = self.position + self.np_random.normal(action, size=4)
        return self.position, float(self.total), self.time == 200, False, {}


gymnasium.register("Light-v0", f"{__name__}:Light")
