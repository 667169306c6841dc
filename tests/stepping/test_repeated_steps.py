"""Steps that are all alike reuse a cached layout. That must change nothing that a caller can see."""

import copy
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import farm
import farm_client
from farm.worker.envs import known_envs
from farm.worker.serving.flat_replies import BatchWriter
from farm_client import EnvCrashed, EnvTimeout, FarmError, LeaseLost
from farm_client.protocol import flat, values
from farm_client.transport import polling, wire
from harness import Relay, assert_same, interrupt_at_random, play_alike, sync, wait_until
from sims import Pictures, Walk, fresh

ENDLESS = {"length": 10**9}
pytestmark = pytest.mark.filterwarnings("ignore")


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(1) or function(*args))
    return calls


def step_first_ready(envs, actions):
    """As `step`, for a vector whose batch is all its envs."""
    envs.send(actions)
    *columns, info = envs.recv()
    order = info.pop("env_id").argsort()
    return *(column[order] for column in columns), {key: value[order] for key, value in info.items()}


STEPPERS = pytest.mark.parametrize("step", [farm_client.RemoteVectorEnv.step, step_first_ready])


@STEPPERS
@pytest.mark.parametrize("on_crash", ["raise", "truncate", "replay"])
@pytest.mark.parametrize("sim", [Walk, Pictures])
def test_alike_replies_are_exact_and_not_parsed(make_vec, monkeypatch, step, sim, on_crash):
    envs = make_vec(fresh(sim, **ENDLESS), 4, envs_per_worker=2, on_crash=on_crash)
    local = sync(partial(sim, **ENDLESS), 4)
    play_alike(envs, local, 20)
    parsed = [calls_of(monkeypatch, values, "_Reader"), calls_of(monkeypatch, flat, "Layout")]
    for _ in range(50):
        actions = local.action_space.sample()
        assert_same(step(envs, actions), local.step(actions))
    assert parsed == [[], []]


def test_alike_actions_are_not_parsed_by_the_worker(monkeypatch):
    with (
        farm.local(isolation="thread") as local,
        farm_client.make_vec("CartPole-v1", 4, local.address, envs_per_worker=4) as envs,
    ):
        twin = sync("CartPole-v1", 4)
        play_alike(envs, twin, 2)
        parsed = [calls_of(monkeypatch, values, "_Reader"), calls_of(monkeypatch, flat, "Layout")]
        for _ in range(50):
            actions = twin.action_space.sample()
            assert_same(envs.step(actions), twin.step(actions))
        assert parsed == [[], []]


@STEPPERS
@pytest.mark.parametrize(("sim", "part_bytes"), [(Walk, 15), (Pictures, 40)])
def test_messages_may_come_in_parts(reusing_box, step, sim, part_bytes):
    with (
        Relay(reusing_box.address) as relay,
        farm_client.make_vec(fresh(sim, **ENDLESS), 4, relay.address, envs_per_worker=2) as envs,
    ):
        local, actions = sync(partial(sim, **ENDLESS), 4), np.ones(4, int)
        play_alike(envs, local, 5)
        relay.largest_part, relay.delay = part_bytes, 0.001
        for _ in range(10):
            assert_same(step(envs, actions), local.step(actions))
        relay.largest_part = 1 << 20


@pytest.mark.parametrize("on_crash", ["raise", "replay"])
@pytest.mark.parametrize("compress", [False, True])
def test_any_mix_of_calls_is_exact(make_vec, compress, on_crash):
    options = {"envs_per_worker": 2, "compress": compress, "on_crash": on_crash}
    envs, local = make_vec(fresh(Pictures, length=40), 4, **options), sync(partial(Pictures, length=40), 4)
    play_alike(envs, local, 1)
    for choice in np.random.default_rng(0).integers(12, size=300):
        actions = local.action_space.sample().astype(np.int8 if choice == 0 else int)
        expected = local.step(actions)
        if choice == 1:  # other replies come while the rows wait
            envs.send(actions)
            envs.poll(30)
            assert_same(envs.render(), local.render())
            observations, *_, info = envs.recv()
            assert_same(observations[info["env_id"].argsort()], expected[0])
        elif choice == 2:
            assert_same(step_first_ready(envs, actions)[:4], expected[:4])
        else:
            assert_same(result := envs.step(actions), expected)
            result[0][:] = 7  # the learner may edit it
        if choice == 3:
            assert envs.get_attr("time") == local.get_attr("time")


@pytest.mark.slow
@STEPPERS
def test_an_alike_step_ends_at_its_deadline_with_the_whole_farm_silent(reusing_box, step):
    with Relay(reusing_box.address) as relay:
        envs = farm_client.make_vec(fresh(Walk, **ENDLESS), 1, relay.address, call_timeout=1)
        play_alike(envs, sync(partial(Walk, **ENDLESS), 1), 10)
        relay.drop_replies = True
        with pytest.raises(EnvTimeout):
            step(envs, np.zeros(1, int))
        relay.drop_replies = False
        envs.close()


def test_closing_ends_another_threads_alike_steps(make_vec):
    envs, taken = make_vec(fresh(Walk, **ENDLESS), 4, envs_per_worker=2), []
    envs.reset()

    def play():
        for _ in range(10**6):
            taken.append(envs.step(np.zeros(4, int))[4]["time"].tolist())

    with ThreadPoolExecutor(1) as pool:
        playing = pool.submit(play)
        wait_until(lambda: len(taken) > 20)
        envs.close()
        assert isinstance(playing.exception(30), LeaseLost)
    assert taken == [[n] * 4 for n in range(1, len(taken) + 1)]


def test_steps_pass_by_gymnasiums_checks_only_once_those_have_run(monkeypatch):
    env = gymnasium.make("CartPole-v1", max_episode_steps=5)
    checked = calls_of(monkeypatch, gymnasium.wrappers.PassiveEnvChecker, "step")
    assert known_envs.pass_spent_checks(env)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    env.reset(seed=0)
    assert known_envs.pass_spent_checks(env)
    env.step(0), env.step(1)
    assert not known_envs.pass_spent_checks(env)
    assert [env.step(0)[3] for _ in range(3)] == [False, False, True]
    assert len(checked) == 2


@pytest.mark.parametrize("name", ["CartPole-v1", "HalfCheetah-v5", "ale_py:ALE/Pong-v5"])
def test_the_steps_of_real_envs_are_packed_directly(name):
    with gymnasium.make(name) as env:
        env.reset(seed=0)
        assert BatchWriter(env.observation_space, 1).from_steps([env.step(env.action_space.sample())])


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
    for number, (observations, rewards, *flags, info) in enumerate(results, 1):
        assert {*np.unique(observations), *rewards, *info["t"]} == {number}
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


@pytest.mark.parametrize(
    ("on_crash", "size"),
    [("raise", 2), *(pytest.param(*one, marks=pytest.mark.slow) for one in [("replay", 2), ("raise", 2000)])],
)
def test_interrupts_at_random_moments_never_repeat_a_step_or_mix_up_replies(make_vec, on_crash, size):
    def echo(env, action):
        env.repeated = getattr(env, "repeated", False) or action <= getattr(env, "latest", -1)
        env.latest = action
        return np.full(size, action, np.float32), action, False, False, {}

    def step(action):
        observations, rewards, *_ = envs.step(np.full(4, action))
        return [*observations[:, -1], *rewards]

    factory = fresh(on_step=echo, observation_space=spaces.Box(0, 4000, (size,)))
    envs = make_vec(factory, 4, envs_per_worker=2, on_crash=on_crash, compress=True)
    envs.reset()
    results = interrupt_at_random(step, 4000)
    assert results == {action: [action] * 8 for action in results}
    assert not any(envs.get_attr("repeated"))


def test_threads_that_share_a_vector_get_their_own_results(make_vec):
    envs = make_vec([fresh(Walk, pause=0.002, **ENDLESS), fresh(Walk, **ENDLESS)])
    envs.reset()

    def play(_):
        times = envs.step(np.zeros(2, int))[4]["time"]
        envs.get_attr("time")
        return times.tolist()

    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(play, range(100))) == [[n, n] for n in range(1, 101)]


@pytest.mark.parametrize("most_sockets", [500, 1])
def test_a_client_without_poll_steps_and_learns_that_its_envs_were_closed(
    make_vec, monkeypatch, most_sockets
):
    for module in (wire, polling):
        monkeypatch.setattr(module, "new_poller", polling._Select)  # as on Windows
    monkeypatch.setattr(polling, "_SELECT_SOCKETS", most_sockets)
    envs = make_vec(fresh(Walk, **ENDLESS), 2)
    play_alike(envs, sync(partial(Walk, **ENDLESS), 2), 5)
    envs.set_attr("pause", 100)
    envs.send(np.zeros(2, int))
    assert not envs.poll()
    envs.close()
    with pytest.raises(LeaseLost, match="closed"):
        envs.recv()


@pytest.mark.parametrize("in_mid_step", [False, True])
def test_a_forked_child_cannot_step_its_parents_envs(make_vec, tmp_path, in_mid_step):
    def step_when_allowed(env, action):
        while action and not (tmp_path / "go").exists():
            (tmp_path / "waiting").touch()
            time.sleep(0.01)
        return np.zeros(2, np.float32), env.time, False, False, {}

    envs, actions = make_vec(fresh(on_step=step_when_allowed), 1), np.zeros(1, int)
    envs.reset()
    for _ in range(5):
        envs.step(actions)
    with ThreadPoolExecutor(1) as pool:
        if in_mid_step:
            pool.submit(envs.step, actions + 1)
            wait_until((tmp_path / "waiting").exists)
        if not (pid := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                envs.step(actions)
            except FarmError as error:
                os._exit(0 if "after forking" in str(error) else 2)
            finally:
                os._exit(1)
        status = os.waitpid(pid, 0)[1]
        (tmp_path / "go").touch()
    assert status == 0
    assert envs.step(actions)[1] == 6 + in_mid_step
