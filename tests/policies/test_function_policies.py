"""Functions as policies, and what all kinds share: memories, the checks of outputs, and the store."""

import threading
from collections import namedtuple

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from farm.worker.config import Config
from farm.worker.policies import Memory, PolicyError, PolicyStore
from farm_client import NotAllowed, ProtocolError
from farm_client.policy import Policy
from farm_client.protocol.policies import PolicyRecipe
from farm_client.protocol.values import dumps, loads
from harness import assert_same
from policy_tools import actor_of, batch_of, seeded

SEEN = spaces.Box(-1, 1, (3,), np.float64)
CHOICE, PUSH = spaces.Discrete(3), spaces.Box(-1, 1, (3,))
SAMPLED = [
    (Policy(lambda x: x, "categorical"), CHOICE),
    (Policy(lambda x: np.tile(x, 2), "categorical"), spaces.MultiDiscrete([4, 2])),
    (Policy(lambda x: (x, np.zeros(3)), "normal"), PUSH),
]


def running_sum(observations, total):
    total += observations
    return observations, {"total": total}, total


@pytest.mark.parametrize(("policy", "space"), SAMPLED)
def test_an_envs_draws_do_not_depend_on_the_batch(policy, space):
    actor, together, apart = actor_of(policy, SEEN, space), seeded(range(6)), seeded(range(6))
    for step in range(20):
        observations = batch_of(SEEN, 6, step)
        actions, extras = actor.act(observations, together)
        for rows in ([5, 0], [3], [1, 4, 2]):
            own = actor.act(observations[rows], [apart[row] for row in rows])
            assert_same(own, (actions[rows], {"log_prob": extras["log_prob"][rows]}))


def test_draws_follow_the_seed_but_not_the_envs_own_generators():
    own, _ = gymnasium.utils.seeding.np_random(7)
    first, again, other = seeded([7, 7, 8])
    generators = [
        first.generator,
        other.generator,
        Memory().generator,
        Memory().generator,
        own,
        *own.spawn(3),
    ]
    draws = [generator.random() for generator in generators]
    assert len(set(draws)) == len(draws)
    again.seed(None)
    assert again.generator.random() == draws[0]


def test_a_saved_memory_goes_on_with_the_same_draws_and_state():
    def function(observations, total):
        return total, np.zeros(3), total + observations

    actor = actor_of(Policy(function, "normal", state=np.ones(3)), SEEN, PUSH)
    observations, memory, twin = batch_of(SEEN, 1), Memory(), Memory()
    actor.act(observations, [memory])
    twin.load(loads(saved := dumps(memory.save())))
    assert len(saved) < 200
    for _ in range(3):
        assert_same(actor.act(observations, [twin]), actor.act(observations, [memory]))


@pytest.mark.parametrize(
    "damage",
    [
        {"position": b"short"},
        {"increment": bytes(16)},
        {"state": [1]},
        {"state": [np.array(["a"])]},
        {"state": 3},
    ],
)
def test_a_damaged_memory_is_refused_and_changes_nothing(damage):
    memory = Memory()
    before = memory.save()
    with pytest.raises(ProtocolError):
        memory.load(Memory().save() | damage)
    assert memory.save() == before


def test_recurrent_state_is_each_envs_own_and_ends_with_its_episode():
    actor = actor_of(Policy(running_sum, state=np.full(3, 10.0)), SEEN, PUSH)
    memories, observations = seeded(range(2)), batch_of(SEEN, 2)
    _, extras = actor.act(observations, memories)
    extras["total"][:] = 0
    memories[0].end_episode()
    _, extras = actor.act(observations, memories)
    assert_same(extras["total"], np.array([10 + observations[0], 10 + observations[1] + observations[1]]))


def test_a_state_may_be_a_tuple_with_scalars_and_another_policys_state_is_not_used():
    def count(observations, state):
        return state[0] % 3, (state[0] + 1, state[1])

    memories, observations = seeded(range(2)), batch_of(SEEN, 2)
    actor_of(Policy(running_sum, state=np.ones(3)), SEEN, PUSH).act(observations, memories)
    actor = actor_of(Policy(count, state=(0, np.zeros(2))), SEEN, CHOICE)
    assert [actor.act(observations, memories)[0].tolist() for _ in range(2)] == [[0, 0], [1, 1]]
    memories[0].load(loads(dumps(memories[1].save())))
    assert actor.act(observations, memories)[0].tolist() == [2, 2]


def test_a_function_may_edit_its_observations_and_reuse_its_arrays():
    space, buffer = spaces.Dict(a=SEEN, b=spaces.Tuple([SEEN])), np.zeros((2, 3), np.float32)

    def function(observations):
        observations["a"][:] = observations["b"][0][:] = 0
        buffer[:] += 1
        return buffer, {"same": buffer}

    actor, observations = actor_of(Policy(function), space, PUSH), batch_of(space, 2)
    first = actor.act(observations, seeded(range(2)))
    actor.act(observations, seeded(range(2)))
    assert_same(observations, batch_of(space, 2))
    assert_same(first, (buffer + 1, {"same": buffer + 1}))


Named = namedtuple("Named", ["mean", "log_std", "cost"])


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: (x, 0.0), []),
        (lambda x: ((x, x), None), []),
        (lambda x: (x, x, x[:, 0], x), ["value", "output_3"]),
        (lambda x: ((x, x), {"a": x, "b": {"c": x}}), ["a", "b.c"]),
        (lambda x: {"mu": x, "sigma": x, "v": x}, ["v"]),
        (lambda x: Named(x, x, x), ["cost"]),
    ],
)
def test_further_outputs_are_named_by_key_field_or_position(function, names):
    _, extras = actor_of(Policy(function, "normal"), SEEN, PUSH).act(batch_of(SEEN, 2), seeded(range(2)))
    assert list(extras) == [*names, "log_prob"]


NESTED = spaces.Tuple([spaces.Discrete(2, start=5), spaces.Dict(push=PUSH, say=spaces.Text(4))])


@pytest.mark.parametrize("with_extras", [False, True])
def test_given_actions_take_the_form_of_the_action_space(with_extras):
    def function(x):
        actions = [5, 6.0], {"say": ["a", "b"], "push": x}
        return (actions, {"log_prob": [0.5, 1.0]}) if with_extras else actions

    observations = batch_of(SEEN, 2)
    actions, extras = actor_of(Policy(function), SEEN, NESTED).act(observations, seeded(range(2)))
    assert_same(actions, (np.array([5, 6]), {"push": observations.astype(np.float32), "say": ("a", "b")}))
    assert_same(extras, {"log_prob": np.array([0.5, 1.0])} if with_extras else {})


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("function", "distribution", "space", "text"),
    [
        (lambda x, s: 1 / 0, None, PUSH, "raised ZeroDivisionError: division by zero"),
        (lambda x, s: x, None, PUSH, "ends with its next state"),
        (lambda x, s: (x[:1], s + 1), None, PUSH, r"shape \(2, 3\), not \(1, 3\)"),
        (lambda x, s: (x * np.nan, s + 1), None, PUSH, "NaN or infinity in actions"),
        (lambda x, s: (x[:, 0], s + 1), None, CHOICE, "whole numbers"),
        (lambda x, s: ([0, 3], s + 1), None, CHOICE, r"lie in Discrete\(3\)"),
        (lambda x, s: (["a", "b"], s + 1), None, CHOICE, "array of numbers"),
        (lambda x, s: (x[:, :2], s + 1), "categorical", CHOICE, r"logits must have the shape \(2, 3\)"),
        (
            lambda x, s: (x + np.array([0, np.nan, 0]), s + 1),
            "categorical",
            CHOICE,
            "NaN or infinity in logits",
        ),
        (lambda x, s: (x - np.inf, s + 1), "categorical", CHOICE, "NaN or infinity in logits"),
        (lambda x, s: (x + np.array([0, 0, np.nan]), s), "categorical", spaces.MultiDiscrete([2, 1]), "NaN"),
        (lambda x, s: (x, s + 1), "normal", PUSH, "mean and log_std"),
        (lambda x, s: (x * np.inf, x, s + 1), "normal", PUSH, "infinity in mean"),
        (lambda x, s: (x, x * np.nan, s + 1), "normal", PUSH, "NaN in log_std"),
        (lambda x, s: (x, 1e3, s + 1), "normal", PUSH, "log_std, or a number above"),
        (lambda x, s: (x, x[:, 0], s + 1), "normal", PUSH, "log_std must have the shape"),
        (lambda x, s: (x, x, x * np.nan, s + 1), "normal", PUSH, "NaN in value"),
        (lambda x, s: (x, x, {"v": 1.0}, s + 1), "normal", PUSH, "v must have a row for each"),
        (lambda x, s: (x, x, {"log_prob": x}, s + 1), "normal", PUSH, "Rename"),
        (lambda x, s: (x, x, s * np.nan), "normal", PUSH, "NaN in the next state"),
        (lambda x, s: (x, x, s[:, :1]), "normal", PUSH, "next state must have the shape"),
        (lambda x, s: (x, x, (s, s)), "normal", PUSH, "must have 1 arrays"),
    ],
)
def test_a_faulty_policy_is_named_and_leaves_the_memories_alone(function, distribution, space, text):
    memories, observations = seeded(range(2)), batch_of(SEEN, 2)
    actor_of(Policy(running_sum, state=np.ones(3)), SEEN, PUSH).act(observations, memories)
    before = [memory.save() for memory in memories]
    actor = actor_of(Policy(function, distribution, state=np.ones(3), name="mine"), SEEN, space)
    with pytest.raises(PolicyError, match=f"The policy 'mine' .*{text}"):
        actor.act(observations, memories)
    assert_same([memory.save() for memory in memories], before)


def test_extras_that_change_between_steps_are_refused():
    actor = actor_of(Policy(lambda x: (x, {str(len(x)): x})), SEEN, PUSH)
    actor.act(batch_of(SEEN, 1), [Memory()])
    with pytest.raises(PolicyError, match="extras changed"):
        actor.act(batch_of(SEEN, 2), seeded(range(2)))


def test_packing_captures_the_closure_as_it_is():
    push = np.zeros(3)
    policy = Policy(lambda x: x * 0 + push)
    first, _ = policy.pack()
    assert policy.pack()[0] == first
    push += 1
    assert policy.pack()[0] != first
    assert actor_of(policy, SEEN, PUSH).act(batch_of(SEEN, 1), [Memory()])[0].tolist() == [[1, 1, 1]]


def test_the_store_keeps_an_actor_until_its_part_goes():
    store, (recipe, parts) = PolicyStore(Config(allow_code=True)), Policy(running_sum).pack()
    with pytest.raises(ProtocolError, match="does not match its digest"):
        store.add(parts | {"0" * 64: b"other"})
    assert recipe.model not in store
    store.add(parts)
    actor = store.actor(recipe, SEEN, PUSH)
    store.keep_only(recipe.digests)
    assert store.actor(recipe, SEEN, PUSH) is actor
    assert store.actor(recipe, SEEN, CHOICE) is not actor
    store.keep_only([])
    with pytest.raises(ProtocolError, match="'running_sum' needs the part"):
        store.actor(recipe, SEEN, CHOICE)


def test_a_function_needs_allow_code_and_the_farms_python():
    policy = Policy(running_sum)
    with pytest.raises(NotAllowed, match=r"refuses the policy 'running_sum'.*--allow-code.*from_torch"):
        actor_of(policy, SEEN, PUSH, PolicyStore(Config()))
    store, (recipe, parts) = PolicyStore(Config(allow_code=True)), policy.pack()
    store.add(parts)
    with pytest.raises(NotAllowed, match=r"Python 2\.7 cannot run.*Use the same version"):
        store.actor(PolicyRecipe("old", "function", recipe.model, python="2.7"), SEEN, PUSH)


def test_bad_arguments_get_clear_errors():
    lock = threading.Lock()
    for make, kind, text in [
        (lambda: Policy(3), TypeError, "must be a function"),
        (lambda: Policy(abs, "gaussian"), ValueError, "distribution must be"),
        (lambda: Policy(abs, state={"h": 0}), TypeError, "state must be an array"),
        (lambda: Policy(abs).with_weights({}), TypeError, "'abs' is a function"),
        (lambda: Policy(lambda x: lock).pack(), ValueError, "'lambda' cannot be pickled"),
        (lambda: actor_of(Policy(abs, "normal"), SEEN, CHOICE), PolicyError, "'abs'.*needs a Box"),
        (lambda: actor_of(Policy(abs, "categorical"), SEEN, PUSH), PolicyError, "'abs'.*needs Discrete"),
    ]:
        with pytest.raises(kind, match=text):
            make()
