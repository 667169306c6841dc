"""Real simulators give the same bits and types on a farm as in process."""

import subprocess
import sys
from functools import partial

import ale_py
import gymnasium
import minigrid
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import farm_client
from harness import assert_same, clean_environment, play_alike

gymnasium.register_envs(ale_py)
gymnasium.register_envs(minigrid)
FAMILIES = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
SMALL = [name for name, spec in gymnasium.registry.items() if str(spec.entry_point).startswith(FAMILIES)]
MUJOCO = ["HalfCheetah-v5", "Humanoid-v5"]
OTHERS = ["ALE/Pong-v5", "MiniGrid-Fetch-5x5-N2-v0"]
QUICK = {"CartPole-v1", "Blackjack-v1", "HalfCheetah-v5", OTHERS[1]}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in SMALL + MUJOCO + OTHERS],
)
def test_seeded_trajectories_equal_local_ones_and_the_checker_passes(shared_box, name):
    with farm_client.make(name, shared_box.address) as remote, gymnasium.make(name) as local:
        assert remote.action_space == local.action_space
        assert_same(remote.metadata, local.metadata)
        play_alike(remote, local, 1100 if name == "HalfCheetah-v5" else 300)
        check_env(remote, skip_render_check=name in MUJOCO)  # MuJoCo needs OpenGL to render, here as anywhere


@pytest.mark.slow
def test_atari_preprocessing_and_frame_stacking_run_on_the_farm(serve):
    wrappers = [partial(AtariPreprocessing, noop_max=5), partial(FrameStackObservation, stack_size=4)]
    local = wrappers[1](wrappers[0](gymnasium.make("ALE/Pong-v5", frameskip=1)))
    with farm_client.make("ALE/Pong-v5", serve().address, wrappers=wrappers, frameskip=1) as remote:
        assert remote.observation_space == local.observation_space
        play_alike(remote, local, 200)
        check_env(remote, skip_render_check=True)


def test_a_custom_space_samples_and_contains_as_the_real_one(shared_box):
    real = gymnasium.make(OTHERS[1]).observation_space["mission"]
    with farm_client.make(OTHERS[1], shared_box.address) as env:
        stand_in = env.observation_space["mission"]
        real.seed(4)
        stand_in.seed(4)
        assert [stand_in.sample() for _ in range(5)] == [real.sample() for _ in range(5)]
        assert env.reset(seed=0)[0] in env.observation_space
        assert "make me a sandwich" not in stand_in


def test_the_client_needs_no_simulator_and_nothing_of_the_farms(shared_box):
    script = f"""
import sys
for name in "ale_py minigrid mujoco pygame cv2 click rich psutil torch ray Pyro5 farm fcntl resource".split():
    sys.modules[name] = None
import select
del select.poll  # as on Windows
import farm_client
for name in {["HalfCheetah-v5", *OTHERS]}:
    with farm_client.make(name) as env:
        assert env.reset(seed=0)[0] in env.observation_space
        assert env.observation_space.sample() in env.observation_space
        env.step(env.action_space.sample())
"""
    subprocess.run(
        [sys.executable, "-c", script], env=clean_environment(FARM_ADDRESS=shared_box.address), check=True
    )


def test_frames_arrive_for_a_video_and_human_rendering_opens_a_window_here(shared_box):
    import pygame

    make = partial(farm_client.make, "CartPole-v1", shared_box.address)
    local = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    local.reset(seed=0)
    with make(render_mode="rgb_array_list") as remote:
        remote.reset(seed=0)
        assert_same(remote.render(), [local.render()])
    with make(render_mode="human") as remote:
        remote.reset(seed=0)
        assert (remote.render_mode, remote.render()) == ("human", None)
        assert_same(pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1), local.render())
