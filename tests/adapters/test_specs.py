"""The simulator's own spec, and the time limit of `gymnasium.make`."""

from functools import partial

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import FrameStackObservation, RecordEpisodeStatistics

import farm_client
from harness import play_alike
from sims import Walk


def test_the_simulators_spec_builds_the_same_env_with_no_farm(address):
    wrappers = [partial(FrameStackObservation, stack_size=2)]
    with farm_client.make("Pendulum-v1", address, wrappers=wrappers, g=3.0, max_episode_steps=7) as env:
        env.spec = env.simulator_spec
        stored = RecordEpisodeStatistics(env).spec.to_json()  # as a recorder around the env would
        assert "farm" not in stored and "127.0.0.1" not in stored
        local = gymnasium.make(EnvSpec.from_json(stored))
        assert isinstance(local, RecordEpisodeStatistics)
        play_alike(env, local.env, 20)


def test_an_env_that_was_never_registered_has_no_spec_of_its_own(reusing_box):
    with farm_client.make(Walk, reusing_box.address) as env:
        assert env.simulator_spec is None


@pytest.mark.parametrize("limit", [3, 203, -1])
def test_gymnasium_makes_time_limit_is_the_envs_as_it_is_locally(address, limit):
    local = gymnasium.make("Pendulum-v1", max_episode_steps=limit)
    with gymnasium.make("farm_client:Farm-v0", limit, env="Pendulum-v1", address=address) as env:
        play_alike(env, local, 210)
