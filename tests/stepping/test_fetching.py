"""What envs write under `fetch_to` reaches the trainer, whatever becomes of their workers."""

import asyncio
import os
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium.wrappers import RecordVideo

import farm
import farm_client
from harness import Relay, assert_same, search, wait_until

SCRIBE, FLAGS = "HelpedScribe-v0", ("--preload", "helper_sims", "--workers", 8)


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module(*FLAGS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def texts(folder, pattern="*"):
    return {
        str(path.relative_to(folder)): path.read_text() for path in folder.rglob(pattern) if path.is_file()
    }


def lines(*numbers):
    return "".join(f"{number}\n" for number in numbers)


def play(env, steps):
    for _ in range(steps):
        if env.step(0)[2]:
            env.reset()


def test_files_come_at_fetch_and_at_close_and_then_leave_the_box(serve, out):
    box = serve(*FLAGS)
    with farm_client.make(SCRIBE, box.address, fetch_to=out) as env:
        env.reset()
        play(env, 2)
        env.call("write", odd := "a/b c%\udcff", b"")
        env.fetch()
        expected = {"sim.log": lines(1, 2), "resets.txt": "reset\n", "last.txt": "2", odd: ""}
        assert texts(out / "0") == expected
        play(env, 1)
    assert texts(out / "0") == expected | {"sim.log": lines(1, 2, 3), "last.txt": "3", "closed.txt": ""}
    store = (box.state / "tmp").resolve()
    wait_until(lambda: not search(lambda: [*box.folder.rglob("sim.log"), *store.rglob("sim.log")]))


def test_a_log_that_is_open_for_reading_too_is_flushed(box, out):
    with farm_client.make(SCRIBE, box.address, fetch_to=out, mode="w+") as env:
        env.reset()
        play(env, 1)
        env.fetch()
        assert texts(out, "sim*") == {"0/sim.log": lines(1)}
        play(env, 1)
    assert texts(out, "sim*") == {"0/sim.log": lines(1, 2)}


@pytest.mark.slow
def test_files_come_from_a_runtime_from_py_modules_and_from_a_native_vector(serve, out, tmp_path):
    box = serve("--runtime", f"same={sys.executable}", "--allow-code")
    (module := tmp_path / "sent_scribe.py").write_text("import helper_sims")
    for name in (f"sent_scribe:{SCRIBE}", f"sent_scribe:{SCRIBE}@same"):
        options = {"envs_per_worker": 2, "py_modules": [module], "fetch_to": out / name}
        with farm_client.make_vec(name, 2, box.address, **options) as envs:
            envs.reset()
            envs.step(np.zeros(2, int))
            envs.fetch()
            assert texts(out / name, "last*") == {"0/last.txt": "1", "1/last.txt": "1"}
            envs.step(np.zeros(2, int))
        assert texts(out / name, "sim*") == {"0/sim.log": lines(1, 2), "1/sim.log": lines(1, 2)}
    options = {"native": True, "envs_per_worker": 2, "fetch_to": out / "native"}
    with farm_client.make_vec("CartPole-v1", 4, box.address, **options) as envs:
        envs.apply(lambda _: Path("note").write_text("written"))
    assert texts(out / "native") == {"0/note": "written", "2/note": "written"}


def test_without_fetch_to_relative_paths_stay_as_they_are(serve, out):
    box = serve(*FLAGS, "--reuse")
    farm_client.make(SCRIBE, box.address, fetch_to=out).close()
    with farm_client.make(SCRIBE, box.address) as env:
        env.reset()
        assert (box.folder / "resets.txt").exists()
        with pytest.raises(ValueError, match="without fetch_to"):
            env.fetch()
    with farm_client.make(SCRIBE, box.address, fetch_to=out) as env:  # and not the env that was kept
        env.reset()
    assert (box.folder / "resets.txt").read_text() == (out / "0/resets.txt").read_text() == "reset\n"


def test_each_packed_env_has_the_folder_of_its_index(box, out):
    names = [{"name": name} for name in "abcd"]
    with farm_client.make_vec(
        SCRIBE, 4, box.address, envs_per_worker=2, env_kwargs=names, fetch_to=out
    ) as envs:
        envs.reset()
        envs.step(np.zeros(4, int))
        envs.select([2]).call("write", "note", b"mine")
        envs.select([2]).fetch()
        assert texts(out, "note") == {"2/note": "mine"} and not (out / "0").exists()
    for index, name in enumerate("abcd"):
        found = texts(out / str(index))
        assert (found["sim.log"], found["last.txt"], found["closed.txt"]) == ("1\n", f"{name}1", name)


@pytest.mark.filterwarnings("ignore:.*moved to a new worker")
def test_a_recycled_workers_files_come_unasked_and_its_successors_overwrite_none(serve, out):
    box = serve(*FLAGS, "--recycle-resets", 1)
    with farm_client.make(SCRIBE, box.address, fetch_to=out, length=2) as env:
        env.reset()
        play(env, 2)
        wait_until(lambda: texts(out, "sim.log") == {"0/sim.log": lines(1, 2)})
        play(env, 3)
    assert texts(out / "0", "sim*") == {"sim.log": lines(1, 2), "sim.2.log": lines(1, 2), "sim.3.log": "1\n"}


@pytest.mark.slow
def test_a_crashed_workers_files_come_unasked_also_across_a_restart_of_the_daemon(serve, out):
    box = serve(*FLAGS)
    (out / "0").mkdir(parents=True)
    (out / "0/last.txt").write_text("an earlier run's")
    with farm_client.make(SCRIBE, box.address, fetch_to=out) as env:
        env.reset()
        play(env, 3)
        pid = box.pid_of(env)
        box.kill()
        os.kill(pid, 9)
        box.start()
        with pytest.raises(farm_client.EnvCrashed):
            env.step(0)
        wait_until(lambda: texts(out, "last.2.txt") == {"0/last.2.txt": "3"})
        env.reset()
        play(env, 1)
    assert texts(out / "0", "last*") == {"last.txt": "an earlier run's", "last.2.txt": "3", "last.3.txt": "1"}


@pytest.mark.parametrize("journal_bytes", [1 << 28, 4000], ids=["from the start", "from a snapshot"])
def test_a_replay_continues_the_files_that_it_writes_again(box, out, journal_bytes):
    options = {"on_crash": "replay", "journal_bytes": journal_bytes, "length": 5}
    with farm_client.make(SCRIBE, box.address, fetch_to=out, **options) as env:
        env.reset()
        for _ in range(2):
            play(env, 8)
            env.fetch()
            box.kill_worker(env, wait=True)
        play(env, 1)
    assert texts(out / "0", "sim*") == {"sim.log": lines(*range(1, 18))}
    assert texts(out / "0", "resets*") == {"resets.txt": "reset\n" * 4}


def test_a_copy_writes_to_a_folder_of_its_own_and_a_restore_loses_nothing(box, out):
    with farm_client.make(SCRIBE, box.address, fetch_to=out) as env:
        env.reset()
        play(env, 1)
        with env.fork()[0] as twin:
            twin.reset()
            play(twin, 2)
        snapshot = env.snapshot()
        env.call("write", "plan", b"first")
        play(env, 1)
        env.restore(snapshot)
        env.call("write", "plan", b"second")
    own, twins = texts(out / "0"), texts(out / f"0-{twin.lease_id[:8]}")
    assert (twins["sim.log"], twins["resets.txt"]) == (lines(1, 2, 3), "reset\n" * 2)
    assert (own["sim.log"], own["resets.txt"], "sim.2.log" in own) == (lines(1, 2), "reset\n", False)
    assert (own["plan"], own["plan.2"]) == ("first", "second")


@pytest.mark.slow
def test_a_large_file_takes_little_memory_and_only_its_new_end_travels_again(box, out):
    with Relay(box.address) as relay, farm_client.make(SCRIBE, relay.address, fetch_to=out) as env:
        env.call("run", "head -c 64000000 /dev/urandom > big")
        tracemalloc.start()
        try:
            env.fetch()
            assert tracemalloc.get_traced_memory()[1] < 40e6
        finally:
            tracemalloc.stop()
        before = relay.bytes_to_client
        env.call("write", "big", b"more", "ab")
        env.fetch()
        assert relay.bytes_to_client - before < 100_000
        assert os.popen(f"cksum < {out}/0/big").read() == env.call("run", "cksum < big")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_video_of_one_env_of_a_vector_reaches_the_trainer(serve, out):
    from moviepy import VideoFileClip

    box = serve("--recycle-resets", 2, "--allow-code")
    wrappers = [[], [partial(RecordVideo, video_folder="videos", episode_trigger=bool)], []]
    options = {"render_mode": "rgb_array", "max_episode_steps": 3, "envs_per_worker": 3}
    with farm_client.make_vec(
        "CartPole-v1", 3, box.address, wrappers=wrappers, fetch_to=out, **options
    ) as envs:
        envs.reset(seed=0)
        for _ in range(15):
            envs.step(np.zeros(3, int))
    videos = sorted(path for path in out.rglob("*") if path.is_file())
    assert videos == [out / f"1/videos/rl-video-episode-{number}.mp4" for number in (1, 2, 3)]
    for path in videos:
        with VideoFileClip(path) as video:
            assert video.duration > 0


@pytest.mark.slow
def test_a_fleet_fetches_from_each_farm_and_passes_over_one_that_is_lost(serve, out):
    boxes = [serve("--preload", "helper_sims", "--workers", 2, "--cores", 1) for _ in range(2)]
    addresses = [box.address for box in boxes]
    with farm_client.make_vec(
        SCRIBE, 2, addresses, envs_per_worker=1, fetch_to=out, on_crash="replay"
    ) as envs:
        envs.reset()
        envs.step(np.zeros(2, int))
        envs.fetch()
        assert [len(box.held()) for box in boxes] == [1, 1]
        boxes[0].stop()
        envs.step(np.zeros(2, int))
        envs.fetch()
        assert texts(out, "sim*") == {"0/sim.log": lines(1, 2), "1/sim.log": lines(1, 2)}
        with pytest.warns(UserWarning, match="Not all files"):
            envs.close()


@pytest.mark.slow
def test_what_close_could_not_bring_can_be_fetched_afterwards(serve, out):
    box = serve(*FLAGS)
    env = farm_client.make(SCRIBE, box.address, fetch_to=out, acquire_timeout=1)
    env.reset()
    box.kill()
    with pytest.warns(UserWarning, match=r"Call fetch\(\) again"):
        env.close()
    box.start()
    env.fetch()
    assert (out / "0/resets.txt").read_text() == "reset\n"


def test_an_embedded_farm_still_imports_from_the_trainers_folder(tmp_path, monkeypatch):
    (tmp_path / "late_part.py").write_text("WORD = 'found'")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend("")

    def write_word(env):
        env.unwrapped.write("word", __import__("late_part").WORD, "w")

    with (
        farm.local() as local,
        farm_client.make(f"helper_sims:{SCRIBE}", local.address, fetch_to="runs") as env,
    ):
        env.apply(write_word)
        monkeypatch.chdir("/")
    assert (tmp_path / "runs/0/word").read_text() == "found"


def test_asyncio_fetches_too(box, out):
    async def main():
        async with await farm_client.aio.make(SCRIBE, box.address, fetch_to=out) as env:
            await env.reset()
            await env.fetch()
            assert (out / "0/resets.txt").exists()

    asyncio.run(main())
    assert (out / "0/closed.txt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["sb3", "tianshou"])
def test_the_vector_adapters_fetch_restart_and_take_crash_on(box, out, adapter):
    pytest.importorskip({"sb3": "stable_baselines3"}.get(adapter, adapter))
    make = getattr(farm_client, adapter).make_vec_env
    with make(
        SCRIBE, 2, box.address, envs_per_worker=1, fetch_to=out, crash_on="helper_sims.Diverged"
    ) as envs:
        envs.reset()
        envs.restart([1])
        envs.reset()
        envs.fetch()
        assert texts(out, "resets*") == {"0/resets.txt": "reset\n" * 2} | dict.fromkeys(
            ("1/resets.txt", "1/resets.2.txt"), "reset\n"
        )
        with pytest.raises(farm_client.EnvCrashed, match="Diverged"):
            envs.step(np.array([0, 2]))


def test_a_folder_that_cannot_be_used_is_refused_at_once(box, tmp_path):
    (tmp_path / "file").touch()
    for bad in (tmp_path / "file", 3, ""):
        with pytest.raises(ValueError, match="fetch_to"):
            farm_client.make(SCRIBE, box.address, fetch_to=bad)
    with farm.local(isolation="thread") as local, pytest.raises(farm_client.NotAllowed, match="fetch_to"):
        farm_client.make("CartPole-v1", local.address, fetch_to=tmp_path)


@pytest.mark.slow
def test_a_pettingzoo_game_fetches_and_restarts(serve, out):
    pytest.importorskip("pettingzoo")
    address = serve("--allow-code").address
    with farm_client.pettingzoo.parallel_env("pettingzoo.classic.rps_v2", address, fetch_to=out) as game:
        first = game.reset(seed=0)
        game.apply(lambda _: Path("note").write_text("written"))
        game.restart()
        game.fetch()
        assert not game.agents and texts(out) == {"0/note": "written"}
        assert_same(game.reset(seed=0), first)
