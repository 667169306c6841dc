"""What a holder can do with one env on a healthy farm."""

import os
import pickle
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import farm_client
from farm_client import EnvError, FarmUnavailable, LeaseLost, LimitExceeded, Opaque, ProtocolError, UnknownEnv
from harness import CRASHED, TOKEN, assert_same, play_alike, recorded_warnings
from sims import AddOne, Walk, fresh


@pytest.fixture
def make(reusing_box):
    envs = []

    def make(env=None, **kwargs):
        envs.append(farm_client.make(env or fresh(Walk), reusing_box.address, **kwargs))
        return envs[-1]

    yield make
    for env in envs:
        env.close()


@pytest.fixture
def stepped(make):
    """The first step of an env whose step returns what `on_step` does."""

    def stepped(on_step, action=0, **kwargs):
        env = make(fresh(on_step=on_step, **kwargs))
        env.reset()
        return env.step(action)

    return stepped


def reuse_buffers(env, action):
    if not hasattr(env, "buffer"):
        env.buffer, env.info = np.zeros(2000, np.float32), {}
    env.buffer[:] = env.info["time"] = env.time
    return env.buffer, 0.0, False, False, env.info


def test_results_never_change_though_the_env_reuses_its_buffers(make):
    env = make(fresh(on_step=reuse_buffers))
    env.reset()
    steps = [env.step(0), *env.step_many([0, 0]), env.step(0)]
    assert [(step[0][-1], step[4]["time"]) for step in steps] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_values_go_by_their_type_and_not_by_the_space(stepped):
    info = {
        1: (np.uint32(3), 2**80),
        "set": {b"a"},
        "nan": float("nan"),
        "0-d": np.array(1.5),
        "none": np.zeros(0),
    }

    def step(*_):
        return np.arange(4, dtype=">f8")[::2], np.float32("-inf"), np.True_, False, info

    assert_same(stepped(step), step())


@pytest.mark.parametrize(
    "action", [1, True, np.int64(1), np.int8(1), np.array(1), 1.0, (1, {"z": None})], ids=repr
)
def test_an_action_arrives_as_it_was_given(stepped, action):
    assert_same(stepped(None, action)[4], {"echo": (action,)})


def test_an_info_value_that_cannot_travel_arrives_as_a_stand_in_with_one_warning(make):
    env = make(
        fresh(on_step=lambda env, _: (0, 0.0, False, False, {"a": {"lock": threading.Lock(), "b": 1}}))
    )
    env.reset()
    with recorded_warnings() as caught:
        infos = [env.step(0)[4] for _ in range(3)]
    assert all(isinstance(info["a"]["lock"], Opaque) and info["a"]["b"] == 1 for info in infos)
    assert "_thread.lock" in repr(infos[0]["a"]["lock"])
    assert len(caught) == 1
    assert "info['a']['lock']" in str(caught[0].message)


def test_an_observation_that_cannot_travel_is_an_error_and_the_worker_lives(make):
    env = make(fresh(on_step=lambda env, _: ({"arm": [threading.Lock()]}, 0.0, False, False, {})))
    env.reset()
    with pytest.raises(EnvError, match=r"observation\['arm'\]\[0\] has the type lock"):
        env.step(0)
    assert env.get_wrapper_attr("time") == 1


def test_a_dict_space_keeps_its_order(make):
    space = spaces.Dict([("z", spaces.Discrete(3)), ("a", spaces.Box(0, 1, (2,)))])
    env = make(fresh(observation_space=space))
    observation, _ = env.reset(seed=0)
    assert_same(spaces.flatten(env.observation_space, observation), spaces.flatten(space, observation))


def test_the_env_may_edit_the_action_and_the_learner_the_observation(stepped):
    action = np.zeros(2)
    observation = stepped(lambda env, action: (action.__iadd__(1), 0.0, False, False, {}), action)[0]
    observation += 1
    assert (observation.tolist(), action.tolist()) == ([2, 2], [0, 0])


@pytest.mark.slow
def test_64_frames_of_1080p_arrive(stepped):
    frames = stepped(lambda env, _: (np.full((64, 1080, 1920, 3), 7, np.uint8), 0.0, False, False, {}))[0]
    assert (frames.shape, frames.min(), frames.max()) == ((64, 1080, 1920, 3), 7, 7)


def test_an_observation_past_the_limit_is_an_error_with_size_and_limit(stepped):
    with pytest.raises(LimitExceeded, match=r"1,200,000,0\d\d, and the limit is 1,073,741,824"):
        stepped(lambda env, _: (np.zeros(1_200_000_000, np.uint8), 0.0, False, False, {}))


def test_a_seeded_action_space_repeats(make):
    env = make()
    draws = [(env.action_space.seed(1), [env.action_space.sample() for _ in range(9)]) for _ in range(2)]
    assert draws[0] == draws[1]


def test_seeds_and_options_reach_the_env_and_the_options_are_untouched(make):
    options = {"start": 5}
    assert_same(make().reset(seed=np.int64(3), options=options), Walk().reset(seed=3, options={"start": 5}))
    assert options == {"start": 5}


def test_an_exception_arrives_with_its_type_and_traceback_and_the_env_lives(make):
    class Jammed(KeyError):
        def __init__(self, gear, lock):
            super().__init__(f"gear {gear} is jammed")
            self.lock = lock

    def jam(env, action):
        if action:
            raise Jammed(3, threading.Lock())
        return 0, 0.0, False, False, {}

    env = make(fresh(on_step=jam))
    env.reset()
    with pytest.raises(KeyError, match=r"(?s)on farm .* raised Jammed: 'gear 3 is jammed'.*in jam") as caught:
        env.step(1)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, EnvError) and isinstance(error, KeyError)
        assert (error.type_name, "in jam" in error.remote_traceback) == ("Jammed", True)
    assert env.step(0)[0] == 0


def test_methods_and_attributes_reach_through_wrappers_at_both_ends(make):
    env = gymnasium.Wrapper(make(wrappers=[AddOne]))
    assert env.get_wrapper_attr("pid")() == env.unwrapped.call("pid") != os.getpid()
    assert env.set_wrapper_attr("drift", 100.0)
    assert "drift" not in vars(env) | vars(env.unwrapped)
    assert env.get_wrapper_attr("drift") == env.unwrapped.call("unwrapped.drift") == 100
    assert not env.has_wrapper_attr("wings")
    assert not env.set_wrapper_attr("wings", 2, force=False)
    with pytest.raises(AttributeError, match="wings"):
        env.unwrapped.get_wrapper_attr("wings")
    local = AddOne(Walk())
    local.unwrapped.drift = 100.0
    play_alike(env, local, 15)


def test_lambdas_travel_as_factories_wrappers_and_arguments(make):
    scale = 3
    wrapper = partial(gymnasium.wrappers.TransformReward, func=lambda reward: reward * scale)
    play_alike(make(lambda: Walk(length=scale), wrappers=[wrapper]), wrapper(Walk(length=3)), 10)


def test_a_factorys_arguments_keep_their_classes(make):
    class Config(dict):
        length = property(lambda self: self["length"])

    def factory(config, nested, plain):
        env = Walk(length=config.length)
        env.given = [*(status.name for status in (nested["levels"][0], *nested["flags"])), plain]
        return env

    nested = {"levels": [HTTPStatus.OK], "flags": {HTTPStatus.GONE}}
    env = make(factory, config=Config(length=3), nested=nested, plain=(1, {"a": 2}))
    assert env.get_wrapper_attr("given") == ["OK", "GONE", (1, {"a": 2})]
    play_alike(env, Walk(length=3), 10)


def test_each_async_result_belongs_to_its_call_in_any_order(make):
    env, local = make(), Walk()
    pending = [env.reset_async(seed=1), *(env.step_async(action) for action in (0, 1, 2))]
    expected = [local.reset(seed=1), *(local.step(action) for action in (0, 1, 2))]
    for index in (2, 0, 3, 1, 2):
        assert_same(pending[index].result(), expected[index])
    forgotten = env.step_async(1)
    local.step(1)
    assert_same(env.step(2), local.step(2))
    assert forgotten.result()[4] == {"time": 4}


def test_step_many_ends_with_the_episode(make):
    env, local = make(), Walk()
    assert_same(env.reset(seed=0), local.reset(seed=0))
    assert env.step_many([]) == []
    assert_same(env.step_many([1] * 25), [local.step(1) for _ in range(10)])


def test_threads_may_share_an_env(make):
    env = make(fresh(Walk, length=10**6))
    env.reset()
    with ThreadPoolExecutor(8) as pool:
        times = list(pool.map(lambda _: env.step(0)[4]["time"], range(400)))
    assert sorted(times) == list(range(1, 401))


def test_attach_takes_over_in_mid_episode(make, reusing_box):
    env, local = make(), Walk()
    assert_same((env.reset(seed=0), env.step(1)), (local.reset(seed=0), local.step(1)))
    with farm_client.attach(env.lease_id, reusing_box.address) as taker:
        assert_same(taker.step(2), local.step(2))
        with pytest.raises(LeaseLost, match="Another holder"):
            env.step(0)
        env.close()
        assert_same(taker.step(0), local.step(0))
    with pytest.raises(LeaseLost, match="released"):
        farm_client.attach(env.lease_id, reusing_box.address)


@pytest.mark.parametrize("noticed_in", ["step", "render"])
def test_an_episode_that_a_crash_truncates_keeps_its_last_frame(make, reusing_box, noticed_in):
    env = make("CartPole-v1", render_mode="rgb_array", on_crash="truncate")
    env.reset(seed=0)
    last = env.render()
    reusing_box.kill_worker(env)
    if noticed_in == "render":
        assert_same(env.render(), last)
    assert env.step(0)[3:] == (True, CRASHED)
    assert_same(env.render(), last)
    env.reset(seed=1)
    assert not np.array_equal(env.render(), last)


def test_a_crash_that_truncates_does_not_raise_from_the_window(make, reusing_box):
    env = make("CartPole-v1", render_mode="human", on_crash="truncate")
    env.reset()
    reusing_box.kill_worker(env)
    assert env.step(0)[3:] == (True, CRASHED)


def test_an_error_in_render_is_not_hidden_by_an_earlier_frame(make):
    class Blinks(gymnasium.Wrapper):
        frames = 2

        def render(self):
            self.frames -= 1
            return 1 / self.frames

    env = make(wrappers=[Blinks], on_crash="truncate")
    env.reset()
    assert env.render() == 1
    with pytest.raises(ZeroDivisionError):
        env.render()


def test_a_closed_env_says_so_and_closes_again(make):
    with make() as env:
        env.reset()
    env.close()
    with pytest.raises(LeaseLost, match="closed"):
        env.step(0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_childs_exit_leaves_the_parents_env_working(make):
    env = make()
    env.reset()
    if not (pid := os.fork()):
        try:
            env.close()
            env.step(0)
        except farm_client.FarmError as error:
            os._exit(0 if "after forking" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert env.step(0)[4] == {"time": 1}


def test_the_spec_keeps_the_remote_fields_and_rebuilds_the_proxy(address):
    with farm_client.make("CartPole-v1", address) as env:
        assert (env.spec.id, env.spec.max_episode_steps, env.spec.reward_threshold) == (
            "CartPole-v1",
            500,
            475,
        )
        assert TOKEN not in env.spec.to_json()
        with env.spec.make() as again:
            assert isinstance(again, farm_client.RemoteEnv)


@pytest.mark.parametrize(("limit", "steps"), [(None, 200), (5, 5), (250, 250), (-1, 300)])
def test_the_callers_time_limit_wins(address, limit, steps):
    with farm_client.make("Pendulum-v1", address, max_episode_steps=limit) as env:
        env.reset()
        assert len(env.step_many([np.zeros(1, np.float32)] * 300)) == steps


def test_gymnasium_make_gives_a_remote_env_whose_spec_holds_no_token(address):
    with gymnasium.make(
        "farm_client:Farm-v0", env="CartPole-v1", address=address, sutton_barto_reward=True
    ) as env:
        play_alike(env, gymnasium.make("CartPole-v1", sutton_barto_reward=True), 50)
        assert env.spec.max_episode_steps == 500
        assert TOKEN not in repr(env.spec)
    with pytest.raises(EnvError, match="wings") as caught:
        gymnasium.make("farm_client:Farm-v0", env="CartPole-v1", address=address, wings=2)
    assert TOKEN not in str(caught.value)


def test_an_env_that_only_the_trainer_has_registered_is_unknown(address):
    with pytest.raises(UnknownEnv, match="--import"):
        farm_client.make("Walk-v0", address)
    with pytest.raises(UnknownEnv, match="Did you mean CartPole-v1"):
        farm_client.make("Cartpole-v1", address)


def test_the_next_holder_inherits_nothing(serve):
    box = serve("--workers", 1, "--import", "sims")
    for name, keeps_process in (("CartPole-v1", True), ("Walk-v0", False)):
        with farm_client.make(name, box.address) as env:
            env.reset(seed=0)
            env.set_wrapper_attr("secret", 1)
            pid = box.pid_of(env)
        with farm_client.make(name, box.address) as env:
            assert (box.pid_of(env) == pid) == keeps_process
            assert not env.has_wrapper_attr("secret")
            with pytest.raises(ResetNeeded):
                env.step(0)
            assert env.get_wrapper_attr("np_random_seed") != 0


@pytest.mark.slow
def test_a_closed_port_and_a_server_that_is_no_farm_are_named():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{sock.getsockname()[1]}"
        start = time.monotonic()
        with pytest.raises(FarmUnavailable, match=place):
            farm_client.make("CartPole-v1", place, acquire_timeout=100)
        assert time.monotonic() - start < 50, "it waited as if for a restart"
        sock.listen()
        with ThreadPoolExecutor() as pool:
            attempt = pool.submit(farm_client.make, "CartPole-v1", place)
            with sock.accept()[0] as peer, pytest.raises(ProtocolError, match=f"{place} is not a farm"):
                peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
                attempt.result()


@pytest.mark.parametrize(
    "wrong",
    [{"on_crash": "ignore"}, {"call_timeout": 0}, {"acquire_timeout": float("inf")}, {"compress": "zip"}],
)
def test_a_bad_option_is_named(address, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        farm_client.make("CartPole-v1", address, **wrong)
