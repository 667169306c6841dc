"""Keeps the table and the plot of docs/reference/performance.md current."""

from pathlib import Path

from benchmarks import floor
from benchmarks.harness import Row

DOCS = Path(__file__).parents[2] / "docs/reference"
HEADER = "| Work | Rate | Against | Theirs | Ratio | Target |\n|---|--:|---|--:|--:|---|\n"


def write(suite: str, rows: list[Row]) -> None:
    """Replaces the suite's rows. Each begins with a comment that names its suite."""
    page = DOCS / "performance.md"
    before, _, rest = page.read_text().partition(HEADER)
    table, _, after = rest.partition("\n\n")
    mark = f"| <!--{suite}-->"
    lines = table.splitlines()
    at = next((number for number, line in enumerate(lines) if line.startswith(mark)), len(lines))
    lines = [line for line in lines if not line.startswith(mark)]
    lines[at:at] = [mark + str(row)[2:] for row in rows]
    page.write_text(before + HEADER + "\n".join(lines) + "\n\n" + after)
    if suite == "lockstep":
        plot(rows)


def plot(rows: list[Row]) -> None:
    from matplotlib.figure import Figure

    works = list(dict.fromkeys(row.work for row in rows if floor.NAME not in row.work))
    figure = Figure(figsize=(11, 2.6), layout="constrained")
    for axes, work in zip(figure.subplots(1, len(works), sharey=True), works, strict=True):
        # From the ratios, since the rates of different rows were taken at different moments.
        own = [row for row in rows if row.work == work and row.against != floor.WITH_FRAMES]
        leads = {"envfarm": 1.0} | {row.against.replace("`", ""): float(row.ratio[:-1]) for row in own}
        values = [leads["AsyncVectorEnv"] / lead for lead in leads.values()]
        bars = axes.barh(list(leads), values, color=["#1f6feb"] + ["#9aa4b2"] * len(own))
        axes.bar_label(bars, [f"{value:.1f}x" for value in values], padding=3, fontsize=9)
        axes.set(title=work, xlabel="speed, against AsyncVectorEnv", xticks=[], xlim=(0, 1.25 * max(values)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.axes[0].invert_yaxis()
    figure.savefig(DOCS / "performance.png", dpi=110)
