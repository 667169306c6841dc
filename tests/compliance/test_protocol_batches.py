"""How a client steps several envs of one worker at once."""

import gymnasium
import numpy as np
import pytest
from compliance.client import PROBE, Op, recipe, rows
from compliance.envs import NUMBERS, Probe
from compliance.values import as_bytes, flat_request

from harness import assert_same

pytest_plugins = ["compliance.fixtures"]


def as_row(reset):
    return reset[0], 0.0, False, False, reset[1]


def start(holder, *kwargs, **fields):
    """Builds and resets an env for each dict, and returns their local twins."""
    local, seeds = [Probe(**own) for own in kwargs], list(range(len(kwargs)))
    holder.build(*(recipe(**own) for own in kwargs), **fields)
    expected = {place: as_row(env.reset(seed=place)) for place, env in enumerate(local)}
    assert_same(rows(holder.one(Op.RESET_BATCH, (seeds, None, None))), expected)
    return local


def step(holder, actions, places=None):
    return rows(holder.one(Op.STEP_BATCH, (np.array(actions), places and np.array(places))))


@pytest.mark.parametrize(
    "infos",
    [[{}] * 3, [{key: NUMBERS[key] for key in "?idIDF"}] * 3, [{"a": 1, "b": "text"}, {}, {"a": np.ones(2)}]],
    ids=["no info", "numbers", "different keys"],
)
def test_a_client_can_step_all_envs(holder, infos):
    local = start(holder, *({"info": info} for info in infos))
    for _ in range(4):
        assert_same(step(holder, [0, 1, 2]), {place: env.step(place) for place, env in enumerate(local)})


def test_a_client_can_step_some_envs(holder):
    local = start(holder, {}, {}, {})
    assert_same(step(holder, [1, 2], [0, 2]), {0: local[0].step(1), 2: local[2].step(2)})
    assert holder.ask(Op.GET, ("total",)) == [(0, False, 1), (1, False, 0), (2, False, 1)]


def test_the_actions_may_be_flat(holder):
    local, generator = start(holder, *[{"actions": "box", "length": 9}] * 2), np.random.default_rng(0)
    for order in "CCCFFFC":
        actions = generator.random((2, 2, 3), np.float32)
        (batch,) = holder.exchange(Op.STEP_BATCH, *flat_request(actions, order, batch=True))
        assert_same(rows(batch), {place: env.step(actions[place]) for place, env in enumerate(local)})


@pytest.mark.parametrize("options", [{"start": 7}, [{"start": 1}, {"start": 7}]], ids=["shared", "a list"])
def test_a_client_can_reset_some_envs(holder, options):
    local = start(holder, {}, {})
    observation = step(holder, [1, 1])[0][0]
    batch = rows(holder.one(Op.RESET_BATCH, ([8, 9], options, np.array([False, True]))))
    assert_same(batch[0][0], observation)
    assert_same(batch[1][0], np.array([local[1].reset(seed=9, options={"start": 7})[0][0], 1]))


def test_an_env_that_raises_has_no_row_and_the_others_step(holder):
    local = start(holder, {}, {}, {})
    (batch,), (failure,) = holder.attempt(Op.STEP_BATCH, (np.array([1, -1, 1]), None))
    assert_same(rows(batch), {0: local[0].step(1), 2: local[2].step(1)})
    assert (failure["index"], failure["type_name"]) == (1, "ValueError")


def test_an_ended_env_can_reset_at_its_next_step(holder):
    (local,) = start(holder, {"length": 1}, autoreset="NextStep")
    assert_same(step(holder, [1])[0], local.step(1))
    assert_same(step(holder, [1])[0], as_row(local.reset()))


def test_an_ended_env_can_reset_in_the_same_step(holder):
    (local,) = start(holder, {"length": 1, "info": {"a": 1}}, autoreset="SameStep")
    final, *outcome, info = local.step(1)
    assert_same(step(holder, [1])[0], (local.reset()[0], *outcome, {"final_obs": final, "final_info": info}))


def test_an_ended_env_can_wait_for_a_reset(holder):
    start(holder, {"length": 1}, autoreset="Disabled")
    step(holder, [1])
    results, (failure,) = holder.attempt(Op.STEP_BATCH, (np.array([1]), None))
    assert (results, failure["type_name"]) == ([], "ResetNeeded")


def test_a_native_vector_answers_the_requests_of_packed_envs(holder):
    local = gymnasium.make_vec(PROBE, 3, "vector_entry_point")
    holder.build(as_bytes({"env": PROBE, "api": "native", "kwargs": {"num_envs": 3, "seed": 0, "first": 0}}))
    assert np.array_equal(holder.one(Op.RESET_BATCH, ([4, 5, 6], None, None))[0], local.reset(seed=4)[0])
    for op, partial in (
        (Op.RESET_BATCH, ([4] * 3, None, np.ones(3, bool))),
        (Op.STEP_BATCH, ([0], np.array([0]))),
    ):
        results, (failure,) = holder.attempt(op, partial)
        assert (results, failure["error"]) == ([], "ProtocolError")
    for _ in range(15):
        actions = np.array([0, 1, 1])
        observations, places, rewards, flags, _ = holder.one(Op.STEP_BATCH, (actions, None))
        assert places is None
        assert_same((observations, rewards, *flags), local.step(actions)[:4])
