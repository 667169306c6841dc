"""Snapshots of all the leases of an env or a vector: to take, to go back to, and to start from."""

import secrets
import time
from collections.abc import Sequence

from msgspec.structs import replace

from farm_client.building import opening
from farm_client.building.opening import FleetDriver
from farm_client.core import recovery
from farm_client.core.journal import Saved
from farm_client.core.lease import Call, Lease
from farm_client.core.options import Options
from farm_client.farms import snapshots
from farm_client.farms.fleet import Fleet, Need
from farm_client.protocol import limits
from farm_client.protocol.errors import CannotCopy, CannotSnapshot, FarmError
from farm_client.protocol.messages import Build, Op, parse, snapshot_id
from farm_client.protocol.values import decode, encode
from farm_client.support.parallel import in_parallel


def ids(parts: Sequence[Saved]) -> list[str]:
    return [snapshot for saved in parts for snapshot, _ in saved.workers]


def snapshot_call(lease: Lease, keep: float | None) -> Call:
    return Call(lease, Op.SNAPSHOT, encode((keep, secrets.token_hex(16))))


def possible_ids(calls: Sequence[Call]) -> set[str]:
    """Of all that these calls may have taken. A worker may die after its fork, and before its reply."""
    return {
        snapshot_id(short, worker, decode(call.message)[1])
        for call in calls
        for _, worker, short in list(call.lease.workers)
    }


def leftovers(calls: Sequence[Call], parts: Sequence[Saved]) -> list[str]:
    """The snapshots of these finished calls that are not in `parts`."""
    doubtful = [call for call in calls if call.crashes or call.errors]
    return list(possible_ids(doubtful).difference(ids(parts)))


def discard(driver: FleetDriver, calls: list[Call]) -> None:
    """Frees the snapshots that these calls have taken, or will take once they have run."""

    def close() -> None:
        snapshots.close(driver.fleet, list(possible_ids(calls)))

    close() if all(call.done for call in calls) else driver.finish_in_background(calls, then=close)


def save(driver: FleetDriver, calls: list[Call]) -> list[Saved]:
    """A part for each lease. If it raises, `discard` the calls."""
    taken: list[Saved] = [saved for call in _run(driver, calls) for saved in call.results]
    if error := next(filter(None, map(refusal, calls)), None):
        raise error
    # A lease that is saved as its history has no use for a snapshot that holds only some of its envs.
    parts = [replace(saved, workers=[]) if saved.history else saved for saved in taken]
    snapshots.close(driver.fleet, leftovers(calls, parts))
    return parts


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
    limits.check("The number of workers for these copies", len(parts) * count, limits.ENVS, "Ask for fewer.")
    wanted, deadline = [*parts] * count, time.monotonic() + options.acquire_timeout
    envs = {saved.workers[0][0]: saved.env for saved in parts if saved.workers}
    needs = [Need(saved.env, frozenset(saved.build["recipes"])) for saved in parts if not saved.workers]
    forked = [saved.workers[0][0] for saved in wanted if saved.workers]
    copies = snapshots.lease(fleet, envs, forked, options.acquire_timeout) if forked else []
    try:
        left = max(deadline - time.monotonic(), 0)
        plain = fleet.place(needs * count, left) if needs else []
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
        drivers[number // len(parts)].runners[lease].run(recovery.resume(lease, wanted[number]))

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
    if isinstance(error, CannotCopy):
        return CannotSnapshot(*error.args)
    if call.results and call.results[0].history:
        return None
    remedy = "Raise journal_bytes" if lease.build.track else "Make it with on_crash='replay'"
    return CannotSnapshot(
        f"{error}. The env is unharmed. {remedy}, so that a copy can be rebuilt from its history."
    )
