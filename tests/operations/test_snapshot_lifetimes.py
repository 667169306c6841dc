"""How long a snapshot lives, and what its user is told once it is gone."""

import os
import pickle
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

import farm
import farm_client
from farm_client import SnapshotLost
from harness import SUPPORT, assert_same, clean_environment, run_farm, wait_until

pytestmark = pytest.mark.slow


def started(address, **kwargs):
    env = farm_client.make("CartPole-v1", address, **kwargs)
    env.reset(seed=0)
    return env


def elsewhere(snapshot):
    """As another process would have it."""
    return pickle.loads(pickle.dumps(snapshot))


def gauges(box):
    found = re.findall(r"^farm_(\w*snapshots) (\S+)", box.get("/metrics")[1].decode(), re.MULTILINE)
    return {name: float(value) for name, value in found}


def test_a_killed_trainer_resumes_across_a_restart_and_ends_with_the_same_weights(serve, tmp_path):
    box = serve("--grace", 1)

    def train(folder, *last):
        (tmp_path / folder).mkdir(exist_ok=True)
        command = [sys.executable, SUPPORT / "resuming_trainer.py", box.address, tmp_path / folder, *last]
        return subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=60)

    whole = train("whole")
    assert train("cut", "2").returncode == -signal.SIGKILL
    wait_until(lambda: not box.held())
    box.kill()
    box.start()
    resumed = train("cut")
    assert resumed.stdout == whole.stdout and len(set(whole.stdout)) > 10, resumed.stderr


def test_snapshots_are_bounded_and_shown(serve):
    box = serve("--max-snapshots", 3)
    with (
        started(box.address) as env,
        farm_client.make_vec("CartPole-v1", 2, box.address, envs_per_worker=1) as envs,
    ):
        first, _ = env.snapshot(), env.snapshot()
        with pytest.raises(farm_client.LimitExceeded, match=r"limit is 3.*--max-snapshots"):
            envs.snapshot()
        assert box.status()["snapshots"] == 2  # the vector's one part is not left behind
        assert "2 of 3 snapshots" in run_farm("status", box.address).stdout
        for _ in range(20):  # a close makes room at once
            first.close()
            first, second = env.snapshot(), env.snapshot()
            second.close()
        wait_until(lambda: len(box.processes("snapshots")) == 2)
    wait_until(lambda: not box.processes("snapshots"))
    assert box.status()["snapshots"] == 0


def test_the_metrics_count_snapshots_of_both_kinds(serve):
    box = serve("--max-snapshots", 7, "--http", 0)
    with started(box.address, on_crash="replay") as env:
        env.snapshot(keep=600)
        env.restore(env.snapshot())  # from here on, a replay starts from a snapshot
        assert gauges(box) == {"snapshots": 2, "max_snapshots": 7, "replay_snapshots": 1}
    wait_until(lambda: gauges(box) == {"snapshots": 1, "max_snapshots": 7, "replay_snapshots": 0})


def test_a_snapshot_whose_worker_died_while_taking_it_frees_its_place(serve):
    box = serve("--max-snapshots", 1, "--allow-code")
    with started(box.address) as env:
        env.apply(lambda _: os.register_at_fork(before=lambda: os._exit(1)))
        with pytest.raises(farm_client.EnvCrashed):
            env.snapshot()
        wait_until(lambda: not list((box.state / "snapshots").glob("s*")))
    with started(box.address) as env, env.snapshot():
        assert box.call("status")["snapshots"] == 1


def test_a_snapshot_that_is_gone_says_why_and_the_env_lives_on(serve):
    box = serve()
    with started(box.address) as env:
        with started(box.address) as other:
            orphan, kept = other.snapshot(), other.snapshot(keep=600)
        (process,) = wait_until(lambda: len(found := box.processes("snapshots")) == 1 and found)
        process.kill()
        closed, brief = env.snapshot(), env.snapshot(keep=0.3)
        copy_of_closed = elsewhere(closed)
        closed.close()
        wait_until(lambda: not box.processes("snapshots"))
        reasons = {
            closed: "it was closed",
            copy_of_closed: "it was closed",
            brief: r"its 0.3 s \(keep\) were up",
            orphan: "its env was closed",
            kept: "its process was killed",
        }
        for snapshot, reason in reasons.items():
            with pytest.raises(SnapshotLost, match=reason):
                env.restore(snapshot)
            with pytest.raises(SnapshotLost, match=reason):
                farm_client.resume(snapshot, box.address)
        with pytest.raises(SnapshotLost, match="stays on the box where it was taken"):
            farm_client.resume(env.snapshot(), serve().address)
        with started(box.address) as fresh:
            assert_same(env.step(1), fresh.step(1))


def test_no_part_of_a_vector_is_restored_if_another_is_gone(serve):
    box = serve()
    with farm_client.make_vec("CartPole-v1", 2, box.address, envs_per_worker=1) as envs:
        envs.reset(seed=0)
        snapshot, workers = envs.snapshot(), box.held()
        (victim, _) = box.processes("snapshots")
        victim.kill()
        wait_until(lambda: len(box.processes("snapshots")) == 1)
        with pytest.raises(SnapshotLost):
            envs.restore(snapshot)
        assert [one["pid"] for one in box.held()] == [one["pid"] for one in workers]


def test_a_snapshot_ends_with_its_holder_unless_it_is_kept_and_always_with_its_farm(serve):
    box = serve("--grace", 0.5)
    script = "import farm_client, os, pickle, sys\nenv = farm_client.make('CartPole-v1', sys.argv[1])\n"
    script += "os.write(1, pickle.dumps([env.snapshot(), env.snapshot(keep=600)]))\nos._exit(0)"
    plain, kept = pickle.loads(
        subprocess.check_output([sys.executable, "-c", script, box.address], timeout=60)
    )
    wait_until(lambda: len(box.processes("snapshots")) == 1)
    with pytest.raises(SnapshotLost, match="its holder was gone"):
        farm_client.resume(plain, box.address)
    farm_client.resume(kept, box.address).close()
    assert run_farm("stop", box.address).returncode == 0
    wait_until(lambda: not box.processes(""))
    box.daemon.wait()
    box.start()
    with pytest.raises(SnapshotLost, match="its farm was stopped"):
        farm_client.resume(kept, box.address)


def test_with_no_daemon_a_snapshot_lasts_as_long_as_its_envs_worker(serve):
    box = serve("--orphan-timeout", 0.5)
    env = started(box.address)
    box.kill()
    snapshot, brief = env.snapshot(), env.snapshot(keep=2)
    wait_until(lambda: len(box.processes("snapshots")) == 1)  # which took several orphan timeouts
    box.start()
    env.restore(snapshot)
    with pytest.raises(SnapshotLost, match="were up"):
        env.restore(brief)
    wait_until(lambda: len(box.held()) == 1)  # the worker that the restore replaced has gone
    pid = box.pid_of(env)
    box.kill()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not box.processes(""))


def test_copies_outlive_their_snapshot_and_their_original(serve):
    box = serve()
    with started(box.address) as env:
        keeper, twins = psutil.Process(box.pid_of(env)).parent(), env.fork(2)
        expected = env.step(1)
        box.kill_worker(env)
        wait_until(lambda: keeper not in box.processes())
    for twin in twins:
        with twin:
            assert_same(twin.step(1), expected)


def test_a_frozen_snapshot_fails_a_restore_in_bounded_time(serve):
    box = serve()
    with started(box.address) as env:
        snapshot = env.snapshot()
        box.processes("snapshots")[0].suspend()
        with pytest.raises(SnapshotLost, match=r"(?s)did not answer.*Restore again, or reset"):
            env.restore(snapshot)
        assert env.reset(seed=0)[0].shape == (4,)


def test_a_full_farm_restores_but_forks_all_or_none(serve):
    box = serve("--workers", 2)
    with started(box.address, acquire_timeout=0.3) as env, started(box.address) as other:
        snapshot, expected = env.snapshot(), env.step(0)
        env.restore(snapshot)
        assert_same(env.step(0), expected)
        other.close()
        with pytest.raises(farm_client.FarmFull):
            env.fork(2)
        assert (len(box.held()), box.status()["snapshots"]) == (1, 1)


def test_a_fleet_finds_the_farm_that_has_the_snapshot(serve):
    boxes = [serve("--workers", 3) for _ in range(2)]
    fleet = [box.address for box in boxes]
    with started(boxes[1].address) as original:
        snapshot, expected = elsewhere(original.snapshot(keep=600)), original.step(1)
        with started(fleet) as env, farm_client.resume(snapshot, fleet) as resumed:
            assert len(boxes[0].held()) == 1
            env.restore(snapshot)
            assert_same([env.step(1), resumed.step(1)], [expected] * 2)
            wait_until(lambda: not boxes[0].held())
    snapshot.close()
    assert boxes[1].status()["snapshots"] == 0


def test_an_env_in_a_thread_is_copied_from_its_history():
    with farm.local(isolation="thread") as local:
        with (
            started(local.address) as env,
            pytest.raises(farm_client.CannotSnapshot, match="isolation='thread'"),
        ):
            env.fork()
        with started(local.address, on_crash="replay") as env, env.fork()[0] as twin:
            assert_same(twin.step(1), env.step(1))


def test_a_worker_that_hangs_while_it_forks_is_killed_by_its_keeper(address):
    """And not left for the farm's own --call-timeout, before which the client would give up on it."""
    with farm_client.make("CartPole-v1", address, call_timeout=1) as env:
        env.apply(lambda _: os.register_at_fork(before=lambda: time.sleep(600)))
        with pytest.raises(farm_client.EnvTimeout, match="killed at its deadline"):
            env.snapshot()
