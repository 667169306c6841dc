"""Acquires workers and builds envs on them: all of them, or none."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from farm_client import progress
from farm_client.fleet import Fleet
from farm_client.lease import Lease
from farm_client.options import Options
from farm_client.parallel import in_parallel
from farm_client.protocol.errors import FarmError, LeaseLost, NotAllowed, UnknownEnv
from farm_client.protocol.messages import Build, Description, Grant, Op, parse
from farm_client.protocol.spaces import CustomSpace, custom_spaces
from farm_client.recovery import Group
from farm_client.stream import Crashed, Stream

T = TypeVar("T")


def open_leases(
    fleet: Fleet, env: str | None, builds: Sequence[Build], options: Options, sizes: Sequence[int] = ()
) -> list[tuple[Lease, Description]]:
    """One lease for each build, started in parallel. For a vector, `sizes` counts the envs of each."""
    options = dataclasses.replace(options, journal_bytes=max(options.journal_bytes // len(builds), 1))
    opened = _with_workers(fleet, env, builds, options, Group.start, sizes)
    return [(_bind(Lease(group), description), description) for group, description in opened]


def is_known(fleet: Fleet, env: str | None, options: Options) -> bool:
    """Whether the farm's env of this id may share a process. It also warms a worker up for it."""

    def prepare(group: Group) -> bool:
        stream = group.stream
        seconds = stream.start_timeout + stream.grant.call_timeout
        return group.checked(stream.call(Op.PREPARE, stream.grant.env, seconds=seconds)) == [True]

    ((group, known),) = _with_workers(fleet, env, [Build([])], options, prepare, ())
    group.close()
    return known


def attach_lease(fleet: Fleet, lease_id: str, options: Options) -> tuple[Lease, Description]:
    refusal: FarmError = LeaseLost("The address lists no farm.")
    for farm in fleet.farms():
        try:
            until = fleet.patience(farm, options.acquire_timeout)
            grant = parse(farm.insist("connect", until, id=lease_id), Grant)
        except FarmError as error:
            refusal = error
            continue
        group = Group(fleet, Stream(fleet, farm, grant, options), Build([]), options, None)
        try:
            if grant.crash:
                raise Crashed(grant.crash)
            description = group.describe(group.stream.call(Op.DESCRIBE))
        except Crashed as crashed:
            raise crashed.to_error(group.where()) from None
        group.build = Build(description.recipes)
        return _bind(Lease(group), description), description
    raise refusal


def _with_workers(
    fleet: Fleet,
    env: str | None,
    builds: Sequence[Build],
    options: Options,
    start: Callable[[Group], T],
    sizes: Sequence[int],
) -> list[tuple[Group, T]]:
    deadline = time.monotonic() + options.acquire_timeout
    lacking: list[FarmError] = []

    def run(group: Group) -> T:
        try:
            return start(group)
        except Crashed as crashed:
            raise crashed.to_error(group.where()) from None
        except (UnknownEnv, NotAllowed) as error:
            if fleet.pass_over(group.stream.farm, error):
                lacking.append(error)
            raise

    while True:
        granted = fleet.acquire(env, len(builds), max(deadline - time.monotonic(), 0))
        firsts = itertools.accumulate(sizes, initial=0) if sizes else [None]
        groups = [
            Group(fleet, Stream(fleet, farm, grant, options), build, options, first)
            for (farm, grant), build, first in zip(granted, builds, firsts, strict=False)
        ]
        try:
            with progress.starting(len(groups), show=bool(sizes)) as report:
                results: list[Any] = in_parallel(run, groups, report, fail_fast=True)
            return list(zip(groups, results, strict=True))
        except BaseException as error:
            in_parallel(functools.partial(Group.close, in_use=len(groups) > 1), groups)
            if error not in lacking:
                raise


def _bind(lease: Lease, description: Description) -> Lease:
    """Lets the real custom spaces answer for their stand-ins."""
    for number, space in enumerate(custom_spaces(description.observation_space, description.action_space)):
        if isinstance(space, CustomSpace):
            space.ask = functools.partial(_ask_space, lease, number)
    return lease


def _ask_space(lease: Lease, number: int, method: str, *args: Any) -> Any:
    return lease.call(Op.SPACE, number, method, args)[0]
