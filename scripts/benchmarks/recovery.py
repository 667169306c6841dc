"""How soon a holder hears of a death, and how soon a new daemon has taken over."""

import logging
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import farm_client
from benchmarks.harness import Bench

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from harness import Box


def run(bench: Bench) -> None:
    logging.getLogger("farm_client").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        box = Box(folder, "--workers", 100)
        try:
            bench.figure(
                "From a worker's death to `EnvCrashed`, slowest of 9", max(notice_deaths(box)), "s", 1
            )
            with farm_client.make_vec("CartPole-v1", 100, box.address, envs_per_worker=1):
                seconds = [restart(box) for _ in range(5)]
            bench.figure(
                "From `farm serve` to 100 workers adopted, median", statistics.median(seconds), "s", 2
            )
        finally:
            box.stop()


def notice_deaths(box: Box) -> list[float]:
    seconds = []
    with farm_client.make("CartPole-v1", box.address) as env:
        for _ in range(9):
            env.reset()
            os.kill(box.pid_of(env), signal.SIGKILL)
            start = time.perf_counter()
            try:
                while True:
                    env.reset()
            except farm_client.EnvCrashed:
                seconds.append(time.perf_counter() - start)
    return seconds


def restart(box: Box) -> float:
    box.kill()
    start = time.perf_counter()
    box.start()
    assert len(box.held()) == 100
    return time.perf_counter() - start
