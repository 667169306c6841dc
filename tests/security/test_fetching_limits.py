"""`fetch_to` takes nothing from outside a worker's folder, and puts nothing outside the trainer's."""

import base64
import os
from types import SimpleNamespace

import pytest

import farm_client
from farm.worker.process import folder_store
from farm.worker.process.state_paths import StatePaths
from farm_client.core.fleet import Listing
from farm_client.farms.fetched_files import Source
from farm_client.protocol import limits
from farm_client.protocol.messages import Grant
from teams import Team

SCRIBE = "HelpedScribe-v0"


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--preload", "helper_sims")


def files_in(folder):
    return {
        str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file()
    }


def fetch_from_mock(folder, entries, data=b"x"):
    """From a daemon that lists these files, and answers each read with `data`."""

    def perform(ask):
        if ask.method == "list_files":
            return {"state": "live", "entries": entries}
        return [base64.b64encode(data).decode()] * len(ask.arguments["parts"])

    (farm,) = Listing(SimpleNamespace(name="mock", location="mock", reached=True, perform=perform)).farms
    Source(farm, Grant("lease", "env", "worker", 1.0), [folder / "out" / "0"], {}).fetch(0, 0)


@pytest.mark.parametrize(
    "path",
    ["0/../../x", "0/%2E%2E/%2E%2E/x", "../x", "{}/x", "0/{}/x", "1/x", "-1/x", "x", "0/", "0/a%00", ""],
)
def test_a_path_that_is_not_in_an_envs_folder_is_refused(tmp_path, path):
    fetch_from_mock(tmp_path, [("0/good", 1, 1)])
    with pytest.raises(farm_client.ProtocolError, match="not the path of a file"):
        fetch_from_mock(tmp_path, [(path.format(tmp_path), 1, 1)])
    assert files_in(tmp_path) == {"out/0/good"}


def test_a_link_at_the_trainer_is_not_written_through(tmp_path):
    (tmp_path / "out/0").mkdir(parents=True)
    (tmp_path / "other").mkdir()
    (tmp_path / "out/0/folder").symlink_to(tmp_path / "other")
    (tmp_path / "out/0/file").symlink_to(tmp_path / "other/file")
    with pytest.raises(farm_client.FarmError, match="a link leads"):
        fetch_from_mock(tmp_path, [("0/folder/x", 1, 1), ("0/file", 1, 1)])
    assert not files_in(tmp_path / "other") and (tmp_path / "out/0/file.2").read_text() == "x"


def test_more_than_was_listed_or_than_the_limits_allow_is_refused(tmp_path):
    with pytest.raises(farm_client.ProtocolError, match="more of a file"):
        fetch_from_mock(tmp_path, [("0/x", 1, 1)], b"xx")
    with pytest.raises(farm_client.ProtocolError, match="malformed"):
        fetch_from_mock(tmp_path, [("0/x", -1, 1)])
    with pytest.raises(farm_client.LimitExceeded, match="number of files"):
        fetch_from_mock(tmp_path, [(f"0/{name}", 1, 1) for name in range(limits.FETCH_FILES + 1)])
    assert not files_in(tmp_path)


def test_a_file_past_the_limit_is_named_and_the_others_come(box, tmp_path):
    with farm_client.make(SCRIBE, box.address, fetch_to=tmp_path) as env:
        env.call("run", f"truncate -s {limits.FETCH_BYTES + 1} huge")
        with pytest.raises(farm_client.LimitExceeded, match=f"0/huge .* limit is {limits.FETCH_BYTES:,}"):
            env.fetch()
        assert files_in(tmp_path) == {"0/sim.log"}
        env.call("run", "rm huge")


def test_a_link_on_the_box_fetches_nothing_from_outside(box, tmp_path):
    (secret := tmp_path / "outside/secret").parent.mkdir()
    secret.write_text("secret")
    with farm_client.make(SCRIBE, box.address, fetch_to=tmp_path / "out") as env:
        env.call("run", f"ln -s {secret} soft; ln -s {secret.parent} folder; mkfifo pipe; ln sim.log twin")
        env.call("run", 'echo secret > "$TMPDIR/scratch"; ln "$TMPDIR/scratch" hard')
        env.fetch()
        assert files_in(tmp_path / "out") == {"0/sim.log", "0/twin"}
        which = {"id": env.lease_id, "worker": env._lease.grant.worker}
        parts = [[f"0/{name}", 0, 9] for name in ("soft", "folder/secret", "hard", "pipe", "twin")]
        assert box.call("read_files", **which, parts=parts) == [None, None, None, None, ""]
        with pytest.raises(farm_client.ProtocolError, match="not the path"):
            box.call("read_files", **which, parts=[["0/../../scratch", 0, 9]])
        with pytest.raises(farm_client.LimitExceeded):
            box.call("read_files", **which, parts=[["0/twin", 0, 1 << 40]])


def test_only_the_holders_token_with_the_whole_id_reaches_the_files(box, tmp_path):
    ours, theirs = Team(box, "ours"), Team(box, "theirs")
    with farm_client.make(SCRIBE, ours.address, fetch_to=tmp_path) as env:
        lease, worker = env.lease_id, env._lease.grant.worker
        assert ours.call("list_files", id=lease, worker=worker)["entries"]
        assert not theirs.call("list_files", id=lease, worker=worker)["entries"]
        assert not ours.call("list_files", id=lease[:8], worker=worker)["entries"]
    assert "0/closed.txt" in files_in(tmp_path)


def test_files_that_nobody_comes_for_go_some_time_after_their_lease(tmp_path):
    state = StatePaths(tmp_path)
    folder_store.prepare(state)
    state.lease_files.mkdir()
    state.lease_file("aaaaaaaa").touch()
    for name, age in {"aaaaaaaa-held": 1e4, "bbbbbbbb-old": 1e4, "cccccccc-new": 0}.items():
        (path := folder_store.kept_files(state.workers / "w", name)).mkdir()
        os.utime(path, (then := path.stat().st_mtime - age, then))
    folder_store.expire_files(state)
    assert sorted(os.listdir(path.parent)) == ["aaaaaaaa-held", "cccccccc-new"]
    folder_store.remove_all(state)
