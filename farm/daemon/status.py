"""What a farm is doing, as the plain data that `Farm.status` returns. It holds no secret."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import msgspec
import psutil

from farm.daemon.model import State
from farm.daemon.supervisor import Supervisor
from farm.daemon.workers import Worker
from farm.worker.process import status_block
from farm_client.protocol import VERSION

# Each count's name here, and in the supervisor's totals.
_TOTALS = {
    "acquires": "acquired",
    "replacements": "replacing",
    "starts": "worker started",
    "deaths": "deaths",
    "timeouts": "timeouts",
}


def total(supervisor: Supervisor, what: str) -> int:
    """Of "steps" or "resets", since this daemon started."""
    with supervisor.lock:
        return supervisor.totals[what] + sum(one.counts()[what] for one in supervisor.processes.values())


def snapshot(supervisor: Supervisor, started: float) -> dict[str, Any]:
    with supervisor.changing() as pool:
        workers = [_worker(supervisor, pool.workers[name]) for name in supervisor.processes]
        status = {
            "protocol": VERSION,
            "started": started,
            "uptime": time.time() - started,
            "cores": supervisor.settings.cores,
            "capacity": pool.capacity,
            "room": pool.room,
            "leases": pool.reserved,
            "waiting": len(pool.queue),
            "draining": pool.draining,
            "start_method": supervisor.starter.method,
            **supervisor.snapshots.counts(),
            "max_snapshots": supervisor.settings.worker.max_snapshots,
            "envs": list(supervisor.settings.worker.envs),
            "steps": total(supervisor, "steps"),
            "resets": total(supervisor, "resets"),
            **{field: supervisor.totals[name] for field, name in _TOTALS.items()},
            "workers": sorted(workers, key=lambda worker: worker["slot"]),
            "crashes": msgspec.to_builtins(list(supervisor.crashes)[-10:]),
        }
    for worker in workers:  # outside the lock: it reads a file for each
        with contextlib.suppress(psutil.Error):
            worker["memory"] = worker["pid"] and psutil.Process(worker["pid"]).memory_info().rss
    return status


def _worker(supervisor: Supervisor, worker: Worker) -> dict[str, Any]:
    process = supervisor.processes[worker.name]
    lease = supervisor.pool.leases.get(worker.lease or "")
    status = process.status
    starting = status[status_block.PHASE] in (
        status_block.STARTING,
        status_block.BUILDING,
    ) and worker.state in (
        State.IDLE,
        State.HELD,
    )
    deadline = status[status_block.DEADLINE]
    began = deadline - status[status_block.ALLOWED_SECONDS]
    return {
        "name": worker.name,
        "slot": worker.slot,
        "pid": int(status[status_block.PID]) or None,
        "state": "starting" if starting else worker.state.value,
        "busy": max(0.0, time.monotonic() - began) if deadline else 0.0,
        "env": worker.env,
        "envs": int(status[status_block.ENVS]) if lease else 0,
        "lease": lease and lease.short,
        "holder": lease and lease.holder,
        "restarts": lease.restarts if lease else 0,
        "steps": int(status[status_block.STEPS]),
        "resets": int(status[status_block.RESETS]),
        "step_seconds": status[status_block.STEP_SECONDS],
        "memory": None,
        "age": time.time() - process.assignment.started,
    }
