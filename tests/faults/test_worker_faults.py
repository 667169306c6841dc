"""Workers that die or hang, and what each `on_crash` makes of it."""

import os
import signal
import uuid
from functools import partial

import ale_py
import gymnasium
import minigrid
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import AtariPreprocessing, NormalizeReward

import farm_client
from farm_client import EnvCrashed, EnvError, EnvTimeout
from harness import CRASHED, assert_same, is_alive, play_alike, wait_until
from sims import Walk

gymnasium.register_envs(ale_py)
gymnasium.register_envs(minigrid)
slow = partial(pytest.param, marks=pytest.mark.slow)
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--import", "sims", "--workers", 4)


def killing_at(box, *steps):
    return lambda step: (
        step in steps and box.kill_worker(place=steps.index(step) % len(box.held()), wait=True)
    )


def is_truncation(step, observation):
    assert_same(step, (observation, 0.0, False, True, CRASHED))
    return True


FAULTS = {
    "segfault": (EnvCrashed, r"(?s)killed by SIGSEGV.*last words of the simulator.*in meet"),
    "exit": (EnvCrashed, r"(?s)exited with code 7.*last words of the simulator"),
    "raise": (EnvError, r"(?s)ValueError: the simulator gave up.*in fail"),
}
QUICK = {("build", "exit"), ("reset", "raise"), ("step", "segfault"), ("close", "segfault")}


@pytest.mark.parametrize(
    ("stage", "fault"),
    [
        (pytest.param if (stage, fault) in QUICK else slow)(stage, fault)
        for stage in ("build", "reset", "step", "close")
        for fault in FAULTS
    ],
)
def test_a_fault_at_any_stage_is_reported_and_capacity_comes_back(box, stage, fault):
    def play():
        with farm_client.make("Faulty-v0", box.address, stage=stage, fault=fault) as env:
            names.append(box.held()[0]["name"])
            env.reset()
            env.step(0) if stage == "step" else None

    names = []
    if stage == "close":  # which never raises
        play()
        wait_until(lambda: "last words of the simulator" in box.call("logs", worker=names[0]))
        if fault != "raise":
            wait_until(lambda: names[0] in [crash["worker"] for crash in box.status()["crashes"]])
    else:
        with pytest.raises(FAULTS[fault][0], match=FAULTS[fault][1]):
            play()
    assert box.status()["room"] == 4


def test_after_a_crash_the_next_reset_works_under_the_same_id_with_the_holders_attributes(box, caplog):
    with farm_client.make("Walk-v0", box.address) as env:
        lease = env.lease_id
        env.reset()
        env.set_wrapper_attr("drift", 5.0)
        box.kill_worker(wait=True)
        with pytest.raises(EnvCrashed, match="SIGKILL"):
            env.step(0)
        assert "SIGKILL" in caplog.text
        with pytest.raises(ResetNeeded):
            env.step(0)
        local = Walk()
        local.drift = 5.0
        play_alike(env, local, 5)
        assert env.lease_id == lease


def test_a_stock_proxy_learns_of_a_crash_and_resets_on_a_new_worker(box):
    with box.proxy() as proxy:
        lease = proxy.acquire("Faulty-v0")
        proxy.reset(lease)
        with pytest.raises(RuntimeError, match=r"^EnvCrashed: .*SIGSEGV"):
            proxy.step(lease, 0)
        assert proxy.reset(lease, seed=0)[0] == Walk().reset(seed=0)[0].tolist()
        proxy.release(lease)


@pytest.mark.slow
def test_a_hang_is_killed_at_its_deadline_with_all_descendants_and_shows_its_stack(box):
    make = partial(farm_client.make, address=box.address)
    with make("Faulty-v0", fault="hang", call_timeout=2) as env, make("CartPole-v1") as other:
        env.reset()
        pids = [env.call(name) for name in ("pid", "start_detached_helper", "fork_a_sleeper")]
        stuck = env.step_async(0)
        play_alike(other, gymnasium.make("CartPole-v1"), 50)
        with pytest.raises(EnvTimeout, match=r"(?s)deadline of 2 s.*in spin_holding_the_lock"):
            stuck.result()
        assert not any(map(is_alive, pids))
        assert other.reset()


def test_a_killed_worker_leaves_no_descendant_to_hide_its_death(box):
    with farm_client.make("Walk-v0", box.address) as env:
        pids = [env.call(name) for name in ("start_detached_helper", "fork_a_sleeper")]
        box.kill_worker(wait=True)
        with pytest.raises(EnvCrashed, match="SIGKILL"):
            env.reset()
        assert not any(map(is_alive, pids))


@pytest.mark.slow
def test_a_worker_that_is_frozen_between_calls_is_killed_too(box):
    with farm_client.make("CartPole-v1", box.address, call_timeout=1) as env:
        pid = box.pid_of(env)
        os.kill(pid, signal.SIGSTOP)
        with pytest.raises(EnvTimeout):
            env.reset()
        assert not is_alive(pid)


@pytest.mark.slow
def test_a_constructor_that_hangs_is_killed(box):
    with pytest.raises(EnvTimeout, match="spin_holding_the_lock"):
        farm_client.make(
            "Faulty-v0", box.address, stage="build", fault="hang", call_timeout=1, acquire_timeout=2
        )


@pytest.mark.slow
def test_an_env_that_keeps_failing_to_start_gets_backoff_and_a_clear_error(serve, tmp_path):
    fuse = tmp_path / "fuse"
    box = serve("--import", "sims")
    with farm_client.make("Faulty-v0", box.address, on_crash="replay", stage="build", fuse=str(fuse)) as env:
        env.reset()
        fuse.touch()
        box.kill_worker(wait=True)
        with pytest.raises(EnvCrashed, match=r"(?s)failed to start 3 times.*SIGSEGV"):
            env.step(0)
        assert len(box.status()["crashes"]) == 4
        fuse.unlink()
        assert env.step(0)[4] == {"time": 1}


def test_truncate_ends_the_episode_with_the_last_observation(box):
    with farm_client.make("Faulty-v0", box.address, on_crash="truncate", at=1) as env:
        env.reset()
        observation = env.step(0)[0]
        last, observation[:] = observation.copy(), 0
        assert is_truncation(env.step(0), last)
        assert_same(env.reset(seed=1), Walk().reset(seed=1))


@pytest.mark.parametrize(
    "mode", [AutoresetMode.NEXT_STEP, slow(AutoresetMode.SAME_STEP), slow(AutoresetMode.DISABLED)]
)
def test_truncate_in_a_vector_ends_only_the_dead_workers_episodes(box, mode):
    kwargs = {"envs_per_worker": 2, "on_crash": "truncate", "autoreset_mode": mode}
    with farm_client.make_vec("Walk-v0", 4, box.address, **kwargs) as envs:
        envs.reset()
        last = envs.step([0] * 4)[0]
        os.kill(envs.call("pid")[2], signal.SIGKILL)
        observations, rewards, terminated, truncated, info = envs.step([0] * 4)
        dead = np.array([False, False, True, True])
        if mode == AutoresetMode.SAME_STEP:
            observations, info = info["final_obs"], info["final_info"]
        assert_same((truncated, info["env_crashed"], list(observations[2:])), (dead, dead, list(last[2:])))
        assert not terminated.any() and not rewards[2:].any()
        if mode == AutoresetMode.DISABLED:
            envs.reset(options={"reset_mask": dead})
        envs.step([0] * 4)
        assert envs.get_attr("time") == (3, 3, *[int(mode != AutoresetMode.NEXT_STEP)] * 2)


def test_raise_in_a_vector_names_the_env_and_a_reset_mends_it(box):
    with farm_client.make_vec(
        "Faulty-v0", None, box.address, env_kwargs=[{"at": -1}, {}], envs_per_worker=2
    ) as envs:
        envs.reset()
        with pytest.raises(EnvCrashed, match=r"Env 1 .*SIGSEGV"):
            envs.step([0, 0])
        assert envs.reset()[0].shape == (2, 2)


@pytest.mark.slow
def test_a_native_vector_env_is_truncated_whole_and_goes_on(box):
    with farm_client.make_vec(
        "CartPole-v1", 4, box.address, native=True, envs_per_worker=4, on_crash="truncate"
    ) as envs:
        last, _ = envs.reset()
        box.kill_worker(wait=True)
        observations, _, _, truncated, info = envs.step([0] * 4)
        assert (observations == last).all() and truncated.all() and info["env_crashed"].all()
        assert [envs.step([0] * 4)[1].tolist() for _ in range(2)] == [[0] * 4, [1] * 4]


@pytest.mark.parametrize(
    ("name", "kwargs", "wrappers"),
    [
        ("CartPole-v1", {}, []),
        ("Walk-v0", {}, [NormalizeReward]),
        slow("CartPole-v1", {}, [NormalizeReward]),
        slow("Taxi-v4", {"max_episode_steps": 30}, []),
        slow("Blackjack-v1", {}, []),
        slow("HalfCheetah-v5", {"max_episode_steps": 30}, []),
        slow("Humanoid-v5", {}, []),
        slow("MiniGrid-Dynamic-Obstacles-5x5-v0", {}, []),
        slow("ALE/Pong-v5", {"max_episode_steps": 45}, []),
        slow("ALE/Breakout-v5", {"frameskip": 1}, [partial(AtariPreprocessing, terminal_on_life_loss=True)]),
    ],
)
def test_replay_shows_the_very_trajectory_of_a_run_with_no_crash(box, name, kwargs, wrappers):
    local = gymnasium.make(name, **kwargs)
    for wrapper in wrappers:
        local = wrapper(local)
    with farm_client.make(name, box.address, on_crash="replay", wrappers=wrappers, **kwargs) as remote:
        play_alike(remote, local, 160, before_step=killing_at(box, 71, 112))


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("CartPole-v1", AutoresetMode.SAME_STEP),
        slow("CartPole-v1", AutoresetMode.NEXT_STEP),
        slow("Walk-v0", AutoresetMode.NEXT_STEP),
    ],
)
def test_replay_rebuilds_each_packed_env_from_its_own_checkpoint(box, name, mode):
    local = SyncVectorEnv([partial(gymnasium.make, name)] * 6, autoreset_mode=mode)
    kwargs = {"envs_per_worker": 3, "on_crash": "replay", "autoreset_mode": mode}
    with farm_client.make_vec(name, 6, box.address, **kwargs) as remote:

        def meddle(step):
            for envs in (remote, local) if step == 5 else ():
                envs.set_attr("gravity" if name == "CartPole-v1" else "drift", [1.0, 2, 3, 4, 5, 6])
            killing_at(box, 90, 131)(step)

        play_alike(remote, local, 170, before_step=meddle)


def test_replay_covers_an_unseeded_start_calls_and_first_ready_stepping(box):
    with farm_client.make_vec(
        "Walk-v0", 2, box.address, envs_per_worker=2, on_crash="replay", batch_size=1
    ) as envs:
        envs.async_reset()
        for _ in range(25):
            envs.send([1], envs.recv()[4]["env_id"])
        envs.call("step", 2)
        envs.call("global_draw")
        before = [envs.get_attr(name) for name in ("position", "total")]
        box.kill_worker(wait=True)
        assert [envs.get_attr(name) for name in ("position", "total")] == before
        assert not any(envs.recv()[3][0] for _ in range(2))


def test_a_replay_that_differs_is_a_flagged_truncation(box, caplog):
    with farm_client.make("Noisy-v0", box.address, on_crash="replay") as env:
        last, _ = env.reset(seed=0)
        box.kill_worker(wait=True)
        assert is_truncation(env.step(0), last)
        assert "replay differs" in caplog.text


@pytest.mark.parametrize(("name", "survives"), [("Walk-v0", False), slow("CartPole-v1", True)])
@pytest.mark.slow
def test_with_no_snapshots_the_journal_is_bounded_and_checkpoints_keep_it_short(serve, name, survives):
    box = serve("--import", "sims", "--max-snapshots", 0)
    with farm_client.make(name, box.address, on_crash="replay", journal_bytes=40_000) as env:
        play_alike(env, gymnasium.make(name), 400)
        last, _ = env.reset()
        box.kill_worker(wait=True)
        step = env.step(0)
        assert step[4] == {} if survives else is_truncation(step, last)


def test_an_action_that_crashes_again_truncates_its_own_episode_alone(box):
    kwargs = {"env_kwargs": [{"at": -1}, {"at": 3}, {"at": -1}], "envs_per_worker": 3, "on_crash": "replay"}
    local = SyncVectorEnv([Walk] * 3)
    with farm_client.make_vec("Faulty-v0", 3, box.address, **kwargs) as envs:
        play_alike(envs, local, 3)
        observations, _, _, truncated, info = envs.step([0] * 3)
        assert truncated.tolist() == info["env_crashed"].tolist() == [False, True, False]
        assert_same(observations[::2], local.step([0] * 3)[0][::2])


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "fault"), [("reset", "segfault"), ("step", "hang")])
def test_replay_outlasts_a_crash_in_a_reset_and_a_hang(box, tmp_path, stage, fault):
    fuse = tmp_path / uuid.uuid4().hex
    kwargs = {"stage": stage, "fault": fault, "fuse": str(fuse), "once": True}
    with farm_client.make("Faulty-v0", box.address, on_crash="replay", call_timeout=2, **kwargs) as env:
        play_alike(env, Walk(), 40, before_step=lambda step: step == 15 and fuse.touch())
    assert not fuse.exists()


def test_a_slow_worker_hides_no_others_death(box):
    with farm_client.make_vec(
        "Faulty-v0", None, box.address, env_kwargs=[{"at": -1, "pause": 1000}, {}]
    ) as envs:
        envs.reset()
        with pytest.raises(EnvCrashed, match="Env 1 "):
            envs.step([0, 0])


@pytest.mark.slow
def test_a_vectors_dead_workers_are_rebuilt_side_by_side(box, tmp_path):
    marks = tmp_path / "marks"
    with farm_client.make_vec(
        "Walk-v0", 3, box.address, on_crash="replay", marks=str(marks), start_pause=4
    ) as envs:
        envs.reset()
        for pid in envs.call("pid"):
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not box.held())
        marks.write_text("")
        envs.step([0] * 3)
        assert marks.read_text().split()[:4:2] == ["building"] * 2
