"""How the rate grows with the number of farms. The envs sleep, so one machine can stand for eight."""

import contextlib
from functools import partial

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench

SIZES = (1, 2, 4, 8)
ENVS_PER_FARM = 4
SLEEPER = partial(contestants.Sleeper, 0.01)


def run(bench: Bench) -> None:
    with contextlib.ExitStack() as stack:
        racers = {}
        for size in SIZES:  # each fleet has farms of its own, which its envs fill
            farms = [stack.enter_context(farm.local(workers=ENVS_PER_FARM)).address for _ in range(size)]
            make = partial(farm_client.make_vec, SLEEPER, size * ENVS_PER_FARM, farms)
            racers[f"{size} farm{'s' * (size > 1)}"] = contestants.lockstep(make)
        rates = bench.race(racers)
    for size, name in list(zip(SIZES, rates, strict=True))[1:]:
        work = f"{name}, each with {ENVS_PER_FARM} envs that sleep 10 ms, lockstep"
        bench.ratio(work, rates, name, "1 farm", round(0.9 * size, 1))
