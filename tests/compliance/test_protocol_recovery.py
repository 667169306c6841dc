"""How a client carries its envs over to another worker."""

import numpy as np
import pytest
from compliance.client import VERSION, Op, recipe, rows
from compliance.envs import Probe
from compliance.values import encode, flat_request

from harness import assert_same

pytest_plugins = ["compliance.fixtures"]


@pytest.mark.parametrize("flat", [False, True], ids=["trees", "flat"])
def test_a_client_can_replay_its_calls_from_checkpoints(take_lease, flat):
    first, local = take_lease(), [Probe(), Probe()]
    first.build(recipe(), recipe(), track=True)
    checkpoints, journal, digests = first.notes["checkpoints"], [], []
    actions = np.array([1, 2])
    step = (Op.STEP_BATCH, *(flat_request(actions, batch=True) if flat else encode((actions, None))))
    reset = (Op.RESET_BATCH, *encode(([0, 1], None, None)))
    for request in [reset, (Op.SET, *encode(("drift", [0.5, 0.5], False))), step, step]:
        first.exchange(*request)
        journal.append((first.number, int(request[0]), *request[1:]))
        digests.append(first.notes["digests"])
    assert len({*digests[0], *digests[2], *digests[3]}) == 6
    first.ask(Op.CLOSE, ())

    second = take_lease()
    second.build(recipe(), recipe(), track=True, vacant=True)
    assert second.ask(Op.LOAD_CHECKPOINTS, (checkpoints,)) == []
    assert second.ask(Op.REPLAY, (dict.fromkeys(checkpoints, journal[0][0]), journal)) == []
    assert second.notes["digests"] == digests[-1]
    for place, env in enumerate(local):
        env.reset(seed=place)
        env.drift = 0.5
    expected = {place: [env.step(actions[place]) for _ in range(3)][-1] for place, env in enumerate(local)}
    assert_same(rows(*second.exchange(*step)), expected)


def test_a_replay_gives_each_env_only_the_calls_from_its_first_number(take_lease):
    first = take_lease()
    first.build(recipe(), recipe(), track=True)
    checkpoints = first.notes["checkpoints"]
    first.ask(Op.CLOSE, ())
    second = take_lease()
    second.build(recipe(), recipe(), track=True, vacant=True)
    second.ask(Op.LOAD_CHECKPOINTS, (checkpoints,))
    second.ask(Op.REPLAY, ({0: 5, 1: 6}, [(5, int(Op.SET), *encode(("drift", [1.0, 1.0], False)))]))
    assert second.ask(Op.GET, ("drift",)) == [(0, False, 1.0), (1, False, 0.0)]


def test_a_client_can_give_up_a_lost_episode(holder):
    seen = np.array([1.5, 2.0])
    holder.build(vacant=True)
    assert holder.ask(Op.LOSE, ({0: ({"drift": 0.5}, (seen, False))}, "died", True)) == []
    assert_same(
        holder.one(Op.STEP, 1), (seen, 0.0, False, True, {"env_crashed": True, "crash_cause": "died"})
    )
    assert holder.call("drift") == 0.5
    assert_same(holder.reset(0), Probe().reset(seed=0))


def test_an_env_that_was_lost_before_any_observation_needs_a_reset(holder):
    holder.build(vacant=True)
    holder.ask(Op.LOSE, ({0: ({}, None)}, "died", True))
    results, (failure,) = holder.attempt(Op.STEP, 1)
    assert (results, failure["type_name"]) == ([], "ResetNeeded")


def test_a_due_env_stops_before_a_reset_and_goes_on_in_the_same_worker_or_a_successor(control, holder):
    local = Probe()
    holder.build()
    assert_same(holder.reset(0), local.reset(seed=0))
    control.renew()

    def park():
        assert holder.ask(Op.RESET, {"seed": None, "options": {"start": 3}}) == []
        holder.number += 1
        return int(Op.RESET), None, holder.notes["unfinished"], 0

    assert_same(holder.one(Op.CONTINUE, park()), local.reset(options={"start": 3}))

    arrival = park()
    grant = control.replace(id=holder.id, worker=holder.worker, protocol=VERSION, timeout=30, reason="move")
    successor = holder.other(grant)
    successor.hello(grant["ticket"])
    successor.build(vacant=True)
    assert_same(successor.one(Op.CONTINUE, arrival), local.reset(options={"start": 3}))
    assert_same(successor.one(Op.STEP, 1), local.step(1))


def test_packed_envs_can_move_one_by_one_while_two_workers_overlap(control, holder):
    local, step = [Probe(length=1), Probe()], (np.array([1, 1]), None)
    holder.build(recipe(length=1), recipe(), autoreset="NextStep")
    holder.ask(Op.RESET_BATCH, ([0, 1], None, None))
    holder.ask(Op.STEP_BATCH, step)
    for place, env in enumerate(local):
        env.reset(seed=place)
        env.step(1)
    control.renew()
    assert_same(rows(holder.one(Op.STEP_BATCH, step)), {1: local[1].step(1)})
    suspended, holder.number = holder.notes["unfinished"], holder.number + 1
    assert list(suspended) == [0]

    grant = control.replace(
        id=holder.id, worker=holder.worker, protocol=VERSION, timeout=30, reason="overlap"
    )
    successor = holder.other(grant)
    successor.hello(grant["ticket"])
    successor.build(recipe(length=1), recipe(), autoreset="NextStep", vacant=True)
    local[0].total = 0  # a checkpoint holds the generator, and not the env's own fields
    arrived = rows(successor.one(Op.CONTINUE, (int(Op.STEP_BATCH), None, suspended, 0)))
    assert_same(arrived, {0: (local[0].reset()[0], 0.0, False, False, {})})
    assert_same(rows(holder.one(Op.STEP_BATCH, step)), {1: local[1].step(1)})

    control.leave(id=holder.id, worker=holder.worker)
    assert holder.stream.receive().op == Op.GOODBYE
    assert_same(rows(successor.one(Op.STEP_BATCH, step)), {0: local[0].step(1)})
