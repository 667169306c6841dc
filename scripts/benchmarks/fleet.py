"""How the rate grows with the number of farms. The envs sleep, so one machine can stand for eight."""

import contextlib
from functools import partial

import farm
import farm_client
from benchmarks import contestants, floor
from benchmarks.harness import Bench

SIZES = (1, 2, 4, 8)
ENVS_PER_FARM = 4
SLEEPER = partial(contestants.Sleeper, 0.01)


def run(bench: Bench) -> None:
    with contextlib.ExitStack() as stack:
        # Each fleet has farms of its own, which its envs fill. They keep their workers for the second race.
        start = partial(farm.local, workers=ENVS_PER_FARM, reuse=True)
        fleets = {size: [stack.enter_context(start()).address for _ in range(size)] for size in SIZES}
        # The same batch for all: filling a larger one would make only the larger fleets wait.
        modes = ("lockstep", contestants.lockstep, None), ("first-ready 1", contestants.first_ready, 1)
        for mode, contestant, batch_size in modes:
            racers = {}
            for size, farms in fleets.items():
                make = partial(
                    farm_client.make_vec, SLEEPER, size * ENVS_PER_FARM, farms, batch_size=batch_size
                )
                racers[f"{size} farm{'s' * (size > 1)}"] = contestant(make)
            rates = bench.race(racers)
            for size, name in list(zip(SIZES, rates, strict=True))[1:]:
                work = f"{name}, each with {ENVS_PER_FARM} envs that sleep 10 ms, {mode}"
                # With 8 farms in lockstep on these cores, bare sockets themselves barely reach nine tenths.
                target = None if (size, mode) == (8, "lockstep") else round(0.9 * size, 1)
                bench.ratio(work, rates, name, "1 farm", target)
    one, most = partial(contestants.bare_envs, SLEEPER, 1), SIZES[-1] * ENVS_PER_FARM
    rates = bench.race(
        {f"{count} envs": floor.bare_sockets(one, count, 1) for count in (most, ENVS_PER_FARM)}
    )
    bench.ratio(f"{most} envs that sleep 10 ms, lockstep, by {floor.NAME}", rates, *rates)
