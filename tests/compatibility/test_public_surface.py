"""All that the release offered in public is still there."""

import contextlib
import functools
import shutil

import pytest
from compatibility.farms import Farm
from compatibility.releases import CHECKOUT, Version
from compatibility.surface import Surface, lost
from compatibility.surveying import listed_names, survey
from compatibility.trainers import Trainer

pytest_plugins = ["compatibility.fixtures"]


@pytest.fixture(scope="module")
def surface_of(release, tmp_path_factory):
    """Gives a version's surface, with the release's manual as the guide."""

    @functools.cache
    def find(version):
        folder = tmp_path_factory.mktemp("survey")
        with (
            contextlib.closing(Farm(version, folder, "--http", 0)) as farm,
            contextlib.closing(Trainer(version, folder)) as trainer,
        ):
            served = farm.port, farm.address, farm.page, farm.token
            return trainer.run(survey, version.root, release.manual(), served)

    return find


@pytest.mark.slow
def test_the_survey_covers_every_name_in_the_reference(release, surface_of):
    listed = listed_names(release.manual())
    names = [*listed, *(f"{name}.{member}" for name in listed for member in listed[name])]
    assert len(names) > 200
    assert [name for name in names if f"{name} exists" not in surface_of(release).promised] == []


@pytest.mark.slow
def test_nothing_public_has_been_lost(release, surface_of):
    missing = lost(surface_of(release), surface_of(CHECKOUT))
    assert not missing, "These no longer hold:\n" + "\n".join(missing)


# Edits to the release, whose files never change: the file, the text, its successor, and what is lost.
BREAKS = [
    ("farm_client/__init__.py", '    "attach",\n', "", "farm_client.attach exists"),
    ("farm_client/env.py", "def step_many", "def steps", "farm_client.RemoteEnv.step_many exists"),
    (
        "farm_client/env.py",
        "timeout: float = 60",
        "timeout: float = 9",
        "farm_client.make has acquire_timeout=60",
    ),
    (
        "farm_client/collector.py",
        "def pause(self",
        "def pause(self, why",
        "farm_client.Collector.pause needs no why",
    ),
    ("farm/ray/launching.py", "self.address =", "self.where =", "farm.ray.RayFleet.address exists"),
    (
        "farm/cli/serve.py",
        '"--grace", default=10',
        '"--grace", default=9',
        "farm serve --grace defaults to 10",
    ),
    ("farm/cli/serve.py", '"--import",', '"--load",', "farm serve --import exists"),
    ("farm/locks.py", '"FARM_LOCK_DIR"', '"FARM_LOCKS"', "the variable FARM_LOCK_DIR is used"),
    ("farm/daemon/web/site.py", '"/healthz":', '"/health":', "GET /healthz answers 200 text/plain"),
    ("farm/daemon/web/metrics.py", '"farm_leases"', '"farm_held"', "the metric farm_leases{} is a gauge"),
    ("farm/daemon/farm.py", "def drain", "def retire", "Pyro5 drain exists"),
    ("farm/daemon/farm.py", "keep_workers", "keep", "Pyro5 stop takes keep_workers by keyword"),
    ("farm/daemon/status.py", '"age":', '"lived":', "status() has .workers[].age"),
]
HARMLESS = [
    ("farm_client/vector.py", "start_step", "begin_step"),
    ("farm_client/vector.py", "description", "about"),
]


@pytest.mark.slow
def test_the_comparison_finds_each_kind_of_break_and_no_internal_change(release, surface_of, tmp_path):
    broken = Version(tmp_path.resolve() / "broken")
    shutil.copytree(release.root, broken.root, ignore=shutil.ignore_patterns("__pycache__"))
    for name, old, new, *_ in BREAKS + HARMLESS:
        text = (broken.root / name).read_text()
        assert old in text
        (broken.root / name).write_text(text.replace(old, new))
    missing = lost(surface_of(release), surface_of(broken))
    assert [fact for *_, fact in BREAKS if fact not in missing] == []
    assert [fact for fact in missing if "RemoteVectorEnv" in fact] == []


@pytest.mark.parametrize(
    ("changed", "missing"),
    [
        (lambda a, b=1.0, d=0, *, c=2, e=0, **more: None, []),
        (lambda a=0, b=1, c=2: None, []),
        (lambda a, d=0, b=1, *, c=2: None, ["f takes b at position 1"]),
        (lambda a, *, b=1, c=2: None, ["f takes b at position 1"]),
        (lambda a, b=1, *, c=3: None, ["f has c=2"]),
        (lambda a, b=1, *, c=2, d: None, ["f needs no d"]),
        (lambda a, b=1: None, ["f has c=2", "f takes c by keyword"]),
    ],
    ids=["more", "looser", "moved", "keyword only", "another default", "newly required", "removed"],
)
def test_a_signature_may_grow_but_not_change(changed, missing):
    old, new = Surface(), Surface()
    old.add_function("f", lambda a, b=1, *, c=2: None)
    new.add_function("f", changed)
    assert lost(old, new) == missing
