"""The daemon dies, or is restarted on purpose."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest
from Pyro5.errors import ConnectionClosedError

import farm_client
from farm.worker.process import status_block
from farm_client import EnvTimeout, FarmUnavailable
from farm_client.protocol import VERSION
from harness import assert_same, is_alive, play_alike, run_farm, wait_until
from sims import Walk


def test_episodes_go_on_without_a_daemon_and_the_next_one_adopts_them(serve):
    box = serve("--import", "sims", "--workers", 2)
    twin = gymnasium.make("CartPole-v1")
    with farm_client.make("Walk-v0", box.address) as env:
        with box.proxy() as proxy:
            lease = proxy.acquire("CartPole-v1")
            assert proxy.reset(lease, seed=0)[0] == twin.reset(seed=0)[0].tolist()
        before = [(worker["pid"], worker["lease"]) for worker in box.held()]
        play_alike(env, Walk(), 60, before_step=lambda step: {13: box.kill, 45: box.start}.get(step, int)())
        assert [(worker["pid"], worker["lease"]) for worker in box.held()] == before
        assert box.status()["room"] == 0
        with box.proxy() as proxy:
            assert proxy.step(lease, 1)[0] == twin.step(1)[0].tolist()
            proxy.release(lease)
    assert box.status()["room"] == 2


@pytest.mark.slow
def test_deadlines_hold_without_a_daemon_and_the_next_one_knows_the_cause(serve):
    box = serve("--import", "sims")
    with farm_client.make("Faulty-v0", box.address, fault="hang", call_timeout=1.5) as env:
        env.reset()
        pids = [env.call(name) for name in ("pid", "start_detached_helper")]
        box.kill()
        with pytest.raises(EnvTimeout):
            env.step(0)
        wait_until(lambda: not any(map(is_alive, pids)) and list(box.state.glob("workers/*/exit")))
        box.start()
        (crash,) = box.status()["crashes"]
        assert crash["timed_out"] and "spin_holding_the_lock" in crash["log"]
        assert_same(env.reset(seed=0), Walk().reset(seed=0))


@pytest.mark.slow
def test_acquire_and_release_wait_for_the_next_daemon_within_their_deadlines(serve):
    box = serve("--workers", 2, "--grace", 1000)
    old = farm_client.make("CartPole-v1", box.address)
    box.kill()
    with pytest.raises(FarmUnavailable, match=str(box.port)):
        farm_client.make("CartPole-v1", box.address, acquire_timeout=0.2)
    with ThreadPoolExecutor() as pool:
        coming = pool.submit(farm_client.make, "CartPole-v1", box.address)
        old.close()
        box.start()
        with coming.result() as new:
            assert [worker["lease"] for worker in box.held()] == [new.lease_id[:8]]


@pytest.mark.slow
def test_a_retried_acquire_takes_one_lease_also_across_a_restart(serve):
    box = serve()
    request = {"env": "CartPole-v1", "count": 1, "key": "k", "holder": "test", "timeout": 5}
    request["protocol"] = VERSION
    (first,) = box.call("lease", **request)
    box.kill()
    box.start()
    (second,) = box.call("lease", **request)
    assert (second["lease"], box.status()["leases"]) == (first["lease"], 1)


@pytest.mark.slow
def test_a_stock_lease_keeps_its_deadline_across_a_restart(serve):
    box = serve("--import", "sims")
    lease = box.proxy().acquire("Walk-v0", pause=1000, call_timeout=1.5)
    box.kill()
    box.start()
    with box.proxy() as proxy, pytest.raises(TimeoutError, match=r"^EnvTimeout: .*1.5 s"):
        proxy.reset(lease)
        proxy.step(lease, 0)


@pytest.mark.slow
def test_a_stock_acquire_that_the_daemons_death_cut_short_holds_no_worker(serve, tmp_path):
    box, marks = serve("--import", "sims", "--grace", 0.1), tmp_path / "marks"
    with ThreadPoolExecutor() as pool:
        acquiring = pool.submit(lambda: box.proxy().acquire("Walk-v0", start_pause=5, marks=str(marks)))
        wait_until(marks.exists)
        box.kill()
        assert isinstance(acquiring.exception(), ConnectionClosedError)
    box.start()
    wait_until(lambda: not box.held())


@pytest.mark.slow
def test_two_daemons_cannot_share_a_state_directory(serve):
    box = serve()
    second = run_farm("serve", "--host", "127.0.0.1", "--port", 0, "--state-dir", box.state)
    assert second.returncode == 1
    assert "Another daemon" in second.stderr
    assert box.call("ping") == "pong"


@pytest.mark.slow
def test_stale_and_half_written_state_is_cleaned_up_and_no_stranger_is_signalled(serve):
    box = serve("--workers", 2, "--grace", 1000)
    envs = [farm_client.make("CartPole-v1", box.address, on_crash="replay") for _ in range(2)]
    twin = gymnasium.make("CartPole-v1")
    assert_same(envs[0].reset(seed=0), twin.reset(seed=0))
    rebooted, foreign = (box.state / "workers" / worker["name"] for worker in box.held())
    box.kill()
    box.kill_processes(f"workers/{rebooted.name}")
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as stranger:
        status_block.open_block(str(rebooted)).pid = stranger.pid
        config = json.loads((foreign / "config.json").read_text())
        (foreign / "config.json").write_text(json.dumps(config | {"protocol": 999}))
        (box.state / "leases" / "0badc0de.json").write_text('{"id": "0bad')
        (box.state / "workers" / "w0badc0de").mkdir()
        (box.state / "farm.json").write_text("")
        box.start()
        wait_until(lambda: not box.processes())
        assert box.status()["room"] == 0, "their holders are alive, and may recover"
        assert not (box.state / "leases" / "0badc0de.json").exists()
        assert_same(envs[0].step(0), twin.step(0))
        box.stop()
        assert stranger.poll() is None
        stranger.kill()


def test_a_state_directory_of_a_later_format_is_refused_and_left_alone(tmp_path):
    (tmp_path / "farm.json").write_text('{"format": 99}')
    result = run_farm("serve", "--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path)
    assert "Upgrade envfarm" in result.stderr
    assert (tmp_path / "farm.json").read_text() == '{"format": 99}'


@pytest.mark.slow
def test_a_worker_with_neither_daemon_nor_holder_exits(serve, tmp_path):
    marks = tmp_path / "marks"
    box = serve("--import", "sims", "--orphan-timeout", 0.2)
    with farm_client.make("Walk-v0", box.address) as held, box.proxy() as proxy:
        proxy.acquire("Walk-v0", marks=str(marks))
        box.kill()
        wait_until(lambda: len(box.processes()) == 2)
        assert "closed" in marks.read_text()
        play_alike(held, Walk(), 3)
        box.start()


@pytest.mark.slow
def test_stop_with_keep_workers_is_a_planned_restart(serve):
    box = serve("--import", "sims")

    def restart(step):
        if step == 4:
            assert run_farm("stop", "--keep-workers", box.address).returncode == 0
            assert box.daemon.wait(30) == 0
            box.start()

    with farm_client.make("Walk-v0", box.address) as env:
        pid = env.call("pid")
        play_alike(env, Walk(), 8, before_step=restart)
        assert box.pid_of(env) == pid


@pytest.mark.slow
def test_replay_outlasts_the_loss_of_the_whole_farm_with_its_state(serve):
    box = serve("--import", "sims")

    def reinstall(step):
        if step == 14:
            box.stop()
            shutil.rmtree(box.state)
            box.start()

    with farm_client.make("Walk-v0", box.address, on_crash="replay") as env:
        play_alike(env, Walk(), 30, before_step=reinstall)


@pytest.mark.slow
def test_a_crash_while_the_daemon_is_down_waits_for_it_and_loses_nothing(serve):
    box = serve("--import", "sims")
    local = Walk()
    with farm_client.make("Walk-v0", box.address, on_crash="replay", acquire_timeout=1) as env:
        play_alike(env, local, 3)
        pid = env.call("pid")
        box.kill()
        os.kill(pid, signal.SIGKILL)
        pending = env.step_async(1)
        with pytest.raises(FarmUnavailable):
            pending.result()
        box.start()
        assert_same(pending.result(), local.step(1))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_100_workers_are_adopted_with_their_leases(serve):
    box = serve("--workers", 100)
    with farm_client.make_vec("CartPole-v1", 100, box.address, envs_per_worker=1) as envs:
        before = {worker["pid"]: worker["lease"] for worker in box.held()}
        local = gymnasium.make_vec("CartPole-v1", 100, "sync")
        play_alike(envs, local, 6, before_step=lambda step: {2: box.kill, 4: box.start}.get(step, int)())
        assert {worker["pid"]: worker["lease"] for worker in box.held()} == before
        assert len(before) == 100
