"""A client against a farm that is broken or is no farm."""

import contextlib
import marshal
import pickle
import time
import tracemalloc
import zlib

import numpy as np
import pytest

import farm_client
from farm_client import EnvError, FarmError, FarmUnavailable, LimitExceeded, ProtocolError
from farm_client.farms.address import parse
from farm_client.farms.connection import Connection
from farm_client.protocol import flat, frames, kinds, limits, pyro
from farm_client.protocol.errors import Failure
from farm_client.protocol.messages import Notes, Op
from farm_client.protocol.replies import encode_reply
from farm_client.protocol.values import Message, encode
from peers import BrokenFarm, Server, array_claiming, claiming, framed, read_message, tree
from security_envs import FORGED


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def header(compressed, sent, size):
    return lambda number: frames.HEADER.pack(Op.REPLY, compressed, number, 0, sent, size)


def replying(message):
    return lambda number: framed(message, number)


def flat_reply(layout, blob=b""):
    return replying(tree([kinds.FLAT, layout], blob))


def test_the_broken_farm_can_also_behave():
    with BrokenFarm(replying(encode_reply([(1, {})]))) as farm, farm_client.make("A-v0", farm.address) as env:
        assert env.reset() == (1, {})


HANDSHAKES = {
    "huge": (claiming((1 << 32) - 1, pyro.CONNECT_OK), LimitExceeded),
    "deep": (pyro.pack(pyro.CONNECT_OK, b"[" * 100_000), LimitExceeded),
    "marshal": (pyro.pack(pyro.CONNECT_OK, marshal.dumps({}), serializer=2), ProtocolError),
    "compressed": (pyro.pack(pyro.CONNECT_OK, zlib.compress(b"{}"), flags=2), ProtocolError),
    "out of turn": (pyro.pack(pyro.RESULT, b"{}"), ProtocolError),
    "http": (b"HTTP/1.1 400 Bad Request\r\n\r\n", ProtocolError),
    "cut short": (pyro.pack(pyro.CONNECT_OK, b"{}")[:-1], FarmUnavailable),
}


@pytest.mark.parametrize("case", HANDSHAKES)
def test_a_bad_pyro_reply_gives_a_typed_error_that_names_the_farm(case):
    data, kind = HANDSHAKES[case]
    with (
        Server(lambda sock: (read_message(sock), sock.sendall(data))) as farm,
        little_memory(),
        pytest.raises(kind, match=farm.address),
    ):
        Connection(parse(farm.address)).call("ping", 30)


def test_a_trickling_reply_does_not_extend_the_deadline():
    def trickle(sock):
        for byte in pyro.pack(pyro.CONNECT_OK, b"{}".ljust(1000)):
            sock.sendall(bytes([byte]))
            time.sleep(0.02)

    with Server(trickle) as farm, pytest.raises(FarmUnavailable, match="timed out"):
        Connection(parse(farm.address)).call("ping", 0.2)


REPLIES = {
    "huge": (header(0, 1 << 31, 1 << 31), LimitExceeded),
    "huge once inflated": (header(1, 1 << 24, 1 << 31), LimitExceeded),
    "more than lz4 can give": (
        lambda number: header(1, 100, 1 << 30)(number) + b"\0\0\0\x08" * 25,
        ProtocolError,
    ),
    "array without its bytes": (replying(array_claiming(1 << 30)), LimitExceeded),
    "array of pointers": (replying(tree([kinds.ARRAY, "|O8", [1], b"A" * 8])), ProtocolError),
    "flat array without its bytes": (flat_reply([kinds.ARRAY, "|u1", [1 << 29], "C"]), ProtocolError),
    "huge flat array": (flat_reply([kinds.ARRAY, "|u1", [1 << 40, 1 << 40], "C"]), LimitExceeded),
    "flat array of nothing": (flat_reply([kinds.ARRAY, "|u1", [1 << 40, 0], "C"]), ProtocolError),
    "flat array of pointers": (flat_reply([kinds.ARRAY, "|O8", [1], "C"], b"A" * 8), ProtocolError),
    "long layout": (flat_reply([kinds.LIST, *[None] * 5000]), ProtocolError),
    "deep layout": (replying(Message(flat.MARK + b"\x92\x01" * 2000 + b"\xc0", b"")), ProtocolError),
    "long list in a layout": (replying(Message(flat.MARK + b"\xdd\x10\0\0\0", b"")), ProtocolError),
    "flat part without its bytes": (
        replying(tree([kinds.TUPLE, [kinds.LIST, [kinds.FLAT, "float"]], None], b"x")),
        ProtocolError,
    ),
    "deep": (replying(Message(b"\x92\x01" * 100_000 + b"\x00", b"")), LimitExceeded),
    "long list": (replying(Message(b"\xdd\x10\x00\x00\x00", b"")), ProtocolError),
    "pickle": (replying(Message(pickle.dumps(print), b"")), ProtocolError),
    "huge space": (replying(tree([kinds.SPACE, None, "MultiBinary", 1 << 30])), LimitExceeded),
    "no reply": (replying(encode("text")), ProtocolError),
    "no result": (replying(encode_reply([])), ProtocolError),
    "another call's": (lambda number: framed(encode_reply([(1, {})]), number + 1), ProtocolError),
}


@pytest.mark.parametrize("case", REPLIES)
def test_a_bad_reply_on_a_stream_gives_a_typed_error_and_takes_no_memory(case):
    reply, kind = REPLIES[case]
    with (
        BrokenFarm(reply) as farm,
        farm_client.make("A-v0", farm.address) as env,
        little_memory(),
        pytest.raises(kind),
    ):
        env.reset()


@pytest.mark.parametrize(
    ("rows", "info", "digests"),
    [(5, {}, b""), (1, {"a": np.ones(3)}, b""), (1, {}, bytes(13))],
    ids=["observations", "info", "digests"],
)
def test_a_batch_whose_columns_do_not_fit_gives_a_typed_error(rows, info, digests):
    layout, pieces = flat.encode((np.ones(rows), None, np.ones(1), np.ones((2, 1), bool), [(None, info)]))
    reply = Message(layout, b"".join(pieces) + digests)
    with (
        BrokenFarm(replying(reply)) as farm,
        farm_client.make_vec("A-v0", 1, farm.address) as envs,
        pytest.raises(ProtocolError),
    ):
        envs.reset()


def test_a_frame_that_never_comes_whole_takes_no_memory():
    reader = frames.FrameReader()
    with little_memory():
        assert reader.feed(header(0, limits.MESSAGE_BYTES, limits.MESSAGE_BYTES)(1)) is None
        assert reader.filled(len(reader.room) - 1) is None
        assert len(reader.room) == 1


@pytest.mark.parametrize(
    "flaw",
    [
        {"grant": {"call_timeout": float("nan")}},
        {"grant": {"call_timeout": -1}},
        {"grant": {"lease": None}},
        {"description": {"action_space": range(1 << 30)}},
        {"description": {"spec": {"name": "no id"}}},
        {"description": {"spec": {"id": "not an id!"}}},
    ],
    ids=str,
)
def test_a_malformed_grant_or_description_gives_a_typed_error(flaw):
    with BrokenFarm(**flaw) as farm, pytest.raises(ProtocolError, match="malformed"):
        farm_client.make("A-v0", farm.address)


@pytest.mark.parametrize("base", ["builtins.SystemExit", "builtins.KeyboardInterrupt", "os.system"])
def test_a_farm_cannot_choose_what_is_raised(base):
    failure = Failure("EnvError", "bad", 0, "X", base)
    with (
        BrokenFarm(replying(encode_reply([], Notes([failure])))) as farm,
        farm_client.make("A-v0", farm.address) as env,
        pytest.raises(EnvError) as raised,
    ):
        env.reset()
    assert type(raised.value) is EnvError


@pytest.mark.parametrize(
    "reply",
    [
        replying(encode_reply([], Notes([Failure("EnvError", FORGED, 0, FORGED, "", FORGED)]))),
        replying(encode_reply([], Notes([Failure(FORGED, FORGED)]))),
        lambda number: framed(encode(FORGED), 0, Op.GOODBYE),
    ],
)
def test_a_farms_text_stays_text(reply):
    with (
        BrokenFarm(reply, grant={"env": FORGED, "worker": FORGED}) as farm,
        farm_client.make("A-v0", farm.address) as env,
        pytest.raises(FarmError, match="forged") as raised,
    ):
        env.reset()
    assert all(line.isprintable() and not line.startswith("2030") for line in str(raised.value).split("\n"))
