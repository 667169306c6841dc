"""Envs for learners, in any pair of spaces."""

import gymnasium
import numpy as np
from gymnasium import spaces

OBSERVATIONS = {
    "vector": lambda: spaces.Box(-3, 50, (3,), np.float64),
    "image": lambda: spaces.Box(0, 255, (36, 36, 3), np.uint8),
    "dict": lambda: spaces.Dict(
        camera=OBSERVATIONS["image"](), joints=OBSERVATIONS["vector"](), gear=spaces.Discrete(3)
    ),
    "counts": lambda: spaces.MultiDiscrete([3, 4]),
    "goal": lambda: spaces.Dict(
        {key: OBSERVATIONS["vector"]() for key in ("observation", "achieved_goal", "desired_goal")}
    ),
}
ACTIONS = {
    "box": lambda: spaces.Box(np.float32([-0.5, 1]), np.float32([0.5, 4])),
    "discrete": lambda: spaces.Discrete(4),
    "multi": lambda: spaces.MultiDiscrete([2, 3]),
    "binary": lambda: spaces.MultiBinary(3),
}


class Course(gymnasium.Env):
    """Short episodes that end both ways. It refuses an action outside its space, and its mask changes."""

    def __init__(self, observations="vector", actions="box"):
        self.observation_space, self.action_space = OBSERVATIONS[observations](), ACTIONS[actions]()
        self.bonus, self.steps = 0.0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        if seed is not None:  # a farm may reuse the env
            self.bonus, self.steps = 0.0, 0
        return self._observe(), {"action_mask": self._mask()}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action).astype(self.action_space.dtype)), action
        self.age, self.steps = self.age + 1, self.steps + 1
        fell = bool(self.np_random.random() < 0.08)
        mask = np.zeros(4, np.int8) if fell else self._mask()
        info = {"steps": self.steps, "is_success": not fell, "action_mask": mask}
        return self._observe(), float(np.sum(action)) + self.bonus, fell, self.age == 9, info

    def set_bonus(self, bonus):
        self.bonus = float(bonus)

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).mean(-1)

    def _mask(self):
        return (self.np_random.permutation(4) < 2).astype(np.int8)

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()


gymnasium.register("Course-v0", Course)
