"""What watching costs: the same envs on the same farm, with watchers and without."""

import contextlib
import http.client
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import psutil

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench, Runner
from farm_client.farms.address import parse
from farm_client.farms.connection import Connection

UNWATCHED = "unwatched"


class Watcher:
    def __init__(self, url: str, port: int) -> None:
        self.farm, self.port = Connection(parse(url)), port

    def get(self, path: str) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {self.farm.address.token}"})
            response = connection.getresponse()
            body = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {body!r}")

    def look(self) -> None:
        """What the page, a scraper and `farm status --watch` ask for."""
        self.get("/status")
        self.get("/metrics")
        self.farm.call("status")

    def follow(self, worker: str) -> None:
        self.look()
        self.get(f"/frames/{worker}/0")


@contextlib.contextmanager
def watched(run: Runner, look: Callable[[], None]) -> Iterator[Runner]:
    """The looks come from this process, once a second, so the watchers' side counts against us too."""

    def keep_looking(done: Event) -> None:
        due = time.monotonic() + 0.05
        while not done.wait(due - time.monotonic()):
            look()
            due += 1

    def run_watched(seconds: float) -> float:
        done = Event()
        looking = threads.submit(keep_looking, done)
        try:
            return run(seconds)
        finally:
            done.set()
            looking.result()

    with ThreadPoolExecutor(1) as threads:
        yield run_watched


def run(bench: Bench) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with farm.local(http=port) as local:
        watcher = Watcher(local.address, port)
        for name, count in (("CartPole", 64), ("Pong", 16)):
            make = partial(farm_client.make_vec, contestants.NAMES[name], count, local.address)
            with contestants.lockstep(make) as step:
                racers = {UNWATCHED: contextlib.nullcontext(step), "watched": watched(step, watcher.look)}
                if name == "Pong":
                    worker = next(one for one in watcher.farm.call("status")["workers"] if one["envs"])
                    racers["followed"] = watched(step, partial(watcher.follow, worker["name"]))
                rates = bench.race(racers, max(1.0, bench.seconds))  # one look in each
                work = f"{name} x{count} with page, metrics and status each second"
                bench.ratio(work, rates, "watched", UNWATCHED, 0.98)
                magnify(bench, f"{name} x{count}", step, watcher)
                if name == "Pong":
                    bench.ratio(f"{work}, and a frame", rates, "followed", UNWATCHED)
                    measure_cpu(bench, watcher)


def magnify(bench: Bench, work: str, step: Runner, watcher: Watcher) -> None:
    """Ten looks a second, in ten times as many rounds, lift the cost out of the noise."""
    racers = {UNWATCHED: contextlib.nullcontext(step), "watched": watched(step, watcher.look)}
    rates = Bench(10 * bench.rounds, 0.1).race(racers)
    ratio = statistics.median(a / b for a, b in zip(rates["watched"], rates[UNWATCHED], strict=True))
    bench.figure(f"{work}: throughput lost to one such look a second", 100 * (1 - ratio) / 10, "%", 2)


def measure_cpu(bench: Bench, watcher: Watcher, looks: int = 200) -> None:
    """A ratio near 1 drowns in noise, and processor time does not."""
    (daemon,) = [
        child for child in psutil.Process().children() if f"--http={watcher.port}" in child.cmdline()
    ]
    before = sum(daemon.cpu_times()[:2])
    for _ in range(looks):
        watcher.look()
    share = (sum(daemon.cpu_times()[:2]) - before) / looks
    bench.figure("Daemon's CPU for page, metrics and status each second", 100 * share, "% of a core", 2)
