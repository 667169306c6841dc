"""`farm status`. docs/reference/monitoring.md describes its JSON."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import click
from rich.console import Console
from rich.live import Live

from farm.cli import farms, tables
from farm_client.protocol.errors import FarmError

Report = list[dict[str, Any]]

_WATCH_SECONDS = 1.0


@click.command()
@click.argument("addresses", nargs=-1, metavar="[ADDRESS]...")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON in place of the tables.")
@click.option("--watch", is_flag=True, help="Update every second, until Ctrl-C.")
@click.option(
    "--find",
    metavar="WORDS",
    help="List only workers that have every word in their name, lease, env, holder, token or state.",
)
@click.option(
    "--all", "list_all", is_flag=True, help="List every worker. Above 32, a terminal shows only ten."
)
def status(addresses: tuple[str, ...], as_json: bool, watch: bool, find: str | None, list_all: bool) -> None:
    """Show the workers and latest crashes of a farm or a fleet.

    The default is FARM_ADDRESS, then localhost. Exits with 0 if every farm answered, 1 if one did not,
    and 2 for a usage error. --watch keeps going while a farm restarts, and exits with 0 on Ctrl-C.

    \b
    Example:
      farm status box1 box2 --watch
    """
    if as_json and find is not None:
        raise click.UsageError("--json always has every worker. Leave out --find, and filter it with jq.")
    terminal = sys.stdout.isatty()
    view = tables.View(tuple((find or "").lower().split()), list_all=list_all or not terminal)
    console = Console(force_terminal=terminal, width=None if terminal else 10_000, highlight=False)

    def show(report: Report) -> None:
        if as_json:
            click.echo(json.dumps({"farms": report}))
        elif terminal:
            console.print(tables.fleet(report, view))
        else:
            with console.capture() as captured:
                console.print(tables.fleet(report, view))
            click.echo("\n".join(map(str.rstrip, captured.get().splitlines())) + "\n" * watch)

    reports = _reports(addresses)
    if not watch:
        report = next(reports)
        failures = [farm["error"] for farm in report if farm["error"]]
        if len(failures) == len(report) and not as_json:
            raise click.ClickException("\n".join(failures))
        show(report)
        raise click.exceptions.Exit(1 if failures else 0)
    with contextlib.suppress(KeyboardInterrupt):
        if terminal and not as_json:
            with Live(console=console, auto_refresh=False) as live:
                for report in reports:
                    live.update(tables.fleet(report, view), refresh=True)
        else:
            for report in reports:
                show(report)


def _reports(addresses: tuple[str, ...]) -> Iterator[Report]:
    found = farms.find(addresses)
    while True:
        answers = farms.ask(found, lambda farm: farm.call("status"))
        yield [
            {"address": farm.name, "error": None}
            | ({"error": str(one)} if isinstance(one, FarmError) else one)
            for farm, one in zip(found, answers, strict=True)
        ]
        time.sleep(_WATCH_SECONDS)
        with contextlib.suppress(click.ClickException):  # the farm file may be half edited
            found = farms.find(addresses)
