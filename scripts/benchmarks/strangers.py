"""Whether silent connections slow a running episode."""

import contextlib
import resource
import socket
from collections.abc import Iterator
from functools import partial

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench, Runner
from farm_client.farms.address import parse
from farm_client.farms.connection import Connection

SILENT = 1000
CROWDED, QUIET = "crowded", "no other connection"


@contextlib.contextmanager
def among_strangers(run: Runner, url: str, count: int) -> Iterator[Runner]:
    address = parse(url)

    def crowded(seconds: float) -> float:
        with contextlib.ExitStack() as stack:  # anew in each round, since the farm soon hangs up on them
            for _ in range(count):
                stack.enter_context(socket.create_connection((address.host, address.port)))
            Connection(address).call("ping", 60)
            rate = run(seconds)
        run(0.2)  # the daemon sees them off before the next contestant starts
        return rate

    yield crowded


def run(bench: Bench) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * SILENT), hard))
    with (
        farm.local() as local,
        contestants.single(partial(farm_client.make, "CartPole-v1", local.address)) as episode,
    ):
        among = partial(among_strangers, episode, local.address)
        rates = bench.race({CROWDED: among(SILENT), QUIET: among(0)})
    bench.ratio(f"One CartPole, after {SILENT:,} silent connections", rates, CROWDED, QUIET, 0.9)
