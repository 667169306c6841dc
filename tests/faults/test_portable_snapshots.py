"""A portable snapshot holds a history, and so outlives its box."""

import asyncio
import pickle
import shutil
import signal
import subprocess
import sys

import pytest

import farm_client
from harness import SUPPORT, clean_environment

COUNTER, FLAGS = "HelpedCounter-v0", ("--preload", "helper_sims")


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module(*FLAGS)


def play(env, steps):
    for _ in range(steps):
        total, _, ended, *_ = env.step(0)
        if ended:
            env.reset()
    return total


@pytest.mark.slow
def test_a_trainer_resumes_on_another_farm_and_ends_with_the_same_weights(serve, tmp_path):
    def train(box, folder, *last):
        (tmp_path / folder).mkdir(exist_ok=True)
        command = [sys.executable, SUPPORT / "resuming_trainer.py", box.address, tmp_path / folder, *last]
        environment = clean_environment(PORTABLE="1")
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)

    first, second = serve(), serve(token="another-farms-token")
    whole = train(first, "whole")
    assert train(first, "cut", "2").returncode == -signal.SIGKILL
    first.stop()
    resumed = train(second, "cut")
    assert resumed.stdout == whole.stdout and len(set(whole.stdout)) > 10, resumed.stderr


def test_the_history_outlasts_automatic_snapshots_and_goes_on_in_a_resumed_env(box):
    with farm_client.make(COUNTER, box.address, on_crash="replay", journal_bytes=100_000, length=5) as env:
        env.reset()
        early = env.snapshot(portable=True)
        play(env, 150)
        assert list(box.state.glob("snapshots/r*")) and not list(box.state.glob("snapshots/s*"))
        saved = pickle.dumps(env.snapshot(portable=True))
        env.restore(early)
        assert play(env, 1) == 1
    for expected in (160, 170):
        with farm_client.resume(pickle.loads(saved), box.address) as env:
            assert play(env, 10) == expected
            saved = pickle.dumps(env.snapshot(portable=True))


def test_where_there_is_no_history_the_error_says_why_and_what_to_set(box):
    with (
        farm_client.make(COUNTER, box.address) as env,
        pytest.raises(farm_client.CannotSnapshot, match=r"none is recorded.*on_crash='replay'"),
    ):
        env.snapshot(portable=True)
    with farm_client.make(COUNTER, box.address, on_crash="replay", journal_bytes=10_000, length=5) as env:
        env.reset()
        with env.fork()[0] as twin, pytest.raises(farm_client.CannotSnapshot, match=r"from a fork.*portable"):
            twin.snapshot(portable=True)
        play(env, 100)
        with pytest.raises(farm_client.CannotSnapshot, match=r"outgrown.*Raise journal_bytes"):
            env.snapshot(portable=True)
        assert play(env, 1) == 101


@pytest.mark.slow
def test_another_farm_is_sent_the_py_modules(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    module = shutil.copy(SUPPORT / "helper_sims.py", tmp_path / "own_counter.py")
    options = {"on_crash": "replay", "py_modules": [module]}
    with farm_client.make(f"own_counter:{COUNTER}", serve("--allow-code").address, **options) as env:
        env.reset()
        play(env, 3)
        saved = pickle.dumps(env.snapshot(portable=True))
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    with farm_client.resume(pickle.loads(saved), serve("--allow-code").address) as env:
        assert play(env, 1) == 4


def test_asyncio_takes_one_too(box):
    async def main():
        async with await farm_client.aio.make(COUNTER, box.address, on_crash="replay") as env:
            await env.reset()
            await env.step(0)
            snapshot = await env.snapshot(portable=True)
        async with await farm_client.aio.resume(snapshot) as env:
            assert (await env.step(0))[0] == 2

    asyncio.run(main())
