"""How a client builds an env, plays it and reaches its attributes."""

import pickle
import sys
from functools import partial

import numpy as np
import pytest
from compliance.client import PROBE, Op, recipe
from compliance.envs import NUMBERS, Even, Probe
from compliance.values import Tagged, flat_request
from gymnasium.wrappers import TimeLimit

from harness import assert_same

pytest_plugins = ["compliance.fixtures"]


def test_a_client_can_ask_whether_an_env_may_share_a_process(holder):
    assert holder.one(Op.PREPARE, (PROBE,)) is False
    assert holder.one(Op.PREPARE, ("CartPole-v1",)) is True


def test_a_client_can_build_an_env_and_have_it_described_again(holder):
    built = holder.build(recipe(render_mode="rgb_array", max_episode_steps=9))
    for description in (built, holder.ask(Op.DESCRIBE, ())[0]):
        assert description["action_space"] == Tagged(20, [None, "Discrete", 3, 0, "int64"])
        assert description["observation_space"].items[1] == "Box"
        assert (description["metadata"], description["render_mode"]) == (Probe.metadata, "rgb_array")
        spec = description["spec"]
        assert (spec["id"], spec["max_episode_steps"], spec["reward_threshold"]) == (PROBE, 9, 5.0)
        assert [type(data) for data in description["recipes"]] == [bytes]
        assert description["exact"] is False


def test_a_recipe_can_hold_code(holder):
    wrapper = {
        "name": None,
        "args": (),
        "kwargs": {},
        "code": pickle.dumps(partial(TimeLimit, max_episode_steps=1)),
    }
    code = {
        "factory": pickle.dumps(Probe),
        "code_kwargs": pickle.dumps({"length": 1}),
        "wrappers": [wrapper],
        "python": "{}.{}".format(*sys.version_info),
    }
    holder.build(recipe(None, fields=code))
    holder.reset(0)
    assert holder.one(Op.STEP, 0)[2:4] == (True, True)


def test_an_env_that_the_farm_lacks_is_a_failure(holder):
    build = {"recipes": [recipe("Nothing-v0")], "timeout": 30.0}
    results, (failure,) = holder.attempt(Op.BUILD, (build,))
    assert (results, failure["error"]) == ([], "UnknownEnv")


@pytest.mark.parametrize("info", [{}, NUMBERS, {"text": "not flat"}], ids=["no info", "numbers", "text"])
def test_a_client_can_play_episodes(holder, info):
    local = Probe(info=info)
    holder.build(recipe(info=info))
    for seed, options in [(5, {"start": 10}), (None, None)]:
        assert_same(holder.reset(seed, options), local.reset(seed=seed, options=options))
        for action in (0, 1, np.int64(2), 1):
            assert_same(holder.one(Op.STEP, action), local.step(action))


def test_an_action_may_be_flat(holder):
    local, generator = Probe(actions="box"), np.random.default_rng(0)
    holder.build(recipe(actions="box"))
    assert_same(holder.reset(0), local.reset(seed=0))
    for order in "CCCFFFC":
        action = generator.random((2, 3), np.float32)
        assert_same(holder.exchange(Op.STEP, *flat_request(action, order)), [local.step(action)])
    holder.stream.send(Op.STEP, holder.number, *flat_request(action))
    assert holder.reply()[0][0][1] == holder.call("total") == 7


def test_many_steps_end_with_their_episode(holder):
    local = Probe()
    holder.build()
    assert_same(holder.reset(0), local.reset(seed=0))
    assert_same(holder.ask(Op.STEP_MANY, [1] * 6), [local.step(1) for _ in range(4)])


def test_an_env_that_raises_lives_on(holder):
    holder.build()
    holder.reset(0)
    results, (failure,) = holder.attempt(Op.STEP, -1)
    assert results == []
    assert (failure["error"], failure["message"], failure["index"]) == ("EnvError", "no such action", 0)
    assert (failure["type_name"], failure["base"]) == ("ValueError", "builtins.ValueError")
    assert "raise ValueError" in failure["traceback"]
    assert holder.one(Op.STEP, 1)[0][1] == 1


def test_a_client_can_call_methods(holder):
    holder.build(recipe(), recipe())
    echo = ((1,), {"a": 2})
    assert holder.ask(Op.CALL, ("echo", *echo)) == [(0, echo), (1, echo)]
    assert holder.ask(Op.CALL, ("echo", *echo, [1])) == [(1, echo)]


def test_a_client_can_read_attributes(holder):
    holder.build(recipe(length=1), recipe(length=2))
    assert holder.ask(Op.GET, ("length",)) == [(0, False, 1), (1, False, 2)]
    assert holder.one(Op.GET, ("echo", [1]))[:2] == (1, True)
    assert holder.ask(Op.HAS, ("length",)) == [(0, True), (1, True)]
    assert holder.ask(Op.HAS, ("absent", [1])) == [(1, False)]


def test_a_client_can_set_attributes(holder):
    holder.build(recipe(), recipe())
    assert holder.ask(Op.SET, ("length", [5, 6], False)) == [(0, True), (1, True)]
    assert holder.ask(Op.SET, ("length", [7, 8], False, [1])) == [(1, True)]
    assert holder.ask(Op.GET, ("length",)) == [(0, False, 5), (1, False, 8)]
    assert holder.ask(Op.SET, ("absent", [1, 2], False, [0])) == [(0, False)]
    assert holder.ask(Op.SET, ("absent", [1, 2], True, [0])) == [(0, True)]
    assert holder.ask(Op.HAS, ("absent",)) == [(0, True), (1, False)]


def test_a_client_can_ask_a_custom_space(holder):
    assert holder.build(recipe(actions="custom"))["action_space"].items[1:3] == ["Custom", "Even"]
    assert [holder.one(Op.SPACE, (0, "contains", (number,))) for number in (2, 3)] == [True, False]
    local = Even(seed=0)
    generator = Tagged(19, [local.np_random.bit_generator.state])
    for _ in range(2):
        sample, generator = holder.one(Op.SPACE, (0, "sample", (generator, {})))
        assert sample == local.sample()
