"""Which leases have run out of time. These functions only read; the pool acts on their answers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from farm.daemon.pool.records import Activity, Lease

_ARRIVAL_SECONDS = 3.0  # a holder gets this long to open its stream, however short the grace time
_RECOVERY_SECONDS = 5.0  # and this long to ask for a successor to a worker that has died
_UNRESERVED_SECONDS = 86400.0  # how long a lease with no reservation is kept for its holder
_MOST_UNRESERVED = 500
_NOT_STARTED = Activity(starting=True)


def lacks_stream(lease: Lease, activity: Mapping[str, Activity], grace: float, now: float) -> bool:
    seen = _seen(lease, activity)
    in_use = (one.starting or ((one.attached or one.busy) and one.hung_up is None) for one in seen)
    if not seen or lease.stock or any(in_use):
        return False
    left = max(one.hung_up or one.quiet_since for one in seen)
    return now > max(lease.since + max(grace, _ARRIVAL_SECONDS), left + grace)


def grace_not_begun(leases: Iterable[Lease], activity: Mapping[str, Activity]) -> list[Lease]:
    """Those that have had no stream yet, while envs of their holder are still being started.

    A thousand at once can starve the holder of the time to open its streams.
    """
    seen = [(lease, one) for lease in leases if (one := activity.get(lease.worker or ""))]
    starting = {lease.holder for lease, one in seen if one.starting or (one.busy and not one.serving)}
    return [lease for lease, one in seen if lease.holder in starting and (one.starting or not one.reached)]


def loses_reservation(lease: Lease, grace: float, now: float) -> bool:
    return lease.reserved and not lease.workers and now > lease.since + max(grace, _RECOVERY_SECONDS)


def has_holder(lease: Lease, grace: float, now: float) -> bool:
    """One that has lost its reservation may still have a holder who keeps in touch."""
    return lease.reserved or now < lease.since + max(grace, _ARRIVAL_SECONDS)


def abandoned(unreserved: Iterable[Lease], now: float) -> list[Lease]:
    """Those too old to keep, and the oldest of too many: every trainer that is killed leaves some."""
    ranked = enumerate(sorted(unreserved, key=lambda lease: -lease.since))
    return [one for rank, one in ranked if rank >= _MOST_UNRESERVED or now > one.since + _UNRESERVED_SECONDS]


def idle(
    leases: Iterable[Lease], activity: Mapping[str, Activity], idle_timeout: float, now: float
) -> list[Lease]:
    """Those that may be taken back, the longest unused first."""
    found = []
    for lease in leases:
        seen = _seen(lease, activity)
        if lease.worker and not any(one.busy or one.starting for one in seen):
            found.append((max(lease.since, *(one.quiet_since for one in seen)), lease))
        elif lease.reserved and not (lease.workers or lease.wants_worker):
            # Its worker has died, and its holder keeps the reservation without asking for a new one.
            found.append((lease.lost_at, lease))
    return [lease for used, lease in sorted(found, key=lambda pair: pair[0]) if now > used + idle_timeout]


def _seen(lease: Lease, activity: Mapping[str, Activity]) -> list[Activity]:
    return [activity.get(name, _NOT_STARTED) for name in lease.workers]
