"""Acquires workers and starts leases on them. A failure or a cancellation gives all of them back."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from time import monotonic

from farm_client.aio.control import Control
from farm_client.aio.driver import Driver
from farm_client.aio.room import give_all_back
from farm_client.building import opening
from farm_client.core import recovery
from farm_client.core.journal import Saved
from farm_client.core.lease import Lease
from farm_client.core.options import Options
from farm_client.farms import snapshots
from farm_client.farms.fleet import Fleet, Granted
from farm_client.protocol.errors import FarmFull, FarmUnavailable, SnapshotLost
from farm_client.protocol.messages import Build, parse
from farm_client.single import Plan


async def open_env(
    fleet: Fleet, env: str | None, make_plan: Callable[[], Plan], seconds: float
) -> tuple[Driver, Plan]:
    """The plan reads files and pickles, so it is made in a thread, and only when the task's turn comes."""
    control, planned = Control(fleet), functools.cache(make_plan)

    def ask(seconds: float) -> list[Granted]:
        control.fleet.carry(planned().fleet.code)
        return control.fleet.acquire(env, 1, seconds)

    while True:
        (granted,) = await control.room.for_new_env(ask, seconds)
        plan, deadline = planned(), monotonic() + seconds
        driver = Driver(lease := Lease(*granted, plan.build, plan.options), control)
        try:
            async with closed_on_error([driver]):
                await driver.start(recovery.start(lease))
                driver.issue_warnings()
            return driver, plan
        except opening.START_FAILURES as error:
            judge = functools.partial(opening.failure_to_start, control.fleet, lease, error, deadline)
            if failure := await control.run(opening.failure_to_start, judge):
                raise failure from failure.__cause__
        seconds = max(deadline - monotonic(), 0)


async def open_copies(control: Control, saved: Saved, options: Options, count: int) -> list[Driver]:
    fleet = control.fleet

    def ask(seconds: float) -> list[Granted]:
        if saved.workers:
            return snapshots.lease(fleet, saved.env, [saved.workers[0][0]] * count, seconds)
        return fleet.acquire(saved.env, count, seconds)

    try:  # if there is room, nobody need give way
        granted = await control.run(open_copies, lambda: ask(0), give_all_back)
    except (FarmFull, FarmUnavailable, SnapshotLost) as error:
        if isinstance(error, SnapshotLost) and fleet.has_one_queue:  # in a fleet, its farm may be restarting
            raise
        # Among several farms a new env takes only the room that no queue wants.
        overtake = fleet.has_one_queue or not saved.workers
        granted = await control.room.for_copies(ask, options.acquire_timeout, overtake=overtake)
    drivers = [Driver(Lease(*one, parse(saved.build, Build), options), control) for one in granted]
    async with closed_on_error(drivers):
        await asyncio.gather(*(one.start(recovery.resume(one.lease, saved)) for one in drivers))
        for driver in drivers:
            driver.issue_warnings()
    return drivers


@contextlib.asynccontextmanager
async def closed_on_error(drivers: Sequence[Driver]) -> AsyncIterator[None]:
    try:
        yield
    except (Exception, asyncio.CancelledError):
        if drivers:
            await asyncio.wait([driver.begin_closing() for driver in drivers])
        raise
