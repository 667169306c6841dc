"""Packed envs move one by one, so those of one worker are at different steps of a rollout."""

import numpy as np
import pytest

import farm_client
from harness import assert_same, sync
from sims import Walk


class Uneven(Walk):
    """Its episodes differ in length, and its resets and steps in their infos."""

    def reset(self, **kwargs):
        observation, _ = super().reset(**kwargs)
        self.length = int(self.np_random.integers(3, 24))
        return observation, {"length": self.length}

    def step(self, action):
        return *super().step(action)[:4], {"time": self.time} if self.time % 3 else {}


@pytest.mark.slow
def test_the_infos_keep_their_order_of_keys(serve):
    box, twin = serve("--allow-code", "--recycle-resets", 2), sync(Uneven, 8)
    with farm_client.make_vec(Uneven, 8, box.address, envs_per_worker=8) as envs:
        assert_same(envs.reset(seed=0), twin.reset(seed=0))
        rollout = envs.rollout(farm_client.Policy(lambda seen: np.zeros(len(seen), int)), 80)
    assert_same(rollout.infos, [twin.step(actions)[4] for actions in rollout.actions])
