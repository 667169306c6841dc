"""A release's client on this checkout's farm, and the other way round."""

import contextlib
import json
import os
import signal

import pytest
from compatibility import twins
from compatibility.farms import WITH_ORIGINS, Farm
from compatibility.releases import CHECKOUT
from compatibility.twins import Single, Vector
from gymnasium.wrappers import NormalizeReward

pytest_plugins = ["compatibility.fixtures"]


@pytest.fixture(scope="module", params=["old client on new farm", "new client on old farm"])
def trainer(request, old_trainer, new_trainer):
    return old_trainer if request.param.startswith("old") else new_trainer


@pytest.fixture(scope="module")
def other_version(trainer, release):
    return CHECKOUT if trainer.version == release else release


@pytest.fixture(scope="module")
def farm(other_version, tmp_path_factory):
    with contextlib.closing(Farm(other_version, tmp_path_factory.mktemp("farm"), *WITH_ORIGINS)) as farm:
        yield farm


def test_one_env_plays_as_it_does_locally(trainer, farm, until_the_end):
    env = until_the_end(trainer.new(Single, farm.address))
    assert env.play(50) >= 6
    assert farm.versions_held() == {farm.version} != {trainer.version}


def test_compressed_images_arrive_unchanged(trainer, farm):
    assert trainer.run(twins.play_images, farm.address, 20) < 0.1


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_vector_plays_as_it_does_locally(trainer, farm, until_the_end, mode):
    envs = until_the_end(trainer.new(Vector, farm.address, mode, envs_per_worker=2))
    assert envs.play(50) >= 10
    assert len(farm.held()) == 2


def test_first_ready_stepping_keeps_each_trajectory(trainer, farm):
    assert trainer.run(twins.play_first_ready, farm.address, 100) == 200


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Single, {}), (Single, {"wrappers": [NormalizeReward]}), (Vector, {})],
    ids=["from a reset", "from construction", "packed"],
)
def test_a_killed_worker_is_replayed(trainer, farm, until_the_end, kind, options):
    env = until_the_end(trainer.new(kind, farm.address, on_crash="replay", **options))
    env.play(20)
    os.kill(farm.held()[0]["pid"], signal.SIGKILL)
    assert env.play(20) >= 2
    assert [worker["restarts"] for worker in farm.held()] == [1]


def test_the_sb3_adapter_equals_its_local_counterpart(trainer, farm):
    assert trainer.run(twins.play_sb3, farm.address, 60) >= 2


def test_the_pettingzoo_adapters_equal_the_local_games(trainer, farm):
    assert trainer.run(twins.play_parallel_game, farm.address, 5) == 5
    assert trainer.run(twins.play_turn_based_game, farm.address) == 9


def test_the_status_command_reads_the_other_farm(trainer, farm):
    (status,) = json.loads(farm.command(trainer.version, "status", "--json", farm.url))["farms"]
    assert (status["error"], status["started"]) == (None, farm.call("status")["started"])


def test_envs_play_over_tls(trainer, other_version, serve_version):
    farm = serve_version(other_version, "--tls", *WITH_ORIGINS)
    assert farm.address.startswith("farms://")
    for kind in (Single, Vector):
        with contextlib.closing(trainer.new(kind, farm.address)) as env:
            assert env.play(30) >= 3
    assert farm.versions_ever() == {other_version}


@pytest.mark.parametrize("kind", [Single, Vector])
def test_recycling_changes_no_trajectory(trainer, other_version, serve_version, until_the_end, kind):
    farm = serve_version(other_version, "--recycle-resets", 2, *WITH_ORIGINS)
    env = until_the_end(trainer.new(kind, farm.address))
    assert env.play(32) >= 4
    assert farm.call("status")["replacements"] >= 1
    assert farm.versions_ever() == {other_version}
