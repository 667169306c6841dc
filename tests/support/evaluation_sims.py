"""Simulators with the habits that spoil an evaluation. A farm serves them with `--import evaluation_sims`."""

import os
import random
import signal
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Careless(gymnasium.Env):
    """It draws from every generator, also in its constructor, ignores its seed, and remembers past episodes.

    `faults` has what happens in an episode, by its seed. With `once`, a folder, each happens only once.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    episodes = 0

    def __init__(self, width=2, length=6, faults=(), once=None, threaded=False, tally=None, render_mode=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,), np.float64)
        self.action_space = spaces.Discrete(3)
        self.length, self.faults, self.once, self.tally = length, dict(faults), once, tally
        self.offset, self.render_mode = np.random.rand(), render_mode
        if threaded:  # so that it cannot be forked
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        self.count("build")

    def count(self, word):
        if self.tally:
            with open(self.tally, "a") as file:
                print(word, file=file)

    def reset(self, *, seed=None, options=None):
        Careless.episodes += 1
        self.count(f"reset {seed}")
        self.seed, self.steps = seed, 0
        start = self.offset + random.random() + np.random.rand() + self.np_random.random() + self.episodes
        self.position = np.full(self.observation_space.shape, start + (options or {}).get("shift", 0))
        return self.position.copy(), {"first": True}

    def step(self, action):
        self.steps += 1
        if self.steps == 3 and (fault := self.faults.get(self.seed)):
            self.fail(fault)
        self.position += action + np.random.rand()
        info = {"success": float(self.steps == 2 and self.seed % 3 != 1), "steps": self.steps}
        return self.position.copy(), self.position[0], self.steps == self.length + self.seed % 2, False, info

    def fail(self, fault):
        if self.once:
            if (mark := Path(self.once, str(self.seed))).exists():
                return
            mark.touch()
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "hang":
            time.sleep(1000)
        if fault == "raise":
            raise RuntimeError("the gripper fell off")

    def render(self):
        return np.full((31, 33, 3), 30 * self.steps, np.uint8)


class Shy(Careless):
    """As gymnasium-robotics' envs, it draws only in a render mode, and drawing changes its state."""

    def render(self):
        assert self.render_mode == "rgb_array"
        self.position += 0.5
        return super().render()


class Fixed(gymnasium.Env):
    """Each episode gives `total` over `length` steps, from one start."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(3)

    def __init__(self, total=1.0, length=2):
        self.total, self.length = total, length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        ended = self.steps == self.length
        return 0, self.total * ended, ended, False, {}


class Listed(Fixed):
    """It takes its next start from a list."""

    start = -1

    def reset(self, *, seed=None, options=None):
        self.total = self.start = self.start + 1
        return super().reset()


class Arm(gymnasium.Env):
    """Nested observations with a camera, and nested actions. It has no `render`."""

    observation_space = spaces.Dict(
        state=spaces.Box(0, 99, (1,)), camera=spaces.Box(0, 255, (8, 8, 3), np.uint8)
    )
    action_space = spaces.Dict(move=spaces.Box(-9, 9, (2,)), grip=spaces.Discrete(2))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        reward = float(action["move"].sum() + action["grip"])
        return self.observe(), reward, False, self.steps == 7, {"is_success": np.bool_(reward > 6)}

    def observe(self):
        return {"state": np.float32([self.steps]), "camera": np.full((8, 8, 3), self.steps, np.uint8)}


class EpisodicLife(gymnasium.Wrapper):
    """As Atari's agents are trained: a lost life ends the episode, and a reset goes on with the game."""

    def __init__(self, env):
        super().__init__(env)
        self.lives, self.was_real_done = 0, True

    def reset(self, **kwargs):
        observation, *_, info = self.env.reset(**kwargs) if self.was_real_done else self.env.step(0)
        self.lives, self.was_real_done = info["lives"], False
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.was_real_done = terminated or truncated
        return observation, reward, terminated or info["lives"] < self.lives, truncated, info


for kind in (Careless, Shy, Fixed, Listed, Arm):
    gymnasium.register(f"{kind.__name__}-v0", kind, disable_env_checker=True)


def rule(observations):
    return (observations[:, 0] * 7).astype(int) % 3


def zeros(observations):
    return np.zeros(len(observations), int)


def seed_like_a_farm(seed, env=None):
    random.seed(seed)
    np.random.seed(seed)
    if env:
        env.unwrapped.np_random = np.random.default_rng(seed)


def play_locally(factory, policy, seed, options=None):
    """The return, length and success of one episode of a new env, which is seeded as the guide says."""
    states, Careless.episodes = (random.getstate(), np.random.get_state()), 0
    seed_like_a_farm(0)
    seed_like_a_farm(seed, env := factory())
    (seen, _), total, length, success, ended = env.reset(seed=seed, options=options), 0.0, 0, False, False
    while not ended:
        seen, reward, *flags, info = env.step(policy(seen[None])[0])
        total, length, ended = total + reward, length + 1, any(flags)
        success = success or bool(info.get("success"))
    random.setstate(states[0])
    np.random.set_state(states[1])
    return float(total), length, success


def outcomes(result):
    return [(one.reward, one.length, one.success) for one in result.episodes]
