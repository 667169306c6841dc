"""`farm serve` as a command: its flags, refusals, signals and log."""

import json
import os
import pty
import re
import signal
import socket
import subprocess

import click
import pytest

import farm_client
from farm.cli.serve import serve as command
from harness import FARM, TOKEN, clean_environment, run_farm, wait_until
from watched import MARKUP

FLAGS = {flag.opts[0]: flag for flag in command.params if not flag.hidden}
VALUES = {"--start-method": "spawn", "--log-format": "json", "--http": "[::1]:7", "--recycle-memory": "7MiB"}
VALUES["--worker-memory"] = "7GiB"
SLOW = pytest.mark.slow


def parsed(*arguments):
    return command.make_context("serve", list(arguments)).params


@pytest.mark.parametrize("name", FLAGS)
def test_every_flag_is_also_a_variable(name, monkeypatch):
    flag, variable = FLAGS[name], "FARM_" + name[2:].upper().replace("-", "_")
    value = __file__ if isinstance(flag.type, click.Path) else VALUES.get(name, "7")
    default, given = parsed(), parsed(name) if flag.is_flag else parsed(name, value)
    monkeypatch.setenv(variable, "1" if flag.is_flag else value)
    assert parsed() == given != default
    monkeypatch.setenv(variable, "false" if flag.is_flag else "")
    assert parsed() == default


def test_http_is_on_loopback_unless_a_host_is_named():
    assert parsed("--http", "8080")["http"] == ("127.0.0.1", 8080)
    assert parsed("--http", "0.0.0.0:8080")["http"] == ("0.0.0.0", 8080)


@SLOW
def test_variables_configure_a_real_farm_and_flags_win(serve):
    variables = {
        "FARM_WORKERS": "3",
        "FARM_ENV": "CartPole-v1, Acrobot-v1",
        "FARM_PORT": "1",
        "FARM_CORES": "5",
    }
    box = serve(environment=variables)
    assert box.port != 1 and box.status()["cores"] == 5
    assert (box.status()["capacity"], box.status()["envs"]) == (3, ["CartPole-v1", "Acrobot-v1"])


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("--wrokers 2", 2, "--workers"),
        ("--worker-memory 500", 2, "Give a unit"),
        ("--port TAKEN", 1, "Address already in use. Choose another --port"),
        pytest.param("--workers 0", 2, "--workers", marks=SLOW),
        pytest.param("--grace soon", 2, "not a number of seconds", marks=SLOW),
        pytest.param("--recycle-memory lots", 2, "such as 500MB", marks=SLOW),
        pytest.param("--http box", 2, "HOST:PORT", marks=SLOW),
        pytest.param("--http TAKEN", 1, "Address already in use. Choose another --http", marks=SLOW),
        pytest.param("--state-dir /dev/null/state", 1, "Choose another --state-dir", marks=SLOW),
        pytest.param("--env Mine=nonsense", 1, "NAME=module:callable", marks=SLOW),
        pytest.param("--env CartPoll-v1", 1, "Did you mean CartPole-v1", marks=SLOW),
        pytest.param("--env Mine=watched:unbuildable", 1, "RuntimeError: no licence", marks=SLOW),
        pytest.param("--env Mine=nowhere:make", 1, "No module named 'nowhere'", marks=SLOW),
        pytest.param("--import nowhere", 1, "No module named 'nowhere'", marks=SLOW),
    ],
)
def test_what_keeps_a_farm_from_starting_is_one_line(flags, code, words, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = flags.replace("TAKEN", str(taken.getsockname()[1])).split()
        result = run_farm("serve", "--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path, *flags)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == code and line.startswith("Error: ") and words in line
    assert all((worker / "exit").exists() for worker in tmp_path.glob("workers/*"))


@SLOW
def test_a_variable_that_pyro5_refuses_is_one_line(tmp_path):
    result = run_farm("serve", "--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path, PYRO_TYPO="1")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "PYRO_TYPO" in line


@SLOW
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_closes_the_envs_and_leaves_no_process(number, serve, tmp_path):
    box = serve("--import", "watched", "--http", 0, prefix=["setsid"])
    with farm_client.make("Plain-v0", box.address, farewell=str(tmp_path / "farewell")) as env:
        env.reset()
        assert box.processes()
        os.killpg(box.daemon.pid, number)  # as a terminal does
        assert box.daemon.wait(30) == 0
        assert (tmp_path / "farewell").exists() and not box.processes()
    assert "Traceback" not in box.log and box.log.endswith("info stopped workers=stopped\n")


@SLOW
def test_only_a_terminal_is_shown_the_token(serve, tmp_path):
    box = serve("--http", 0)
    assert "Watch it at http://127.0.0.1:" in box.banner and TOKEN not in box.banner + box.log
    ours, theirs = pty.openpty()
    arguments = [*FARM, "serve", "--host=127.0.0.1", "--port=0", "--http=0", f"--state-dir={tmp_path}/own"]
    environment = clean_environment(FARM_TOKEN=TOKEN)
    with subprocess.Popen(arguments, stdout=theirs, env=environment) as daemon, open(ours) as terminal:
        os.close(theirs)
        try:
            assert f"farm://{TOKEN}@127.0.0.1:" in terminal.readline()
            assert terminal.readline().endswith(f"/#token={TOKEN}\n")
        finally:
            daemon.terminate()


@pytest.mark.parametrize("form", ["json", pytest.param("text", marks=SLOW)])
def test_the_log_has_a_line_for_each_event_and_none_for_a_step(form, serve):
    box = serve("--log-format", form, "--import", "watched", "--workers", 1)
    with farm_client.make("Plain-v0", box.address) as env:
        env.reset()
        before = box.log
        for _ in range(200):
            env.step(0)
        assert box.log == before
        with pytest.raises(farm_client.EnvCrashed):
            env.call("die", "")
    wait_until(lambda: not box.status()["leases"])
    request = {"count": 1, "key": "k", "timeout": 30, "protocol": box.status()["protocol"]}
    box.call("lease", env="Plain-v0", holder=f"{MARKUP}\nforged line", **request)

    lines = box.log.splitlines()
    if form == "json":
        events = [(line["level"], line["event"]) for line in map(json.loads, lines)]
    else:
        events = [re.match(r"\d{4}-\S+ (\w+) ([a-z ]+) \w+=", line).groups() for line in lines]
    assert events[0] == ("info", "worker started")  # for the start-up check, and held back until it passed
    events = events[events.index(("info", "serving")) :]
    assert events.count(("info", "acquired")) == 2 and events.count(("warning", "worker crashed")) == 1
    assert "exited with code 3" in box.log and "forged line" in box.log and env.lease_id[:8] in box.log
    assert not any(secret in box.log for secret in (TOKEN, env.lease_id, "\x1b"))
