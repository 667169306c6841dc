"""What the release has stored still opens: its state directory, specs, pickles and farm files.

The release's own client and farm write it all. Then this checkout's farm starts in that one's place.
"""

import asyncio
import contextlib
import json
import pickle
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from compatibility import histories, saving
from compatibility.farms import Farm
from compatibility.histories import COUNT, STEPS, build
from compatibility.releases import CHECKOUT
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

import farm_client
from harness import assert_same, play_alike, sync

pytestmark = pytest.mark.slow
pytest_plugins = ["compatibility.fixtures"]

VECTORS = {"functions": AutoresetMode.NEXT_STEP, "torch": AutoresetMode.SAME_STEP}
FARM_FILES = {"utf-8": "   ", "utf-16": ";"}  # an encoding, and its separator
UPLOADED = """
import gymnasium
from compatibility import histories

gymnasium.register("Uploaded-v0", lambda: histories.build())
"""


@pytest.fixture(scope="module")
def stored(release, old_trainer, tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("farm"), old_trainer.run
    with contextlib.closing(
        Farm(release, folder, "--tls", "--allow-code", "--workers", 6, token=None)
    ) as farm:
        tokens = {
            name: farm.command(release, "token", "add", name, *flags, "--state-dir", farm.state).strip()
            for name, flags in {"vision": ["--allow-code"], "ci": ["--max-workers", "2"], "gone": []}.items()
        }
        farm.command(release, "token", "remove", "gone", "--state-dir", farm.state)
        for encoding, separator in FARM_FILES.items():
            lines = ["# address, max workers", "", f'"{farm.address}"{separator}2  # a workstation']
            (folder / encoding).write_text("\r\n".join(lines), encoding)
            assert [run(saving.count_workers, f"@{folder / encoding}", count) for count in (2, 3)] == [2, 0]
        address, module = farm.address, tmp_path_factory.mktemp("code") / "uploaded.py"
        module.write_text(UPLOADED)
        stored = SimpleNamespace(
            farm=farm,
            address=address,
            tokens=tokens,
            specs=run(saving.specs, address),
            values=run(saving.values, address),
            one=run(histories.save_one, address),
            vectors={kind: run(histories.save_vector, address, kind, mode) for kind, mode in VECTORS.items()},
            uploaded=run(histories.save_uploaded, farm.address_for(tokens["vision"]), module),
            from_asyncio=run(histories.save_from_asyncio, address),
            sb3=run(histories.save_sb3, address),
            game=run(histories.save_game, address),
        )
        module.unlink()
        farm.close()
        farm.start(CHECKOUT)
        yield stored


@pytest.fixture(scope="module")
def another_farm(tmp_path_factory):
    with contextlib.closing(Farm(CHECKOUT, tmp_path_factory.mktemp("another"), "--allow-code")) as farm:
        yield farm


@pytest.fixture
def values(stored):
    return stored.values


@pytest.fixture
def closing():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


def go_on_alike(remote, local):
    """With no seed, and over several episodes."""
    local.action_space.seed(1)
    for number in range(25):
        action = local.action_space.sample()
        assert_same(remote.step(action), step := local.step(action), f"step {number}")
        if not hasattr(local, "num_envs") and (step[2] or step[3]):
            assert_same(remote.reset(), local.reset())


def test_the_farms_token_and_certificate_last(stored):
    assert "pin=" in stored.address and stored.farm.address == stored.address
    with farm_client.make("CartPole-v1", stored.address) as env:
        play_alike(env, gymnasium.make("CartPole-v1"), 10)


def test_named_tokens_keep_their_quotas_and_rights(stored):
    vision, ci, gone = (stored.farm.address_for(stored.tokens[name]) for name in ("vision", "ci", "gone"))
    assert [saving.count_workers(ci, count) for count in (2, 3)] == [2, 0]
    with pytest.raises(farm_client.NotAllowed):
        farm_client.make(build, ci)
    with pytest.raises(farm_client.AuthError):
        farm_client.make("CartPole-v1", gone)
    with farm_client.make(build, vision):
        (status,) = json.loads(stored.farm.command(CHECKOUT, "status", "--json", stored.farm.url))["farms"]
    uses = {token["name"]: (token["workers"], token["max_workers"]) for token in status["tokens"]}
    assert uses == {"": (0, None), "ci": (0, 2), "vision": (1, None)}


@pytest.mark.parametrize("encoding", FARM_FILES)
def test_a_farm_file_means_the_same(stored, encoding):
    assert [saving.count_workers(f"@{stored.farm.folder / encoding}", count) for count in (2, 3)] == [2, 0]


def test_saved_specs_make_their_envs(stored, monkeypatch, closing):
    saved = stored.specs
    monkeypatch.setenv("FARM_TOKEN", stored.farm.token)  # a spec holds none
    with pickle.loads(saved["pickle"]).make() as env:
        play_alike(env, gymnasium.make("CartPole-v1", max_episode_steps=3), 10)
    with gymnasium.make(EnvSpec.from_json(saved["json"])) as env:
        play_alike(env, gymnasium.make("CartPole-v1", max_episode_steps=3), 10)
    with pickle.loads(saved["registered"]).make() as env:
        play_alike(env, gymnasium.make("CartPole-v1"), 30)
    play_alike(closing(gymnasium.make_vec(pickle.loads(saved["vector"]))), sync("CartPole-v1", 2), 30)


def test_one_envs_history_resumes_and_restores(stored, closing):
    snapshot = pickle.loads(stored.one)
    with farm_client.resume(snapshot, token=stored.farm.token) as env:
        go_on_alike(env, closing(histories.begin_one(build())))
        env.restore(snapshot)
        go_on_alike(env, closing(histories.begin_one(build())))


def test_a_history_restores_an_env_that_this_checkout_has_made(stored, closing):
    with farm_client.make(build, stored.address, on_crash="replay") as env:
        env.restore(pickle.loads(stored.one))
        go_on_alike(env, closing(histories.begin_one(build())))


@pytest.mark.parametrize("kind", VECTORS)
def test_a_vectors_history_of_rollouts_resumes_on_another_farm(stored, another_farm, closing, kind):
    data, actions, following = stored.vectors[kind]
    local = closing(sync(build, COUNT, VECTORS[kind]))
    histories.begin_vector(local, lambda number: [local.step(row) for row in actions[number]])
    with farm_client.resume(pickle.loads(data), another_farm.address) as envs:
        rollout = envs.rollout(histories.recurrent_policy(), STEPS)
        assert_same((rollout.actions, rollout.extras), following)  # so its state and its generator lasted
        steps = [local.step(row) for row in rollout.actions]
        assert_same(rollout.rewards, np.array([step[1] for step in steps]))
        assert_same(rollout.next_observations, steps[-1][0])
        go_on_alike(envs, local)


def test_a_history_finds_the_code_that_its_token_had_uploaded(stored, closing):
    with farm_client.resume(pickle.loads(stored.uploaded), token=stored.tokens["vision"]) as env:
        go_on_alike(env, closing(histories.begin_one(build())))


def test_a_history_resumes_in_asyncio(stored, closing):
    async def resumed_step():
        async with await farm_client.aio.resume(pickle.loads(stored.from_asyncio), stored.address) as env:
            return await env.step(0)

    local = closing(build())
    local.reset(seed=0)
    local.step(1)
    assert_same(asyncio.run(resumed_step()), local.step(0))


def test_a_history_resumes_as_stable_baselines3s_vec_env(stored, closing):
    from stable_baselines3.common.env_util import make_vec_env

    local, episodes = closing(histories.begin_sb3(make_vec_env(build, COUNT))), 0
    with farm_client.resume(pickle.loads(stored.sb3), stored.address) as envs:
        for actions in np.random.default_rng(0).integers(2, size=(STEPS, COUNT)):
            actual, expected = envs.step(actions), local.step(actions)
            assert_same(actual[:3], expected[:3])
            for ours, theirs in zip(actual[3], expected[3], strict=True):
                if "episode" in theirs:
                    assert [ours["episode"][key] for key in "rl"] == [theirs["episode"][key] for key in "rl"]
                    episodes += 1
    assert episodes >= COUNT


def test_a_history_resumes_as_a_pettingzoo_game(stored, closing):
    local = histories.begin_game(histories.unforkable_game())
    closing(local.unwrapped.holder)
    with farm_client.resume(pickle.loads(stored.game), stored.address) as game:
        for _ in range(3):
            actions = dict(zip(local.agents, (0, 2), strict=True))
            assert_same(game.step(actions), tuple(map(dict, local.step(actions))))
        assert game.agents == []


def test_a_pickled_custom_space_still_samples(values):
    space = pickle.loads(values["space"])
    assert (type(space), space.type_name, space.sample()) == (farm_client.CustomSpace, "Words", "word")
    assert space.contains("another")


def test_a_pickled_opaque_keeps_its_type_and_repr(values):
    opaque = pickle.loads(values["opaque"])
    assert (type(opaque), opaque.type_name) == (farm_client.Opaque, "object")
    assert "<object object at" in repr(opaque)


def test_a_pickled_segment_keeps_its_steps(values):
    segment, local = pickle.loads(values["segment"]), gymnasium.make("CartPole-v1")
    observations = [local.reset(seed=0)[0], *(local.step(1)[0] for _ in range(3))]
    assert (type(segment), len(segment), segment.env_id) == (farm_client.Segment, 3, 0)
    assert_same([*segment.observations, segment.next_observation], observations)
    assert (segment.actions.tolist(), segment.rewards.tolist()) == ([1] * 3, [1.0] * 3)
    assert (segment.versions.tolist(), segment.extras, segment.infos) == ([0] * 3, {}, [{}] * 3)
    assert (segment.terminated, segment.truncated) == (False, False)


def test_a_pickled_rollout_keeps_its_steps(values):
    rollout, segment = pickle.loads(values["rollout"]), pickle.loads(values["segment"])
    assert (type(rollout), len(rollout), rollout.infos) == (farm_client.Rollout, 3, [{}] * 3)
    assert_same(rollout.observations[:, 0], segment.observations)


def test_a_pickled_function_policy_is_still_that_policy(values):
    assert pickle.loads(values["policy"]).pack() == farm_client.Policy(np.sign, name="signs").pack()


def test_a_pickled_env_error_is_still_the_original_kind(values):
    error = pickle.loads(values["error"])
    assert isinstance(error, farm_client.EnvError)
    assert isinstance(error, KeyError)
    assert error.type_name == "KeyError"
    assert "raise KeyError(action)" in error.remote_traceback


def test_every_pickled_error_loads_as_its_class(old_trainer):
    saved = old_trainer.run(saving.errors)
    assert "FarmError" in saved
    for name, data in saved.items():
        error = pickle.loads(data)
        assert (type(error), str(error)) == (getattr(farm_client, name), "its text")
