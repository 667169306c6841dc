"""What a longer round trip costs, in lockstep and first-ready. A relay on loopback adds it."""

import contextlib
import multiprocessing
import queue
import socket
import statistics
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench, Contestant, Runner
from farm_client.farms.address import parse

ADDED_MS = (1, 20)
BASE = "the relay adding nothing"


def _pump(source: socket.socket, sink: socket.socket, delay: Any) -> None:
    """Reading never waits for writing, so any amount can be under way, as on a long cable."""
    under_way: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()

    def deliver() -> None:
        with contextlib.suppress(OSError):
            while True:
                due, data = under_way.get()
                if (left := due - time.monotonic()) > 0:
                    time.sleep(left)
                if not data:
                    return sink.shutdown(socket.SHUT_WR)
                sink.sendall(data)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=deliver, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            under_way.put((time.monotonic() + delay.value, data))
    under_way.put((time.monotonic() + delay.value, b""))


def _relay(server: socket.socket, port: int, delay: Any) -> None:
    while True:
        ends = server.accept()[0], socket.create_connection(("127.0.0.1", port))
        for source, sink in (ends, ends[::-1]):
            threading.Thread(target=_pump, args=(source, sink, delay), daemon=True).start()


@contextlib.contextmanager
def relay(address: str) -> Iterator[tuple[str, Any]]:
    """Its address, and the seconds that it adds each way. In our process it would slow the client."""
    context = multiprocessing.get_context("spawn")
    port, delay = parse(address).port, context.RawValue("d", 0)
    with socket.create_server(("127.0.0.1", 0)) as server:
        process = context.Process(target=_relay, args=(server, port, delay), daemon=True)
        process.start()
        try:
            yield address.replace(f":{port}", f":{server.getsockname()[1]}"), delay
        finally:
            process.kill()
            process.join()


def delayed(runner: Runner, delay: Any, milliseconds: float) -> Contestant:
    """For a runner whose farm is behind the relay."""

    def run(seconds: float) -> float:
        delay.value = milliseconds / 2000
        return runner(seconds)

    return contextlib.nullcontext(run)


def _race(bench: Bench, runner: Runner, delay: Any) -> dict[str, list[float]]:
    added = {BASE: 0} | {f"{ms} ms": ms for ms in ADDED_MS}
    racers = {name: delayed(runner, delay, ms) for name, ms in added.items()}
    return bench.race(racers, 0.6 * bench.seconds)


def run(bench: Bench) -> None:
    with farm.local(workers=8, reuse=True) as local, relay(local.address) as (address, delay):
        with contestants.single(partial(farm_client.make, "CartPole-v1", address)) as runner:
            rates = _race(Bench(3, bench.seconds / 2), runner, delay)
        for ms in ADDED_MS:
            added = statistics.median(
                1e3 / a - 1e3 / b for a, b in zip(rates[f"{ms} ms"], rates[BASE], strict=True)
            )
            bench.figure(f"The relay set to {ms} ms: what it adds to one CartPole step", added, "ms")

        # Humanoid has more workers than cores: first-ready, some compute while others' replies travel.
        works = {
            "8 envs that sleep 10 ms": (partial(contestants.Sleeper, 0.01), 8, 1),
            "Humanoid x64 on 8 workers": ("Humanoid-v5", 64, 8),
        }
        for work, (env, count, packed) in works.items():
            make = partial(farm_client.make_vec, env, count, address, envs_per_worker=packed)
            ways = {
                "lockstep": contestants.lockstep(make),
                f"first-ready {count // 4}": contestants.first_ready(partial(make, batch_size=count // 4)),
            }
            for way, contestant in ways.items():
                with contestant as runner:
                    rates = _race(bench, runner, delay)
                for ms in ADDED_MS:
                    bench.ratio(f"{work}, {way}, {ms} ms more round trip", rates, f"{ms} ms", BASE)
