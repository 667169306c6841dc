"""Puts the parts of a daemon together, and takes them apart again."""

from __future__ import annotations

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from farm.daemon import events
from farm.daemon.processes.process import Launcher, worker_environment
from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc import certificate, listener
from farm.daemon.rpc.callers import Farms
from farm.daemon.rpc.gate import Gate
from farm.daemon.settings import CannotServe, Settings
from farm.daemon.state_dir import StateDir
from farm.daemon.web.server import Server
from farm.daemon.web.site import Site
from farm.worker import runtimes
from farm_client.farms.address import Address, is_loopback
from farm_client.protocol.errors import EnvCrashed, FarmError, FarmFull


class Daemon:
    """Serves from `start` until `stop`. Signals and printing are the command's business."""

    def __init__(self, settings: Settings, launch: Launcher | None = None) -> None:
        if settings.no_auth and settings.worker.allow_code and not is_loopback(settings.host):
            raise CannotServe(
                "--no-auth with --allow-code would let anyone on the network run code here. "
                "Drop one of them, or add --host 127.0.0.1."
            )
        self.settings = settings
        self.state = StateDir(settings.state_dir)
        self.stop_requested = threading.Event()
        self.page_url: str | None = None
        self.stuck: list[str] = []  # the workers that `stop` could not end
        self._launch = launch
        self._keep_workers = False
        self._parts = contextlib.ExitStack()

    def start(self) -> None:
        settings = self.settings
        with contextlib.ExitStack() as parts:
            # The port closes last: that tells `farm stop` that the next daemon can start.
            port_parts = parts.enter_context(contextlib.ExitStack())
            sock = port_parts.enter_context(listener.bind(settings.host, settings.port))
            host = socket.gethostname() if settings.host in ("0.0.0.0", "::", "") else settings.host
            interface, port = sock.getsockname()[:2]
            http = parts.enter_context(Server(*settings.http)) if settings.http else None
            self.state.open(interface, port)
            parts.callback(self.state.close)
            self.token = None if settings.no_auth else settings.token or self.state.token()
            tls = certificate.prepare(settings, self.state)
            self.address = Address(
                host, port, self.token, tls is not None, certificate.pin(tls) if tls else None
            )
            self.supervisor = Supervisor(settings, self.state, self._launch)
            self.farms = Farms(self.supervisor, str(self.address), self.token, self.request_stop)
            gate = Gate(self.farms)
            port_parts.callback(gate.close)
            entrance = listener.Listener(sock, gate, self.farms.tickets, tls)
            self.adopted = self.supervisor.start()
            parts.callback(self._stop_supervisor)
            if self.state.full_at_start and not self.adopted:
                raise self.state.full_at_start
            entrance.start()
            port_parts.callback(entrance.stop)
            if http:
                self.page_url = http.start(Site(self.farms, self.supervisor, str(self.address)), tls)
                parts.callback(http.stop)
            self._parts = parts.pop_all()

    def log_start(self) -> None:
        settings = self.settings
        events.event(
            "serving",
            address=str(self.address),
            http=self.page_url,
            capacity=settings.workers,
            adopted=self.adopted,
        )
        if self.state.full_at_start:
            events.warning("state not saved", reason=str(self.state.full_at_start))
        if settings.no_auth:
            events.warning(
                "no authentication", detail="--no-auth: ANYONE who can reach the port can use this farm"
            )

    def try_out(self) -> None:
        """Makes sure that the runtimes and workers can start, and can build the listed envs."""
        config = self.settings.worker
        self._try_runtimes()
        for env in config.envs or ["CartPole-v1"] * bool(config.imports):
            try:
                self.farms.stock.try_out(env)
            except FarmFull:
                return  # adopted leases hold every worker
            except FarmError as error:
                reason = (
                    self._last_words() if isinstance(error, EnvCrashed) else str(error).partition("\n")[0]
                )
                what = f"--env {env} cannot be built" if config.envs else "An --import failed"
                self._fail_check(f"{what}: {reason}")

    def request_stop(self, keep_workers: bool = False) -> None:
        if not self.stop_requested.is_set():
            self._keep_workers = keep_workers
            self.stop_requested.set()

    def stop(self) -> None:
        self._parts.close()
        if self.stuck:
            events.warning("stopped", workers="stuck", names=",".join(self.stuck))
        else:
            events.event("stopped", workers="kept" if self._keep_workers else "stopped")

    def _try_runtimes(self) -> None:
        config, environment = self.settings.worker, worker_environment(self.settings) | {"FARM_SLOT": "0"}
        with ThreadPoolExecutor(self.settings.cores) as pool:
            arguments = config, environment, self.stop_requested
            probes = {name: pool.submit(runtimes.probe, *arguments, name) for name in config.runtimes}
        for name, probe in probes.items():
            try:
                self.supervisor.runtimes[name] = probe.result()
            except FarmError as error:
                self._fail_check(f"--runtime {name} cannot start: {error}")

    def _fail_check(self, reason: str) -> None:
        """With adopted leases it is only a warning.

        Their holders need a daemon, and may well be what uses up the licence or memory that the check lacked.
        """
        if not self.adopted:
            raise CannotServe(reason) from None
        events.warning("check failed", reason=reason)

    def _stop_supervisor(self) -> None:
        self.stuck = self.supervisor.stop(keep_workers=self._keep_workers)

    def _last_words(self) -> str:
        crash = self.supervisor.crashes[-1] if self.supervisor.crashes else None
        if crash and crash.cause == "exited with code 1" and crash.log.strip():
            lines = crash.log.strip().rpartition("Traceback (most recent call last):\n")[2].splitlines()
            raised = " ".join(line for line in lines if not line.startswith(" "))
            return raised.removeprefix("farm_client.protocol.errors.")
        return f"its worker {crash.cause if crash else 'died'}."
