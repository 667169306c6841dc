"""A user's project in a folder of its own, which this process imports from."""

import importlib
import sys
import textwrap

import pytest


class Project:
    def __init__(self, folder):
        self.folder = folder

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    def load(self, name, files=None):
        self.write(files or {})
        return importlib.import_module(name)


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.syspath_prepend(folder)
    before = set(sys.modules)
    yield Project(folder)
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(sys.modules[name]):
            del sys.modules[name]
