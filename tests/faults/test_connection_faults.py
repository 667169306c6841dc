"""Connections break, and clients are interrupted, killed or cut off."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest

import farm_client
from farm_client import FarmFull, LeaseLost
from harness import (
    SUPPORT,
    Relay,
    assert_same,
    clean_environment,
    interrupt_at_random,
    play_alike,
    wait_until,
)
from sims import Gate, Walk, fresh, picture


def test_a_lost_reply_is_sent_again_and_the_step_ran_once(reusing_box, tmp_path):
    marks, local = tmp_path / "marks", Walk()
    with Relay(reusing_box.address) as relay:
        with farm_client.make(fresh(Walk, pause=1e-6, marks=str(marks)), relay.address) as env:
            play_alike(env, local, 2)
            carried, relay.drop_replies = relay.bytes_to_client, True
            pending = env.step_async(1)
            wait_until(lambda: relay.bytes_to_client > carried)
            relay.cut()
            relay.drop_replies = False
            assert_same((pending.result(), env.step(2)), (local.step(1), local.step(2)))
        assert marks.read_text().count("stepping") == 4


@pytest.mark.slow
def test_a_silent_connection_is_replaced_at_the_deadline_and_no_episode_is_lost(reusing_box):
    local = Walk()
    with (
        Relay(reusing_box.address) as relay,
        farm_client.make(fresh(Walk), relay.address, call_timeout=1) as env,
    ):
        play_alike(env, local, 2)
        carried, relay.drop_replies = relay.bytes_to_client, True
        pending = env.step_async(1)
        wait_until(lambda: relay.bytes_to_client > carried)
        relay.drop_replies = False
        assert_same(pending.result(), local.step(1))


@pytest.mark.slow
def test_cuts_at_any_moment_change_nothing_also_under_compression(reusing_box):
    factory = fresh(
        observation_space=gymnasium.spaces.Box(0, 255, (200, 200), "uint8"),
        on_reset=lambda env: (picture(env, False), {}),
        on_step=lambda env, _: (picture(env, False), env.time, env.time == 150, False, {}),
    )
    done, cuts_in_step = threading.Event(), []
    with Relay(reusing_box.address) as relay, ThreadPoolExecutor() as pool:

        def cut_again_and_again():
            # Gaps grow while a step lasts, since on a busy box a reconnection may fit none of the usual.
            for gap in np.random.default_rng(0).exponential(0.03, 10_000):
                if done.wait(min(gap * 1.5 ** len(cuts_in_step), 5)):
                    return
                cuts_in_step.append(relay.cut())

        def before_step(step):
            cuts_in_step.clear()
            if step % 50 == 0:
                relay.cut()

        with farm_client.make_vec(factory, 3, relay.address, envs_per_worker=2) as envs:
            pool.submit(cut_again_and_again)
            try:
                local = gymnasium.vector.SyncVectorEnv([factory] * 3)
                play_alike(envs, local, 400, before_step=before_step)
            finally:
                done.set()


def test_ctrl_c_in_mid_step_leaves_the_env_usable_and_never_gives_that_steps_reply(reusing_box, tmp_path):
    (gate := tmp_path / "gate").touch()
    with farm_client.make(fresh(Gate, gate=str(gate)), reusing_box.address) as env:
        env.reset()
        pending = env.step_async(0)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
            pending.result()
        gate.unlink()
        assert env.step(0)[4] == {"time": 2}


def test_interrupts_at_random_moments_never_repeat_a_step_or_mix_up_replies(reusing_box):
    def echo(env, action):
        env.seen = [*getattr(env, "seen", []), action]
        return action, 0.0, False, False, {}

    with farm_client.make(fresh(on_step=echo), reusing_box.address) as env:
        env.reset()
        observations = interrupt_at_random(lambda action: env.step(action)[0], 3000)
        seen = env.get_wrapper_attr("seen")
    assert observations == {action: action for action in observations}
    assert len(seen) >= len(observations)
    assert seen == sorted(set(seen))


def test_closing_from_another_thread_ends_a_step_and_frees_the_lease(shared_box, tmp_path):
    marks = tmp_path / "marks"
    env = farm_client.make(fresh(Walk, pause=100, marks=str(marks)), shared_box.address)
    env.reset()
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(env.step, 0)
        wait_until(lambda: "stepping" in marks.read_text())
        env.close()
        with pytest.raises(LeaseLost, match="closed"):
            stuck.result()
    wait_until(lambda: "closed" in marks.read_text() and not shared_box.held())


def start_trainer(address, script):
    command = [sys.executable, "-c", f"import farm_client, os, sims, time\n{script}"]
    environment = clean_environment(FARM_ADDRESS=address)
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def test_ctrl_c_in_a_trainer_is_a_quiet_exit_that_frees_the_lease(shared_box, tmp_path):
    marks = tmp_path / "marks"
    script = f"""
try:
    with farm_client.make(sims.Walk, pause=100, marks={str(marks)!r}) as env:
        env.reset(), env.step(0)
except KeyboardInterrupt:
    pass
"""
    with start_trainer(shared_box.address, script) as trainer:
        wait_until(lambda: marks.exists() and "stepping" in marks.read_text())
        trainer.send_signal(signal.SIGINT)
        assert trainer.communicate(timeout=30) == ("", "")
    assert shared_box.status()["leases"] == 0


@pytest.mark.slow
def test_a_killed_clients_env_is_freed_though_its_forked_child_lives(serve):
    box = serve("--grace", 0.5)
    script = (
        "env = farm_client.make('CartPole-v1')\nif pid := os.fork(): print(pid, flush=True)\ntime.sleep(100)"
    )
    with start_trainer(box.address, script) as trainer:
        child = int(trainer.stdout.readline())
        assert box.status()["leases"] == 1
        trainer.kill()
        try:
            wait_until(lambda: box.status()["leases"] == 0)
        finally:
            os.kill(child, signal.SIGKILL)


@pytest.mark.slow
def test_an_idle_lease_is_taken_back_only_for_someone_who_waits(serve):
    box = serve("--workers", 1, "--idle-timeout", 5)
    with farm_client.make("CartPole-v1", box.address) as idle:
        idle.reset()
        with pytest.raises(FarmFull):
            farm_client.make("CartPole-v1", box.address, acquire_timeout=0)
        with farm_client.make("CartPole-v1", box.address) as taker:
            with pytest.raises(farm_client.EnvCrashed, match="--idle-timeout"):
                idle.step(0)
            play_alike(taker, gymnasium.make("CartPole-v1"), 5)


@pytest.mark.slow
def test_a_vanished_hosts_envs_are_freed(tmp_path):
    """Loopback goes down in a namespace of our own: one stream is silent, and one has a reply under way."""
    script = f"""
import subprocess, time, farm_client, harness
link = lambda state: subprocess.run(["ip", "link", "set", "lo", state], check=True)
link("up")
box = harness.Box({str(tmp_path)!r}, "--import", "sims", "--grace", 1)
try:
    envs = [farm_client.make("Walk-v0", box.address, pause=1) for _ in range(2)]
    envs[0].reset(), envs[0].step_async(0)
    link("down")
    harness.wait_until(lambda: box.log.count("without a stream") == 2, 90)
finally:
    box.stop()
"""
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", script]
    subprocess.run(command, env=clean_environment(), cwd=SUPPORT, check=True)
