"""What is in deploy/. The image has its own test, which scripts/image runs."""

import configparser
import os
import shlex
import shutil
import socket
import subprocess

import gymnasium
import psutil
import pytest

from farm_client import make
from harness import FARM, ROOT, TOKEN, clean_environment, is_alive, play_alike, wait_until

DEPLOY = ROOT / "deploy"

pytestmark = pytest.mark.slow


@pytest.fixture
def unit():
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(DEPLOY / "envfarm.service")
    return parser["Service"]


@pytest.fixture
def start(tmp_path):
    """Runs a command line of the unit's, with this checkout in place of /opt/envfarm."""
    (tmp_path / "farm").write_text(f'#!/bin/sh\nexec {shlex.join(FARM)} "$@"\n')
    (tmp_path / "farm").chmod(0o755)
    environment = clean_environment(
        PATH=f"{tmp_path}:{os.environ['PATH']}", FARM_STATE_DIR=str(tmp_path / "state"), FARM_TOKEN=TOKEN
    )
    started = []

    def start(line, *flags):
        command = shlex.split(line.replace("/opt/envfarm/bin", shlex.quote(str(DEPLOY))))
        started.append(
            subprocess.Popen([*command, *flags], env=environment, stdout=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait(30)
        process.stdout.close()


@pytest.fixture
def port():
    """Bound but not listening: a daemon can take it, yet the kernel gives it to nobody between two."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


def test_the_units_commands_keep_workers_through_crash_and_reload_but_not_a_stop(unit, start, port):
    service = start(unit["ExecStart"], "--host=127.0.0.1", f"--port={port}", "--tls")
    url = service.stdout.readline().split()[2]

    def replaced_after(action):
        (daemon,) = [
            child for child in psutil.Process(service.pid).children() if "farm.cli" in child.cmdline()
        ]
        action(daemon)
        assert url in service.stdout.readline()
        assert not is_alive(daemon.pid)
        wait_until(lambda: start("/opt/envfarm/bin/farm-service ping --ready").wait() == 0)

    def reload(daemon):
        assert start(unit["ExecReload"]).wait() == 0

    with make("CartPole-v1", url, token=TOKEN) as env:
        (worker,) = [
            one for one in psutil.Process(service.pid).children(True) if "farm.worker.main" in one.cmdline()
        ]
        events = {5: psutil.Process.kill, 10: reload}
        play_alike(
            env,
            gymnasium.make("CartPole-v1"),
            40,
            before_step=lambda n: n in events and replaced_after(events[n]),
        )
        assert is_alive(worker.pid)
        service.terminate()
        assert service.wait(30) == 0
        assert not is_alive(worker.pid)


def test_the_service_ends_if_its_flags_are_wrong(unit, start):
    assert start(unit["ExecStart"], "--workers=none").wait(60) == 2
    assert start("/opt/envfarm/bin/farm-service ping").wait() == 1


def test_the_service_prints_its_help_once_and_ends(unit, start):
    service = start(unit["ExecStart"], "--help")
    assert service.communicate(timeout=60)[0].count("Usage:") == 1 and service.returncode == 0


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    text = (DEPLOY / "envfarm.service").read_text().replace("/opt/envfarm/bin", str(DEPLOY))
    (tmp_path / "envfarm.service").write_text(text)
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / "envfarm.service"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")  # an unknown key is only a warning


def test_the_manifest_fits_the_kubernetes_schema_and_its_parts_fit_each_other():
    validate = pytest.importorskip("kubernetes_validate")
    yaml = pytest.importorskip("yaml")
    secret, service, deployment = objects = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    version = validate.utils.latest_version()
    for one in objects:
        validate.validate(one, version, strict=True)
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert container["env"][0]["valueFrom"]["secretKeyRef"]["name"] == secret["metadata"]["name"]
    assert container["readinessProbe"]["exec"]["command"] == ["farm-service", "ping", "--ready"]
    assert container["livenessProbe"]["exec"]["command"] == ["farm-service", "ping"]

    container["livenessProbes"] = container.pop("livenessProbe")
    with pytest.raises(validate.ValidationError):
        validate.validate(deployment, version, strict=True)
