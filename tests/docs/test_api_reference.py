"""docs/reference/api.md keeps up with the code, and leaves nothing out."""

import inspect
import runpy

import pytest

from harness import ROOT

pytestmark = pytest.mark.slow
GENERATOR = runpy.run_path(str(ROOT / "scripts" / "api_docs.py"))
MODULES = GENERATOR["modules"]()


def test_the_page_is_what_the_docstrings_say():
    assert GENERATOR["PAGE"].read_text() == GENERATOR["page"](), "run scripts/api_docs.py"


def test_every_public_name_has_a_description():
    entries = [one for own in MODULES.values() for entry in own for one in (entry, *entry.members)]
    assert {"farm_client.sb3.RemoteVecEnv.fork", "farm.ray.launch", "LocalFarm.address"} <= {
        one.name for one in entries
    }
    assert [one.name for one in entries if not one.text] == []


NEED_EXTRAS = {"farm_client.pettingzoo", "farm_client.sb3", "farm_client.tianshou", "farm.ray"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in NEED_EXTRAS else name for name in MODULES]
)
def test_reading_the_source_finds_all_that_an_import_does(name):
    module = pytest.importorskip(name, exc_type=ImportError)
    found = {one.name for entry in MODULES[name] for one in (entry, *entry.members)}
    expected = set()
    for key in module.__all__:
        value = getattr(module, key)
        expected.add(f"{name}.{key}")
        if inspect.isclass(value):
            kinds = [value] if issubclass(value, Exception) else value.__mro__
            ours = [vars(kind) for kind in kinds if kind.__module__.startswith("farm")]
            expected |= {
                f"{name}.{key}.{member}"
                for own in ours
                for member, item in own.items()
                if not member.startswith("_") and not (item.__doc__ or "").startswith("Internal")
            }
    assert expected - found == set()
