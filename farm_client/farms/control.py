"""Performs the core's effects that need a farm's daemon, or a choice among farms."""

import contextlib
import math
import time
from typing import Any

from farm_client.core import effects
from farm_client.farms import outbox, snapshots
from farm_client.farms.connection import Connection, attempts
from farm_client.farms.fleet import Fleet, Granted, Need
from farm_client.farms.uploads import Archive
from farm_client.protocol.errors import (
    AuthError,
    FarmError,
    FarmFull,
    FarmUnavailable,
    SnapshotLost,
    UnknownEnv,
)
from farm_client.protocol.messages import Grant, parse

_MOVE_SECONDS = 20.0  # a worker with one env must be gone before its successor starts
REPLACE_SECONDS = 5.0  # the least wait for a new worker, even with acquire_timeout=0


def perform(fleet: Fleet, effect: effects.Effect, need: Need | None = None) -> Any:
    """`need` is the lease's, if other leases of the fleet may have other envs."""
    match effect:
        case effects.Open(farm, ticket, deadline):
            return farm.open_wire(ticket, deadline)
        case effects.AskTicket(farm, grant, seconds, kill):
            return _ask_ticket(fleet, farm, grant, seconds, kill)
        case effects.Replace(farm, grant, released, seconds, reason):
            same = None if released else _replace(fleet, farm, grant, seconds, reason=reason)
            return same or fleet.place([need or Need(grant.env)], seconds)[0]
        case effects.Fork(farm, grant, snapshot, reason, seconds):
            return _fork(fleet, farm, grant, snapshot, reason, seconds)
        case effects.AskSuccessor(farm, grant, overlap):
            with contextlib.suppress(FarmUnavailable, FarmFull, AuthError):
                return _ask_successor(fleet, farm, grant, "overlap" if overlap else "move", need)
        case effects.Upload(farm, code, seconds):
            _archive(fleet, code).send(farm, seconds)
        case effects.Leave(farm, grant, seconds, keep_lease):
            with contextlib.suppress(FarmError):  # the farm frees it after its grace time
                outbox.tell(
                    farm, "leave", fleet.patience(farm, seconds), **_naming(grant), keep_lease=keep_lease
                )
        case effects.PassOver(farm, error):
            return fleet.pass_over(farm, error, need)
        case effects.HasOthers(farm):
            return fleet.alone() is not farm
    return None


def leave_once(effect: effects.Leave) -> None:
    """A single attempt, for a driver that does its own waiting."""
    effect.farm.call("leave", **_naming(effect.grant), keep_lease=effect.keep_lease)


def leave_later(effect: effects.Leave) -> None:
    outbox.tell_later(effect.farm, "leave", **_naming(effect.grant), keep_lease=effect.keep_lease)


def replace_once(effect: effects.Replace | effects.Fork) -> Granted | None:
    """As `leave_once`. Only the lease's own farm is asked, and it does not wait for room."""
    farm, how = effect.farm, _naming(effect.grant) | {"reason": effect.reason}
    if isinstance(effect, effects.Fork):
        how["snapshot"] = effect.snapshot
    elif effect.released:
        return None
    answer = farm.call("replace", timeout=0, **how)
    return answer and (farm, parse(answer, Grant))


def _archive(fleet: Fleet, code: str) -> Archive:
    if archive := fleet.code if fleet.code and fleet.code.digest == code else Archive.cached(digest=code):
        return archive
    raise UnknownEnv(
        "The env was made with py_modules in another process, and neither this farm nor this machine has "
        "that version of the code any more. Make the env anew."
    )


def _naming(grant: Grant) -> dict[str, Any]:
    return {"id": grant.lease, "worker": grant.worker}


def _ask_ticket(fleet: Fleet, farm: Connection, grant: Grant, seconds: float, kill: bool) -> Grant:
    method = "expire" if kill else "connect"
    for _ in attempts(time.monotonic() + seconds):
        try:
            return parse(farm.call(method, **_naming(grant)), Grant)
        except FarmUnavailable as error:
            failure = error
            if time.monotonic() > fleet.patience(farm, math.inf):  # other farms may have joined meanwhile
                break
    raise failure


def _replace(fleet: Fleet, farm: Connection, grant: Grant, seconds: float, **how: str) -> Granted | None:
    """A new worker under the same id, unless the farm is gone or has forgotten the lease."""
    until = fleet.patience(farm, max(seconds, REPLACE_SECONDS))
    try:
        answer = farm.insist("replace", until, waits=True, **_naming(grant), **how)
    except (FarmUnavailable, FarmFull, AuthError):
        if fleet.alone() is farm:
            raise
        return None
    return answer and (farm, parse(answer, Grant))


def _fork(
    fleet: Fleet, farm: Connection, grant: Grant, snapshot: str, reason: str, seconds: float
) -> Granted:
    """A snapshot stays on its box, so the lease goes there if it has moved since."""
    failure = SnapshotLost("The snapshot is gone, or its farm is out of reach.")
    try:
        if same := _replace(fleet, farm, grant, seconds, reason=reason, snapshot=snapshot):
            return same
    except SnapshotLost as error:
        if fleet.alone() is farm:
            raise
        failure = error
    if reason == "crash":
        raise failure
    return snapshots.lease(fleet, grant.env, [snapshot], seconds)[0]


def _ask_successor(
    fleet: Fleet, farm: Connection, grant: Grant, reason: str, need: Need | None
) -> Granted | None:
    arguments = _naming(grant) | {"timeout": _MOVE_SECONDS, "reason": reason}
    try:
        answer = farm.call("replace", 2 * _MOVE_SECONDS, **arguments)
    except FarmFull:  # it is draining
        return fleet.place([need or Need(grant.env)], 0, avoid=[farm])[0]
    return answer and (farm, parse(answer, Grant))
