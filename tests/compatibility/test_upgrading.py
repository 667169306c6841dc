"""The release and this checkout speak different protocols. Each says so, and no old process lingers."""

import contextlib
import pickle
import re

import gymnasium
import pytest
from compatibility import clients
from compatibility.farms import Farm
from compatibility.releases import CHECKOUT

import farm_client
from farm_client.protocol import VERSION
from harness import is_alive, play_alike, run_farm, wait_until

pytestmark = pytest.mark.slow
pytest_plugins = ["compatibility.fixtures"]

OLD = 1


@pytest.fixture
def farm(release, tmp_path):
    with contextlib.closing(Farm(release, tmp_path, "--workers", 5)) as farm:
        yield farm


def assert_told_to_upgrade(errors, client, farm):
    assert errors
    for error in errors:
        kind, text = error
        assert kind == "ProtocolError", text
        assert re.search(rf"client speaks protocol {client} and the farm {farm}\. Upgrade", text)


def test_the_releases_client_is_told_both_versions(old_trainer, address):
    assert_told_to_upgrade(old_trainer.run(clients.refusals, address).values(), client=OLD, farm=VERSION)


def test_the_releases_farm_is_named_with_both_versions_and_can_be_stopped(farm):
    assert_told_to_upgrade(clients.refusals(farm.address).values(), client=VERSION, farm=OLD)
    status = run_farm("status", farm.address)
    assert status.returncode == 1 and "Upgrade" in status.stdout + status.stderr
    assert farm.call("status")["acquires"] == 0
    farm.command(CHECKOUT, "stop", farm.url)
    assert farm.daemon.wait(30) == 0


def test_a_fleet_passes_over_the_releases_farm(farm, address, caplog):
    with farm_client.make("CartPole-v1", [farm.address, address]) as env:
        play_alike(env, gymnasium.make("CartPole-v1"), 10)
    assert "Upgrade" in caplog.text and farm.call("status")["acquires"] == 0


@pytest.mark.parametrize("crash", [False, True], ids=["stopped", "killed"])
def test_a_new_daemon_stops_the_releases_workers_and_snapshots(farm, old_trainer, crash):
    snapshot = pickle.loads(old_trainer.run(clients.hold, farm.address))
    before, old = farm.call("status"), farm.processes()
    assert (before["leases"], before["snapshots"]) == (3, 3)
    assert {worker["pid"] for worker in before["workers"] if worker["lease"]} < {one.pid for one in old}
    assert sum("farm.worker.snapshot" in one.cmdline() for one in old) >= 3

    farm.upgrade(CHECKOUT, crash=crash)
    wait_until(lambda: not any(is_alive(one.pid) for one in old), what="the release's processes to end")
    assert farm.call("status")["snapshots"] == 0
    with pytest.raises(farm_client.SnapshotLost, match="upgraded"):
        farm_client.resume(snapshot, farm.address)
    assert_told_to_upgrade(old_trainer.run(clients.go_on), client=OLD, farm=VERSION)
    with farm_client.make_vec("CartPole-v1", 5, farm.address, envs_per_worker=1) as envs:  # all its room
        play_alike(envs, gymnasium.make_vec("CartPole-v1", 5, "sync"), 10)
