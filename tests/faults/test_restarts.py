"""Restarts in bad conditions, and stops that meet resistance."""

import contextlib
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import gymnasium
import pytest

import farm_client
from farm_client import CannotSnapshot, FarmFull
from harness import assert_same, ids, play_alike, run_farm, take, wait_until
from namespaces import isolated
from sims import Walk

pytestmark = pytest.mark.slow


def test_a_restart_whose_check_fails_serves_its_episodes_and_exits_if_it_has_none(serve):
    box = serve("--import", "daemon_sims", "--env", "Licensed-v0", "--workers", 2)

    def restart(step):
        if step == 3:
            box.kill()
            (box.folder / "no-licence").touch()
            box.start()

    with farm_client.make("Licensed-v0", box.address) as env:
        play_alike(env, Walk(), 20, before_step=restart)
        assert "warning check failed" in box.log and "no licence is free" in box.log
        assert box.pid_of(env)
        box.kill()
        box.kill_processes()
        wait_until(lambda: not box.processes())
        # The dead worker's lease has the only reservation, which must not excuse the check.
        place = ["--host=127.0.0.1", "--port=0", "--state-dir", box.state]
        result = run_farm("serve", *place, *box.flags, "--workers=1", cwd=box.folder)
        assert result.returncode == 1 and "no licence is free" in result.stderr


def small_disk(folder):
    """Mounts one there, and returns a function that fills it with the file "filler"."""
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder], check=True)

    def fill():
        with contextlib.suppress(OSError), open(folder / "filler", "ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    return fill


@isolated
def test_a_copy_that_is_made_on_a_full_disk_waits_until_it_could_be_replayed(serve, tmp_path):
    """Only the snapshots' folder is full, as when a dying worker leaves just enough room for the next."""
    box, snapshots = serve("--workers", 3, folder=tmp_path), tmp_path / "state" / "snapshots"
    fill = small_disk(snapshots)
    twin = gymnasium.make("CartPole-v1")
    with farm_client.make("CartPole-v1", box.address, on_crash="replay", acquire_timeout=5) as env:
        play_alike(env, twin, 3)
        snapshot = env.snapshot()
        fill()
        with pytest.raises(CannotSnapshot, match=r"(?s)No space left.*a snapshot of its own"):
            farm_client.resume(snapshot)
        with ThreadPoolExecutor() as pool:
            restoring = pool.submit(env.restore, snapshot)
            assert not wait([restoring], timeout=1).done
            (snapshots / "filler").unlink()
            restoring.result()
        box.kill_worker(env)
        assert_same(env.step(0), twin.step(0))


@isolated
def test_a_full_state_directory_costs_no_episode(serve, tmp_path):
    fill = small_disk(state := tmp_path / "state")
    box = serve("--tls", "--workers", 3, "--grace", 1000, folder=tmp_path)
    env = farm_client.make("CartPole-v1", box.address)
    twin = gymnasium.make("CartPole-v1")
    (grant,) = take(box)
    fill()
    box.kill()
    box.start()
    assert box.pid_of(env) and "state not saved" in box.log

    with pytest.raises(FarmFull, match="No space left"):  # and so the worker is not given up
        box.call("replace", timeout=20, reason="move", **ids(grant))
    (worker,) = [one for one in box.held() if one["name"] == grant["worker"]]
    os.kill(worker["pid"], signal.SIGKILL)
    crash = wait_until(lambda: box.call("connect", **ids(grant))["crash"])
    assert "state directory" in crash["cause"]
    fill()
    with pytest.raises(FarmFull, match="No space left"):
        box.call("replace", timeout=0, **ids(grant))
    with ThreadPoolExecutor() as pool:
        replacing = pool.submit(box.call, "replace", timeout=20, **ids(grant))
        box.call("connect", id=env.lease_id, stock=True)  # a change that cannot be saved yet
        (state / "filler").unlink()
        assert replacing.result()["ticket"]
    wait_until(lambda: '"stock":true' in (state / "leases" / f"{env.lease_id[:8]}.json").read_text())
    play_alike(env, twin, 10)
    env.close()
    box.stop()
    fill()
    result = run_farm("serve", "--host=127.0.0.1", "--port=0", "--state-dir", state)
    assert result.returncode == 1 and "No space left" in result.stderr


def test_sighup_leaves_the_workers_to_the_next_daemon(serve):
    box = serve(prefix=["env", "--default-signal=HUP"])

    def hang_up(step):
        if step == 20:
            box.daemon.send_signal(signal.SIGHUP)
            assert box.daemon.wait(30) == 0
            assert "left to the next daemon" in box.log
            box.start()

    with farm_client.make("CartPole-v1", box.address) as env:
        pid = box.pid_of(env)
        play_alike(env, gymnasium.make("CartPole-v1"), 25, before_step=hang_up)
        assert box.pid_of(env) == pid


def test_counters_start_from_0_after_a_restart(serve):
    box = serve()
    with farm_client.make("CartPole-v1", box.address) as env:
        env.reset(), env.step(0)
        box.kill()
        box.start()
        assert (box.status()["steps"], box.status()["resets"]) == (0, 0)
        env.step(0)
    box.call("renew")
    wait_until(lambda: "worker stopped" in box.log)
    assert (box.status()["steps"], box.status()["resets"]) == (1, 0)


def test_a_worker_and_keeper_that_are_frozen_can_be_replaced_and_stopped(serve):
    box = serve("--workers", 1, "--grace", 1000)
    (grant,) = take(box)

    def freeze():
        wait_until(lambda: box.held()[0]["state"] == "held")
        for process in box.processes():
            process.suspend()

    freeze()
    assert box.call("replace", timeout=20, **ids(grant))["ticket"]
    box.kill()
    box.start()  # so that they are not its children
    freeze()
    assert run_farm("stop", box.address).returncode == 0
    assert not box.processes()


def test_stop_waits_for_a_close_within_its_deadline_and_names_a_worker_that_it_cannot_end(serve, tmp_path):
    """Two farms at once, since each case takes as long as the daemon's patience."""
    closing, gate = serve("--import", "daemon_sims", "--workers", 1), tmp_path / "gate"
    gate.touch()
    with closing.proxy() as proxy:
        proxy.acquire("Archiving-v0", gate=str(gate), workers=str(closing.state / "workers"))
    stuck = serve("--grace", 1000)
    (grant,) = take(stuck)
    # While its FIFO has a reader, a keeper is alive to the daemon, whatever signals it is sent.
    with open(stuck.state / "workers" / grant["worker"] / "orders", "rb"), ThreadPoolExecutor() as pool:
        stopping = pool.submit(run_farm, "stop", closing.address)
        try:
            refusal = run_farm("stop", stuck.address)
            assert refusal.returncode == 1 and grant["worker"] in refusal.stderr
            assert stuck.daemon.wait(30) == 1 and grant["worker"] in stuck.log.splitlines()[-1]
            wait_until(lambda: closing.log.count("info waiting") >= 2)
            assert not stopping.done()
        finally:
            gate.unlink()
        assert stopping.result().returncode == 0
    assert (tmp_path / "archive").exists() and not closing.processes()
