"""Vets each Pyro5 message before Pyro5 sees it, and checks the token before anything else."""

from __future__ import annotations

import contextlib
import io
import json
import socket
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import Pyro5.api
import Pyro5.errors
import serpent
from Pyro5.serializers import serializers_by_id

from farm.daemon import clock
from farm.daemon.rpc.callers import Farms
from farm.daemon.rpc.farm import Farm
from farm_client.farms.connection import read_exactly
from farm_client.protocol import VERSION, errors, limits, pyro
from farm_client.protocol.errors import AuthError, FarmError, NotAllowed, ProtocolError

_MESSAGE_SECONDS = 60.0
_WAITER_SECONDS = 15.0  # a frozen client must not be granted one worker after another


def _read_msgpack(data: bytes) -> Any:
    # Pyro5 would also rebuild an object that a repeated key hides from our check.
    if b"__class__" in data:
        raise NotAllowed(pyro.NOT_PLAIN)
    return msgspec.msgpack.decode(msgspec.msgpack.decode(data, type=msgspec.Raw))  # lengths first


# These give plain data and nothing else, unlike Pyro5's serializers on top of them.
_PARSERS: dict[int, Callable[[bytes], Any]] = {
    pyro.SERPENT: serpent.loads,
    pyro.JSON: lambda data: json.loads(data.decode()),
    pyro.MSGPACK: _read_msgpack,
}


@Pyro5.api.expose
class Metadata:
    """In place of Pyro5's own `Pyro.Daemon` object, which shows more than a proxy needs."""

    def __init__(self, daemon: Any) -> None:
        # Among the private ones is Pyro5's weak reference to a daemon that may be gone.
        public = {name: member for name, member in vars(Farm).items() if not name.startswith("_")}
        self._methods = sorted(name for name, member in public.items() if hasattr(member, "_pyroExposed"))

    def get_metadata(self, name: str) -> dict[str, list[str]]:
        if name != "farm":
            raise LookupError("ProtocolError: The only object here is 'farm'. Use PYRO:farm@host:port.")
        return {"methods": self._methods, "attrs": [], "oneway": []}


class Vetted(NamedTuple):
    """A message that Pyro5 may see."""

    data: Any
    message: bytes


class _Connection:
    """For Pyro5: it yields one vetted message, and takes the reply."""

    def __init__(self, sock: socket.socket, vetted: Vetted, farm: Farm) -> None:
        self.sock = sock
        self.pyroInstances = {Farm: farm}  # where Pyro5 looks for a connection's instance of a class
        self.recv = io.BytesIO(vetted.message).read

    def send(self, reply: bytes) -> None:
        self.sock.settimeout(_MESSAGE_SECONDS)
        self.sock.sendall(_without_traceback(reply))


def refuse(sock: socket.socket, error: FarmError) -> None:
    """Answers a handshake with an error that a stock proxy shows too."""
    sock.sendall(pyro.pack(pyro.CONNECT_FAIL, json.dumps(str(errors.to_builtin(error))).encode()))


class Gate:
    def __init__(self, farms: Farms) -> None:
        self._farms = farms
        # Given a connected socket, a Pyro5 daemon opens no port and only dispatches.
        self._unused = socket.socketpair()
        self._daemon = Pyro5.api.Daemon(connected_socket=self._unused[0], interface=Metadata)
        self._daemon.validateHandshake = lambda connection, data: {"protocol": VERSION}
        self._daemon.register(Farm, "farm", force=True)  # a process may run several farms
        # Serpent is read by Python's compiler, whose warnings would let a stranger write to our log.
        warnings.filterwarnings("ignore", module="<unknown>")

    def check_token(self, sock: socket.socket, start: bytes, deadline: float | None) -> tuple[Vetted, Farm]:
        """The peer's handshake, of which `start` has been read, and the farm as its token sees it."""
        header = start + read_exactly(sock, pyro.HEADER.size - len(start), deadline)
        envelope = pyro.unpack(header)
        pyro.check(envelope, limits.HANDSHAKE_BYTES)
        hello = vet(envelope, read_exactly(sock, envelope.size, deadline))
        if envelope.kind != pyro.CONNECT or not isinstance(hello.data, dict):
            raise ProtocolError("A connection must start with a handshake.")
        offered = hello.data.get("handshake")
        if (farm := self._farms.for_secret(offered if type(offered) is str else "")) is None:
            raise AuthError(
                "The token is missing or wrong, or has been removed. Use the URL that `farm serve` printed, "
                "or set FARM_TOKEN (for a Pyro5 proxy, _pyroHandshake) to the token."
            )
        return hello, farm

    def serve(self, sock: socket.socket, handshake: Vetted, farm: Farm) -> None:
        """Answers calls until the peer leaves."""
        if not self._daemon._handshake(_Connection(sock, handshake, farm)):
            return
        with contextlib.closing(farm.waiting):
            self._answer_calls(sock, farm)

    def _answer_calls(self, sock: socket.socket, farm: Farm) -> None:
        while True:
            sock.settimeout(_WAITER_SECONDS if farm.waiting else None)
            envelope, payload = pyro.unpack(read_exactly(sock, pyro.HEADER.size, None)), None
            try:
                pyro.check(envelope, limits.CALL_BYTES)
                payload = _read_payload(sock, envelope.size)
                self._daemon.handleRequest(_Connection(sock, vet(envelope, payload), farm))
            except Pyro5.errors.PyroError:
                return
            except FarmError as error:
                # A proxy takes no answer in another serializer than its own, even if that one is refused.
                serializer = serializers_by_id.get(envelope.serializer, serializers_by_id[pyro.JSON])
                reply = serializer.dumps(errors.to_builtin(error))
                sock.settimeout(_MESSAGE_SECONDS)
                sock.sendall(
                    pyro.pack(pyro.RESULT, reply, serializer.serializer_id, envelope.number, pyro.EXCEPTION)
                )
                if payload is None:
                    _discard(sock, envelope.size)

    def close(self) -> None:
        for sock in self._unused:
            sock.close()


def vet(envelope: pyro.Envelope, payload: bytes) -> Vetted:
    """Annotations are dropped: we have no use for them, and Pyro5 keeps them from one call to the next."""
    payload = payload[envelope.annotations_size :]
    data = None if envelope.kind == pyro.PING else _parse(envelope.serializer, payload)
    flags = envelope.flags & pyro.BATCH
    return Vetted(data, pyro.pack(envelope.kind, payload, envelope.serializer, envelope.number, flags))


def _parse(serializer: int, payload: bytes) -> Any:
    if serializer not in _PARSERS or serializer not in serializers_by_id:
        raise NotAllowed("This serializer is refused or not installed on the farm. Use serpent or json.")
    try:
        data = _PARSERS[serializer](payload)
    except FarmError:
        raise
    except Exception as error:
        if isinstance(error, RecursionError | MemoryError) or "too many nested" in str(error):
            raise limits.far_too_deep() from None
        raise ProtocolError("The message's payload is malformed.") from None
    _check_plain(data)
    return data


def _without_traceback(reply: bytes) -> bytes:
    """Pyro5 adds the daemon's stack, with its paths, to an exception. In a batch, that is the last result."""
    envelope = pyro.unpack(reply[: pyro.HEADER.size])
    if not envelope.flags & (pyro.EXCEPTION | pyro.BATCH) or b"_pyroTraceback" not in reply:
        return reply
    read = msgspec.msgpack.decode if envelope.serializer == pyro.MSGPACK else _PARSERS[envelope.serializer]
    data = read(reply[pyro.HEADER.size + envelope.annotations_size :])
    with contextlib.suppress(LookupError, TypeError):  # the word was in a result
        del (data if envelope.flags & pyro.EXCEPTION else data[-1]["exception"])["attributes"][
            "_pyroTraceback"
        ]
    payload = serializers_by_id[envelope.serializer].dumps(data)
    return pyro.pack(envelope.kind, payload, envelope.serializer, envelope.number, envelope.flags)


def _read_payload(sock: socket.socket, size: int) -> bytes:
    data, deadline = bytearray(), clock.now() + _MESSAGE_SECONDS
    sock.settimeout(clock.TICK_SECONDS)
    while len(data) < size:
        if clock.now() > deadline:
            raise TimeoutError
        with contextlib.suppress(TimeoutError):
            if not (chunk := sock.recv(min(size - len(data), 1 << 16))):
                raise ConnectionResetError
            data += chunk
    return bytes(data)


def _discard(sock: socket.socket, size: int) -> None:
    """A proxy reads our refusal only once it has sent all."""
    deadline = time.monotonic() + limits.HANDSHAKE_SECONDS
    while size > 0:
        size -= len(read_exactly(sock, min(size, 1 << 16), deadline))


def _check_plain(value: Any, depth: int = 0) -> None:
    """Refuses what Pyro5 would turn into an object: a proxy would make us connect out."""
    if isinstance(value, dict):
        if "__class__" in value and value != {"__class__": "float", "value": "nan"}:  # serpent's NaN
            raise NotAllowed(pyro.NOT_PLAIN)
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        limits.check_nesting(depth + 1)
        for item in value:
            _check_plain(item, depth + 1)
