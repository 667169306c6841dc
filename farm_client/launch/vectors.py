"""From the arguments of `make_vec` to a plan: what each worker is to build."""

import itertools
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import AutoresetMode

from farm_client.core.lease import Lease
from farm_client.core.options import Options
from farm_client.farms.fleet import Fleet
from farm_client.launch import packing, recipes
from farm_client.launch.recipes import EnvLike, WithApi, WrapperLike
from farm_client.protocol.messages import SPACES, Build


@dataclass(frozen=True)
class Wanted:
    """The arguments of `make_vec`, checked. The lists have an item for each env."""

    envs: list[EnvLike]
    wrappers: list[list[WrapperLike]]
    own_kwargs: list[dict[str, Any] | None]
    kwargs: dict[str, Any]
    batch_size: int
    envs_per_worker: int | None
    mode: AutoresetMode

    def written(self) -> Iterator[bytes]:
        known: dict[tuple[int, ...], bytes] = {}  # envs that are alike are pickled once
        for env, wrappers, own in zip(self.envs, self.wrappers, self.own_kwargs, strict=True):
            key = id(recipes.source(env)), id(own), *map(id, wrappers)
            if key not in known:
                known[key] = recipes.write(env, wrappers, self.kwargs | (own or {}))
            yield known[key]


Plan = tuple[list[Build], list[int]]  # for each worker: what to build, and how many envs that is


def check_spaces(leases: Sequence[Lease]) -> None:
    for lease, name in itertools.product(leases[1:], SPACES):
        if (own := getattr(lease.description, name)) != (first := getattr(leases[0].description, name)):
            raise RuntimeError(
                f"Env {lease.first} has the {name} {own}, but env 0 has {first}. "
                "All envs of a vector need the same spaces."
            )


def packed(fleet: Fleet, wanted: Wanted, options: Options) -> Plan:
    batch_size, per_worker, mode = wanted.batch_size, wanted.envs_per_worker, wanted.mode
    count = len(wanted.envs)
    written = iter(list(wanted.written()))  # what cannot travel fails before anything is acquired
    may_pack = per_worker is None and packing.may_pack(fleet, wanted.envs, wanted.wrappers, options)
    workers = packing.packed_workers(fleet, count, batch_size, options) if may_pack else count
    sizes = packing.sizes(count, per_worker, workers)
    packing.check(count, sizes[0])
    track = options.on_crash == "replay"
    builds = [Build(list(itertools.islice(written, n)), autoreset=mode.value, track=track) for n in sizes]
    return builds, sizes


def native(fleet: Fleet, wanted: Wanted, options: Options) -> Plan:
    batch_size, per_worker, mode = wanted.batch_size, wanted.envs_per_worker, wanted.mode
    count, env, kwargs = len(wanted.envs), wanted.envs[0], (wanted.own_kwargs[0] or {}) | wanted.kwargs
    cores, _ = fleet.free(options.acquire_timeout)
    if batch_size < count and per_worker is None:
        share = max(1, min(batch_size, count // cores))
        per_worker = next(n for n in range(share, 0, -1) if not (batch_size % n or count % n))
    sizes = packing.sizes(count, per_worker, cores)
    if batch_size < count and (batch_size % sizes[0] or count % sizes[0]):
        raise ValueError("With native=True, envs_per_worker must divide both num_envs and batch_size.")
    seed = kwargs.pop("seed", None)
    seed = secrets.randbelow(1 << 30) if seed is None else seed
    builds = []
    for size, first in zip(sizes, itertools.accumulate(sizes, initial=0), strict=False):
        own = {"num_envs": size, "seed": seed + first, "first": first}
        if mode is not AutoresetMode.NEXT_STEP:
            own["autoreset_mode"] = mode.value
        builds.append(
            Build(
                [recipes.write(WithApi("native", env), (), kwargs | own)], track=options.on_crash == "replay"
            )
        )
    return builds, sizes
