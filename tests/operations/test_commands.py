"""The operator's commands, against real farms."""

import contextlib
import copy
import fcntl
import functools
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import pytest
from click.testing import CliRunner
from rich.console import Console

import farm_client
import statuses
from farm.cli import main, tables
from farm_client.farms.connection import Connection
from farm_client.protocol import VERSION
from harness import FARM, TOKEN, clean_environment, play_alike, run_farm, wait_until
from watched import MARKED_UP_NAME, MARKUP


def farm(*arguments, **environment):
    """In this process, which spares an interpreter's start."""
    return CliRunner().invoke(main, list(map(str, arguments)), env=environment, catch_exceptions=False)


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--import", "watched", "--reuse", "--workers", 3)


@pytest.fixture
def closed():
    """A port of ours on which nothing listens."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{sock.getsockname()[1]}"


@contextlib.contextmanager
def stepping(env):
    done = threading.Event()

    def run():
        while not done.wait(0.001):
            env.step(0)

    env.reset()
    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_ping_exits_with_0_only_if_every_farm_answers(box, closed):
    assert farm("ping", box.address).exit_code == 0
    assert farm("ping", FARM_ADDRESS=box.address).exit_code == 0
    result = farm("ping", box.address, closed)
    assert result.exit_code == 1
    assert f"{box.port} answered" in result.output and f"No farm answers at {closed}" in result.output
    refused = farm("ping", box.address.replace(TOKEN, "wrong"))
    assert refused.exit_code == 1 and "token" in refused.output


@pytest.mark.slow
def test_ping_gives_up_on_silent_farms_together_after_five_seconds():
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        start = time.monotonic()
        result = farm("ping", *(f"127.0.0.1:{sock.getsockname()[1]}" for sock in silent))
    assert result.exit_code == 1 and result.output.count("timed out") == 8
    assert 5 <= time.monotonic() - start < 10


@pytest.mark.slow
def test_ping_gives_up_on_a_name_whose_look_up_hangs_and_still_asks_the_others(box, monkeypatch):
    released, real = threading.Event(), socket.getaddrinfo

    def look_up(name, *args, **kwargs):
        if name in ("127.0.0.1", "quick.invalid"):
            return real("127.0.0.1", *args, **kwargs)
        if not released.wait(30):
            released.set()
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    result = farm("ping", "hangs.invalid", box.address.replace("127.0.0.1", "quick.invalid"))
    assert not released.is_set()
    released.set()
    assert result.exit_code == 1 and "No farm answers at hangs.invalid:20099 (its name" in result.output
    assert f"quick.invalid:{box.port} answered" in result.output


def test_status_shows_each_worker_in_plain_columns_and_no_secret(box):
    with farm_client.make("Plain-v0", box.address) as env, stepping(env):
        wait_until(lambda: box.held()[0]["steps_per_second"])
        output = farm("status", box.address, FORCE_COLOR="1", COLUMNS="40").output
        (worker,) = box.held()
    assert "1 of 3 workers held, 0 waiting" in output
    header = "WORKER LEASE ENV HOLDER STATE STEPS/S STEP MEMORY AGE RESTARTS"
    assert header.split() in [line.split() for line in output.splitlines()]
    start = f"{worker['name']} +{env.lease_id[:8]} +Plain-v0 +{re.escape(worker['holder'])} +held"
    assert re.search(rf"^{start} +[\d,.]*[1-9][\d,]* +[\d.]+[um]s +\d+MiB +\d+s +0$", output, re.MULTILINE), (
        output
    )
    assert output.isascii() and "\x1b" not in output and " \n" not in output
    assert TOKEN not in output and env.lease_id not in output


def test_status_of_a_fleet_shows_the_farms_that_answer_and_fails_for_the_rest(box, closed):
    result = farm("status", box.address, closed)
    assert result.exit_code == 1
    assert "of 3 workers held" in result.output and "Fleet: 1 of 2 farms up" in result.output
    up, down = json.loads(farm("status", box.address, closed, "--json").output)["farms"]
    assert (up["address"], up["error"], up["capacity"]) == (f"127.0.0.1:{box.port}", None, 3)
    assert list(down) == ["address", "error"] and closed in down["error"]


@pytest.fixture
def status_of(box, monkeypatch):
    """Runs `farm status` against a farm whose status is `change(a real one)`."""
    with farm_client.make("Plain-v0", box.address):
        real = box.status()

    def run(change, *flags):
        monkeypatch.setattr(Connection, "call", lambda *_: change(copy.deepcopy(real)))
        return farm("status", box.address, *flags).output

    return run


def on_a_terminal(report, width, list_all=False):
    console = Console(width=width)
    with console.capture() as captured:
        console.print(tables.fleet(json.loads(report)["farms"], tables.View((), list_all)))
    return captured.get()


def workers_in(output):
    return re.findall(r"^w\d{8}(?= +a\d{7})", output, re.MULTILINE)


def test_status_sums_up_a_thousand_workers_and_lists_the_busiest_or_oldest(status_of):
    report = status_of(statuses.enlarged, "--json")
    assert len(json.loads(report)["farms"][0]["workers"]) == 1000
    output = on_a_terminal(report, 100)
    assert workers_in(output) == ["w00000700", *(f"w{number:08d}" for number in range(9))]
    for group in ("env +Sudoku-v0 +750", "holder +gpu:0 +10", r"\(95 others\) +950", "held +999", "busy +1 "):
        assert re.search(group, output), output
    assert "10 busiest or oldest of 1,000. See others with --find" in output


@pytest.mark.slow
def test_status_lists_every_worker_in_a_pipe_or_with_all(status_of):
    assert len(workers_in(status_of(statuses.enlarged))) == 1000
    assert len(workers_in(on_a_terminal(status_of(statuses.enlarged, "--json"), 100, list_all=True))) == 1000


def test_status_finds_workers_by_any_of_their_names(status_of):
    for words, found in (("sudoku A0000613", ["w00000613"]), ("busy", ["w00000700"]), ("nothing", [])):
        output = status_of(statuses.enlarged, "--find", words)
        assert workers_in(output) == found and f"{len(found)} of 1,000 workers match" in output


def test_status_on_a_narrow_terminal_wraps_long_names_and_keeps_ids_whole(status_of):
    def lengthen(status):
        return status | {"workers": [statuses.enlarged(status)["workers"][0] | {"env": "倉" * 40}]}

    output = on_a_terminal(status_of(lengthen, "--json"), 60)
    assert workers_in(output) == ["w00000000"] and output.count("倉") == 40
    assert "STEPS/S" in output and "AGE" not in output


def test_status_shows_snapshots_and_named_tokens(status_of):
    output = status_of(statuses.shared)
    assert "2 of 9 snapshots, 5 more for replays, workers start by forkserver" in output
    rows = [line.split() for line in output.splitlines()]
    assert ["vision", "1", "4", "2", "3"] in rows and ["(the", "farm's", "own)", "0", "-", "0", "0"] in rows
    assert re.search(r"HOLDER +TOKEN +STATE", output) and re.search(r"Plain-v0 +\S+ +vision +held", output)
    assert "TOKEN" not in status_of(statuses.unshared)


def test_status_shows_the_farms_own_rates_however_slow(status_of):
    def slow(status):
        figures = {"steps_per_second": 0.2, "step_time": 5.0}
        return status | figures | {"workers": [one | figures for one in status["workers"]]}

    output = status_of(slow)
    assert "0.2 steps/s" in output and re.search(r" held +0\.2 +5\.0s ", output)


def test_status_tells_of_less_room_than_its_counts_suggest(status_of):
    for room, words in ((2, ""), (1, ", room for 1 more"), (0, ", no room")):
        output = status_of(lambda status, room=room: status | {"leases": 1, "room": room})
        assert f"1 of 3 workers held{words}, 0 waiting" in output


def test_status_counts_waiting_acquires(box):
    request = {"env": "Plain-v0", "count": 3, "key": "k", "holder": "me", "timeout": 30, "protocol": VERSION}
    with ThreadPoolExecutor() as threads, farm_client.make("Plain-v0", box.address):
        waiter = threads.submit(box.call, "lease", **request)
        wait_until(lambda: "1 waiting" in farm("status", box.address).output)
    for grant in waiter.result():
        box.call("release", id=grant["lease"])


def test_status_and_logs_tell_of_a_crash_and_keep_its_text_as_text(serve):
    box = serve("--env", f"{MARKED_UP_NAME}=watched:Plain")
    with farm_client.make(None, box.address) as env:
        (worker,) = box.held()
        env.call("say", "alive\tand well")
        wait_until(lambda: farm("logs", worker["name"], box.address).output == "alive\tand well\n")
        with pytest.raises(farm_client.EnvCrashed):
            env.call("die", MARKUP)
        env.reset()
        status = farm("status", box.address).output
    assert re.search(rf"{worker['name']} +\d+s ago .* exited with code 3", status)
    assert re.search(rf"{env.lease_id[:8]} +{re.escape(MARKED_UP_NAME)} .* 1$", status, re.MULTILINE)
    logs = farm("logs", worker["name"], box.address).output
    assert logs.endswith("[bold]x[/red]\\x1b[31m\n") and "\x1b" not in status + logs


@pytest.mark.slow
def test_watch_keeps_a_terminal_live_through_a_restart_until_ctrl_c(serve):
    box = serve()
    ours, theirs = pty.openpty()
    command = [*FARM, "status", box.address, "--watch"]
    environment = clean_environment(TERM="xterm", COLUMNS="80")
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment, preexec_fn=heed) as watch:
        os.close(theirs)

        def expect(text):
            seen = b""
            while text.encode() not in seen:
                seen += os.read(ours, 1 << 16)
            return seen

        try:
            assert b"\x1b[" in expect("0 of")
            box.kill()
            expect("No farm answers")
            box.start()
            with farm_client.make("CartPole-v1", box.address) as env:
                expect("CartPole-v1")  # in one piece, though the terminal is narrow
                expect(env.lease_id[:8])
        finally:
            watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 0
    os.close(ours)


@pytest.mark.slow
def test_watch_with_json_prints_a_line_for_each_look_also_while_the_farm_file_is_edited(box, tmp_path):
    file = tmp_path / "farms.txt"
    file.write_text(box.address)
    command = [*FARM, "status", f"@{file}", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) as watch:
        first = json.loads(watch.stdout.readline())["farms"][0]
        file.write_text("half a line:")
        _, last = (json.loads(watch.stdout.readline())["farms"][0] for _ in range(2))
        watch.terminate()
    assert last["uptime"] > first["uptime"]


@pytest.mark.parametrize("command", ["logs", "release"])
def test_an_address_in_the_first_place_is_refused_and_not_repeated(box, command):
    result = farm(command, box.address, "w3f9a12c4")
    assert result.exit_code == 2 and "comes first" in result.output and box.token not in result.output


def test_release_frees_a_lease_by_its_short_id_wherever_it_is(box, closed):
    with farm_client.make("Plain-v0", box.address) as env:
        assert farm("release", env.lease_id[:8], f"{closed},{box.address}").exit_code == 0
        assert not box.held()
        with pytest.raises(farm_client.LeaseLost):
            env.reset()


@pytest.mark.slow
def test_renew_resizes_the_pool_and_ends_no_episode(serve):
    box = serve("--workers", 1)
    with farm_client.make("CartPole-v1", box.address) as env:
        first = box.pid_of(env)

        def renew(step):
            assert step != 3 or farm("renew", box.address, "--workers", 5).exit_code == 0

        play_alike(env, gymnasium.make("CartPole-v1"), 100, before_step=renew)
        assert box.pid_of(env) != first and box.status()["capacity"] == 5


@pytest.mark.slow
def test_drain_refuses_new_leases_and_can_wait_for_the_last(serve):
    box = serve()
    with farm_client.make("CartPole-v1", box.address):
        assert "with 1 lease left" in farm("drain", box.address).output
        assert "draining" in farm("status", box.address).output
        with pytest.raises(farm_client.FarmFull, match="draining"):
            farm_client.make("CartPole-v1", box.address, acquire_timeout=0)
        command = [*FARM, "drain", box.address, "--wait"]
        waiting = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=clean_environment())
        wait_until(lambda: box.log.count("info draining") == 2)
    assert "with 0 leases left" in waiting.communicate(timeout=30)[0]


@pytest.mark.slow
def test_stop_returns_once_envs_are_closed_and_port_and_state_are_free(serve, tmp_path):
    box = serve("--import", "watched")
    with farm_client.make("Plain-v0", box.address, farewell=str(tmp_path / "farewell")):
        assert farm("stop", box.address).exit_code == 0
        assert (tmp_path / "farewell").exists() and not box.processes()
        socket.create_server(("127.0.0.1", box.port)).close()
        with open(box.state / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert box.daemon.wait(30) == 0


@pytest.mark.slow
def test_stop_can_keep_the_workers_for_the_next_daemon(serve):
    box = serve()

    def restart(step):
        if step == 5:
            old = box.daemon
            assert farm("stop", "--keep-workers", box.address).exit_code == 0
            box.start()
            assert old.wait(30) == 0

    with farm_client.make("CartPole-v1", box.address) as env:
        pid = box.pid_of(env)
        play_alike(env, gymnasium.make("CartPole-v1"), 50, before_step=restart)
        assert box.pid_of(env) == pid


@pytest.mark.parametrize("command", ["drain", "stop"])
def test_drain_and_stop_ignore_farm_address(command, closed, monkeypatch):
    def refuse(self, *args, **kwargs):
        raise farm_client.FarmUnavailable(f"asked {self.name}")

    monkeypatch.setattr(Connection, "call", refuse)  # the default port may be someone's real farm
    assert farm(command, FARM_ADDRESS=closed).output == "Error: asked localhost:20099\n"


@pytest.mark.parametrize("command", ["drain", "stop", "renew", "release 00000000", "check CartPole-v1"])
def test_an_empty_address_is_not_taken_for_the_default(command, closed, monkeypatch):
    monkeypatch.setattr(Connection, "call", None)  # the default port may be someone's real farm
    result = farm(*command.split(), "", FARM_ADDRESS=closed)
    assert result.exit_code and "The address is empty" in result.output


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("stauts", 2, "No such command"),
        ("--nonsense", 2, "No such option"),
        ("logs", 2, "Missing argument"),
        ("ping http://CLOSED", 2, "starts with farm://"),
        ("status 127.0.0.1:port", 2, "must be a number"),
        ("status @/no/such/file", 2, "cannot be read"),
        ("status @/dev/null", 1, "lists no farm"),
        ("status BOX --json --find x", 2, "always has every worker"),
        ("renew BOX --workers 0", 2, "--workers"),
        ("logs ../../token BOX", 1, "no worker named"),
        ("release 00000000 BOX", 1, "no lease or snapshot with the id"),
        ("check Nothing-v0 BOX", 1, "not registered"),
        ("bench Nothing-v0 BOX", 1, "not registered"),
        *[
            (f"{words} CLOSED", 1, "No farm answers")
            for words in ("status", "renew", "drain", "stop", "logs w")
        ],
    ],
)
def test_a_mistake_gets_one_line_and_its_exit_code(arguments, code, words, box, closed):
    result = farm(*arguments.replace("BOX", box.address).replace("CLOSED", closed).split())
    assert result.exit_code == code
    (line,) = result.output.splitlines()
    assert line.startswith("Error: ") and words in line and TOKEN not in line


def test_status_and_ping_need_nothing_that_windows_lacks(box):
    script = """
import os, select, signal, socket, sys
import subprocess, click, gymnasium, rich.console  # they have their own ways on Windows
for name in ("fcntl", "resource", "termios", "tty", "pty", "pwd", "grp", "psutil", "Pyro5"):
    sys.modules[name] = None
del os.fork, os.register_at_fork, os.sched_getaffinity, os.sched_yield, os.getuid, os.mkfifo
del select.poll, signal.SIGUSR2, signal.SIGKILL, socket.AF_UNIX
from farm.cli import main
for arguments in (["--help"], ["ping", sys.argv[1]], ["status", sys.argv[1]]):
    assert not main(arguments, standalone_mode=False)
"""
    command = [sys.executable, "-c", script, box.address]
    result = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "answered" in result.stdout and "workers held" in result.stdout


def test_check_finds_an_exact_env_the_same(box):
    result = farm("check", "CartPole-v1", box.address)
    assert result.exit_code == 0 and re.search(r"the same .* [1-9]\d+ steps in 3 episodes", result.output)


@pytest.mark.slow
def test_check_reports_the_first_difference_on_an_embedded_farm():
    result = run_farm("check", "Drifter-v0", "--import", "watched")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert re.search(r"differs at step 3 after seed 0: observation\[2\] is .* here and .* on the farm", line)


@pytest.mark.slow
def test_bench_shows_rates_latencies_bytes_and_the_best_settings():
    result = run_farm("bench", "CartPole-v1", "--envs", 2, "--seconds", 0.05)
    assert result.returncode == 0, result.stderr
    rate = r" +[1-9][\d,]*( +\d+\.\d+){3}"
    assert re.search(rf"local, one env{rate} *\n", result.stdout)
    for row in ("one env", "num_envs=2", "num_envs=2, batch_size=1", "num_envs=2, native=True"):
        assert re.search(rf"farm, {row}{rate} +[1-9]\d*\n", result.stdout), result.stdout
    assert "Best with exact results: make_vec('CartPole-v1', num_envs=2" in result.stdout
    named = re.search(
        r"own vector implementation, at [\d.]+x that speed: make_vec\(.*?, (.*)\)", result.stdout
    )
    rows = re.findall(r"farm, (num_envs=2, native=True.*?) {2,}([\d,]+) ", result.stdout)
    rates = {settings: int(rate.replace(",", "")) for settings, rate in rows}
    assert len(rates) == 3 and rates[named[1]] == max(rates.values())
    assert "observations differ" not in result.stdout


@pytest.mark.slow
def test_bench_says_when_the_native_env_gives_other_observations(address):
    result = run_farm("bench", "ALE/Pong-v5", address, "--envs", 2, "--seconds", 0.01)
    assert re.search(r"observations differ: Box.*\(4, 84, 84\).*not Box.*\(210, 160, 3\)", result.stdout)
