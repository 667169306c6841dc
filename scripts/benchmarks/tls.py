"""What TLS costs: the same work on a farm with it and on one without."""

import contextlib
from collections.abc import Iterator
from functools import partial

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench, Runner, timed

TLS, PLAIN = "TLS", "no TLS"
CARTPOLE, CHEETAH, PONG = (contestants.NAMES[name] for name in ("CartPole", "HalfCheetah", "Pong"))


@contextlib.contextmanager
def leases(address: str) -> Iterator[Runner]:
    yield timed(lambda: farm_client.make(CARTPOLE, address).close())


def one(env_id: str, address: str, **options: bool) -> contextlib.AbstractContextManager[Runner]:
    return contestants.single(partial(farm_client.make, env_id, address, **options))


def many(env_id: str, count: int, address: str) -> contextlib.AbstractContextManager[Runner]:
    return contestants.lockstep(partial(farm_client.make_vec, env_id, count, address))


def run(bench: Bench) -> None:
    works = {
        "One CartPole": partial(one, CARTPOLE),
        "One Pong": partial(one, PONG),
        "One Pong, uncompressed": partial(one, PONG, compress=False),
        "HalfCheetah x16, lockstep": partial(many, CHEETAH, 16),
        "Warm `make` and `close` of CartPole": leases,
    }
    with farm.local(tls=True) as secured, farm.local() as plain:
        for work, contestant in works.items():
            both = {TLS: contestant(secured.address), PLAIN: contestant(plain.address)}
            bench.ratio(work, bench.race(both, bench.seconds * 0.6), TLS, PLAIN)
