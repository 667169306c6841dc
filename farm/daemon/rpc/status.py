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

# A call is stuck once it has run this long, and as long as so many of its worker's usual steps.
_STUCK_SECONDS, _STUCK_STEPS = 10.0, 5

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


def _totals(supervisor: Supervisor, view: View) -> Counter[str]:
    """Since this daemon started."""
    sums = Counter(supervisor.totals[view.owner])
    for name, process in supervisor.processes.items():
        if view.reaches(supervisor.pool.workers[name].owner):
            sums.update(process.counts())
    return sums


def report(supervisor: Supervisor, view: View, started: float) -> dict[str, Any]:
    """For a named token, every list and count has only what is its own."""
    with view.changing() as pool:
        alive = (pool.workers[name] for name in supervisor.processes)
        workers = [_worker(supervisor, worker) for worker in alive if view.reaches(worker.owner)]
        keepers = {name: process.status.keeper for name, process in supervisor.processes.items()}
        in_rows = sum(worker["steps_per_second"] for worker in workers)
        held, counts = pool.leases.held(), _totals(supervisor, view)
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
            "steps_per_second": in_rows + supervisor.rates.of_ended_leases(view.owner),
            "tokens": tokens,
            "workers": sorted(workers, key=lambda worker: worker["slot"]),
        }
        crashes = list(supervisor.crashes)
    status["crashes"] = msgspec.to_builtins([one for one in crashes if view.has_worker(one.worker)][-10:])
    families = supervisor.families.of([keeper for keeper in keepers.values() if keeper])
    for worker in workers:  # outside the lock: it reads files for each
        with contextlib.suppress(psutil.Error):
            if worker["pid"]:
                process = psutil.Process(worker["pid"])
                worker["memory"] = process.memory_info().rss
                worker["total_memory"] = max(worker["memory"], families.get(keepers[worker["name"]], 0))
                worker["stuck"] |= process.status() == psutil.STATUS_STOPPED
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
    busy = max(0.0, time.monotonic() - (deadline - status.allowed_seconds)) if deadline else 0.0
    pace = supervisor.rates.of(worker.name, worker.lease)
    step_time = pace.step_time or (status.steps and status.step_seconds / status.steps) or None
    is_overdue = busy > max(_STUCK_SECONDS, _STUCK_STEPS * status.envs * (step_time or 0))
    return {
        "name": worker.name,
        "slot": worker.slot,
        "pid": status.pid or None,
        "state": "starting" if starting else worker.state.value,
        "busy": busy,
        "stuck": is_overdue or _is_frozen(status),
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
        "steps_per_second": pace.steps_per_second,
        "step_time": step_time,
        "memory": None,
        "total_memory": None,
        "age": time.time() - process.assignment.started,
    }


def _is_frozen(status: status_block.Status) -> bool:
    """Between two calls, where it has no deadline: its holder's request lies unread."""
    if not status.attached or status.deadline:
        return False
    return time.monotonic() - max(status.quiet_since, status.awake) > 2 * status_block.AWAKE_SECONDS
