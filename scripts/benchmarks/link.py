"""Pong on a slow link, and what compression and journalling cost on a fast one."""

import contextlib
import subprocess
from collections.abc import Iterator
from functools import partial

import psutil

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import ISOLATED, Bench, Contestant, Runner


@contextlib.contextmanager
def on_slow_link(contestant: Contestant) -> Iterator[Runner]:
    """Holds our namespace's loopback to 100 Mbit/s, both directions together, while it runs."""
    with contestant as runner:

        def run(seconds: float) -> float:
            tc("add", "tbf", "rate", "100mbit", "burst", "16kb", "latency", "200ms")
            try:
                return runner(seconds)
            finally:
                tc("del")

        yield run


def tc(verb: str, *queue: str) -> None:
    subprocess.run(["tc", "qdisc", verb, "dev", "lo", "root", *queue], check=True)


def set_mtu(size: int) -> None:
    subprocess.run(["ip", "link", "set", "lo", "mtu", str(size)], check=True)


def run(bench: Bench) -> None:
    with farm.local() as local:
        cheetahs = partial(farm_client.make_vec, "HalfCheetah-v5", 16, local.address)
        rates = bench.race({
            "farm": contestants.lockstep(partial(cheetahs, on_crash="replay")),
            "no journal": contestants.lockstep(cheetahs),
        })  # fmt: skip
        bench.ratio('HalfCheetah x16, `on_crash="replay"`', rates, "farm", "no journal", 0.9)

        pongs = partial(farm_client.make_vec, "ALE/Pong-v5", 16, local.address)
        raw = partial(pongs, compress=False)
        rates = bench.race(
            {"farm": contestants.lockstep(pongs), "`compress=False`": contestants.lockstep(raw)}
        )
        bench.ratio("Pong x16 on loopback", rates, "farm", "`compress=False`")
        if not ISOLATED:
            return
        set_mtu(1500)
        rates = bench.race({
            "farm": on_slow_link(contestants.lockstep(pongs)),
            "the unlimited link": contestants.lockstep(pongs),
            "`compress=False`": on_slow_link(contestants.lockstep(raw)),
        })  # fmt: skip
        bench.ratio("Pong x16 at 100 Mbit/s", rates, "farm", "the unlimited link", 0.7)
        bench.ratio("Pong x16 at 100 Mbit/s", rates, "farm", "`compress=False`")
        with pongs() as envs:
            envs.reset(seed=0)
            before = psutil.net_io_counters().bytes_sent
            for _ in range(500):
                envs.step(envs.action_space.sample())
            sent = psutil.net_io_counters().bytes_sent - before
        bench.figure("Pong x16, bytes on the link for each step", sent / 500 / 16, "B", 2000)
        set_mtu(65536)
