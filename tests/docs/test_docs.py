"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from harness import ROOT, clean_environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}", marks=() if page.name == "README.md" else pytest.mark.slow)
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    )
]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_code_sample_runs(address, tmp_path, code):
    """Samples name the farm `farm://TOKEN@box:20099`, or leave it to FARM_ADDRESS."""
    place = address.partition("@")[2]
    token = address.removeprefix("farm://").partition("@")[0]
    (tmp_path / "sample.py").write_text(re.sub(r"\bTOKEN\b", token, code.replace("box:20099", place)))
    environment = clean_environment(FARM_ADDRESS=address)
    subprocess.run([sys.executable, "sample.py"], cwd=tmp_path, env=environment, check=True, timeout=110)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text)]
    files = [ROOT / name for name in re.findall(r"`((?:farm|farm_client|tests|scripts)/[\w/.-]+)[` ]", text)]
    assert [path for path in links + files if not path.exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme] == []
