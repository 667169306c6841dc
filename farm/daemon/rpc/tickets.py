"""Tickets let a stream reach a worker. A peer without one is dealt with by the daemon alone."""

from __future__ import annotations

import secrets
import socket

from farm.daemon import clock
from farm.daemon.pool.records import Lease
from farm.daemon.processes.supervisor import Supervisor
from farm.worker.process.control_socket import Command
from farm.worker.process.tls import TlsFiles
from farm_client.protocol.frames import TICKET_BYTES
from farm_client.protocol.messages import Crash, Grant

_SECONDS = 30.0
_MOST = 100_000


class Tickets:
    """Each is good for one stream, and is no secret once used: the lease's id is checked inside."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._issued: dict[str, tuple[float, str, str]] = {}  # expiry, lease and worker, oldest first

    def grant(self, lease: Lease, worker: str | None = None) -> Grant:
        """For `worker`, or the lease's current one. The caller holds the supervisor's lock."""
        timeout, now = self._supervisor.settings.worker.call_timeout, clock.now()
        self._supervisor.pool.hear_from(lease, now)
        worker = worker or lease.worker or (lease.crash.worker if lease.crash else "")
        if worker not in lease.workers:
            crash = lease.crash_of(worker) or Crash(worker, lease.env, "was stopped")
            return Grant(lease.id, lease.env, worker, timeout, crash=crash)
        while self._issued and (len(self._issued) > _MOST or next(iter(self._issued.values()))[0] < now):
            del self._issued[next(iter(self._issued))]
        ticket = secrets.token_hex(TICKET_BYTES)
        self._issued[ticket] = now + _SECONDS, lease.id, worker
        return Grant(lease.id, lease.env, worker, timeout, ticket)

    def redeem(self, ticket: str, sock: socket.socket, tls: TlsFiles | None) -> None:
        """Passes a copy of `sock` to the worker, if the ticket is good."""
        if ticket not in self._issued:  # a stranger must not even cost the supervisor its lock
            return
        with self._supervisor.lock:
            expiry, lease_id, name = self._issued.pop(ticket, (0.0, "", ""))
            lease = self._supervisor.pool.leases.get(lease_id)
            worker = self._supervisor.processes.get(name)
            token = self._supervisor.sharing.tokens.by_id.get(lease.owner) if lease else None
            if lease and token and worker and name in lease.workers and clock.now() < expiry:
                self._supervisor.pool.hear_from(lease, clock.now())
                worker.connections.add(lease.short, sock)
                worker.send(Command("stream", lease_id, tls=tls, token=token), sock)
