"""`make_vec`: from its arguments to workers that host the envs."""

from __future__ import annotations

import contextlib
import itertools
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import AutoresetMode

from farm_client.core.options import JOURNAL_BYTES, OnCrash, Options, positive
from farm_client.farms.address import Addresses
from farm_client.farms.fleet import Fleet
from farm_client.launch import packing
from farm_client.launch import recipes as recipe
from farm_client.launch.opening import open_leases
from farm_client.launch.recipes import EnvLike, WrapperLike
from farm_client.lease import Lease
from farm_client.protocol.compression import Compress
from farm_client.protocol.messages import Build, Description
from farm_client.shards.shard import NativeShard, Shard
from farm_client.support.parallel import in_parallel
from farm_client.vector import RemoteVectorEnv


def make_vec(
    env: EnvLike | Sequence[EnvLike] = None,
    num_envs: int | None = None,
    address: Addresses = None,
    *,
    envs_per_worker: int | None = None,
    batch_size: int | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    native: bool = False,
    token: str | None = None,
    wrappers: Sequence[Any] = (),
    call_timeout: float | None = None,
    acquire_timeout: float = 60,
    on_crash: OnCrash = "raise",
    compress: Compress = "auto",
    journal_bytes: int = JOURNAL_BYTES,
    env_kwargs: dict[str, Any] | Sequence[dict[str, Any] | None] | None = None,
    **kwargs: Any,
) -> RemoteVectorEnv:
    """Acquires `num_envs` envs, all or none, as one vector env.

    `env`, `env_kwargs` and `wrappers` may each be a list with an item for every env (for `wrappers`,
    a list of lists). The other arguments are as for `make`; docs/vector.md has the rest.
    """
    options = Options(call_timeout, acquire_timeout, on_crash, compress, journal_bytes)
    mode = AutoresetMode(autoreset_mode)
    count = packing.count_envs("num_envs", num_envs, env, env_kwargs)
    batch_size = count if batch_size is None else positive("batch_size", batch_size)
    if batch_size > count:
        raise ValueError(f"batch_size is {batch_size}, but there are only {count} envs.")
    fleet = Fleet(address, token)

    if native:
        if wrappers or isinstance(env, list | tuple) or isinstance(env_kwargs, list | tuple):
            raise ValueError("native=True takes one env with one set of kwargs, and no wrappers.")
        sizes = _native_sizes(fleet, count, batch_size, envs_per_worker, options)
        builds = _native_builds(env, sizes, (env_kwargs or {}) | kwargs, mode)  # type: ignore[arg-type,operator]
        shards, description = _open(fleet, env, builds, sizes, options, NativeShard)  # type: ignore[arg-type]
    else:
        members = Members(
            packing.per_env("env", env, count),
            packing.per_env_wrappers(wrappers, count),
            packing.per_env("env_kwargs", env_kwargs, count),
            kwargs,
        )
        shards, description = open_shards(fleet, members, options, mode, batch_size, envs_per_worker)
    with closed_on_error(shards):
        return RemoteVectorEnv(shards, description, mode, batch_size)


@dataclass(frozen=True)
class Members:
    """What the envs of a vector are made of. The lists have an item for each env."""

    envs: list[EnvLike]
    wrappers: list[list[WrapperLike]]
    own_kwargs: list[dict[str, Any] | None]
    kwargs: dict[str, Any]
    api: str = "gymnasium"

    def recipes(self) -> Iterator[bytes]:
        written: dict[tuple[int, ...], bytes] = {}  # envs that are alike are pickled once
        for env, wrappers, own in zip(self.envs, self.wrappers, self.own_kwargs, strict=True):
            key = id(env), id(wrappers), id(own)
            if key not in written:
                written[key] = recipe.write(env, wrappers, self.kwargs | (own or {}), self.api)
            yield written[key]


def open_shards(
    fleet: Fleet,
    members: Members,
    options: Options,
    mode: AutoresetMode,
    batch_size: int,
    envs_per_worker: int | None,
) -> tuple[list[Shard], Description]:
    """Spreads the envs over workers and builds them. The description is the first env's."""
    count = len(members.envs)
    recipes = iter(list(members.recipes()))  # what cannot travel fails before anything is acquired
    packed = envs_per_worker is None and packing.may_pack(fleet, members.envs, members.wrappers, options)
    workers = packing.packed_workers(fleet, count, batch_size, options) if packed else count
    sizes = packing.sizes(count, envs_per_worker, workers)
    packing.check(count, sizes[0])
    track = options.on_crash == "replay"
    builds = [Build(list(itertools.islice(recipes, n)), autoreset=mode.value, track=track) for n in sizes]
    return _open(fleet, members.envs[0], builds, sizes, options, Shard)


@contextlib.contextmanager
def closed_on_error(shards: list[Shard]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        in_parallel(Lease.close, [shard.lease for shard in shards])
        raise


def _open(
    fleet: Fleet, env: EnvLike, builds: list[Build], sizes: list[int], options: Options, kind: type[Shard]
) -> tuple[list[Shard], Description]:
    opened = open_leases(fleet, recipe.label(env), builds, options, sizes)
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    shards = [kind(lease, *edge) for (lease, _), edge in zip(opened, edges, strict=True)]
    with closed_on_error(shards):
        _check_spaces(shards, [description for _, description in opened])
    return shards, opened[0][1]


def _native_sizes(
    fleet: Fleet, count: int, batch_size: int, envs_per_worker: int | None, options: Options
) -> list[int]:
    cores, _ = fleet.free(options.acquire_timeout)
    if batch_size < count and envs_per_worker is None:
        share = max(1, min(batch_size, count // cores))
        envs_per_worker = next(n for n in range(share, 0, -1) if not (batch_size % n or count % n))
    sizes = packing.sizes(count, envs_per_worker, cores)
    if batch_size < count and (batch_size % sizes[0] or count % sizes[0]):
        raise ValueError("With native=True, envs_per_worker must divide both num_envs and batch_size.")
    return sizes


def _native_builds(
    env: EnvLike, sizes: list[int], kwargs: dict[str, Any], mode: AutoresetMode
) -> list[Build]:
    seed = kwargs.pop("seed", None)
    seed = secrets.randbelow(1 << 30) if seed is None else seed
    builds = []
    for size, first in zip(sizes, itertools.accumulate(sizes, initial=0), strict=False):
        own = {"num_envs": size, "seed": seed + first, "first": first}
        if mode is not AutoresetMode.NEXT_STEP:
            own["autoreset_mode"] = mode.value
        builds.append(Build([recipe.write(env, (), kwargs | own, "native")]))
    return builds


def _check_spaces(shards: list[Shard], descriptions: list[Description]) -> None:
    for shard, description in zip(shards[1:], descriptions[1:], strict=True):
        for name in ("observation_space", "action_space"):
            first, own = getattr(descriptions[0], name), getattr(description, name)
            if own != first:
                raise RuntimeError(
                    f"Env {shard.span.start} has the {name} {own}, but env 0 has {first}. "
                    "All envs of a vector need the same spaces."
                )
