"""What a farm is doing, as the plain data that `Farm.status` returns. It holds no secret."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from typing import Any

import msgspec
import psutil

from farm.daemon.pool.records import Snapshot, State, token_name
from farm.daemon.pool.workers import Worker
from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc.view import View
from farm.worker.process import status_block
from farm_client.protocol import VERSION
from farm_client.protocol.messages import count_snapshots

# Each count's name here, and in the supervisor's totals.
_TOTALS = {
    "steps": "steps",
    "resets": "resets",
    "acquires": "acquired",
    "replacements": "replacing",
    "starts": "worker started",
    "deaths": "deaths",
    "timeouts": "timeouts",
}


def totals(supervisor: Supervisor) -> dict[str, Counter[str]]:
    """Since this daemon started: for each token in force, the sum of all that it reaches."""
    with supervisor.lock:
        sums = {owner: Counter(supervisor.totals[owner]) for owner in supervisor.sharing.tokens.by_id}
        for name, process in supervisor.processes.items():
            counts = process.counts()
            for owner in {"", supervisor.pool.workers[name].owner or ""} & sums.keys():
                sums[owner]["steps"] += counts["steps"]
                sums[owner]["resets"] += counts["resets"]
    return sums


def report(supervisor: Supervisor, view: View, started: float) -> dict[str, Any]:
    """For a named token, every list and count has only what is its own."""
    with view.changing() as pool:
        alive = (pool.workers[name] for name in supervisor.processes)
        workers = [_worker(supervisor, worker) for worker in alive if view.reaches(worker.owner)]
        held, counts = pool.leases.held(), totals(supervisor).get(view.owner, Counter())
        snapshots = sorted(view.snapshots(), key=lambda one: one.taken)
        tokens: list[dict[str, Any]] = [
            {
                "name": token.name,
                "workers": held[owner],
                "snapshots": count_snapshots(pool.snapshots.counted.get(owner, ())),
                "waiting": len(pool.queue.of(owner)),
                "max_workers": token.max_workers,
            }
            for owner, token in sorted(supervisor.sharing.tokens.by_id.items())
            if view.reaches(owner)
        ]
        status = {
            "protocol": VERSION,
            "started": started,
            "uptime": time.time() - started,
            "cores": supervisor.settings.cores,
            "capacity": pool.capacity,
            "room": view.room()[0],
            "leases": sum(token["workers"] for token in tokens),
            "waiting": sum(token["waiting"] for token in tokens),
            "draining": pool.draining,
            "start_method": supervisor.starter.method,
            "snapshots": sum(token["snapshots"] for token in tokens),
            "snapshot_list": [_snapshot(one) for one in snapshots if one.id and not one.for_replay],
            "replay_snapshots": sum(one.for_replay for one in snapshots),
            "max_snapshots": supervisor.settings.worker.max_snapshots,
            "envs": list(supervisor.settings.worker.envs),
            "runtimes": dict(supervisor.runtimes),
            **{field: counts[name] for field, name in _TOTALS.items()},
            "tokens": tokens,
            "workers": sorted(workers, key=lambda worker: worker["slot"]),
        }
        crashes = list(supervisor.crashes)
    status["crashes"] = msgspec.to_builtins([one for one in crashes if view.has_worker(one.worker)][-10:])
    for worker in workers:  # outside the lock: it reads a file for each
        with contextlib.suppress(psutil.Error):
            worker["memory"] = worker["pid"] and psutil.Process(worker["pid"]).memory_info().rss
    return status


def _snapshot(snapshot: Snapshot) -> dict[str, Any]:
    now = time.monotonic()
    return {
        "name": snapshot.name,
        "lease": snapshot.lease,
        "token": token_name(snapshot.owner),
        "age": now - snapshot.taken,
        "left": snapshot.expires and max(snapshot.expires - now, 0),
    }


def _worker(supervisor: Supervisor, worker: Worker) -> dict[str, Any]:
    process = supervisor.processes[worker.name]
    lease = supervisor.pool.leases.get(worker.lease or "")
    status = process.status
    starting = status.phase in (
        status_block.STARTING,
        status_block.BUILDING,
    ) and worker.state in (
        State.IDLE,
        State.HELD,
    )
    deadline = status.deadline
    began = deadline - status.allowed_seconds
    return {
        "name": worker.name,
        "slot": worker.slot,
        "pid": status.pid or None,
        "state": "starting" if starting else worker.state.value,
        "busy": max(0.0, time.monotonic() - began) if deadline else 0.0,
        "env": worker.env,
        "runtime": process.assignment.config.runtime_of(worker.env or ""),
        "envs": status.envs if lease else 0,
        "lease": lease and lease.short,
        "holder": lease and lease.holder,
        "token": lease and token_name(lease.owner),
        "restarts": lease.restarts if lease else 0,
        "steps": status.steps,
        "resets": status.resets,
        "step_seconds": status.step_seconds,
        "memory": None,
        "age": time.time() - process.assignment.started,
    }
