"""What runs on the farm. Its arithmetic is elementwise, so that no result depends on the size of a batch."""

import functools
import os
import sqlite3
import subprocess
import tempfile

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """A random walk in episodes of uneven length. `state` and `force_mag` are named as in CartPole."""

    def __init__(self, remembers=False, width=4, render_mode=None):
        self.observation_space = spaces.Box(-np.inf, np.inf, (width,), np.float32)
        self.action_space = spaces.Discrete(2)
        self.remembers, self.force_mag, self.state, self.memory = remembers, 10.0, None, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.memory = self.memory if self.remembers and seed is None else 0.0
        self.state, self.left = self.np_random.normal(size=2), int(self.np_random.integers(3, 24))
        return self.observe(), {"length": self.left}

    def step(self, action):
        self.push(self.force_mag * (int(action) - 0.5) + self.np_random.normal())
        self.left -= 1
        ended, info = self.left <= 0, {"left": self.left} if self.left % 3 else {}
        return self.observe(), float(self.state[0]), ended and bool(action), ended and not action, info

    def move(self, action):
        return self.step(action)

    def push(self, distance):
        self.state = np.array([self.state[0] + distance, self.state[0]])
        self.memory += distance
        return self.state

    def observe(self):
        observation = np.zeros(self.observation_space.shape, np.float32)
        observation[:3] = *self.state, self.memory
        observation[-1 - self.left * 997 % (len(observation) - 3)] = self.left
        return observation


class HelpedWalk(Walk):
    """On a farm each result needs a word from the worker's helper process."""

    def observe(self):
        if "FARM_SLOT" in os.environ:
            _helper().stdin.write(b".")
            assert _helper().stdout.read(1)
        return super().observe()


class LoggedWalk(Walk):
    """On a farm it writes down each position that it shows."""

    def observe(self):
        self.line = f"{self.state[0]!r}\n"
        if "FARM_SLOT" in os.environ:
            with open("walk.log", "a") as file:
                file.write(self.line)
        return super().observe()


class FiledWalk(Walk):
    """On a farm what it remembers lies in its temporary folder, as the sum of a database's rows."""

    def __init__(self):
        self.folder = self.database = None
        if "FARM_SLOT" in os.environ:
            self.folder = tempfile.TemporaryDirectory()
            self.database = sqlite3.connect(f"{self.folder.name}/memory", isolation_level=None)
            self.database.executescript("pragma synchronous=off; create table pushes (distance)")
        super().__init__(remembers=True)

    def reset(self, *, seed=None, options=None):
        if self.database and seed is not None:
            self.database.execute("delete from pushes")
        return super().reset(seed=seed)

    def push(self, distance):
        if self.database:
            self.database.execute("insert into pushes values (?)", [float(distance)])
        return super().push(distance)

    def observe(self):
        if self.database:
            self.memory = 0.0
            for (distance,) in self.database.execute("select * from pushes"):
                self.memory += distance
        return super().observe()

    def close(self):
        if self.database:
            self.database.close()
            self.folder.cleanup()


@functools.cache
def _helper():
    return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


class Explored(Walk):
    """Its infos have an action mask. A steered one takes any number from 0 to 1."""

    def __init__(self, steered=False, render_mode=None):
        super().__init__()
        if steered:
            self.action_space = spaces.Box(0, 1, (), np.float64)

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        return observation, info | self.mask()

    def step(self, action):
        self.push(float(action))
        *step, info = super().step(action)
        return *step, info | self.mask()

    def mask(self):
        return {"action_mask": np.array([self.left % 4 != 0, self.left % 4 != 1])}


gymnasium.register("Wander-v0", Walk)
gymnasium.register("Explored-v0", Explored)
gymnasium.register("Filed-v0", FiledWalk)
gymnasium.register("Helped-v0", HelpedWalk)
gymnasium.register("Logged-v0", LoggedWalk)


class Tools:
    """A walk with no `step`."""

    def __init__(self, **kwargs):
        self.unwrapped = Walk(**kwargs)

    def reset(self, seed=None):
        return self.unwrapped.reset(seed=seed)

    def move(self, action):
        return self.unwrapped.move(action)

    def push(self, distance):
        return self.unwrapped.push(distance)


class NestedWalk(Walk):
    """Its observations, actions and infos are trees."""

    def __init__(self, render_mode=None):
        super().__init__()
        more = spaces.Tuple([spaces.Discrete(24), spaces.Box(0, 255, (20_000,), np.uint8)])
        self.observation_space = spaces.Dict(more=more, walk=spaces.Box(-np.inf, np.inf, (3,), np.float32))
        self.action_space = spaces.Dict(push=spaces.Discrete(2), tilt=spaces.Tuple([spaces.Box(0, 1, (2,))]))

    def step(self, action):
        self.push(float(action["tilt"][0][1]))
        *step, info = super().step(action["push"])
        return *step, info | {"parts": {"ahead": self.state[0] > 0, "state": self.state}}

    def observe(self):
        picture = np.zeros(20_000, np.uint8)
        picture[self.left * 797] = self.left
        return {"more": (self.left, picture), "walk": np.array([*self.state, self.memory], np.float32)}


def nested_actions(pushes):
    """For one env or for many."""
    return {"push": pushes, "tilt": (np.multiply.outer(pushes, [0.5, 0.25]).astype(np.float32),)}


def on_leaves(function, *trees):
    if isinstance(first := trees[0], dict):
        return {key: on_leaves(function, *(tree[key] for tree in trees)) for key in first}
    if isinstance(first, tuple):
        return tuple(on_leaves(function, *members) for members in zip(*trees, strict=True))
    return function(*trees)


def stacked(trees):
    return on_leaves(lambda *leaves: np.array(leaves), *trees)


def row_of(tree, index):
    return on_leaves(lambda leaf: leaf[index], tree)


gymnasium.register("NestedWander-v0", NestedWalk)


def make_game():
    from pettingzoo import ParallelEnv

    class Game(ParallelEnv):
        """Two agents steer one walk."""

        def __init__(self):
            self.metadata, self.render_mode = {"name": "game"}, None
            self.possible_agents, self.agents, self.walk, self.position = ["left", "right"], [], Walk(), None

        def observation_space(self, agent):
            return self.walk.observation_space

        def action_space(self, agent):
            return self.walk.action_space

        def reset(self, seed=None, options=None):
            self.agents = list(self.possible_agents)
            return self.for_all(self.walk.reset(seed=seed))

        def step(self, actions):
            step = self.walk.step(actions["left"] ^ actions["right"])
            self.agents = [] if step[2] or step[3] else self.agents
            return self.for_all(step)

        def for_all(self, values):
            self.position = self.walk.state
            return tuple(dict.fromkeys(self.possible_agents, value) for value in values)

    return Game()


def shove(env, distance):
    """For `apply`."""
    env.unwrapped.state = np.asarray(env.unwrapped.state) + distance
    return env.unwrapped.state


LOGITS = np.array([0.0, 0.4])


def play(weights, sampled, observations, state=None):
    """The policy. Its logits are constant, so that the twin can look up its draws. `value` has the rest."""
    nested = isinstance(observations, dict)
    observations = observations["walk"] if nested else observations
    value = observations[:, 0] * weights[0] + observations[:, 1] * weights[1]
    value = value if state is None else value + 0.5 * state
    first = np.tile(LOGITS, (len(value), 1)) if sampled else (value > 0).astype(np.int64)
    outputs = (nested_actions(first), {"value": value}) if nested else (first, value)
    return outputs if state is None else (*outputs, value)


def constant(steered, observations):
    count = len(observations)
    return (np.full(count, 0.3), np.array(-0.5)) if steered else (np.tile(LOGITS, (count, 1)),)


class Endless(Walk):
    def step(self, action):
        return self.observe(), 0.0, False, False, {}
