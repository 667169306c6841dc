"""First-ready stepping and native vector envs, against what the cores can do at best."""

from collections.abc import Callable
from functools import partial

import gymnasium

import farm
import farm_client
from benchmarks import contestants, floor
from benchmarks.contestants import CORES
from benchmarks.harness import Bench

BARE = "every core stepping bare envs"
NATIVE_ENVS = 8192


def run(bench: Bench) -> None:
    with farm.local(workers=16) as local:
        make = partial(farm_client.make_vec, address=local.address)
        for name, count in (("CartPole", 256), ("Humanoid", 32), ("Pong", 16)):
            env_id = contestants.NAMES[name]
            ours = contestants.first_ready(partial(make, env_id, count, batch_size=count // 2))
            rates = bench.race({"farm": ours, BARE: contestants.bare_cores(env_id, count)})
            bench.ratio(f"{name} x{count}, first-ready {count // 2}", rates, "farm", BARE, 0.8)

        race_native(bench, partial(make, "CartPole-v1", NATIVE_ENVS, native=True))

    with farm.local(workers=32) as local:
        make = partial(farm_client.make_vec, partial(contestants.Sleeper, 0.001, 0.05, 20), 16, local.address)
        rates = bench.race({
            "farm": contestants.first_ready(partial(make, batch_size=4)),
            "the same in lockstep": contestants.lockstep(make),
        })  # fmt: skip
        bench.ratio(
            "16 envs of 1 ms, 1 step in 20 of 50 ms, first-ready 4", rates, "farm", "the same in lockstep", 3
        )


def race_native(bench: Bench, make: Callable[..., farm_client.RemoteVectorEnv]) -> None:
    work, local, share = f"Native CartPole x{NATIVE_ENVS}", "the same in process", NATIVE_ENVS // CORES
    bare = partial(contestants.bare_native, "CartPole-v1", share)
    rates = bench.race({
        "lockstep": contestants.lockstep(make),
        f"first-ready {share}": contestants.first_ready(partial(make, batch_size=share)),
        f"by {floor.NAME}": floor.bare_sockets(bare, CORES, share, 8 * share, 22 * share),  # as many bytes
        local: contestants.lockstep(partial(gymnasium.make_vec, "CartPole-v1", NATIVE_ENVS)),
    })  # fmt: skip
    for way in list(rates)[:-1]:
        bench.ratio(f"{work}, {way}", rates, way, local, 0.8 if way == "lockstep" else None)
