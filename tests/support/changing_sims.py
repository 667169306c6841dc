"""A game whose spaces change after it is built."""

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv


class Shifting(ParallelEnv):
    """Its agents start with one action space between them. `habit` says what it does to that."""

    metadata = {"name": "shifting"}  # noqa: RUF012
    render_mode = None

    def __init__(self, habit=None):
        self.habit, self.board, self.possible_agents = habit, np.zeros(3), ["a", "b"]
        self.seen = Discrete(1)
        self.moves = dict.fromkeys(self.possible_agents, Discrete(1000))

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves[agent]

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        if self.habit == "seeds in reset":
            self.moves["a"].seed(seed)
        elif self.habit == "rebuilds in reset":
            self.moves = {agent: Discrete(1000, seed=seed + n) for n, agent in enumerate(self.agents)}
        elif self.habit == "edits in reset":
            self.moves["a"].n -= 100
        return self.each(0), self.each({})

    def step(self, actions):
        if self.habit == "replaces in step":
            self.moves = self.each(Discrete(self.moves["a"].n - 100, seed=1))
        elif self.habit == "edits in step":
            self.moves["a"].n -= 100
        return self.each(0), self.each(0.0), self.each(False), self.each(False), self.each({})

    def each(self, value):
        return dict.fromkeys(self.agents, value)


parallel_env = Shifting
