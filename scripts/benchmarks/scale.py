"""Ten times the envs, and where one client and one daemon saturate."""

import time
from functools import partial

import psutil

import farm
import farm_client
from benchmarks import contestants, floor
from benchmarks.harness import Bench


def run(bench: Bench) -> None:
    for few, packing, label in ((64, None, "packed"), (10, 1, "a worker each")):
        with farm.local(workers=110) as local:
            make = partial(
                farm_client.make_vec, "CartPole-v1", address=local.address, envs_per_worker=packing
            )
            rates = bench.race({
                "many": contestants.lockstep(partial(make, 10 * few)),
                f"x{few}": contestants.lockstep(partial(make, few)),
            })  # fmt: skip
            bench.ratio(f"CartPole x{10 * few}, {label}", rates, "many", f"x{few}", None if packing else 1)
        for count in (few, 10 * few):
            with farm.local(workers=110) as local:
                envs = farm_client.make_vec("CartPole-v1", count, local.address, envs_per_worker=packing)
                envs.reset()
                processes = psutil.Process().children(recursive=True)
                memory = sum(process.memory_full_info().pss for process in processes) / 2**20
                bench.figure(
                    f"CartPole x{count}, {label}: the farm's memory for each env", memory / count, "MiB"
                )
                envs.close()
    one = partial(contestants.bare_envs, "CartPole-v1", 1)
    rates = bench.race({f"x{count}": floor.bare_sockets(one, count, 1) for count in (100, 10)})
    bench.ratio(f"CartPole x100, a worker each, by {floor.NAME}", rates, "x100", "x10")
    measure_costs(bench)


def measure_costs(bench: Bench) -> None:
    """CPU time, on envs that sleep long enough for nobody to spin."""
    with farm.local(workers=16) as local:
        costs = {}
        for packed in (1, 256):
            sleeper = partial(contestants.Sleeper, 0.01 if packed == 1 else 0)
            with farm_client.make_vec(sleeper, 16 * packed, local.address, envs_per_worker=packed) as envs:
                envs.reset()
                actions, start = envs.action_space.sample(), time.process_time()
                for _ in range(200):
                    envs.step(actions)
                costs[packed] = (time.process_time() - start) / 200 / 16 * 1e6
        bench.figure("Client CPU for each worker's message, 1 small env in it", costs[1], "µs")
        bench.figure("Client CPU for each worker's message, 256 small envs in it", costs[256], "µs")

    with farm.local() as local:
        farm_client.make("CartPole-v1", local.address).close()
        (daemon,) = [child for child in psutil.Process().children() if "serve" in child.cmdline()]
        start = sum(daemon.cpu_times()[:2])
        for _ in range(500):
            farm_client.make("CartPole-v1", local.address).close()
        bench.figure(
            "Daemon CPU for each `make` and `close`", (sum(daemon.cpu_times()[:2]) - start) / 500 * 1e3, "ms"
        )
