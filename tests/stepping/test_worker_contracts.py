"""What the client makes of a worker's notes on spaces, partial steps, deadlines and closing."""

import os
import signal
import warnings

import pytest

import farm_client
from harness import assert_same
from worker_sims import Brittle, Shifting, count_marks

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def box(serve_session):
    return serve_session("--import", "worker_sims", "--workers", 4)


def assert_sample_alike(env, local):
    assert (env.observation_space, env.action_space) == (local.observation_space, local.action_space)
    assert [env.action_space.sample() for _ in range(20)] == [local.action_space.sample() for _ in range(20)]


def test_one_envs_spaces_follow_the_real_ones(box):
    local = Shifting()
    with farm_client.make("Shifting-v0", box.address) as env:
        for do in ("seed", "replace", None, "widen", "seed"):
            for one in (env, local):
                one.reset(seed=3, options={"do": do})
            assert_sample_alike(env, local)
        env.step(2), local.step(2)
        assert env.action_space == local.action_space


@slow
@pytest.mark.filterwarnings("ignore")
def test_spaces_follow_a_reset_that_runs_in_a_successor(serve):
    box, local = serve("--import", "worker_sims", "--recycle-resets", 1), Shifting()
    with farm_client.make("Shifting-v0", box.address) as env:
        for seed in range(3):
            for one in (env, local):
                one.reset(seed=seed, options={"do": "seed"})
            assert_sample_alike(env, local)


def test_the_error_of_many_steps_carries_those_that_finished(box):
    local = Brittle()
    with farm_client.make("Brittle-v0", box.address) as env:
        env.reset(seed=0), local.reset(seed=0)
        with pytest.raises(ValueError, match="the fifth step") as caught:
            env.step_many([0] * 8)
    assert_same(caught.value.steps, [local.step(0) for _ in range(4)])


@slow
def test_the_client_waits_for_each_packed_envs_autoreset_and_call(box):
    with farm_client.make_vec("Slow-v0", 8, box.address, envs_per_worker=8, call_timeout=3, length=1) as envs:
        envs.reset()
        envs.set_attr("reset_pause", 0.8)
        envs.step([0] * 8), envs.step([0] * 8)
        envs.call("nap", 0.8)


@slow
def test_close_returns_once_a_slow_close_has_ended(box, tmp_path):
    marks = str(tmp_path / "marks")
    farm_client.make("Slow-v0", box.address, closing=7, marks=marks).close()
    assert count_marks(marks, "closed") == 1


@slow
@pytest.mark.parametrize("kwargs", [{"fails": True}, {"closing": 1000, "call_timeout": 1}])
def test_a_close_that_fails_or_is_cut_warns(box, kwargs):
    env = farm_client.make("Slow-v0", box.address, **kwargs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        env.close()
    assert any("clos" in str(one.message) for one in caught)


@slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_truncation_has_the_rewards_shape_though_the_new_worker_has_seen_none(box, workers):
    with farm_client.make_vec(
        "TwoGoals-v0", workers, box.address, on_crash="truncate", declared=False
    ) as envs:
        envs.reset()
        envs.step([0] * workers)
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        assert envs.step([0] * workers)[1].shape == (workers, 2)
