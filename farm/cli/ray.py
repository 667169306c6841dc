"""`farm ray up` and `farm ray down`."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import click

from farm.cli.serve import timeout
from farm_client import FarmError

_name_option = click.option("--name", default="default", show_default=True, help="The fleet's name.")


@contextlib.contextmanager
def _farm_ray() -> Iterator[Any]:
    try:
        yield importlib.import_module("farm.ray")  # only now: Ray is optional, and slow to load
    except (FarmError, ValueError, ModuleNotFoundError) as error:
        raise click.ClickException(str(error)) from None


def _label(text: str) -> tuple[str, str]:
    key, has_value, value = text.partition("=")
    if not (key and has_value):
        raise click.BadParameter(f"{text!r} must read KEY=VALUE.")
    return key, value


@click.group()
def ray() -> None:
    """Run a fleet on a Ray cluster.

    Use it on a node of the cluster. If there are several clusters, set RAY_ADDRESS. Exits with 0 on
    success, 1 if Ray or a farm failed, and 2 for a usage error.

    \b
    Example:
      export FARM_ADDRESS=$(farm ray up)
    """


@ray.command()
@_name_option
@click.option(
    "--cpus", type=click.IntRange(min=1), show_default="all", help="The CPUs to reserve on each node."
)
@click.option("--resource", metavar="NAME", help="Only nodes that have this custom resource.")
@click.option(
    "--label",
    "labels",
    type=_label,
    multiple=True,
    metavar="KEY=VALUE",
    help="Only nodes that have this label.",
)
@click.option(
    "--file",
    type=click.Path(),
    show_default="in the state directory",
    help="Where to write the list of farms.",
)
@click.option(
    "--timeout", default=120, type=timeout, metavar="SECONDS", help="How long to wait for all farms to start."
)
@click.argument("flags", nargs=-1, metavar="[-- FLAGS OF farm serve]")
def up(labels: tuple[tuple[str, str], ...], **options: Any) -> None:
    """Put a farm on each chosen node, and print the fleet's address.

    The address names a file that lists the farms with their token, and is updated as nodes join and
    leave. Exits with 0 once every farm serves, 1 if one did not start, and 2 for a usage error.

    \b
    Example:
      farm ray up --cpus 30 --resource simulator -- --import my_envs
    """
    with _farm_ray() as farm_ray:
        fleet = farm_ray.launch(labels=dict(labels), **options)
        click.echo(f"Farms serving: {len(fleet.urls())}", err=True)
    click.echo(fleet.address)


@ray.command()
@_name_option
def down(name: str) -> None:
    """Stop the fleet's farms and workers, and give their CPUs back.

    Exits with 0 once they have stopped, 1 if there is no such fleet, and 2 for a usage error.

    \b
    Example:
      farm ray down
    """
    with _farm_ray() as farm_ray:
        farm_ray.find(name).close()
    click.echo(f"The fleet {name} is down.")
