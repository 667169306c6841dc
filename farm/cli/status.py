"""`farm status`. docs/operating/monitoring.md describes its JSON."""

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
from farm.daemon.web.rates import Rates
from farm_client.farms.connection import Connection
from farm_client.protocol.errors import FarmError

Report = list[dict[str, Any]]

_FIRST_SECONDS = 0.5  # a rate takes two looks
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
    rates: dict[str, Rates] = {}
    report = _look(found, [], rates)
    if any(farm.get("leases") for farm in report):
        time.sleep(_FIRST_SECONDS)
        silent = {farm["address"]: farm for farm in report if farm["error"]}
        report = _look(found, report, rates, silent)
    while True:
        yield report
        time.sleep(_WATCH_SECONDS)
        with contextlib.suppress(click.ClickException):  # the farm file may be half edited
            found = farms.find(addresses)
        report = _look(found, report, rates)


def _look(
    found: list[Connection], earlier: Report, rates: dict[str, Rates], silent: dict[str, Any] | None = None
) -> Report:
    """`silent` farms have just failed to answer, and are not waited for again."""
    silent = silent or {}
    answers = farms.ask(found, lambda farm: silent.get(farm.name) or farm.call("status"))
    before = {farm["address"]: farm for farm in earlier if not farm["error"]}
    report: Report = []
    for farm, answer in zip(found, answers, strict=True):
        fields = {"error": str(answer)} if isinstance(answer, FarmError) else answer
        report.append({"address": farm.name, "error": None} | fields)
        if not (now := report[-1])["error"]:
            if before.get(farm.name, {}).get("started") != now["started"]:  # a new daemon counts afresh
                before[farm.name], rates[farm.name] = now, Rates()
            _add_rates(now, before[farm.name], rates[farm.name])
    return report


def _add_rates(now: dict[str, Any], before: dict[str, Any], rates: Rates) -> None:
    rates.read(now["uptime"], now["steps"], {worker["name"]: worker["steps"] for worker in now["workers"]})
    known = {worker["name"]: worker for worker in before["workers"]}
    now["steps_per_second"] = rates.of()
    for worker in now["workers"]:
        old = known.get(worker["name"], {"steps": 0, "step_seconds": 0.0})
        steps, spent = worker["steps"] - old["steps"], worker["step_seconds"] - old["step_seconds"]
        worker["steps_per_second"] = rates.of(worker["name"])
        if not (steps and spent):  # at rest, so its whole life is the best guess
            steps, spent = worker["steps"], worker["step_seconds"]
        worker["step_time"] = spent / steps if steps else None
