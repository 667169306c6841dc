"""Each limit, against a real farm; and the table that states them."""

import contextlib
import re
from pathlib import Path

import numpy as np
import psutil
import pytest

import farm_client
from farm_client import LimitExceeded
from farm_client.protocol import VERSION, frames, limits, pyro, values
from farm_client.protocol.messages import Build, Op, fields
from farm_client.protocol.values import Message, encode
from harness import wait_until
from peers import (
    admitted,
    array_claiming,
    claiming,
    failure_of,
    greet,
    hello,
    nested,
    read_message,
    refusal_of,
    soon,
    take_lease,
)

UNITS = {"": 1, "s": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--import", "security_envs", "--reuse", "--workers", 1, no_traceback=True)


@pytest.fixture
def env(box):
    with farm_client.make("Probe-v0", box.address) as env:
        yield env


def past(value, limit):
    return f"is {value:,}, and the limit is {limit:,}\\."


def peak_address_space(pid):
    """It also counts what was allocated and never touched."""
    return int(re.search(r"VmPeak:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def test_the_docs_state_every_limit_as_it_is():
    page = (Path(__file__).parents[2] / "docs/reference/daemon.md").read_text()
    rows = re.findall(r"^\| `([A-Z_]+)` \| ([\d,]+) ?(\w*) \|", page, re.MULTILINE)
    stated = {name: int(number.replace(",", "")) * UNITS[unit] for name, number, unit in rows}
    assert stated == {name: value for name, value in vars(limits).items() if name.isupper()}


def test_a_pyro_message_is_refused_on_its_header_alone(box):
    with admitted(box) as sock:
        sock.sendall(claiming((1 << 32) - 1, pyro.INVOKE))
        assert re.search(past((1 << 32) - 1, limits.CALL_BYTES), read_message(sock)[1].decode())


@pytest.mark.parametrize(
    ("serializer", "limit"), [("json", limits.CALL_BYTES), ("serpent", limits.SERPENT_BYTES)]
)
def test_a_stock_proxy_hears_of_the_size_limit_and_carries_on(box, serializer, limit):
    with box.proxy() as proxy:
        proxy._pyroSerializer = serializer
        with pytest.raises(ValueError, match=f"^LimitExceeded.*the limit is {limit:,}"):
            proxy.step("id", "x" * limit)
        assert proxy.ping() == "pong"


@pytest.mark.parametrize("serializer", [pyro.SERPENT, pyro.JSON])
@pytest.mark.parametrize("depth", [limits.NESTING + 1, 100_000])
def test_a_deep_pyro_call_is_refused(box, serializer, depth):
    with admitted(box) as sock:
        sock.sendall(pyro.pack(pyro.INVOKE, b"[" * depth + b"]" * depth, serializer))
        assert re.search(f"LimitExceeded.*nesting.*{limits.NESTING}", read_message(sock)[1].decode())


def test_a_deep_or_circular_value_is_refused_before_it_is_sent(env):
    circular = []
    circular.append(circular)
    for value in (nested(limits.NESTING + 1), circular):
        with pytest.raises(LimitExceeded, match=past(limits.NESTING + 1, limits.NESTING)):
            env.step(value)
    env.set_wrapper_attr("deep", nested(limits.NESTING - 8))
    assert env.get_wrapper_attr("deep") == nested(limits.NESTING - 8)


def test_a_worker_allocates_nothing_for_what_a_value_claims(box, env):
    pid, (wire, _) = box.pid_of(env), greet(box, env.lease_id)
    before = peak_address_space(pid)
    claims = [
        (array_claiming(1 << 30), past(1 << 30, 1)),
        (Message(b"\x92\x01" * 100 + b"\x00", b""), "nesting"),
        (Message(b"\x92\x01" * 100_000 + b"\x00", b""), "nesting"),
        (Message(b"\xdd\x10\x00\x00\x00", b""), "malformed"),  # a list of 268 million
    ]
    for number, (message, said) in enumerate(claims, 1):
        assert re.search(said, str(failure_of(wire, Op.STEP, number, message)))
    assert peak_address_space(pid) - before < 100 << 20
    box.call("release", id=env.lease_id)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_worker_says_why_it_hangs_up_on_a_frame_past_the_limit(box, env, compressed):
    pid, (wire, _) = box.pid_of(env), greet(box, env.lease_id)
    before, size = peak_address_space(pid), limits.MESSAGE_BYTES + 1
    wire.socket.sendall(
        frames.HEADER.pack(Op.STEP, compressed, 1, 0, size // 200 if compressed else size, size)
    )
    goodbye = wire.receive(soon())
    assert re.search(past(size, limits.MESSAGE_BYTES), values.decode(goodbye.message))
    assert peak_address_space(pid) - before < 100 << 20
    with farm_client.attach(env.lease_id, box.address) as again:
        again.reset()


def test_a_message_past_the_limit_is_refused_both_ways_and_the_env_lives(env):
    said = f"is 1,073,741,\\d+, and the limit is {limits.MESSAGE_BYTES:,}"
    with pytest.raises(LimitExceeded, match=said):
        env.step(np.zeros(limits.MESSAGE_BYTES, np.uint8))
    with pytest.raises(LimitExceeded, match=said):
        env.call("zeros", limits.MESSAGE_BYTES)
    assert env.reset() == (0, {})


def test_too_many_envs_are_refused_by_the_client_and_by_the_farm(box):
    with pytest.raises(LimitExceeded, match=past(10**12, limits.ENVS)):
        farm_client.make_vec("Probe-v0", 10**12, box.address)
    with pytest.raises(LimitExceeded, match=past(10**12, limits.ENVS)):
        box.call("lease", env="Probe-v0", count=10**12, key="k", holder="h", timeout=0, protocol=VERSION)
    count = limits.ENVS_PER_WORKER + 1
    with pytest.raises(LimitExceeded, match=past(count, limits.ENVS_PER_WORKER)):
        farm_client.make_vec("Probe-v0", count, box.address, envs_per_worker=count)
    lease = take_lease(box, "Probe-v0")
    error = failure_of(greet(box, lease)[0], Op.BUILD, 1, encode((fields(Build([b""] * count)),)))
    box.call("release", id=lease)
    assert isinstance(error, LimitExceeded) and re.search(past(count, limits.ENVS_PER_WORKER), str(error))


@pytest.mark.slow
def test_calls_in_flight_are_limited(env):
    env.reset()
    for _ in range(limits.QUEUED_CALLS):
        env.step_async(0)
    with pytest.raises(LimitExceeded, match=past(limits.QUEUED_CALLS + 1, limits.QUEUED_CALLS)):
        env.step_async(0)


@pytest.mark.slow
def test_waiting_acquires_are_limited(box, env):
    with box.proxy() as proxy:
        for first in range(0, limits.WAITING_ACQUIRES, 1024):
            request = ["lease", {"env": "Probe-v0", "count": 1}, 100, 0]
            requests = [[str(key), *request] for key in range(first, first + 1024)]
            assert proxy.wait(holder="h", requests=requests, withdrawn=[], timeout=0) == {}
        assert box.status()["waiting"] == limits.WAITING_ACQUIRES
        with pytest.raises(LimitExceeded, match=past(limits.WAITING_ACQUIRES + 1, limits.WAITING_ACQUIRES)):
            farm_client.make("Probe-v0", box.address)
    wait_until(lambda: box.status()["waiting"] == 0)


@pytest.mark.slow
def test_connections_are_limited_and_their_threads_end_with_them(serve, many_descriptors):
    box = serve()
    with contextlib.ExitStack() as stack:
        for _ in range(limits.CONNECTIONS):
            stack.enter_context(admitted(box))
        assert re.search(past(limits.CONNECTIONS + 1, limits.CONNECTIONS), refusal_of(box, hello(box.token)))
    wait_until(lambda: psutil.Process(box.daemon.pid).num_threads() < 20)
    assert box.call("ping") == "pong"
