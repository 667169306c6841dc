"""Lays out `farm status`. Every cell is a `Text`, so that no env's name can pass for markup."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.text import Text

from farm_client.protocol.text import printable

Fields = dict[str, Any]  # of a farm, a worker, a token or a crash, as in the JSON
Row = dict[str, Text]  # by column

_NUMBERS = ("STEPS/S", "STEP", "MEMORY", "AGE", "RESTARTS", "WORKERS", "QUOTA", "SNAPSHOTS", "WAITING")
_MAY_SHRINK = ("ENV", "HOLDER", "TOKEN", "CAUSE", "NAME", "PACKAGES")  # an id is of no use cut short
_MAY_GO = ("AGE", "RESTARTS", "STEP", "MEMORY")  # in this order, on a narrow terminal
_NARROWEST = 6
_COLOURS = {"held": "green", "idle": "dim", "stuck": "red"}
_BUSY_SECONDS = 2.0  # a call that has run this long is worth pointing out
_MANY = 32  # a farm with more workers gets a summary
_LISTED = 10  # of those, on a terminal
_GROUPS = 5  # envs, holders or states in the summary


@dataclass(frozen=True)
class View:
    words: tuple[str, ...]  # only workers that have them all are listed
    list_all: bool


def fleet(report: Sequence[Fields], view: View) -> Group:
    parts: list[RenderableType] = []
    for farm in report:
        for part in _farm(farm, view):
            parts += [part, Text()]
    if len(report) > 1:
        up = [farm for farm in report if not farm["error"]]
        names = ("leases", "capacity", "room", "waiting", "steps_per_second")
        totals = {name: sum(farm[name] for farm in up) for name in names}
        parts += [Text(f"Fleet: {len(up)} of {len(report)} farms up, {_load(totals)}", "bold"), Text()]
    return Group(*parts[:-1])


def _farm(farm: Fields, view: View) -> Iterator[RenderableType]:
    title = _text(farm["address"], "bold")
    if farm["error"]:
        yield Text("  ").join([title, _text(farm["error"], "red")])
        return
    summary = _text(f"  {_load(farm)}, up {duration(farm['uptime'])}")
    head = Text.assemble(title, summary, (", draining" * farm["draining"], "yellow"))
    yield Group(head, _text(", ".join(_forking(farm)), "dim"))
    if farm["runtimes"]:
        yield _Table([_runtime(*one) for one in farm["runtimes"].items()])
    if named := any(token["name"] for token in farm["tokens"]):
        yield _Table([_token(token) for token in farm["tokens"]])
    yield from _workers(farm["workers"], view, named)
    yield from _snapshots(farm["snapshot_list"], view, named)
    if farm["crashes"]:
        now = farm["started"] + farm["uptime"]  # by the farm's clock
        yield _Table([_crash(crash, now) for crash in reversed(farm["crashes"])])


def _load(farm: Fields) -> str:
    held = f"{farm['leases']:,} of {farm['capacity']:,} workers held"
    if farm["room"] < farm["capacity"] - farm["leases"]:  # other tokens hold some, say, or a quota binds
        held += f", room for {farm['room']:,} more" if farm["room"] else ", no room"
    return f"{held}, {farm['waiting']:,} waiting, {_rate(farm['steps_per_second'])} steps/s"


def _forking(farm: Fields) -> Iterator[str]:
    yield f"{farm['snapshots']:,} of {farm['max_snapshots']:,} snapshots"
    if farm["replay_snapshots"]:
        yield f"{farm['replay_snapshots']:,} more for replays"
    yield f"workers start by {farm['start_method']}"


def _workers(workers: list[Fields], view: View, named: bool) -> Iterator[RenderableType]:
    found = [worker for worker in workers if _has(worker, view.words)]
    found.sort(key=lambda worker: not worker["stuck"])
    listed, note = found, f"{len(found):,} of {len(workers):,} workers match." if view.words else ""
    if len(found) > _MANY:
        yield _Table([row for field in ("env", "holder", "state") for row in _summary(found, field)])
        if not view.list_all:
            listed = sorted(found, key=_interest, reverse=True)[:_LISTED]
            note += f" These are the {_LISTED} busiest or oldest of {len(found):,}."
            note += " See others with --find WORDS or --all."
    if listed:
        yield _Table([_worker(worker, named) for worker in listed])
    if note:
        yield Text(note.strip(), "dim")


def _snapshots(snapshots: list[Fields], view: View, named: bool) -> Iterator[RenderableType]:
    found = [
        one for one in snapshots if all(w in f"{one['name']} {one['token'].lower()}" for w in view.words)
    ]
    rows = [
        {
            "SNAPSHOT": _text(one["name"]),
            "LEASE": _text(one["lease"]),
            **({"TOKEN": _text(one["token"])} if named else {}),
            "AGE": _text(duration(one["age"])),
            "ENDS": _text("with its lease" if one["left"] is None else f"in {duration(one['left'])}"),
        }
        for one in (found if view.list_all else found[:_LISTED])
    ]
    if rows:
        yield _Table(rows)
    if len(rows) < len(found):
        yield Text(f"These are the {_LISTED} oldest of {len(found):,} snapshots. See all with --all.", "dim")


def _state(worker: Fields) -> str:
    state: str = worker["state"]
    if worker["stuck"]:
        return "stuck"
    return "busy" if state == "held" and worker["busy"] > _BUSY_SECONDS else state


def _has(worker: Fields, words: Sequence[str]) -> bool:
    fields = (worker[name] or "" for name in ("name", "lease", "env", "holder", "token"))
    text = " ".join((*fields, _state(worker), "busy" * (worker["busy"] > _BUSY_SECONDS))).lower()
    return all(word in text for word in words)


def _interest(worker: Fields) -> tuple[bool, float, bool, float]:
    """Stuck workers and long calls first, and then old leases, which somebody may have forgotten."""
    long_call = worker["busy"] if worker["busy"] > _BUSY_SECONDS else 0
    return worker["stuck"], long_call, bool(worker["lease"]), worker["age"]


def _summary(workers: list[Fields], field: str) -> Iterator[Row]:
    by_name = defaultdict(list)
    for worker in workers:
        by_name[_state(worker) if field == "state" else worker[field]].append(worker)
    groups = sorted(by_name.items(), key=lambda group: -len(group[1]))
    if len(rest := groups[_GROUPS:]) > 1:
        groups[_GROUPS:] = [(f"({len(rest):,} others)", [one for _, members in rest for one in members])]
    for number, (name, members) in enumerate(groups):
        yield {
            "BY": Text("" if number else field),
            "NAME": _text(name),
            "WORKERS": _text(f"{len(members):,}"),
            "STEPS/S": _text(_rate(sum(worker["steps_per_second"] for worker in members))),
        }


def _worker(worker: Fields, named: bool) -> Row:
    label = state = _state(worker)
    if state == "stuck" and worker["state"] != "held":
        label += f" {worker['state']}"
    if worker["busy"] > _BUSY_SECONDS:
        label += f" {duration(worker['busy'])}"
    env, runtime = worker["env"], worker["runtime"]
    if runtime and not env.endswith(f"@{runtime}"):
        env += f"@{runtime}"
    return {
        "WORKER": _text(worker["name"]),
        "LEASE": _text(worker["lease"]),
        "ENV": _text(f"{env} x{worker['envs']}" if worker["envs"] > 1 else env),
        "HOLDER": _text(worker["holder"]),
        **({"TOKEN": _text(worker["token"])} if named else {}),
        "STATE": _text(label, _COLOURS.get(state, "yellow")),
        "STEPS/S": _text(_rate(worker["steps_per_second"])),
        "STEP": _text(worker["step_time"] and _brief(worker["step_time"])),
        "MEMORY": _text(worker["total_memory"] and f"{worker['total_memory'] / 2**20:,.0f}MiB"),
        "AGE": _text(duration(worker["age"])),
        "RESTARTS": _text(str(worker["restarts"])),
    }


def _runtime(name: str, facts: Fields) -> Row:
    packages = ", ".join(f"{package} {version}" for package, version in facts["packages"].items())
    return {"RUNTIME": _text(name), "PYTHON": _text(facts["python"]), "PACKAGES": _text(packages)}


def _token(token: Fields) -> Row:
    return {
        "TOKEN": _text(token["name"] or "(the farm's own)"),
        "WORKERS": _text(f"{token['workers']:,}"),
        "QUOTA": _text(None if token["max_workers"] is None else f"{token['max_workers']:,}"),
        "SNAPSHOTS": _text(f"{token['snapshots']:,}"),
        "WAITING": _text(f"{token['waiting']:,}"),
    }


def _crash(crash: Fields, now: float) -> Row:
    return {
        "CRASHED": _text(crash["worker"]),
        "WHEN": _text(f"{duration(now - crash['time'])} ago"),
        "ENV": _text(crash["env"]),
        "CAUSE": _text(crash["cause"], "red"),
    }


@dataclass(frozen=True)
class _Table:
    """Rich's own table measures and wraps every cell, which takes seconds for a thousand rows."""

    rows: list[Row]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        rows = [{name: Text(name, "dim") for name in self.rows[0]}, *self.rows]
        widths = _fit({name: max(row[name].cell_len for row in rows) for name in rows[0]}, options.max_width)
        for row in rows:
            cells = [
                [row[name]]
                if row[name].cell_len <= width
                else row[name].wrap(console, width, overflow="fold")
                for name, width in widths.items()
            ]
            for line in zip_longest(*cells, fillvalue=Text()):
                for number, ((name, width), cell) in enumerate(zip(widths.items(), line, strict=True)):
                    gap = " " * (width - cell.cell_len)
                    text = gap + cell.plain if name in _NUMBERS else cell.plain + gap
                    yield Segment("  " * bool(number) + text, console.get_style(cell.style or "none"))
                yield Segment.line()


def _fit(widths: dict[str, int], room: int) -> dict[str, int]:
    def excess() -> int:
        return sum(widths.values()) + 2 * (len(widths) - 1) - room

    for name in _MAY_GO:
        if excess() > 0:
            widths.pop(name, None)
    while excess() > 0:
        name = max(_MAY_SHRINK, key=lambda name: widths.get(name, 0))
        if widths.get(name, 0) <= _NARROWEST:
            break
        widths[name] -= 1
    return widths


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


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
