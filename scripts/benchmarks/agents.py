"""A thousand episodes of a GEM game from one event loop, on a farm and on OpenEnv's own server."""

import asyncio
import contextlib
import ctypes
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import Bench, Rates, Runner
from farm_client import aio

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
from harness import Box, wait_until

MANY, FEW = 1000, 100
GAME, MOVE = "gem:game:WaitingSudoku-v0", "\\boxed{1 1 1}"
SERVED = Path(__file__).parent / "served"
OPENENV, SPAWN = "OpenEnv's server", "`--start-method spawn`"
IDLE_SECONDS = 10  # an idle worker wakes every 5 s
# For the libraries that OpenEnv imports where they are installed.
QUIET = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "OTEL_SDK_DISABLED": "true",
}


class Farm:
    def __init__(self, box: Box) -> None:
        self.box = box

    async def make(self) -> Any:
        return await aio.make(GAME, self.box.address)

    async def step(self, env: Any, text: str) -> str:
        return (await env.step(text))[0]

    def processes(self) -> set[psutil.Process]:
        return {psutil.Process(self.box.daemon.pid), *self.box.processes("")}


class OpenEnv:
    def __init__(self, pid: int, port: int) -> None:
        self.pid, self.url = pid, f"http://127.0.0.1:{port}"

    async def make(self) -> Any:
        from openenv.core.generic_client import GenericEnvClient

        client = GenericEnvClient(self.url, connect_timeout_s=60, websocket_ping_interval_s=None)
        await client.connect()
        return client

    async def step(self, env: Any, text: str) -> str:
        return (await env.step({"text": text})).observation["text"]

    def processes(self) -> set[psutil.Process]:
        return {psutil.Process(self.pid)}


Server = Farm | OpenEnv


@contextlib.contextmanager
def farm(workers: int, *flags: str) -> Iterator[Farm]:
    with tempfile.TemporaryDirectory() as folder:
        preload = "--preload", "gem", "--preload", "waiting_sudoku"
        path = os.pathsep.join([str(SERVED), str(SERVED.parents[2])])
        box = Box(folder, "--workers", workers, *preload, *flags, environment={"PYTHONPATH": path})
        try:
            yield Farm(box)
        finally:
            box.stop()


@contextlib.contextmanager
def openenv() -> Iterator[OpenEnv]:
    with socket.create_server(("127.0.0.1", 0), backlog=2 * MANY) as listener:
        command = [sys.executable, str(SERVED / "openenv_server.py"), str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                yield OpenEnv(server.pid, listener.getsockname()[1])
            finally:
                server.kill()


def run(bench: Bench) -> None:
    os.environ.update(QUIET)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        asyncio.set_event_loop(loop)
        short_episodes(bench)
        held_episodes(bench)


def together(work: Iterable[Awaitable[Any]]) -> list[Any]:
    return asyncio.get_event_loop().run_until_complete(asyncio.gather(*work))


def seconds_of(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


async def started(server: Server, seed: int) -> Any:
    env = await server.make()
    await env.reset(seed=seed)
    return env


async def close(env: Any) -> None:
    await env.close()  # outside a coroutine, OpenEnv's would block and return nothing to await


def short_episodes(bench: Bench) -> None:
    """Four at a time, each with a `make`, a reset, five steps and a `close`."""

    async def play(server: Server, episodes: int) -> None:
        for seed in range(episodes):
            env = await started(server, seed)
            for _ in range(5):
                await server.step(env, MOVE)
            await env.close()

    def rate(server: Server, each: int) -> float:
        return 4 * each / seconds_of(lambda: together(play(server, each) for _ in range(4)))

    with farm(8) as forking, farm(8, "--start-method", "spawn") as spawning, openenv() as theirs:
        contestants: dict[str, tuple[Server, int]] = {
            "fork": (forking, 25),
            OPENENV: (theirs, 25),
            SPAWN: (spawning, 2),
        }
        rates: Rates = {name: [] for name in contestants}
        together(play(server, 1) for server, _ in contestants.values())
        for _ in range(max(bench.rounds // 5, 1)):
            for name, (server, each) in contestants.items():
                wait_until(lambda: all(one["state"] == "idle" for one in spawning.box.status()["workers"]))
                rates[name].append(rate(server, each))
        for status in (forking.box.status(), spawning.box.status()):
            assert status["starts"] >= status["acquires"], f"a process served two episodes: {status}"
    bench.ratio("Whole short episodes of Sudoku, each in a fresh process", rates, "fork", SPAWN, 10)
    bench.ratio("The same, against a thread for each episode", rates, "fork", OPENENV)


class Episodes:
    """Held at once on one server."""

    def __init__(self, server: Server, count: int) -> None:
        self.server, self.turn = server, 0
        (first,) = together([started(server, 0)])  # by then the server has finished its imports
        together([close(first)])
        start = time.perf_counter()
        self.envs = together(started(server, seed) for seed in range(count))
        self.starts_a_second = count / (time.perf_counter() - start)

    def step(self, text: str = MOVE) -> int:
        """All take a step. Returns how many are still in the episode that they began."""
        self.turn += 1
        replies = together(self.server.step(env, text) for env in self.envs)
        return sum(reply.startswith(f"At turn {self.turn},") for reply in replies)

    def steps_a_second(self, seconds: float) -> float:
        steps, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            steps += self.step()
        return steps / elapsed

    def waiting_step_seconds(self) -> float:
        return seconds_of(lambda: self.step(f"wait {MOVE}"))

    def mebibytes_each(self) -> float:
        return sum(one.memory_full_info().pss for one in self.server.processes()) / 2**20 / len(self.envs)

    def close(self) -> None:
        together(map(close, self.envs))


def held_episodes(bench: Bench) -> None:
    with contextlib.ExitStack() as stack:
        big, small, other = map(stack.enter_context, (farm(MANY), farm(FEW), openenv()))
        many, few, theirs = (
            stack.enter_context(contextlib.closing(Episodes(server, count)))
            for server, count in ((big, MANY), (small, FEW), (other, MANY))
        )
        bench.figure(f"Sudoku episodes alive at once, of {MANY:,} asked for", many.step(), "episodes")
        starts = {"farm": [many.starts_a_second], OPENENV: [theirs.starts_a_second]}
        bench.ratio("Starting them all", starts, "farm", OPENENV)

        runners: dict[str, Runner] = {
            "many": many.steps_a_second,
            f"{FEW} episodes": few.steps_a_second,
            OPENENV: theirs.steps_a_second,
        }
        rates = bench.race({name: contextlib.nullcontext(runner) for name, runner in runners.items()})
        bench.ratio(f"Steps of {MANY:,} episodes", rates, "many", f"{FEW} episodes", 0.8)
        bench.ratio("The same steps", rates, "many", OPENENV)

        waits = [(many.waiting_step_seconds(), theirs.waiting_step_seconds()) for _ in range(3)]
        wait, their_wait = map(statistics.median, zip(*waits, strict=True))
        bench.figure("All take a step that waits 1 s", wait, "s", 1.5)
        bench.figure(f"The same on {OPENENV}", their_wait, "s")

        memory = many.mebibytes_each()
        bench.figure("The farm's PSS for each episode", memory, "MiB", 8)
        bench.figure(f"The same, over that with {FEW} episodes", memory / few.mebibytes_each(), "x", 1.25)
        bench.figure(f"The PSS of {OPENENV} for each episode", theirs.mebibytes_each(), "MiB")

        idle, their_idle = idle_percent(big, other)
        bench.figure(f"The farm's CPU while {MANY:,} held envs are idle", idle, "% of a core", 10)
        bench.figure(f"The same for {OPENENV}", their_idle, "% of a core")

        adoptions = [(adoption_seconds(big.box), adoption_seconds(small.box)) for _ in range(3)]
        adoption = statistics.median(of_many for of_many, _ in adoptions)
        growth = statistics.median(of_many / of_few for of_many, of_few in adoptions)
        bench.figure(f"From the restart of a killed daemon until it holds all {MANY:,}", adoption, "s")
        bench.figure(f"The same, over that with {FEW} episodes", growth, "x", 10)
        bench.figure("Episodes that the restarts ended", MANY - many.step(), "episodes", 1)


def idle_percent(*servers: Server) -> list[float]:
    """By the processes' CPU clocks, since each uses less than the tick in which /proc counts."""

    def clock(pid: int) -> int:
        found = ctypes.c_int()
        assert not ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(found))
        return found.value

    clocks = [[clock(process.pid) for process in server.processes()] for server in servers]
    before = [sum(map(time.clock_gettime, own)) for own in clocks]
    together([asyncio.sleep(IDLE_SECONDS)])
    after = [sum(map(time.clock_gettime, own)) for own in clocks]
    return [100 * (end - start) / IDLE_SECONDS for start, end in zip(before, after, strict=True)]


def adoption_seconds(box: Box) -> float:
    held = {worker["pid"] for worker in box.held()}
    box.kill()
    start = time.perf_counter()
    box.start()
    wait_until(lambda: {worker["pid"] for worker in box.held()} == held)
    seconds = time.perf_counter() - start
    time.sleep(3)  # its new template imports GEM, which would slow the next measurement
    return seconds
