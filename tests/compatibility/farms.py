"""A `farm serve` of any version, known only by its command line and its ports."""

import contextlib
import re
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import Pyro5.api

from harness import TOKEN, wait_until


class Farm:
    """With `token=None` it makes one, and keeps it in its state directory."""

    def __init__(self, version, folder, *flags, token=TOKEN):
        self.folder, self.state, self.port = folder, folder / "state", 0
        self._flags = [str(flag) for flag in flags]
        self._variables = {"FARM_TOKEN": token} if token else {}
        self._left_running = []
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
                [sys.executable, "-m", "farm", "serve", *place, *self._flags],
                env=version.environment(**self._variables),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        wait_until(lambda: out.read_text().endswith("\n") or self.daemon.poll() is not None, 60, "the URL")
        urls = re.findall(r"\w+://\S+", out.read_text())
        assert urls, log.read_text()
        self.url, self.page = urls[0], urls[1] if urls[1:] else None
        self.port = urlsplit(self.url).port
        self.token = self._variables.get("FARM_TOKEN") or (self.state / "token").read_text().strip()
        self.address = self.address_for(self.token)

    def address_for(self, token):
        return self.url.replace("://", f"://{token}@")

    def upgrade(self, version, *, crash=False):
        """Puts another daemon in this one's place, and leaves the workers running."""
        self._left_running += self.processes()
        if crash:
            self.daemon.kill()
        else:
            self.command(version, "stop", "--keep-workers", self.url)
        self.daemon.wait(30)
        self.start(version)

    def processes(self):
        """The release names the state directory in the command line of each, also of those with no parent."""
        mark = f"{self.state}/"
        found = psutil.process_iter(["cmdline"])
        return [one for one in found if any(word.startswith(mark) for word in one.info["cmdline"] or ())]

    def close(self):
        self.daemon.terminate()
        try:
            self.daemon.wait(30)
        finally:
            self.daemon.kill()
            for process in self._left_running:  # in case the next daemon did not stop them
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
