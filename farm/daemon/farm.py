"""`Farm`: the object that Pyro5 exposes. docs/internals/protocol.md describes each method."""

from __future__ import annotations

import functools
import math
import secrets
import select
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import Pyro5.api

from farm.daemon import clock, events, output, process, status
from farm.daemon.model import SHORT, URGENT, Lease, Request, State
from farm.daemon.state import WORKER_NAME
from farm.daemon.stock import Stock
from farm.daemon.supervisor import Supervisor
from farm.daemon.tickets import FEATURES, Tickets
from farm.worker import permissions
from farm.worker.process import files, snapshot_files, status_block
from farm_client.protocol import VERSION, errors, limits
from farm_client.protocol.errors import FarmError, FarmFull, LeaseLost, ProtocolError
from farm_client.protocol.messages import Crash, Grant, Offer, Output, parse
from farm_client.protocol.text import printable

_ASSIGNING_SECONDS = 4.0  # once there is room, an idle worker may still have to exit first
_UNKNOWN_LEASE = "is gone: its farm was stopped, its box restarted, or its lease was left unused for long"
_LOG_BYTES = 2 << 20


def remote(method: Callable[..., Any]) -> Any:
    """Exposes a method, with its results as plain data and its errors as builtins."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            result = method(*args, **kwargs)
        except FarmError as error:
            raise errors.to_builtin(error) from None
        except ConnectionAbortedError as error:
            raise errors.to_builtin(errors.FarmUnavailable(error)) from None
        is_record = isinstance(result[0] if type(result) is list and result else result, msgspec.Struct)
        return msgspec.to_builtins(result) if is_record else result

    return Pyro5.api.expose(call)


class Farm:
    """Thread-safe. No method waits with a lock held, so a slow call on one env delays no other."""

    def __init__(self, supervisor: Supervisor, name: str, request_stop: Callable[[bool], None]) -> None:
        self.tickets = Tickets(supervisor)
        self.stock = Stock(self, supervisor, name)
        self._supervisor = supervisor
        self._config = supervisor.settings.worker
        self._request_stop = request_stop
        self._identity = secrets.token_hex(8)
        self._started = time.time()

    # For stock proxies

    @remote
    def acquire(
        self,
        env: str | None = None,
        env_kwargs: dict[str, Any] | None = None,
        *,
        wrappers: Any = (),
        call_timeout: float | None = None,
        acquire_timeout: float = 60,
        **kwargs: Any,
    ) -> str:
        peer = Pyro5.api.current_context.client_sock_addr
        holder = f"pyro:{peer[0]}" if peer else "pyro"
        if not isinstance(env_kwargs, dict | None):
            raise ProtocolError(f"env_kwargs must be a dict, not a {type(env_kwargs).__name__}.")
        kwargs = (env_kwargs or {}) | kwargs
        return self.stock.acquire(env, wrappers, kwargs, holder, call_timeout, acquire_timeout)

    @remote
    def reset(self, id: str, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.stock.reset(_text(id), seed, options)

    @remote
    def step(self, id: str, action: Any) -> Any:
        return self.stock.step(_text(id), action)

    @remote
    def spaces(self, id: str) -> dict[str, Any]:
        return self.stock.spaces(_text(id))

    @remote
    def release(self, id: str) -> bool:
        """Takes a whole id or the short one that `status` shows. False if there is no such lease."""
        with self._supervisor.changing() as pool:
            lease = next((one for one in pool.leases.values() if _text(id) in (one.id, one.short)), None)
            if lease is None:
                return False
            worker = pool.workers.get(lease.worker or "")
            pool.end(lease, "This lease was released.", clock.now())
        if worker:  # so that the next acquire finds it idle
            self._supervisor.wait_for(
                lambda: worker.state is State.IDLE or worker.name not in pool.workers, 3
            )
        return True

    # For operators

    @remote
    def ping(self) -> str:
        with self._supervisor.changing():  # a stuck supervisor should fail a health check
            return "pong"

    @remote
    def why_unready(self) -> str | None:
        """The farm's own fault that would keep it from granting a worker, if it has one."""
        return self._supervisor.why_unready()

    @remote
    def status(self) -> dict[str, Any]:
        return status.snapshot(self._supervisor, self._started)

    @remote
    def logs(self, worker: str) -> str | None:
        """A worker's output, also after its death. None if we know of no such worker."""
        folder = self._supervisor.state.workers / worker if WORKER_NAME.fullmatch(_text(worker)) else None
        return process.read_log(folder, _LOG_BYTES) if folder and folder.is_dir() else None

    @remote
    def renew(self, workers: int | None = None, idle: bool = False) -> None:
        if workers is not None and (type(workers) is not int or workers < 1):
            raise ProtocolError(f"workers must be a whole number above 0, not {workers!r}.")
        with self._supervisor.changing() as pool:
            self._supervisor.renew(idle_only=bool(idle))
            pool.renew(workers, clock.now(), idle_only=bool(idle))
        events.event("renewing", capacity=pool.capacity)

    @remote
    def drain(self) -> None:
        with self._supervisor.changing() as pool:
            pool.drain(clock.now())
        events.event("draining")

    @remote
    def stop(self, keep_workers: bool = False) -> None:
        self._request_stop(bool(keep_workers))

    @remote
    def stopping(self) -> dict[str, list[str]]:
        """The workers that were told to end and have not. Unlike the rest, it answers during a stop."""
        with self._supervisor.lock:
            enforcer = self._supervisor.enforcer
            return {"closing": enforcer.closing(), "stuck": enforcer.stuck(clock.now())}

    # For clients that step over streams

    @remote
    def offer(self) -> Offer:
        with self._supervisor.changing() as pool:
            cores = self._supervisor.settings.cores
            return Offer(self._identity, cores, pool.capacity, pool.room, pool.why_withheld())

    @remote
    def lease(
        self,
        env: str | None,
        count: int,
        key: str,
        holder: str,
        timeout: float,
        protocol: int,
        snapshots: Any = (),
    ) -> list[Grant]:
        """`count` leases or none, first come first served. A retry with the same key takes no more.

        With `snapshots`, an id for each lease, their workers are copies of those.
        """
        if protocol != VERSION:
            raise ProtocolError(f"The client speaks protocol {protocol!r} and this farm {VERSION}. Upgrade.")
        if type(count) is not int or count < 1:
            raise ProtocolError(f"count must be a whole number above 0, not {count!r}.")
        limits.check("The number of workers in a request", count, limits.ENVS, "Ask for fewer.")
        if env is not None and _text(env).startswith("<"):
            permissions.check_factory(self._config)
        else:
            env = self._config.served(env)
        if not isinstance(snapshots, list | tuple) or len(snapshots) not in (0, count):
            raise ProtocolError("snapshots must be a list with an id for each lease.")
        names = [self._snapshot_name(one) for one in snapshots]
        request = Request(_text(key), printable(env), count, printable(_text(holder), 100), snapshots=names)
        seconds = _seconds(timeout)
        with self._supervisor.changing() as pool:
            request = pool.request(request, clock.now())
        return self._await(request, seconds)

    @remote
    def connect(self, id: str, worker: str | None = None, stock: bool = False) -> Grant:
        """A ticket for a new stream, or how the worker died. The lease becomes `stock`, or ceases to be."""
        with self._supervisor.changing() as pool:
            if worker is not None and pool.find(_text(id)) is None:
                crash = Crash(_text(worker), "", _UNKNOWN_LEASE)
                return Grant(id, "", worker, self._config.call_timeout, crash=crash, features=FEATURES)
            lease = self._find(id)
            pool.set_stock(lease, bool(stock))
            return self.tickets.grant(lease, None if worker is None else _text(worker))

    @remote
    def expire(self, id: str, worker: str, unless_busy: bool = False) -> Grant:
        """Kills a worker that has not answered in time, and says where it hung."""
        with self._supervisor.changing():
            lease = self._find(id)
            if _text(worker) in lease.workers:
                deadline = self._supervisor.processes[worker].status[status_block.DEADLINE]
                if unless_busy and time.monotonic() < deadline < math.inf:  # its keeper sees to that call
                    return self.tickets.grant(lease, worker)
                self._supervisor.enforcer.order(worker, files.EXPIRE, clock.now())
        self._supervisor.wait_for(lambda: worker not in self._supervisor.processes, 3)
        with self._supervisor.changing():
            return self.tickets.grant(self._find(id), worker)

    @remote
    def replace(
        self, id: str, worker: str, timeout: float, reason: str = "crash", snapshot: str | None = None
    ) -> Grant | None:
        """A new worker in place of `worker`, under the same id. None if we know nothing of that id."""
        seconds, name = _seconds(timeout), None if snapshot is None else self._snapshot_name(snapshot)
        # A worker that is only due can go on, so it is not given up while no successor could start.
        problem = None if _text(reason) in URGENT else self._supervisor.why_no_successor()
        with self._supervisor.changing() as pool:
            if (lease := pool.find(_text(id))) is None:
                return None
            if problem and lease.worker == worker:
                raise FarmFull(f"No worker can start: {problem}")
            request = pool.replace(lease, _text(worker), _text(reason), clock.now(), name)
        (grant,) = self._await(request, seconds)
        if grant.worker == worker and not grant.crash:
            raise FarmFull("The move was called off meanwhile. Ask again.")
        return grant

    @remote
    def recycle(self, id: str) -> None:
        with self._supervisor.changing() as pool:
            pool.recycle(self._find(id), clock.now())

    @remote
    def leave(self, id: str, worker: str, keep_lease: bool = False) -> None:
        with self._supervisor.changing() as pool:
            if lease := pool.leases.get(_text(id)):
                pool.leave(lease, _text(worker), clock.now(), bool(keep_lease))

    @remote
    def upload(self, digest: str, size: int, key: str, offset: int, data: str) -> int:
        """Takes a part of an archive, in base64. Returns the offset to go on from, or `size`."""
        permissions.check_code(self._config, "py_modules")
        return self._supervisor.uploads.receive(_text(digest), size, _text(key), offset, parse(data, bytes))

    @remote
    def output(self, cursors: Any, wait: float = 0) -> list[Output]:
        """For each worker, short lease id and offset, what has been printed since."""
        checked = parse(cursors, list[tuple[str, str, Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]]])
        supervisor = self._supervisor
        return output.read(supervisor.state.workers, supervisor.processes, checked, min(_seconds(wait), 5))

    @remote
    def check_snapshot(self, id: str) -> None:
        """Raises if it is not here, with the reason."""
        self._supervisor.snapshots.find(id)

    @remote
    def close_snapshots(self, ids: list[str]) -> None:
        if type(ids) is not list:
            raise ProtocolError(f"ids must be a list, not a {type(ids).__name__}.")
        for one in ids:
            self._supervisor.snapshots.close(one)

    def _snapshot_name(self, snapshot_id: object) -> str:
        return snapshot_files.name_of(self._supervisor.snapshots.find(snapshot_id).id)

    def _find(self, lease_id: str) -> Lease:
        if (lease := self._supervisor.pool.find(_text(lease_id))) is None:
            shown = printable(lease_id[:SHORT])
            raise LeaseLost(
                f"There is no lease with the id {shown}... here. Give the whole id, or acquire anew."
            )
        return lease

    def _await(self, request: Request, seconds: float) -> list[Grant]:
        deadline = clock.now() + seconds
        with self._supervisor.lock:
            self._supervisor.pool.add_caller(request)
        while not request.settled and not _caller_has_left():
            left = deadline + _ASSIGNING_SECONDS * request.admitted - clock.now()
            if left <= 0:
                break
            # We wake only to see whether the caller has left, and a long queue must not keep us busy.
            pause = 0.25 + len(self._supervisor.pool.queue) / 500
            self._supervisor.wait_for(lambda: request.settled, min(left, pause))
        with self._supervisor.changing() as pool:
            reason = pool.why_waiting(request)
            granted = request.settled and not request.error
            pool.remove_caller(request, clock.now())
            if granted:
                return [self.tickets.grant(self._find(lease.id)) for lease in request.leases]
            if not request.error and request.admitted and (failure := self._supervisor.start_failure):
                raise FarmFull(
                    f"For {seconds:.3g} s, a new worker {failure}. "
                    "Check the box and the farm's state directory, or raise acquire_timeout."
                )
            raise request.error or FarmFull(
                f"No room for {request.count} more of its {pool.capacity} workers came free within "
                f"{seconds:.3g} s{f': {reason}' if reason else ''}. "
                "Close unused envs, raise acquire_timeout, or give the farm more --workers."
            )


def _caller_has_left() -> bool:
    """A caller that waits for its reply sends nothing, so a readable socket means that it has hung up."""
    client = Pyro5.api.current_context.client
    if client is None:
        return False
    poller = select.poll()
    poller.register(client.sock, select.POLLIN)
    return bool(poller.poll(0))


def _text(value: object) -> str:
    if type(value) is not str or len(value) > 1000:
        raise ProtocolError(f"An id or a name must be a short string, and this is a {type(value).__name__}.")
    return value


def _seconds(value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= sys.float_info.max:
        raise ProtocolError(f"A timeout must be a number of seconds, not {value!r}.")
    return float(value)
