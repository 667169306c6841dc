"""The log of an evaluation, and the figures of its table."""

import json
import math
import pickle
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from evaluation_sims import Careless, outcomes, play_locally, rule
from farm_client import Episode, Evaluation, Task, evaluate
from farm_client.evaluation import log, results, tasks
from farm_client.evaluation.progress import reported_success
from harness import clean_environment

slow = pytest.mark.slow

# As the first release with a log wrote it. Every later one must go on from this.
STORED = b"""\
{"format": "envfarm evaluation", "version": 1, "settings": {"tasks": [{"name": "a", "env": "Careless-v0", \
"arguments": "ad2439c3f70f2a03"}], "seeds": [4, 5], "vector": null, "max_steps": null, \
"deterministic": false, "chunk": null, "fresh": true, "success": null, "policy": [null]}}
{"id": 1, "task": "a", "seed": 5, "reward": "-inf", "length": 7, "success": true, "end": "terminated", \
"info": {"steps": 7}, "video": "/videos/a-seed5.mp4", "error": null, "start_checksum": "0f", "versions": {}}
{"id": 0, "task": "a", "seed": 4, "reward": "nan", "length": 0, "success": false, "end": "failed", \
"info": {}, "video": null, "error": "it crashed", "start_checksum": "", "versions": {}}
"""
TASK = Task("Careless-v0", length=6, options=lambda seed: {"shift": 0, "goal": np.arange(seed)})


@pytest.fixture(scope="module")
def play(serve_session):
    box = serve_session("--import", "evaluation_sims", "--workers", 4)
    return partial(evaluate, envs={"a": TASK}, policy=rule, seeds=[4, 5], address=box.address)


def test_a_stored_log_is_taken_up_and_its_failed_episode_is_played_again(play, tmp_path):
    (path := tmp_path / "log").write_bytes(STORED + b'{"id": 0, "ta')
    result = play(log=path)
    assert outcomes(result) == [play_locally(Careless, rule, 4), (-math.inf, 7, True)]
    assert result.episodes[1].video.name == "a-seed5.mp4" and result.episodes[1].info == {"steps": 7}
    assert (
        path.read_bytes().startswith(STORED) and len([*map(json.loads, path.read_text().splitlines())]) == 4
    )
    assert outcomes(play(log=path, policy=lambda seen: 1 / 0)) == outcomes(result)


def test_episodes_from_a_log_that_cannot_tell_their_policy_are_announced(play, tmp_path, caplog):
    play(log=tmp_path / "log")
    assert "taken from the log" not in caplog.text
    play(log=tmp_path / "log")
    assert "2 of the 2 episodes are taken from the log" in caplog.text


def test_a_log_that_is_cut_anywhere_keeps_its_whole_lines():
    for size in range(len(STORED) + 1):
        settings, episodes, kept = log.read(STORED[:size].splitlines(keepends=True))
        assert kept == STORED.rfind(b"\n", 0, size) + 1
        assert bool(settings) + len(episodes) == STORED.count(b"\n", 0, size)


@pytest.mark.parametrize(
    ("contents", "other", "words"),
    [
        (STORED, {"seeds": [4, 5, 6]}, "settings .*seeds"),
        (STORED, {"max_steps": 3}, r"settings \(max_steps\)"),
        (STORED, {"success": bool}, r"settings \(success\)"),
        (STORED, {"envs": {"b": TASK}}, r"settings \(tasks\)"),
        (STORED, {"envs": {"a": Task("Careless-v0", length=6, options={"shift": 1})}}, r"settings \(tasks\)"),
        (STORED.replace(b'"version": 1', b'"version": 2'), {}, "needs a newer envfarm"),
        (STORED.replace(b'"seed": 5', b'"seed": 9'), {}, "episodes of another evaluation"),
        (STORED.replace(b'"-inf"', b"[[]"), {}, "line 2 is damaged"),
        (b"my notes", {}, "not the log of an evaluation"),
    ],
    ids=range(9),
)
def test_a_log_of_anything_else_is_refused_and_left_alone(play, tmp_path, contents, other, words):
    (path := tmp_path / "log").write_bytes(contents)
    with pytest.raises(ValueError, match=words):
        play(log=path, **other)
    assert path.read_bytes() == contents


@slow
def test_a_log_of_another_version_of_the_simulator_is_refused(play, tmp_path):
    play(envs="CartPole-v1", policy=lambda seen: [0], num_envs=1, log=(path := tmp_path / "log"))
    header, first, _ = path.read_text().splitlines()
    path.write_text(f"{header}\n{json.dumps(json.loads(first) | {'versions': {'gymnasium': '0.1'}})}\n")
    with pytest.raises(Exception, match=r"keeps to gymnasium 0\.1"):
        play(envs="CartPole-v1", log=path)


SCRIPT = """
import os, sys, farm_client
from evaluation_sims import Careless, outcomes, rule

class Policy:
    def act(self, observations, episodes):
        if episodes[0].seed == 3 and int(sys.argv[1]):
            os.kill(os.getpid(), int(sys.argv[1]))
        return rule(observations)

task = farm_client.Task(lambda **kwargs: Careless(**kwargs), tally=os.path.abspath("tally"))
print(outcomes(farm_client.evaluate(task, Policy(), range(5), num_envs=1, log="runs/log.jsonl")))
"""


@slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_rerun_after_ctrl_c_or_a_kill_plays_only_the_rest(serve, tmp_path, stop):
    environment = clean_environment(FARM_ADDRESS=serve("--allow-code", "--workers", 2).address)
    run = partial(subprocess.run, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert run([sys.executable, "-c", SCRIPT, str(stop.value)]).returncode == -stop
    (tmp_path / "tally").unlink()
    printed = run([sys.executable, "-c", SCRIPT, "0"]).stdout
    assert printed == f"{[play_locally(Careless, rule, seed) for seed in range(5)]}\n"
    assert (tmp_path / "tally").read_text().splitlines() == ["build", "reset 3", "reset 4"]


def test_a_tasks_digest_follows_its_code_and_values_and_not_their_place():
    def factory(size):
        return lambda: Careless(size)

    alike = [{"a": 1, "b": {2, 3}}, {"b": {3, 2}, "a": 1}], [factory(1), factory(1)], [object(), object()]
    assert all(len({*map(tasks.digest, pair)}) == 1 for pair in alike)
    unlike = [
        factory(1),
        factory(2),
        lambda: Careless(3),
        lambda: Careless(4),
        partial(Careless, 5),
        Careless,
    ]
    unlike += [np.zeros(2000), np.eye(1, 2000, 1000)[0], "1", 1, {"a": 1, "b": 2}, {"a": 2, "b": 1}]
    assert len({*map(tasks.digest, unlike)}) == len(unlike)


def test_an_info_is_written_as_strict_json():
    info = {1: np.float32([[np.nan, 1]]), "b": (np.bool_(True), np.longdouble(2), b"x", -math.inf)}
    assert (
        json.dumps(log.plain(info), allow_nan=False)
        == '{"1": [["nan", 1.0]], "b": [true, 2.0, "b\'x\'", "-inf"]}'
    )


@pytest.mark.parametrize(
    ("info", "success"),
    [
        ({}, None),
        ({"success": 0.0, "is_success": np.float32(1)}, True),
        ({"success": np.array(False)}, False),
        ({"success": math.nan}, False),
        ({"is_success": {"reach": True, "lift": False}}, False),
    ],
)
def test_success_is_read_from_the_info(info, success):
    assert reported_success(info) is success


def result_of(rewards, successes=0, task="push"):
    each = enumerate(rewards)
    return results.of(
        [Episode(n, task, n, one, 5, n < successes, "truncated", start_checksum=str(n)) for n, one in each]
    )


@slow
@pytest.mark.parametrize("count", [2, 7, 8, 50])
def test_the_intervals_are_wilsons_and_students(count):
    stats = pytest.importorskip("scipy.stats")
    rewards = np.arange(count) ** 2.0
    for successes in (0, 1, count):
        (row,) = result_of(rewards, successes).summary()
        assert row["success_interval"] == pytest.approx(
            stats.binomtest(successes, count).proportion_ci(0.95, "wilson")
        )
        assert row["return_interval"] == pytest.approx(
            stats.ttest_1samp(rewards, 0).confidence_interval(), 1e-3
        )


def test_a_result_prints_as_a_table():
    assert str(result_of([1.0, 2.0, 6.0], 2, "push\n")).splitlines() == [
        "task    episodes  success      95% CI  return           95% CI  length",
        "push\\n         3    66.7%  21% to 94%       3  -3.572 to 9.572     5.0",
    ]
    several = result_of([np.array([1.0, 2.0]), np.array([3.0, 4.0])])
    assert several.returns.shape == (2, 2) and " 2/3 " in str(several)
    assert "returns=array([1.])" in repr(pickle.loads(pickle.dumps(Evaluation(np.ones(1), np.ones(1)))))


@slow
def test_a_result_has_a_row_for_each_episode_in_pandas():
    pytest.importorskip("pandas")
    frame = result_of([1.0, 2.0], 1).to_pandas()
    assert frame[["task", "seed", "reward", "success"]].values.tolist() == [
        ["push", 0, 1, True],
        ["push", 1, 2, False],
    ]
