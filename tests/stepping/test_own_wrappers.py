from functools import partial

import gymnasium
import pytest
from gymnasium.wrappers import ClipReward, RecordVideo

import farm_client


def test_only_the_env_that_was_given_a_wrapper_has_it(address):
    wrappers = [[], [partial(ClipReward, max_reward=0.25)], []]
    with farm_client.make_vec("CartPole-v1", 3, address, wrappers=wrappers, envs_per_worker=3) as envs:
        envs.reset(seed=0)
        assert envs.step([0, 0, 0])[1].tolist() == [1, 0.25, 1]


def test_a_list_of_wrapper_lists_needs_one_for_each_env(address):
    with pytest.raises(ValueError, match="wrappers lists 2 items for 3 envs"):
        farm_client.make_vec("CartPole-v1", 3, address, wrappers=[[], []])


@pytest.mark.slow
def test_one_env_of_a_vector_alone_records_video(address, tmp_path):
    pytest.importorskip("moviepy")
    with RecordVideo(gymnasium.make("CartPole-v1", render_mode="rgb_array"), str(tmp_path / "here")) as local:
        local.reset(seed=1)
        while not local.step(0)[2]:
            pass
    (expected,) = tmp_path.glob("here/*")

    wrappers = [[], [partial(RecordVideo, video_folder=str(tmp_path / "farm"))], []]
    with farm_client.make_vec("CartPole-v1", 3, address, wrappers=wrappers, render_mode="rgb_array") as envs:
        envs.reset(seed=0)
        while not envs.step([1, 0, 1])[2][1]:
            pass
        envs.step([1, 0, 1])  # env 1's reset ends the recording
        (video,) = tmp_path.glob("farm/*")
        assert video.read_bytes() == expected.read_bytes()
        with pytest.raises(AttributeError, match=r"Env 0 .* 'recording'"):
            envs.get_attr("recording")
