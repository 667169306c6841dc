"""`restart()` gives an env a new process."""

import asyncio
import os
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import farm_client
from harness import assert_same, is_alive, play_alike, sync, wait_until

COUNTER = "HelpedCounter-v0"


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--preload", "helper_sims", "--workers", 8)


@pytest.mark.parametrize("on_crash", ["raise", "truncate", "replay"])
def test_a_restart_closes_the_env_and_gives_a_new_one_that_needs_a_reset(box, tmp_path, on_crash):
    closed = tmp_path / "closed"
    with farm_client.make(COUNTER, box.address, on_crash=on_crash, closed=str(closed)) as env:
        env.set_wrapper_attr("length", 7)
        env.reset()
        env.step(0)
        pid, lease = env.pid, env.lease_id
        env.restart()
        assert not is_alive(pid) and closed.read_text() == "1\n"
        assert (env.lease_id, env.total, env.length, env.call("restart")) == (lease, 0, 7, "the env's own")
        with pytest.raises(ResetNeeded):
            env.step(0)
        assert env.reset()[0] == 0 and env.step(0)[0] == 1
        box.kill_worker(env, wait=True)
        if on_crash == "replay":
            assert env.step(0)[0] == 2
        env.restart()  # which a crash does not hinder
        assert env.reset()[0] == 0


def test_a_restart_takes_no_env_that_reuse_has_kept(serve):
    box = serve("--preload", "helper_sims", "--reuse", "--workers", 2)
    with farm_client.make(COUNTER, box.address) as env:
        with farm_client.make(COUNTER, box.address) as other:
            other.reset()
            other.step(0)
        env.restart()
        assert env.reset()[0] == 0


@pytest.mark.parametrize(
    ("packed", "victim"), [(1, None), (3, None), (3, 0), pytest.param(3, 1, marks=pytest.mark.slow)]
)
def test_the_other_envs_of_a_vector_go_on_with_all_their_state(box, tmp_path, packed, victim):
    options = {
        "envs_per_worker": packed,
        "on_crash": "raise" if victim is None else "replay",
        "length": 2,
        "closed": str(tmp_path / "closed"),
    }
    with farm_client.make_vec(COUNTER, 3, box.address, **options) as envs:
        envs.reset()
        envs.step(zeros := np.zeros(3, int))
        for _ in range(2):
            before = envs.get_attr("pid")
            envs.select([1]).restart()
            assert np.equal(envs.get_attr("pid"), before).tolist() == [True, False, True]
        assert (tmp_path / "closed").read_text().split()[:2] == ["1", "0"]
        assert envs.reset(mask=np.arange(3) == 1)[0].tolist() == [1, 0, 1]
        for _ in range(3):  # past the end of their episodes
            observations = envs.step(zeros)[0]
        assert observations.tolist() == [3, 2, 3]
        if victim is not None:
            os.kill(pid := envs.get_attr("pid")[victim], signal.SIGKILL)
            wait_until(lambda: not is_alive(pid))
        with envs.fork()[0] as twins:
            for _ in range(3):
                observations = twins.step(zeros)[0]
            assert observations.tolist() == [5, 4, 5]
        assert envs.step(zeros)[0].tolist() == [4, 3, 4]
        envs.restart()
        assert not envs.reset()[0].any()
    wait_until(lambda: not box.held())


def split(box, **options):
    """Three packed envs that have outgrown their journal since env 0 was restarted."""
    options |= {"envs_per_worker": 3, "on_crash": "replay", "journal_bytes": 8000}
    envs = farm_client.make_vec(COUNTER, 3, box.address, **options)
    envs.reset()
    envs.select([0]).restart()
    envs.reset()
    for _ in range(50):
        envs.step(np.zeros(3, int))
    return envs


def worker_of(box, envs, index):
    pid = envs.call("present_pid")[index]
    return next(worker for worker in box.held() if worker["pid"] == pid)


@pytest.mark.slow
def test_crashes_long_after_a_restart_of_one_packed_env_lose_nothing(box):
    with split(box, length=4) as envs:
        for number in range(4):
            os.kill(worker_of(box, envs, number % 2)["pid"], signal.SIGKILL)
            for _ in range(5):
                totals = envs.step(np.zeros(3, int))[0]
            assert totals.tolist() == [44 + 4 * number] * 3


@pytest.mark.slow
def test_a_restarted_env_that_loses_its_episode_does_not_go_on_as_the_one_that_was_closed(box):
    with split(box, crash_on=ValueError) as envs:
        totals, _, _, truncated, _ = envs.step(np.array([1, 0, 0]))
        assert (totals.tolist(), truncated.tolist()) == ([50, 51, 51], [True, False, False])
        envs.step(np.zeros(3, int))
        assert envs.get_attr("is_closed") == (False,) * 3


@pytest.mark.slow
def test_a_restart_leaves_no_snapshot_of_the_worker_that_it_has_emptied(box):
    with split(box) as envs:
        lease = worker_of(box, envs, 0)["lease"]
        envs.select([0]).restart()
        assert len([*(box.state / "snapshots").glob(f"r{lease}*")]) == 1


def test_packed_envs_that_lose_nothing_by_it_follow_the_restarted_one(box):
    with farm_client.make_vec("CartPole-v1", 3, box.address, envs_per_worker=3) as envs:
        play_alike(envs, local := sync("CartPole-v1", 3), 5)
        envs.select([2]).restart()
        options = {"reset_mask": np.arange(3) == 2}
        assert_same(envs.reset(seed=4, options=dict(options)), local.reset(seed=4, options=options))
        for _ in range(30):
            assert_same(envs.step(np.ones(3, int)), local.step(np.ones(3, int)))
        wait_until(lambda: len(box.held()) == 1)


def test_a_restart_that_the_farm_refuses_leaves_the_envs_as_they_were(serve):
    box = serve("--preload", "helper_sims", "--workers", 1)
    with farm_client.make_vec(COUNTER, 3, box.address, envs_per_worker=3) as envs:
        envs.reset()
        envs.step(np.zeros(3, int))
        envs.select([0]).restart()
        with pytest.raises(farm_client.FarmFull, match="envs_per_worker=1"):
            envs.select([1]).restart()
        assert envs.get_attr("total") == (0, 1, 1)


def test_asyncio_restarts_too(box):
    async def main():
        async with await farm_client.aio.make("CartPole-v1", box.address) as env:
            await env.reset()
            pid = box.pid_of(env)
            await env.restart()
            assert box.pid_of(env) != pid
            assert_same(await env.reset(seed=1), gymnasium.make("CartPole-v1").reset(seed=1))

    asyncio.run(main())
