"""Acquires workers and builds envs on them: all of them, or none."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from farm_client.core import asking, recovery
from farm_client.core.connecting import Crashed
from farm_client.core.effects import LACKING, Procedure
from farm_client.core.lease import Lease, differing
from farm_client.core.options import Options
from farm_client.farms import control, output
from farm_client.farms.farm import Farm
from farm_client.farms.fleet import Fleet, Need
from farm_client.protocol.messages import Build, Op, Recipe, parse
from farm_client.protocol.spaces import CustomSpace, custom_spaces
from farm_client.protocol.values import encode, loads
from farm_client.support import progress
from farm_client.support.parallel import in_parallel
from farm_client.transport import watchdog
from farm_client.transport.driver import Driver
from farm_client.transport.procedures import Runner

START_FAILURES = (Crashed, *LACKING)


class FleetDriver(Driver):
    def __init__(self, fleet: Fleet, leases: Sequence[Lease]) -> None:
        super().__init__(leases, functools.partial(control.perform, fleet))
        self.fleet = fleet
        for lease in leases:  # each passes over the farms that lack its own envs
            need = Need(lease.grant.env, frozenset(lease.build.recipes))
            self.runners[lease] = Runner(lease, functools.partial(control.perform, fleet, need=need))

    def close(self) -> None:
        super().close()
        output.finish(self.leases)


def open_leases(
    fleet: Fleet, env: str | None, builds: Sequence[Build], options: Options, sizes: Sequence[int] = ()
) -> FleetDriver:
    """One lease for each build, started in parallel. For a vector, `sizes` counts the envs of each."""
    options = dataclasses.replace(options, journal_bytes=max(options.journal_bytes // len(builds), 1))
    names = {
        first: _name(first, env) for first in {build.recipes[0] for build in builds} - {builds[0].recipes[0]}
    }
    needs = [Need(names.get(build.recipes[0], env), frozenset(build.recipes)) for build in builds]

    def acquire(timeout: float) -> list[Lease]:
        firsts = itertools.accumulate(sizes, initial=0) if sizes else [None]
        each = zip(fleet.place(needs, timeout), builds, firsts, strict=False)
        return [Lease(farm, grant, build, options, first) for (farm, grant), build, first in each]

    driver, _ = _with_workers(fleet, needs, acquire, recovery.start, options, show_progress=bool(sizes))
    return started(driver)


def _name(recipe: bytes, first: str | None) -> str | None:
    """What the daemon is to call this env, in a vector whose first env it calls `first`."""
    if (read := parse(loads(recipe), Recipe)).factory is None:
        return read.env
    return first if first and first.startswith("<") else "<factory>"


def started(driver: FleetDriver) -> FleetDriver:
    """Once its envs have been built."""
    first = driver.leases[0]
    with closed_on_error(driver):  # a warning may be an error
        bind_spaces(driver)
        for lease in driver.leases:
            if names := differing(first.modules, lease.modules):
                lease.warn_once(f"runs another version of {names} than env 0. Send it with py_modules.")
        if first.options.forward_output:
            output.forward(driver.leases)
        watchdog.watch(driver)
        driver.issue_warnings()
    return driver


def is_known(fleet: Fleet, env: str | None, options: Options) -> bool:
    """Whether the env of this id may share a process on every farm that has it. It warms workers up, too."""

    def acquire(timeout: float) -> list[Lease]:
        return [Lease(farm, grant, Build([]), options) for farm, grant in fleet.sample(env, timeout)]

    driver, known = _with_workers(fleet, [Need(env)], acquire, recovery.prepare, options)
    driver.close()
    return all(known)


def attach_lease(fleet: Fleet, lease_id: str, options: Options) -> FleetDriver:
    lease = Lease(*fleet.find(lease_id, options.acquire_timeout), Build([]), options)
    driver = FleetDriver(fleet, [lease])
    try:
        driver.runners[lease].run(recovery.attach(lease))
    except Crashed as crashed:
        raise crashed.to_error(lease.where()) from None
    return started(driver)


@contextlib.contextmanager
def closed_on_error(env: Any) -> Iterator[None]:
    try:
        yield
    except BaseException:
        env.close()
        raise


def bind_spaces(driver: Driver) -> None:
    """Lets the first env's real custom spaces answer for their stand-ins."""
    description = driver.leases[0].description
    for number, space in enumerate(custom_spaces(description.observation_space, description.action_space)):
        if isinstance(space, CustomSpace):
            space.bind(functools.partial(_ask_space, driver, number))


def _ask_space(driver: Driver, number: int, method: str, *args: Any) -> Any:
    return driver.results(driver.start(Op.SPACE, encode((number, method, args), "arguments")))[0]


def failure_to_start(
    fleet: Fleet, lease: Lease, error: Exception, deadline: float, need: Need | None = None
) -> Exception | None:
    """What to raise for one of `START_FAILURES`, or None if another farm is to be tried."""
    farm = lease.streams[0].farm
    if not isinstance(error, Crashed):
        return None if fleet.pass_over(farm, error, need) else error
    if farm.down_since and fleet.alone() is not farm and time.monotonic() < deadline:
        return None
    return error.to_error(lease.where())


class _TryElsewhere(Exception):
    """One farm is at fault, and the fleet has others."""


def _with_workers(
    fleet: Fleet,
    needs: Sequence[Need],
    acquire: Callable[[float], list[Lease]],
    procedure: Callable[[Lease], Procedure[Any]],
    options: Options,
    show_progress: bool = False,
) -> tuple[FleetDriver, list[Any]]:
    """`needs` has one for each lease, or one for all."""
    deadline, alike = time.monotonic() + options.acquire_timeout, len(set(needs)) == 1
    wanted: dict[Lease, Need] = {}

    def run(driver: Driver, lease: Lease) -> Any:
        try:
            return driver.runners[lease].run(procedure(lease))
        except START_FAILURES as error:
            if failure := failure_to_start(fleet, lease, error, deadline, wanted[lease]):
                raise failure from failure.__cause__
            if alike:
                raise _TryElsewhere from None
            return _TryElsewhere  # the others go on, so that one try tells where each of them cannot be

    while True:
        driver = FleetDriver(fleet, leases := acquire(max(deadline - time.monotonic(), 0)))
        wanted.update(zip(leases, itertools.cycle(needs)))
        start = functools.partial(run, driver)
        with (
            contextlib.suppress(_TryElsewhere),
            closed_on_error(driver),
            progress.starting(len(leases), show=show_progress) as report,
        ):
            if _TryElsewhere in (results := in_parallel(start, leases, report, fail_fast=True)):
                raise _TryElsewhere
            _keep_to_one_version(fleet, leases, wanted)
            return driver, results


def _keep_to_one_version(fleet: Fleet, leases: Sequence[Lease], needs: dict[Lease, Need]) -> None:
    """Of the versions of a simulator that the farms have, the one with the most room is kept."""
    kinds = {(lease.streams[0].farm, *lease.build.versions.items()): lease.build.versions for lease in leases}

    def room(kind: tuple[Any, ...]) -> int:
        agreeing = {other[0] for other in kinds if not asking.clashes(kinds[other], kinds[kind])}
        return sum(farm.room for farm in agreeing if isinstance(farm, Farm))

    kept: dict[str, str] = {}
    for kind in sorted(kinds, key=room, reverse=True):
        if not asking.clashes(kinds[kind], kept):
            kept |= kinds[kind]
    others = [
        (lease, error) for lease in leases if (error := asking.refusal(lease, lease.build.versions, kept))
    ]
    for lease, error in others:
        if not fleet.pass_over(lease.streams[0].farm, error, needs[lease]):
            raise error
    if others:
        raise _TryElsewhere
