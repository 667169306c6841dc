"""Snapshots of all the leases of an env or a vector: to take, to go back to, and to start from."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from farm_client.core import restoring
from farm_client.core.connecting import Crashed
from farm_client.core.lease import Call, Lease
from farm_client.core.options import Options
from farm_client.core.saved import Saved
from farm_client.farms import snapshots
from farm_client.farms.fleet import Fleet
from farm_client.launch import opening
from farm_client.launch.opening import FleetDriver
from farm_client.protocol.errors import CannotSnapshot, FarmError
from farm_client.protocol.messages import Build, Op, parse
from farm_client.protocol.values import encode
from farm_client.support.parallel import in_parallel


def ids(parts: Sequence[Saved]) -> list[str]:
    return [snapshot for saved in parts for snapshot, _ in saved.workers]


def save(driver: FleetDriver, keep: float | None) -> list[Saved]:
    """A part for each lease, or none."""
    calls = _run(driver, [Call(lease, Op.SNAPSHOT, encode((keep,))) for lease in driver.leases])
    taken: list[Saved] = [saved for call in calls for saved in call.results]
    if error := next(filter(None, map(refusal, calls)), None):
        snapshots.close(driver.fleet, ids(taken))
        raise error
    # A lease that is saved as its history has no use for a snapshot that holds only some of its envs.
    snapshots.close(driver.fleet, ids([saved for saved in taken if saved.history]))
    return [replace(saved, workers=[]) if saved.history else saved for saved in taken]


def restore(driver: FleetDriver, parts: Sequence[Saved]) -> None:
    if len(every := ids(parts)) > 1:  # so that no part is restored if another is gone
        seconds = driver.leases[0].options.acquire_timeout
        in_parallel(lambda one: snapshots.find(driver.fleet, one, seconds), every, fail_fast=True)
    pairs = zip(driver.leases, parts, strict=True)
    calls = _run(driver, [Call(lease, Op.RESUME, encode(()), saved=saved) for lease, saved in pairs])
    if failed := [call for call in calls if call.errors]:
        if len(failed) < len(calls):
            failed[0].errors[0].add_remark("The other envs have been restored. Restore again, or reset.")
        raise failed[0].errors[0]


def start(fleet: Fleet, parts: Sequence[Saved], options: Options, count: int) -> list[FleetDriver]:
    """`count` drivers, each with a lease for every part: all of them, or none. `options` are a lease's."""
    wanted, env, deadline = [*parts] * count, parts[0].env, time.monotonic() + options.acquire_timeout
    forked = [saved.workers[0][0] for saved in wanted if saved.workers]
    copies = snapshots.lease(fleet, env, forked, options.acquire_timeout) if forked else []
    try:
        left = max(deadline - time.monotonic(), 0)
        plain = fleet.acquire(env, len(wanted) - len(forked), left) if len(forked) < len(wanted) else []
    except BaseException:
        FleetDriver(fleet, [Lease(*granted, Build([]), options) for granted in copies]).close()
        raise
    leases = [
        Lease(*(copies if saved.workers else plain).pop(0), parse(saved.build, Build), options, saved.first)
        for saved in wanted
    ]
    drivers = [FleetDriver(fleet, leases[at : at + len(parts)]) for at in range(0, len(leases), len(parts))]

    def resume(number: int) -> None:
        lease = leases[number]
        try:
            drivers[number // len(parts)].runners[lease].run(restoring.resume(lease, wanted[number]))
        except Crashed as crashed:
            raise crashed.to_error(lease.where()) from None

    try:
        in_parallel(resume, range(len(leases)), fail_fast=True)
    except BaseException:
        in_parallel(FleetDriver.close, drivers)
        raise
    return [opening.started(driver) for driver in drivers]


def _run(driver: FleetDriver, calls: list[Call]) -> list[Call]:
    driver.submit(calls)
    for call in calls:  # one by one, since a wait for several ends at the first crash
        driver.wait([call])
    return calls


def refusal(call: Call) -> FarmError | None:
    """Why the lease has neither a snapshot nor a history to stand in for one."""
    lease, error = call.lease, next(iter(call.errors), None)
    if not isinstance(error, CannotSnapshot):
        return error
    if call.results and call.results[0].history:
        return None
    remedy = "Raise journal_bytes" if lease.build.track else "Make it with on_crash='replay'"
    return CannotSnapshot(
        f"{error}. The env is unharmed. {remedy}, so that a copy can be rebuilt from its history."
    )
