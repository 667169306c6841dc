"""Steps that are all alike take a short cut. It must change nothing that a caller can see."""

import copy
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import farm_client
from farm_client import EnvCrashed, FarmError, LeaseLost, flight, stream, wire
from farm_client.protocol.columns import encode_steps
from harness import Relay, assert_same, interrupt_at_random, play_alike, sync
from sims import Walk, fresh

ENDLESS = {"length": 10**9}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("on_crash", ["raise", "replay"])
def test_alike_replies_are_not_parsed(make_vec, monkeypatch, on_crash):
    envs = make_vec(fresh(Walk, **ENDLESS), 4, envs_per_worker=2, on_crash=on_crash)
    envs.reset()
    for _ in range(20):
        envs.step(np.zeros(4, int))
    parsed, decode = [], stream.decode_reply
    monkeypatch.setattr(stream, "decode_reply", lambda *args: parsed.append(1) or decode(*args))
    assert [envs.step(np.zeros(4, int))[4]["time"][3] for _ in range(50)] == list(range(21, 71))
    assert not parsed


@pytest.mark.parametrize("name", ["CartPole-v1", "HalfCheetah-v5", "ale_py:ALE/Pong-v5"])
def test_the_steps_of_real_envs_are_packed_directly(name):
    with gymnasium.make(name) as env:
        env.reset(seed=0)
        space = env.observation_space
        assert encode_steps([env.step(env.action_space.sample())], space.dtype, space.shape)


@pytest.mark.parametrize("first_ready", [False, True])
@pytest.mark.parametrize(
    ("size", "compress"), [(2, False), (20_000, False), (200_000, False), (200_000, True)]
)
def test_results_are_writable_and_never_change_later(make_vec, first_ready, size, compress):
    factory = fresh(
        observation_space=spaces.Box(0, 255, (size,), np.uint8),
        on_step=lambda env, _: (np.full(size, env.time, np.uint8), env.time, False, False, {"t": env.time}),
    )
    envs, results = make_vec(factory, 2, envs_per_worker=2, compress=compress), []
    envs.reset()
    for _ in range(5):
        if first_ready:
            envs.send(np.zeros(2, int))
            envs.poll(30)
            envs.get_attr("observation_space")  # a large reply comes between
        results.append(envs.recv() if first_ready else envs.step(np.zeros(2, int)))
    for time, (observations, rewards, *flags, info) in enumerate(results, 1):
        assert {*np.unique(observations), *rewards, *info["t"]} == {time}
        assert all(array.flags.writeable for array in (observations, rewards, *flags, *info.values()))


def test_actions_may_change_their_dtype_between_steps(make_vec):
    envs = make_vec(fresh(on_step=lambda env, a: (np.zeros(2, "f4"), a.itemsize + a, False, False, {})), 1)
    envs.reset()
    dtypes = ["i8", "i8", "i8", "i1", "i1", "f4", "i8"]
    assert [envs.step(np.ones(1, dtype))[1][0] for dtype in dtypes] == [9, 9, 9, 2, 2, 5, 9]


def test_actions_may_change_their_shape_where_the_space_allows(make_vec):
    def count(env, action):
        return np.zeros(2, np.float32), len(action), False, False, {}

    envs = make_vec(fresh(on_step=count, action_space=spaces.Sequence(spaces.Discrete(2))), 1)
    envs.reset()
    assert [envs.step(np.ones((1, n), int))[1][0] for n in (2, 2, 2, 3, 1)] == [2, 2, 2, 3, 1]


def test_steps_run_once_when_the_connection_is_cut(reusing_box):
    with (
        Relay(reusing_box.address) as relay,
        farm_client.make_vec(fresh(Walk, **ENDLESS), 4, relay.address, envs_per_worker=2) as envs,
    ):
        local = sync(partial(Walk, **ENDLESS), 4)
        play_alike(envs, local, 40, before_step=lambda step: step % 5 == 4 and relay.cut())


@pytest.mark.parametrize("on_crash", ["raise", "truncate", "replay"])
def test_a_crash_after_alike_steps_ends_as_on_crash_says(make_vec, on_crash):
    envs = make_vec(fresh(Walk, **ENDLESS), 2, envs_per_worker=2, on_crash=on_crash)
    local, actions = sync(partial(Walk, **ENDLESS), 2), np.ones(2, int)
    pid = envs.call("pid")[0]
    play_alike(envs, local, 10)
    last = copy.deepcopy(local.step(actions))
    envs.step(actions)[0][:] = 0  # the learner may edit it
    os.kill(pid, signal.SIGKILL)
    if on_crash == "replay":
        assert_same(envs.step(actions), local.step(actions))
    elif on_crash == "truncate":
        observations, _, _, truncated, _ = envs.step(actions)
        assert_same((observations, truncated), (last[0], np.ones(2, bool)))
    else:
        with pytest.raises(EnvCrashed):
            envs.step(actions)
        with pytest.raises(FarmError, match=r"Env 1 .*reset_mask must include it"):
            envs.reset(options={"reset_mask": np.array([True, False])})
        play_alike(envs, sync(partial(Walk, **ENDLESS), 2), 5)


def test_interrupts_at_random_moments_never_repeat_a_step_or_mix_up_replies(make_vec):
    def echo(env, action):
        env.repeated = getattr(env, "repeated", False) or action <= getattr(env, "latest", -1)
        env.latest = action
        return np.zeros(2, np.float32), action, False, False, {}

    envs = make_vec(fresh(on_step=echo), 4, envs_per_worker=2)
    envs.reset()
    rewards = interrupt_at_random(lambda action: envs.step(np.full(4, action))[1].tolist(), 4000)
    assert rewards == {action: [action] * 4 for action in rewards}
    assert not any(envs.get_attr("repeated"))


def test_threads_that_share_a_vector_get_their_own_results(make_vec):
    envs = make_vec([fresh(Walk, pause=0.002, **ENDLESS), fresh(Walk, **ENDLESS)])
    envs.reset()

    def play(_):
        times = envs.step(np.zeros(2, int))[4]["time"]
        envs.get_attr("time")
        return times.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(play, range(100))) == [[time, time] for time in range(1, 101)]


def test_a_client_without_poll_steps_and_learns_that_its_envs_were_closed(make_vec, monkeypatch):
    for module in (wire, flight):
        monkeypatch.setattr(module, "new_poller", wire._Select)  # as on Windows
    envs = make_vec(fresh(Walk, **ENDLESS), 2)
    play_alike(envs, sync(partial(Walk, **ENDLESS), 2), 5)
    envs.set_attr("pause", 100)
    envs.send(np.zeros(2, int))
    assert not envs.poll()
    envs.close()
    with pytest.raises(LeaseLost, match="closed"):
        envs.recv()


def test_a_forked_child_cannot_step_its_parents_envs(make_vec):
    envs, actions = make_vec(fresh(Walk, **ENDLESS), 1), np.zeros(1, int)
    envs.reset()
    for _ in range(5):
        envs.step(actions)
    if not (pid := os.fork()):
        try:
            envs.step(actions)
        except FarmError as error:
            os._exit(0 if "after forking" in str(error) else 2)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert envs.step(actions)[4]["time"] == 6
