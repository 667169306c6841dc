"""Starts leases for the tasks of an event loop. Those that use one address share one listing of its farms."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from typing import Any

from farm_client.aio.driver import Driver
from farm_client.aio.procedures import InThread, line, run
from farm_client.core import acquiring, starting
from farm_client.core.effects import FAILURES, Procedure
from farm_client.core.fleet import Fleet, Listing, Need
from farm_client.core.lease import Lease
from farm_client.env_base import Plan

_listings: weakref.WeakValueDictionary[Hashable, Listing] = weakref.WeakValueDictionary()
_making: weakref.WeakKeyDictionary[Listing, set[Fleet]] = weakref.WeakKeyDictionary()  # in `open_env` now


def on_this_loop(listing: Any, code: Any = None) -> Fleet:
    return Fleet(_listings.setdefault((asyncio.get_running_loop(), listing.key), listing), code, sliding=True)


async def open_env(
    fleet: Fleet, env: str | None, make_plan: Callable[[], Plan], seconds: float
) -> tuple[Driver, Plan]:
    """A plan holds pickles and an open archive, so of many tasks only the first makes one before its turn."""
    planned = functools.cache(make_plan)

    def plan() -> Procedure[Plan]:
        made: Plan = yield InThread(Plan, planned)
        fleet.use_code_of(made.fleet)
        return made

    def acquire(seconds: float) -> Procedure[list[Lease]]:
        granted = yield from acquiring.place(fleet, [Need(env)], seconds)
        try:
            made = yield from plan()
        except FAILURES:
            yield from acquiring.give_back(granted)
            raise
        return [Lease(fleet, granted[0], made.build, made.options)]

    making = _making.setdefault(fleet.listing, set())
    try:
        async with line((open_env, fleet.listing), at_once=1):  # so that it keeps its place meanwhile
            if not making:
                await run(plan())
            making.add(fleet)
        leases = await run(starting.start(fleet, [Need(env)], acquire, seconds))
    finally:
        making.discard(fleet)
    return (await drivers_for(leases))[0], planned()


async def drivers_for(leases: Sequence[Lease]) -> list[Driver]:
    async with closed_on_error(drivers := [Driver(lease) for lease in leases]):  # a warning may be an error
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
