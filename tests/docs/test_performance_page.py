"""What `scripts/bench --write` does to the performance page."""

import importlib
import re
import shutil
from types import SimpleNamespace

import pytest

from harness import ROOT

RATES = {"ours": [300.0], "one": [100.0], "another": [600.0]}


@pytest.fixture
def scripts(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    names = "report", "harness", "__main__"
    report, harness, main = (importlib.import_module(f"benchmarks.{name}") for name in names)
    page = tmp_path / "performance.md"
    shutil.copy(report.PAGE, page)
    return SimpleNamespace(
        bench=harness.Bench(1, 0),
        suites=set(main.SUITES) - main.PRINTED_ONLY,
        page=page,
        write=lambda suite, rows: report.write(suite, rows, page),
    )


def test_every_suite_has_a_place_and_the_prose_stays(scripts):
    def prose():
        return re.sub(r"^\|.*|\s", "", scripts.page.read_text(), flags=re.MULTILINE)

    before = prose()
    for suite in scripts.suites:
        scripts.bench.rows.clear()
        scripts.bench.figure(f"The figure of {suite}", 1, "ms")
        scripts.write(suite, scripts.bench.rows)
    assert set(re.findall(r"The figure of (\w+)", scripts.page.read_text())) == scripts.suites
    assert prose() == before


def test_a_row_stands_once_and_its_target_is_only_printed(scripts, capsys):
    scripts.bench.ratio("Leading work", RATES, "ours", "one", 5, leads=True)
    scripts.bench.cost("Other work", RATES, "ours", "another", "ms", 1.5)
    for _ in range(2):
        scripts.write("atari", scripts.bench.rows)
    top, _, rest = scripts.page.read_text().partition("\n## ")
    assert top.count("Leading work | 300/s | one | 100/s | 3.00x |\n") == 1 and "Leading" not in rest
    assert rest.count("| Other work | 300 ms | another | 600 ms | 0.50x the cost |\n") == 1
    assert "Other work" not in top and "<!--training-->" in top and top.count("<!--atari-->") == 1
    assert re.findall(r"\[target (.*)\]", capsys.readouterr().out) == [
        "at least 5x: MISSED",
        "at most 1.5x: met",
    ]


def test_an_eleventh_leading_row_or_a_suite_without_a_place_is_refused(scripts):
    before = scripts.page.read_text()
    with pytest.raises(SystemExit, match="<!-- unheard_of -->"):
        scripts.write("unheard_of", [])
    for number in range(11 - before.count("| <!--")):
        scripts.bench.ratio(f"Work {number}", RATES, "ours", "one", leads=True)
    with pytest.raises(SystemExit, match="11 rows"):
        scripts.write("tls", scripts.bench.rows)
    assert scripts.page.read_text() == before
