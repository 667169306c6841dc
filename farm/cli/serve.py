"""`farm serve`."""

from __future__ import annotations

import contextlib
import gc
import importlib
import math
import os
import re
import shlex
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click

from farm.cli.control import describe_stuck
from farm.daemon import events
from farm.daemon.settings import CannotServe, Settings, usable_cores
from farm.worker.config import Config, Runtime
from farm_client.farms.address import DEFAULT_PORT, default_state_dir
from farm_client.protocol.text import printable

if TYPE_CHECKING:
    from farm.daemon.daemon import Daemon

_DESCRIPTORS_PER_WORKER = 3  # its keeper's FIFO, its status block, and its holder's call
_COUNT = {"type": click.IntRange(min=1), "metavar": "N"}
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def seconds(text: Any) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise click.BadParameter(f"{text!r} is not a number of seconds.")


def timeout(text: Any) -> float:
    if not seconds(text):
        raise click.BadParameter("It must be above 0.")
    return float(text)


def size(text: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(text).strip().lower())
    count = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ") if match else 0
    if not 1 <= count < math.inf:
        raise click.BadParameter(f"{text!r} is not a size such as 500MB or 2GiB.")
    return int(count)


def memory_limit(text: Any) -> int:
    if size(text) < 1 << 20:
        raise click.BadParameter(f"No worker fits in {size(text)} bytes. Give a unit, as in 500MB or 2GiB.")
    return size(text)


def http_address(text: Any) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]:|([^:]+):)?([0-9]{1,5})", str(text).strip())
    if not match or int(match[3]) > 65535:
        raise click.BadParameter(f"{text!r} is not a port, or HOST:PORT such as 0.0.0.0:8080.")
    return match[1] or match[2] or "127.0.0.1", int(match[3])


class _Line(click.types.StringParamType):
    envvar_list_splitter = "\n"  # a command has spaces


def _flag(name: str, *declarations: str, **attributes: Any) -> Callable[[Any], Any]:
    variable = "FARM_" + name.removeprefix("--").upper().replace("-", "_")
    attributes.setdefault("show_default", True)
    return click.option(name, *declarations, envvar=variable, show_envvar=True, **attributes)


@click.command()
@_flag("--host", default="0.0.0.0", metavar="HOST", help="The interface to listen on.")
@_flag(
    "--port", default=DEFAULT_PORT, type=click.IntRange(0, 65535), metavar="PORT", help="0 picks a free port."
)
@_flag("--workers", **_COUNT, show_default="4 per core", help="The most worker processes.")
@_flag(
    "--cores",
    **_COUNT,
    show_default="the usable ones",
    help="The number of cores that clients assume when they spread envs over workers.",
)
@_flag(
    "--state-dir",
    type=Path,
    metavar="DIR",
    show_default="~/.local/state/envfarm",
    help="Where state is kept.",
)
@_flag(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="Import this module in each worker, e.g. to register envs. Repeatable.",
)
@_flag(
    "--preload",
    multiple=True,
    metavar="MODULE",
    help="Like --import, but imported once, before workers are forked.",
)
@_flag(
    "--start-method",
    default="forkserver",
    type=click.Choice(["forkserver", "spawn"]),
    help="Fork workers from a warm process, or start each as a fresh interpreter.",
)
@_flag(
    "--env",
    "envs",
    multiple=True,
    metavar="ID|NAME=module:callable",
    help="Serve only the envs given with this flag. Repeatable.",
)
@_flag(
    "--runtime",
    "runtimes",
    multiple=True,
    type=_Line(),
    metavar="NAME=COMMAND",
    help="Another Python, in which envs run whose id, --env or --import ends in @NAME. Repeatable.",
)
@_flag("--allow-code", is_flag=True, help="Let clients run their own Python code on this machine.")
@_flag("--reuse", is_flag=True, help="Reuse a closed env's object for a later `make`.")
@_flag("--no-auth", is_flag=True, help="Ask for no token.")
@_flag("--tls", is_flag=True, help="Require TLS. The farm makes its own certificate and keeps it.")
@_flag("--tls-cert", type=_FILE, help="Your own certificate, as PEM.")
@_flag("--tls-key", type=_FILE, help="Its key.")
@_flag("--tls-client-ca", type=_FILE, help="Require client certificates signed by this CA.")
@_flag(
    "--http",
    type=http_address,
    metavar="[HOST:]PORT",
    help="Serve health, metrics and a page. HOST defaults to loopback.",
)
@_flag(
    "--call-timeout",
    default=600,
    type=timeout,
    metavar="SECONDS",
    help="The default time limit of a call, such as a step.",
)
@_flag("--grace", default=10, type=seconds, help="How long a disconnected client keeps its worker.")
@_flag(
    "--idle-timeout",
    default=1200,
    type=seconds,
    help="How long a client may make no call before a waiting client gets its worker.",
)
@_flag(
    "--orphan-timeout", default=60, type=seconds, help="How long a worker lives with no daemon and no client."
)
@_flag("--recycle-resets", **_COUNT, help="Replace a worker after this many resets of an env.")
@_flag("--recycle-steps", **_COUNT, help="Replace a worker after this many steps for each env.")
@_flag("--recycle-memory", type=size, help="Replace a worker that has grown this much, such as 2GiB.")
@_flag(
    "--worker-memory",
    type=memory_limit,
    metavar="SIZE",
    help="Kill a worker whose processes use more than this, such as 4GiB.",
)
@_flag(
    "--max-snapshots",
    type=click.IntRange(min=0),
    metavar="N",
    show_default="2 per worker, at least 256",
    help="The most snapshots that clients may hold. 0 also turns off the automatic ones for replay.",
)
@_flag("--threads", default=1, **_COUNT, help="BLAS and OpenMP threads in each worker.")
@_flag(
    "--start-concurrency",
    **_COUNT,
    show_default="4 per core, at least 16",
    help="The most envs that are built at once.",
)
@_flag(
    "--log-format",
    default="text",
    type=click.Choice(["text", "json"]),
    help="The format of the log on stderr.",
)
@click.option("--owner", type=int, hidden=True)  # these two are for `farm.local`
@click.option("--path", multiple=True, hidden=True)
def serve(owner: int | None, log_format: str, **flags: Any) -> None:
    """Run a farm, and print the URL to reach it by.

    The token is FARM_TOKEN, or else made once and kept in the state directory. SIGTERM and Ctrl-C stop
    the workers too. After a crash or SIGHUP, the workers keep running, and the same command takes them
    over. Exits with 0 once stopped, 1 if it cannot start or cannot end a worker, and 2 for a bad flag.

    \b
    Example:
      farm serve --port 20099 --import my_envs
    """
    try:
        importlib.import_module("Pyro5")
    except ValueError as error:
        raise click.ClickException(f"{printable(str(error))}. Correct or unset that variable.") from None
    from farm.daemon.daemon import Daemon  # the other commands have no use for Pyro5

    gc.freeze()  # the modules stay for good, so no collection need go through them
    try:
        daemon = Daemon(_settings(**flags))
        _handle_signals(daemon, log_format)
        events.hold()
        _raise_descriptor_limit(daemon.settings.workers)
        daemon.start()
        try:
            _serve(daemon, owner, log_format)
        finally:
            daemon.stop()
    except CannotServe as error:
        raise click.ClickException(printable(str(error))) from None
    if daemon.stuck:
        raise click.ClickException(describe_stuck(daemon.stuck))
    if owner is not None and os.getppid() != owner:
        shutil.rmtree(daemon.state.path, ignore_errors=True)


def _handle_signals(daemon: Daemon, log_format: str) -> None:
    def hang_up() -> None:
        if not daemon.stop_requested.is_set():
            events.log_to_stderr(log_format)  # the start-up check may still be running
            events.warning("hangup", detail="SIGHUP: the workers are left to the next daemon")
            daemon.request_stop(keep_workers=True)

    # In threads, since a handler may interrupt the holder of a lock that these need.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: threading.Thread(target=daemon.request_stop).start())
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, lambda *_: threading.Thread(target=hang_up).start())


def _serve(daemon: Daemon, owner: int | None, log_format: str) -> None:
    failures: list[CannotServe] = []

    def announce() -> None:
        try:
            daemon.try_out()
        except CannotServe as error:
            if not daemon.stop_requested.is_set():
                failures.append(error)
            daemon.request_stop()
        else:
            events.log_to_stderr(log_format)
            daemon.log_start()
            with contextlib.suppress(OSError):  # stdout may be a file on a full disk
                _print_url(daemon, bare=owner is not None)

    threading.Thread(target=announce, daemon=True).start()  # a slow constructor must not delay a signal
    while not daemon.stop_requested.wait(0.5) and owner in (None, os.getppid()):
        pass
    if failures:
        raise failures[0]


def _print_url(daemon: Daemon, *, bare: bool) -> None:
    on_terminal = sys.stdout.isatty()
    url = daemon.address.url(with_token=on_terminal)
    if bare:
        click.echo(url)
        return
    banner, page = f"Serving on {url}", daemon.page_url
    if daemon.token and not on_terminal:
        banner += f" with the token in {'FARM_TOKEN' if daemon.settings.token else daemon.state.token_file}"
    elif daemon.token and page:
        page += f"#token={quote(daemon.token, safe='')}"  # a browser never sends a fragment
    click.echo(f"{banner}\nWatch it at {page}" if page else banner)


def _settings(
    envs: tuple[str, ...],
    imports: tuple[str, ...],
    path: tuple[str, ...],
    runtimes: tuple[str, ...],
    **flags: Any,
) -> Settings:
    flags["start_concurrency"] = flags["start_concurrency"] or max(16, 4 * usable_cores())
    flags["workers"] = flags["workers"] or 4 * (flags["cores"] or usable_cores())
    flags["state_dir"] = flags["state_dir"] or default_state_dir()
    if flags["max_snapshots"] is None:
        flags["max_snapshots"] = max(256, 2 * flags["workers"])
    flags["preload"] = tuple(_split(flags["preload"]))
    if any("@" in module for module in flags["preload"]):
        raise CannotServe("--preload is for the farm's own Python. For a runtime use --import MODULE@NAME.")
    for_workers = {name: flags.pop(name) for name in Config.__struct_fields__ if name in flags}
    config = Config(
        imports=(*for_workers["preload"], *(module for module in _split(imports) if "@" not in module)),
        runtimes=listed_runtimes(runtimes, _split(imports)),
        envs=dict(map(listed_env, _split(envs))),
        path=path or (os.getcwd(),),
        **for_workers,
    )
    for name, target in config.envs.items():
        if "@" in (target or name) and not config.runtime_of(name) and not name.startswith("gem:"):
            raise CannotServe(f"--env {name} needs --runtime {(target or name).rpartition('@')[2]}=COMMAND.")
    given = {name: value for name, value in flags.items() if value is not None}
    return Settings(config, token=os.environ.get("FARM_TOKEN", "").strip() or None, **given)


def _split(values: tuple[str, ...]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def listed_env(text: str) -> tuple[str, str | None]:
    name, named, target = text.partition("=")
    fit = name and name.isprintable() and not name.startswith("<")
    if not fit or (named and not re.fullmatch(r"[\w.]+:[\w.]+(@[\w.-]+)?", target)):
        raise CannotServe(f"--env {text!r} must be an env's id, or read NAME=module:callable.")
    return name, target or None


def listed_runtimes(runtimes: Iterable[str], imports: Iterable[str]) -> dict[str, Runtime]:
    commands: dict[str, tuple[str, ...]] = {}
    for text in filter(None, map(str.strip, runtimes)):
        name, _, command = text.partition("=")
        try:
            words = [os.path.expanduser(word) for word in shlex.split(command)]
        except ValueError as error:
            raise CannotServe(f"--runtime {name}: its command cannot be split. {error}.") from None
        if not (words and re.fullmatch(r"[\w.-]+", name)):
            raise CannotServe(f"--runtime {text!r} must read NAME=COMMAND, as in old=/venvs/old/bin/python.")
        if name in commands:
            raise CannotServe(f"--runtime {name} is given twice. Give each runtime a name of its own.")
        if re.match(r"\w+=", words[0]):
            words.insert(0, "env")
        # A worker may have another working folder.
        commands[name] = os.path.abspath(words[0]) if os.sep in words[0] else words[0], *words[1:]
    modules = [one.rpartition("@")[::2] for one in imports if "@" in one]
    for module, name in modules:
        if name not in commands:
            raise CannotServe(f"--import {module}@{name} needs --runtime {name}=COMMAND.")
    return {
        name: Runtime(command, tuple(module for module, home in modules if home == name))
        for name, command in commands.items()
    }


def _raise_descriptor_limit(workers: int) -> None:
    import resource  # Unix only, unlike the commands that a learner's machine may run

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _DESCRIPTORS_PER_WORKER * workers + 64
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, max(needed, 65536))), hard))
    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < needed:
        events.warning(
            "too few descriptors",
            detail=f"--workers {workers} needs {needed} open files, and the limit is {limit}. "
            f"Set `ulimit -n {needed}`, or LimitNOFILE={needed} under systemd",
        )
