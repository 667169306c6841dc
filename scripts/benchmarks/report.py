"""Keeps the tables and the plot of docs/reference/performance.md current.

The page has a place for each suite's tables, between `<!-- SUITE -->` and `<!-- end -->`. All else on it is
written by hand. A row that leads stands only in the place `headline`, with a comment that names its suite.
"""

import re
from pathlib import Path

from benchmarks.harness import Curves, Row

PAGE = Path(__file__).parents[2] / "docs/reference/performance.md"
HEADLINE, HEADLINE_ROWS = "headline", 10
COMPARISONS = ["| Work | Result | Compared with | Its result | Ratio |", "|---|--:|---|--:|--:|"]
FIGURES = ["| Measurement | Result |", "|---|--:|"]


def write(suite: str, rows: list[Row], page: Path = PAGE) -> None:
    text = page.read_text()
    own = [row for row in rows if not row.leads]
    tables = (
        _table(COMPARISONS, _comparisons([row for row in own if row.against])),
        _table(FIGURES, [_line(row.work, row.ours) for row in own if not row.against]),
    )
    text = _filled(text, suite, "".join(tables))

    mark = f"| <!--{suite}-->"
    lines = [line for line in _place(text, HEADLINE)[1].splitlines() if line.startswith("| <!--")]
    at = next((number for number, line in enumerate(lines) if line.startswith(mark)), len(lines))
    lines = [line for line in lines if not line.startswith(mark)]
    lines[at:at] = [mark + line[2:] for line in _comparisons([row for row in rows if row.leads])]
    if len(lines) > HEADLINE_ROWS:
        raise SystemExit(f"With {suite}, {len(lines)} rows would lead the page. Keep to {HEADLINE_ROWS}.")
    page.write_text(_filled(text, HEADLINE, _table(COMPARISONS, lines)))


def _place(text: str, name: str) -> re.Match[str]:
    if place := re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.DOTALL):
        return place
    raise SystemExit(f"{PAGE.name} has no place for {name}. Add the lines <!-- {name} --> and <!-- end -->.")


def _filled(text: str, name: str, tables: str) -> str:
    start, end = _place(text, name).span(1)
    return f"{text[:start]}\n{tables}{text[end:]}"


def _comparisons(rows: list[Row]) -> list[str]:
    """A result that is compared with several others stands once, in the first of their lines."""
    lines, last = [], None
    for row in rows:
        subject = row.work, row.ours
        lines.append(_line(*(("", "") if subject == last else subject), row.against, row.theirs, row.ratio))
        last = subject
    return lines


def _line(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def _table(header: list[str], lines: list[str]) -> str:
    return "\n".join(header + lines) + "\n\n" if lines else ""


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
