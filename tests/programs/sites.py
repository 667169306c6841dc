"""A farm and the link to it, seen from outside."""

import contextlib
import re
import socket
import subprocess
import threading
import time
from collections import defaultdict
from types import SimpleNamespace

import psutil

from harness import TOKEN, Box, Relay, wait_until
from teams import farm_token

GRACE = 3  # seconds; a farm waits that long for a holder's stream in any case
LOAD_SECONDS = 20  # for a worker to load a policy, however short its holder's call_timeout
KEPT_FOLDERS = 100  # of workers that have ended


class Link(Relay):
    """Calls `on_message` before it passes on anything, in either direction."""

    def __init__(self, address):
        self.on_message, self.replies_pass = lambda: None, threading.Event()
        self.replies_pass.set()
        super().__init__(address)

    def _pump(self, source, sink, to_client):
        try:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(self.largest_part):
                self.on_message()
                if to_client:
                    self.replies_pass.wait()
                time.sleep(self.delay)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)  # only this half: a client that cancels a request awaits the answer
        except OSError:
            for sock in (source, sink):
                with contextlib.suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)


class Site:
    def __init__(self, folder, flags, path, small_disk):
        self.state, self.scratch, self.small_disk = folder / "state", folder / "tmp", small_disk
        self.state.mkdir(0o700, parents=True)
        self.scratch.mkdir()
        if small_disk:
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "size=8m,mode=700", "tmpfs", self.state], check=True
            )
        limits = "--grace", GRACE, "--call-timeout", LOAD_SECONDS, "--workers", 16
        flags = *limits, "--allow-code", "--preload", "programs.simulators", *flags
        self.box = Box(folder, *flags, environment={"PYTHONPATH": path, "TMPDIR": str(self.scratch)})
        self.link = Link(self.box.address)
        self.locks = defaultdict(threading.Lock)  # for the parts that a fault has taken out of order
        self._tokens, self._workers, self._logged = {None: TOKEN}, [], 0
        self._kept_records = set()

    def address(self, quota=None):
        if quota not in self._tokens:
            added = farm_token(self.state, "add", f"quota{quota}", "--max-workers", quota, "--allow-code")
            self._tokens[quota] = added.stdout.strip()
        return self.link.address.replace(TOKEN, self._tokens[quota])

    def room(self, quota):
        """How many more workers the token with that quota may have."""
        with self.locks["daemon"]:
            (use,) = [one for one in self.box.status()["tokens"] if one["max_workers"] == quota]
        return quota - use["workers"] - use["snapshots"]

    def workers(self):
        """Those that are held, each with its process. While the daemon is away, those that it last named."""
        if self.locks["daemon"].acquire(blocking=False):
            try:
                self._workers = []
                for worker in self.box.held():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        if worker["pid"]:
                            self._workers.append(
                                SimpleNamespace(**worker, process=psutil.Process(worker["pid"]))
                            )
            finally:
                self.locks["daemon"].release()
        return sorted(self._workers, key=lambda worker: worker.slot)

    def is_reused(self, worker):
        return len(re.findall(f" acquired .* worker={worker.name}", self.box.log)) > 1

    def restart(self):
        """A daemon with nothing to adopt refuses a full disk, so this tries as a service manager would."""
        for _ in range(20):
            with contextlib.suppress(AssertionError):
                return self.box.start()
            time.sleep(0.2)
        raise AssertionError("The daemon does not start.")

    def new_log(self):
        """What the daemon has logged since the last call."""
        log, start = self.box.log, self._logged
        self._logged = len(log)
        return log[start:]

    def snapshots(self):
        """Those that clients have asked for."""
        return [path.name for path in (self.state / "snapshots").glob("s*")]

    def temporary(self):
        """What is in the farm's TMPDIR, beyond the empty store and the empty folders of idle workers."""
        store = (self.state / "tmp").resolve()
        idle = {
            link.resolve() for link in self.state.glob("workers/*/tmp") if not (link.parent / "exit").exists()
        }
        found = {*self.scratch.glob("*"), *store.glob("*"), *store.glob("*/*"), *store.glob("t/*/*")}
        return found - {store, store / "t", store / "kept", store / "trash"} - idle

    def leftovers(self, unheard):
        """What should not be there once everything has been closed.

        A farm keeps a lease's record for a holder who may come back, as it must if a release went `unheard`.
        """
        status, records = self.box.status(), {*self.state.glob("leases/*")}
        unfetched = {*(self.state / "tmp").resolve().glob("kept/*")}
        self._kept_records |= records | unfetched if unheard else set()
        left = [f"{status[what]} {what}" for what in ("leases", "waiting", "snapshots") if status[what]]
        try:
            temporary = self.temporary()
        except FileNotFoundError as error:  # it went during the search, so the caller must look again
            return [*left, str(error.filename)]
        files = [*(records | temporary) - self._kept_records, *self.state.glob("snapshots/[rs]*")]
        left += [str(path) for path in files]
        if left:
            return left
        idle = {
            str(self.state / "workers" / one["name"]) for one in status["workers"] if one["state"] == "idle"
        }
        for process in self.box.processes(""):
            if not {*idle, str(self.state / "template")} & set(process.info["cmdline"]):
                left.append(f"process {process.pid}: {' '.join(process.info['cmdline'][3:]).strip()}")
        if (folders := len([*self.state.glob("workers/*")])) > KEPT_FOLDERS + len(idle):
            left.append(f"{folders} folders of workers")
        return left

    def close(self, orderly=True):
        with self.locks["daemon"]:
            self.link.__exit__()
            if not orderly:
                self.box.kill()
            self.box.stop()
            if not orderly:  # a keeper may have started a worker meanwhile
                wait_until(lambda: self.box.stop() or not self.box.processes(""))
