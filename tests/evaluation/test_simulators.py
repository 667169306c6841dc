"""`evaluate` on real robot simulators, and in a runtime."""

import shlex
import sys

import imageio_ffmpeg
import numpy as np
import pytest

import metaworld_runs
import venvs
from evaluation_sims import Careless, outcomes, play_locally, rule
from farm_client import Task, evaluate
from guest_direct import LIFT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]  # they may have to install their simulators


def test_meta_worlds_table_is_the_same_on_any_pool_and_equals_a_local_run():
    found = metaworld_runs.run("compare", 2, 4, 70)
    assert [*found["pools"]] == ["1", "3", "8"]
    for pool in found["pools"].values():
        assert pool == {"episodes": found["local"], "table": found["pools"]["1"]["table"], "kills": 1}
    assert len({reward for reward, _, _ in found["local"]}) > 4
    for row in found["summary"]:
        assert row["success_rate"] > 0 and not row["same_start"] and row["versions"]["mujoco"] == "3.3.0"


def test_a_runtimes_generators_follow_the_seed_and_its_env_is_recorded(serve, tmp_path):
    box = serve(f"--runtime=other={sys.executable}", "--import=evaluation_sims@other", "--workers", 2)
    result = evaluate("Shy-v0@other", rule, [3, 4], box.address, 2, video_dir=tmp_path)
    assert outcomes(result) == [play_locally(Careless, rule, seed) for seed in (3, 4)]
    assert all(one.video for one in result.episodes)


def test_robosuite_is_evaluated_in_its_python_with_cameras_and_videos(serve, tmp_path):
    box = serve(f"--runtime=robo={shlex.join(venvs.ROBOSUITE.words())}", "--allow-code", "--workers", 2)
    pictures = {}

    class Reaching:
        def act(self, observations, episodes):
            for picture, episode in zip(observations["agentview_image"], episodes, strict=True):
                pictures.setdefault(episode.id, picture)
            return [[np.r_[-gap, np.zeros(5)]] * 3 for gap in observations["gripper_to_cube_pos"]]

    task = Task("robosuite:make@robo", env_kwargs=LIFT, call_timeout=600)
    result = evaluate({"lift": task}, Reaching(), [0, 1, 0], box.address, 2, chunk=3, video_dir=tmp_path)
    first, other, again = outcomes(result)
    assert first == again != other and result.lengths.tolist() == [6] * 3
    assert pictures[0].shape == (48, 48, 3) and np.array_equal(pictures[0], pictures[2])
    assert result.summary()[0]["versions"]["robosuite @robo"] == "1.4.1"
    for episode in result.episodes:
        facts, *frames = imageio_ffmpeg.read_frames(str(episode.video))
        assert facts["size"] == (48, 48) and len(frames) == 7 and len(set(frames[0])) > 20


def test_an_env_with_an_opengl_context_is_never_forked(serve, tmp_path):
    def make():
        import mujoco

        env = Careless(tally=str(tmp_path / "tally"))
        env.context, env.farm_forkable = mujoco.GLContext(8, 8), True
        env.context.make_current()
        return env

    box = serve("--allow-code", "--workers", 1, environment={"MUJOCO_GL": "osmesa"})
    assert all(one.end == "terminated" for one in evaluate(make, rule, range(2), box.address, 1).episodes)
    assert (tmp_path / "tally").read_text().count("build") == 2
