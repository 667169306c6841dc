"""From the arguments of `make_vec` to a plan: which envs share a worker, and what each is to build."""

import itertools
import math
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import AutoresetMode

from farm_client.building import recipes
from farm_client.building.recipes import EnvLike, WithApi, WrapperLike
from farm_client.core import acquiring, starting
from farm_client.core.fleet import Fleet, Need
from farm_client.core.lease import Lease
from farm_client.core.options import Options, positive
from farm_client.protocol import limits
from farm_client.protocol.messages import SPACES, Build
from farm_client.protocol.names import KNOWN_WRAPPERS
from farm_client.transport.procedures import run


def count_envs(name: str, count: int | None, *given: Any) -> int:
    """`count`, or else the length of the first list among `given`."""
    if count is None:
        count = next((len(one) for one in given if isinstance(one, list | tuple)), 1)
    count = positive(name, count)
    check(count, 1)
    return count


def per_env(name: str, value: Any, count: int) -> list[Any]:
    """A list gives each env its own value, and anything else is for all."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} lists {len(value)} items for {count} envs. Give one for each env.")
    return list(value)


def per_env_wrappers(wrappers: Any, count: int, outer: Sequence[WrapperLike] = ()) -> list[list[WrapperLike]]:
    """A list of lists gives each env its own wrappers. The `outer` ones go around them all."""
    wrappers = recipes.as_list(wrappers)
    if wrappers and all(isinstance(item, list | tuple) for item in wrappers):
        return [[*item, *outer] for item in per_env("wrappers", wrappers, count)]
    return [[*wrappers, *outer]] * count


def may_pack(
    fleet: Fleet, envs: Sequence[EnvLike], wrappers: Sequence[Sequence[WrapperLike]], options: Options
) -> bool:
    """Only envs that are known to keep no global state share a process unasked."""
    if len(envs) == 1 or any(callable(recipes.source(env)) for env in envs):
        return False
    distinct = {id(wrapper): wrapper for own in wrappers for wrapper in own}.values()
    if not all(recipes.name_of(wrapper).startswith(KNOWN_WRAPPERS) for wrapper in distinct):
        return False
    names = dict.fromkeys(map(recipes.label, envs))
    known = all(run(starting.may_share_a_process(fleet, name, options)) for name in names)
    return known and len({frozenset(fleet.lacking(Need(name))) for name in names}) == 1  # on the same farms


def _sizes(count: int, envs_per_worker: int | None, workers: int) -> list[int]:
    """How many envs each worker gets: `envs_per_worker`, or else an even share among `workers`."""
    if envs_per_worker is not None:
        full, rest = divmod(count, positive("envs_per_worker", envs_per_worker))
        return [int(envs_per_worker)] * full + [rest] * bool(rest)
    workers = min(count, workers)
    share, rest = divmod(count, workers)
    return [share + 1] * rest + [share] * (workers - rest)


def packed_workers(fleet: Fleet, count: int, batch_size: int, options: Options) -> int:
    """About one a core; with first-ready stepping, enough for no worker to outgrow a batch."""
    cores, room = run(acquiring.free_workers(fleet, options.acquire_timeout))
    return max(cores, min(math.ceil(count / batch_size), room))


def check(count: int, largest: int) -> None:
    limits.check("The number of envs", count, limits.ENVS, "Use several vector envs.")
    limits.check("The number of envs in a worker", largest, limits.ENVS_PER_WORKER, "Use more workers.")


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
    packs = per_worker is None and may_pack(fleet, wanted.envs, wanted.wrappers, options)
    workers = packed_workers(fleet, count, batch_size, options) if packs else count
    sizes = _sizes(count, per_worker, workers)
    check(count, sizes[0])
    track = options.replays
    builds = [Build(list(itertools.islice(written, n)), autoreset=mode.value, track=track) for n in sizes]
    return builds, sizes


def native(fleet: Fleet, wanted: Wanted, options: Options) -> Plan:
    batch_size, per_worker, mode = wanted.batch_size, wanted.envs_per_worker, wanted.mode
    count, env, kwargs = len(wanted.envs), wanted.envs[0], (wanted.own_kwargs[0] or {}) | wanted.kwargs
    cores, _ = run(acquiring.free_workers(fleet, options.acquire_timeout))
    if batch_size < count and per_worker is None:
        share = max(1, min(batch_size, count // cores))
        per_worker = next(n for n in range(share, 0, -1) if not (batch_size % n or count % n))
    sizes = _sizes(count, per_worker, cores)
    if batch_size < count and (batch_size % sizes[0] or count % sizes[0]):
        raise ValueError("With native=True, envs_per_worker must divide both num_envs and batch_size.")
    seed = kwargs.pop("seed", None)
    seed = secrets.randbelow(1 << 30) if seed is None else seed
    builds = []
    for size, first in zip(sizes, itertools.accumulate(sizes, initial=0), strict=False):
        own = {"num_envs": size, "seed": seed + first, "first": first}
        if mode is not AutoresetMode.NEXT_STEP:
            own["autoreset_mode"] = mode.value
        recipe = recipes.write(WithApi("native", env), (), kwargs | own)
        builds.append(Build([recipe], track=options.replays))
    return builds, sizes
