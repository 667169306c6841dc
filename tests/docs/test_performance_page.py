"""What `scripts/bench --write` does to the performance page, and what the README quotes from it."""

import importlib
import re
from types import SimpleNamespace

import pytest

from harness import ROOT

PAGE = """Prose with 7x.

| <!--one-->Stepping | ? | slow | ? | ? |
| <!--one--> | ? | fast | ? | ? |
| <!--one-->CPU | ? | slow | ? | ? |
| <!--one-->Memory | ? |
| <!--another-->Stepping | 1/s | slow | 1/s | 1.00x |
"""
REAL_PAGE = (ROOT / "docs/reference/performance.md").read_text()


@pytest.fixture
def scripts(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    names = "report", "harness", "__main__"
    report, harness, main = (importlib.import_module(f"benchmarks.{name}") for name in names)
    page, runs = tmp_path / "performance.md", tmp_path / "runs.jsonl"
    page.write_text(PAGE)

    def run(ours, work="Stepping"):
        bench, rates = harness.Bench(1, 0), {"ours": [ours], "slow": [100], "fast": [600]}
        bench.ratio(work, rates, "ours", "slow", 3)
        bench.ratio(work, rates, "ours", "fast")
        bench.ratio("A row that the page leaves out", rates, "ours", "fast")
        bench.cost("CPU", rates, "ours", "slow", "ms")
        bench.figure("Memory", ours, "MiB")
        report.record("one", bench.rows, runs)
        report.write(runs, page)

    return SimpleNamespace(run=run, page=page, suites=main.SUITES)


def test_each_ratio_is_from_its_worst_run_and_targets_are_only_printed(scripts, capsys):
    for ours in (400, 150, 600, 300):
        scripts.run(ours)
    assert scripts.page.read_text().splitlines() == [
        "Prose with 7x.",
        "",
        "| <!--one-->Stepping | 150/s | slow | 100/s | 1.50x |",
        "| <!--one--> | 150/s | fast | 600/s | 0.25x |",
        "| <!--one-->CPU | 600 ms | slow | 100 ms | 6.00x the cost |",
        "| <!--one-->Memory | 300 MiB |",
        "| <!--another-->Stepping | 1/s | slow | 1/s | 1.00x |",
    ]
    assert re.findall(r"\[target at least 3x: (.*)\]", capsys.readouterr().out) == [
        "met",
        "MISSED",
        "met",
        "met",
    ]


def test_a_row_that_its_suite_no_longer_measures_is_refused(scripts):
    with pytest.raises(SystemExit, match=r"no such row(.|\n)*Stepping"):
        scripts.run(300, work="Renamed")
    assert scripts.page.read_text() == PAGE


def test_every_ratio_on_the_page_belongs_to_a_suite(scripts):
    suites = re.findall(r"^\| (?:<!--(\w+)-->)?.*\dx(?: the cost)? \|$", REAL_PAGE, re.MULTILINE)
    assert suites and set(suites) <= set(scripts.suites)


def test_the_readme_quotes_the_pages_ratios():
    quoted = re.findall(r"\| ([\d.]+x) \|$", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert quoted and [ratio for ratio in quoted if f"| {ratio} |" not in REAL_PAGE] == []
