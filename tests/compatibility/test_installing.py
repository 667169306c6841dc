"""The releases that the other tests meet are the real ones."""

import subprocess

import pytest
from compatibility.releases import EACH_RELEASE, ROOT, install


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("commit", EACH_RELEASE)
def test_an_installed_release_has_its_commits_files(commit, tmp_path_factory):
    root = install(commit, tmp_path_factory).root
    entries = [line.split() for line in git("ls-tree", "-r", commit, "farm", "farm_client").splitlines()]
    assert entries
    hashes = git("hash-object", "--no-filters", *(root / path for *_, path in entries)).split()
    assert hashes == [digest for _, _, digest, _ in entries]


def test_a_commit_that_the_clone_lacks_is_a_failure_that_names_the_cure(tmp_path_factory):
    with pytest.raises(pytest.fail.Exception, match=r"0000000 is not in .* `git fetch --unshallow`"):
        install("0000000", tmp_path_factory)
