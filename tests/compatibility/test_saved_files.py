"""Specs, pickles and farm files from a release's time still work."""

import contextlib
import pickle

import gymnasium
import pytest
from compatibility import saving
from compatibility.farms import Farm
from compatibility.releases import CHECKOUT
from compatibility.twins import Vector
from gymnasium.envs.registration import EnvSpec

import farm_client
from harness import assert_same, play_alike, sync

pytest_plugins = ["compatibility.fixtures"]


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with contextlib.closing(Farm(CHECKOUT, tmp_path_factory.mktemp("farm"), "--allow-code")) as farm:
        yield farm


@pytest.fixture(scope="module")
def values(old_trainer, farm):
    return old_trainer.run(saving.values, farm.address)


def test_saved_specs_make_their_envs(old_trainer, farm, monkeypatch, until_the_end):
    saved = old_trainer.run(saving.specs, farm.address)
    monkeypatch.setenv("FARM_TOKEN", farm.token)  # a spec holds none
    with pickle.loads(saved["pickle"]).make() as env:
        play_alike(env, gymnasium.make("CartPole-v1", max_episode_steps=3), 10)
    with gymnasium.make(EnvSpec.from_json(saved["json"])) as env:
        play_alike(env, gymnasium.make("CartPole-v1", max_episode_steps=3), 10)
    with pickle.loads(saved["registered"]).make() as env:
        play_alike(env, gymnasium.make("CartPole-v1"), 30)
    envs = until_the_end(gymnasium.make_vec(pickle.loads(saved["vector"])))
    play_alike(envs, sync("CartPole-v1", 2), 30)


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


@pytest.mark.parametrize(("encoding", "separator"), [("utf-8", "   "), ("utf-16", ";")])
def test_a_farm_file_means_the_same_to_both_clients(
    farm, release, serve_version, old_trainer, new_trainer, tmp_path, encoding, separator
):
    old_farm, file = serve_version(release), tmp_path / "farms.txt"
    lines = ["# address, max workers", "", f'"{old_farm.address}"{separator}1  # a workstation']
    file.write_text("\r\n".join([*lines, f"{farm.address}{separator}2"]), encoding)
    for trainer in (old_trainer, new_trainer):
        with contextlib.closing(trainer.new(Vector, f"@{file}", envs_per_worker=1)) as envs:
            assert envs.play(15) >= 3
            assert (len(old_farm.held()), len(farm.held())) == (1, 2)
