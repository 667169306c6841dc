"""The env that the compliance tests play. A farm imports this module, and a test builds its local twin."""

import os

import gymnasium
import numpy as np
from compliance.examples import EXAMPLES, fingerprint
from gymnasium import spaces

# One of each kind of number that a flat step has a code for.
NUMBERS = {
    "?": True, "i": -3, "d": 0.1, "B": np.True_, "I": np.int64(4), "D": np.float64(0.2), "F": np.float32(0.3),
}  # fmt: skip


class Even(gymnasium.Space):
    def sample(self, mask=None, probability=None):
        return 2 * int(self.np_random.integers(1000))

    def contains(self, x):
        return x % 2 == 0


class Probe(gymnasium.Env):
    """A seeded walk. It observes how many steps it has ever taken, so none can repeat unseen."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, length=4, info=None, actions="discrete", render_mode=None, nonce=None):
        kinds = {"discrete": spaces.Discrete(3), "box": spaces.Box(-9, 9, (2, 3)), "custom": Even()}
        self.action_space, self.render_mode = kinds[actions], render_mode
        self.length, self.info, self.total, self.drift = length, info or {}, 0, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.position = 0, self.np_random.normal() + (options or {}).get("start", 0)
        return np.array([self.position, self.total]), {}

    def step(self, action):
        if np.array_equal(action, -1):
            raise ValueError("no such action")
        self.time, self.total = self.time + 1, self.total + 1
        weighted = np.ravel(action) @ np.arange(1, np.size(action) + 1)  # so that the order matters
        self.position += self.np_random.normal() + float(weighted) + self.drift
        info = {"handle": object()} if self.info == "opaque" else dict(self.info)
        return np.array([self.position, self.total]), self.position, self.time == self.length, False, info

    def echo(self, *args, **kwargs):
        return args, kwargs

    def example(self, name):
        return EXAMPLES[name][0]

    def fingerprint(self, value):
        return fingerprint(value)

    def die(self):
        os.write(2, b"last words\n")
        os._exit(3)


gymnasium.register(
    "ComplianceProbe-v0",
    entry_point=f"{__name__}:Probe",
    vector_entry_point="gymnasium.envs.classic_control.cartpole:CartPoleVectorEnv",
    reward_threshold=5.0,
    disable_env_checker=True,
)
