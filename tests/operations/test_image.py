"""The built image, run as a container engine would run it. scripts/image builds it and starts this."""

import json
import os
import subprocess

import gymnasium
import psutil
import pytest

from farm_client import make
from harness import TOKEN, is_alive, play_alike, wait_until
from namespaces import isolated

CONTAINER = os.environ.get("TEST_CONTAINER")
ENV = "minigrid:MiniGrid-Empty-5x5-v0"


def running(word):
    """In this test's own process namespace."""
    return [one for one in psutil.process_iter(["cmdline"]) if word in (one.info["cmdline"] or ())]


@pytest.mark.slow
@pytest.mark.skipif(not CONTAINER, reason="run by scripts/image")
@isolated
def test_the_image_plays_an_episode_through_a_crash_and_stops_cleanly():
    config = json.loads(subprocess.check_output(["buildah", "inspect", CONTAINER]))["Docker"]["config"]
    run = ["buildah", "run", "--env", f"FARM_TOKEN={TOKEN}", CONTAINER, "--"]

    def healthy():
        return subprocess.run([*run, *config["Healthcheck"]["Test"][1:]]).returncode == 0

    assert not healthy()
    container = subprocess.Popen([*run, *config["Entrypoint"], *config["Cmd"]], stdin=subprocess.DEVNULL)
    wait_until(lambda: container.poll() is not None or healthy(), 120)
    (init,) = [one for one in psutil.Process(container.pid).children(True) if one.name() == "tini"]
    assert init.uids().real == 10001

    with make(ENV, "localhost", token=TOKEN) as env:
        (daemon,), (keeper,) = running("/opt/envfarm/bin/farm"), running("farm.worker.process.keeper")

        def crash():
            daemon.kill()
            wait_until(lambda: not is_alive(daemon.pid) and healthy(), 120)

        play_alike(env, gymnasium.make(ENV), 150, before_step=lambda step: step == 10 and crash())
        assert keeper.parent() == init
        keeper.terminate()
        wait_until(lambda: not psutil.pid_exists(keeper.pid), what="the init to reap the keeper")

    with make(ENV, "localhost", token=TOKEN):
        inside = init.children(recursive=True)
        init.terminate()
        assert container.wait(60) == 0
        assert not [process for process in inside if is_alive(process.pid)]
