"""PPO in torch. The farm runs the actor and steps the envs, and this process only learns.

python examples/ppo.py [ADDRESS] [--env ID] [--steps N] [--plot FILE]

It suits envs whose observations are a vector, with Discrete or Box actions. Both ends need the `onnx` extra.
"""

import argparse
import contextlib
import functools

import gymnasium
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import farm
import farm_client

ENVS, STEPS = 16, 128  # of one rollout
EPOCHS, MINIBATCHES, LEARNING_RATE = 10, 8, 1e-3
GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
REWARD_SCALE = 0.1  # keeps the critic's targets small


def mlp(inputs, outputs, last_gain):
    layers = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class CategoricalActor(nn.Module):
    distribution = "categorical"

    def __init__(self, inputs, choices):
        super().__init__()
        self.logits = mlp(inputs, choices, 0.01)

    def forward(self, observations):
        return self.logits(observations)

    def log_prob(self, observations, actions):
        return torch.distributions.Categorical(logits=self(observations)).log_prob(actions)


class NormalActor(nn.Module):
    distribution = "normal"

    def __init__(self, inputs, outputs):
        super().__init__()
        self.mean, self.log_std = mlp(inputs, outputs, 0.01), nn.Parameter(torch.full((outputs,), -1.0))

    def forward(self, observations):
        return self.mean(observations), self.log_std

    def log_prob(self, observations, actions):
        mean, log_std = self(observations)
        return torch.distributions.Normal(mean, log_std.exp()).log_prob(actions).sum(-1)


def make_actor(envs):
    (inputs,), actions = envs.single_observation_space.shape, envs.single_action_space
    if isinstance(actions, gymnasium.spaces.Discrete):
        return CategoricalActor(inputs, int(actions.n))
    return NormalActor(inputs, *actions.shape)


def advantages_of(rewards, values, terminated, truncated):
    """Generalised advantage estimation. `values` has one more row than the others, for what follows them.

    Under Gymnasium's default autoreset, the observation after an episode's last step is its final one. So a
    truncated episode bootstraps from the next value like any other step, and only a terminated one does not.
    """
    errors = rewards + GAMMA * values[1:] * ~terminated - values[:-1]
    advantages, later = np.zeros_like(errors), 0.0
    for step in reversed(range(len(errors))):
        advantages[step] = later = errors[step] + GAMMA * LAMBDA * later * ~(terminated | truncated)[step]
    return advantages


def update(actor, critic, optimizer, rollout, real):
    """Learns from the steps that `real` marks."""
    seen = torch.tensor(np.concatenate([rollout.observations, [rollout.next_observations]])).float()
    with torch.no_grad():
        values = critic(seen)[..., 0].numpy()
    advantages = advantages_of(REWARD_SCALE * rollout.rewards, values, rollout.terminated, rollout.truncated)
    observations, actions = seen[:-1][real], torch.tensor(rollout.actions[real])
    old_log_probs = torch.tensor(rollout.extras["log_prob"][real])
    targets = torch.tensor((advantages + values[:-1])[real]).float()
    advantages = torch.tensor(advantages[real]).float()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    for _ in range(EPOCHS):
        for rows in torch.randperm(len(actions)).chunk(MINIBATCHES):
            ratio = (actor.log_prob(observations[rows], actions[rows]) - old_log_probs[rows]).exp()
            gain = torch.min(ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows])
            value_error = critic(observations[rows])[:, 0] - targets[rows]
            optimizer.zero_grad()
            (0.5 * value_error.square() - gain).mean().backward()
            nn.utils.clip_grad_norm_(actor.parameters(), 0.5)
            optimizer.step()


def train(actor, collect, inputs, total_steps):
    """`collect()` gives the next rollout. Returns the step at which each episode ended, and its return."""
    critic = mlp(inputs, 1, 1.0)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], eps=1e-5, fused=True)
    episodes, returns, had_ended = [], np.zeros(ENVS), np.zeros(ENVS, bool)
    for done in range(0, total_steps, ENVS * STEPS):
        rollout = collect()
        ended = rollout.terminated | rollout.truncated
        # The step after an episode's end only resets the env, and ignores its action.
        real, had_ended = ~np.concatenate([[had_ended], ended[:-1]]), ended[-1]
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done / total_steps)
        update(actor, critic, optimizer, rollout, real)

        for step in range(STEPS):
            returns += rollout.rewards[step]
            episodes += [(done + ENVS * (step + 1), total) for total in returns[ended[step]]]
            returns[ended[step]] = 0
    return episodes


def plot(episodes, title, path):
    ends, returns = np.reshape(episodes, (-1, 2)).T
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(ends, returns, ".", markersize=3, color="#9aa4b2", label="episode")
    means = [returns[max(0, end - 19) : end + 1].mean() for end in range(len(returns))]
    axes.plot(ends, means, color="#1f6feb", label="mean of the last 20")
    axes.set(title=title, xlabel="steps", ylabel="return")
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("address", nargs="?", help="default: an embedded farm")
    parser.add_argument("--env", default="CartPole-v1", metavar="ID")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="learning_curve.png", metavar="FILE")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # more only slow so small a network down

    with contextlib.ExitStack() as stack:
        address = args.address or stack.enter_context(farm.local()).address
        envs = stack.enter_context(farm_client.make_vec(args.env, ENVS, address))
        observations, _ = envs.reset(seed=args.seed)
        actor = make_actor(envs)
        # Exported once. Each rollout takes the weights that the actor has by then.
        policy = farm_client.Policy.from_torch(actor, observations, actor.distribution)
        collect = functools.partial(envs.rollout, policy, STEPS)
        episodes = train(actor, collect, observations.shape[1], args.steps)
        returns = farm_client.evaluate(envs, policy, seeds=range(10_000, 10_032)).returns

    plot(episodes, args.env, args.plot)
    print(f"Mean return {returns.mean():.1f} over {len(returns)} new episodes. The curve is in {args.plot}.")


if __name__ == "__main__":
    main()
