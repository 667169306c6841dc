"""`farm token`, and what a daemon's restart keeps."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest
from click.testing import CliRunner

import farm_client
from farm.cli import main
from farm.daemon import tokens
from farm_client import AuthError, EnvCrashed, LimitExceeded, NotAllowed
from harness import is_alive, play_alike, wait_until
from teams import Team, farm_token


def test_tokens_are_added_listed_and_removed_and_only_their_hashes_are_stored(tmp_path):
    state = tmp_path / "state"
    added = farm_token(state, "add", "vision", "--max-workers", 16, "--allow-code")
    (secret,) = added.stdout.split()
    assert "No farm runs" in added.stderr and farm_token(state, "add", "ci").exit_code == 0
    stored = (state / "tokens.json").read_text()
    assert hashlib.sha256(secret.encode()).hexdigest() in stored
    assert not any(secret in path.read_text() or path.stat().st_mode & 0o77 for path in state.iterdir())
    rows = [line.split() for line in farm_token(state, "list").stdout.splitlines()]
    assert rows == [["NAME", "QUOTA", "CODE"], ["ci", "-", "no"], ["vision", "16", "yes"]]
    assert farm_token(state, "remove", "vision").exit_code == 0
    assert "vision" not in farm_token(state, "list").output


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["add", "ci"], 1, "named ci already"),
        (["remove", "vision"], 1, "no token named vision"),
        (["add", "a/b"], 2, "letters, digits"),
        (["add", ""], 2, "letters, digits"),
        (["add", "x" * 41], 2, "up to 40"),
        (["add", "vision", "--max-workers", 0], 2, "--max-workers"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(tmp_path, arguments, code, words):
    farm_token(tmp_path, "add", "ci")
    before = (tmp_path / "tokens.json").read_bytes()
    result = farm_token(tmp_path, *arguments)
    assert (result.exit_code, result.stdout) == (code, "") and words in result.stderr
    assert len(result.stderr.splitlines()) == 1 and (tmp_path / "tokens.json").read_bytes() == before


def test_a_mistyped_directory_is_not_made_and_a_damaged_file_is_not_overwritten(tmp_path):
    for arguments in (["list"], ["remove", "ci"]):
        assert "no state directory" in farm_token(tmp_path / "typo", *arguments).stderr
    assert not (tmp_path / "typo").exists()
    (tmp_path / "tokens.json").write_text("[{")
    assert "is damaged" in farm_token(tmp_path, "add", "ci").stderr
    assert (tmp_path / "tokens.json").read_text() == "[{"


def test_another_user_than_the_farms_is_refused(tmp_path, monkeypatch):
    (tmp_path / "farm.json").touch()
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert "Run this as that user" in farm_token(tmp_path, "add", "ci").stderr


def test_tokens_that_are_added_at_once_are_all_kept(tmp_path):
    with ThreadPoolExecutor(8) as threads:
        secrets = list(threads.map(lambda n: tokens.add(tmp_path, f"job{n}", None, False), range(16)))
    assert [tokens.Tokens(tmp_path).find(one).name for one in secrets] == [f"job{n}" for n in range(16)]


@pytest.mark.slow
def test_owners_quotas_and_crashes_outlast_a_daemon_and_a_token_removed_meanwhile_does_not(serve):
    box = serve("--import", "watched", "--workers", 4)
    vision, ci = Team(box, "vision", "--max-workers", 2, "--allow-code"), Team(box, "ci")
    with (
        farm_client.make("Plain-v0", vision.address) as env,
        farm_client.make("Plain-v0", ci.address) as lost,
    ):
        with pytest.raises(NotAllowed, match="This farm runs no client's code"):
            env.apply(lambda env: None)
        with pytest.raises(EnvCrashed):
            env.call("die", "last words")
        env.reset(), lost.reset(), lost.snapshot(keep=600)
        (crash,), (doomed,) = vision.status()["crashes"], ci.held()

        box.kill()
        snapshot = env.snapshot()
        with pytest.raises(LimitExceeded, match="of the token vision is 3, and the limit is 2"):
            env.snapshot()
        assert "when the next one starts" in ci.remove()
        again = Team(box, "ci")
        box.start()

        assert [worker["token"] for worker in vision.held()] == ["vision"] and vision.use() == (1, 1, 0)
        assert box.status()["crashes"] == vision.status()["crashes"] == [crash]
        assert "last words" in crash["log"] and "last words" in vision.call("logs", worker=crash["worker"])
        assert crash["worker"] in CliRunner().invoke(main, ["status", box.address]).output
        assert "last words" in CliRunner().invoke(main, ["logs", crash["worker"], box.address]).output
        env.restore(snapshot)

        assert (again.status()["crashes"], again.held()) == ([], [])
        assert again.call("logs", worker=crash["worker"]) is None
        with pytest.raises(AuthError):
            ci.call("ping")
        wait_until(lambda: not is_alive(doomed["pid"]) and len(box.processes("snapshots")) == 1)
        with pytest.raises(farm_client.LeaseLost, match="has removed this token"):
            lost.step(0)


@pytest.mark.slow
def test_replayed_steps_do_not_count_in_the_step_totals(serve):
    box = serve("--workers", 1)
    ci = Team(box, "ci")

    def kill(step):
        if step == 30:
            ci.kill_worker(env)

    with farm_client.make("Pendulum-v1", ci.address, on_crash="replay") as env:
        play_alike(env, gymnasium.make("Pendulum-v1"), 50, before_step=kill)
        for status in (box.status(), ci.status()):
            assert (status["steps"], status["deaths"]) == (50, 1)
        assert [worker["steps"] for worker in box.held()] == [20]
