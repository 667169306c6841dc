"""Fleets on a real Ray cluster. Ray looks up outside addresses, so it runs only in isolated tests."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import gymnasium
import psutil
import pytest

import farm
from farm_client import AuthError, FarmFull, FarmUnavailable, make, make_vec
from farm_client.farms.address import parse, resolve
from farm_client.farms.connection import Connection
from harness import clean_environment, is_alive, play_alike, run_farm, wait_until
from namespaces import isolated

CARTPOLE = "CartPole-v1"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(400),
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray"),
]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """A head with one CPU, and a second node with two and the resource `simulator`."""
    assert list(psutil.net_if_addrs()) == ["lo"], "only for isolated tests"
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    settings = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HOME": str(tmp_path),
    }
    for name, value in (settings | {"RAY_TMPDIR": "/run", "TMPDIR": "/run"}).items():
        monkeypatch.setenv(name, value)
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add = lambda **node: cluster.add_node(
        object_store_memory=80 << 20, include_dashboard=False, **node
    )
    cluster.add(num_cpus=1)
    cluster.second = cluster.add(num_cpus=2, resources={"simulator": 1}, labels={"zone": "b"})
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def statuses(address):
    return [Connection(one).call("status", 30) for one in resolve(address)]


def our_workers(address):
    """By holder, since a daemon answers while its start-up check still has a lease."""
    workers = [worker for status in statuses(address) for worker in status["workers"]]
    return {(w["lease"], w["pid"]) for w in workers if w["holder"] == f"{socket.gethostname()}:{os.getpid()}"}


def processes(word):
    """Of this test's own process namespace."""
    return [one for one in psutil.process_iter(["cmdline"]) if word in (one.info["cmdline"] or ())]


def farm_processes():
    return processes("serve") + processes("farm.worker.process.keeper")


def free_cpus():
    import ray

    return ray.available_resources().get("CPU", 0)


@isolated
def test_a_launched_fleet_follows_the_cluster_and_gives_its_cpus_back(cluster):
    with farm.ray.launch(imports=["fleet_envs"]) as fleet:
        assert sorted(status["capacity"] for status in statuses(fleet.address)) == [4, 8]
        wait_until(lambda: free_cpus() == 0)
        assert [parse(url).token for url in fleet.urls()] == [fleet.token] * 2
        assert Path(fleet.address[1:]).stat().st_mode & 0o777 == 0o600
        assert not any(fleet.token in " ".join(one.cmdline()) for one in farm_processes())
        with pytest.raises(AuthError):
            make(CARTPOLE, fleet.address, token="wrong", acquire_timeout=0)
        with pytest.raises(FarmFull, match="did not reserve these CPUs"):
            farm.ray.launch(timeout=1)

        def restart_the_daemons():
            urls, daemons, held = fleet.urls(), processes("serve"), our_workers(fleet.address)
            assert (len(daemons), len(held)) == (2, 3)
            for daemon in daemons:
                daemon.kill()
            wait_until(lambda: not any(is_alive(daemon.pid) for daemon in daemons))
            wait_until(lambda: run_farm("ping", fleet.address).returncode == 0, 60)
            assert our_workers(fleet.address) == held
            assert fleet.urls() == urls

        def kill_a_station():
            urls, daemon = set(fleet.urls()), processes("serve")[0]
            daemon.parent().kill()
            wait_until(lambda: not is_alive(daemon.pid))
            wait_until(lambda: len(set(fleet.urls()) - urls) == 1, 90)

        def swap_a_node():
            cluster.add(num_cpus=1)
            wait_until(lambda: len(resolve(fleet.address)) == 3, 90)
            cluster.remove_node(cluster.second)
            wait_until(lambda: len(resolve(fleet.address)) == len(processes("serve")) == 2, 90)

        events = {20: restart_the_daemons, 40: kill_a_station, 60: swap_a_node}
        with make_vec("Rare-v0", 6, fleet.address, envs_per_worker=2, on_crash="replay") as envs:
            assert all(status["leases"] for status in statuses(fleet.address))
            local = gymnasium.make_vec(CARTPOLE, 6, "sync")
            play_alike(envs, local, 100, before_step=lambda step: events.pop(step, lambda: None)())
            assert not events
    assert not farm_processes()
    assert not os.path.exists(fleet.address[1:])
    wait_until(lambda: free_cpus() == 2)


@isolated
def test_a_fleet_outlives_farm_ray_up_but_not_a_script_that_launched_it(cluster):
    up = run_farm(
        "ray", "up", "--resource=simulator", "--label=zone=b", "--cpus=1", "--", "--workers=3", "--tls"
    )
    assert up.returncode == 0, up.stderr
    address = up.stdout.strip()
    assert farm.ray.find().address == address
    with pytest.raises(ValueError, match="is up already"):
        farm.ray.launch(name="default")
    with pytest.raises(FarmFull, match="No Ray node has a CPU and the labels"):
        farm.ray.launch(labels={"zone": "c"})
    with pytest.raises(FarmUnavailable, match=r"did not start\..*no_such_module"):
        farm.ray.launch(cpus=1, resource="simulator", imports=["no_such_module"])
    assert [(status["cores"], status["capacity"]) for status in statuses(address)] == [(1, 3)]
    wait_until(lambda: free_cpus() == 2)
    with make(CARTPOLE, address) as env:
        play_alike(env, gymnasium.make(CARTPOLE), 30)
    down = run_farm("ray", "down")
    assert down.returncode == 0, down.stderr
    assert not farm_processes()
    with pytest.raises(FarmUnavailable, match="no fleet named 'default'"):
        farm.ray.find()

    script = "import os, farm, farm_client\n"
    script += (
        "env = farm_client.make('CartPole-v1', farm.ray.launch(resource='simulator').address)\nos._exit(7)"
    )
    assert subprocess.run([sys.executable, "-c", script], env=clean_environment()).returncode == 7
    wait_until(lambda: not farm_processes() and free_cpus() == 3, 45)
