"""The programs in the release's manual run on this checkout."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from compatibility.releases import CHECKOUT, RELEASE, Version, unpack

from manual import programs_in, run_program

pytestmark = pytest.mark.slow
pytest_plugins = ["compatibility.fixtures"]


def programs(version):
    return {
        f"{Path(page).name}-{number}": code
        for page, text in version.manual().items()
        for number, code in enumerate(programs_in(text))
    }


def rewritten_since():
    """tests/docs runs the others. In a clone without the release there are none, and the first test fails."""
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(pytest.fail.Exception):
            unpack(RELEASE, folder)
        old = programs(Version(Path(folder))) if any(Path(folder).iterdir()) else {}
    today = set(programs(CHECKOUT).values())
    return [pytest.param(code, id=name) for name, code in old.items() if code not in today]


def test_all_the_releases_programs_are_found(release):
    assert len(programs(release)) == 37


@pytest.mark.parametrize("code", rewritten_since())
def test_a_program_that_the_manual_no_longer_has_still_runs(address, tmp_path, code):
    run_program(code, address, tmp_path)
