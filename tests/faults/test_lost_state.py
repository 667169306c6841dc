"""What a holder has, and is told, when a worker goes while it uses another feature."""

import contextlib
import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import farm_client
from farm_client import EnvCrashed, Policy
from harness import Relay, assert_same, learn, play_alike, sync, wait_until
from interrupts import interrupt, run_with
from sims import Walk

slow = pytest.mark.slow


def kill(box, lease=None):
    for worker in box.held():
        if lease is None or lease.startswith(worker["lease"]):
            os.kill(worker["pid"], signal.SIGKILL)


def always(action):
    return Policy(lambda observations: np.full(len(observations), action))


def assert_rollout_alike(rollout, local):
    for actions, rewards in zip(rollout.actions, rollout.rewards, strict=True):
        observations, expected, *_ = local.step(actions)
        assert_same(rewards, expected)
    assert_same(rollout.next_observations, observations)


@slow
def test_rollouts_with_new_weights_return_while_envs_are_spread_over_several_workers(serve):
    box = serve("--allow-code", "--recycle-resets", 1)
    local = sync(Walk, 3)
    local.envs[:] = [Walk(length, remember=False) for length in (2, 11, 40)]
    kwargs = [{"length": env.length, "remember": False} for env in local.envs]
    with (
        pytest.warns(UserWarning, match="moved to a new worker"),
        farm_client.make_vec(Walk, 3, box.address, env_kwargs=kwargs, envs_per_worker=3) as envs,
    ):
        envs.reset(seed=0), local.reset(seed=0)
        for number in range(12):
            pending = envs.rollout_async(Policy(lambda rows, n=number: np.full(len(rows), n % 3)), 4)
            assert pending.wait(30)
            assert_rollout_alike(pending.result(), local)


@slow
def test_a_rollout_that_runs_ahead_keeps_the_base_that_its_holder_knows(serve):
    box = serve("--allow-code")
    options = {"on_crash": "replay", "journal_bytes": 4000, "envs_per_worker": 2}
    local = sync(lambda: Walk(10**6), 2)
    with (
        Relay(box.address) as relay,
        farm_client.make_vec(Walk, 2, relay.address, length=10**6, **options) as envs,
    ):
        envs.reset(seed=0), local.reset(seed=0)
        for _ in range(3):
            assert_rollout_alike(envs.rollout(always(1), 100), local)
        relay.drop_replies = True
        pending = [envs.rollout_async(always(2), 100) for _ in range(2)]
        wait_until(lambda: box.held()[0]["steps"] == 1000)
        kill(box)
        relay.drop_replies = False
        for one in pending:
            assert_rollout_alike(one.result(), local)


@slow
@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize("victim", [0, -1])
def test_packed_envs_that_are_moving_after_a_restore_replay_exactly(serve, victim, spread):
    box = serve("--recycle-resets", 2)
    kwargs = [{"max_episode_steps": steps} for steps in (3, 30)]
    local = gymnasium.vector.SyncVectorEnv([lambda k=k: gymnasium.make("Pendulum-v1", **k) for k in kwargs])
    options = {"on_crash": "replay", "envs_per_worker": 2, "env_kwargs": kwargs}

    def play(steps):
        for action in np.linspace(-1, 1, 2 * steps, dtype=np.float32).reshape(-1, 2, 1):
            assert_same(envs.step(action), local.step(action))

    with farm_client.make_vec("Pendulum-v1", 2, box.address, **options) as envs:
        envs.reset(seed=0), local.reset(seed=0)
        play(9 if spread else 1)
        envs.restore(envs.snapshot())
        play(1 if spread else 8)
        workers = sorted(box.held(), key=lambda worker: worker["age"])
        assert len(workers) == 2
        os.kill(workers[victim]["pid"], signal.SIGKILL)
        play(40)
        wait_until(lambda: box.status()["replay_snapshots"] == 0)


@pytest.mark.parametrize("seed", [0, None])
def test_a_native_vector_replays_exactly(shared_box, seed):
    options = {"native": True, "on_crash": "replay", "envs_per_worker": 4}
    with farm_client.make_vec("CartPole-v1", 4, shared_box.address, **options) as envs:
        envs.reset(seed=seed)
        with envs.fork()[0] as twin:
            lease = envs._driver.leases[0].grant.lease
            for step in range(60):
                if step % 20 == 10:
                    kill(shared_box, lease)
                assert_same(envs.step(np.ones(4, int)), twin.step(np.ones(4, int)))


@pytest.mark.parametrize("on_crash", ["raise", "truncate"])
def test_whatever_needs_a_lost_episode_raises_until_the_next_reset(shared_box, on_crash):
    with farm_client.make(Walk, shared_box.address, on_crash=on_crash) as env:
        env.reset(seed=0)
        env.set_wrapper_attr("drift", 2.0)
        kill(shared_box, env.lease_id)
        if on_crash == "raise":
            with pytest.raises(EnvCrashed):
                env.call("observe")
        for ask in (lambda: env.call("pid"), lambda: env.apply(id), lambda: env.get_wrapper_attr("time")):
            with pytest.raises(ResetNeeded, match="lost in a crash"):
                ask()
        assert env.get_wrapper_attr("drift") == 2.0
        env.reset()
        assert env.get_wrapper_attr("time") == 0


def test_a_crash_before_any_use_loses_nothing(shared_box):
    with farm_client.make("CartPole-v1", shared_box.address, on_crash="truncate") as env:
        kill(shared_box, env.lease_id)
        assert env.get_wrapper_attr("gravity") == 9.8


@slow
def test_the_info_of_a_truncation_has_the_cause(shared_box):
    with farm_client.make(Walk, shared_box.address, on_crash="truncate", call_timeout=1) as env:
        env.reset()
        kill(shared_box, env.lease_id)
        assert "SIGKILL" in env.step(0)[4]["crash_cause"]
        env.reset()
        env.set_wrapper_attr("pause", 100)
        assert "deadline of 1 s" in env.step(0)[4]["crash_cause"]


def test_attributes_that_an_earlier_holder_set_outlive_a_crash(shared_box):
    with farm_client.make("CartPole-v1", shared_box.address) as first:
        first.set_wrapper_attr("gravity", 3.0)
        with farm_client.attach(first.lease_id, shared_box.address) as env:
            kill(shared_box, env.lease_id)
            with pytest.raises(EnvCrashed):
                env.reset()
            env.reset()
            assert env.get_wrapper_attr("gravity") == 3.0


@slow
@pytest.mark.parametrize("fault", ["death", "cut"])
def test_a_live_holder_keeps_its_snapshots_and_its_connection_by_default(serve, fault):
    box = serve("--grace", 1)
    local = gymnasium.make("CartPole-v1")
    with Relay(box.address) as relay, farm_client.make("CartPole-v1", relay.address) as env:
        env.reset(seed=0), local.reset(seed=0)
        snapshot = env.snapshot()
        kill(box) if fault == "death" else relay.cut()
        learn(7)
        if fault == "death":
            with pytest.raises(EnvCrashed, match="SIGKILL"):
                env.step(0)
            env.restore(snapshot)
        assert_same(env.step(0), local.step(0))


@slow
@pytest.mark.parametrize("on_crash", ["raise", "truncate", "replay"])
def test_an_env_whose_worker_was_taken_back_goes_on_with_another(serve, on_crash):
    box = serve("--workers", 1, "--idle-timeout", 1)
    local = gymnasium.make("CartPole-v1")
    with farm_client.make("CartPole-v1", box.address, on_crash=on_crash) as env:
        env.reset(seed=0), local.reset(seed=0)
        snapshot = env.snapshot()
        with farm_client.make("CartPole-v1", box.address):
            learn(2)
        if on_crash == "replay":
            assert_same(env.step(0), local.step(0))
        elif on_crash == "truncate":
            assert "--idle-timeout" in env.step(0)[4]["crash_cause"]
        else:
            with pytest.warns(UserWarning, match="--idle-timeout"):
                env.reset()
        play_alike(env, local, 3)
        env.restore(snapshot)


@slow
@pytest.mark.parametrize("job", ["snapshot", "fork"])
def test_ctrl_c_leaves_no_snapshot_that_nobody_can_close(serve, job):
    box = serve("--grace", 1, "--workers", 64)
    with farm_client.make("CartPole-v1", box.address) as env:
        env.reset(seed=0)
        made = []
        for line in range(0, 3000, 11 if job == "snapshot" else 47):
            if not run_with(interrupt, line, lambda: made.append(getattr(env, job)())):
                break
        assert line > 100 and made
        for finished in made:  # an interrupt that lands in a finalizer lets its call finish too
            (finished if job == "snapshot" else finished[0]).close()
        wait_until(lambda: not box.status()["snapshots"])


@slow
@pytest.mark.parametrize("on_crash", ["raise", "replay"])
def test_a_snapshot_whose_reply_died_with_its_worker_is_freed(serve, on_crash):
    box = serve()

    def kill_after_the_fork():
        wait_until(lambda: box.processes("snapshots"))
        kill(box)
        relay.drop_replies = False

    with (
        Relay(box.address) as relay,
        farm_client.make("CartPole-v1", relay.address, on_crash=on_crash) as env,
    ):
        relay.drop_replies = True
        threading.Thread(target=kill_after_the_fork).start()
        with contextlib.suppress(EnvCrashed):
            env.snapshot(keep=1000).close()
        wait_until(lambda: not box.status()["snapshots"])


@slow
def test_what_is_closed_while_the_daemon_is_down_is_freed_once_it_is_back(serve):
    box = serve()
    with farm_client.make("CartPole-v1", box.address, on_crash="replay") as env:
        snapshot = env.snapshot(keep=1000)
        env.restore(snapshot)  # so that it has an automatic one too
        box.kill()
        snapshot.close()
    box.start()
    wait_until(lambda: not box.processes("snapshots"))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"env": "CartPole-v1"}, {"env": "CartPole-v1", "max_episode_steps": 3}),
        ({"env": "CartPole-v1"}, {"env": "CartPole-v1", "wrappers": [gymnasium.wrappers.NormalizeReward]}),
        ({"env": lambda: Walk(3)}, {"env": lambda: Walk(4)}),
    ],
)
def test_a_snapshot_of_an_env_with_other_arguments_is_refused(address, one, other):
    with (
        farm_client.make(address=address, **one) as env,
        farm_client.make(address=address, **other) as source,
    ):
        before = env.reset(seed=0)
        with pytest.raises(ValueError, match=r"other arguments.*resume"):
            env.restore(source.snapshot())
        assert_same(env.reset(seed=0), before)


def test_the_order_of_arguments_does_not_keep_a_snapshot_from_being_restored(address):
    with (
        farm_client.make(Walk, address, length=3, remember=False) as env,
        farm_client.make(Walk, address, remember=False, length=3) as source,
    ):
        source.reset(seed=0)
        env.restore(source.snapshot())
        assert_same(env.step(0), source.step(0))
