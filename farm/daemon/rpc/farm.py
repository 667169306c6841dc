"""`Farm`: the object that Pyro5 exposes. docs/internals/protocol.md describes each method."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import Pyro5.api

from farm.daemon import clock, events
from farm.daemon.pool import Pool
from farm.daemon.pool.records import URGENT, Request, State
from farm.daemon.processes import process
from farm.daemon.processes.readiness import SUCCESSOR_SECONDS
from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc import fetching, output, status
from farm.daemon.rpc.exposing import any_token, as_seconds, as_text, own_token
from farm.daemon.rpc.granting import MOST_AT_ONCE, Answers, Submission, Waiting
from farm.daemon.rpc.plain_data import wants_bytes
from farm.daemon.rpc.stock import Stock
from farm.daemon.rpc.tickets import Tickets
from farm.daemon.rpc.view import View
from farm.daemon.state_dir import WORKER_NAME
from farm.worker import permissions
from farm.worker.process import files, folder_store, snapshot_files
from farm_client.protocol import limits
from farm_client.protocol.errors import FarmError, FarmFull, ProtocolError, to_builtin
from farm_client.protocol.files import FileParts, Listing
from farm_client.protocol.messages import Crash, Grant, Offer, Output, parse
from farm_client.protocol.text import printable

_UNKNOWN_LEASE = "is gone: its farm was stopped, its box restarted, or its lease was left unused for long"
_LOG_BYTES = 2 << 20
_SentRequest = tuple[str, Literal["lease", "replace"], dict[str, Any], float, float]  # key, and two times


@dataclass(frozen=True)
class Parts:
    """What is the same for every caller."""

    supervisor: Supervisor
    tickets: Tickets
    stock: Stock
    request_stop: Callable[[bool], None]
    identity: str
    started: float


class Farm:
    """The farm for one token. Whatever a caller names is looked up in its `view`, and nowhere else.

    Thread-safe. No method waits with a lock held, so a slow call on one env delays no other.
    """

    def __init__(self, parts: Parts, view: View) -> None:
        self.view = view
        self._parts = parts
        self._supervisor, self._tickets, self._stock = parts.supervisor, parts.tickets, parts.stock
        self.waiting = Waiting(parts.supervisor, parts.tickets, view)  # the requests of this connection

    # For stock proxies

    @any_token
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
        return self._stock.acquire(
            self.view.owner, env, wrappers, kwargs, holder, call_timeout, acquire_timeout
        )

    @any_token
    def reset(
        self,
        id: str,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        *,
        arrays: str = "lists",
    ) -> Any:
        return self._stock.reset(self.view.lease(id).id, seed, options, wants_bytes(arrays))

    @any_token
    def step(self, id: str, action: Any, *, arrays: str = "lists") -> Any:
        return self._stock.step(self.view.lease(id).id, action, wants_bytes(arrays))

    @any_token
    def spaces(self, id: str, *, arrays: str = "lists") -> dict[str, Any]:
        return self._stock.spaces(self.view.lease(id).id, wants_bytes(arrays))

    @any_token
    def release(self, id: str) -> bool:
        """Takes a lease's whole id, or what `status` shows of a lease or a snapshot. False if it has none."""
        with self.view.changing() as pool:
            lease = next((one for one in self.view.leases() if as_text(id) in (one.id, one.short)), None)
            if lease is None:
                return self.view.release_snapshot(as_text(id))
            worker = pool.workers.get(lease.worker or "")
            pool.end(lease, "This lease was released.", clock.now())
        if worker:  # so that the next acquire finds it idle
            self._supervisor.wait_for(
                lambda: worker.state is State.IDLE or worker.name not in pool.workers, 3
            )
        return True

    # For operators

    @any_token
    def ping(self) -> str:
        with self.view.changing():  # a stuck supervisor should fail a health check
            return "pong"

    @any_token
    def why_unready(self) -> str | None:
        """The farm's own fault that would keep it from granting a worker, if it has one."""
        return self._supervisor.why_unready()

    @any_token
    def status(self) -> dict[str, Any]:
        return status.report(self._supervisor, self.view, self._parts.started)

    @any_token
    def logs(self, worker: str) -> str | None:
        """A worker's output, also after its death. None if we know of no such worker."""
        folder = self._supervisor.state.workers / worker if self.view.has_worker(worker) else None
        return process.read_log(folder, _LOG_BYTES) if folder and folder.is_dir() else None

    @own_token
    def renew(self, workers: int | None = None, idle: bool = False) -> None:
        if workers is not None and (type(workers) is not int or workers < 1):
            raise ProtocolError(f"workers must be a whole number above 0, not {workers!r}.")
        with self.view.changing() as pool:
            self._supervisor.renew(idle_only=bool(idle))
            pool.renew(workers, clock.now(), idle_only=bool(idle))
        events.event("renewing", capacity=pool.capacity)

    @own_token
    def drain(self) -> None:
        with self.view.changing() as pool:
            pool.drain(clock.now())
        events.event("draining")

    @own_token
    def stop(self, keep_workers: bool = False) -> None:
        self._parts.request_stop(bool(keep_workers))

    @own_token
    def stopping(self) -> dict[str, list[str]]:
        """The workers that were told to end and have not. Unlike the rest, it answers during a stop."""
        with self._supervisor.lock:
            enforcer = self._supervisor.enforcer
            return {"closing": enforcer.closing(), "stuck": enforcer.stuck(clock.now())}

    # For clients that step over streams

    @any_token
    def offer(self) -> Offer:
        with self.view.changing() as pool:
            cores, owner = self._supervisor.settings.cores, self.view.owner
            return Offer(self._parts.identity, cores, pool.queue.most(owner), *self.view.room())

    @any_token
    def lease(
        self,
        env: str | None,
        count: int,
        key: str,
        holder: str,
        timeout: float,
        snapshots: Any = (),
        urgent: bool = False,
    ) -> list[Grant]:
        """`count` leases or none, in the order of the queue. A retry with the same key takes no more.

        With `snapshots`, their workers are copies of those with these ids, in turn.
        An `urgent` request goes before the others of its holder.
        """
        submit = self._new_leases(key, holder, env, count, snapshots, urgent)
        return self._wait_for_one(Submission(key, submit, None, as_seconds(timeout)))

    @any_token
    def connect(self, id: str, worker: str | None = None, stock: bool = False) -> Grant:
        """A ticket for a new stream, or how the worker died. The lease becomes `stock`, or ceases to be."""
        with self.view.changing() as pool:
            if worker is not None and self.view.find_lease(id) is None:
                crash = Crash(as_text(worker), "", _UNKNOWN_LEASE)
                return Grant(id, "", worker, self.view.config.call_timeout, crash=crash)
            lease = self.view.lease(id)
            pool.set_stock(lease, bool(stock))
            return self._tickets.grant(lease, None if worker is None else as_text(worker))

    @any_token
    def expire(self, id: str, worker: str) -> Grant:
        """Kills a worker that has not answered and is in no call, and says where it hung."""
        with self.view.changing():
            lease = self.view.lease(id)
            if as_text(worker) in lease.workers:
                deadline = self._supervisor.processes[worker].status.deadline
                if time.monotonic() < deadline < math.inf:  # its keeper sees to that call
                    return self._tickets.grant(lease, worker)
                self._supervisor.enforcer.order(worker, files.EXPIRE, clock.now())
        if self.view.has_worker(worker):
            self._supervisor.wait_for(lambda: worker not in self._supervisor.processes, 3)
        with self.view.changing():
            return self._tickets.grant(self.view.lease(id), worker)

    @any_token
    def replace(
        self, id: str, worker: str, timeout: float, reason: str = "crash", snapshot: str | None = None
    ) -> Grant | None:
        """A new worker in place of `worker`, under the same id. None if we know nothing of that id."""
        submission = Submission(
            "", self._replacement(id, worker, reason, snapshot), worker, as_seconds(timeout)
        )
        return next(iter(self._wait_for_one(submission)), None)

    @any_token
    def wait(self, holder: str, requests: Any, withdrawn: Any, timeout: float) -> dict[str, Any]:
        """`lease` and `replace` for any number of requests, which wait for as long as this connection lasts.

        Returns, by key, the grants or the error's text of each that has been answered.
        """
        seconds, keys, submissions = as_seconds(timeout), parse(withdrawn, list[str]), []
        answers: Answers = {}
        sent = parse(requests, list[_SentRequest])
        limits.check("The number of requests in one call", len(sent), MOST_AT_ONCE, "Send them in turn.")
        for key, method, arguments, *times in sent:
            try:
                if method == "lease":
                    submit, replaces = self._new_leases(key, holder, **arguments), None
                else:
                    submit, replaces = self._replacement(**arguments), arguments["worker"]
                submissions.append(Submission(as_text(key), submit, replaces, *map(as_seconds, times)))
            except TypeError:
                answers[key] = ProtocolError(f"These are not the arguments of {method}.")
            except FarmError as error:
                answers[key] = error
        if submissions or keys:
            answers |= self.waiting.change(submissions, keys)
        answers |= self.waiting.collect(0 if answers else seconds)
        return {
            key: str(to_builtin(one)) if isinstance(one, FarmError) else msgspec.to_builtins(one)
            for key, one in answers.items()
        }

    @any_token
    def recycle(self, id: str) -> None:
        with self.view.changing() as pool:
            pool.recycle(self.view.lease(id), clock.now())

    @any_token
    def leave(self, id: str, worker: str, keep_lease: bool = False) -> None:
        with self.view.changing() as pool:
            if as_text(id) in pool.leases and (lease := self.view.find_lease(id)):
                pool.leave(lease, as_text(worker), clock.now(), bool(keep_lease))

    @any_token
    def upload(self, digest: str, size: int, key: str, offset: int, data: str) -> int:
        """Takes a part of an archive, in base64. Returns the offset to go on from, or `size`."""
        permissions.check_code(self.view.config, "py_modules")
        return self.view.uploads.receive(as_text(digest), size, as_text(key), offset, parse(data, bytes))

    @any_token
    def output(self, cursors: Any, wait: float = 0) -> list[Output]:
        """For each worker, short lease id and offset, what has been printed since."""
        checked = parse(cursors, list[tuple[str, str, Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]]])
        # With no name, a worker is answered for as one that does not exist.
        own = [(name if self.view.has_worker(name) else "", lease, at) for name, lease, at in checked]
        supervisor = self._supervisor
        return output.read(supervisor.state.workers, supervisor.processes, own, min(as_seconds(wait), 5))

    @any_token
    def list_files(self, id: str, worker: str, wait: float = 0, if_ended: bool = False) -> Listing:
        """Those for `fetch_to`. It waits up to `wait` seconds for the worker to end."""
        supervisor = self._supervisor
        with self._files(id, worker) as found:
            live = supervisor.processes.get(worker) if found.state == "live" else None
        if live and not supervisor.wait_for(lambda: live.closed, min(as_seconds(wait), 5)):
            if if_ended:
                return Listing("live", [])
            fetching.flush(live)
        with self._files(id, worker) as found:
            return found.listing()

    @any_token
    def read_files(self, id: str, worker: str, parts: Any) -> list[str | None]:
        with self._files(id, worker) as found:
            return found.read(parse(parts, FileParts))

    @any_token
    def check_files(self, id: str, worker: str, parts: Any) -> list[int | None]:
        with self._files(id, worker) as found:
            return found.checksums(parse(parts, FileParts))

    @any_token
    def drop_files(self, id: str, worker: str) -> None:
        with self._files(id, worker) as found:
            found.drop()

    @any_token
    def check_snapshot(self, id: str) -> None:
        """Raises if it is not here, with the reason."""
        self.view.snapshot(id)

    @any_token
    def close_snapshots(self, ids: list[str]) -> None:
        if type(ids) is not list:
            raise ProtocolError(f"ids must be a list, not a {type(ids).__name__}.")
        for one in ids:
            self.view.close_snapshot(one)

    def _files(self, id: str, worker: str) -> fetching.WorkerFiles:
        if not WORKER_NAME.fullmatch(as_text(worker)) or not as_text(id).isalnum():
            raise ProtocolError("These are not a lease's id and a worker's name.")
        name = folder_store.files_name(self.view.owner, id, worker)
        return fetching.WorkerFiles(self._supervisor.state.workers / worker, name)

    def _new_leases(
        self, key: str, holder: str, env: str | None, count: int, snapshots: Any = (), urgent: bool = False
    ) -> Callable[[Pool], Request | None]:
        if type(count) is not int or count < 1:
            raise ProtocolError(f"count must be a whole number above 0, not {count!r}.")
        limits.check("The number of workers in a request", count, limits.ENVS, "Ask for fewer.")
        if env is not None and as_text(env).startswith("<"):
            permissions.check_factory(self.view.config)
        else:
            env = self.view.config.served(env)
        if not isinstance(snapshots, list | tuple) or count % (len(snapshots) or 1):
            raise ProtocolError("snapshots must be a list of ids, and count a multiple of its length.")
        records = [self.view.snapshot(one) for one in snapshots]
        request = Request(
            as_text(key),
            printable(env),
            count,
            printable(as_text(holder), 100),
            snapshots=[snapshot_files.name_of(one.id) for one in records],
            owner=self.view.owner,
            urgent=bool(urgent),
            # `fork` holds such a snapshot for a moment. Counted, it would keep a token from its last worker.
            uncounted=frozenset(snapshot_files.name_of(one.id) for one in records if one.expires is None),
        )
        self._supervisor.snapshots.check_room(request.snapshots, count // (len(records) or 1))
        return lambda pool: pool.request(request, clock.now())

    def _replacement(
        self, id: str, worker: str, reason: str = "crash", snapshot: str | None = None
    ) -> Callable[[Pool], Request | None]:
        name = None if snapshot is None else snapshot_files.name_of(self.view.snapshot(snapshot, id).id)
        if name and reason == "restore":
            self._supervisor.snapshots.check_room([name], 1)
        # A worker that is only due can go on, so it is not given up while no successor could start.
        problem = None if as_text(reason) in URGENT else self._why_no_successor(id)

        def submit(pool: Pool) -> Request | None:
            if (lease := self.view.find_lease(id)) is None:
                return None
            if problem and lease.worker == worker:
                raise FarmFull(f"No worker can start: {problem}")
            return pool.replace(lease, as_text(worker), reason, clock.now(), name)

        return submit

    def _why_no_successor(self, id: str) -> str | None:
        """The holder cannot mend a broken stream while it waits for this, so its grace time starts after."""
        self._hear_from(id, SUCCESSOR_SECONDS)
        try:
            return self._supervisor.why_no_successor()
        finally:
            self._hear_from(id, 0)

    def _hear_from(self, id: str, seconds_ahead: float) -> None:
        with self._supervisor.lock:
            if lease := self.view.find_lease(id):
                self._supervisor.pool.hear_from(lease, clock.now() + seconds_ahead)

    def _wait_for_one(self, submission: Submission) -> list[Grant]:
        with contextlib.closing(Waiting(self._supervisor, self._tickets, self.view)) as waiting:
            answers = waiting.change([submission]) or waiting.collect(math.inf)
        if isinstance(answer := answers.get(submission.key, FarmFull("The caller has left.")), FarmError):
            raise answer
        return answer
