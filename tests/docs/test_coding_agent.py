"""examples/coding_agent.py, and the recipe for TRL that uses its env."""

import importlib.util
import json
import re
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

import farm_client
from harness import ROOT, clean_environment, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def box(serve_module):
    if not shutil.which("bwrap"):
        pytest.skip("needs bubblewrap")
    if subprocess.run(["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    path = {"PYTHONPATH": f"{ROOT / 'examples'}:{ROOT}"}
    return serve_module("--env", "Repository=coding_agent:Repository", environment=path)


def run(tmp_path, *command):
    offline = clean_environment(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    done = subprocess.run(
        [sys.executable, *command], env=offline, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.usefixtures("box")
def test_each_fork_has_the_shared_opening_and_only_its_own_edit(tmp_path):
    output = run(tmp_path, ROOT / "examples/coding_agent.py")
    rewards = [float(text) for text in re.findall(r"^reward ([\d.]+)", output, re.MULTILINE)]
    assert rewards == [1, 0.5, 0, 1, 0, 0.5, 0.5, 0, 0.5]
    assert "AssertionError" in output and "[stopped after 10 s]" in output


def test_a_command_is_confined_and_all_that_it_started_ends_at_its_time_limit(box, tmp_path):
    (private := tmp_path / "private").write_text("mine")
    with farm_client.make("Repository", box.address) as env, socket.create_server(("127.0.0.1", 0)) as server:
        env.reset()
        assert "No such file" in env.call("run", f"cat {private}")
        assert "FARM" not in env.call("run", "env")
        assert "refused" in env.call("run", f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
        assert env.call("run", "seq 100000").endswith("\n100000\n")
        assert len(env.call("run", "seq 100000")) == 4000

        env.set_wrapper_attr("seconds", 1)
        assert env.call("run", "setsid sleep 1234.5 & sleep 1234.5") == "[stopped after 1 s]"
        wait_until(
            lambda: all(
                one.info["cmdline"] != ["sleep", "1234.5"] for one in psutil.process_iter(["cmdline"])
            )
        )


def test_forks_and_snapshots_need_no_replay_to_have_their_own_files(box):
    with farm_client.make("Repository", box.address) as env:
        env.reset()
        env.call("run", "date +%N > notes")
        first = env.call("run", "cat notes")
        with env.snapshot() as snapshot:
            with env.fork(1)[0] as copy:
                assert copy.call("run", "echo more >> notes; cat notes") == first + "more\n"
            assert env.call("run", "cat notes; rm notes") == first
            env.restore(snapshot)
        assert env.call("run", "cat notes") == first


def test_a_replay_applies_each_edit_once(box):
    with farm_client.make("Repository", box.address, on_crash="replay") as env:
        env.reset()
        env.call("run", "echo one >> notes")
        box.kill_worker(env)
        assert env.call("run", "echo two >> notes; cat notes") == "one\ntwo\n"


@pytest.mark.timeout(300)
def test_trl_trains_through_a_crash_and_never_on_a_lost_episode(box, tmp_path):
    if not importlib.util.find_spec("trl"):
        pytest.skip("needs trl")
    section = (ROOT / "docs/guide/agents.md").read_text().partition("## Train with TRL")[2]
    (recipe,) = re.findall(r"```py\n(.*?)```", section, re.DOTALL)
    run(tmp_path, ROOT / "tests/support/scripted_trl.py", box.address, recipe)
    replayed, lost = json.loads((tmp_path / "outcomes.json").read_text())

    assert replayed["error"] is None and replayed["learned"]
    assert replayed["rewards"] == [0.5, 0.5]  # in each of two batches, one of two episodes mends the bug
    assert replayed["workers"] == [2] * 6
    assert all(text in replayed["seen"] for text in ("Mend stats.py", "first-result", "embedded null byte"))

    assert "lost in a crash" in lost["error"] and not lost["learned"]
    wait_until(lambda: not box.held())
