"""Peers that break the protocol: raw clients for a real farm, and a broken farm for a real client."""

import contextlib
import json
import socket
import threading
import time

import gymnasium
import msgspec

from farm_client.farms.address import parse
from farm_client.farms.connection import Connection, read_exactly
from farm_client.protocol import VERSION, frames, kinds, pyro, values
from farm_client.protocol.messages import Description, Hello, Op, fields
from farm_client.protocol.replies import decode_reply, encode_reply
from farm_client.protocol.values import encode
from farm_client.transport.wire import Wire

PATIENCE = 30


def soon():
    return time.monotonic() + PATIENCE


def dial(box):
    return socket.create_connection((box.host, box.port), PATIENCE)


def hello(token, **options):
    return pyro.pack(pyro.CONNECT, json.dumps({"handshake": token, "object": "farm"}).encode(), **options)


def claiming(size, kind=pyro.CONNECT):
    """A Pyro5 header with no payload behind it."""
    header = list(pyro.HEADER.unpack(pyro.pack(kind, b"")))
    header[6] = size
    return pyro.HEADER.pack(*header)


def read_message(sock):
    envelope = pyro.unpack(read_exactly(sock, pyro.HEADER.size, soon()))
    return envelope, read_exactly(sock, envelope.size, soon())


def refusal_of(box, data):
    """What the farm says to a connection that starts with `data`."""
    with dial(box) as sock:
        sock.sendall(data)
        envelope, payload = read_message(sock)
        assert envelope.kind == pyro.CONNECT_FAIL
        sock.shutdown(socket.SHUT_WR)
        assert read_to_end(sock) == b""
    return json.loads(payload)


@contextlib.contextmanager
def admitted(box):
    with dial(box) as sock:
        sock.sendall(hello(box.token))
        assert read_message(sock)[0].kind == pyro.CONNECT_OK
        yield sock


def read_to_end(sock):
    data = b""
    sock.settimeout(PATIENCE)
    with contextlib.suppress(ConnectionError):
        while chunk := sock.recv(1 << 16):
            data += chunk
    return data


def is_closed(sock):
    """By the peer, which has sent nothing."""
    sock.setblocking(False)
    try:
        return sock.recv(1) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


def to_worker(box, lease):
    """A socket that the daemon passes to the lease's worker. Nothing has been said to that yet."""
    sock = socket.create_connection(Connection(parse(box.address)).location, 5)
    sock.sendall(frames.STREAM_PREFIX + bytes.fromhex(box.call("connect", id=lease)["ticket"]))
    return sock


def greet(box, lease, offered=None):
    """A wire to the lease's worker, and the worker's first frame."""
    wire = Wire(Connection(parse(box.address)).secure(to_worker(box, lease), soon()))
    wire.send(
        Op.HELLO, 0, encode(fields(Hello(lease if offered is None else offered, "raw", False, 60, False)))
    )
    return wire, wire.receive(soon())


def failure_of(wire, op, number, message):
    wire.send(op, number, message)
    (failure,) = decode_reply(wire.receive(soon()).message)[1].failures
    return failure.to_error("Env")


def take_lease(box, env="CartPole-v1", key="raw"):
    return box.call("lease", env=env, count=1, key=key, holder="raw", timeout=20, protocol=VERSION)[0][
        "lease"
    ]


class Server:
    """Listens on loopback, and runs `serve(sock)` for each connection."""

    def __init__(self, serve, port=0):
        self._serve = serve
        self._socket = socket.create_server(("127.0.0.1", port))
        self.port = self._socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.connections = 0
        self._threads = [threading.Thread(target=self._accept, daemon=True)]
        self._threads[0].start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._socket.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join(PATIENCE)
        self._socket.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._threads.append(threading.Thread(target=self._run, args=self._socket.accept()[:1]))
                self.connections += 1
                self._threads[-1].start()

    def _run(self, sock):
        with contextlib.suppress(OSError), sock:
            self._serve(sock)


class BrokenFarm(Server):
    """Leases one env properly, and answers its reset with `reset(number)`: bytes to send as they are."""

    def __init__(self, reset=None, grant=None, description=None, port=0):
        space = gymnasium.spaces.Discrete(2)
        self.tokens = []
        self._reset = reset
        self._grant = {
            "lease": "a" * 40,
            "env": "A-v0",
            "worker": "w",
            "call_timeout": 60,
            "ticket": "00" * 16,
        }
        self._grant |= grant or {}
        self._description = fields(Description(space, space, {}, None, None, [b""], True)) | (
            description or {}
        )
        super().__init__(self._answer, port)

    def _answer(self, sock):
        if sock.recv(1, socket.MSG_PEEK) == b"F":
            return self._stream(sock)
        self.tokens.append(json.loads(read_message(sock)[1])["handshake"])
        sock.sendall(pyro.pack(pyro.CONNECT_OK, json.dumps({"handshake": {"protocol": VERSION}}).encode()))
        call = json.loads(read_message(sock)[1])
        granted = {key: [self._grant] for key, *_ in call["kwargs"].get("requests", ())}
        result = {"wait": granted, "connect": self._grant}.get(call["method"])
        return sock.sendall(pyro.pack(pyro.RESULT, json.dumps(result).encode()))

    def _stream(self, sock):
        read_exactly(sock, len(frames.STREAM_PREFIX) + frames.TICKET_BYTES, soon())
        wire = Wire(sock)
        while frame := wire.receive(soon()):
            if frame.op == Op.HELLO:
                wire.send(Op.HELLO, 0, encode({}))
            elif frame.op in (Op.RESET, Op.RESET_BATCH):
                sock.settimeout(PATIENCE)
                sock.sendall(self._reset(frame.number))
            else:
                wire.send(Op.REPLY, frame.number, encode_reply([self._description]))
                if frame.op == Op.CLOSE:
                    return


def framed(message, number, op=Op.REPLY):
    data = frames.FrameWriter().write(op, number, message)
    return data if isinstance(data, bytes) else b"".join(data)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def tree(node, blob=b""):
    """A message with this very tree."""
    return values.Message(msgspec.msgpack.encode(node), blob)


def array_claiming(size):
    return tree([kinds.ARRAY, "|u1", [size], None], b"x")
