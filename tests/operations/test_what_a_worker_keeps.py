"""What one lease leaves in a worker or on its box, and what its snapshots hold there."""

import contextlib
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.wrappers import RecordVideo

import farm_client
import sims
from harness import SUPPORT, play_alike, wait_until
from teams import Team

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*(moved to a new worker|Overwriting existing videos)")

MODULE = "gymnasium.envs.classic_control.pendulum"


def change_physics():
    """By value, as from a script."""

    def change(value=None):
        import importlib

        importlib.import_module(MODULE).angle_normalize = lambda angle: 0.0
        return value

    return change


class Argument:
    def __reduce__(self):
        return change_physics(), (10.0,)


def by_apply(address):
    change = change_physics()
    with farm_client.make("Pendulum-v1", address) as env:
        env.apply(lambda env: change())


def by_call(address):
    with farm_client.make("Pendulum-v1", address) as env:
        env.call("unwrapped.step.__globals__.update", angle_normalize=None)


def by_set(address):
    with farm_client.make("Pendulum-v1", address) as env:
        env.set_wrapper_attr("unwrapped.__class__._get_obs", None)


def by_policy(address):
    change = change_physics()
    with farm_client.make_vec("Pendulum-v1", 1, address) as envs:
        envs.reset()
        envs.rollout(farm_client.Policy(lambda _: change(np.zeros((1, 1), np.float32))), 1)


def by_argument(address):
    farm_client.make("Pendulum-v1", address, g=Argument()).close()


def by_factory(address):
    change = change_physics()
    farm_client.make(lambda: change(gymnasium.make("Pendulum-v1")), address).close()


def by_import(address):
    farm_client.make("changes_physics:Pendulum-v1", address).close()


@pytest.fixture(scope="module", params=["", pytest.param("--reuse", marks=slow)])
def lone_worker(request, serve_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lone")
    (folder / "changes_physics.py").write_text(f"import {MODULE} as p\np.angle_normalize = lambda x: 0.0")
    return serve_module("--allow-code", "--workers", 1, *request.param.split(), folder=folder)


@pytest.mark.parametrize(
    "change",
    [
        by_apply,
        *(
            pytest.param(one, marks=slow)
            for one in (by_call, by_set, by_policy, by_argument, by_factory, by_import)
        ),
    ],
)
def test_what_a_client_changes_in_a_module_never_reaches_the_next_lease(lone_worker, change):
    change(lone_worker.address)
    with farm_client.make("Pendulum-v1", lone_worker.address) as env:
        play_alike(env, gymnasium.make("Pendulum-v1"), 3)


def test_a_worker_that_was_only_stepped_and_read_serves_the_next_lease(lone_worker):
    pids = set()
    for _ in range(2):
        with farm_client.make("Pendulum-v1", lone_worker.address) as env:
            env.reset(), env.get_wrapper_attr("g")
            pids.add(lone_worker.pid_of(env))
    assert len(pids) == 1


def test_reuse_keeps_a_factorys_env_with_what_was_called_and_set_on_it(reusing_box):
    factory, seen = sims.fresh(sims.Walk), []
    for _ in range(2):
        with farm_client.make(factory, reusing_box.address) as env:
            seen.append((env.call("pid"), env.get_wrapper_attr("drift")))
            env.set_wrapper_attr("drift", 2.0)
    assert seen == [(seen[0][0], 0.0), (seen[0][0], 2.0)]


@slow
def test_reuse_ends_with_an_assignment_past_the_wrappers(reusing_box):
    factory, seen = sims.fresh(sims.Walk), []
    for _ in range(2):
        with farm_client.make(factory, reusing_box.address) as env:
            seen.append(env.get_wrapper_attr("drift"))
            env.set_wrapper_attr("unwrapped.drift", 2.0)
    assert seen == [0.0, 0.0]


@slow
def test_a_kept_worker_gives_way_once_a_package_has_been_upgraded(serve, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    source = "import gymnasium\ngymnasium.register('Sim-v0', 'sims:Walk', max_episode_steps=%d)"
    box = serve(
        "--allow-code", "--reuse", "--workers", 1, environment={"PYTHONPATH": f"{packages}:{SUPPORT}"}
    )
    for limit in (1, 20):
        (packages / "new").write_text(source % limit)
        (packages / "new").replace(packages / "sim.py")
        with farm_client.make("sim:Sim-v0", box.address) as env:
            assert env.spec.max_episode_steps == limit


def recorded(address, folder, **kwargs):
    pytest.importorskip("moviepy")
    wrappers = [
        partial(RecordVideo, video_folder=str(folder), episode_trigger=lambda _: True, gc_trigger=None)
    ]
    return farm_client.make("sims:Walk-v0", address, wrappers=wrappers, render_mode="rgb_array", **kwargs)


def play(env, *lengths):
    for length in lengths:
        env.reset()
        for _ in range(length):
            env.step(0)


def videos(folder):
    """The number of steps in each."""
    from imageio_ffmpeg import count_frames_and_secs

    return {
        path.stem.removeprefix("rl-video-episode-"): count_frames_and_secs(path)[0] - 1
        for path in folder.iterdir()
    }


@slow
def test_videos_are_numbered_on_across_a_recycle(serve, tmp_path):
    with recorded(serve("--allow-code", "--recycle-resets", 2).address, tmp_path / "videos") as env:
        play(env, 1, 2, 3)
    assert videos(tmp_path / "videos") == {"0": 1, "1": 2, "2": 3}


@slow
@pytest.mark.parametrize("on_crash", ["truncate", "replay"])
def test_a_crash_overwrites_no_video(shared_box, tmp_path, on_crash):
    with recorded(shared_box.address, tmp_path, on_crash=on_crash) as env:
        play(env, 1, 2)
        shared_box.kill_worker(env)
        env.step(0)
        play(env, 4)
    assert videos(tmp_path) == ({"0": 1, "1": 3, "2": 4} if on_crash == "replay" else {"0": 1, "1": 4})


@slow
def test_an_env_that_has_saved_videos_is_forked_and_each_copy_saves_its_own(address, tmp_path):
    with recorded(address, tmp_path) as env:
        play(env, 1, 2)
        with env.fork()[0] as twin:
            twin.step(0)
    assert videos(tmp_path) == {"0": 1, "1": 3, "1-2": 2}


@slow
def test_an_onlooker_cannot_make_an_env_write_files(serve, tmp_path):
    box = serve("--import", "forking_sims", "--http", 0)
    with farm_client.make("SavesFrames-v0", box.address, place=str(tmp_path / "frame")) as env:
        env.reset()
        assert b"only being drawn" in Team(box).get(f"/frames/{box.held()[0]['name']}/0")[1]
        assert not (tmp_path / "frame").exists() and env.step(0)


def mebibytes(processes):
    total = 0
    for one in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += one.memory_full_info().pss
    return total >> 20


@slow
def test_automatic_snapshots_give_way_to_the_memory_limit_and_their_worker_lives(serve):
    box = serve("--import", "forking_sims", "--worker-memory", "200MiB")
    with farm_client.make(
        "Churns-v0", box.address, mebibytes=80, on_crash="replay", journal_bytes=8000
    ) as env:
        pid, seen = env.reset() and box.pid_of(env), set()
        while len(seen) < 3:
            env.step(0)
            seen.update(box.processes("snapshots"))
        env.step(0)
        wait_until(lambda: mebibytes([psutil.Process(pid), *seen]) <= 200)
        assert env.call("pid") == pid


@slow
def test_a_closed_snapshots_memory_is_freed_while_its_copy_lives(serve):
    box = serve("--import", "forking_sims")
    with farm_client.make("Churns-v0", box.address, mebibytes=120) as env:
        env.reset()
        with env.fork()[0] as twin:
            env.step(0), twin.step(0)
            worker = psutil.Process(box.pid_of(twin))
            wait_until(lambda: mebibytes([worker.parent()]) < 20)
            twin.call("shout", 1)  # more than a pipe holds, so its keeper still copies the log
            worker.kill()
            with pytest.raises(farm_client.EnvCrashed, match="killed by SIGKILL"):
                twin.step(0)


@slow
def test_restores_work_where_a_command_line_cannot_be_rewritten(serve, tmp_path):
    """As on gVisor, whose /proc/PID/stat has 0 for where the arguments lie."""
    (tmp_path / "gvisor.py").write_text(
        "from farm.worker.process import proc\n"
        "real = proc.stat\n"
        "proc.stat = lambda pid: [b'0' if at in (45, 46) else one for at, one in enumerate(real(pid))]"
    )
    box = serve("--preload", "gvisor", environment={"PYTHONPATH": str(tmp_path)})
    with farm_client.make("CartPole-v1", box.address) as env:
        env.reset(seed=0)
        snapshot, expected = env.snapshot(), env.step(0)[0].tolist()
        assert not box.processes("snapshots")  # by their command lines
        for _ in range(3):
            env.restore(snapshot)
            assert env.step(0)[0].tolist() == expected
