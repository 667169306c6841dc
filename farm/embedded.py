"""`farm.local()`: a private farm that lives no longer than the process that started it."""

from __future__ import annotations

import atexit
import contextlib
import copy
import dataclasses
import os
import secrets
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from farm.cli import serve
from farm.daemon.processes import process
from farm.daemon.settings import CannotServe
from farm.daemon.state_dir import StateDir
from farm.worker.config import close_matches
from farm.worker.process import files, snapshot_files, status_block
from farm_client.building import opening
from farm_client.core.stream import NO_DEADLINE
from farm_client.protocol.errors import FarmUnavailable
from farm_client.protocol.text import printable

_START_SECONDS = 900.0  # it builds the listed envs first
_STOP_SECONDS = 20.0
_OURS = ("host", "state_dir", "owner", "path")  # they make the farm private, and let us clean up after it


class LocalFarm:
    """A running private farm. `farm.local` returns it. Use it as a context manager, or call `close`.

    Attributes:
        address: Its URL, token included, to pass to `make` or `make_vec`.
    """

    def __init__(self, address: str, parts: contextlib.ExitStack) -> None:
        self.address = address  # a URL with the token in it
        self._parts = parts
        self._owner = os.getpid()
        atexit.register(self.close)  # which also keeps `farm.local().address` from the garbage collector

    def close(self) -> None:
        """Stops the farm and removes its folder. In a forked child it does nothing."""
        if os.getpid() == self._owner:
            self._parts.close()
            atexit.unregister(self.close)

    def __enter__(self) -> LocalFarm:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def local(
    workers: int | None = None, *, isolation: Literal["process", "thread"] = "process", **settings: Any
) -> LocalFarm:
    """Starts a private farm on a free loopback port, and returns a `LocalFarm`.

    The farm allows code, and stops when this process exits or dies. `workers` and `settings` are the flags of
    `farm serve`, such as `reuse=True`, `recycle_resets=50`, `imports=["my_envs"]`,
    `envs=["Mine=my_envs:make"]` or `runtimes={"old": "/venvs/old/bin/python"}`. Their `FARM_*`
    variables are ignored. An unknown setting, `host` or `state_dir` raises `TypeError`, a bad value
    `ValueError`, and a farm that cannot start `FarmUnavailable`. Ctrl-C leaves the farm running until this
    process exits, so a handler can still use the envs.

    Workers get this process's working directory, `sys.path` and environment as they are at each `make`,
    except for thread counts. The modules in `imports` are imported with those of this call.

    With `isolation="thread"` the envs run in threads of this process. Breakpoints then work, but calls have
    no deadline and an env's crash ends this process. The envs share its modules, `TMPDIR` and global random
    generators, and get no main thread and no `FARM_SLOT`. Code from `__main__` still gets copies of its
    globals. Recycling frees no memory, `threads` has no effect, and `worker_memory` and `fetch_to` are
    refused. See docs/guide/simulators.md.
    """
    if isolation not in ("process", "thread"):
        raise ValueError(f"isolation must be 'process' or 'thread', not {isolation!r}.")
    if ours := settings.keys() & _OURS:
        raise TypeError(f"A local farm chooses its own {min(ours)}. Use `farm serve` to set it.")
    flags = ["--host=127.0.0.1", *as_flags({"port": 0, "allow_code": True, "workers": workers, **settings})]
    parsed = _parse(flags)
    if isolation == "thread" and parsed["worker_memory"]:
        raise ValueError("worker_memory needs isolation='process': a thread has no memory of its own.")
    token = secrets.token_hex(24)
    with contextlib.ExitStack() as parts:
        folder = Path(tempfile.mkdtemp(prefix="envfarm-"))
        parts.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            if isolation == "thread":
                url = _start_here(parsed, token, folder, parts)
            else:
                url = _start_apart(flags, token, folder, parts)
        except CannotServe as error:
            raise FarmUnavailable(f"The local farm did not start. {printable(str(error))}") from None
        if isolation == "process" and parsed["allow_code"]:
            opening.note_embedded(url, True)
            parts.callback(opening.note_embedded, url, False)
        return LocalFarm(url.replace("://", f"://{token}@", 1), parts.pop_all())


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """Keyword arguments as flags of `farm serve`."""
    options = {one.name: one for one in serve.serve.params if one.name and isinstance(one, click.Option)}
    flags = []
    for name, value in settings.items():
        if name not in options:
            hint = close_matches(name, options.keys() - _OURS)
            raise TypeError(f"There is no setting {name!r}.{hint} Settings are the flags of `farm serve`.")
        option, flag = options[name], options[name].opts[0]
        if value is None:
            continue
        if option.is_flag:
            if not isinstance(value, bool):
                raise ValueError(f"{name} must be True or False, not {value!r}.")
            flags += [flag] * value
        elif option.multiple and isinstance(value, Mapping):
            for key, target in value.items():
                words = [target] if isinstance(target, os.PathLike) else target  # a runtime's command
                is_text = not isinstance(words, list | tuple)
                flags.append(f"{flag}={key}={target if is_text else shlex.join(map(str, words))}")
        elif option.multiple and isinstance(value, Iterable) and not isinstance(value, str):
            flags += [f"{flag}={one}" for one in value]
        else:
            flags.append(f"{flag}={value}")
    return flags


def _parse(flags: list[str]) -> dict[str, Any]:
    """As `farm serve` would, but ignoring the FARM_* variables, which are meant for other farms."""
    options = [copy.copy(option) for option in serve.serve.params]
    for option in options:
        option.envvar = None
    try:
        return click.Command("local", params=options).make_context("local", list(flags)).params
    except click.BadParameter as error:
        name = error.param.name if error.param else "a setting"
        raise ValueError(f"farm.local got a bad value for {name}: {printable(error.message)}") from None


def _start_apart(flags: list[str], token: str, folder: Path, parts: contextlib.ExitStack) -> str:
    """The daemon watches its owner, and cleans up by itself if we are killed."""
    for_other_farms = {option.envvar for option in serve.serve.params}
    environment = {name: value for name, value in os.environ.items() if name not in for_other_farms}
    # Workers see the modules that we see, so factories can be pickled by reference.
    path = [f"--path={os.path.abspath(entry)}" for entry in sys.path]
    command = [sys.executable, process.BOOT, "farm.cli", "serve", f"--state-dir={folder}"]
    with open(folder / "daemon.log", "wb") as log:
        daemon = subprocess.Popen(
            [*command, f"--owner={os.getpid()}", *path, *flags],
            env=environment | {"FARM_TOKEN": token},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,  # Ctrl-C is for the owner, which may want to save and close first
        )
    parts.callback(stop_daemon, daemon, folder)
    assert daemon.stdout
    with daemon.stdout:
        poller = select.poll()
        poller.register(daemon.stdout, select.POLLIN)
        url = daemon.stdout.readline().decode().strip() if poller.poll(_START_SECONDS * 1000) else ""
    if "://" not in url:
        last = (folder / "daemon.log").read_text(errors="replace").strip().rpartition("\n")[2]
        raise CannotServe(last.removeprefix("Error: ") or "Its daemon gave no reason.")
    return url


def stop_daemon(daemon: subprocess.Popen[bytes], folder: Path) -> None:
    """Ends the daemon and its workers, and removes `folder`, its state directory."""
    daemon.terminate()
    if not _wait_through_closes(lambda: daemon.poll() is not None, folder):
        daemon.kill()
        daemon.wait()
    _wait_through_closes(lambda: not _stop_workers(folder), folder)  # there are some if it had been killed
    snapshot_files.end_all(StateDir(folder).snapshots)
    shutil.rmtree(folder, ignore_errors=True)


def _wait_through_closes(condition: Callable[[], bool], folder: Path) -> bool:
    """The time runs only while no worker is closing its envs, which may take minutes."""
    deadline = time.monotonic() + _STOP_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            if not any(map(_is_closing, folder.glob("workers/*"))):
                return False
            deadline = time.monotonic() + _STOP_SECONDS
        time.sleep(0.02)
    return True


def _is_closing(worker: Path) -> bool:
    if (orders := process.open_orders(worker)) is None:
        return False
    os.close(orders)
    return process.is_closing(status_block.open_block(str(worker)))


def _stop_workers(folder: Path) -> bool:
    """Returns whether any was still alive."""
    alive = [fd for fd in map(process.open_orders, folder.glob("workers/*")) if fd is not None]
    for orders in alive:
        process.order(orders, files.STOP)
        os.close(orders)
    return bool(alive)


def _start_here(parsed: dict[str, Any], token: str, folder: Path, parts: contextlib.ExitStack) -> str:
    from farm.daemon.daemon import Daemon  # an owner whose daemon runs apart has no use for Pyro5
    from farm.in_thread import ThreadWorker

    settings = serve._settings(**{name: parsed[name] for name in parsed.keys() - {"owner", "log_format"}})
    config = msgspec.structs.replace(settings.worker, own_process=False, call_timeout=NO_DEADLINE)
    daemon = Daemon(dataclasses.replace(settings, worker=config, token=token, state_dir=folder), ThreadWorker)

    def stop_when_asked() -> None:  # by `close`, or by `farm stop`
        daemon.stop_requested.wait()
        daemon.stop()

    daemon.start()
    stopper = threading.Thread(target=stop_when_asked, name="farm-daemon", daemon=True)
    stopper.start()
    parts.callback(stopper.join)
    parts.callback(daemon.request_stop)
    daemon.try_out()
    return daemon.address.url(with_token=False)
