"""What an env's temporary folder adds to a fork, and to training under replay."""

import statistics
import time
from functools import partial
from typing import Any

import farm_client
from benchmarks import contestants
from benchmarks.forking import serving
from benchmarks.harness import Bench, Rates

FILED, NONE = "FiledLight-v0", "no files"


def run(bench: Bench) -> None:
    with serving("--workers", 12) as box:
        make = partial(farm_client.make, FILED, box.address)
        with make(files=200) as filed, make(files=0) as bare:
            costs: Rates = {"files": [], NONE: []}
            for _ in range(bench.rounds):
                for env, own in zip((filed, bare), costs.values(), strict=True):
                    own.append(statistics.median(fork_milliseconds(env) for _ in range(3)))
        bench.cost("`fork(8)` of an env with 5 MB in 200 files", costs, "files", NONE, "ms", at_most=2.5)

        replayed = {
            name: contestants.single(partial(make, files=files, on_crash="replay"))
            for name, files in (("files", 8000), (NONE, 0))
        }
        rates = bench.race(replayed, seconds=2 * bench.seconds)
        bench.ratio("Steps under replay with 200 MB in 8,000 files", rates, "files", NONE, at_least=0.95)


def fork_milliseconds(env: Any) -> float:
    env.reset(seed=0)
    time.sleep(0.3)  # the last copies' workers and folders have gone by then
    start = time.perf_counter()
    twins = env.fork(8)
    for twin in twins:
        twin.step(0)
    seconds = time.perf_counter() - start
    for twin in twins:
        twin.close()
    return 1e3 * seconds
