"""Keeps a caller waiting until its request is granted, and says why if it is not."""

from __future__ import annotations

import select

import Pyro5.api

from farm.daemon import clock
from farm.daemon.pool.records import Request
from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc.tickets import Tickets
from farm_client.protocol.errors import FarmFull
from farm_client.protocol.messages import Grant

_ASSIGNING_SECONDS = 4.0  # once there is room, an idle worker may still have to exit first


def wait(supervisor: Supervisor, tickets: Tickets, request: Request, seconds: float) -> list[Grant]:
    """For a caller that has been added to the request."""
    deadline = clock.now() + seconds
    while not request.settled and not _caller_has_left():
        left = deadline + _ASSIGNING_SECONDS * request.admitted - clock.now()
        if left <= 0:
            break
        # We wake only to see whether the caller has left, and a long queue must not keep us busy.
        pause = 0.25 + len(supervisor.pool.queue) / 500
        supervisor.wait_for(lambda: request.settled, min(left, pause))
    with supervisor.changing() as pool:
        granted = request.settled and not request.error
        error = None if granted else request.error or _why_not(supervisor, request, seconds)
        pool.remove_caller(request, clock.now())
        if error:
            raise error
        return [tickets.grant(pool.leases.demand(lease.id, request.owner)) for lease in request.leases]


def _why_not(supervisor: Supervisor, request: Request, seconds: float) -> FarmFull:
    pool = supervisor.pool
    if request.admitted and (failure := supervisor.start_failure):
        return FarmFull(
            f"For {seconds:.3g} s, a new worker {failure}. "
            "Check the box and the farm's state directory, or raise acquire_timeout."
        )
    if use := pool.queue.why_over_quota(request):
        return FarmFull(
            f"No room for {request.count} more came free within {seconds:.3g} s: {use}. "
            "Close unused envs or snapshots, or ask the farm's operator for a larger quota."
        )
    reason = pool.why_waiting(request)
    return FarmFull(
        f"No room for {request.count} more of its {pool.capacity} workers came free within "
        f"{seconds:.3g} s{f': {reason}' if reason else ''}. "
        f"Close unused envs, raise acquire_timeout, or {pool.queue.how_to_grow()}."
    )


def _caller_has_left() -> bool:
    """A caller that waits for its reply sends nothing, so a readable socket means that it has hung up."""
    client = Pyro5.api.current_context.client
    if client is None:
        return False
    poller = select.poll()
    poller.register(client.sock, select.POLLIN)
    return bool(poller.poll(0))
