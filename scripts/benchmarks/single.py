"""One env: over a stream, through a stock Pyro5 proxy, and what an idle farm costs."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from functools import partial

import gymnasium
import numpy as np
import psutil
import Pyro5.api
import serpent

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench, Runner, timed
from farm_client.farms.address import parse

ASYNC = "`AsyncVectorEnv` of one"
PROXIES_FOR_IMAGES = {
    "stock Pyro5 proxy, arrays as lists": (),
    "stock Pyro5 proxy, arrays as bytes": ("bytes",),
    "stock Pyro5 proxy, arrays as bytes, msgpack": ("bytes", "msgpack"),
}


def proxy_for(url: str) -> Pyro5.api.Proxy:
    address = parse(url)
    proxy = Pyro5.api.Proxy(f"PYRO:farm@{address}")
    proxy._pyroHandshake = address.token
    return proxy


@contextlib.contextmanager
def stock(env_id: str, url: str, arrays: str = "lists", serializer: str = "serpent") -> Iterator[Runner]:
    with proxy_for(url) as proxy:
        proxy._pyroSerializer = serializer
        lease = proxy.acquire(env_id)
        proxy.reset(lease, seed=0, arrays=arrays)
        drawn = contestants.actions(gymnasium.make(env_id).action_space)

        def step() -> None:
            seen, _, *ended, _ = proxy.step(lease, np.asarray(next(drawn)).tolist(), arrays=arrays)
            if arrays == "bytes":
                np.frombuffer(serpent.tobytes(seen["data"]), seen["dtype"]).reshape(seen["shape"])
            if any(ended):
                proxy.reset(lease, arrays=arrays)

        yield timed(step)
        proxy.release(lease)


def run(bench: Bench) -> None:
    with farm.local() as local:
        for name, target in (("CartPole", 2), ("HalfCheetah", 1.5), ("Pong", 1)):
            env_id = contestants.NAMES[name]
            proxies = PROXIES_FOR_IMAGES if name == "Pong" else {"stock Pyro5 proxy": ()}
            rates = bench.race({
                "stream": contestants.single(partial(farm_client.make, env_id, local.address)),
                ASYNC: contestants.gymnasium_vector(env_id, 1, "async"),
                "in process": contestants.single(partial(gymnasium.make, env_id)),
                **{label: stock(env_id, local.address, *how) for label, how in proxies.items()},
            })  # fmt: skip
            bench.ratio(f"One {name}", rates, "stream", ASYNC, target)
            bench.ratio(f"One {name}", rates, "stream", "in process")
            for label, how in proxies.items():
                bench.ratio(f"One {name}, {label}", rates, label, ASYNC, 0.2 if how else None)
        pong = partial(farm_client.make, contestants.NAMES["Pong"], local.address)
        rates = bench.race({
            "auto": contestants.single(pong),
            "`compress=False`": contestants.single(partial(pong, compress=False)),
        })  # fmt: skip
        bench.ratio("One Pong on loopback", rates, *rates)
    measure_idle(bench)


def measure_idle(bench: Bench) -> None:
    with farm.local() as local, proxy_for(local.address) as proxy:
        # After a factory's env, a fresh worker is started ahead of need.
        farm_client.make(contestants.Sleeper, local.address).close()
        time.sleep(3)
        (spare,) = proxy.status()["workers"]
        bench.figure("Resident memory of an idle worker, before its env", spare["memory"] / 2**20, "MiB", 60)

        times = []
        for _ in range(101):
            start = time.perf_counter()
            with farm_client.make("CartPole-v1", local.address):
                times.append(time.perf_counter() - start)
        bench.figure("Warm `make` of CartPole, median", statistics.median(times) * 1e3, "ms", 10)

        with farm_client.make_vec("CartPole-v1", 4, local.address, envs_per_worker=1) as envs:
            envs.reset()
            time.sleep(2)
            processes = psutil.Process().children(recursive=True)
            before = sum(map(cpu_seconds, processes))
            time.sleep(10)
            share = (sum(map(cpu_seconds, processes)) - before) / 10
        bench.figure("CPU of an idle farm with 4 held workers", share * 100, "% of a core", 1)


def cpu_seconds(process: psutil.Process) -> float:
    """From the scheduler's count, since clock ticks are too coarse for this."""
    total = 0
    for thread in process.threads():
        with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:
            total += int(file.read().split()[0])
    return total / 1e9
