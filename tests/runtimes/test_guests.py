"""An env in a runtime, crossed with the farm's other features."""

import asyncio
import functools
import os
import signal
import socket
import sys

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces, wrappers

import farm_client
import farm_client.aio
import guest_sims
import venvs
from harness import assert_same, is_alive, play_alike, run_farm, sync, wait_until
from runtime_tools import direct, played

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
ARM, PUSH = "guest_sims:Arm@old", np.array([0.5, -0.25])


def runtimes():
    """The second is our own Python, in which a local env can be the oracle."""
    return "--runtime", f"old={venvs.GYM.command()}", "--runtime", f"same={sys.executable}"


@pytest.fixture
def box(serve_session):
    return serve_session(*runtimes(), "--allow-code", "--workers", 12)


@functools.cache
def direct_arm():
    return direct(venvs.GYM.words(), "arm", 30)


def test_values_keep_their_types_and_bits_between_numpy_1_and_ours(box):
    with farm_client.make("guest_sims:Zoo@old", box.address) as env:
        for ours, theirs in zip(guest_sims.values(), env.call("values"), strict=True):
            for arrived in (theirs, env.call("echo", ours)):
                if isinstance(ours, guest_sims.Point):
                    assert (type(arrived).__name__, arrived._asdict()) == ("Point", ours._asdict())
                else:
                    assert_same(arrived, ours)


def test_attributes_calls_errors_and_warnings_reach_through(box):
    with farm_client.make(ARM, box.address, gain=3.0) as env:
        assert env.action_space == spaces.Box(-1, 1, (2,), np.float64)
        assert env.get_wrapper_attr("gain") == 3.0 and env.get_wrapper_attr("body.mass") == 2.0
        assert not env.has_wrapper_attr("wings") and env.unwrapped.gain == 3.0
        env.set_wrapper_attr("body.mass", 4.0)
        env.set_wrapper_attr("gain", 0.0)
        assert (env.get_wrapper_attr("body.mass"), env.get_wrapper_attr("unwrapped.gain")) == (4.0, 0.0)
        with pytest.raises(farm_client.FarmError, match="SimpleNamespace"):
            env.get_wrapper_attr("body")
        with pytest.raises(ValueError, match="the arm is bent") as caught:
            env.call("fail")
        assert caught.value.type_name == "Broken" and "in fail" in caught.value.remote_traceback
        with pytest.warns(guest_sims.Wobble, match="the arm wobbles"):
            env.call("warn")
    with farm_client.make("guest_sims:Untidy@old", box.address) as env:
        env.reset()
        with pytest.warns(UserWarning, match="has the type object, which cannot travel"):
            assert env.step(PUSH)[4]["handle"].type_name == "object"


def test_what_cannot_work_there_is_refused_with_the_way_that_does(box):
    way = "py_modules, and make 'MODULE:FUNCTION@old'"
    with pytest.raises(farm_client.NotAllowed, match=way):
        farm_client.make(ARM, box.address, gain=lambda: 1)
    with pytest.raises(farm_client.UnknownEnv, match="Leave out native=True"):
        farm_client.make_vec("CartPole-v0@old", 2, box.address, native=True)
    with pytest.raises(farm_client.UnknownEnv, match="no runtime 'odl'"):
        farm_client.make("CartPole-v0@odl", box.address)
    with pytest.raises(farm_client.UnknownEnv, match="Did you mean CartPole-v"):
        farm_client.make("CartPol-v0@old", box.address)
    with pytest.raises(farm_client.UnknownEnv, match=r"end the id with .*@old"):
        farm_client.make("Elsewhere-v0", box.address)
    with farm_client.make(ARM, box.address) as env:
        env.reset()
        with pytest.raises(farm_client.NotAllowed, match=way):
            env.apply(lambda env: env.gain)
        with pytest.raises(farm_client.CannotSnapshot, match=r"runtime old.*replay"):
            env.snapshot()


class Meddling(gymnasium.Wrapper):
    def meddle(self):
        core, buffer = self.unwrapped, np.zeros(2)
        core.gain, core.body.mass = 5.0, 6.0
        core.fill(buffer)
        return buffer, core.body.position.flags.writeable


def test_a_wrapper_that_reaches_into_the_env_loses_no_write(box):
    with farm_client.make(ARM, box.address, wrappers=[Meddling]) as env:
        assert_same(env.call("meddle"), (np.full(2, 7.0), False))
        assert [env.get_wrapper_attr(name) for name in ("gain", "body.mass")] == [5.0, 6.0]


def test_wrappers_share_the_envs_generator_also_through_a_kill(box):
    sticky = functools.partial(wrappers.StickyAction, repeat_action_probability=0.5)
    options = {"wrappers": [sticky], "max_episode_steps": 12, "on_crash": "replay"}
    with farm_client.make("CartPole-v1@same", box.address, **options) as env:
        local = sticky(gymnasium.make("CartPole-v1", max_episode_steps=12))
        assert (env.spec.id, env.spec.max_episode_steps) == ("CartPole-v1", 12)
        play_alike(env, local, 60, before_step=lambda step: step == 40 and box.kill_worker(env))


class Spacious(gymnasium.Env):
    def __init__(self):
        self.action_space = spaces.MultiDiscrete([2, 3], start=[-1, 4])
        self.observation_space = spaces.Dict([
            ("z", spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)])),
            ("t", spaces.Text(5, charset="ab")),
            ("a", spaces.Sequence(spaces.Box(0, 255, (2,), np.uint8), stack=True)),
            ("g", spaces.Graph(spaces.Box(-np.inf, 1, (2,)), None)),
            ("o", spaces.OneOf([spaces.Discrete(2), spaces.Discrete(4)])),
        ])  # fmt: skip

    def grow(self):
        self.action_space = spaces.Discrete(9)


def test_spaces_arrive_and_follow_the_env(box):
    with farm_client.make("test_guests:Spacious@same", box.address) as env:
        assert (env.observation_space, env.action_space) == (
            Spacious().observation_space,
            Spacious().action_space,
        )
        assert list(env.observation_space) == ["z", "t", "a", "g", "o"]
        env.call("grow")
        assert env.action_space == spaces.Discrete(9)


def test_frames_come_from_either_api(box):
    with farm_client.make("CartPole-v1@same", box.address, render_mode="rgb_array") as env:
        local = gymnasium.make("CartPole-v1", render_mode="rgb_array")
        assert_same((env.reset(seed=0), env.render()), (local.reset(seed=0), local.render()))
    with farm_client.make(ARM, box.address, render_mode="ansi") as env:
        env.reset()
        assert env.render() == "an arm in ansi"


def test_a_dead_guest_is_replayed_with_its_global_generators(box):
    with farm_client.make(ARM, box.address, on_crash="replay") as env:

        def kill_guest(step):
            if step == 17:
                os.kill(env.call("facts")["pid"], signal.SIGKILL)

        assert played(env, "arm", 30, kill_guest) == direct_arm()


def test_a_fetch_from_a_dead_guest_leaves_its_crash_to_the_next_call(box, tmp_path):
    with farm_client.make(ARM, box.address, fetch_to=tmp_path) as env:
        os.kill(env.call("facts")["pid"], signal.SIGKILL)
        env.fetch()
        with pytest.raises(farm_client.EnvCrashed, match=r"lost its guest.*SIGKILL"):
            env.call("facts")


def test_crash_on_knows_the_guests_classes(box):
    with farm_client.make(ARM, box.address, crash_on=(guest_sims.Broken,)) as env:
        env.reset()
        with pytest.raises(farm_client.EnvCrashed, match="the arm is bent"):
            env.call("fail")


def test_copies_go_by_history_also_of_an_env_that_was_never_seeded(box):
    with farm_client.make(ARM, box.address, on_crash="replay") as env:
        env.reset()
        env.step(PUSH)
        with env.snapshot() as snapshot, env.fork(1)[0] as twin:
            expected = env.step(PUSH)
            env.restore(snapshot)
            assert_same((twin.step(PUSH), env.step(PUSH)), (expected, expected))


@pytest.mark.parametrize("runtime", ["old", "same"])
def test_no_copy_is_made_that_would_share_a_file_or_a_server_with_its_original(box, tmp_path, runtime):
    make = functools.partial(farm_client.make, f"guest_sims:Clerk@{runtime}", box.address, on_crash="replay")
    with make(log=str(tmp_path / "log"), path=str(tmp_path / "count")) as env:
        env.reset()
        env.step(PUSH)
        with pytest.raises(farm_client.CannotSnapshot, match=f"writes to {tmp_path / 'count'}"):
            env.fork(1)
        assert env.step(PUSH)[1] == 2
        env.set_wrapper_attr("farm_replayable", True)
        env.snapshot().close()
    with make(log=str(tmp_path / "log")) as env, socket.create_server(("127.0.0.1", 0)) as server:
        env.reset()
        with env.fork(1)[0] as twin:
            assert [one.step(PUSH)[1] for one in (twin, twin, env)] == [1, 2, 1]
        env.call("order", server.getsockname()[1])
        with pytest.raises(farm_client.CannotSnapshot, match=r"connects to 127\.0\.0\.1"):
            env.snapshot()


@pytest.mark.parametrize("runtime", ["old", "same"])
@pytest.mark.parametrize("how", ["open", "rename", "sqlite", "program", "server"])
def test_no_copy_or_replay_edits_outside_state_a_second_time(box, tmp_path, runtime, how):
    (path := tmp_path / "store").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = server.getsockname()[1] if how == "server" else str(path)
        name = f"guest_sims:Keeper@{runtime}"
        with farm_client.make(name, box.address, how=how, place=place, on_crash="replay") as env:
            env.reset()
            if how != "sqlite":  # which shows in the constructor
                with env.fork(1)[0] as twin, pytest.raises(farm_client.CannotSnapshot, match=str(place)):
                    twin.step(PUSH)
            assert not path.read_bytes()
            env.step(PUSH)
            stored = path.read_bytes()
            assert stored or how == "server"
            with pytest.raises(farm_client.CannotSnapshot, match=str(place)):
                env.fork(1)
            box.kill_worker(env)
            with pytest.warns(UserWarning, match=f"could not be replayed.*{place}"):
                assert env.step(PUSH)[4]["env_crashed"]
            assert path.read_bytes() == stored


def test_an_env_whose_reset_begins_its_file_anew_is_replayed(box, tmp_path):
    places = {"log": str(tmp_path / "log"), "path": str(tmp_path / "count")}
    with farm_client.make("guest_sims:Clerk@old", box.address, on_crash="replay", **places) as env:
        env.reset()
        env.step(PUSH)
        box.kill_worker(env)
        assert env.step(PUSH)[1] == 2


def test_a_steps_cost_goes_into_the_info_and_dm_envs_steps_are_not_misread(box):
    with farm_client.make("guest_sims:Costly@old", box.address) as env:
        env.reset()
        assert env.step(PUSH)[1:] == (1.0, False, True, {"left": 0, "cost": 0.25})
    with pytest.raises(farm_client.EnvError, match=r"dm_env's API\. Install shimmy"):
        farm_client.make("guest_sims:OfDeepMind@old", box.address)


def test_recycling_carries_the_guests_generators_and_ends_the_guest(serve):
    box = serve(*runtimes()[:2], "--env", "Arm=guest_sims:Arm@old", "--recycle-resets", 2)
    with farm_client.make("Arm", box.address) as env:
        first = psutil.Process(box.pid_of(env)).children(recursive=True)
        assert played(env, "arm", 30) == direct_arm()
        wait_until(lambda: not any(is_alive(one.pid) for one in first))
        assert first and [worker["runtime"] for worker in box.held()] == ["old"]
        shown = run_farm("status", box.address, COLUMNS="200").stdout
        assert "Arm@old" in shown and "3.7." in shown and "gym 0.17.3" in shown


def test_the_memory_limit_covers_the_guest(serve):
    box = serve(*runtimes()[:2], "--allow-code", "--worker-memory", "400MiB")
    with farm_client.make(ARM, box.address, leak=500 << 20) as env:
        env.reset()
        with pytest.raises(farm_client.EnvCrashed, match="--worker-memory"):
            env.step(PUSH)
            wait_until(lambda: not env.call("facts"))


def test_packed_envs_have_generators_of_their_own(box):
    with (
        farm_client.make_vec(ARM, 2, box.address, envs_per_worker=2) as envs,
        farm_client.make(ARM, box.address) as alone,
    ):
        assert_same(envs.reset(seed=[7, 8])[0][1], alone.reset(seed=8)[0])
        for _ in range(3):
            assert_same(envs.step(np.stack([PUSH, PUSH]))[0][1], alone.step(PUSH)[0])


def test_a_vector_spans_runtimes_and_takes_rollouts(box):
    with farm_client.make_vec(["CartPole-v1@same", "CartPole-v1"], address=box.address) as envs:
        local = sync("CartPole-v1", 2)
        play_alike(envs, local, 40)
        rollout = envs.rollout(farm_client.Policy(lambda seen: (seen[:, 2] > 0).astype(np.int64)), 30)
        for actions, rewards in zip(rollout.actions, rollout.rewards, strict=True):
            observations, expected, *_ = local.step(actions)
            assert_same(rewards, expected)
        assert_same(rollout.next_observations, observations)
    with farm_client.make_vec([ARM, "guest_sims:Arm@same"], address=box.address) as envs:
        assert_same(*envs.reset(seed=[1, 1])[0])
        assert [facts["python"] for facts in envs.call("facts")] == [(3, 7), sys.version_info[:2]]


def test_asyncio_and_stock_proxies_take_such_an_id(box):
    async def first_observation():
        async with await farm_client.aio.make("CartPole-v1@same", box.address) as env:
            return (await env.reset(seed=1))[0]

    expected = gymnasium.make("CartPole-v1").reset(seed=1)[0]
    assert_same(asyncio.run(first_observation()), expected)
    with box.proxy() as proxy:
        lease = proxy.acquire("CartPole-v1@same")
        assert proxy.reset(lease, 1)[0] == expected.tolist()
        proxy.release(lease)


def test_sb3s_adapter_takes_such_an_id(box):
    pytest.importorskip("stable_baselines3")
    from farm_client import sb3

    envs = sb3.make_vec_env("CartPole-v1@same", 1, box.address, seed=1)
    try:
        assert_same(envs.reset()[0], gymnasium.make("CartPole-v1").reset(seed=1)[0])
        assert any("episode" in envs.step(np.array([0]))[3][0] for _ in range(20))
    finally:
        envs.close()


def test_a_pettingzoo_game_plays_in_either_api(box):
    pytest.importorskip("pettingzoo")
    from pettingzoo.classic import rps_v2

    from farm_client import pettingzoo

    name = "pettingzoo.classic.rps_v2@same"
    games = pettingzoo.parallel_env(name, box.address, on_crash="replay"), rps_v2.parallel_env()
    assert_same(*(game.reset(seed=0) for game in games))
    assert games[0].action_space("player_0") == games[1].action_space("player_0")
    for move in range(3):
        remote, local = (game.step({"player_0": move, "player_1": 1}) for game in games)
        assert_same(remote, tuple(map(dict, local)))
        if move == 1:
            box.kill_worker()
    games[0].close()
    games = pettingzoo.aec_env(name, box.address), rps_v2.env()
    for game in games:
        game.reset(seed=0)
        for move in range(3):
            game.step(move)
    assert_same(*(game.last() for game in games))
    games[0].close()


def test_without_allow_code_a_client_reaches_only_what_is_named_for_that_runtime(serve, tmp_path):
    box = serve(*runtimes(), "--import", "gym@old,guest_sims@old", "--import", "sims")
    mark = tmp_path / "mark"
    for name, kwargs in (
        ("os:system@old", {"command": f"touch {mark}"}),
        ("guest_sims:os.system@old", {"command": f"touch {mark}"}),
        ("guest_sims:Arm@old", {}),
        ("gym:make@old", {"id": "this:Zen-v0"}),
        ("this:CartPole-v0@old", {}),
        ("sims:CartPole-v0@old", {}),
        ("CartPole-v1@same", {}),
    ):
        with pytest.raises(farm_client.NotAllowed, match="--allow-code"):
            farm_client.make(name, box.address, env_kwargs=kwargs)
    with pytest.raises(farm_client.UnknownEnv, match="no runtime"):
        farm_client.make(f"CartPole-v0@touch {mark}", box.address)
    assert not mark.exists()
    with farm_client.make("CartPole-v0@old", box.address) as env:
        assert env.get_wrapper_attr("gravity") == 9.8
        for name in ("_farm_link", "_outer", "env.env", "unwrapped.spec.make", "__class__"):
            with pytest.raises(farm_client.NotAllowed):
                env.call(name)


def test_in_a_fleet_an_env_finds_its_runtime_and_keeps_to_one_version(serve, box, caplog):
    bare = serve("--allow-code")
    with farm_client.make_vec(ARM, 2, [bare.address, box.address]):
        assert (len(bare.held()), len(box.held())) == (0, 2)
    newer = serve("--runtime", f"old={venvs.GAMES.command()}", "--allow-code", "--workers", 12)
    with farm_client.make_vec(
        "guest_sims:arm_beside_gym@old", 4, [newer.address, box.address], envs_per_worker=1
    ):
        assert sorted([len(newer.held()), len(box.held())]) == [0, 4]
    assert "0.17.3" in caplog.text and "0.23.1" in caplog.text
