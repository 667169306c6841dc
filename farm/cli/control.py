"""`farm ping`, `logs`, `release`, `renew`, `drain` and `stop`."""

from __future__ import annotations

import contextlib
import math
import time

import click

from farm.cli import farms
from farm.daemon.pool.records import SHORT
from farm_client.farms.connection import Connection
from farm_client.farms.waiting import attempts
from farm_client.protocol.errors import FarmError, FarmUnavailable
from farm_client.protocol.messages import SNAPSHOT_NAME_LENGTH
from farm_client.protocol.text import printable

_PING_SECONDS = 5.0
_LOOK_UP_SECONDS = 3.0  # of those, so that a name that hangs leaves the other farms time to answer
_STOP_SECONDS = 60.0
_THIS_BOX = "localhost"  # and not FARM_ADDRESS, which may name a whole fleet


@click.command()
@click.argument("addresses", nargs=-1, metavar="[ADDRESS]...")
@click.option("--ready", is_flag=True, help="Also fail if a farm could not start a worker, and say why.")
def ping(addresses: tuple[str, ...], ready: bool) -> None:
    """Check that farms answer and accept the token.

    The default is FARM_ADDRESS, then localhost. Exits with 0 if every farm answered within 5 s (at most
    3 s of that for the DNS lookup); with 1 if one did not; and with 2 for a usage error. With --ready
    it also exits with 1 if a farm's state directory is gone or full, or no worker starts. A farm whose
    workers are all held is ready.

    \b
    Example:
      farm ping box1 box2:20100
    """
    deadline = time.monotonic() + _PING_SECONDS

    def timed(farm: Connection) -> str:
        if farm.address.needs_look_up:  # dialling would wait for the resolver again
            raise FarmUnavailable(
                f"{farm.address.line + ': ' if farm.address.line else ''}"
                f"No farm answers at {farm.name} (its name is unknown, or the resolver took over "
                f"{_LOOK_UP_SECONDS:g} s). Check the address."
            )
        start = time.monotonic()
        farm.call("ping", max(deadline - start, 0.001))
        answered = f"answered in {1e3 * (time.monotonic() - start):.1f} ms"
        if ready:
            _check_ready(farm)
        return f"{answered}{', and is ready' * ready}."

    farms.tell(farms.find(addresses, _LOOK_UP_SECONDS), timed)


@click.command()
@click.argument("worker")
@click.argument("address", required=False)
def logs(worker: str, address: str | None) -> None:
    """Print a worker's output, also after its death.

    WORKER is a name from `farm status`, the daemon's log or a crash's message. Control characters are
    shown as escapes. Exits with 0 if a farm knows the worker, 1 if none does, and 2 for a usage error.

    \b
    Example:
      farm logs w3f9a12c4 box
    """
    _refuse_address(worker, "WORKER")
    text: str = farms.search(
        address,
        lambda farm: farm.call("logs", worker=worker),
        f"There is no worker named {printable(worker, 40)!r}. `farm status` lists workers and crashes.",
    )
    for line in text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else ():
        click.echo("\t".join(printable(part, len(part)) for part in line.split("\t")))


@click.command()
@click.argument("lease", metavar="ID")
@click.argument("address", required=False)
def release(lease: str, address: str | None) -> None:
    """Free a lease or a snapshot, whoever holds it.

    ID is what `farm status` shows under LEASE or SNAPSHOT, or a lease's whole id. The holder gets LeaseLost
    or SnapshotLost. Exits with 0 if it was freed, 1 if no farm has it, and 2 for a usage error.

    \b
    Example:
      farm release 5d41402a box
    """
    _refuse_address(lease, "ID")
    short = printable(lease[: SNAPSHOT_NAME_LENGTH if lease.startswith("s") else SHORT])
    name = farms.search(
        address,
        lambda farm: farm.name if farm.call("release", 10, id=lease) else None,
        f"There is no lease or snapshot with the id {short!r}. `farm status` lists them.",
    )
    click.echo(f"{name} released {short}.")


@click.command()
@click.argument("address", required=False)
@click.option(
    "--workers", type=click.IntRange(min=1), metavar="N", help="The most worker processes from now on."
)
@click.option("--idle", is_flag=True, help="Leave held workers alone until their leases end.")
def renew(address: str | None, workers: int | None, idle: bool) -> None:
    """Replace all workers, so that they load new code.

    Idle workers are replaced now, and those in use at their next reset, so nobody's episode ends. The
    default is FARM_ADDRESS, then localhost. Exits with 0 if every farm has begun, 1 if one could not be
    told, and 2 for a usage error.

    \b
    Example:
      farm renew box --workers 64
    """

    def order(farm: Connection) -> str:
        farm.call("renew", workers=workers, idle=idle)
        return f"is renewing its {'idle ' * idle}workers" + (
            f", and now runs at most {workers}." if workers else "."
        )

    farms.tell(farms.find(address), order)


@click.command()
@click.argument("address", default=_THIS_BOX)
@click.option("--wait", is_flag=True, help="Return only once the last lease has left.")
def drain(address: str, wait: bool) -> None:
    """Refuse new leases, and move held ones to other farms.

    Each env moves at its next reset. The default is localhost, whatever FARM_ADDRESS says. Exits with 0
    if the farm is draining, 1 if it could not be told, and 2 for a usage error.

    \b
    Example:
      farm drain box --wait && farm stop box
    """

    def order(farm: Connection) -> str:
        farm.accept_any_version()
        farm.call("drain")
        while (leases := farm.call("status")["leases"]) and wait:
            time.sleep(0.25)
        return f"is draining, with {leases} lease{'s' * (leases != 1)} left."

    farms.tell(farms.find(address), order)


@click.command()
@click.argument("address", default=_THIS_BOX)
@click.option("--keep-workers", is_flag=True, help="Episodes go on, and the next `farm serve` adopts them.")
def stop(address: str, keep_workers: bool) -> None:
    """Stop a farm, and wait until its daemon has gone.

    It waits for each env's close, up to a call's deadline. A new `farm serve` can follow at once. The
    default is localhost, whatever FARM_ADDRESS says. Exits with 0 once the daemon has gone; with 1 if it
    could not be told, could not end a worker, or has not gone 60 s after the last close; and with 2 for a
    usage error.

    \b
    Example:
      farm stop --keep-workers && farm serve
    """

    def order(farm: Connection) -> str:
        farm.accept_any_version()
        offer = farm.call("offer")
        with contextlib.suppress(FarmUnavailable):  # it may be gone before it can reply
            farm.call("stop", keep_workers=keep_workers)
        _await_stop(farm, offer["farm"], keep_workers)
        return "has stopped" + (", and its workers live on." if keep_workers else ".")

    farms.tell(farms.find(address), order)


def _check_ready(farm: Connection) -> None:
    if (problem := farm.call("why_unready")) is not None:
        raise FarmUnavailable(f"Farm {farm.name} is not ready: {printable(str(problem))}")


def describe_stuck(workers: list[str]) -> str:
    return (
        f"These workers and their keepers have outlived SIGKILL: {printable(', '.join(workers))}. "
        "Look for a frozen cgroup or a disk that hangs; their command lines hold those names."
    )


def _await_stop(farm: Connection, identity: str, keep_workers: bool) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    for _ in attempts(math.inf):
        if _has_gone(farm, identity):
            return
        workers: dict[str, list[str]] = {}
        with contextlib.suppress(FarmError):  # it has just gone
            workers = {} if keep_workers else farm.call("stopping")
        if workers.get("closing"):
            deadline = time.monotonic() + _STOP_SECONDS
        if stuck := workers.get("stuck"):
            raise FarmUnavailable(f"Farm {farm.name} has not stopped. {describe_stuck(stuck)}")
        if time.monotonic() > deadline:
            raise FarmUnavailable(f"Farm {farm.name} has not stopped in {_STOP_SECONDS:g} s. See its log.")


def _has_gone(farm: Connection, identity: str) -> bool:
    """A daemon closes its port last of all. A service manager may have started the next one already."""
    try:
        return bool(farm.call("offer")["farm"] != identity)
    except FarmUnavailable as error:  # or else it is stopping, or silent
        return isinstance(error.__context__, ConnectionError)
    except FarmError:  # the next one, with another token or certificate
        return True


def _refuse_address(text: str, name: str) -> None:
    """It may hold a token, which must reach neither an error nor another farm."""
    if "@" in text or "://" in text:
        raise click.UsageError(f"{name} comes first, and then the address.")
