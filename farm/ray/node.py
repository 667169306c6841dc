"""The actor on each node: it holds the farm's CPUs, and keeps its daemon running."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

from farm.daemon.processes import process
from farm.embedded import stop_daemon
from farm_client.farms.address import parse

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0


@dataclass(frozen=True)
class Report:
    url: str | None = None  # with no token. It stays the same across restarts
    problem: str | None = None


class FarmNode:
    def __init__(self, host: str, cpus: int, token: str, flags: list[str]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="envfarm-"))
        self._environment = {name: text for name, text in os.environ.items() if not name.startswith("FARM_")}
        # As variables, so that the caller's flags win.
        self._environment |= {"FARM_HOST": host, "FARM_PORT": "0", "FARM_TOKEN": token}
        self._environment |= {"FARM_CORES": str(cpus), "FARM_WORKERS": str(4 * cpus)}
        # Workers see what the job's runtime environment has brought to this node.
        path = [f"--path={os.path.abspath(entry)}" for entry in sys.path]
        self._command = [sys.executable, process.BOOT, "farm.cli", "serve", *path, *flags]
        self._command += [f"--state-dir={self._folder}", f"--owner={os.getpid()}"]
        self._report = Report()
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._daemon = self._start()
        threading.Thread(target=self._keep_running, daemon=True).start()

    def report(self) -> Report:
        return self._report

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            stop_daemon(self._daemon, self._folder)

    def _start(self) -> subprocess.Popen[bytes]:
        # In a session of its own it outlives this actor, just long enough to stop its workers.
        return subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )

    def _keep_running(self) -> None:
        pause = _SHORTEST_PAUSE
        while True:
            pause = _SHORTEST_PAUSE if self._follow(self._daemon) else min(2 * pause, _LONGEST_PAUSE)
            self._stopped.wait(pause)
            with self._lock:
                if self._stopped.is_set():
                    return
                self._daemon = self._start()

    def _follow(self, daemon: subprocess.Popen[bytes]) -> bool:
        """Returns when the daemon has ended, and tells whether it ever served."""
        assert daemon.stdout and daemon.stderr
        last_words = ["no word"]

        def copy_log() -> None:  # into Ray's log of this actor, which Ray rotates
            for line in daemon.stderr or ():
                last_words[0] = line.decode(errors="replace").strip() or last_words[0]
                print(last_words[0], file=sys.stderr)

        copier = threading.Thread(target=copy_log, daemon=True)
        copier.start()
        with daemon.stdout, daemon.stderr:
            if url := daemon.stdout.readline().decode().strip():
                self._environment["FARM_PORT"] = str(parse(url).port)  # where its holders will look for it
                self._report = Report(url)
            daemon.wait()
            copier.join()
        if not url:
            self._report = Report(self._report.url, last_words[0])
        return bool(url)
