"""A release's farm takes no snapshots. A history stands in, or the error says why none can."""

import contextlib
import copy
import pickle

import gymnasium
import pytest
from compatibility.farms import Farm

import farm_client
from harness import assert_same

pytest_plugins = ["compatibility.fixtures"]


@pytest.fixture(scope="module")
def old_farm(release, tmp_path_factory):
    with contextlib.closing(Farm(release, tmp_path_factory.mktemp("farm"), "--workers", 3)) as farm:
        yield farm


def begun(env):
    env.reset(seed=0)
    env.step(0)
    return env


def steps(env):
    return [env.step(action) for action in (1, 1, 0)]


def test_a_history_stands_in_and_also_resumes_on_this_checkouts_farm(old_farm, address):
    expected = steps(begun(gymnasium.make("CartPole-v1")))
    with farm_client.make("CartPole-v1", old_farm.address, on_crash="replay") as env:
        with pickle.loads(pickle.dumps(begun(env).snapshot())) as snapshot:
            with copy.deepcopy(env) as twin, farm_client.resume(snapshot, address) as resumed:
                assert_same([steps(env), steps(twin), steps(resumed)], [expected] * 3)
            env.restore(snapshot)
        assert_same(steps(env), expected)


def test_with_no_history_the_error_names_the_release_and_the_env_lives_on(old_farm):
    with farm_client.make("CartPole-v1", old_farm.address) as env:
        for take in (begun(env).snapshot, env.fork):
            with pytest.raises(farm_client.CannotSnapshot, match=r"takes no snapshots.*on_crash='replay'"):
                take()
        assert_same(steps(env), steps(begun(gymnasium.make("CartPole-v1"))))


def test_a_snapshot_is_not_found_there_and_a_mixed_fleet_finds_it(old_farm, address, caplog):
    expected = steps(begun(gymnasium.make("CartPole-v1")))
    with (
        farm_client.make("CartPole-v1", address) as original,
        farm_client.make("CartPole-v1", old_farm.address) as env,
    ):
        snapshot = begun(original).snapshot()
        with pytest.raises(farm_client.SnapshotLost, match="of a release that has no snapshots"):
            farm_client.resume(snapshot, old_farm.address)
        with pytest.raises(farm_client.SnapshotLost, match="of a release that has no snapshots"):
            begun(env).restore(snapshot)
        fleet = [old_farm.address, address]
        with farm_client.resume(snapshot, fleet) as resumed, copy.deepcopy(resumed) as twin:
            assert_same([steps(env), steps(resumed), steps(twin)], [expected] * 3)
    assert "may not have been closed" not in caplog.text
