"""RLlib collects the same on a farm as with local envs. Ray looks up outside addresses, so it is isolated."""

import importlib.util

import numpy as np
import psutil
import pytest

from harness import assert_same
from namespaces import isolated

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray"),
]


@pytest.fixture
def ray(tmp_path, monkeypatch):
    assert list(psutil.net_if_addrs()) == ["lo"], "only for isolated tests"
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    for name, value in (settings | {"HOME": str(tmp_path), "RAY_TMPDIR": "/run", "TMPDIR": "/run"}).items():
        monkeypatch.setenv(name, value)
    import ray

    ray.init(num_cpus=1, object_store_memory=80 << 20, include_dashboard=False)
    yield ray
    ray.shutdown()


def train(ray, env, env_config, mode):
    """The weights after an iteration of PPO, and the episodes that they then play in a Ray actor."""
    from ray.rllib.algorithms.ppo import PPOConfig

    algorithm = (
        PPOConfig()
        .environment(env, env_config=env_config)
        .env_runners(num_env_runners=1, num_envs_per_env_runner=4, gym_env_vectorize_mode=mode)
        .training(train_batch_size_per_learner=256, minibatch_size=64, num_epochs=2)
        .debugging(seed=0)
        .build_algo()
    )
    algorithm.train()
    (episodes,) = algorithm.env_runner_group.foreach_env_runner(
        lambda runner: runner.sample(num_timesteps=400), local_env_runner=False
    )
    weights = algorithm.learner_group.get_weights()
    algorithm.stop()
    assert sum(episode.is_terminated for episode in episodes) >= 4
    played = [(one.get_observations(), one.get_actions(), one.get_rewards()) for one in episodes]
    return weights, [[*map(np.array, columns)] for columns in played]


@isolated
def test_ppo_gets_the_episodes_and_weights_of_local_envs(ray, serve):
    box = serve()
    on_farm = {"env": "CartPole-v1", "address": box.address}
    actual = train(ray, "farm_client:Farm-v0", on_farm, "vector_entry_point")
    assert_same(actual, train(ray, "CartPole-v1", {}, "sync"))
