"""What a client can use up of a farm, and what it is told when the box has no more."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import psutil
import pytest
from click.testing import CliRunner

import farm_client
from farm.cli import main
from farm_client import FarmFull, LimitExceeded, SnapshotLost
from harness import Relay, assert_same, clean_environment, is_alive, play_alike, wait_until
from namespaces import isolated
from sims import Walk
from teams import Team, farm_token

slow = pytest.mark.slow
CARTPOLE = "CartPole-v1"

TRAINERS = {
    "rollout": "envs.rollout(farm_client.Policy(lambda rows: [0] * len(rows)), 100_000)",
    "step": "envs.set_attr('pause', 500); envs.step([0])",
}


@slow
@pytest.mark.parametrize(("call", "restart"), [("rollout", False), ("step", True)])
def test_a_trainer_that_is_killed_in_a_long_call_is_freed_after_the_grace_time(
    serve, tmp_path, call, restart
):
    box, marks = serve("--import", "sims", "--allow-code", "--workers", 1, "--grace", 1), tmp_path / "marks"
    script = f"""import farm_client
envs = farm_client.make_vec("Walk-v0", 1, {box.address!r}, pause=0.05, marks={str(marks)!r})
envs.reset(); {TRAINERS[call]}"""
    with subprocess.Popen([sys.executable, "-c", script], env=clean_environment()) as trainer:
        try:
            wait_until(lambda: marks.exists() and "stepping" in marks.read_text())
            if restart:
                box.kill()
                box.start()
        finally:
            trainer.kill()
    farm_client.make(CARTPOLE, box.address, acquire_timeout=20).close()
    assert "closed" in marks.read_text() and not box.status()["crashes"]


@slow
def test_a_trainer_that_reconnects_in_a_long_call_keeps_its_worker(serve):
    box, twin = serve("--import", "sims", "--grace", 1), Walk()
    with (
        Relay(box.address) as relay,
        farm_client.make("Walk-v0", relay.address, pause=6) as env,
        ThreadPoolExecutor() as pool,
    ):
        assert_same(env.reset(seed=0), twin.reset(seed=0))
        step = pool.submit(env.step, 1)
        wait_until(lambda: box.held()[0]["busy"])
        relay.cut()
        assert_same(step.result(), twin.step(1))


def test_the_operator_can_see_and_free_a_snapshot(shared_box):
    def farm(*arguments):
        return CliRunner().invoke(main, [*arguments, shared_box.address])

    with farm_client.make(CARTPOLE, shared_box.address) as env:
        snapshot, lease = env.snapshot(keep=600), env.lease_id[:8]
    (name,) = [one["name"] for one in shared_box.status()["snapshot_list"] if one["lease"] == lease]
    assert name in farm("status").output
    assert f"released {name}" in farm("release", name).output
    assert farm("release", name).exit_code == 1
    with pytest.raises(SnapshotLost, match="farm release"):
        farm_client.resume(snapshot)


@slow
@isolated
def test_old_logs_give_way_in_a_small_state_directory(serve, tmp_path):
    (state := tmp_path / "state").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", state], check=True)
    box = serve("--import", "sims", "--workers", 12, folder=tmp_path)
    for _ in range(14):
        with farm_client.make("Walk-v0", box.address, acquire_timeout=5) as env:
            env.call("shout", 2)
            (worker,) = [one["name"] for one in box.held() if env.lease_id.startswith(one["lease"])]
    assert len(box.call("logs", worker=worker)) > 1 << 19
    envs = []
    for _ in range(12):  # nor do the logs of live workers take the last of the room
        envs.append(farm_client.make("Walk-v0", box.address, acquire_timeout=5))
        envs[-1].call("shout", 2)
    envs[0].snapshot()


@slow
def test_a_quota_changes_in_place_and_no_token_takes_every_snapshot(serve):
    box = serve("--workers", 4, "--max-snapshots", 4)
    greedy, modest = Team(box, "greedy", "--max-workers", 1), Team(box, "modest")

    def set_quota(*flags):
        assert farm_token(box.state, "set", "greedy", *flags).exit_code == 0
        return greedy.status()["tokens"][0]["max_workers"]

    with farm_client.make(CARTPOLE, greedy.address) as env, ThreadPoolExecutor() as pool:
        waiting = pool.submit(farm_client.make, CARTPOLE, greedy.address)
        wait_until(lambda: greedy.status()["waiting"])
        assert set_quota("--max-workers", 3) == 3
        with waiting.result():
            kept = [env.snapshot()]
            with pytest.raises(LimitExceeded, match="quota"):
                env.snapshot()
            waiting = pool.submit(farm_client.make_vec, CARTPOLE, 2, greedy.address, envs_per_worker=1)
            wait_until(lambda: greedy.status()["waiting"])
            assert set_quota("--max-workers", 1) == 1
            with pytest.raises(FarmFull, match="never fit"):
                waiting.result()
            play_alike(env, gymnasium.make(CARTPOLE), 5)
        assert set_quota("--no-quota") is None
        kept.append(env.snapshot())
        with pytest.raises(LimitExceeded, match=r"other tokens.*--max-snapshots"):
            env.snapshot()
        for team in (modest, box):
            with farm_client.make(CARTPOLE, team.address) as other:
                other.snapshot(keep=60)


@pytest.mark.parametrize("count", [100_000, 10**6, 10**12])
def test_a_fork_that_can_never_fit_says_so(address, count):
    with (
        farm_client.make(CARTPOLE, address) as env,
        pytest.raises((FarmFull, LimitExceeded), match=r"never fit|the limit is"),
    ):
        env.fork(count)


def check_refusal(box, count, cause, has_room=lambda: True):
    """The original, its snapshot and the farm go on afterwards."""
    twin = gymnasium.make(CARTPOLE)
    with farm_client.make(CARTPOLE, box.address, acquire_timeout=600) as env:
        assert_same(env.reset(seed=0), twin.reset(seed=0))
        snapshot, began = env.snapshot(), time.monotonic()
        with pytest.raises(farm_client.FarmError, match=cause):
            env.fork(count)
        assert time.monotonic() - began < 60, "it waited for room"
        wait_until(lambda: has_room() and len(box.status()["workers"]) < 4)
        with farm_client.resume(snapshot) as copy:
            assert_same(copy.step(0), twin.step(0))


@slow
def test_a_fork_past_the_farms_limit_of_open_files_names_it(serve):
    check_refusal(serve("--workers", 40, prefix=["prlimit", "--nofile=64"]), 30, "ulimit -n")


@slow
@pytest.mark.skipif(os.getuid() != 0, reason="needs a user of its own, whose processes can be counted")
def test_a_fork_past_the_farms_limit_of_processes_names_it(serve):
    taken = {getattr(one.info["uids"], "real", 0) for one in psutil.process_iter(["uids"])}
    user = next(uid for uid in range(61000 + os.getpid() % 1000, 65000) if uid not in taken)
    rights = "+dac_override"  # so that it can read the checkout and write the test's folder
    prefix = ["setpriv", f"--reuid={user}", f"--inh-caps={rights}", f"--ambient-caps={rights}"]
    box = serve("--workers", 40, prefix=["prlimit", "--nproc=30", *prefix])

    def has_room():  # those that have ended count until init has reaped them
        return sum(getattr(one.info["uids"], "real", 0) == user for one in psutil.process_iter(["uids"])) < 12

    check_refusal(box, 20, "ulimit -u", has_room)


class Detaching(Walk):
    farm_forkable = True

    def detach(self):
        program = subprocess.Popen(["sleep", "60"], start_new_session=True)
        if not (fork := os.fork()):
            os.setsid()
            time.sleep(60)
            os._exit(0)
        return program.pid, fork


@slow
def test_detached_children_end_when_their_keeper_is_killed_and_those_of_a_copy_do_not(shared_box):
    with farm_client.make(Detaching, shared_box.address) as env, env.fork()[0] as twin:
        children, others = env.call("detach"), twin.call("detach")
        wait_until(lambda: all(os.getsid(pid) == pid for pid in children))
        psutil.Process(shared_box.pid_of(env)).parent().kill()
        wait_until(lambda: not any(map(is_alive, children)))
        assert all(map(is_alive, others)) and twin.reset()


def test_the_children_of_an_env_end_when_its_keeper_is_killed(shared_box):
    with farm_client.make(Walk, shared_box.address) as env:
        child = env.call("fork_a_sleeper")
        psutil.Process(shared_box.pid_of(env)).parent().kill()
        wait_until(lambda: not is_alive(child))
