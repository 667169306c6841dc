import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import farm_client
import trainer_sims
from harness import assert_same


@pytest.fixture
def make(reusing_box):
    return lambda factory, **kwargs: farm_client.make(factory, reusing_box.address, **kwargs)


@pytest.mark.parametrize("kind", [trainer_sims.Old, trainer_sims.HalfPorted, trainer_sims.Transitional])
def test_an_old_env_is_seeded_and_tells_truncation_from_termination(make, kind):
    local = kind()
    local.seed(5)
    with make(kind) as env:
        for seed, action in ((5, 0), (None, 1)):
            assert_same(env.reset(seed=seed)[0], local.reset())
            for _ in range(4):
                observation, reward, terminated, truncated, info = env.step(action)
                expected = local.step(action)
                assert_same((observation, reward, terminated or truncated), expected[:3])
            assert (terminated, truncated, list(info)) == (action == 1, action == 0, ["pid"])


def test_a_wrapper_whose_reset_takes_no_arguments_is_given_none(make):
    def build():
        return trainer_sims.Forwarding(trainer_sims.Bare(trainer_sims.Transitional()))

    local = build()
    local.seed(5)
    with make(build) as env:
        for seed in (5, None):
            assert_same(env.reset(seed=seed), (local.reset(), {}))


def test_old_spaces_become_gymnasiums_and_keep_their_order(make):
    with make(trainer_sims.Old) as env:
        assert list(env.observation_space.items()) == [
            ("z", spaces.Box(0, 1, (2,), np.float64)),
            ("a", spaces.Discrete(9)),
        ]
        assert env.action_space == spaces.Discrete(2)


def test_options_attributes_frames_and_extra_arguments_reach_an_old_env(make):
    with make(trainer_sims.Old, render_mode="rgb_array") as env:
        assert env.reset(options={"start": 2})[0]["a"] == 2
        assert (env.metadata["render_modes"], env.metadata["render_fps"]) == (["rgb_array"], 12)
        assert_same(env.render(), np.full((2, 2, 3), 2, np.uint8))
        env.set_wrapper_attr("bonus", 10)
        assert env.call("step", 1, scale=3)[1:4] == (33, False, False)
        assert env.get_wrapper_attr("time") == 3
        assert not env.has_wrapper_attr("nothing")
    with make(trainer_sims.Transitional) as env:
        assert env.reset(options={"level": 2})[1] == {"options": {"level": 2}}


def test_a_pair_that_is_the_observation_is_not_taken_for_observation_and_info(make):
    with make(trainer_sims.Paired) as env:
        assert env.reset() == ((0, {"a": 1}), {})


def test_wrappers_and_time_limits_go_around_an_old_env(make):
    with make(trainer_sims.Old, wrappers=[gymnasium.wrappers.FlattenObservation], max_episode_steps=1) as env:
        assert env.reset()[0].shape == (11,)
        assert env.step(1)[2:4] == (False, True)


def test_an_old_env_renders_even_if_its_factory_swallows_the_mode(make):
    with make(lambda **ignored: trainer_sims.Old(), render_mode="rgb_array") as env:
        env.reset()
        assert env.render().shape == (2, 2, 3)


def test_a_factory_that_gives_no_env_or_takes_no_render_mode_is_told_so(make):
    with pytest.raises(TypeError, match=r"returned a str, not a gymnasium\.Env"):
        make(lambda: "CartPole-v1")
    with pytest.raises(TypeError, match="takes no argument render_mode"):
        make(trainer_sims.Corridor, render_mode="rgb_array")


@pytest.mark.filterwarnings("ignore:.*moved to a new worker")
def test_a_listed_old_env_keeps_its_seeded_stream_when_its_worker_is_recycled(serve):
    box = serve("--env", "Old=trainer_sims:Old", "--recycle-resets", 2, "--workers", 1)
    local, pids = trainer_sims.Old(), set()
    local.seed(3)
    with farm_client.make(None, box.address) as env:
        for episode in range(3):
            assert_same(env.reset(seed=None if episode else 3)[0], local.reset())
            observation, *_, info = env.step(1)
            assert_same(observation, local.step(1)[0])
            pids.add(info["pid"])
    assert len(pids) == 2


@pytest.mark.slow
def test_gyms_own_envs_and_spaces_are_adapted(make):
    gym = pytest.importorskip("gym")
    pytest.importorskip("shimmy")

    def build():
        return gym.make("Blackjack-v1", disable_env_checker=True)

    def with_rare_spaces():
        env = build()
        members = (
            gym.spaces.Text(5, charset="ab"),
            gym.spaces.MultiDiscrete([2, 3]),
            gym.spaces.MultiBinary(2),
        )
        env.action_space = gym.spaces.Tuple((*members, gym.spaces.Box(0, 255, (2,), np.uint8)))
        return env

    local = build()
    with make(build) as env:
        assert env.observation_space == gymnasium.make("Blackjack-v1").observation_space
        for seed in (1, None, None):
            assert_same(env.reset(seed=seed), local.reset(seed=seed))
            assert_same(env.step(0), local.step(0))
    with make(with_rare_spaces) as env:
        members = spaces.Text(5, charset="ab"), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)
        assert env.action_space == spaces.Tuple((*members, spaces.Box(0, 255, (2,), np.uint8)))


@pytest.mark.slow
def test_an_id_that_an_imported_module_registered_with_gym_is_served(serve, tmp_path):
    pytest.importorskip("gym")
    (tmp_path / "box0").mkdir()
    (tmp_path / "box0" / "legacy.py").write_text(
        "import gym\ngym.register('Cards-v0', 'gym.envs.toy_text:BlackjackEnv', disable_env_checker=True)\n"
    )
    with farm_client.make("Cards-v0", serve("--import", "legacy").address) as env:
        assert env.reset(seed=1)[0] in env.observation_space
        assert env.step(0)[2] is True
