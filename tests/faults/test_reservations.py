"""What becomes of a lease whose stream, worker or daemon is away for a while."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest

import farm_client
from farm_client import FarmFull, LeaseLost
from harness import Relay, ids, is_alive, play_alike, take, wait_until

pytestmark = pytest.mark.slow


def pid_of(box, grant):
    return wait_until(lambda: {one["name"]: one["pid"] for one in box.held()}[grant["worker"]])


def test_a_lease_without_a_stream_is_a_crash_also_after_a_restart(serve):
    box = serve("--workers", 2, "--grace", 0.1)
    kept, released = take(box, 2)
    wait_until(lambda: box.status()["room"] == 2 and not box.held())
    assert box.call("release", id=released["lease"])
    with pytest.raises(LeaseLost, match="released"):
        box.call("connect", **ids(released))
    box.kill()
    box.start()
    assert (box.status()["room"], box.status()["deaths"]) == (2, 0)
    assert "without a stream (--grace)" in box.call("connect", **ids(kept))["crash"]["cause"]
    successor = box.call("replace", timeout=20, **ids(kept))
    assert successor["lease"] == kept["lease"] and successor["ticket"]


def test_replay_outlasts_an_outage_longer_than_the_grace_time(serve):
    box = serve("--workers", 1, "--grace", 0.1)

    def outage(step):
        if step == 5:
            relay.drop_replies = True
            relay.cut()
            wait_until(lambda: not box.held())
            relay.drop_replies = False
            relay.cut()

    with (
        Relay(box.address) as relay,
        farm_client.make("CartPole-v1", relay.address, on_crash="replay") as env,
    ):
        play_alike(env, gymnasium.make("CartPole-v1"), 40, before_step=outage)


def test_no_clock_runs_while_the_daemon_is_stopped(serve):
    box = serve("--workers", 1, "--grace", 3, "--idle-timeout", 3)
    (grant,) = take(box)
    wait_until(lambda: box.held()[0]["state"] == "held")
    with ThreadPoolExecutor() as pool:
        box.call("connect", **ids(grant))
        waiting = pool.submit(take, box, timeout=3)
        wait_until(lambda: box.status()["waiting"])
        box.daemon.send_signal(signal.SIGSTOP)
        time.sleep(4)  # past the grace time, the idle timeout and the request's own
        box.daemon.send_signal(signal.SIGCONT)
        assert box.call("connect", **ids(grant))["ticket"]
        box.call("release", id=grant["lease"])
        assert waiting.result()


def test_a_death_while_the_daemon_is_down_costs_no_reservation(serve):
    box = serve("--workers", 1, "--grace", 1000)
    (grant,) = take(box)
    pid = pid_of(box, grant)
    box.kill()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not box.processes())
    box.start()
    with pytest.raises(FarmFull):
        take(box, timeout=0)
    assert "SIGKILL" in box.call("connect", **ids(grant))["crash"]["cause"]
    assert box.call("replace", timeout=20, **ids(grant))["ticket"]


@pytest.mark.filterwarnings("ignore:.*moved to a new worker")
def test_envs_stay_and_go_on_while_no_successor_knows_their_id(serve, tmp_path):
    module = tmp_path / "box0" / "mine.py"
    module.parent.mkdir()
    entry = "gymnasium.envs.classic_control:CartPoleEnv"
    module.write_text(f"import gymnasium\ngymnasium.register('Mine-v0', {entry!r}, max_episode_steps=500)")
    box = serve("--import", "mine", "--workers", 3)
    local = gymnasium.make_vec("CartPole-v1", 2, "sync")
    with farm_client.make_vec("Mine-v0", 2, box.address, envs_per_worker=2) as envs:
        (before,) = box.held()
        module.write_text("")
        box.call("renew")
        wait_until(lambda: play_alike(envs, local, 30) or box.status()["replacements"] >= 2, 60)
        play_alike(envs, local, 30)
        assert is_alive(before["pid"])


def test_a_lease_may_have_several_former_workers_also_across_a_restart(serve):
    box = serve("--workers", 6, "--grace", 1000)
    grants = take(box)
    for _ in range(3):
        grants.append(box.call("replace", timeout=20, reason="overlap", **ids(grants[-1])))
    first, second, third, fourth = grants
    box.kill()
    box.start()
    assert all(box.call("connect", **ids(grant))["ticket"] for grant in grants)

    box.call("leave", **ids(fourth))
    assert box.call("connect", id=first["lease"])["worker"] == third["worker"]
    assert box.call("expire", **ids(first))["crash"]["timed_out"]
    assert box.call("connect", **ids(second))["ticket"]
    successor = box.call("replace", timeout=20, reason="crash", **ids(first))
    assert successor["worker"] not in [grant["worker"] for grant in grants]
    wait_until(lambda: [one["name"] for one in box.held()] == [successor["worker"]])


def test_a_small_request_says_who_it_waits_behind(serve):
    box = serve("--workers", 2, "--grace", 1000)
    (grant,) = take(box)
    with ThreadPoolExecutor() as pool:
        pool.submit(take, box, 2, timeout=10, holder="gpu1:4276")
        wait_until(lambda: box.status()["waiting"])
        with pytest.raises(
            FarmFull, match=r"behind gpu1:4276, who asked first for 2 workers.*acquire_timeout"
        ):
            farm_client.make("CartPole-v1", box.address, acquire_timeout=0)
        box.call("release", id=grant["lease"])
