"""Plays Lunar Lander by looking ahead: it tries plans in the env itself, and goes back with `restore`.

pip install 'gymnasium[box2d]'
python examples/planner.py [ADDRESS]
"""

import argparse
import copy

import gymnasium
import numpy as np

import farm
import farm_client

ENV = "LunarLander-v3"
HOLD = 8  # a plan keeps each action for this many steps
DEPTH = 6  # and has this many actions


def play(env, actions):
    """Their return, and whether the episode is over."""
    total = 0.0
    for action in actions:
        _, reward, terminated, truncated, _ = env.step(int(action))
        total += reward
        if terminated or truncated:
            return total, True
    return total, False


def improve(env, plan, random, tries):
    """The best of `plan` and some variations of it. The env is left as it was."""
    plans, returns = [plan], []
    for _ in range(tries):
        plans.append(np.where(random.random(DEPTH) < 0.4, random.integers(4, size=DEPTH), plan))
    with env.snapshot() as snapshot:
        for one in plans:
            returns.append(play(env, one.repeat(HOLD))[0])
            env.restore(snapshot)
    return plans[np.argmax(returns)]


def planned_return(env, seed, tries, steps):
    random, total, plan = np.random.default_rng(seed), 0.0, np.zeros(DEPTH, int)
    env.reset(seed=seed)
    for _ in range(steps // HOLD):
        plan = improve(env, plan, random, tries)
        gained, over = play(env, [plan[0]] * HOLD)
        total, plan = total + gained, np.append(plan[1:], plan[-1])
        if over:
            break
    return total


def random_return(env, seed, steps):
    env.reset(seed=seed)
    return play(env, np.random.default_rng(seed).integers(4, size=steps))[0]


def try_deepcopy(env):
    """Says whether a copy that is made in mid-episode goes on as the original does."""
    env.reset(seed=0)
    play(env, [2] * 10)
    with copy.deepcopy(env) as twin:
        try:
            return "the same" if play(twin, [1] * 10) == play(env, [1] * 10) else "different"
        except AssertionError:  # Box2D's world has not been copied, so the twin has no lander
            return "broken"


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("address", nargs="?", help="default: an embedded farm")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--tries", type=int, default=8, help="new plans before each action")
parser.add_argument("--steps", type=int, default=300, help="the most in an episode")
args = parser.parse_args()

with farm_client.make(ENV, args.address or farm.local().address) as env:
    print("A deepcopy of the local env is", try_deepcopy(gymnasium.make(ENV)))
    print("A deepcopy of the farm's env is", try_deepcopy(env))
    returns = [random_return(env, seed, args.steps) for seed in range(20)]
    print(f"Random play: {np.mean(returns):.0f} on average, and {max(returns):.0f} at best, in 20 episodes")
    print(f"The planner: {planned_return(env, args.seed, args.tries, args.steps):.0f}")
