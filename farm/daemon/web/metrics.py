"""Prometheus metrics. No label holds a client's text or a worker's name, so the series stay few."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from farm.daemon.pool.records import State

# Each metric's field in the status, and its help.
_GAUGES = {
    "farm_capacity": ("capacity", "The most worker processes."),
    "farm_leases": ("leases", "Leases that count against the capacity."),
    "farm_waiting_acquires": ("waiting", "Acquires that wait for room."),
    "farm_steps_per_second": ("steps_per_second", "The rate that the page and `farm status` show."),
    "farm_draining": ("draining", "1 if the farm refuses new leases."),
    "farm_snapshots": ("snapshots", "Snapshots that clients have taken."),
    "farm_max_snapshots": ("max_snapshots", "The most of those."),
    "farm_replay_snapshots": ("replay_snapshots", "Snapshots from which a replay would start."),
}
_COUNTERS = {
    "farm_steps": ("steps", "Env steps."),
    "farm_resets": ("resets", "Env resets."),
    "farm_acquires": ("acquires", "Times that a lease was given a worker."),
    "farm_replacements": ("replacements", "Times that a lease asked for a new worker."),
    "farm_worker_starts": ("starts", "Workers started."),
}
_BY_TOKEN = {
    "farm_token_workers": ("workers", "Workers that this token holds."),
    "farm_token_snapshots": ("snapshots", "Snapshots that it holds."),
    "farm_token_waiting_acquires": ("waiting", "Its acquires that wait."),
    "farm_token_max_workers": ("max_workers", "Its quota, if it has one."),
}
_BY_SLOT = {
    "farm_worker_steps": (CounterMetricFamily, "steps", "Env steps of the worker in this slot."),
    "farm_worker_step_seconds": (CounterMetricFamily, "step_seconds", "Time that it has spent stepping."),
    "farm_worker_steps_per_second": (GaugeMetricFamily, "steps_per_second", "Its recent rate."),
    "farm_worker_step_time_seconds": (GaugeMetricFamily, "step_time", "The recent mean time of one step."),
    "farm_worker_memory_bytes": (GaugeMetricFamily, "memory", "Its resident memory."),
    "farm_worker_total_memory_bytes": (GaugeMetricFamily, "total_memory", "With the processes it started."),
    "farm_worker_stuck": (GaugeMetricFamily, "stuck", "1 if it is frozen, or its call is overdue."),
    "farm_worker_busy_seconds": (GaugeMetricFamily, "busy", "How long its current call has run."),
}


class _Farm(Collector):
    def __init__(self, look: Callable[[], dict[str, Any]]) -> None:
        self._look = look

    def collect(self) -> Iterator[Metric]:
        status = self._look()
        for name, (field, text) in _GAUGES.items():
            yield GaugeMetricFamily(name, text, float(status[field]))
        for name, (field, text) in _COUNTERS.items():
            yield CounterMetricFamily(name, text, status[field])

        crashes = CounterMetricFamily("farm_crashes", "Workers that died or timed out.", labels=["kind"])
        crashes.add_metric(["death"], status["deaths"])
        crashes.add_metric(["timeout"], status["timeouts"])
        yield crashes

        counts = Counter(worker["state"] for worker in status["workers"])
        workers = GaugeMetricFamily("farm_workers", "Worker processes.", labels=["state"])
        for state in ("starting", *(state.value for state in State)):
            workers.add_metric([state], counts[state])
        yield workers

        tokens = status["tokens"] if any(token["name"] for token in status["tokens"]) else []
        for name, (field, text) in _BY_TOKEN.items():
            gauge = GaugeMetricFamily(name, text, labels=["token"])
            for token in tokens:
                if token[field] is not None:
                    gauge.add_metric([token["name"]], token[field])
            yield gauge

        for name, (kind, field, text) in _BY_SLOT.items():
            family = kind(name, text, labels=["slot"])
            for worker in status["workers"]:
                family.add_metric([str(worker["slot"])], float(worker[field] or 0))
            yield family


def registry(look: Callable[[], dict[str, Any]], *, with_daemon: bool) -> CollectorRegistry:
    own = CollectorRegistry()
    own.register(_Farm(look))
    if with_daemon:
        ProcessCollector(registry=own)
    return own
