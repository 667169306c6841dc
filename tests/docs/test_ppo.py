"""examples/ppo.py learns from rollouts."""

import re
import runpy
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

from harness import ROOT, clean_environment

pytestmark = pytest.mark.slow
EXAMPLE = ROOT / "examples" / "ppo.py"


@pytest.fixture(autouse=True)
def libraries():
    for name in ("torch", "onnxruntime", "onnxscript", "matplotlib"):
        pytest.importorskip(name)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("env", "embedded"), [("CartPole-v1", True), ("InvertedPendulum-v5", False)])
def test_it_solves(env, embedded, address, tmp_path):
    command = [sys.executable, EXAMPLE, "--env", env, *([] if embedded else [address])]
    output = subprocess.check_output(command, cwd=tmp_path, env=clean_environment(), text=True)
    assert float(re.search(r"Mean return (\d+\.\d)", output)[1]) >= gymnasium.spec(env).reward_threshold
    assert (tmp_path / "learning_curve.png").read_bytes().startswith(b"\x89PNG")


def test_a_truncated_episode_bootstraps_from_its_final_observation_and_a_terminated_one_does_not():
    ppo = runpy.run_path(str(EXAMPLE))
    gamma, decay = ppo["GAMMA"], ppo["GAMMA"] * ppo["LAMBDA"]
    # Both envs' episodes end at step 1, so row 2 holds the final observation's value, and step 2 is a reset.
    values = np.array([[0.0, 0.0], [0.0, 0.0], [10.0, 10.0], [500.0, 500.0]])
    rewards = np.array([[1.0, 1.0], [1.0, 1.0], [0.0, 0.0]])
    terminated, truncated = np.zeros((2, 3, 2), bool)
    terminated[1, 0] = truncated[1, 1] = True
    advantages = ppo["advantages_of"](rewards, values, terminated, truncated)
    last = np.array([1, 1 + gamma * 10])
    np.testing.assert_allclose(advantages[:2], [1 + decay * last, last])
