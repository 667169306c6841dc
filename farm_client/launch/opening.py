"""Acquires workers and builds envs on them: all of them, or none."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from farm_client.core.options import Options
from farm_client.farms.fleet import LACKING, Fleet
from farm_client.launch import progress
from farm_client.lease import Lease
from farm_client.protocol.messages import Build, Description, Op
from farm_client.protocol.spaces import CustomSpace, custom_spaces
from farm_client.recovery import Group
from farm_client.stream import Crashed, Stream
from farm_client.support.parallel import in_parallel

T = TypeVar("T")


def open_leases(
    fleet: Fleet, env: str | None, builds: Sequence[Build], options: Options, sizes: Sequence[int] = ()
) -> list[tuple[Lease, Description]]:
    """One lease for each build, started in parallel. For a vector, `sizes` counts the envs of each."""
    options = dataclasses.replace(options, journal_bytes=max(options.journal_bytes // len(builds), 1))

    def acquire(timeout: float) -> list[Group]:
        granted = fleet.acquire(env, len(builds), timeout)
        firsts = itertools.accumulate(sizes, initial=0) if sizes else [None]
        return [
            Group(fleet, Stream(fleet, farm, grant, options), build, options, first)
            for (farm, grant), build, first in zip(granted, builds, firsts, strict=False)
        ]

    opened = _with_workers(acquire, Group.start, options.acquire_timeout, show_progress=bool(sizes))
    return [(_bind(Lease(group), description), description) for group, description in opened]


def is_known(fleet: Fleet, env: str | None, options: Options) -> bool:
    """Whether the env of this id may share a process on every farm that has it. It warms workers up, too."""

    def acquire(timeout: float) -> list[Group]:
        return [
            Group(fleet, Stream(fleet, farm, grant, options), Build([]), options, None)
            for farm, grant in fleet.sample(env, timeout)
        ]

    def prepare(group: Group) -> bool:
        stream = group.stream
        seconds = stream.start_timeout + stream.grant.call_timeout
        return group.checked(stream.call(Op.PREPARE, stream.grant.env, seconds=seconds)) == [True]

    groups, known = zip(*_with_workers(acquire, prepare, options.acquire_timeout), strict=True)
    in_parallel(Group.close, groups)
    return all(known)


def attach_lease(fleet: Fleet, lease_id: str, options: Options) -> tuple[Lease, Description]:
    farm, grant = fleet.find(lease_id, options.acquire_timeout)
    group = Group(fleet, Stream(fleet, farm, grant, options), Build([]), options, None)
    try:
        if grant.crash:
            raise Crashed(grant.crash)
        description = group.describe(group.stream.call(Op.DESCRIBE))
    except Crashed as crashed:
        raise crashed.to_error(group.where()) from None
    group.build = Build(description.recipes)
    return _bind(Lease(group), description), description


class _TryElsewhere(Exception):
    """One farm is at fault, and the fleet has others."""


def _with_workers(
    acquire: Callable[[float], list[Group]],
    start: Callable[[Group], T],
    timeout: float,
    *,
    show_progress: bool = False,
) -> list[tuple[Group, T]]:
    deadline = time.monotonic() + timeout

    def run(group: Group) -> T:
        fleet, farm = group.fleet, group.stream.farm
        try:
            return start(group)
        except Crashed as crashed:
            if farm.down_since and fleet.alone() is not farm and time.monotonic() < deadline:
                raise _TryElsewhere from None
            raise crashed.to_error(group.where()) from None
        except LACKING as error:
            if fleet.pass_over(farm, error):
                raise _TryElsewhere from None
            raise

    while True:
        groups = acquire(max(deadline - time.monotonic(), 0))
        try:
            with progress.starting(len(groups), show=show_progress) as report:
                results: list[Any] = in_parallel(run, groups, report, fail_fast=True)
            return list(zip(groups, results, strict=True))
        except BaseException as error:
            in_parallel(functools.partial(Group.close, in_use=len(groups) > 1), groups)
            if not isinstance(error, _TryElsewhere):
                raise


def _bind(lease: Lease, description: Description) -> Lease:
    """Lets the real custom spaces answer for their stand-ins."""
    for number, space in enumerate(custom_spaces(description.observation_space, description.action_space)):
        if isinstance(space, CustomSpace):
            space.ask = functools.partial(_ask_space, lease, number)
    return lease


def _ask_space(lease: Lease, number: int, method: str, *args: Any) -> Any:
    return lease.call(Op.SPACE, number, method, args)[0]
