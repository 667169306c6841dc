"""Serves stock Pyro5 proxies, by being one more client of the workers' streams."""

from __future__ import annotations

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from farm.daemon.pool import records
from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc import plain_data
from farm.daemon.rpc.tickets import Tickets
from farm_client.building import opening, recipes
from farm_client.core import starting
from farm_client.core.effects import Enqueue
from farm_client.core.fleet import CALL_SECONDS, Fleet, Listing
from farm_client.core.lease import Lease
from farm_client.core.options import Options
from farm_client.core.states import Event
from farm_client.farms.address import Address
from farm_client.farms.connection import Connection, versioned
from farm_client.protocol import errors
from farm_client.protocol.errors import LeaseLost, ProtocolError
from farm_client.protocol.messages import SPACES, Build, Description, Grant, Op, parse
from farm_client.protocol.replies import encode_action
from farm_client.protocol.values import Message, encode
from farm_client.transport.driver import Driver
from farm_client.transport.procedures import run
from farm_client.transport.wire import Wire


class _InProcessConnection(Connection):
    """The farm as its own daemon reaches it: by method calls and socket pairs."""

    def __init__(self, farm: object, tickets: Tickets, name: str, holder: str) -> None:
        super().__init__(Address("localhost"))
        self.location = name, 0
        self.name, self._farm, self._tickets, self._holder = name, farm, tickets, holder

    def call(self, method: str, seconds: float = CALL_SECONDS, /, **kwargs: Any) -> Any:
        if method == "connect":
            kwargs["stock"] = True
        try:
            return getattr(self._farm, method)(**versioned(method, kwargs))
        except Exception as error:
            raise errors.from_text(str(error), self.name) from None

    @contextlib.contextmanager
    def enqueued(self, request: Enqueue, wake: Callable[[], None]) -> Iterator[Callable[[], Any]]:
        """It waits in the proxy's own thread, so that a proxy that hangs up leaves the queue."""
        timeout = max(request.deadline - time.monotonic(), 0)
        if request.method == "lease":
            grants = self.call(
                "lease", key=secrets.token_hex(16), holder=self._holder, timeout=timeout, **request.arguments
            )
        else:
            grants = list(filter(None, [self.call("replace", timeout=timeout, **request.arguments)]))
        wake()
        yield lambda: parse(grants, list[Grant])

    def open_wire(self, ticket: str, deadline: float) -> Wire:
        ours, theirs = socket.socketpair()
        with theirs:
            self._tickets.redeem(ticket, theirs, None)
        return Wire(ours)


class Stock:
    """It acts for a lease with that lease's token. Whether the caller reaches the lease is `Farm`'s check."""

    def __init__(
        self, farm_of: Callable[[str], object], tickets: Tickets, supervisor: Supervisor, name: str
    ) -> None:
        self._farm_of, self._tickets = farm_of, tickets
        self._supervisor = supervisor
        self._name = name
        self._held: dict[str, Driver] = {}
        self._taking_over = threading.Lock()
        supervisor.on_lease_end(self._forget)

    def acquire(
        self,
        owner: str,
        env: str | None,
        wrappers: Any,
        kwargs: dict[str, Any],
        holder: str,
        call_timeout: float | None,
        acquire_timeout: float,
    ) -> str:
        try:
            options = Options(call_timeout, acquire_timeout, compress=False)
            written = recipes.write(env, recipes.as_list(wrappers), kwargs)
        except (ValueError, TypeError) as error:
            raise ProtocolError(str(error)) from None
        driver = opening.open_leases(self._fleet(owner, holder), env, [Build([written])], options)
        driver.keep_alive(False)  # that we live says nothing of the proxy
        lease_id = driver.leases[0].grant.lease
        with self._supervisor.changing() as pool:
            if record := pool.leases.get(lease_id):
                # Only now: a lease whose id no one has learnt must not outlive this daemon.
                pool.keep_recipe(record, written, options.call_timeout)
                self._held[lease_id] = driver
        return lease_id

    def reset(self, lease_id: str, seed: int | None, options: Any, as_bytes: bool) -> Any:
        message = encode({"seed": seed, "options": plain_data.with_arrays(options) if as_bytes else options})
        return plain_data.value(self._call(lease_id, Op.RESET, message), as_bytes)

    def step(self, lease_id: str, action: Any, as_bytes: bool) -> Any:
        space = self._describe(lease_id).action_space
        action = plain_data.action(space, plain_data.with_arrays(action) if as_bytes else action)
        return plain_data.value(self._call(lease_id, Op.STEP, encode_action(action)), as_bytes)

    def spaces(self, lease_id: str, as_bytes: bool) -> dict[str, Any]:
        record = self._supervisor.pool.leases.get(lease_id)
        if record and not record.stock:  # asking would take its stream from it
            raise errors.NotAllowed("A farm_client holds this lease. Read the spaces from its env.")
        described = self._describe(lease_id)
        return {name: plain_data.space(getattr(described, name), as_bytes) for name in SPACES}

    def try_out(self, env: str) -> None:
        """Raises what would keep a worker from starting, or from building a listed env."""
        run(
            starting.may_share_a_process(
                self._fleet("", records.START_UP_CHECK), env, Options(acquire_timeout=0)
            )
        )

    def _describe(self, lease_id: str) -> Description:
        driver = self._hold(lease_id)
        (lease,) = driver.leases
        if lease.description is None:
            lease.adopt(driver.results(driver.start(Op.DESCRIBE, encode(()))))
        description: Description = lease.description
        return description

    def _call(self, lease_id: str, op: int, message: Message) -> Any:
        self._describe(lease_id)
        driver = self._hold(lease_id)
        try:
            return driver.results(driver.start(op, message))[0]
        except LeaseLost:
            self._held.pop(lease_id, None)
            raise

    def _hold(self, lease_id: str) -> Driver:
        """Takes over a lease that an earlier daemon or another client acquired."""
        with self._taking_over:
            if held := self._held.get(lease_id):
                return held
            with self._supervisor.lock:
                record = self._supervisor.pool.leases.demand(lease_id, "")
                fleet = self._fleet(record.owner, "pyro")
                (farm,) = fleet.listing.farms
                worker = self._supervisor.processes.get(record.worker or "")
                if worker and worker.status.envs > 1:
                    raise errors.NotAllowed("This lease holds part of a vector env. Acquire one of your own.")
                options = Options(record.call_timeout, compress=False)
                grant = parse(farm.daemon.call("connect", id=lease_id), Grant)
                lease = Lease(fleet, (farm, grant), Build([record.recipe or b""]), options)
                lease.fire(Event.BUILT)  # by its earlier holder. If the worker has died, the first call tells
                held = self._held[lease_id] = Driver([lease])
            return held

    def _forget(self, lease: records.Lease) -> None:
        self._held.pop(lease.id, None)

    def _fleet(self, owner: str, holder: str) -> Fleet:
        return Fleet(Listing(_InProcessConnection(self._farm_of(owner), self._tickets, self._name, holder)))
