"""`farm.ray.launch`, and the handle that it returns."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import re
import secrets
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
import ray.util.client
from ray.exceptions import RayError

from farm.embedded import as_flags
from farm.ray.manager import HEADING, Manager, Plan, Site, nodes, on_node, urls_of
from farm_client.core.options import positive
from farm_client.farms.address import default_state_dir
from farm_client.protocol.errors import FarmFull, FarmUnavailable
from farm_client.protocol.text import printable

_NAMESPACE = "envfarm"
_CALL_SECONDS = 60.0


class RayFleet:
    """Farms on a Ray cluster, from `launch` or `find`. Use it as a context manager, or call `close`.

    Attributes:
        address: The address to pass to `make` or `make_vec`. It names a file on the launching node that lists
            the farms, and is updated as nodes join and leave.
        token: The token of all the farms.
    """

    def __init__(self, manager: Any, plan: Plan) -> None:
        self.address = f"@{plan.file}"
        self.token = plan.token
        self._manager = manager
        self._file = plan.file

    def urls(self) -> list[str]:
        """Returns the present farms' URLs, token included. Use them as the address on other nodes."""
        return urls_of(self._sites(_CALL_SECONDS), self.token)

    def close(self) -> None:
        """Stops every farm with its workers, and gives the CPUs back to Ray."""
        manager, self._manager = self._manager, None
        if manager is None:
            return
        atexit.unregister(self._remove_file)
        if ray.is_initialized():  # or else Ray would start a cluster, just for these calls
            with contextlib.suppress(RayError):
                ray.get(manager.stop.remote(), timeout=_CALL_SECONDS)
            ray.kill(manager)
        self._remove_file()

    def __enter__(self) -> RayFleet:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _remove_file(self) -> None:
        self._file.unlink(missing_ok=True)

    def _sites(self, timeout: float) -> list[Site]:
        if self._manager is None or not ray.is_initialized():
            raise FarmUnavailable("This fleet is closed. Launch a new one.")
        try:
            sites: list[Site] = ray.get(self._manager.sites.remote(), timeout=timeout)
        except RayError as error:
            raise FarmUnavailable(f"The fleet's manager on Ray does not answer. {error}") from None
        return sites

    def _await_farms(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while late := [one for one in self._sites(_CALL_SECONDS) if not (one.report and one.report.url)]:
            for site in late:
                if site.report and site.report.problem:
                    problem = printable(site.report.problem)
                    raise FarmUnavailable(f"The farm on the Ray node {site.host} did not start. {problem}")
            if time.monotonic() > deadline:
                if busy := ", ".join(f"{site.cpus} on {site.host}" for site in late if not site.report):
                    raise FarmFull(
                        f"Ray did not reserve these CPUs within {timeout:g} s: {busy}. "
                        "Ask for fewer cpus, end what holds them, or raise the timeout."
                    )
                hosts = ", ".join(site.host for site in late)
                raise FarmUnavailable(f"The farms on {hosts} took over {timeout:g} s. Raise the timeout.")
            time.sleep(0.1)


def launch(
    *,
    cpus: int | None = None,
    resource: str | None = None,
    labels: Mapping[str, str] | None = None,
    name: str | None = None,
    file: str | os.PathLike[str] | None = None,
    token: str | None = None,
    timeout: float = 120,
    flags: Sequence[str] = (),
    **settings: Any,
) -> RayFleet:
    """Starts a farm on each chosen node of a running Ray cluster. Returns a `RayFleet` once all serve.

    Nodes are chosen by a custom `resource` and by `labels`. Each farm reserves `cpus`, or all that its node
    has, and has `timeout` seconds to start. A fleet with a `name` outlives this process. `file` is where the
    list of farms is written, and `token` is the token of all of them.

    Give flags of `farm serve` as `settings`, as for `farm.local`, or in `flags`, as on a command line. See
    docs/operating/deploying.md.
    """
    token = token or os.environ.get("FARM_TOKEN", "").strip() or secrets.token_hex(24)
    cpus = None if cpus is None else positive("cpus", cpus)
    plan = Plan(
        _choose_file(file, name), token, cpus, resource, dict(labels or {}), [*as_flags(settings), *flags]
    )
    _connect()
    if name is not None and _named(name) is not None:
        raise ValueError(
            f"A fleet named {name!r} is up already. End it with `farm ray down`, or rename this."
        )
    if not any(map(plan.cpus_on, nodes())):
        wanted = [f"the resource {resource!r}"] * bool(resource) + [f"the labels {labels}"] * bool(labels)
        raise FarmFull(f"No Ray node has {' and '.join(['a CPU', *wanted])}. See `ray status`.")
    lasting = {} if name is None else {"name": name, "namespace": _NAMESPACE, "lifetime": "detached"}
    here = on_node(ray.get_runtime_context().get_node_id())  # where the farm file is read
    manager: Any = ray.remote(Manager)
    placed = manager.options(num_cpus=0, max_restarts=-1, scheduling_strategy=here, **lasting)
    fleet = RayFleet(placed.remote(plan), plan)
    try:
        fleet._await_farms(timeout)
    except BaseException:
        fleet.close()
        raise
    if name is None:  # this also keeps `launch().address` from losing its fleet to the garbage collector
        atexit.register(fleet._remove_file)
    return fleet


def find(name: str = "default") -> RayFleet:
    """Returns the `RayFleet` that `farm ray up`, or `launch(name=...)`, has left running."""
    _connect()
    if (manager := _named(name)) is None:
        raise FarmUnavailable(f"This Ray cluster has no fleet named {name!r}. Start one with `farm ray up`.")
    return RayFleet(manager, ray.get(manager.plan.remote(), timeout=_CALL_SECONDS))


def _connect() -> None:
    client: Any = ray.util.client.ray
    if client.is_connected() or os.environ.get("RAY_ADDRESS", "").startswith("ray://"):
        raise ValueError(
            "farm.ray must run on a node of the cluster, not through ray://. Submit it as a job."
        )
    if not ray.is_initialized():
        try:
            ray.init(address="auto", log_to_driver=False, logging_level=logging.ERROR)
        except ConnectionError:
            raise FarmUnavailable("No Ray cluster was found. Run `ray start`, or set RAY_ADDRESS.") from None


def _named(name: str) -> Any:
    try:
        return ray.get_actor(name, namespace=_NAMESPACE)
    except ValueError:
        return None


def _choose_file(file: str | os.PathLike[str] | None, name: str | None) -> Path:
    if name is not None and not re.fullmatch(r"[\w.-]{1,100}", name):
        raise ValueError(f"A fleet's name is made of letters, digits, dots and dashes, unlike {name!r}.")
    if file is not None:
        path = Path(file).expanduser().absolute()
    elif name is not None:
        path = default_state_dir().absolute() / f"ray-{name}.txt"
    else:
        path = Path(tempfile.gettempdir(), f"envfarm-{secrets.token_hex(16)}.txt")
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(HEADING.encode())):
        raise ValueError(f"{printable(str(path))} was not written by farm.ray. Choose another file.")
    return path
