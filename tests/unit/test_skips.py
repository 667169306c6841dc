"""With CI=true, a test may not skip for want of something that could be installed."""

import re
import subprocess
import sys

import pytest

from harness import clean_environment

TESTS = """
import shutil
import pytest

@pytest.fixture
def library():
    pytest.importorskip("no_such_library")

def test_library():
    pytest.importorskip("no_such_library")

def test_version():
    pytest.importorskip("pytest", "9999")

def test_fixture(library): ...

@pytest.mark.skipif(not shutil.which("no-such-program"), reason="in any words")
def test_program(): ...

def test_kernel():
    pytest.skip("needs IPv6 on loopback")

@pytest.mark.parametrize("other", [])
def test_nothing_to_compare(other): ...

@pytest.mark.xfail
def test_known_bug():
    raise ValueError
"""
MISSING = {"test_library", "test_version", "test_fixture", "test_program"}


@pytest.mark.parametrize(
    ("ci", "selection", "failed", "skipped"),
    [("", "", set(), 7), ("true", "", MISSING | {"test_module"}, 2), ("true", "not slow", MISSING, 3)],
    ids=["elsewhere", "in CI", "in CI without the slow tests"],
)
def test_a_skip_for_a_missing_library_or_program_fails_in_ci(tmp_path, ci, selection, failed, skipped):
    (tmp_path / "test_each.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_library')")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "skips", "--continue-on-collection-errors", "-m", selection],
        cwd=tmp_path,
        env=clean_environment(CI=ci, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
        capture_output=True,
        text=True,
    )
    assert set(re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?(\w+)", result.stdout, re.MULTILINE)) == failed
    assert f" {skipped} skipped, 1 xfailed" in result.stdout
    assert result.returncode == bool(failed)


def test_these_tests_run_under_that_rule(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("skips")
