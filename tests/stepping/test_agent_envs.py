"""Envs without spaces, with `async def` methods, and with dataclasses, against the same env run here."""

import asyncio
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner
from gymnasium.vector import AutoresetMode

import agent_sims as sims
import farm
import farm_client
from agent_sims import Move, Pace, Place
from farm.cli import main
from harness import assert_same, clean_environment, wait_until


@pytest.fixture
def make(reusing_box):
    return lambda factory, **kwargs: farm_client.make(factory, reusing_box.address, **kwargs)


@pytest.fixture(scope="module")
def box(serve_module):
    """It runs no client's code."""
    listed = (
        "Chat-v0,Riddle-v0,Riddle=agent_sims:Riddle,Chat=agent_sims:Chat,Maze=agent_sims:named_by_operator"
    )
    return serve_module("--import", "agent_sims", "--env", listed)


def chat_here(seed, actions):
    async def play():
        env = sims.Chat()
        return [await env.reset(seed=seed)] + [await env.step(action) for action in actions]

    return asyncio.run(play())


def view(*trail, pace="walk"):
    light = np.full(2, sum(floor for _, floor in trail), np.float32)
    return {"trail": [{"name": name, "floor": floor} for name, floor in trail], "pace": pace, "light": light}


@pytest.mark.parametrize("kind", [sims.Riddle, sims.GymRiddle, sims.GymRiddleWithoutOptions])
def test_an_env_without_spaces_plays_as_it_does_here(make, kind):
    local = sims.Riddle()
    with make(kind) as env:
        for seed in (3, None):
            assert_same(env.reset(seed=seed), local.reset(seed))
            for action in ("a", "two\nlines", "ü"):
                assert_same(env.step(action), local.step(action))
        assert repr(env.observation_space) == repr(env.action_space) == "CustomSpace(Unspecified)"
        assert {"anything": 1} in env.action_space
        with pytest.raises(NotImplementedError, match="declares no such space"):
            env.action_space.sample()


@pytest.mark.slow
def test_what_is_no_env_of_a_known_form_is_told_so(make):
    with make(sims.Mute) as env, pytest.raises(TypeError, match=r"step must return .* 'only an observation'"):
        env.reset()
        env.step("")
    with pytest.raises(TypeError, match="Shimmy converts dm_env"):
        make(sims.DmStyle)


@pytest.mark.slow
def test_a_vector_without_spaces_gives_tuples_resets_itself_and_is_replayed(box):
    def alone(seed, action):
        local = sims.Riddle()
        return [local.reset(seed)[0], *(local.step(action)[0] for _ in range(3)), local.reset()[0]]

    with farm_client.make_vec("Riddle", 2, box.address, on_crash="replay") as envs:
        seen = [envs.reset(seed=5)[0], envs.step(["a", "bb"])[0]]
        box.kill_worker()
        seen += [envs.step(("a", "bb"))[0] for _ in range(3)]
    assert_same(seen, list(zip(alone(5, "a"), alone(6, "bb"), strict=True)))


@pytest.mark.parametrize("kind", [sims.Chat, sims.GymChat, sims.connected_chat])
def test_async_methods_share_one_loop_and_one_task(make, kind):
    with make(kind) as env:
        assert_same([env.reset(seed=1), env.step("a"), env.step("b")], chat_here(1, "ab"))


def test_an_async_wrapper_awaits_the_env_that_it_wraps(make):
    with make(lambda: gymnasium.wrappers.TimeLimit(sims.Shouting(sims.GymChat()), 1)) as env:
        env.reset(seed=1)
        assert env.step("a")[:4] == (chat_here(1, "a")[1][0].upper(), 1.0, False, True)


def test_an_async_step_that_raises_or_is_cancelled_leaves_the_episode_alive(make):
    with make(sims.Chat) as env:
        env.reset(seed=1)
        with pytest.raises(KeyError, match="no such topic"):
            env.step("raise")
        assert_same(env.step("a"), chat_here(1, "a")[1])
        with pytest.raises(RuntimeError, match="was cancelled"):
            env.step("cancel")
        assert_same(env.step("b")[0], chat_here(1, "ab")[2][0])


def test_call_awaits_an_async_method_and_starts_no_thread(make):
    with make(sims.Chat) as env:
        env.reset()
        assert env.call("count_threads", plus=10) == 11


def test_a_record_that_a_call_returns_arrives_as_a_dict(make):
    with make(sims.AsyncHelper) as env:
        assert env.call("look_up", "hall") == {"name": "hall", "floor": 4}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Chat", "Chat-v0"])
def test_an_async_close_is_awaited(box, tmp_path, name):
    farm_client.make(name, box.address, farewell=str(tmp_path / "farewell")).close()
    assert (tmp_path / "farewell").read_text() == "closed"


@pytest.mark.slow
def test_a_task_that_a_closed_env_has_left_is_cancelled(address, tmp_path):
    with farm_client.make(sims.Untidy, address, farewell=str(tmp_path / "farewell")) as env:
        env.reset()
    assert (tmp_path / "farewell").read_text() == "cancelled"


@pytest.mark.slow
def test_a_farm_that_stops_in_an_async_step_still_closes_the_env(serve, tmp_path):
    box = serve("--env", "Chat=agent_sims:Chat")
    with farm_client.make("Chat", box.address, farewell=str(tmp_path / "farewell")) as env:
        env.reset()
        env.step_async("hang")
        wait_until((tmp_path / "farewell.hanging").exists)
        box.stop()
    assert (tmp_path / "farewell").read_text() == "closed"


@pytest.mark.slow
def test_a_registered_async_env_gets_gymnasiums_wrappers(box):
    with farm_client.make("Chat-v0", box.address) as env:
        seen = [env.reset(seed=1), env.step("a"), env.step("b")]
        assert env.spec.max_episode_steps == 2 and isinstance(env.action_space, gymnasium.spaces.Text)
    *expected, last = chat_here(1, "ab")
    assert_same(seen, [*expected, (*last[:3], True, last[4])])


@pytest.mark.slow
def test_an_async_env_is_replayed_after_a_crash_and_killed_at_its_deadline(box):
    with farm_client.make("Chat", box.address, on_crash="replay") as env:
        seen = [env.reset(seed=1), env.step("a")]
        box.kill_worker(env)
        assert_same([*seen, env.step("b")], chat_here(1, "ab"))
    with farm_client.make("Chat", box.address, call_timeout=2) as env, pytest.raises(farm_client.EnvTimeout):
        env.reset()
        env.step("hang")


@pytest.mark.slow
def test_workers_in_threads_each_have_a_loop():
    with (
        farm.local(2, isolation="thread") as local,
        farm_client.make(sims.Chat, local.address) as first,
        farm_client.make(sims.Chat, local.address) as second,
    ):
        first.reset(seed=1), second.reset(seed=2)
        pending = [env.step_async("a") for env in (first, second)]
        assert_same([one.result() for one in pending], [chat_here(seed, "a")[1] for seed in (1, 2)])


@pytest.mark.parametrize("kind", [sims.Maze, sims.GymMaze, sims.named_by_operator])
def test_dataclasses_arrive_as_dicts_and_actions_as_their_class(make, kind):
    with make(kind) as env:
        assert_same(env.reset(), (view(), {"here": [{"name": "gate", "floor": 0}]}))
        assert_same(env.step({"to": {"name": "hall", "floor": 2}})[0], view(("hall", 2)))
        assert_same(
            env.step(Move(Place("attic", 3), Pace.RUN))[0], view(("hall", 2), ("attic", 3), pace="run")
        )


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ({"to": {"name": "hall", "floor": "two"}}, r"Expected `int`, got `str` - at `\$.to.floor`"),
        ({"to": {"name": "hall", "flor": 2}}, r"no field `\$.to.flor`"),
        ({"pace": "run"}, "missing required field `to`"),
        ("hall", "must be a Move, or a dict of its fields, not 'hall'"),
    ],
)
def test_a_bad_action_names_its_field_and_the_episode_lives_on(make, action, words):
    with make(sims.Maze) as env:
        env.reset()
        env.step(Move(Place("hall")))
        with pytest.raises(ValueError, match=words):
            env.step(action)
        assert [place["name"] for place in env.step(Move(Place("attic")))[0]["trail"]] == ["hall", "attic"]


def test_step_many_keeps_each_state_of_a_record_that_the_env_reuses(make):
    with make(sims.GymMaze) as env:
        env.reset()
        steps = env.step_many([Move(Place("hall", 1)), Move(Place("attic", 2))])
    assert_same([step[0] for step in steps], [view(("hall", 1)), view(("hall", 1), ("attic", 2))])


def test_a_vector_of_records_keeps_the_final_ones(make_vec):
    envs = make_vec(sims.Maze, 2, envs_per_worker=2, autoreset_mode=AutoresetMode.SAME_STEP)
    envs.reset()
    envs.step([Move(Place("hall", 1)), {"to": {"name": "yard"}}])
    observations, *_, info = envs.step([Move(Place("attic", 2))] * 2)
    assert_same(observations, (view(), view()))
    assert_same(info["final_obs"][1], view(("yard", 0), ("attic", 2)))
    assert list(info["final_info"]["here"]) == [[{"name": "attic", "floor": 0}]] * 2


def test_records_are_batched_by_a_dict_space_and_other_actions_are_left_to_the_action_space(make_vec):
    envs = make_vec(sims.WithSpaces, 2, envs_per_worker=2)
    envs.reset()
    assert_same(envs.step(np.array([1, 2]))[0], {"x": np.float32([[1], [2]])})


def test_a_dataclass_among_the_arguments_does_not_turn_into_a_dict(make):
    with make(sims.Chat) as env, pytest.raises(TypeError, match="Place, which cannot travel"):
        env.set_wrapper_attr("farewell", Place("hall"))


@pytest.mark.slow
def test_records_and_bad_actions_are_replayed_after_a_crash(box):
    with farm_client.make("Maze", box.address, on_crash="replay") as env:
        env.reset()
        env.step(Move(Place("hall", 1)))
        with pytest.raises(ValueError, match="missing required field"):
            env.step({})
        box.kill_worker(env)
        assert_same(
            env.step(Move(Place("attic", 2)))[:4], (view(("hall", 1), ("attic", 2)), 1.0, True, False)
        )


@pytest.mark.slow
@pytest.mark.parametrize("serializer", ["serpent", "json"])
def test_a_stock_proxy_plays_without_spaces_and_with_dicts(box, serializer):
    with box.proxy() as proxy:
        proxy._pyroSerializer = serializer
        lease = proxy.acquire("Maze")
        assert proxy.spaces(lease)["action_space"]["type_name"] == "Unspecified"
        proxy.reset(lease)
        with pytest.raises(RuntimeError, match=r"\$.to.name"):
            proxy.step(lease, {"to": {"name": 1}})
        observation = proxy.step(lease, {"to": {"name": "hall", "floor": 2}})[0]
        assert observation == view(("hall", 2)) | {"light": [2.0, 2.0]}
        proxy.release(lease)


@pytest.mark.slow
def test_farm_check_takes_its_actions_from_an_env_without_spaces(box):
    result = CliRunner().invoke(main, ["check", "Riddle-v0", box.address, "--import", "agent_sims"])
    assert result.exit_code == 0, result.output
    assert "9 steps in 3 episodes" in result.output and "the same after a recycle" in result.output


@pytest.mark.slow
def test_a_worker_imports_none_of_these_libraries_for_an_ordinary_env():
    code = """if True:
        import sys, farm.worker.main
        from farm.worker.config import Config
        from farm.worker.envs import building, event_loop
        from farm_client.protocol.messages import Recipe
        building.build(Config(), Recipe("CartPole-v1")).reset()
        print({"asyncio", "pydantic", "gem", "openenv"} & set(sys.modules), event_loop.descriptors())
    """
    printed = subprocess.check_output([sys.executable, "-c", code], env=clean_environment(), text=True)
    assert printed == "set() set()\n"
