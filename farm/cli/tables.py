"""Lays out `farm status`. Every cell is a `Text`, so that no env's name can pass for markup."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from farm_client.protocol.text import printable

_WORKERS = ("WORKER", "LEASE", "ENV", "HOLDER", "STATE", "STEPS/S", "STEP", "MEMORY", "AGE", "RESTARTS")
_CRASHES = ("CRASHED", "WHEN", "ENV", "CAUSE")
_NUMBERS = ("STEPS/S", "STEP", "MEMORY", "AGE", "RESTARTS")
_MAY_SHRINK = ("ENV", "HOLDER", "CAUSE")  # an id is of no use cut short
_MAY_GO = ("AGE", "RESTARTS", "STEP", "MEMORY")  # in this order, on a narrow terminal
_COLOURS = {"held": "green", "idle": "dim"}
_BUSY_SECONDS = 2.0  # a call that has run this long is worth pointing out


def fleet(report: Sequence[dict[str, Any]], width: int) -> Group:
    parts: list[RenderableType] = []
    for farm in report:
        for part in _farm(farm, width):
            parts += [part, Text()]
    if len(report) > 1:
        up = [farm for farm in report if not farm["error"]]
        names = ("leases", "capacity", "waiting", "steps_per_second")
        totals = {name: sum(farm[name] for farm in up) for name in names}
        parts += [Text(f"Fleet: {len(up)} of {len(report)} farms up, {_load(totals)}", "bold"), Text()]
    return Group(*parts[:-1])


def _farm(farm: dict[str, Any], width: int) -> Iterator[RenderableType]:
    title = _text(farm["address"], "bold")
    if farm["error"]:
        yield Text("  ").join([title, _text(farm["error"], "red")])
        return
    snapshots = f", {farm['snapshots']} of {farm['max_snapshots']} snapshots" if farm.get("snapshots") else ""
    summary = _text(f"  {_load(farm)}{snapshots}, up {duration(farm['uptime'])}")
    yield Text.assemble(title, summary, (", draining" * farm["draining"], "yellow"))
    if farm["workers"]:
        yield _table(_WORKERS, map(_worker, farm["workers"]), width)
    if farm["crashes"]:
        now = farm["started"] + farm["uptime"]  # by the farm's clock
        yield _table(_CRASHES, (_crash(crash, now) for crash in reversed(farm["crashes"])), width)


def _load(farm: dict[str, Any]) -> str:
    held = f"{farm['leases']} of {farm['capacity']} workers held"
    return f"{held}, {farm['waiting']} waiting, {farm['steps_per_second']:,.0f} steps/s"


def _worker(worker: dict[str, Any]) -> list[Text]:
    state = worker["state"]
    if state == "held" and worker["busy"] > _BUSY_SECONDS:
        state = f"busy {duration(worker['busy'])}"
    return [
        _text(worker["name"]),
        _text(worker["lease"]),
        _text(f"{worker['env']} x{worker['envs']}" if worker["envs"] > 1 else worker["env"]),
        _text(worker["holder"]),
        _text(state, _COLOURS.get(state, "yellow")),
        _text(f"{worker['steps_per_second']:,.0f}"),
        _text(worker["step_time"] and _brief(worker["step_time"])),
        _text(worker["memory"] and f"{worker['memory'] / 2**20:,.0f}MiB"),
        _text(duration(worker["age"])),
        _text(str(worker["restarts"])),
    ]


def _crash(crash: dict[str, Any], now: float) -> list[Text]:
    when = f"{duration(now - crash['time'])} ago"
    return [_text(crash["worker"]), _text(when), _text(crash["env"]), _text(crash["cause"], "red")]


def _table(columns: Sequence[str], rows: Iterable[Sequence[Text]], width: int) -> Table:
    cells = dict(zip(columns, zip(*rows, strict=True), strict=True))
    widths = {name: 2 + max(len(name), *(cell.cell_len for cell in cells[name])) for name in columns}
    for name in _MAY_GO:
        if sum(widths.values()) - 2 > width:
            widths.pop(name, None)
    table = Table(box=None, pad_edge=False, header_style="dim")
    for name in widths:
        justify: Any = "right" if name in _NUMBERS else "left"
        table.add_column(name, justify=justify, no_wrap=name not in _MAY_SHRINK, overflow="fold")
    for row in zip(*(cells[name] for name in widths), strict=True):
        table.add_row(*row)
    return table


def _text(text: str | None, style: str = "") -> Text:
    return Text(printable(text or "-"), style)


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _brief(seconds: float) -> str:
    unit, scale = ("us", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.{1 if seconds * scale < 10 else 0}f}{unit}"
