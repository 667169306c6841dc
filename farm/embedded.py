"""`farm.local()`: a private farm that lives no longer than the process that started it."""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from farm.daemon import process
from farm.worker import files
from farm_client.protocol.errors import FarmUnavailable
from farm_client.protocol.text import printable

_START_SECONDS = 900.0  # it builds the listed envs first
_STOP_SECONDS = 20.0
_RENAMED = {"imports": "import", "envs": "env"}


class LocalFarm:
    """Use it as a context manager, or call `close`. `address` is a URL with the token in it."""

    def __init__(self, flags: list[str]) -> None:
        token, folder = secrets.token_hex(24), Path(tempfile.mkdtemp(prefix="envfarm-"))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FARM_")}
        # Workers see the modules that we see, so factories can be pickled by reference.
        path = [f"--path={os.path.abspath(entry)}" for entry in sys.path]
        command = [sys.executable, process.BOOT, "farm.cli", "serve", "--host=127.0.0.1", "--port=0"]
        with open(folder / "daemon.log", "wb") as log:
            daemon = subprocess.Popen(
                [*command, f"--state-dir={folder}", f"--owner={os.getpid()}", *path, *flags],
                env=environment | {"FARM_TOKEN": token},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the owner, which may want to save and close first
            )
        self.close = weakref.finalize(self, _stop, daemon, folder, os.getpid())
        _running.add(self)
        assert daemon.stdout
        try:
            with daemon.stdout:
                poller = select.poll()
                poller.register(daemon.stdout, select.POLLIN)
                url = daemon.stdout.readline().decode().strip() if poller.poll(_START_SECONDS * 1000) else ""
            if "://" not in url:
                lines = (folder / "daemon.log").read_text(errors="replace").strip().splitlines() or [
                    "no word"
                ]
                raise FarmUnavailable(f"The local farm did not start. {printable(lines[-1])}")
        except BaseException:
            self.close()
            raise
        self.address = url.replace("://", f"://{token}@", 1)

    def __enter__(self) -> LocalFarm:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
        _running.discard(self)


_running: set[LocalFarm] = set()  # `farm.local().address` must not lose its farm to the garbage collector


def local(workers: int | None = None, **settings: Any) -> LocalFarm:
    """Starts a farm on a free loopback port. It allows code, and stops when this process exits or dies.

    `settings` are the flags of `farm serve`, such as `reuse=True`, `recycle_resets=50`,
    `imports=["my_envs"]` or `envs=["Mine=my_envs:make"]`.
    """
    flags = []
    settings = {"allow_code": True, "workers": workers, **settings}
    for name, value in settings.items():
        flag = "--" + _RENAMED.get(name, name).replace("_", "-")
        if isinstance(value, Mapping):
            value = [f"{key}={target}" for key, target in value.items()]
        if value is True:
            flags.append(flag)
        elif value is not None and value is not False:
            several = isinstance(value, Iterable) and not isinstance(value, str)
            flags += [f"{flag}={one}" for one in (value if several else [value])]
    return LocalFarm(flags)


def _stop(daemon: subprocess.Popen[bytes], folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # a forked child is exiting
        return
    daemon.terminate()
    try:
        daemon.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
    deadline = time.monotonic() + _STOP_SECONDS
    for worker in folder.glob("workers/*"):  # left only if the daemon had been killed
        while (orders := process.open_orders(worker)) is not None and time.monotonic() < deadline:
            process.order(orders, files.STOP)
            os.close(orders)
            time.sleep(0.02)
    with contextlib.suppress(OSError):
        shutil.rmtree(folder)
