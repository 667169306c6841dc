"""The actor that puts a `FarmNode` on each chosen Ray node, and lists their farms in the farm file."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from farm.daemon.state_dir import write_private
from farm.ray.node import FarmNode, Report
from farm_client.farms.address import parse

log = logging.getLogger("farm.ray")

HEADING = "# Kept current by farm.ray. Edits are overwritten.\n"
_TICK_SECONDS = 0.25
_STOP_SECONDS = 45.0
_DEVICE_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR",
    "ZE_AFFINITY_MASK",
)  # fmt: skip
_ACTOR_VARIABLES = {
    # Ray would SIGKILL a daemon whose actor ends, and so leave its workers behind.
    "RAY_kill_child_processes_on_worker_exit": "false",
    # Simulators inherit the actor's priority and devices.
    # Once a process is at Ray's nice 15, only root can undo that.
    "RAY_worker_niceness": "0",
    **{f"RAY_EXPERIMENTAL_NOSET_{name}": "1" for name in _DEVICE_VARIABLES},
}


@dataclass(frozen=True)
class Plan:
    file: Path
    token: str = field(repr=False)
    cpus: int | None = None
    resource: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)

    def cpus_on(self, node: dict[str, Any]) -> int:
        """0 for a node that gets no farm."""
        resources, labels = node["Resources"], node.get("Labels") or {}
        has_resource = self.resource is None or resources.get(self.resource)
        if not (node["Alive"] and has_resource and self.labels.items() <= labels.items()):
            return 0
        there = int(resources.get("CPU", 0))
        return min(self.cpus or there, there)


@dataclass
class Site:
    """One chosen node."""

    host: str
    cpus: int
    report: Report | None = None  # None until Ray has found the CPUs


@dataclass
class _Placed:
    site: Site
    actor: Any
    asked: Any = None  # the pending call for its report


nodes: Callable[[], list[dict[str, Any]]] = ray.nodes


def on_node(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)


class Manager:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._nodes: dict[str, _Placed] = {}
        self._written: str | None = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._update()
        threading.Thread(target=self._run, daemon=True).start()

    def plan(self) -> Plan:
        return self._plan

    def sites(self) -> list[Site]:
        with self._lock:
            return [dataclasses.replace(placed.site) for placed in self._nodes.values()]

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            self._plan.file.unlink(missing_ok=True)
            # An actor that still waits for its CPUs has nothing to stop, and would never answer.
            stops = [placed.actor.stop.remote() for placed in self._nodes.values() if placed.site.report]
            ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
            while self._nodes:
                ray.kill(self._nodes.popitem()[1].actor)

    def _run(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            try:
                self._update()
            except Exception:  # a full disk, say: the farms still need their manager
                log.exception("The fleet could not be brought up to date.")
                self._stopped.wait(5)

    def _update(self) -> None:
        chosen = {node["NodeID"]: node for node in nodes() if self._plan.cpus_on(node)}
        with self._lock:
            if self._stopped.is_set():
                return
            for node_id in self._nodes.keys() - chosen.keys():
                ray.kill(self._nodes.pop(node_id).actor)
            for node_id, node in chosen.items():
                if node_id not in self._nodes:
                    site = Site(node["NodeManagerAddress"], self._plan.cpus_on(node))
                    self._nodes[node_id] = _Placed(site, self._start_actor(node_id, site))
                self._poll(node_id, self._nodes[node_id])
            self._write()

    def _start_actor(self, node_id: str, site: Site) -> Any:
        options = {"num_cpus": site.cpus, "scheduling_strategy": on_node(node_id)}
        actor: Any = ray.remote(FarmNode)
        placed = actor.options(runtime_env={"env_vars": _ACTOR_VARIABLES}, **options)
        return placed.remote(site.host, site.cpus, self._plan.token, self._plan.flags)

    def _poll(self, node_id: str, placed: _Placed) -> None:
        """Never waits: one slow node must not hold up the others."""
        if placed.asked is not None:
            if not ray.wait([placed.asked], timeout=0)[0]:
                return
            try:
                placed.site.report = ray.get(placed.asked)
            except RayError as error:
                was_up = placed.site.report and placed.site.report.url
                reason = str(error).strip().rpartition("\n")[2]
                placed.site.report = None if was_up else Report(problem=reason)
                with contextlib.suppress(RayError):
                    ray.kill(placed.actor)
                placed.actor = self._start_actor(node_id, placed.site)
        placed.asked = placed.actor.report.remote()

    def _write(self) -> None:
        urls = urls_of([placed.site for placed in self._nodes.values()], self._plan.token)
        text = HEADING + "".join(f"{url}\n" for url in urls)
        if text != self._written or not self._plan.file.exists():
            self._plan.file.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_private(self._plan.file, text.encode())
            self._written = text


def urls_of(sites: list[Site], token: str) -> list[str]:
    addresses = [parse(site.report.url) for site in sites if site.report and site.report.url]
    return [dataclasses.replace(address, token=token).url(with_token=True) for address in addresses]
