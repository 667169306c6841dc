"""A simulator whose observations, actions and infos are trees."""

import os
from collections import OrderedDict

import gymnasium
import numpy as np
from gymnasium import spaces


class Robot(gymnasium.Env):
    """It draws into the same buffer at every step, and its keys are not in its spaces' order."""

    def __init__(self, side=2, text=False):
        arm = spaces.Tuple([spaces.MultiBinary(3), spaces.Box(-9, 9, (3,), np.float64), spaces.Discrete(4)])
        self.observation_space = spaces.Dict(camera=spaces.Box(0, 255, (side, side, 3), np.uint8), arm=arm)
        self.action_space = spaces.Dict(move=spaces.Box(-1, 1, (3,)), grip=spaces.Tuple([spaces.Discrete(4)]))
        self.camera, self.text = np.zeros((side, side, 3), np.uint8), text

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.joints, self.left = np.zeros(3), int(self.np_random.integers(6, 9))
        return self.observe(0), {}

    def step(self, action):
        self.joints, self.left = self.joints + action["move"], self.left - 1
        info = {
            "is_success": self.joints[0] > 0,
            "costs": {"force": action["move"][0], "left": self.left},
            "goal": -self.joints,
        }
        info |= {"task": "lift"} if self.text else {}
        return self.observe(action["grip"][0]), self.joints[1], not self.left, False, info

    def observe(self, grip):
        self.camera[:] = self.np_random.integers(256, size=self.camera.shape, dtype=np.uint8)
        arm = (self.joints > 0).astype(np.int8), self.joints, grip
        return OrderedDict(camera=self.camera, arm=arm)

    def pid(self):
        return os.getpid()


def first_of_each(observations):
    """A policy."""
    pixels = observations["camera"][:, 0, 0]
    return {"move": (pixels / 256).astype(np.float32), "grip": (pixels[:, 0].astype(np.int64) % 4,)}
