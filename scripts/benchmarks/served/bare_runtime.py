"""Steps envs in a runtime with nothing of ours: `python bare_runtime.py NAME COUNT`.

For each number of seconds on its standard input, it prints the steps a second that it has taken in them.
"""

import itertools
import sys
import time

import numpy as np

SAFETY = "SafetyPointGoal1Gymnasium-v0"
LIFT = {
    "env_name": "Lift", "robots": "Panda", "has_offscreen_renderer": False, "use_camera_obs": False,
    "ignore_done": True,
}  # fmt: skip


def make(name):
    """The env, and the size of its actions."""
    if name == "robosuite":
        env = __import__("robosuite").make(**LIFT)
        return env, env.action_dim
    __import__("safety_gymnasium")
    env = __import__("gymnasium").make(SAFETY)
    return env, env.action_space.shape[0]


def main():
    envs, sizes = zip(*[make(sys.argv[1]) for _ in range(int(sys.argv[2]))])
    for env in envs:
        env.reset()
    turns = zip(itertools.cycle(envs), itertools.cycle(np.random.uniform(-1, 1, (257, sizes[0]))))
    for line in sys.stdin:
        steps, start = 0, time.perf_counter()
        while time.perf_counter() - start < float(line):
            env, action = next(turns)
            if any(env.step(action)[2:-1]):
                env.reset()
            steps += 1
        print("\nrate", steps / (time.perf_counter() - start), flush=True)


if __name__ == "__main__":
    main()
