"""Agents of Stable-Baselines3 and in CleanRL's style, which go on training between their rollouts."""

import gymnasium
import numpy as np
import pytest

from farm_client import Policy
from policy_tools import assert_close

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.slow


class Deterministic(nn.Module):
    """What `predict` does behind a `VecNormalize`, whose statistics are numpy's."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, observations):
        env = self.model.get_vec_normalize_env()
        mean, std = (
            torch.as_tensor(one).float() for one in (env.obs_rms.mean, np.sqrt(env.obs_rms.var + env.epsilon))
        )
        return self.model.policy(
            ((observations - mean) / std).clamp(-env.clip_obs, env.clip_obs), deterministic=True
        )


@pytest.mark.parametrize(
    ("algorithm", "env_id", "settings"),
    [
        ("PPO", "CartPole-v1", {"n_steps": 64, "n_epochs": 2}),
        ("PPO", "Pendulum-v1", {"n_steps": 64, "n_epochs": 2, "use_sde": True}),
        ("SAC", "Pendulum-v1", {"learning_starts": 50, "batch_size": 16}),
        ("DQN", "CartPole-v1", {"learning_starts": 10}),
    ],
)
def test_an_sb3_policy_acts_as_its_algorithm_does_now(
    make_vec, algorithm, env_id, settings, tmp_path, monkeypatch
):
    sb3 = pytest.importorskip("stable_baselines3")
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))
    local = sb3.common.vec_env.VecNormalize(sb3.common.vec_env.DummyVecEnv([lambda: gymnasium.make(env_id)]))
    model = getattr(sb3, algorithm)("MlpPolicy", local, learning_rate=0.01, seed=0, device="cpu", **settings)
    envs, module = make_vec(env_id, 3, envs_per_worker=2), Deterministic(model.learn(64))
    policy, recipes = Policy.from_torch(module, envs.reset(seed=0)[0]), []
    for _ in range(3):
        training, rollout = model.policy.training, envs.rollout(policy, 40)
        assert model.policy.training == training
        seen = local.normalize_obs(np.concatenate(rollout.observations))
        expected = model.policy(torch.tensor(seen), deterministic=True)
        each = rollout.actions, *rollout.extras.values()
        for actual, own in zip(each, expected if algorithm == "PPO" else [expected], strict=True):
            assert_close(np.concatenate(actual), own)
        recipes.append(policy.pack()[0])
        model.learn(16, reset_num_timesteps=False)
    assert len({one.model for one in recipes}) == 1 and len({one.weights for one in recipes}) == 3


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        self.actor_mean = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))
        self.actor_logstd = nn.Parameter(torch.zeros(1, 1))

    def get_action_and_value(self, x, action=None):
        mean = self.actor_mean(x)
        probs = torch.distributions.Normal(mean, self.actor_logstd.expand_as(mean).exp())
        if action is None:
            action = probs.sample()
        return action, probs.log_prob(action).sum(1), probs.entropy().sum(1), self.critic(x)


def test_a_cleanrl_agent_behind_a_closure_gives_a_first_ratio_of_one(make_vec):
    torch.manual_seed(0)
    agent, envs = Agent(), make_vec("Pendulum-v1", 3, envs_per_worker=2)

    class Actor(nn.Module):
        def forward(self, x):
            x = torch.Tensor(x).to("cpu")
            _, _, entropy, value = agent.get_action_and_value(x)
            return agent.actor_mean(x), agent.actor_logstd, {"entropy": entropy, "value": value}

    policy = Policy.from_torch(Actor(), envs.reset(seed=0)[0], "normal")
    optimizer = torch.optim.Adam(agent.parameters(), 0.05)
    for _ in range(3):
        generator, rollout = torch.get_rng_state(), envs.rollout(policy, 40)
        assert torch.equal(torch.get_rng_state(), generator)
        seen, actions = (torch.tensor(np.concatenate(one)) for one in (rollout.observations, rollout.actions))
        _, *outputs = agent.get_action_and_value(seen, actions)
        for name, expected in zip(("log_prob", "entropy", "value"), outputs, strict=True):
            assert_close(np.concatenate(rollout.extras[name]), expected)
        optimizer.zero_grad()
        sum(output.square().mean() for output in outputs).backward()
        optimizer.step()
