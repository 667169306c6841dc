"""The release whose programs and files this checkout must keep working, from the project's git history."""

import compileall
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import filelock
import pytest

RELEASE = "7f4dbac"

ROOT = Path(__file__).resolve().parents[2]
_CONTENTS = ["farm", "farm_client", "docs", "README.md", "pyproject.toml"]


@dataclass(frozen=True)
class Version:
    """A folder that holds one version of the two packages."""

    root: Path

    def environment(self, **extra):
        """For a process that runs this version. PYTHONPATH comes before whatever is installed."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith("FARM_")}
        return kept | {"PYTHONPATH": os.pathsep.join([str(self.root), str(ROOT / "tests")])} | extra

    def manual(self):
        """The pages, by path."""
        pages = [self.root / "README.md", *sorted(self.root.glob("docs/*/*.md"))]
        return {page.relative_to(self.root).as_posix(): page.read_text() for page in pages}


CHECKOUT = Version(ROOT)


def install(tmp_path_factory):
    """Once for each run. The packages are pure Python, so unpacking them needs no build and no network."""
    base = tmp_path_factory.getbasetemp().resolve()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    root = shared / "release"
    with filelock.FileLock(shared / "release.lock"):
        if not root.exists():
            unpacked = tmp_path_factory.mktemp("unpacking")
            unpack(RELEASE, unpacked)
            unpacked.rename(root)
            compileall.compile_dir(root, quiet=1)  # as pip would
    return Version(root)


def unpack(commit, folder):
    git = subprocess.run(["git", "archive", commit, *_CONTENTS], cwd=ROOT, capture_output=True)
    if git.returncode:
        pytest.fail(
            f"The release {commit} is not in this clone's history. If the clone is shallow, run "
            f"`git fetch --unshallow`. Git said: {git.stderr.decode().strip()}",
            pytrace=False,
        )
    subprocess.run(["tar", "-x"], input=git.stdout, cwd=folder, check=True)
