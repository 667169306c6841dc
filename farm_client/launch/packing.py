"""Decides which envs of a vector share a worker."""

import math
from collections.abc import Sequence
from typing import Any

from farm_client.core.options import Options, positive
from farm_client.farms.fleet import Fleet, Need
from farm_client.launch import recipes
from farm_client.launch.opening import is_known
from farm_client.launch.recipes import EnvLike, WrapperLike
from farm_client.protocol import limits
from farm_client.protocol.names import KNOWN_WRAPPERS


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
    known = all(is_known(fleet, name, options) for name in names)
    return known and len({frozenset(fleet.lacking(Need(name))) for name in names}) == 1  # on the same farms


def sizes(count: int, envs_per_worker: int | None, workers: int) -> list[int]:
    """How many envs each worker gets: `envs_per_worker`, or else an even share among `workers`."""
    if envs_per_worker is not None:
        full, rest = divmod(count, positive("envs_per_worker", envs_per_worker))
        return [int(envs_per_worker)] * full + [rest] * bool(rest)
    workers = min(count, workers)
    share, rest = divmod(count, workers)
    return [share + 1] * rest + [share] * (workers - rest)


def packed_workers(fleet: Fleet, count: int, batch_size: int, options: Options) -> int:
    """About one a core; with first-ready stepping, enough for no worker to outgrow a batch."""
    cores, room = fleet.free(options.acquire_timeout)
    return max(cores, min(math.ceil(count / batch_size), room))


def check(count: int, largest: int) -> None:
    limits.check("The number of envs", count, limits.ENVS, "Use several vector envs.")
    limits.check("The number of envs in a worker", largest, limits.ENVS_PER_WORKER, "Use more workers.")
