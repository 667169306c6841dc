"""A copy goes on as its original would have. The oracle is a local env that is given the same calls."""

import copy
import pickle
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import NormalizeObservation

import agent_sims
import farm_client
import forking_sims
from harness import CRASHED, TOKEN, assert_same, sync, wait_until
from sims import Walk

slow = pytest.mark.slow


def actions_for(env, seed, count=40):
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    return [space.sample() for _ in range(count)]


def play(env, actions):
    results = []
    for action in actions:
        results.append(copy.deepcopy(env.step(action)))
        if not hasattr(env, "num_envs") and any(results[-1][2:4]):
            results.append(copy.deepcopy(env.reset()))
    return results


def begun(env):
    env.reset(seed=3)
    play(env, actions_for(env, 0, 25))
    return env


def futures(make_local, seeds):
    """What a local env gives after the same beginning, under the actions of each seed."""
    return [play(env := begun(make_local()), actions_for(env, seed)) for seed in seeds]


@pytest.mark.parametrize(
    "name",
    [
        "HalfCheetah-v5",
        "forking_sims:Global-v0",
        pytest.param("BipedalWalker-v3", marks=slow),
        pytest.param("ale_py:ALE/Pong-v5", marks=slow),
        pytest.param("minigrid:MiniGrid-Dynamic-Obstacles-6x6-v0", marks=slow),
    ],
)
def test_restored_and_forked_envs_go_on_bit_for_bit_and_disturb_no_other(address, name):
    wrappers = [] if "MiniGrid" in name else [NormalizeObservation]

    def make_local():
        env = gymnasium.make(name, max_episode_steps=35)
        return NormalizeObservation(env) if wrappers else env

    expected = futures(make_local, (1, 2, 3))
    with farm_client.make(name, address, wrappers=wrappers, max_episode_steps=35) as env:
        snapshot, twins = begun(env).snapshot(), [*env.fork(1), copy.deepcopy(env)]
        for seed, one in enumerate([env, *twins], 1):
            assert_same(play(one, actions_for(env, seed)), expected[seed - 1])
        for seed in (3, 1):
            env.restore(snapshot)
            assert_same(play(env, actions_for(env, seed)), expected[seed - 1])
        with farm_client.resume(pickle.loads(pickle.dumps(snapshot)), address) as resumed:
            assert_same(play(resumed, actions_for(env, 2)), expected[1])
            assert resumed.spec.id == env.spec.id
        twins[0].restore(snapshot)
        assert_same(play(twins[0], actions_for(env, 1)), expected[0])
        for twin in twins:
            twin.close()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, pytest.param(AutoresetMode.SAME_STEP, marks=slow)])
def test_a_vector_is_restored_forked_and_resumed(address, mode):
    expected = futures(partial(sync, "CartPole-v1", 5, mode), (1, 2))
    with farm_client.make_vec("CartPole-v1", 5, address, envs_per_worker=3, autoreset_mode=mode) as envs:
        snapshot = begun(envs).snapshot()
        with copy.deepcopy(envs) as twin, farm_client.resume(snapshot) as resumed:
            assert_same(play(envs, actions_for(envs, 1)), expected[0])
            assert_same(play(twin, actions_for(envs, 2)), expected[1])
            assert_same(play(resumed, actions_for(envs, 1)), expected[0])
        envs.step_async(envs.action_space.sample())
        with pytest.raises(ValueError, match="Collect them with step_wait"):
            envs.snapshot()
        envs.restore(snapshot)
        assert_same(play(envs, actions_for(envs, 2)), expected[1])


@slow
def test_a_native_vector_is_copied(address):
    with (
        farm_client.make_vec("CartPole-v1", 6, address, native=True) as envs,
        copy.deepcopy(begun(envs)) as twin,
    ):
        assert_same(play(twin, actions_for(envs, 1)), play(envs, actions_for(envs, 1)))


@slow
def test_a_vector_whose_envs_are_moving_to_a_new_worker_is_copied_whole(serve):
    box = serve("--workers", 6, "--import", "sims")
    kwargs = [{"length": length, "remember": False} for length in (3, 60)]
    local = gymnasium.vector.SyncVectorEnv([partial(Walk, **own) for own in kwargs])
    with (
        farm_client.make_vec("Walk-v0", 2, box.address, env_kwargs=kwargs, envs_per_worker=2) as envs,
        pytest.warns(UserWarning, match="moved to a new worker"),
    ):
        envs.reset(seed=3)
        box.call("renew")
        play(envs, actions_for(envs, 0, 25))
        assert len(box.held()) == 2
        snapshot, expected = envs.snapshot(), play(begun(local), actions_for(local, 1, 80))
        with envs.fork(1)[0] as twin:
            assert_same(play(twin, actions_for(envs, 1, 80)), expected)
        for _ in range(2):
            assert_same(play(envs, actions_for(envs, 1, 80)), expected)
            wait_until(lambda: len(box.held()) == 1)
            envs.restore(snapshot)


@slow
def test_copies_have_tls_sessions_of_their_own(serve):
    box, expected = serve("--tls", "--import", "sims"), futures(Walk, (1, 2))
    with farm_client.make("Walk-v0", box.address) as env:
        snapshot = pickle.loads(pickle.dumps(begun(env).snapshot()))
        with copy.deepcopy(env) as twin, farm_client.resume(snapshot, token=TOKEN) as resumed:
            for seed, one in [(1, env), (2, twin), (1, resumed)]:
                assert_same(play(one, actions_for(env, seed)), expected[seed - 1])
        env.restore(snapshot)
        assert_same(play(env, actions_for(env, 2)), expected[1])


@slow
def test_an_async_env_is_copied_with_its_tasks_and_context_variables(address):
    draws = random.Random(7)
    first, second = draws.random(), draws.random()
    with farm_client.make(agent_sims.Chat, address) as env:
        env.reset(seed=7)
        assert env.step("a")[0] == f"a: {first}"
        snapshot = env.snapshot()
        with copy.deepcopy(env) as twin, farm_client.resume(pickle.loads(pickle.dumps(snapshot))) as resumed:
            for one in (twin, env, resumed):
                assert one.step("b")[::4] == (f"b: {second}", {"topic": "topic 7"})
            twin.restore(snapshot)
            with twin.fork()[0] as of_a_copy:
                assert of_a_copy.step("c")[0] == twin.step("c")[0] == f"c: {second}"


def test_a_snapshot_is_small_and_holds_no_token(address):
    with farm_client.make("HalfCheetah-v5", address) as env, begun(env).snapshot() as snapshot:
        data = pickle.dumps(snapshot)
        assert len(data) < 4000 and TOKEN.encode() not in data and env.lease_id.encode() not in data
        assert repr(snapshot) == "<Snapshot of one HalfCheetah-v5 with render_mode=None>"


def test_copies_draw_the_same_samples_and_a_restore_draws_new_ones(address):
    with farm_client.make("Pendulum-v1", address) as env:
        env.reset(seed=0)
        env.action_space.seed(0)
        env.label = ["mine"]
        snapshot, state = env.snapshot(), (random.getstate(), np.random.get_state()[1].tobytes())
        with copy.deepcopy(gymnasium.wrappers.ClipAction(env)) as wrapped:
            twin = wrapped.unwrapped
            assert twin.label == env.label and twin.label is not env.label
            assert_same(twin.action_space.sample(), first := env.action_space.sample())
        env.restore(snapshot)
        assert env.action_space.sample() != first
        assert state == (random.getstate(), np.random.get_state()[1].tobytes())


@slow
def test_each_copy_reads_its_files_from_where_the_original_was(address, tmp_path):
    (path := tmp_path / "rewards").write_bytes(bytes(range(200)))
    (expected,) = futures(partial(forking_sims.Reader, path), [1])
    with farm_client.make("forking_sims:Reader-v0", address, path=str(path)) as env:
        snapshot = begun(env).snapshot()
        for _ in range(3):
            assert_same(play(env, actions_for(env, 1)), expected)
            env.restore(snapshot)


@slow
def test_a_restore_brings_back_spaces_and_attributes_and_does_not_close_the_env(address, tmp_path):
    class Growing(Walk):
        def reset(self, **kwargs):
            self.action_space = gymnasium.spaces.Discrete(3 + self.resets)
            return super().reset(**kwargs)

        def restore(self):
            return "the env's own"

    with farm_client.make(Growing, address, marks=str(tmp_path / "marks")) as env:
        env.reset(), env.reset()
        snapshot = env.snapshot()
        env.reset()
        env.set_wrapper_attr("drift", 5.0)
        env.restore(snapshot)
        assert (env.action_space.n, env.unwrapped.drift) == (4, 0.0)
        assert env.call("restore") == env.get_wrapper_attr("restore")() == "the env's own"
        assert "closed" not in (tmp_path / "marks").read_text()


@slow
@pytest.mark.parametrize("on_crash", ["raise", "truncate", "replay"])
def test_a_restore_mends_a_crash_and_a_later_crash_is_handled_as_usual(shared_box, on_crash):
    (expected,) = futures(Walk, [1])
    with farm_client.make(Walk, shared_box.address, on_crash=on_crash) as env:
        last = env.reset(seed=3) and play(env, actions_for(env, 0, 25))[-1]
        with env.snapshot() as snapshot:
            play(env, actions_for(env, 2))
            shared_box.kill_worker(env)
            env.restore(snapshot)
        wait_until(lambda: len(shared_box.held()) == 1)  # the replaced worker has gone
        shared_box.kill_worker(env)
        if on_crash == "raise":
            with pytest.raises(farm_client.EnvCrashed):
                env.step(0)
        elif on_crash == "truncate":
            assert_same(env.step(0), (last[0], 0.0, False, True, CRASHED))
        else:
            assert_same(play(env, actions_for(env, 1)), expected)


@pytest.mark.parametrize(
    "what", [what if "pipe" in what else pytest.param(what, marks=slow) for what in forking_sims.OUTSIDE]
)
def test_an_env_with_state_outside_its_process_is_refused_and_lives_on(address, what):
    with farm_client.make("forking_sims:Outside-v0", address, what=what) as env:
        begun(env)
        for take in (env.snapshot, env.fork, partial(copy.deepcopy, env)):
            with pytest.raises(farm_client.CannotSnapshot, match=rf"{what}.*on_crash='replay'"):
                take()
        assert_same(play(env, actions_for(env, 1)), futures(Walk, [1])[0])


@slow
@pytest.mark.parametrize("count", [None, 3])
def test_such_an_env_is_rebuilt_from_its_history_on_any_farm(shared_box, serve, count):
    make = partial(farm_client.make_vec, num_envs=3, envs_per_worker=2) if count else farm_client.make
    expected = futures(partial(sync, Walk, 3) if count else Walk, (1, 2))
    with make("forking_sims:Outside-v0", address=shared_box.address, on_crash="replay") as env:
        snapshot = pickle.loads(pickle.dumps(begun(env).snapshot()))
        assert shared_box.status()["snapshots"] == 0
        with env.fork(1)[0] as twin:
            assert_same(play(twin, actions_for(env, 2)), expected[1])
        assert_same(play(env, actions_for(env, 1)), expected[0])
        env.restore(snapshot)
        shared_box.kill_worker()
        assert_same(play(env, actions_for(env, 2)), expected[1])
    with farm_client.resume(snapshot, serve("--allow-code").address) as resumed:
        assert_same(play(resumed, actions_for(env, 1)), expected[0])


@slow
def test_a_history_that_comes_out_differently_gives_no_copy(shared_box):
    with farm_client.make(
        "forking_sims:Outside-v0", shared_box.address, on_crash="replay", noise=True
    ) as env:
        with pytest.raises(farm_client.CannotSnapshot, match="came out differently"):
            begun(env).fork(2)
        assert len(shared_box.held()) == 1 and env.step(0)[4] == {"time": 6}


def test_bad_arguments_are_named(address):
    with (
        farm_client.make("CartPole-v1", address) as env,
        farm_client.make_vec("CartPole-v1", 2, address) as envs,
    ):
        for keep in (0, -1, float("inf"), "60", True):
            with pytest.raises(ValueError, match="keep must be a number of seconds"):
                env.snapshot(keep)
        with pytest.raises(ValueError, match="count must be"):
            env.fork(0)
        with pytest.raises(TypeError, match="not a dict"):
            env.restore({})
        with pytest.raises(ValueError, match=r"of one CartPole-v1.*vector.*resume"):
            envs.restore(env.snapshot())
