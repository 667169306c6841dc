"""Keeps the figures and the plot of docs/reference/performance.md current.

The page is written by hand, and chooses which rows it shows. Each starts with a comment that names its suite:

    | <!--tls-->One CartPole | 12,050/s | no TLS | 16,239/s | 0.75x |

A row with no name of its own continues the one above. All but the two names are filled in here.
"""

import dataclasses
import json
import re
from pathlib import Path

from benchmarks.harness import Curves, Row

PAGE = Path(__file__).parents[2] / "docs/reference/performance.md"


def record(suite: str, rows: list[Row], runs: Path) -> None:
    with runs.open("a") as file:
        print(json.dumps({"suite": suite, "rows": [dataclasses.asdict(row) for row in rows]}), file=file)


def write(runs: Path, page: Path = PAGE) -> None:
    """A ratio comes from the run that was worst for us, and a lone figure from the last."""
    measured: dict[str, list[Row]] = {}
    for run in map(json.loads, reversed(runs.read_text().splitlines())):
        measured.setdefault(run["suite"], []).extend(Row(**row) for row in run["rows"])
    lines, work = [], ""
    for line in page.read_text().splitlines():
        if (marked := re.fullmatch(r"\| <!--(\w+)-->(.*) \|", line)) and marked[1] in measured:
            suite, (name, *cells) = marked[1], marked[2].split(" | ")
            work, against = name or work, cells[1] if len(cells) > 1 else ""
            rows = [row for row in measured[suite] if (row.work, row.against) == (work, against)]
            if not rows:
                raise SystemExit(f"The suite {suite} has no such row. Rename or remove it in {page}:\n{line}")
            row = min(rows, key=lambda row: row.advantage)
            cells = [row.ours, against, row.theirs, row.ratio] if against else [row.ours]
            line = f"| <!--{suite}-->{' | '.join([name, *cells])} |"
        lines.append(line + "\n")
    page.write_text("".join(lines))


def plot(curves: Curves, page: Path = PAGE) -> None:
    """A curve of one point uses no network, and is drawn as a level line."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    colours, dashes = iter(("#1f6feb", "#1a9c6b", "#d9730d")), iter(("-", "--", ":"))
    for name, curve in curves.items():
        if len(curve) == 1:
            axes.axhline(*curve.values(), color="#7d8794", linestyle=next(dashes), linewidth=1.2, label=name)
        else:
            axes.plot(list(curve), list(curve.values()), "o-", color=next(colours), zorder=3, label=name)
    axes.set(
        title="16 HalfCheetahs under a 64x64 MLP",
        xlabel="network round trip added to loopback, ms",
        ylabel="env steps a second",
        xticks=list(max(curves.values(), key=len)),
        ylim=(0, 1.08 * max(max(curve.values()) for curve in curves.values())),
    )
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(page.with_suffix(".png"), dpi=110)
