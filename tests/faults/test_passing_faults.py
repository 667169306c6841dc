"""Faults that pass must cost a holder nothing, and what it is told must be true."""

import os
import signal
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError

import farm_client
from farm_client import EnvError, FarmFull, LeaseLost
from farm_client.core.lease import Lease
from farm_client.protocol.messages import Op
from forking_sims import Outside
from harness import (
    CRASHED,
    Relay,
    assert_same,
    clean_environment,
    is_alive,
    learn,
    play_alike,
    recorded_warnings,
    sync,
    wait_until,
)
from sims import Walk, fail_on_one, fresh


@pytest.mark.slow
def test_a_stream_that_is_cut_during_a_long_update_is_mended_and_keeps_its_worker(serve):
    box, local = serve("--import", "sims", "--grace", 2), Walk()
    with Relay(box.address) as relay, farm_client.make("Walk-v0", relay.address, on_crash="truncate") as env:
        pid = env.call("pid")
        play_alike(env, local, 3)
        relay.cut()
        learn(5)
        assert_same(env.step(1), local.step(1))
        assert env.call("pid") == pid


@pytest.mark.slow
def test_an_outage_longer_than_the_grace_time_is_a_crash_that_replay_hides(serve):
    box, local = serve("--import", "sims", "--grace", 1), Walk()
    with Relay(box.address) as relay, farm_client.make("Walk-v0", relay.address, on_crash="replay") as env:
        play_alike(env, local, 3)
        relay.refuses = True
        relay.cut()
        wait_until(lambda: box.status()["leases"] == 0)
        relay.refuses = False
        assert_same(env.step(1), local.step(1))


@pytest.mark.slow
def test_a_holder_whose_worker_dies_during_a_long_update_keeps_its_room(serve):
    box, local = serve("--import", "sims", "--workers", 1, "--grace", 1), Walk()
    with farm_client.make("Walk-v0", box.address, on_crash="replay", acquire_timeout=5) as env:
        pid = env.call("pid")
        play_alike(env, local, 3)
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(FarmFull):
            farm_client.make("CartPole-v1", box.address, acquire_timeout=6)
        assert_same(env.step(1), local.step(1))


@pytest.mark.slow
def test_the_room_of_a_dead_worker_is_taken_back_from_a_holder_that_stays_idle(serve):
    box = serve("--workers", 1, "--idle-timeout", 2)
    with farm_client.make("CartPole-v1", box.address, on_crash="replay") as env:
        box.kill_worker(env)
        with farm_client.make("CartPole-v1", box.address, acquire_timeout=30) as other:
            assert box.pid_of(other)
        play_alike(env, gymnasium.make("CartPole-v1"), 3)


@pytest.mark.slow
@pytest.mark.parametrize("then", ["step", "step_wait", "recv"])
def test_a_step_that_finds_no_room_for_one_worker_leaves_the_envs_in_step(serve, then):
    box, local = serve("--import", "sims", "--workers", 2, "--grace", 1), sync(Walk, 2)
    with (
        Relay(box.address) as relay,
        farm_client.make_vec("Walk-v0", 2, relay.address, on_crash="replay", acquire_timeout=3) as envs,
    ):
        pid = envs.call("pid")[1]
        play_alike(envs, local, 2)
        relay.refuses = True  # its open streams go on, but the daemon does not hear from the holder
        os.kill(pid, signal.SIGKILL)
        with farm_client.make("CartPole-v1", box.address):
            relay.refuses = False
            with pytest.raises(FarmFull, match=None if then == "recv" else "stays queued"):
                (envs.send([1, 1]), envs.recv()) if then == "recv" else envs.step([1, 1])
        expected = local.step([1, 1])
        if then == "step":
            assert_same(envs.step([2, 2]), local.step([2, 2]))
        elif then == "recv":
            observations, *_, info = envs.recv()
            assert_same(observations[info["env_id"].argsort()], expected[0])
        else:
            assert_same(envs.step_wait(), expected)


def test_an_error_in_one_env_says_which_envs_ran_and_what_to_call(make_vec):
    envs = make_vec(fresh(on_step=fail_on_one), 4, envs_per_worker=2)
    envs.reset()
    with pytest.raises(EnvError, match=r"Envs \[0, 3\] did not finish this step, and the others ran.*reset"):
        envs.step([1, 0, 0, 1])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_long_episode_does_not_keep_its_neighbours_leak_from_being_shed(serve):
    box = serve("--import", "sims", "--recycle-memory", "20MiB")
    kwargs = [{"length": 10**9}, {"length": 4, "leak": 2 << 20}]
    local = gymnasium.vector.SyncVectorEnv([partial(Walk, own["length"], remember=False) for own in kwargs])
    with farm_client.make_vec(
        "Walk-v0", 2, box.address, env_kwargs=kwargs, envs_per_worker=2, remember=False
    ) as envs:
        start, largest = box.held()[0]["memory"], []

        def measure(_):
            largest.append(max(worker["memory"] or 0 for worker in box.held()))
            assert len(box.held()) <= 3

        play_alike(envs, local, 120, before_step=measure)
    assert max(largest) - start < 60 << 20  # against 190 MiB that are leaked in all


def test_a_journal_that_overflows_is_reported_at_once_and_the_next_crash_truly(address, caplog):
    with farm_client.make(Outside, address, on_crash="replay", journal_bytes=4000, length=100) as env:
        pid = env.call("pid")
        env.reset()
        with recorded_warnings() as caught:
            for _ in range(30):
                env.step(0)
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_alive(pid))
        assert env.step(0)[4] == CRASHED
    (warning,) = caught
    assert issubclass(warning.category, UserWarning) and "journal_bytes" in str(warning.message)
    assert "episodes end" in caplog.text and "replays" not in caplog.text


@pytest.mark.parametrize("farms", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_client_that_is_out_of_descriptors_is_told_so(address, reusing_box, farms):
    script = f"""
import os, resource, farm_client
addresses = {[address, reusing_box.address][:farms]}
farm_client.make("CartPole-v1", addresses).close()
resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) - 1,) * 2)
farm_client.make("CartPole-v1", addresses, acquire_timeout=1000)
"""
    run = subprocess.run(
        [sys.executable, "-c", script], env=clean_environment(), capture_output=True, text=True, timeout=100
    )
    assert "ulimit -n" in run.stderr.splitlines()[-1]


def test_a_closed_vector_raises_gymnasiums_error_too(make_vec):
    envs, actions = make_vec(fresh(Walk), 2, envs_per_worker=2), np.zeros(2, int)
    envs.reset()
    envs.send(actions)
    envs.close()
    for use in (envs.reset, envs.recv, envs.poll, envs.render, envs.async_reset):
        with pytest.raises(ClosedEnvironmentError):
            use()
    for use in (envs.step, envs.send, envs.step_async):
        with pytest.raises(LeaseLost) as caught:
            use(actions)
        assert isinstance(caught.value, ClosedEnvironmentError)


@pytest.mark.slow
@pytest.mark.parametrize(("before", "victims"), [(Op.CLOSE, 1), (Op.BUILD, 2)], ids=["successor", "both"])
def test_giving_one_worker_back_does_not_end_a_lease_whose_other_has_died(
    serve, monkeypatch, before, victims
):
    box, request = serve(), Lease.request

    def kill_first(lease, op, *args):
        if op == before:
            monkeypatch.undo()
            wait_until(lambda: all(worker["pid"] for worker in box.held()))
            for worker in sorted(box.held(), key=lambda worker: worker["age"])[:victims]:
                os.kill(worker["pid"], signal.SIGKILL)
            wait_until(lambda: len(box.status()["crashes"]) == victims)
        return request(lease, op, *args)

    with farm_client.make_vec("CartPole-v1", 2, box.address, envs_per_worker=2, on_crash="replay") as envs:
        monkeypatch.setattr(Lease, "request", kill_first)
        box.call("renew")
        play_alike(envs, sync("CartPole-v1", 2), 20)
        assert len(box.status()["crashes"]) == victims
    assert box.status()["leases"] == 0
