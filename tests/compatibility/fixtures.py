"""A plugin for the tests that run the release."""

import contextlib

import pytest
from compatibility.releases import install
from compatibility.trainers import Trainer


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return install(tmp_path_factory)


@pytest.fixture(scope="module")
def old_trainer(release, tmp_path_factory):
    with contextlib.closing(Trainer(release, tmp_path_factory.mktemp("trainer"))) as trainer:
        yield trainer
