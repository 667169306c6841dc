"""The split calls that `AsyncVectorEnv` has."""

import multiprocessing
import pickle

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from harness import assert_same, sync
from sims import Gate, Walk

ACTIONS = np.ones(2, int)


def test_a_second_call_is_refused_and_the_first_result_is_kept(make_vec):
    envs, local = make_vec("CartPole-v1", 2), sync("CartPole-v1", 2)
    envs.reset_async(seed=3)
    for early in (envs.reset_async, lambda: envs.step_async(ACTIONS), lambda: envs.send(ACTIONS)):
        with pytest.raises(AlreadyPendingCallError):
            early()
    with pytest.raises(NoAsyncCallError):
        envs.step_wait()
    assert_same(envs.reset_wait(), local.reset(seed=3))
    envs.step_async(ACTIONS)
    for early in (envs.step_async, envs.step):
        with pytest.raises(AlreadyPendingCallError):
            early(ACTIONS)
    with pytest.raises(NoAsyncCallError):
        envs.reset_wait()
    assert_same(envs.step_wait(), local.step(ACTIONS))
    assert_same(envs.step(ACTIONS), local.step(ACTIONS))


def test_a_wait_that_times_out_can_be_repeated(make_vec, tmp_path):
    (gate := tmp_path / "gate").touch()
    envs, local = make_vec(Gate, 2, gate=str(gate), envs_per_worker=2), sync(Walk, 2)
    envs.reset(seed=0), local.reset(seed=0)
    envs.step_async(ACTIONS)
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(timeout=0.01)
    with pytest.raises(AlreadyPendingCallError):
        envs.step_async(ACTIONS)
    gate.unlink()
    assert_same(envs.step_wait(60), local.step(ACTIONS))


def test_pickling_a_vector_says_what_to_do_instead(make_vec):
    with pytest.raises(TypeError, match=r"cannot be pickled\. Pass on a snapshot"):
        pickle.dumps(make_vec("CartPole-v1", 2))
