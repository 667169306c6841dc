"""Vets each Pyro5 message before Pyro5 sees it, and checks the token before anything else."""

from __future__ import annotations

import hashlib
import hmac
import io
import json
import socket
import time
from collections.abc import Callable
from typing import Any

import msgspec
import Pyro5.api
import Pyro5.errors
import serpent
from Pyro5.serializers import serializers_by_id

from farm.daemon.farm import Farm
from farm_client.connection import read_exactly
from farm_client.protocol import errors, limits, pyro
from farm_client.protocol.errors import AuthError, FarmError, NotAllowed, ProtocolError

_MESSAGE_SECONDS = 60.0
# These give plain data and nothing else, unlike Pyro5's serializers on top of them.
_PARSERS: dict[int, Callable[[bytes], Any]] = {
    pyro.SERPENT: serpent.loads,
    pyro.JSON: json.loads,
    pyro.MSGPACK: lambda data: msgspec.msgpack.decode(msgspec.msgpack.decode(data, type=msgspec.Raw)),
}


@Pyro5.api.expose
class Metadata:
    """In place of Pyro5's own `Pyro.Daemon` object, which shows more than a proxy needs."""

    def __init__(self, daemon: Any) -> None:
        self._methods = sorted(name for name, member in vars(Farm).items() if hasattr(member, "_pyroExposed"))

    def get_metadata(self, name: str) -> dict[str, list[str]]:
        if name != "farm":
            raise LookupError("ProtocolError: The only object here is 'farm'. Use PYRO:farm@host:port.")
        return {"methods": self._methods, "attrs": [], "oneway": []}


class _Vetted:
    """A Pyro5 connection that yields only the message that we have checked."""

    def __init__(self, sock: socket.socket, message: bytes) -> None:
        self.sock = sock
        self.recv = io.BytesIO(message).read

    def send(self, data: bytes) -> None:
        self.sock.settimeout(_MESSAGE_SECONDS)
        self.sock.sendall(data)


def refuse(sock: socket.socket, error: FarmError) -> None:
    """Answers a handshake with an error that a stock proxy shows too."""
    sock.sendall(pyro.pack(pyro.CONNECT_FAIL, json.dumps(str(errors.to_builtin(error))).encode()))


class Gate:
    def __init__(self, farm: Farm, token: str | None) -> None:
        self._token = None if token is None else _digest(token)
        # Given a connected socket, a Pyro5 daemon opens no port and only dispatches.
        self._unused = socket.socketpair()
        self._daemon = Pyro5.api.Daemon(connected_socket=self._unused[0], interface=Metadata)
        self._daemon.register(farm, "farm")

    def check_token(self, sock: socket.socket, start: bytes, deadline: float) -> bytes:
        """The peer's handshake, of which `start` has been read."""
        header = start + read_exactly(sock, pyro.HEADER.size - len(start), deadline)
        envelope = pyro.unpack(header)
        pyro.check(envelope, limits.HANDSHAKE_BYTES)
        payload = read_exactly(sock, envelope.size, deadline)
        hello = _parse(envelope, payload)
        if envelope.kind != pyro.CONNECT or not isinstance(hello, dict):
            raise ProtocolError("A connection must start with a handshake.")
        offered = hello.get("handshake")
        if self._token and not (type(offered) is str and hmac.compare_digest(_digest(offered), self._token)):
            raise AuthError(
                "The token is missing or wrong. Use the URL that `farm serve` printed, or set FARM_TOKEN "
                "(for a Pyro5 proxy, _pyroHandshake) to the token."
            )
        return header + payload

    def serve(self, sock: socket.socket, handshake: bytes) -> None:
        """Answers calls until the peer leaves."""
        if not self._daemon._handshake(_Vetted(sock, handshake)):
            return
        while True:
            sock.settimeout(None)
            header = read_exactly(sock, pyro.HEADER.size, None)
            envelope, payload = pyro.unpack(header), None
            try:
                pyro.check(envelope, limits.CALL_BYTES)
                payload = read_exactly(sock, envelope.size, time.monotonic() + _MESSAGE_SECONDS)
                if envelope.kind != pyro.PING:
                    _parse(envelope, payload)
                self._daemon.handleRequest(_Vetted(sock, header + payload))
            except Pyro5.errors.PyroError:
                return
            except FarmError as error:
                serializer = serializers_by_id.get(envelope.serializer, serializers_by_id[pyro.JSON])
                reply = serializer.dumps(errors.to_builtin(error))
                sock.sendall(
                    pyro.pack(pyro.RESULT, reply, serializer.serializer_id, envelope.number, pyro.EXCEPTION)
                )
                if payload is None:
                    _discard(sock, envelope.size)
                    return

    def close(self) -> None:
        for sock in self._unused:
            sock.close()


def _digest(token: str) -> bytes:
    """Comparing digests takes the same time whatever the lengths."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def _parse(envelope: pyro.Envelope, payload: bytes) -> Any:
    if envelope.serializer not in _PARSERS.keys() & serializers_by_id.keys():
        raise NotAllowed("This serializer is refused or not installed on the farm. Use serpent or json.")
    try:
        data = _PARSERS[envelope.serializer](payload[envelope.annotations_size :])
    except (RecursionError, MemoryError):
        raise errors.LimitExceeded(
            f"The nesting of a value is far past the limit of {limits.NESTING}."
        ) from None
    except Exception:
        raise ProtocolError("The message's payload is malformed.") from None
    pyro.check_plain(data)
    return data


def _discard(sock: socket.socket, size: int) -> None:
    """A proxy reads our refusal only once it has sent all."""
    deadline = time.monotonic() + limits.HANDSHAKE_SECONDS
    while size > 0:
        size -= len(read_exactly(sock, min(size, 1 << 16), deadline))
