"""A plugin for the tests that cross releases."""

import contextlib

import pytest
from compatibility.farms import Farm
from compatibility.releases import CHECKOUT, EACH_RELEASE, install
from compatibility.trainers import Trainer


@pytest.fixture(scope="module", params=EACH_RELEASE)
def release(request, tmp_path_factory):
    return install(request.param, tmp_path_factory)


@pytest.fixture(scope="module")
def old_trainer(release, tmp_path_factory):
    with contextlib.closing(Trainer(release, tmp_path_factory.mktemp("trainer"))) as trainer:
        yield trainer


@pytest.fixture(scope="module")
def new_trainer(tmp_path_factory):
    with contextlib.closing(Trainer(CHECKOUT, tmp_path_factory.mktemp("trainer"))) as trainer:
        yield trainer


@pytest.fixture
def until_the_end():
    """Closes what it is given when the test ends, last first."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def serve_version(tmp_path_factory, until_the_end):
    """Starts farms of the test's own: `serve_version(release, "--workers", 1)`."""

    def start(version, *flags, **options):
        return until_the_end(Farm(version, tmp_path_factory.mktemp("farm"), *flags, **options))

    return start
