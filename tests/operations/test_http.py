"""`--http`: health, metrics and frames. test_page.py has the browser's side."""

import contextlib
import io
import json
import shutil
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import farm_client
from harness import TOKEN, assert_same, play_alike, wait_until
from watched import Meddler


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--http", 0, "--import", "watched", "--reuse", "--workers", 3)


def frame(box, place=0):
    (worker,) = box.held()
    return box.get(f"/frames/{worker['name']}/{place}")


def pixels(response):
    status, body = response
    assert status == 200, body
    return np.array(pytest.importorskip("PIL.Image").open(io.BytesIO(body)))


def metrics(box):
    families = text_string_to_metric_families(box.get("/metrics")[1].decode())
    return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}


def test_only_healthz_needs_no_token(box):
    assert box.get("/healthz", None) == (200, b"ok\n")
    assert box.get("/healthz", None, "HEAD") == (200, b"")
    for path in ("/", "/metrics", "/status", "/frames/w00000000/0", "/other", f"/metrics?token={TOKEN}"):
        assert [box.get(path, token)[0] for token in (None, "wrong", "\xff", TOKEN[:-1])] == [401] * 4
    assert [box.get(path)[0] for path in ("/", "/metrics", "/status", "/../token")] == [200, 200, 200, 404]
    assert box.get("/status", method="POST")[0] == 501
    assert str(box.port).encode() not in box.get("/", None)[1] and TOKEN not in box.log


def test_silent_and_rude_peers_do_not_lock_a_health_check_out(box):
    before = box.log
    with contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(socket.create_connection(("127.0.0.1", box.http_port))) for _ in range(80)
        ]
        for peer, words in zip(
            peers[::-1], (b"\x16\x03", b"\x00\xff\r\n", b"GET /" + b"x" * 40_000), strict=False
        ):
            peer.sendall(words)
        assert box.get("/healthz")[0] == 200
        peers[0].settimeout(2)  # less than it would be given if there were room
        assert peers[0].recv(1) == b""
    assert box.log == before


@pytest.mark.slow
def test_a_daemon_that_is_out_of_descriptors_does_not_spin_and_answers_later(serve):
    box = serve("--http", 0)
    daemon = psutil.Process(box.daemon.pid)
    usual = daemon.rlimit(psutil.RLIMIT_NOFILE)
    daemon.rlimit(psutil.RLIMIT_NOFILE, (8, usual[1]))
    with socket.create_connection(("127.0.0.1", box.http_port), 30) as peer:
        peer.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        before = sum(daemon.cpu_times()[:2])
        time.sleep(1)  # a span to measure over: a loaded machine only lowers the figure
        spent = sum(daemon.cpu_times()[:2]) - before
        daemon.rlimit(psutil.RLIMIT_NOFILE, usual)
        assert spent < 0.2 and peer.recv(12) == b"HTTP/1.0 200"


def test_metrics_count_steps_and_crashes_through_a_workers_death(box):
    before = metrics(box)
    with farm_client.make("Plain-v0", box.address) as env:
        env.reset()
        env.step_many([0] * 25)
        during, slot = metrics(box), str(box.held()[0]["slot"])
        with pytest.raises(farm_client.EnvCrashed):
            env.call("die", "")
    after = metrics(box)
    assert during["farm_workers", "held"] == during["farm_leases",] == 1 and during["farm_capacity",] == 3
    assert during["farm_worker_memory_bytes", slot] > 1e7
    assert during["farm_worker_step_seconds_total", slot] > 0
    grown = {("farm_steps_total",): 25, ("farm_resets_total",): 1, ("farm_acquires_total",): 1}
    grown |= {("farm_crashes_total", "death"): 1, ("farm_crashes_total", "timeout"): 0}
    assert {key: after[key] - before[key] for key in grown} == grown
    labels = {label for key in (*during, *after) for label in key[1:]}
    assert labels <= {"0", "1", "2", "death", "timeout", "starting", "idle", "held", "clearing", "stopping"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Debian's prometheus")
def test_promtool_accepts_the_metrics(box):
    with farm_client.make("Plain-v0", box.address):
        text = box.get("/metrics")[1]
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    assert b"farm_worker_steps_total{" in text and (result.returncode, result.stderr) == (0, b"")


@pytest.mark.slow
def test_the_history_of_the_throughput_is_kept_while_nobody_looks(box):
    with farm_client.make("Plain-v0", box.address) as env:
        env.reset()
        env.step_many([0] * 5000)
    wait_until(lambda: any(rate > 100 for _, rate in json.loads(box.get("/status")[1])["history"]))


@pytest.mark.parametrize("mode", [None, "rgb_array"])
def test_a_frame_is_current_and_its_render_leaves_no_trace(mode, box):
    def look(step):
        assert pixels(frame(box)).tolist() == [[[step, 20, 30]] * 8] * 6

    with farm_client.make("Meddler-v0", box.address, render_mode=mode) as env:
        play_alike(env, Meddler(), 5, before_step=look)
        assert env.get_wrapper_attr("render_mode") == mode


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raises", b"RuntimeError: <img"),
        ("aborts", b"render crashed"),
        ("shares", b"render crashed"),
    ],
)
def test_a_render_that_fails_harms_nothing(fault, words, box):
    def look(step):
        status, body = frame(box)
        assert status == 409 and words in body

    crashes = box.status()["crashes"]
    with farm_client.make("Meddler-v0", box.address, fault=fault) as env:
        play_alike(env, Meddler(), 2, before_step=look)
    assert box.status()["crashes"] == crashes


@pytest.mark.slow
def test_the_episode_goes_on_while_a_render_hangs(serve):
    box = serve("--http", 0, "--import", "watched", "--workers", 1)
    with ThreadPoolExecutor() as threads, farm_client.make("Meddler-v0", box.address, fault="hangs") as env:
        env.reset()
        asking = threads.submit(frame, box)
        wait_until(lambda: len(box.processes()) > 2)
        play_alike(env, Meddler(), 20)
        assert frame(box)[0] == 503 and not asking.done()
        assert asking.result()[0] == 409
        wait_until(lambda: len(box.processes()) == 2)


@pytest.mark.slow
def test_a_busy_worker_is_left_alone_however_often_it_is_asked(box, tmp_path):
    with ThreadPoolExecutor() as threads, farm_client.make("Meddler-v0", box.address) as env:
        env.reset()
        call = threads.submit(env.call, "wait_for", str(tmp_path / "go"))
        try:
            wait_until(lambda: box.held()[0]["busy"] > 0.1)
            for _ in range(150):  # more than its door holds
                status, body = frame(box)
                assert status == 503 and b"busy" in body
        finally:
            (tmp_path / "go").touch()
        call.result()
        wait_until(lambda: frame(box)[0] == 200)


@pytest.mark.slow
def test_a_frame_that_came_late_is_not_given_for_another_env(box, tmp_path):
    with (
        ThreadPoolExecutor() as threads,
        farm_client.make_vec("Tinted-v0", 2, box.address, envs_per_worker=2) as envs,
    ):
        envs.reset(seed=10)
        call = threads.submit(envs.call, "wait_for", str(tmp_path / "go"))
        try:
            wait_until(lambda: box.held()[0]["busy"] > 1)
            assert frame(box, 0)[0] == 503
        finally:
            (tmp_path / "go").touch()
        call.result()
        answers = []
        wait_until(lambda: answers.append(frame(box, 1)) or answers[-1][0] == 200)
        assert pixels(answers[-1])[0, 0, 0] == 11


def test_where_there_is_no_frame_the_answer_says_why(box):
    assert box.get("/frames/w00000000/0")[0] == 404
    with farm_client.make("Plain-v0", box.address) as env:
        assert b"not been reset" in frame(box)[1]
        env.reset()
        assert b"no rgb_array" in frame(box)[1] and b"from 0 to 0" in frame(box, 1)[1]
        assert all(b"numbered from 0" in frame(box, index)[1] for index in (-1, 1.5, ""))


@pytest.mark.slow
def test_a_frame_takes_none_from_a_mode_that_collects_them(box):
    local = gymnasium.make("CartPole-v1", render_mode="rgb_array_list")
    with farm_client.make("CartPole-v1", box.address, render_mode="rgb_array_list") as env:
        play_alike(env, local, 3)
        expected = local.render()
        assert_same(pixels(frame(box)), expected[-1])
        assert_same(env.render(), expected)


@pytest.mark.slow
def test_each_env_of_a_packed_worker_can_be_watched_in_full_flight(box):
    local = gymnasium.make_vec("ale_py:ALE/Pong-v5", 2, "sync")
    with (
        ThreadPoolExecutor(1) as threads,
        farm_client.make_vec("ALE/Pong-v5", 2, box.address, envs_per_worker=2) as envs,
    ):
        envs.reset()
        looks = [threads.submit(frame, box, place % 2) for place in range(10)]
        while not looks[-1].done():
            play_alike(envs, local, 100)
        assert all(pixels(look.result()).shape == (210, 160, 3) for look in looks)
        for place, env in enumerate(local.envs):
            assert_same(pixels(frame(box, place)), env.unwrapped.ale.getScreenRGB())


@pytest.mark.slow
def test_a_pettingzoo_game_is_drawn_too(serve):
    pytest.importorskip("pettingzoo")
    box = serve("--http", 0, "--env", "Game=pettingzoo.classic.tictactoe_v3:env")
    with contextlib.closing(
        farm_client.pettingzoo.aec_env("Game", box.address, render_mode="rgb_array")
    ) as game:
        game.reset()
        empty = pixels(frame(box))
        game.step(4)
        assert (pixels(frame(box)) != empty).any()


@pytest.mark.slow
def test_under_tls_the_token_is_not_taken_in_plaintext_from_the_network(serve):
    box = serve("--tls", "--http", "0.0.0.0:0")
    tls = ssl.create_default_context(cafile=box.state / "cert.pem")
    tls.check_hostname, tls.verify_flags = False, ssl.VERIFY_DEFAULT
    assert "Watch it at https://" in box.banner
    assert [box.get(path)[0] for path in ("/healthz", "/", "/metrics")] == [200, 403, 403]
    assert [box.get("/metrics", token, tls=tls)[0] for token in (TOKEN, None)] == [200, 401]


@pytest.mark.slow
def test_no_auth_opens_http_too(serve):
    assert serve("--no-auth", "--http", 0, token=None).get("/metrics", None)[0] == 200
