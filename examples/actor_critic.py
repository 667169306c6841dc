"""An actor-critic in plain numpy that solves CartPole, learning while `farm_client.collect` steps the envs.

python examples/actor_critic.py [ADDRESS] [--steps N] [--plot FILE]
"""

import argparse
import contextlib
import copy
import functools
import itertools

import numpy as np
from matplotlib.figure import Figure

import farm
import farm_client

ENVS, N_STEPS, GAMMA, ENTROPY = 16, 16, 0.99, 0.003
SOLVED = 475  # the mean return of 100 episodes in a row
SCALE = np.array([1.0, 1.0, 0.1, 1.0])  # the pole's angle is small, and matters most


class Net:
    """One hidden layer, trained with Adam."""

    def __init__(self, rng, outputs, rate):
        self.weights = [rng.normal(0, 0.5, (4, 64)), np.zeros(64), np.zeros((64, outputs)), np.zeros(outputs)]
        self.moments = [np.zeros((2, *weight.shape)) for weight in self.weights]
        self.rate, self.updates = rate, 0

    def hidden(self, observations):
        return np.tanh(observations / SCALE @ self.weights[0] + self.weights[1])

    def __call__(self, observations):
        return self.hidden(observations) @ self.weights[2] + self.weights[3]

    def ascend(self, observations, slope):
        """One step uphill, given the objective's slope at each output."""
        hidden = self.hidden(observations)
        inner = slope @ self.weights[2].T * (1 - hidden**2)
        gradients = (observations / SCALE).T @ inner, inner.sum(0), hidden.T @ slope, slope.sum(0)
        self.updates += 1
        rate = self.rate * np.sqrt(1 - 0.999**self.updates) / (1 - 0.9**self.updates)
        for weight, (mean, square), gradient in zip(self.weights, self.moments, gradients, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            weight += rate * mean / (np.sqrt(square) + 1e-8)


def chance_of_right(actor, observations):
    return 1 / (1 + np.exp(-actor(observations)[:, 0]))


def act(actor, rng, observations):
    right = chance_of_right(actor, observations)
    actions = (rng.random(len(right)) < right).astype(np.int64)
    return actions, {"chance": np.where(actions, right, 1 - right)}


def learn(actor, critic, batch):
    """V-trace: a step counts for less if the actor has since come to like its action less."""
    observations = np.concatenate([segment.observations for segment in batch])
    actions = np.concatenate([segment.actions for segment in batch])
    chances = np.concatenate([segment.extras["chance"] for segment in batch])
    right, values = chance_of_right(actor, observations), critic(observations)[:, 0]
    trust = np.minimum(1, np.where(actions, right, 1 - right) / chances)
    advantages, row = np.zeros(len(actions)), len(actions)
    for segment in reversed(batch):
        # A time limit ends an episode too, but only a fall means that nothing more was to come.
        target = 0.0 if segment.terminated else critic(segment.next_observation)[0]
        for reward in segment.rewards[::-1] * (1 - GAMMA):  # so that values lie between 0 and 1
            row -= 1
            advantages[row] = trust[row] * (reward + GAMMA * target - values[row])
            target = values[row] + advantages[row]
    critic.ascend(observations, advantages[:, None])
    more_entropy = -actor(observations)[:, 0] * right * (1 - right)
    actor.ascend(observations, (advantages * (actions - right) + ENTROPY * more_entropy)[:, None])


def train(envs, max_steps, seed):
    """The step at which each episode ended, and its return."""
    rng = np.random.default_rng(seed)
    actor, critic = Net(rng, 1, rate=0.002), Net(rng, 1, rate=0.002)

    def policy():  # on a copy, since the collector's thread acts while this one learns
        return functools.partial(act, copy.deepcopy(actor), rng)

    steps, ends, returns, so_far = 0, [], [], np.zeros(ENVS)
    with farm_client.collect(envs, policy(), N_STEPS, seed=seed, max_queued=ENVS) as segments:
        while steps < max_steps and not is_solved(returns):
            batch = list(itertools.islice(segments, ENVS))
            learn(actor, critic, batch)
            segments.set_policy(policy())
            for segment in batch:
                steps += len(segment)
                so_far[segment.env_id] += segment.rewards.sum()
                if segment.terminated or segment.truncated:
                    ends.append(steps)
                    returns.append(so_far[segment.env_id])
                    so_far[segment.env_id] = 0
    return ends, returns


def is_solved(returns):
    return len(returns) >= 100 and np.mean(returns[-100:]) >= SOLVED


def plot(ends, returns, path):
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(ends, returns, ".", markersize=3, color="#9aa4b2", label="episode")
    means = [np.mean(returns[max(0, end - 99) : end + 1]) for end in range(len(returns))]
    axes.plot(ends, means, color="#1f6feb", label="mean of the last 100")
    axes.axhline(SOLVED, color="black", linestyle=":", label="solved")
    axes.set(title="CartPole-v1", xlabel="steps", ylabel="return")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("address", nargs="?", help="default: an embedded farm")
    parser.add_argument("--steps", type=int, default=1_000_000, help="give up after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="learning_curve.png", metavar="FILE")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        address = args.address or stack.enter_context(farm.local()).address
        envs = stack.enter_context(farm_client.make_vec("CartPole-v1", ENVS, address))
        ends, returns = train(envs, args.steps, args.seed)
    if not returns:
        parser.error("no episode ended; raise --steps")
    plot(ends, returns, args.plot)
    verdict = "Solved" if is_solved(returns) else "Not solved"
    print(f"{verdict} after {ends[-1]:,} steps: mean return {np.mean(returns[-100:]):.1f}. See {args.plot}.")


if __name__ == "__main__":
    main()
