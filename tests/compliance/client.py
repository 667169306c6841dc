"""Streams as docs/internals/protocol.md describes them. Nothing here comes from the product."""

import contextlib
import enum
import secrets
import socket
import struct
from typing import NamedTuple

import lz4.block
import numpy as np
from compliance import values

Op = enum.IntEnum(
    "Op",
    "HELLO REPLY GOODBYE PREPARE BUILD DESCRIBE CLOSE RESET STEP STEP_MANY RESET_BATCH STEP_BATCH "
    "CALL GET HAS SET SPACE LOAD_CHECKPOINTS REPLAY LOSE CONTINUE WORKING SNAPSHOT RESUME",
)
VERSION = 2
HEADER = struct.Struct("<BBQIII")
PROBE = "ComplianceProbe-v0"


class Frame(NamedTuple):
    op: int
    number: int
    tree: bytes
    blob: bytes  # decompressed
    compressed: bool


class History:
    """What the compressed blobs of one direction have left behind."""

    def __init__(self):
        self._bytes = bytearray()

    def compress(self, blob):
        whole, history = len(blob) // 8 * 8, self._start(len(blob))
        words = np.frombuffer(blob[:whole], "<u8")
        differs = words != history[:whole].view("<u8")
        history[:] = np.frombuffer(blob, np.uint8)
        data = np.packbits(differs).tobytes() + words[differs].tobytes() + blob[whole:]
        return struct.pack("<I", len(data)) + lz4.block.compress(data, store_size=False)

    def decompress(self, packed, size):
        data = lz4.block.decompress(packed[4:], uncompressed_size=struct.unpack_from("<I", packed)[0])
        data, count, history = np.frombuffer(data, np.uint8), size // 8, self._start(size)
        differs = np.unpackbits(data, count=count).astype(bool)
        words, tail = np.split(data[(count + 7) // 8 :], [8 * differs.sum()])
        history[: 8 * count].reshape(-1, 8)[differs] = words.reshape(-1, 8)
        history[8 * count :] = tail
        return history.tobytes()

    def _start(self, size):
        self._bytes = self._bytes.ljust(size, b"\0")
        return np.frombuffer(self._bytes, np.uint8, size)


class Stream:
    def __init__(self, port, ticket):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(b"FARM" + bytes([VERSION]) + bytes.fromhex(ticket))
        self._file = self.socket.makefile("rb")
        self._sent, self._received = History(), History()

    def frame(self, op, number, tree, blob=b"", *, compress=False):
        sent = self._sent.compress(blob) if compress else blob
        return HEADER.pack(op, compress, number, len(tree), len(sent), len(blob)) + tree + sent

    def send(self, *args, **kwargs):
        self.socket.sendall(self.frame(*args, **kwargs))

    def receive(self):
        """The next frame, or None once the other end has closed the stream."""
        try:
            header = self._file.read(HEADER.size)
        except ConnectionResetError:
            return None
        if not header:
            return None
        op, compressed, number, tree_size, sent_size, size = HEADER.unpack(header)
        tree, blob = self._file.read(tree_size), self._file.read(sent_size)
        blob = self._received.decompress(blob, size) if compressed else blob
        assert len(blob) == size, "a blob's size differs from its header's"
        return Frame(op, number, tree, blob, bool(compressed))

    def close(self):
        self._file.close()
        self.socket.close()


class Holder:
    """The client's side of one lease. `last` is the latest frame, and `notes` are the latest reply's."""

    def __init__(self, proxy, port, grant):
        self.id, self.worker, self.grant = grant["lease"], grant["worker"], grant
        self.name, self.number = secrets.token_hex(8), 0
        self._proxy, self._port, self._streams = proxy, port, []

    def hello(self, ticket=None, **fields):
        """Opens a stream, and returns the frame that answers its HELLO, if any does."""
        ticket = ticket or self._proxy.connect(id=self.id, worker=self.worker, protocol=VERSION)["ticket"]
        self.stream = Stream(self._port, ticket)
        self._streams.append(self.stream)
        usual = {"lease": self.id, "holder": self.name, "resume": False, "timeout": 30.0, "compress": False}
        with contextlib.suppress(ConnectionError):  # a bad ticket closes the stream at once
            self.stream.send(Op.HELLO, 0, *values.encode(usual | fields))
        return self.stream.receive()

    def other(self, grant=None):
        """Another holder of this lease, who has no stream yet."""
        other = Holder(self._proxy, self._port, grant or self.grant)
        other._streams = self._streams
        return other

    def exchange(self, op, tree, blob=b"", **options):
        self.number += 1
        self.stream.send(op, self.number, tree, blob, **options)
        return self.reply()

    def reply(self):
        while (frame := self.stream.receive()) and frame.op == Op.WORKING:
            pass
        self.last = frame
        assert frame and frame[:2] == (Op.REPLY, self.number), f"{frame} is no reply to call {self.number}"
        results, self.notes = values.decode_reply(frame.tree, frame.blob)
        return results

    def attempt(self, op, request):
        """The results and the failures."""
        return self.exchange(op, *values.encode(request)), self.notes.get("failures") or []

    def ask(self, op, request):
        results, failures = self.attempt(op, request)
        assert not failures, failures
        return results

    def one(self, op, request):
        (result,) = self.ask(op, request)
        return result

    def build(self, *recipes, **fields):
        usual = {"timeout": 30.0, "autoreset": "Disabled", "track": False, "vacant": False}
        return self.one(Op.BUILD, (usual | {"recipes": list(recipes or [recipe()])} | fields,))

    def reset(self, seed=None, options=None):
        return self.one(Op.RESET, {"seed": seed, "options": options})

    def call(self, name, *args):
        return self.one(Op.CALL, (name, args, {}))[1]

    def close(self):
        for stream in self._streams:
            stream.close()
        self._proxy.release(self.id)


def recipe(env=PROBE, *, fields=None, **kwargs):
    if env == PROBE:
        kwargs["nonce"] = secrets.token_hex(8)  # or the farm, which has --reuse, would keep the env object
    code = {"factory": None, "code_kwargs": None, "python": None}
    return values.as_bytes(
        {"env": env, "kwargs": kwargs, "wrappers": [], "api": "gymnasium"} | code | (fields or {})
    )


def rows(batch):
    """A batch as `{place: (observation, reward, terminated, truncated, info)}`."""
    observations, places, rewards, (terminated, truncated), tables = batch
    infos = [{} for _ in rewards]
    for members, columns in tables:
        for position, row in enumerate(range(len(infos)) if members is None else members):
            infos[row] |= {key: column[position] for key, column in columns.items()}
    steps = zip(observations, rewards.tolist(), terminated.tolist(), truncated.tolist(), infos, strict=True)
    return dict(zip(range(len(infos)) if places is None else map(int, places), steps, strict=True))
