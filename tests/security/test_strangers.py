"""What a peer can do before it has shown the token."""

import contextlib
import hmac
import json
import marshal
import pickle
import random
import socket
import time
import zlib
from types import SimpleNamespace

import gymnasium
import psutil
import Pyro5.api
import Pyro5.errors
import pytest
from Pyro5.serializers import serializers

import farm_client
from farm.daemon.daemon import Daemon
from farm.daemon.rpc import gate
from farm.daemon.rpc.callers import Farms
from farm.daemon.settings import CannotServe, Settings
from farm.daemon.tokens import Tokens
from farm.worker.config import Config
from farm_client.protocol import limits, pyro
from farm_client.protocol.frames import STREAM_PREFIX, TICKET_BYTES
from harness import TOKEN, play_alike, wait_until
from peers import Server, claiming, dial, hello, is_closed, read_to_end, refusal_of


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module(environment={"PYTHONWARNINGS": "always::Warning:<unknown>"}, no_traceback=True)


@pytest.mark.parametrize(
    "token", ["", "wrong", TOKEN[:-1], TOKEN + "x", TOKEN.upper(), None, 1, [TOKEN], "\ud800"]
)
def test_only_the_very_token_gets_in(box, token):
    assert refusal_of(box, hello(token)).startswith("AuthError: ")


def test_both_kinds_of_client_are_told_that_the_token_is_wrong(box):
    with pytest.raises(farm_client.AuthError, match="FARM_TOKEN"):
        farm_client.make("CartPole-v1", box.address, token="wrong")
    with box.proxy() as proxy, pytest.raises(Pyro5.errors.CommunicationError, match="AuthError"):
        proxy._pyroHandshake = "wrong"
        proxy.ping()


def test_tokens_are_compared_in_constant_time_whatever_their_lengths(monkeypatch, tmp_path):
    compared = []
    monkeypatch.setattr(hmac, "compare_digest", lambda a, b: compared.append((len(a), len(b))) or a == b)
    ours, theirs = socket.socketpair()
    supervisor = SimpleNamespace(
        sharing=SimpleNamespace(tokens=Tokens(tmp_path)), on_lease_end=lambda _: None
    )
    with ours, theirs, contextlib.closing(gate.Gate(Farms(supervisor, "box", TOKEN, None))) as entry:
        for token in ("", "x" * 1000):
            theirs.sendall(hello(token))
            with pytest.raises(farm_client.AuthError):
                entry.check_token(ours, b"", time.monotonic() + 30)
    assert compared == [(64, 64)] * 2  # digests, in hex


def test_a_call_in_place_of_the_handshake_is_not_run(box):
    call = {"object": "farm", "method": "drain", "params": [], "kwargs": {}, "handshake": TOKEN}
    assert "must start with a handshake" in refusal_of(box, pyro.pack(pyro.INVOKE, json.dumps(call).encode()))
    assert not box.status()["draining"]


def test_a_large_handshake_is_refused_on_its_header_alone(box):
    said = refusal_of(box, claiming(1 << 30))
    assert said.startswith("LimitExceeded") and "1,073,741,824" in said and "4,096" in said


GOOD = {"handshake": TOKEN, "object": "farm"}
UNREAD = {
    "marshal": pyro.pack(pyro.CONNECT, marshal.dumps(GOOD), serializer=2),
    "pickle": pyro.pack(pyro.CONNECT, pickle.dumps(GOOD), serializer=5),
    "compressed": pyro.pack(pyro.CONNECT, zlib.compress(json.dumps(GOOD).encode()), flags=2),
    "oneway": hello(TOKEN, flags=4),
    "blob": hello(TOKEN, flags=32),
}


@pytest.mark.parametrize("kind", UNREAD)
def test_a_handshake_that_is_not_plain_is_refused_even_with_the_token(box, kind):
    assert refusal_of(box, UNREAD[kind]).startswith("NotAllowed")


@pytest.mark.parametrize("name", sorted(set(serializers) - {"marshal"}))
def test_a_proxy_in_a_handshake_or_a_call_is_never_rebuilt(box, name):
    serializer = serializers[name]
    with Server(lambda sock: None) as bystander:
        lure = Pyro5.api.Proxy(f"PYRO:lure@{bystander.address}")
        payload = serializer.dumps({"handshake": lure, "object": "farm"})
        assert "plain data" in refusal_of(box, pyro.pack(pyro.CONNECT, payload, serializer.serializer_id))
        with box.proxy() as proxy:
            proxy._pyroSerializer = name
            with pytest.raises(PermissionError, match="plain data"):
                proxy.acquire("CartPole-v1", wrappers=lure)
            assert proxy.ping() == "pong"
    assert bystander.connections == 0


def test_noise_gets_no_further_and_cannot_fill_the_log(box):
    draw, before = random.Random(0), box.log
    noise = [b"GET / HTTP/1.1\r\n\r\n", b"SSH-2.0-x\r\n", b"", b"PYRO", b"F", hello(TOKEN)[:-1]]
    noise += [start + draw.randbytes(200) for start in (b"", b"PYRO", b"\x16\x03", STREAM_PREFIX) * 10]
    noise += [pyro.pack(pyro.CONNECT, text, pyro.SERPENT) for text in (b"'\\q'", b"1if 1else 1", b"(" * 4000)]
    noise += [hello("wrong")] * 30
    for data in noise:
        with dial(box) as sock, contextlib.suppress(OSError):  # it may have hung up already
            sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)
            assert b"methods" not in read_to_end(sock)
    assert box.call("ping") == "pong"
    assert len(box.log[len(before) :].splitlines()) <= 3
    assert "Warning" not in box.log


def test_a_stream_needs_a_ticket_and_a_ticket_works_once(box):
    with farm_client.make("CartPole-v1", box.address) as env, dial(box) as first:
        ticket = bytes.fromhex(box.call("connect", id=env.lease_id)["ticket"])
        first.sendall(STREAM_PREFIX + ticket)
        worker = psutil.Process(box.pid_of(env))
        wait_until(lambda: first.getsockname() in [tuple(one.raddr) for one in worker.net_connections()])
        for offered in (ticket, bytes(TICKET_BYTES), bytes.fromhex(env.lease_id)[:TICKET_BYTES]):
            with dial(box) as sock:
                sock.sendall(STREAM_PREFIX + offered)
                assert read_to_end(sock) == b""
        assert not is_closed(first)  # so the others did not merely run out of time at the worker


@pytest.mark.slow
def test_trickling_does_not_extend_the_deadline(box):
    with dial(box) as silent, dial(box) as trickling:
        message = pyro.pack(pyro.CONNECT, json.dumps(GOOD).encode().ljust(600))
        with pytest.raises(ConnectionError):  # all of it would take a minute, and would get in
            for at in range(len(message)):
                trickling.sendall(message[at : at + 1])
                time.sleep(0.1)
        assert at * 0.1 < limits.HANDSHAKE_SECONDS + 5
        assert read_to_end(silent) == b""


def test_a_thousand_silent_connections_lock_nobody_out_and_reach_no_worker(box, many_descriptors):
    daemon = psutil.Process(box.daemon.pid)
    with farm_client.make("CartPole-v1", box.address) as running, contextlib.ExitStack() as stack:
        worker = psutil.Process(box.pid_of(running))
        running.reset()
        descriptors = worker.num_fds()
        silent = [stack.enter_context(dial(box)) for _ in range(1000)]
        with box.proxy() as proxy:
            assert proxy.ping() == "pong"  # so all before it have been accepted
        assert sum(not is_closed(sock) for sock in silent) <= limits.STRANGERS
        wait_until(lambda: daemon.num_threads() < limits.STRANGERS + 20)
        assert worker.num_fds() <= descriptors
        play_alike(running, gymnasium.make("CartPole-v1"), 100)
        farm_client.attach(running.lease_id, box.address).close()


def test_a_crowd_from_one_host_does_not_push_out_another_hosts_handshake(box):
    with contextlib.ExitStack() as stack:
        slow = stack.enter_context(socket.create_connection((box.host, box.port), 30, ("127.0.0.2", 0)))
        crowd = [stack.enter_context(dial(box)) for _ in range(limits.STRANGERS + 20)]
        wait_until(lambda: is_closed(crowd[0]))
        assert not is_closed(slow)


@pytest.mark.slow
def test_running_out_of_descriptors_is_survived(serve):
    box = serve()
    daemon = psutil.Process(box.daemon.pid)
    _, hard = daemon.rlimit(psutil.RLIMIT_NOFILE)
    with farm_client.make("CartPole-v1", box.address) as running, contextlib.ExitStack() as stack:
        daemon.rlimit(psutil.RLIMIT_NOFILE, (8, hard))
        silent = [stack.enter_context(dial(box)) for _ in range(100)]
        wait_until(lambda: "cannot accept" in box.log)
        play_alike(running, gymnasium.make("CartPole-v1"), 50)
        # With few to go round, strangers must leave enough of them to start a worker.
        daemon.rlimit(psutil.RLIMIT_NOFILE, (64, hard))
        wait_until(lambda: is_closed(silent[0]))
        with box.proxy() as proxy:
            assert proxy.ping() == "pong"  # so all before it have been accepted
        assert sum(not is_closed(sock) for sock in silent) <= 8
        with farm_client.make("CartPole-v1", box.address) as env:
            play_alike(env, gymnasium.make("CartPole-v1"), 5)
    assert not box.status()["crashes"]


@pytest.mark.slow
def test_no_auth_warns_loudly_and_lets_anyone_in(serve):
    box = serve("--no-auth", "--allow-code", token=None)
    assert "ANYONE" in box.log and "warning" in box.log
    assert box.call("ping") == "pong"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "box.invalid"])
def test_no_auth_with_allow_code_is_refused_beyond_loopback(tmp_path, host):
    # Never started, so that nothing listens should the guard fail.
    with pytest.raises(CannotServe, match="--no-auth with --allow-code"):
        Daemon(Settings(Config(allow_code=True), host, state_dir=tmp_path, no_auth=True))
