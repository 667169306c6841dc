"""A user's own simulator at its lightest. It imports only Gymnasium, and keeps state across episodes."""

import tempfile
from pathlib import Path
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


class LoggingLight(Light):
    def __init__(self, log: str) -> None:
        self.log = log

    def step(self, action: Any) -> Any:
        with open(self.log, "a") as log:
            print(self.time, action, file=log)
        return super().step(action)


class FiledLight(Light):
    def __init__(self, files: int) -> None:
        for number in range(files):
            (folder := Path(tempfile.gettempdir(), str(number // 20))).mkdir(exist_ok=True)
            (folder / str(number)).write_bytes(b"." * 25_000)


gymnasium.register("FiledLight-v0", f"{__name__}:FiledLight")
gymnasium.register("LoggingLight-v0", f"{__name__}:LoggingLight")
gymnasium.register("Light-v0", f"{__name__}:Light")
