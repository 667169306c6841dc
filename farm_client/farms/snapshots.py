"""Control calls about snapshots, each of which stays on the farm where it was taken."""

import contextlib
import logging
import time
from collections.abc import Mapping, Sequence

from farm_client.farms import outbox
from farm_client.farms.connection import Connection
from farm_client.farms.fleet import Fleet, Granted, give_back, lease_on
from farm_client.protocol.errors import SnapshotLost
from farm_client.support.parallel import in_parallel

log = logging.getLogger("farm_client")

_CLOSE_SECONDS = 3.0


def find(fleet: Fleet, snapshot: str, seconds: float) -> Connection:
    """The farm that has it."""
    deadline = time.monotonic() + seconds
    if farm := fleet.alone():
        farm.insist("check_snapshot", deadline, id=snapshot)
        return farm
    answers = fleet.ask_about(snapshot, "check_snapshot", deadline)
    for farm, answer in answers.items():
        if answer is None:
            return farm
    errors = "".join(f"\n  {error}" for error in answers.values())
    raise SnapshotLost(f"No farm of the fleet has the snapshot.{errors}")


def lease(
    fleet: Fleet, env: str | Mapping[str, str], snapshots: Sequence[str], seconds: float
) -> list[Granted]:
    """For each snapshot a lease whose worker is a copy of it: all, or none. `env` may be by snapshot."""
    envs = dict.fromkeys(snapshots, env) if isinstance(env, str) else env
    deadline, alone = time.monotonic() + seconds, fleet.alone()
    homes = {one: alone or find(fleet, one, seconds) for one in dict.fromkeys(snapshots)}
    granted: dict[Connection, list[Granted]] = {}
    try:
        # In one order, so that two callers cannot deadlock.
        for farm in sorted(set(homes.values()), key=lambda farm: farm.name):
            own = [one for one in snapshots if homes[one] is farm]
            granted[farm] = lease_on(farm, envs[own[0]], len(own), deadline, snapshots=_period(own))
    except BaseException:
        in_parallel(give_back, [one for share in granted.values() for one in share])
        raise
    return [granted[homes[one]].pop(0) for one in snapshots]


def _period(ids: list[str]) -> list[str]:
    """The farm takes them in turn, so a request for many copies stays small."""
    once = list(dict.fromkeys(ids))
    return once if ids == once * (len(ids) // len(once)) else ids


def close(fleet: Fleet, snapshots: Sequence[str]) -> None:
    """It never raises. A farm that is out of reach is told in the background, once it is back."""

    def close_on(farm: Connection) -> None:
        outbox.tell(farm, "close_snapshots", fleet.patience(farm, _CLOSE_SECONDS), ids=list(snapshots))

    with contextlib.suppress(ValueError):  # a farm file that cannot be read
        for failure in filter(None, in_parallel(close_on, fleet.farms()) if snapshots else ()):
            log.warning("A snapshot may not have been closed. %s", failure)
