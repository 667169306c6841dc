import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest

import farm
import farm_client
from daemon_sims import Counter, TakesTurns
from farm_client.farms.address import parse
from farm_client.farms.connection import Connection
from harness import assert_same, clean_environment, is_alive, play_alike, wait_until

BOTH = pytest.mark.parametrize("isolation", [pytest.param("process", marks=pytest.mark.slow), "thread"])

OWNER = """
import functools, gc, os, sys
import farm, farm_client
from daemon_sims import Counter

address = farm.local(isolation=sys.argv[1]).address
gc.collect()
env = farm_client.make(functools.partial(Counter, os.getcwd()), address)
env.reset()
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """Where this test's farms keep their folders, which must all be gone by its end."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert not list(folder.iterdir())


@pytest.fixture
def start_owner(tmp_path):
    owners = []

    def start(code, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, "-u", "-c", code, *arguments]
        owners.append(
            subprocess.Popen(command, env=clean_environment(), cwd=tmp_path, start_new_session=True, **pipes)
        )
        return owners[-1]

    yield start
    for owner in owners:
        with owner:
            owner.kill()


def processes_of(folder, template=False):
    found = psutil.process_iter(["cmdline"])
    found = [one for one in found if template or "farm.worker.template" not in (one.info["cmdline"] or ())]
    return [one.pid for one in found if any(str(folder) in word for word in one.info["cmdline"] or ())]


def farm_threads():
    names = ("farm-worker", "farm-keeper", "farm-daemon", "farm-supervisor", "farm-listener")
    return [thread for thread in threading.enumerate() if thread.name.startswith(names)]


def test_it_is_private_and_closing_it_leaves_nothing(temporary, tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_NO_AUTH", "1")  # meant for another farm
    monkeypatch.setenv("FARM_LOCK_DIR", str(tmp_path / "locks"))
    with farm.local(workers=1) as local:
        (daemon,) = processes_of(temporary)
        listening = [one.laddr for one in psutil.Process(daemon).net_connections() if one.status == "LISTEN"]
        port = parse(local.address).port
        assert listening == [("127.0.0.1", port)]
        with pytest.raises(farm_client.AuthError):
            farm_client.make("CartPole-v1", f"127.0.0.1:{port}", token="wrong")
        env = farm_client.make(partial(TakesTurns, str(tmp_path)), local.address)
        env.call("seize")
        assert (tmp_path / "locks").is_dir()
        assert len(processes_of(temporary)) == 3
    assert not processes_of(temporary, template=True)
    assert (tmp_path / "closed").exists()
    local.close()


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("pass", marks=pytest.mark.slow),
        pytest.param("1 / 0", marks=pytest.mark.slow),
        pytest.param("os._exit(0)", marks=pytest.mark.slow),
        "os.killpg(0, 9)",
    ],
)
def test_it_stops_when_its_owner_ends(start_owner, temporary, tmp_path, ending):
    owner = start_owner(f"{OWNER}\ninput('ready\\n')\n{ending}", "process")
    assert owner.stdout.readline() == "ready\n"
    pids = processes_of(temporary)
    assert len(pids) == 3
    owner.communicate("\n")
    wait_until(lambda: not any(map(is_alive, pids)) and not processes_of(temporary, template=True))
    assert (tmp_path / "closed").exists()


@pytest.mark.slow
def test_an_owner_that_is_killed_while_the_farm_starts_leaves_nothing(start_owner, temporary):
    owner = start_owner(OWNER, "process")
    wait_until(lambda: processes_of(temporary))
    owner.kill()
    wait_until(lambda: not processes_of(temporary, template=True))


@pytest.mark.slow
def test_closing_cleans_up_after_a_daemon_that_was_killed(temporary):
    with farm.local() as local:
        (daemon,) = processes_of(temporary)
        env = farm_client.make("CartPole-v1", local.address)
        os.kill(daemon, signal.SIGKILL)
        env.reset()
    wait_until(lambda: not processes_of(temporary, template=True))


FORKS = """
if not os.fork():
    sys.exit()
os.wait()
with farm.local(isolation=sys.argv[1]) as second:
    if not os.fork():
        sys.exit()
    os.wait()
    for one in (address, second.address):
        print(farm_client.make(Counter, one, acquire_timeout=20).reset()[0], env.step(0)[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_a_forked_childs_exit_does_not_stop_it(start_owner, tmp_path, isolation):
    owner = start_owner(OWNER + FORKS, isolation)
    assert owner.communicate()[0] == "[0.] [1.]\n[0.] [2.]\n"
    assert (tmp_path / "closed").exists()


@pytest.mark.slow
def test_ctrl_c_is_left_to_the_owner(start_owner):
    code = "try:\n os.killpg(0, 2)\n input()\nexcept KeyboardInterrupt:\n"
    code += " print(farm_client.make(Counter, address).reset()[0], env.step(0)[0])"
    handler = "import signal; signal.signal(2, signal.default_int_handler)"
    assert start_owner(handler + OWNER + code, "process").communicate()[0] == "[0.] [1.]\n"


@pytest.mark.slow
def test_it_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor() as pool:
        started = pool.submit(farm.local)
    with started.result() as local, farm_client.make(Counter, local.address) as env:
        assert env.reset()[0] == 0


@pytest.mark.slow
def test_an_env_sees_our_variables_that_are_no_flags(monkeypatch):
    def factory():
        env = Counter()
        env.acres = os.environ.get("FARM_ACRES")
        return env

    monkeypatch.setenv("FARM_ACRES", "40")
    with farm.local(1) as local, farm_client.make(factory, local.address) as env:
        assert env.get_wrapper_attr("acres") == "40"


def test_a_users_own_farm_py_does_no_harm(tmp_path, monkeypatch):
    (tmp_path / "farm.py").write_text("raise SystemExit('the wrong farm was imported')")
    (tmp_path / "mine.py").write_text("import farm\nfrom daemon_sims import Counter\nfarm.exclusive")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.setenv("PYTHONPATH", ".")
    with farm.local(1, envs={"Mine": "mine:Counter"}) as local, farm_client.make(None, local.address) as env:
        assert env.reset(options={"count": 4})[0] == 4


@pytest.mark.parametrize("isolation", ["process", "thread"])
@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"recycle_reset": 5}, TypeError, "no setting 'recycle_reset'. Did you mean recycle_resets"),
        ({"host": "127.0.0.2"}, TypeError, "chooses its own host"),
        ({"state_dir": "mine"}, TypeError, "chooses its own state_dir"),
        ({"workers": 0}, ValueError, "bad value for workers: 0 is not in the range"),
        ({"workers": True}, ValueError, "bad value for workers"),
        ({"grace": "soon"}, ValueError, "bad value for grace: 'soon' is not a number of seconds"),
        ({"reuse": "no"}, ValueError, "reuse must be True or False"),
        ({"isolation": "none"}, ValueError, "isolation must be 'process' or 'thread'"),
    ],
)
def test_a_bad_setting_is_named(isolation, settings, kind, message):
    with pytest.raises(kind, match=message):
        farm.local(**{"isolation": isolation} | settings)


@BOTH
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"envs": ["CartPoll-v1"]}, "CartPoll-v1 cannot be built.*Did you mean CartPole-v1"),
        ({"imports": "no_such_module"}, "No module named 'no_such_module'"),
    ],
)
def test_a_farm_that_cannot_start_says_why_and_leaves_nothing(temporary, isolation, settings, message):
    with pytest.raises(farm_client.FarmUnavailable, match=message):
        farm.local(isolation=isolation, **settings)
    assert not processes_of(temporary, template=True) and not farm_threads()


@BOTH
def test_a_taken_port_is_named(isolation):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(farm_client.FarmUnavailable, match="Cannot listen"),
    ):
        farm.local(isolation=isolation, port=taken.getsockname()[1])


@BOTH
def test_settings_reach_the_farm(isolation):
    with farm.local(1, isolation=isolation, allow_code=False, tls=True) as local:
        assert local.address.startswith("farms://")
        with pytest.raises(farm_client.NotAllowed):
            farm_client.make(Counter, local.address)
        with pytest.raises(farm_client.FarmFull, match="at most 1"):
            farm_client.make_vec("CartPole-v1", 2, local.address, envs_per_worker=1)


def test_threads_run_envs_in_this_process_and_leave_nothing(temporary, tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_ENV", "Taxi-v4")  # meant for another farm
    with farm.local(isolation="thread") as local:
        env = farm_client.make(partial(Counter, str(tmp_path)), local.address)
        assert env.call("whereabouts") == (os.getpid(), "farm-worker-0")
        assert not processes_of(temporary, template=True)
    assert (tmp_path / "closed").exists()
    assert not farm_threads()


def test_threads_are_exact_across_recycling_and_spare_our_generators():
    before = random.getstate(), np.random.get_state()
    with farm.local(isolation="thread", recycle_resets=3) as local:
        with farm_client.make("CartPole-v1", local.address) as env:
            play_alike(env, gymnasium.make("CartPole-v1"), 200)
        with farm_client.make_vec("CartPole-v1", 4, local.address) as envs:
            play_alike(envs, gymnasium.make_vec("CartPole-v1", 4, "sync"), 200)
    assert_same((random.getstate(), np.random.get_state()), before)


def test_a_call_in_a_thread_has_no_deadline(tmp_path):
    with (
        farm.local(isolation="thread", call_timeout=0.01) as local,
        farm_client.make(partial(Counter, str(tmp_path)), local.address, call_timeout=0.01) as env,
    ):
        assert env._lease.streams[0].timeout > 86400  # giving up would take a client too long for a test
        env.set_wrapper_attr("stall_at", 1)
        env.reset()
        threading.Timer(0.2, (tmp_path / "go").touch).start()
        assert env.step(0)[0] == 1


@pytest.mark.slow
def test_a_breakpoint_in_a_thread_outlasts_every_timeout(start_owner, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    owner = start_owner(
        "import farm, farm_client\nfrom daemon_sims import Debugged\n"
        "local = farm.local(isolation='thread', call_timeout=0.1, grace=0)\n"
        "env = farm_client.make(Debugged, local.address, call_timeout=0.1, acquire_timeout=1)\n"
        "env.reset()\n"
        "print('result', env.step(42)[0])"
    )
    assert "daemon_sims.py" in owner.stdout.readline()
    time.sleep(8)  # a client with these timeouts would have given up
    output = owner.communicate("p action + 1\n!self.count = 70\ncontinue\n")[0]
    assert "43" in output and "result [71.]" in output


def test_an_env_that_exits_its_thread_is_a_crash_and_a_reset_recovers():
    with farm.local(1, isolation="thread") as local, farm_client.make(Counter, local.address) as env:
        env.set_wrapper_attr("exit_at", 1)
        env.reset()
        with pytest.raises(farm_client.EnvCrashed, match=r"(?s)exited with code 7.*sys\.exit\(7\)"):
            env.step(0)
        assert env.reset()[0] == 0


@pytest.mark.slow
def test_closing_leaves_a_stuck_thread_to_close_its_env_later(tmp_path):
    with farm.local(isolation="thread") as local:
        env = farm_client.make(partial(Counter, str(tmp_path)), local.address)
        env.set_wrapper_attr("stall_at", 1)
        env.reset()
        env.step_async(0)
        wait_until((tmp_path / "stalled").exists)
    assert [thread.name for thread in farm_threads()] == ["farm-worker-0"]
    (tmp_path / "go").touch()
    wait_until(lambda: not farm_threads())
    assert (tmp_path / "closed").exists()


def test_a_forked_child_does_not_keep_a_threads_slot():
    with farm.local(1, isolation="thread") as local:
        env = farm_client.make(Counter, local.address)
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        try:
            env.close()
            farm_client.make(Counter, local.address, acquire_timeout=20).close()
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)


def test_a_farm_of_threads_obeys_stop():
    with farm.local(isolation="thread") as local:
        farm_client.make(Counter, local.address).close()
        Connection(parse(local.address)).call("stop", keep_workers=True)
        wait_until(lambda: not farm_threads())
