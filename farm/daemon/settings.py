"""What `farm serve` was asked for."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from farm.worker.config import Config
from farm_client.farms.address import DEFAULT_PORT, default_state_dir


class CannotServe(Exception):
    """Stops `farm serve` with one line that names the cause and the remedy."""


def usable_cores(root: Path = Path("/sys/fs/cgroup"), groups: Path = Path("/proc/self/cgroup")) -> int:
    """By affinity and by the quota of our cgroup and those above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for paths in _quota_files(root, groups):
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            quota, period = (int(word) for path in paths for word in path.read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _quota_files(root: Path, groups: Path) -> Iterator[list[Path]]:
    """For each cgroup, the files that hold its quota and its period."""
    lines = ["0:cpu:/"]  # a container may see its own group as the root
    with contextlib.suppress(OSError):
        lines += groups.read_text().splitlines()
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:  # version 2
                yield [root / group / "cpu.max"]
            elif "cpu" in controllers.split(","):
                for mount in (root / "cpu", root / controllers):
                    yield [mount / group / "cpu.cfs_quota_us", mount / group / "cpu.cfs_period_us"]


@dataclass(frozen=True)
class Settings:
    worker: Config = field(default_factory=Config)
    host: str = "0.0.0.0"
    port: int = DEFAULT_PORT
    workers: int = field(default_factory=lambda: 4 * usable_cores())
    cores: int = field(default_factory=usable_cores)
    state_dir: Path = field(default_factory=default_state_dir)
    token: str | None = field(default=None, repr=False)  # None: the one in the state directory
    no_auth: bool = False
    tls: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    http: tuple[str, int] | None = None  # host and port
    grace: float = 10.0
    idle_timeout: float = 1200.0
    start_method: Literal["forkserver", "spawn"] = "forkserver"
