"""What `farm serve` was asked for."""

from __future__ import annotations

import contextlib
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

from farm.worker.config import Config
from farm_client.farms.address import DEFAULT_PORT
from farm_client.farms.tokens import default_state_dir


class CannotServe(Exception):
    """Stops `farm serve` with one line that names the cause and the remedy."""


def usable_cores() -> int:
    """By affinity and by the quota of our cgroup and those above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    root = Path("/sys/fs/cgroup")
    quotas = [[root / "cpu/cpu.cfs_quota_us", root / "cpu/cpu.cfs_period_us"]]
    with contextlib.suppress(OSError):
        own = Path(Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip().lstrip("/"))
        quotas += [[root / group / "cpu.max"] for group in (own, *own.parents)]
    for paths in quotas:
        with contextlib.suppress(OSError, ValueError):  # absent, or "max"
            quota, period = (int(word) for path in paths for word in path.read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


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
    orphan_timeout: float = 60.0
