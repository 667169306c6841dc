"""A plugin: with CI=true, a test that skips for a missing library or program fails.

A reason's words cannot tell what is missing, so every skip counts as one unless it is listed here.
"""

import os

import pytest

# How the reasons begin that nothing can be installed for.
ALLOWED = (
    "got empty parameter set",
    "needs a user of its own",
    "needs IPv6 on loopback",
    "needs the right to make namespaces",
    "run by scripts/image",
)


def fail_if_skipped(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(ALLOWED):
            report.outcome = "failed"
            report.longrepr = (
                f"Skipped with CI=true: {reason}\nInstall what is missing, in pyproject.toml or "
                ".ci/packages. If it is no library or program, list the reason in tests/support/skips.py."
            )
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    # The plain set has only the `test` extra, and a module skips before its `slow` mark can be read.
    return report if collector.config.option.markexpr == "not slow" else fail_if_skipped(report)
