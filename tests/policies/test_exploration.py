"""Squashed and clipped normals, greedy choices, epsilon, added noise and masks."""

import math
import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import farm_client
from farm.worker.policies import Memory, PolicyError
from farm_client import Policy
from harness import assert_same
from policy_tools import actor_of, seeded

SEEN, PUSH = spaces.Box(-1, 1, (1,)), spaces.Box(np.float32([-0.5, 1]), np.float32([0.5, 4]))
MEAN, LOG_STD, VALUES = np.array([0.2, 1.5]), np.array([-0.5, 0.1]), np.array([1.0, 3.0, 2.0, 0.0])
ROWS = 3000


def constant(row, distribution=None, *others):
    return Policy(lambda seen: (np.tile(row, (len(seen), 1)), *others), distribution)


def act(policy, space, infos=(), rows=ROWS):
    return actor_of(policy, SEEN, space).act(np.zeros((rows, 1)), seeded(range(rows)), infos)


def shares(actions):
    return np.bincount(actions, minlength=4) / len(actions)


def test_a_clipped_normal_is_a_normal_whose_samples_reach_the_env_within_its_bounds():
    samples, plain = act(constant(MEAN, "normal", LOG_STD), PUSH, rows=50)
    actions, extras = act(constant(MEAN, "clipped_normal", LOG_STD), PUSH, rows=50)
    assert_same(extras, plain | {"unclipped": samples})
    assert_same(actions, np.clip(samples, PUSH.low, PUSH.high))
    assert (actions != samples).any()


def test_a_squashed_normal_fills_the_bounds_and_gives_the_density_of_its_actions():
    samples, plain = act(constant(MEAN, "normal", LOG_STD), PUSH, rows=50)
    actions, extras = act(constant(MEAN, "squashed_normal", LOG_STD), PUSH, rows=50)
    half, squashed = (PUSH.high - PUSH.low) / 2, np.tanh(samples.astype(float))
    np.testing.assert_allclose(actions, PUSH.low + (squashed + 1) * half, atol=1e-6)
    expected = plain["log_prob"] - np.log(half * (1 - squashed**2)).sum(1)
    np.testing.assert_allclose(extras["log_prob"], expected, atol=1e-4)
    actions, extras = act(constant(MEAN * 500, "squashed_normal", LOG_STD), PUSH, rows=5)
    assert (actions == PUSH.high).all() and np.isfinite(extras["log_prob"]).all()


def test_epsilon_greedy_takes_the_best_action_or_any():
    assert (act(constant(VALUES, "greedy"), spaces.Discrete(4), rows=9)[0] == 1).all()
    actions, extras = act(constant(VALUES, "greedy").with_epsilon(0.4), spaces.Discrete(4, start=2))
    np.testing.assert_allclose(shares(actions - 2), [0.1, 0.7, 0.1, 0.1], atol=0.025)
    assert extras == {}


def test_an_epsilon_of_one_is_uniform_in_a_box():
    actions, _ = act(constant(MEAN).with_epsilon(1), PUSH)
    quartiles = (np.quantile(actions, [0, 0.25, 0.5, 0.75, 1], 0) - PUSH.low) / (PUSH.high - PUSH.low)
    np.testing.assert_allclose(quartiles.T, [[0, 0.25, 0.5, 0.75, 1]] * 2, atol=0.03)


def test_a_multi_binary_has_two_logits_for_each_bit():
    actions, _ = act(constant([0, 9, 9, 0, 0, math.log(3)], "categorical"), spaces.MultiBinary(3))
    assert actions.dtype == np.int8
    np.testing.assert_allclose(actions.mean(0), [1, 0, 0.75], atol=0.025)


def test_noise_is_added_and_the_sum_is_clipped():
    actions, _ = act(constant(MEAN).with_noise([0.05, 1], mean=[-0.1, 0]), PUSH)
    np.testing.assert_allclose([actions[:, 0].mean(), actions[:, 0].std()], [0.1, 0.05], atol=0.004)
    assert actions[:, 1].min() == 1 and (actions[:, 1] == 1).mean() == pytest.approx(0.31, abs=0.03)


def test_ornstein_uhlenbeck_noise_carries_on_within_an_episode_and_through_a_checkpoint():
    actor = actor_of(constant(MEAN).with_noise(0, mean=0.2, theta=0.5), SEEN, PUSH)
    first, second = Memory(), Memory()

    def noise(memory):
        return actor.act(np.zeros((1, 1)), [memory])[0][0, 0] - MEAN[0]

    assert [noise(first), noise(first)] == pytest.approx([0.1, 0.15])
    second.load(first.save())
    first.end_episode()
    assert [noise(first), noise(second)] == pytest.approx([0.1, 0.175])


def test_neither_a_sample_nor_a_random_action_is_a_masked_one():
    infos = [{"legal": [1, 0, 1, 0]}] * ROWS
    actions, extras = act(constant(VALUES, "categorical").with_mask("legal"), spaces.Discrete(4), infos)
    chance = 1 / (1 + math.e)
    np.testing.assert_allclose(shares(actions), [chance, 0, 1 - chance, 0], atol=0.025)
    np.testing.assert_allclose(np.exp(extras["log_prob"]), np.where(actions, 1 - chance, chance), rtol=1e-5)
    assert_same(extras["legal"], np.tile([True, False, True, False], (ROWS, 1)))
    greedy = constant(VALUES, "greedy").with_epsilon(0.5).with_mask("legal")
    actions, _ = act(greedy, spaces.Discrete(4), infos)
    assert set(actions) == {0, 2} and shares(actions)[0] == pytest.approx(0.25, abs=0.025)
    parts = [{"legal": (np.array([1, 0]), np.array([0, 1]))}]
    assert act(greedy, spaces.MultiDiscrete([2, 2]), parts, 1)[0].tolist() == [[0, 1]]


def test_a_variant_leaves_its_policy_alone_and_survives_pickling():
    policy = Policy(np.sign, "greedy")
    variant = pickle.loads(pickle.dumps(policy.with_mask().with_epsilon(0.5))).pack()[0]
    assert (variant.mask, variant.epsilon, policy.pack()[0].epsilon) == ("action_mask", 0.5, None)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: constant(MEAN).with_epsilon(1.5), "epsilon must be a number from 0 to 1"),
        (lambda: constant(MEAN).with_noise(-1), "std must be 0 or more"),
        (lambda: constant(MEAN).with_noise(math.nan), "finite"),
        (lambda: constant(MEAN).with_mask(), "categorical"),
        (lambda: act(constant(MEAN).with_noise([1, 2, 3]), PUSH), r"the shape \(2,\)"),
        (lambda: act(constant(VALUES, "greedy").with_noise(1), spaces.Discrete(4)), "needs a Box"),
        (lambda: act(constant(MEAN).with_epsilon(1), spaces.Box(0, np.inf, (2,))), "bounded Box"),
        (lambda: act(constant(MEAN, "squashed_normal", 0), spaces.Box(0, np.inf, (2,))), "bounded Box"),
    ],
)
def test_bad_settings_are_refused(make, words):
    with pytest.raises(ValueError, match=words):
        make()


@pytest.mark.parametrize(
    ("info", "words"),
    [
        ({}, "has no 'action_mask'"),
        ({"action_mask": [1]}, "4 items"),
        ({"action_mask": [0] * 4}, "no action"),
    ],
)
def test_a_bad_mask_is_refused(info, words):
    with pytest.raises(PolicyError, match=words):
        act(constant(VALUES, "greedy").with_mask(), spaces.Discrete(4), [info], 1)


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--import", "learner_sims", "--allow-code", "--workers", 4, "--recycle-resets", 12)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*moved to a new worker")
@pytest.mark.parametrize(
    ("actions", "mode", "policy"),
    [
        ("box", "SameStep", constant(MEAN, "squashed_normal", LOG_STD)),
        ("box", "SameStep", constant(MEAN, "clipped_normal", LOG_STD)),
        ("box", "NextStep", constant(MEAN).with_epsilon(0.2).with_noise(0.2, theta=0.1)),
        ("discrete", "SameStep", constant(VALUES, "greedy").with_mask().with_epsilon(0.5)),
        ("discrete", "NextStep", constant(VALUES, "categorical").with_mask()),
    ],
)
def test_the_draws_follow_the_seed_through_packing_recycling_and_a_crash(box, actions, mode, policy):
    def play(packed, crash):
        options = {"envs_per_worker": packed, "autoreset_mode": AutoresetMode(mode), "on_crash": "replay"}
        with farm_client.make_vec("Course-v0", 2, box.address, actions=actions, **options) as envs:
            first = envs.reset(seed=3)[1]
            rollouts = [envs.rollout(policy, 31)]
            if crash:
                box.kill_worker(wait=True)
            rollouts.append(envs.rollout(policy, 60))
        if actions == "discrete":
            masks = np.array([info["action_mask"] for info in [first, *rollouts[0].infos[:-1]]], bool)
            assert_same(rollouts[0].extras["action_mask"][masks.any(2)], masks[masks.any(2)])
            assert np.take_along_axis(masks, rollouts[0].actions[..., None], 2)[masks.any(2)].all()
        return [(one.actions, one.observations, one.extras) for one in rollouts]

    assert_same(play(1, crash=False), play(2, crash=True))
