"""Leaky workers are replaced between episodes, and the holder does not notice."""

import os
import signal
import threading
import warnings
from functools import partial

import ale_py
import gymnasium
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import farm_client
from harness import assert_same, is_alive, play_alike, recorded_warnings, wait_until
from sims import Walk

gymnasium.register_envs(ale_py)
slow = partial(pytest.param, marks=pytest.mark.slow)


def restarts(box):
    return max(worker["restarts"] for worker in box.held())


@pytest.mark.parametrize(
    ("flag", "limit", "episodes_each"),
    [("--recycle-resets", 3, 3), slow("--recycle-steps", 15, 2), ("--recycle-memory", "15MiB", 3)],
)
def test_a_leaky_env_is_replaced_between_episodes_and_its_seeded_stream_goes_on(
    serve, flag, limit, episodes_each
):
    box = serve("--import", "sims", flag, limit)
    local, pids = Walk(remember=False), []
    with farm_client.make("Walk-v0", box.address, remember=False, leak=1 << 20) as env:
        lease, local.drift = env.lease_id, 2.0
        env.set_wrapper_attr("drift", 2.0)
        with recorded_warnings() as caught:
            play_alike(env, local, 20 * episodes_each + 5, before_step=lambda _: pids.append(env.call("pid")))
        assert env.lease_id == lease
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [10 * episodes_each] * 2 + [5]
    assert ["starts afresh" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("name", "mode", "on_crash"),
    [
        ("CartPole-v1", AutoresetMode.NEXT_STEP, "raise"),
        slow("CartPole-v1", AutoresetMode.SAME_STEP, "replay"),
        slow("Humanoid-v5", AutoresetMode.SAME_STEP, "raise"),
        slow("ALE/Breakout-v5", AutoresetMode.NEXT_STEP, "replay"),
    ],
)
def test_packed_envs_move_one_by_one_and_go_on_bit_for_bit(serve, name, mode, on_crash):
    box = serve("--recycle-resets", 3, "--workers", 1)
    limits = [{"max_episode_steps": limit} for limit in (11, 17, 29)]
    local = SyncVectorEnv([partial(gymnasium.make, name, **own) for own in limits], autoreset_mode=mode)
    overlapped = []
    with farm_client.make_vec(
        name, 3, box.address, env_kwargs=limits, autoreset_mode=mode, on_crash=on_crash
    ) as envs:
        play_alike(envs, local, 100, before_step=lambda _: overlapped.append(len(box.held()) == 2))
        assert restarts(box) >= 2
    assert any(overlapped)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_replay_outlasts_a_crash_in_the_middle_of_a_move(serve, victim):
    box = serve("--recycle-resets", 2)
    limits = [{"max_episode_steps": limit} for limit in (5, 40)]
    local = SyncVectorEnv([partial(gymnasium.make, "Pendulum-v1", **own) for own in limits])
    kwargs = {"env_kwargs": limits, "envs_per_worker": 2, "on_crash": "replay"}
    with farm_client.make_vec("Pendulum-v1", 2, box.address, **kwargs) as envs:

        def kill(step):
            if step == 15:
                workers = sorted(box.held(), key=lambda worker: worker["age"])
                assert len(workers) == 2
                os.kill(workers[victim]["pid"], 9)

        play_alike(envs, local, 45, before_step=kill)


@pytest.mark.slow
def test_a_reused_env_is_recycled_across_leases_of_one_episode_each(serve):
    box = serve("--import", "sims", "--reuse", "--recycle-resets", 2, "--workers", 1)
    pids = []
    for _ in range(5):
        with farm_client.make("Walk-v0", box.address) as env:
            env.reset()
            pids.append(env.call("pid"))
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [2, 2, 1]


@pytest.mark.slow
def test_a_due_recycle_waits_for_the_daemon(serve):
    box = serve("--recycle-resets", 1)
    local = gymnasium.make("CartPole-v1")
    with farm_client.make("CartPole-v1", box.address) as env:
        pid = box.pid_of(env)
        box.kill()
        play_alike(env, local, 100)
        assert is_alive(pid)
        box.start()
        wait_until(lambda: env.reset() and not is_alive(pid))


def test_renew_replaces_idle_workers_now_and_held_ones_at_their_next_reset(serve):
    box = serve("--workers", 2)
    with farm_client.make("Pendulum-v1", box.address, max_episode_steps=10) as env, box.proxy() as proxy:
        proxy.release(proxy.acquire("CartPole-v1"))
        held, idle = (worker["pid"] for worker in box.status()["workers"])

        def renew(step):
            if step == 3:
                proxy.renew(workers=5)
                wait_until(lambda: not is_alive(idle) and len(box.status()["workers"]) == 2)
            assert is_alive(held) == (step < 10)

        play_alike(env, gymnasium.make("Pendulum-v1", max_episode_steps=10), 25, before_step=renew)
        assert (box.status()["capacity"], restarts(box)) == (5, 1)


@pytest.mark.slow
def test_shrinking_the_pool_below_what_is_held_ends_no_episode(serve):
    box = serve("--workers", 3)
    with farm_client.make_vec("CartPole-v1", 3, box.address, envs_per_worker=1) as envs:
        local = gymnasium.make_vec("CartPole-v1", 3, "sync")
        play_alike(envs, local, 80, before_step=lambda step: step == 2 and box.call("renew", workers=2))
        assert [worker["restarts"] for worker in box.held()] == [1, 1, 1]
    wait_until(lambda: len(box.status()["workers"]) <= 2)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raise", "segfault"])
def test_packed_envs_stay_where_they_are_if_their_successor_cannot_build_them(serve, tmp_path, fault):
    box, fuse = serve("--import", "sims"), tmp_path / "fuse"
    kwargs = {"stage": "build", "fault": fault, "fuse": str(fuse), "envs_per_worker": 2}
    with farm_client.make_vec("Faulty-v0", 2, box.address, **kwargs) as envs:
        pids = envs.call("pid")
        fuse.touch()
        box.call("renew")
        play_alike(envs, SyncVectorEnv([Walk] * 2), 25)
        assert envs.call("pid") == pids
    assert box.status()["leases"] == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_ctrl_c_in_a_move_runs_no_reset_twice(serve, tmp_path):
    box, marks = serve("--import", "sims"), tmp_path / "marks"
    with farm_client.make_vec("Walk-v0", 2, box.address, envs_per_worker=2, marks=str(marks)) as envs:
        envs.set_attr("reset_pause", 2)
        box.call("renew")
        main = threading.get_ident()

        def interrupt():
            wait_until(lambda: "resetting" in marks.read_text())
            signal.pthread_kill(main, signal.SIGINT)

        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            envs.reset()
        assert envs.step([0, 0])[4]["time"].tolist() == [1, 1]
        assert marks.read_text().count("resetting") == 2


@pytest.mark.filterwarnings("ignore:.*starts afresh")
def test_a_native_vector_env_takes_its_generator_along(serve):
    box = serve("--recycle-resets", 2)
    local = gymnasium.make_vec("CartPole-v1", 2, "vector_entry_point")
    with farm_client.make_vec("CartPole-v1", 2, box.address, native=True, envs_per_worker=2) as envs:
        play_alike(envs, local, 30)
        for _ in range(5):
            assert_same(envs.reset()[0], local.reset()[0])
        assert restarts(box) == 2


@pytest.mark.slow
@pytest.mark.parametrize("event", ["recycle", "crash"])
def test_an_envpool_that_starts_over_from_its_seed_says_so_once(serve, event):
    def pool(num_envs, seed):
        import envpool

        return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed)

    box = serve("--allow-code", *(("--recycle-resets", 2) if event == "recycle" else ()))
    kwargs = {"native": True, "envs_per_worker": 2, "seed": 3, "on_crash": "truncate"}
    with (
        farm_client.make_vec(pool, 2, box.address, **kwargs) as envs,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")

        def told():
            return sum("goes on from another seed" in str(warning.message) for warning in caught)

        first, _ = envs.reset()
        envs.reset()
        envs.step([0, 0])
        assert told() == 0
        if event == "crash":
            box.kill_worker()
            assert envs.step([0, 0])[3].all()
        starts = {envs.reset()[0].tobytes()}
        assert told() == 1
        starts |= {envs.reset()[0].tobytes() for _ in range(4)}
        assert len(starts | {first.tobytes()}) == 6
        assert told() == 1


@pytest.mark.slow
def test_a_stock_proxys_warning_is_a_line_of_the_daemons_log(serve):
    box = serve("--import", "sims", "--recycle-resets", 1)
    with box.proxy() as proxy:
        for _ in range(2):  # Python would show the same text only once
            lease = proxy.acquire("Walk-v0")
            for _ in range(3):
                proxy.reset(lease)
            proxy.release(lease)
    lines = [line for line in box.log.splitlines() if "starts afresh" in line]
    assert [' warning warned detail="Walk-v0 on farm' in line for line in lines] == [True, True]
    assert "UserWarning" not in box.log


class BadCloser(Walk):
    def __init__(self, hangs):
        super().__init__()
        self.hangs = hangs

    def close(self):
        if self.hangs:
            threading.Event().wait()
        raise OSError("the disk is full")


@pytest.mark.parametrize("count", [1, 2], ids=["alone", "packed"])
@pytest.mark.parametrize(("hangs", "words"), [(False, "the disk is full"), slow(True, "may be incomplete")])
def test_a_recycled_env_whose_close_fails_is_reported(serve, count, hangs, words):
    box = serve("--allow-code", "--recycle-resets", 1)
    options = {"envs_per_worker": count, "call_timeout": 3 if hangs else 60}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with farm_client.make_vec(partial(BadCloser, hangs), count, box.address, **options) as envs:
            wait_until(lambda: envs.reset() and restarts(box))
            assert any(words in str(warning.message) for warning in caught)
            envs.set_attr("hangs", False)
