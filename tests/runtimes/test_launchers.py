"""A runtime's command: what it may be, how it fails, and that its guest goes with its worker."""

import os
import re
import shlex
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest

import farm
import farm_client
import venvs
from harness import ROOT, SUPPORT, is_alive, run_farm, wait_until
from runtime_tools import direct, played

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
LAUNCHERS = ("venv", "uv", "bubblewrap", "chatty")


@pytest.fixture(scope="module")
def box(serve_module, tmp_path_factory):
    python = venvs.GYM.python()
    homes = [Path(python).parents[1], Path(python).resolve().parents[1]]
    visible = [one for one in ("/usr", "/lib", "/lib64", "/bin", "/etc", *homes) if os.path.exists(one)]
    binds = [word for one in visible for word in ("--ro-bind", str(one), str(one))]
    binds += ["--dev", "/dev", "--tmpfs", "/tmp"]
    chatter = 'echo Welcome; printf "no newline"; exec 3<&0; "$@" <&3 & wait; exit 0'
    commands = {
        "venv": [python],
        "uv": [*venvs.UV, "run", "--offline", "--no-project", "--python", venvs.GAMES.python(), "python"],
        "bubblewrap": ["bwrap", "--unshare-pid", "--clearenv", *binds, python],
        "chatty": ["sh", "-c", chatter, "sh", python],  # it passes on neither signals nor an exit status
        "wandering": ["sh", "-c", 'test -e stdout && cd / && TMPDIR=/tmp exec "$@"', "sh", python],
    }  # fmt: skip
    return serve_module(*(f"--runtime={k}={shlex.join(v)}" for k, v in commands.items()), "--allow-code")


def arm(box, runtime, **options):
    modules = [SUPPORT / "guest_sims.py"]
    return farm_client.make(f"guest_sims:Arm@{runtime}", box.address, py_modules=modules, **options)


@pytest.mark.parametrize("runtime", LAUNCHERS)
def test_a_launcher_changes_no_result_and_hides_no_cause(box, runtime):
    with arm(box, runtime, call_timeout=60) as env:
        facts = env.call("facts")
        assert facts["python"] <= (3, 8) and not facts["has_farm"]
        assert facts["variables"] == [str(box.held()[0]["slot"]), "0", None]
        assert ("py_modules-" in facts["file"]) == (runtime == "bubblewrap")
        assert played(env, "arm", 20, lambda step: env.call("babble")) == direct(venvs.GYM.words(), "arm", 20)
        printed = ("from Python ''", "from C", "from a child", *["Welcome"] * (runtime == "chatty"))
        wait_until(lambda: all(text in box.call("logs", worker=box.held()[0]["name"]) for text in printed))
        with pytest.raises(farm_client.EnvCrashed, match=r"(?s)SIGSEGV.*in segfault"):
            env.call("segfault")
        env.reset()
        with pytest.raises(farm_client.EnvCrashed, match="exited with code 3"):
            env.call("exit")


def test_files_are_fetched_from_a_runtime_or_else_it_is_refused(box, tmp_path):
    options = {"py_modules": [SUPPORT / "guest_sims.py"], "fetch_to": tmp_path, "envs_per_worker": 2}
    with farm_client.make_vec("guest_sims:Scribe@wandering", 2, box.address, **options) as envs:
        folders = envs.call("write", "hello")
        assert all(map(os.path.isdir, folders))
        envs.fetch()
        assert [(tmp_path / index / "notes").read_text() for index in "01"] == ["hello"] * 2
    wait_until(lambda: not box.held())
    with pytest.raises(farm_client.NotAllowed, match=r"fetch_to cannot bring.*mount the TMPDIR"):
        farm_client.make_vec("guest_sims:Scribe@bubblewrap", 1, box.address, **options)


def test_a_launcher_that_changes_tmpdir_leaves_the_env_its_own_folder(box, tmp_path):
    with farm_client.make("guest_sims:Scribe@wandering", box.address, fetch_to=tmp_path) as env:
        assert env.lease_id[:8] in env.call("write", "hello")


@pytest.mark.parametrize("runtime", ["uv", "bubblewrap"])
def test_a_hang_shows_the_guests_stack(box, runtime):
    with (
        arm(box, runtime, call_timeout=8) as env,
        pytest.raises(farm_client.EnvTimeout, match="in hang_in_c"),
    ):
        env.call("hang_in_c")


@pytest.mark.parametrize("runtime", LAUNCHERS)
def test_a_hung_guest_dies_with_its_worker_though_no_keeper_is_left(box, runtime):
    with arm(box, runtime) as env:
        name, worker = box.held()[0]["name"], psutil.Process(box.pid_of(env))
        family = [one.pid for one in worker.children(recursive=True)]

        def kill_keeper():
            wait_until(lambda: "hanging" in box.call("logs", worker=name))
            worker.parent().send_signal(signal.SIGKILL)

        killer = threading.Thread(target=kill_keeper)
        killer.start()
        with pytest.raises(farm_client.EnvCrashed):
            env.call("hang_in_c")
        killer.join()
        assert len(family) >= 2
        wait_until(lambda: not any(map(is_alive, family)))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--runtime", "a=/no/such/python"], "--runtime a cannot start: /no/such/python: No such file"),
        (["--runtime", "a=sh -c 'echo no licence; echo at all >&2; exit 4'"], "at all.*exited with code 4"),
        (["--runtime", f"a={sys.executable} -S"], "No module named 'numpy'"),
        (["--runtime", f"a=sh -c '{sys.executable} \"$@\" </dev/null' sh"], "must pass its standard input"),
        (["--runtime", "a=sh -c 'sleep 1000'", "--call-timeout", "0.5"], "did not answer"),
        (["--runtime", f"a={sys.executable}", "--import", "nowhere@a"], "No module named 'nowhere'"),
        (["--runtime", f"a={sys.executable}", "--env", "A=guest_sims:Leg@a"], "--env A cannot be built.*Leg"),
        (["--import", "gym@b"], "needs --runtime b=COMMAND"),
        (["--env", "A=m:f@b"], "needs --runtime b=COMMAND"),
        (["--runtime", "python"], "must read NAME=COMMAND"),
        (["--runtime", "a=x", "--runtime", "a=y"], "given twice"),
    ],
)
def test_a_runtime_that_cannot_start_stops_serve(tmp_path, flags, words):
    result = run_farm("serve", "--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path / "state", *flags)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert re.search(words, result.stderr), result.stderr


@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_a_local_farm_keeps_the_trainers_packages_from_its_runtime(isolation):
    with (
        farm.local(runtimes={"old": Path(venvs.GYM.python())}, isolation=isolation) as local,
        farm_client.make("guest_sims:Arm@old", local.address) as env,
    ):
        assert played(env, "arm", 20) == direct(venvs.GYM.words(), "arm", 20)
        with pytest.raises(farm_client.UnknownEnv, match="No module named 'pytest'"):
            farm_client.make("pytest:main@old", local.address)
        with pytest.raises(farm_client.EnvCrashed, match="SIGSEGV"):
            env.call("segfault")


def test_check_and_bench_take_a_runtime(box):
    runtime = "--runtime", f"venv={venvs.GYM.command()}"
    for arguments in (runtime, [box.address]):
        result = run_farm("check", "CartPole-v0@venv", *arguments, "--episodes", 1, cwd=ROOT)
        assert result.returncode == 0 and result.stdout.count("It is the same") == 3, result
    result = run_farm("bench", "CartPole-v0@venv", *runtime, "--envs", 2, "--seconds", 0.01)
    assert result.returncode == 0 and "local, one env" in result.stdout and "Best with" in result.stdout, (
        result
    )
