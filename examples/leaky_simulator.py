"""Serves a simulator that leaks, is slow to start, speaks the old API and has an extra argument in `step`.

    python examples/leaky_simulator.py

Or, on a box, from the folder of this file, and then with its address:

    farm serve --env Runner=leaky_simulator:Runner --reuse --recycle-resets 50 --recycle-steps 10000
    python examples/leaky_simulator.py ADDRESS
"""

import argparse
import os
import time

import numpy as np
from gymnasium import spaces

import farm
import farm_client

LEAKED = []


class Simulator:
    """Stands for code that you cannot change."""

    def __init__(self):
        time.sleep(0.5)  # loads a model
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Box(-1, 1, (1,))
        self.seed()

    def seed(self, seed=None):
        self.np_random = np.random.RandomState(seed)

    def reset(self):
        self.state, self.time = np.array([0.0, self.np_random.uniform(-0.1, 0.1)]), 0
        return self.state.copy()

    def step(self, action, substeps):
        LEAKED.append(os.urandom(10_000))
        for _ in range(substeps):
            self.state += 0.01 * np.array([self.state[1], action[0]])
        self.time += substeps
        return self.state.copy(), self.state[1], self.time >= 200, {"pid": os.getpid(), "leaks": len(LEAKED)}


class Runner(Simulator):
    """The extra argument becomes a part of the action, so these steps are counted like any others."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.Tuple((self.action_space, spaces.Discrete(8, start=1)))

    def step(self, action):
        return super().step(*action)


def play(address, seed):
    """A lease for one episode. With --reuse it gets a simulator that has started already."""
    with farm_client.make("Runner", address) as env:
        env.reset(seed=seed)
        total, ended = 0.0, False
        while not ended:
            _, reward, terminated, truncated, info = env.step((np.ones(1, np.float32), 4))
            total, ended = total + reward, terminated or truncated
    return total, info


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("address", nargs="?", help="default: an embedded farm")
    parser.add_argument("--episodes", type=int, default=160)
    args = parser.parse_args()
    settings = {"reuse": True, "recycle_resets": 50, "recycle_steps": 10_000}
    address = args.address or farm.local(1, envs={"Runner": "leaky_simulator:Runner"}, **settings).address
    for episode in range(args.episodes):
        total, info = play(address, seed=episode)
        print(f"episode {episode}: return {total:.1f}, process {info['pid']}, leaked {info['leaks'] * 10} kB")


if __name__ == "__main__":
    main()
