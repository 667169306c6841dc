"""The manual's code runs, and its links lead somewhere."""

import itertools
import re
from collections import Counter

import pytest
from markdown_it import MarkdownIt

from harness import ROOT
from manual import programs_in, run_program

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}", marks=() if page.name == "README.md" else pytest.mark.slow)
    for page in PAGES
    for number, code in enumerate(programs_in(page.read_text()))
]


@pytest.mark.parametrize("code", SAMPLES)
def test_a_code_sample_runs(address, tmp_path, code):
    run_program(code, address, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", text)]
    files = [ROOT / name for name in re.findall(r"`((?:farm|farm_client|tests|scripts)/[\w/.-]+)[` ]", text)]
    assert [path for path in links + files if not path.exists()] == []


def anchors(text):
    """As GitHub makes them from the headings."""
    tokens, seen = MarkdownIt().parse(text), Counter()
    for before, token in itertools.pairwise(tokens):
        if before.type == "heading_open":
            words = "".join(child.content for child in token.children)
            name = re.sub(r"[^\w -]", "", words.lower()).replace(" ", "-")
            yield f"{name}-{seen[name]}" if seen[name] else name
            seen[name] += 1


def test_anchors_come_from_headings_and_not_from_comments_in_code():
    text = '# `on_crash`\n```sh\n# a comment\n```\n## Ctrl-C: `a="b"`\n## [on_crash](x.md)\n'
    assert list(anchors(text)) == ["on_crash", "ctrl-c-ab", "on_crash-1"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_name_headings_that_exist(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]*)\)", page.read_text())
    known = {file: set(anchors((page.parent / (file or page.name)).read_text())) for file in dict(links)}
    assert [f"{file}#{anchor}" for file, anchor in links if anchor not in known[file]] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if page.relative_to(ROOT).as_posix() not in readme] == []
