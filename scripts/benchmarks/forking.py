"""What forking gains: in starting workers, in copying an env, and in a replay after a long run."""

import contextlib
import logging
import os
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench, Rates

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from harness import Box, wait_until

LIGHT, CHEETAH = "Light-v0", "HalfCheetah-v5"
SPAWN = "`--start-method spawn`"
PACKED = 8


def run(bench: Bench) -> None:
    logging.getLogger("farm_client").setLevel(logging.ERROR)
    for measure in (starts, copies, replay_cost, recoveries):
        measure(bench)


@contextlib.contextmanager
def serving(*flags: object) -> Iterator[Box]:
    with tempfile.TemporaryDirectory() as folder:
        path = {"PYTHONPATH": os.pathsep.join(str(Path(__file__).parents[up]) for up in (0, 2))}
        box = Box(folder, "--import", "light_env", *flags, environment=path)
        try:
            time.sleep(1)  # the template finishes starting
            yield box
        finally:
            box.stop()


def pss(box: Box) -> float:
    daemon = psutil.Process(box.daemon.pid)
    return sum(process.memory_full_info().pss for process in {daemon, *box.processes("")}) / 2**20


def starts(bench: Bench) -> None:
    """Each on a new farm. One round for every five of the others', since spawning takes a minute."""
    rates: Rates = {"fork": [], SPAWN: []}
    memory: Rates = {"fork": [], SPAWN: []}
    for _ in range(max(bench.rounds // 5, 1)):
        for name, method in (("fork", "forkserver"), (SPAWN, "spawn")):
            with serving("--workers", 100, "--start-method", method) as box:
                start = time.perf_counter()
                with farm_client.make_vec(LIGHT, 100, box.address, envs_per_worker=1) as envs:
                    envs.reset(seed=0)
                    rates[name].append(100 / (time.perf_counter() - start))
                    for _ in range(20):
                        envs.step(envs.action_space.sample())
                    memory[name].append(pss(box) / 100)
    bench.ratio("Starting 100 workers of a light custom env", rates, "fork", SPAWN, 10)
    bench.figure("The farm's PSS for each, keeper included", statistics.median(memory["fork"]), "MiB", 8)
    bench.figure(f"The same under {SPAWN}", statistics.median(memory[SPAWN]), "MiB")


def copies(bench: Bench) -> None:
    cold_name = "a cold `make` under spawn"
    rates: Rates = {"fork": [], "restore": [], cold_name: []}
    with contextlib.ExitStack() as stack:
        box = stack.enter_context(serving())
        spawning = stack.enter_context(serving("--start-method", "spawn", "--workers", 1))
        env = stack.enter_context(farm_client.make(CHEETAH, box.address))
        env.reset(seed=0)
        action, snapshot = env.action_space.sample(), env.snapshot()

        def cold() -> Any:
            made = farm_client.make(CHEETAH, spawning.address)
            made.reset(seed=0)
            return made

        def restored() -> Any:
            env.restore(snapshot)
            return env

        def rate(start_env: Callable[[], Any], *, close: bool = False, pause: float = 0.05) -> float:
            time.sleep(pause)  # the last one's worker has gone by then
            start = time.perf_counter()
            (started := start_env()).step(action)
            seconds = time.perf_counter() - start
            if close:
                started.close()
            return 1 / seconds

        def make_room() -> None:
            """A full farm has no spare worker. One may start just before the `make`, to our loss."""
            wait_until(lambda: len(spawning.status()["workers"]) == 1)
            spawning.call("renew", workers=2, idle=True)

        stack.enter_context(cold())  # it fills that farm
        for _ in range(bench.rounds):
            make_room()
            rates[cold_name].append(rate(cold, close=True, pause=0))
            spawning.call("renew", workers=1, idle=True)
            rates["fork"].append(
                statistics.median(rate(lambda: env.fork(1)[0], close=True) for _ in range(3))
            )
            rates["restore"].append(statistics.median(rate(restored) for _ in range(3)))
    bench.ratio("`fork(1)` of HalfCheetah, up to its first step", rates, "fork", cold_name, 20)
    bench.ratio("`restore` of HalfCheetah, and one step", rates, "restore", cold_name, 50)


def replay_cost(bench: Bench) -> None:
    with serving() as box:
        one = partial(farm_client.make, LIGHT, box.address)
        many = partial(farm_client.make_vec, LIGHT, 2 * PACKED, box.address, envs_per_worker=PACKED)
        for work, contestant, make in (
            ("One light custom env", contestants.single, one),
            (f"A light custom env x{2 * PACKED}", contestants.lockstep, many),
        ):
            replaying = contestant(partial(make, on_crash="replay"))
            rates = bench.race({"replay": replaying, "no replay": contestant(make)})
            bench.ratio(f"{work}, under replay", rates, "replay", "no replay", 0.9)


def recoveries(bench: Bench) -> None:
    """The two runs take turns. Kills come about a snapshot's span apart, and so at any distance from one."""
    random, seconds = np.random.default_rng(0), defaultdict(list)

    def play(env: Any, steps: int) -> None:
        for _ in range(steps):
            if env.step(0)[2]:
                env.reset()

    with serving() as box, contextlib.ExitStack() as stack:
        runs = {}
        for steps in (100_000, 1_000_000):
            env = stack.enter_context(farm_client.make(LIGHT, box.address, on_crash="replay"))
            env.reset(seed=0)
            play(env, steps)
            runs[f"after {steps:,} steps"] = env
        for _ in range(bench.rounds):
            for name, env in runs.items():
                play(env, 200 * random.integers(50))  # whole episodes
                os.kill(box.pid_of(env), signal.SIGKILL)
                start = time.perf_counter()
                assert "env_crashed" not in env.step(0)[4]
                seconds[name].append(time.perf_counter() - start)
                play(env, 199)
    for name, own in seconds.items():
        low, median, high = (1e3 * one for one in statistics.quantiles(own))
        work = f"From a kill to the next step {name}, median (quartiles {low:.0f} and {high:.0f})"
        bench.figure(work, median, "ms")
