"""A `farm serve` of any version, known only by its command line and its ports."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import Pyro5.api
from compatibility.releases import Version

from harness import TOKEN, wait_until

WITH_ORIGINS = ("--import", "compatibility.origin")  # `version_of` then knows the workers too


class Farm:
    """With `token=None` it makes one, and keeps it in its state directory."""

    def __init__(self, version, folder, *flags, token=TOKEN):
        self.folder, self.state, self.port = folder, folder / "state", 0
        self._flags, self._origins = [str(flag) for flag in flags], folder / "origins"
        self._variables = {"ORIGINS_FOLDER": str(self._origins)} | ({"FARM_TOKEN": token} if token else {})
        self._left_running = []
        self._origins.mkdir()
        try:
            self.start(version)
        except BaseException:
            self.close()
            raise

    def start(self, version):
        """Also after the last daemon has gone, on the same port and state directory."""
        out, log = self.folder / "stdout", self.folder / "stderr"
        place = ["--host", "127.0.0.1", "--port", str(self.port), "--state-dir", str(self.state)]
        with out.open("w") as stdout, log.open("a") as stderr:
            self.daemon = subprocess.Popen(
                [sys.executable, "-m", "compatibility.origin", "serve", *place, *self._flags],
                env=version.environment(**self._variables),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        wait_until(lambda: out.read_text().endswith("\n") or self.daemon.poll() is not None, 60, "the URL")
        urls = re.findall(r"\w+://\S+", out.read_text())
        assert urls, log.read_text()
        assert self.version_of(self.daemon.pid) == version, "the daemon runs another version"
        self.version, self.url, self.page = version, urls[0], urls[1] if urls[1:] else None
        self.port = urlsplit(self.url).port
        self.token = self._variables.get("FARM_TOKEN") or (self.state / "token").read_text().strip()
        self.address = self.url.replace("://", f"://{self.token}@")

    def upgrade(self, version, *, crash=False):
        """Puts another daemon in this one's place, and leaves the workers running."""
        self._left_running += psutil.Process(self.daemon.pid).children(recursive=True)
        if crash:
            self.daemon.kill()
        else:
            self.command(version, "stop", "--keep-workers", self.url)
        self.daemon.wait(30)
        self.start(version)

    def close(self):
        self.daemon.terminate()
        try:
            self.daemon.wait(30)
        finally:
            self.daemon.kill()
            for process in self._left_running:  # in case they were never adopted
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def command(self, version, *arguments):
        """What that version's `farm` command prints."""
        result = subprocess.run(
            [sys.executable, "-m", "farm", *arguments],
            env=version.environment(FARM_TOKEN=self.token),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def proxy(self):
        proxy = Pyro5.api.Proxy(f"PYRO:farm@127.0.0.1:{self.port}")
        proxy._pyroHandshake, proxy._pyroTimeout = self.token, 60
        return proxy

    def call(self, method, *args, **kwargs):
        with self.proxy() as proxy:
            return getattr(proxy, method)(*args, **kwargs)

    def held(self):
        return [worker for worker in self.call("status")["workers"] if worker["lease"]]

    def version_of(self, pid):
        (root,) = (self._origins / str(pid)).read_text().splitlines()  # both packages come from one folder
        return Version(Path(root))

    def versions_held(self):
        return {self.version_of(worker["pid"]) for worker in self.held()}

    def versions_ever(self):
        """Of every daemon and worker so far."""
        return {self.version_of(file.name) for file in self._origins.iterdir() if file.stat().st_size}
