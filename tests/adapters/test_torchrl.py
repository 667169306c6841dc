"""TorchRL collects the same on a farm as with local envs."""

import importlib

import gymnasium
import pytest
from gymnasium.vector import AutoresetMode

import farm_client
from harness import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(WeightUpdater|InitTracker)")]


@pytest.fixture(scope="module")
def torchrl():
    """Loaded only now: collecting the plain suite must not cost an import of torch."""
    library = pytest.importorskip("torchrl")
    for name in ("envs", "collectors"):
        importlib.import_module(f"torchrl.{name}")
    with library.envs.set_gym_backend("gymnasium"):
        yield library


def collect(torchrl, env):
    import torch
    from tensordict.nn import TensorDictModule

    torch.manual_seed(0)
    env.set_seed(0)
    policy = TensorDictModule(torch.nn.Linear(3, 1), in_keys=["observation"], out_keys=["action"])
    frames = 250 * env.batch_size.numel()
    collector = torchrl.collectors.Collector(env, policy, frames_per_batch=frames, total_frames=2 * frames)
    batches = [batch.clone() for batch in collector]
    collector.shutdown()
    assert all(batch["next", "done"].any() for batch in batches)
    return [{key: value.numpy() for key, value in batch.items(True, True, sort=True)} for batch in batches]


def test_gym_env_takes_the_farms_entry_point(torchrl, address):
    remote = torchrl.envs.GymEnv("farm_client:Farm-v0", env_id="Pendulum-v1", address=address)
    assert_same(collect(torchrl, remote), collect(torchrl, torchrl.envs.GymEnv("Pendulum-v1")))


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_gym_wrapper_takes_a_vector(torchrl, address, mode):
    local = gymnasium.make_vec("Pendulum-v1", 3, "sync", {"autoreset_mode": mode})
    with farm_client.make_vec("Pendulum-v1", 3, address, autoreset_mode=mode) as remote:
        assert_same(*(collect(torchrl, torchrl.envs.GymWrapper(envs)) for envs in (remote, local)))
