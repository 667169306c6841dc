"""What workers and the daemon take from the system that they run in."""

import os
import subprocess

import pytest
from test_ray import cluster  # noqa: F401

import farm
import farm_client
from farm.daemon import settings
from harness import ROOT, clean_environment
from namespaces import isolated


@pytest.mark.slow
def test_the_workers_of_a_fleet_hash_alike_unless_the_operator_chooses(serve):
    def hashes(seed, *flags):
        box = serve("--import", "daemon_sims", *flags, environment={"PYTHONHASHSEED": seed})
        with farm_client.make_vec("Hashing-v0", 2, box.address, envs_per_worker=1) as envs:
            return set(envs.call("word_hash"))

    assert len((usual := hashes("")) | hashes("0")) == 1
    assert not hashes("random") & usual
    assert len(hashes("random", "--start-method", "spawn")) == 2  # forks share their template's seed


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("3:cpuset:/\n2:cpu,cpuacct:/job/step\n0::/", {"cpu,cpuacct/job/step": 50}),
        ("2:cpu:/job/step", {"cpu/job": 100, "cpu/job/step": -1}),
        ("2:cpuacct,cpu:/docker/unseen", {"cpu": 100}),
        ("0::/job/step", {"job": "100 100", "job/step": "max 100"}),
    ],
)
def test_cores_follow_the_quota_of_our_own_cgroup_and_those_above_it(own, files, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    (tmp_path / "own").write_text(own)
    for group, quota in files.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        v1 = {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100}
        for name, text in ({"cpu.max": quota} if isinstance(quota, str) else v1).items():
            (tmp_path / group / name).write_text(f"{text}\n")
    assert settings.usable_cores(tmp_path, tmp_path / "own") == 1


def test_a_pod_with_an_empty_token_refuses_to_serve(tmp_path):
    environment = clean_environment(
        FARM_STATE_DIR=str(tmp_path), FARM_TOKEN=" ", KUBERNETES_SERVICE_HOST="set"
    )
    command = [ROOT / "deploy" / "farm-service", "serve", "--help"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and "FARM_TOKEN is empty" in result.stderr


@pytest.fixture
def devices(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    monkeypatch.setenv("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "1")  # as older Rays do


@pytest.mark.slow
@pytest.mark.timeout(400)
@isolated
def test_simulators_on_ray_have_the_priority_and_the_devices_of_their_box(devices, cluster):  # noqa: F811
    with (
        farm.ray.launch(resource="simulator", imports=["daemon_sims"]) as fleet,
        farm_client.make("Hashing-v0", fleet.address) as env,
    ):
        assert (env.call("niceness"), env.call("variable", "CUDA_VISIBLE_DEVICES")) == (os.nice(0), "3")
