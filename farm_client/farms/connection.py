"""One farm, as a client reaches it: Pyro5 calls to its daemon, and sockets to its workers."""

import functools
import json
import random
import socket
import ssl
import time
import weakref
from collections.abc import Iterator
from typing import Any

from farm_client.farms import tls, tokens, withdrawal
from farm_client.farms.address import Address
from farm_client.protocol import VERSION, errors, limits, pyro
from farm_client.protocol.errors import AuthError, FarmUnavailable, LimitExceeded, NotAllowed, ProtocolError
from farm_client.protocol.frames import STREAM_PREFIX
from farm_client.transport.wire import Wire, keep_alive

CALL_SECONDS = 5.0
_SILENCE_SECONDS = 15
FIRST_CONTACT_SECONDS = 2.5  # spans a restart, yet a mistyped address fails quickly
_LONGEST_TIMEOUT = 1e6  # a socket refuses far longer ones
_CUT_OFF = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
_reached: set[str] = set()


def attempts(deadline: float, longest_pause: float = 0.25) -> Iterator[None]:
    """Yields at once, then after ever longer pauses with jitter, until the deadline."""
    pause = 0.005
    yield
    while (left := deadline - time.monotonic()) > 0 and not withdrawal.is_made():
        time.sleep(min(left, pause * random.SystemRandom().uniform(0.5, 1)))  # spares the trainer's seed
        pause = min(2 * pause, longest_pause)
        yield


class Connection:
    """Holds no socket between calls, so threads and forks may share it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.name, self.location = str(address), (address.ip or address.host, address.port)
        self.down_since: float | None = None
        self._any_version = False
        self.wires: weakref.WeakSet[Wire] = weakref.WeakSet()  # to its workers
        self.unopened: dict[object, float] = {}  # by ticket: until when a new lease counts without a wire

    def accept_any_version(self) -> None:
        """For stopping a farm, which an upgrade leaves running."""
        self._any_version = True

    def call(self, method: str, seconds: float = CALL_SECONDS, /, **kwargs: Any) -> Any:
        """One attempt, which takes at most `seconds`."""
        start = time.monotonic()
        patience = min(seconds, CALL_SECONDS)
        try:
            with self._dial(patience) as raw, self.secure(raw, start + patience) as sock:
                hello = {"handshake": tokens.choose(self.address, sock), "object": "farm"}
                version = pyro.version_in(self._exchange(sock, pyro.CONNECT, hello, start + patience))
                if version != VERSION and not self._any_version:
                    raise ProtocolError(f"Farm {self.name}: {pyro.mismatch(farm=version)}")
                tokens.remember(self.address)
                _reached.add(self.name)
                self.down_since = None
                request = {
                    "object": "farm",
                    "method": method,
                    "params": [],
                    "kwargs": versioned(method, kwargs),
                }
                return self._exchange(sock, pyro.INVOKE, request, start + seconds)
        except OSError as error:
            self.down_since = self.down_since or time.monotonic()
            raise self._explain(error) from None

    def insist(self, method: str, deadline: float, /, *, waits: bool = False, **kwargs: Any) -> Any:
        """Calls until the daemon answers. A method that `waits` is told how long it may."""
        first_contact = time.monotonic() + FIRST_CONTACT_SECONDS
        for _ in attempts(deadline):
            left = max(0.0, deadline - time.monotonic())
            try:
                if waits:
                    return self.call(method, left + CALL_SECONDS, timeout=left, **kwargs)
                return self.call(method, min(max(left, 1), CALL_SECONDS), **kwargs)
            except FarmUnavailable as error:
                failure = error
                if self.name not in _reached and time.monotonic() > first_contact:
                    break
        raise failure

    def open_wire(self, ticket: str, deadline: float) -> Wire:
        """To the ticket's worker, which must have finished its TLS handshake by the deadline."""
        sock = self.dial_worker(ticket)
        try:
            if isinstance(sock, ssl.SSLSocket):
                sock.settimeout(_time_left(deadline))
                tls.shake_hands(sock, self.address)
            self.note_opened(ticket, wire := Wire(sock))
        except BaseException:
            sock.close()
            raise
        return wire

    def note_opened(self, ticket: str, wire: Wire) -> None:
        self.wires.add(wire)
        self.unopened.pop(ticket, None)

    def dial_worker(self, ticket: str) -> socket.socket:
        """Does not wait for the worker, so the TLS handshake is still to be done."""
        sock = self._dial(CALL_SECONDS)
        try:
            sock.sendall(STREAM_PREFIX + bytes.fromhex(ticket))
            return tls.wrap(sock, self.address, self._context) if self.address.tls else sock
        except BaseException:
            sock.close()
            raise

    def secure(self, sock: socket.socket, deadline: float) -> socket.socket:
        if not self.address.tls:
            return sock
        sock.settimeout(_time_left(deadline))
        return tls.secure(sock, self.address, self._context)

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        return tls.client_context(self.address)

    def _dial(self, seconds: float) -> socket.socket:
        try:
            sock = socket.create_connection(self.location, seconds)
        except OSError as error:
            limits.check_descriptors(error)
            raise
        keep_alive(sock, _SILENCE_SECONDS)
        # Keepalive rests while data is unacknowledged.
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            sock.setsockopt(socket.IPPROTO_TCP, option, _SILENCE_SECONDS * 1000)
        return sock

    def _exchange(self, sock: socket.socket, kind: int, request: Any, deadline: float) -> Any:
        # Not a Pyro5 proxy: that one obeys process-wide settings and rebuilds objects from replies.
        sock.sendall(pyro.pack(kind, json.dumps(request).encode()))
        try:
            with withdrawal.watching(sock, waits="timeout" in request.get("kwargs", ())):
                header = read_exactly(sock, 4, deadline)
            if header == b"PYRO":
                header += read_exactly(sock, pyro.HEADER.size - 4, deadline)
            envelope = pyro.unpack(header)
            pyro.check(envelope, limits.CALL_BYTES)
            reply, refusal = pyro.read_reply(kind, envelope, read_exactly(sock, envelope.size, deadline))
        except (ProtocolError, NotAllowed):
            raise ProtocolError(f"The server at {self.name} is not a farm. Check the address.") from None
        except LimitExceeded as error:
            raise LimitExceeded(f"Farm {self.name} sent too much. {error}") from None
        if refusal is not None:
            raise errors.from_text(refusal, self.name)
        return reply

    def _explain(self, error: OSError) -> errors.FarmError:
        reason = str(getattr(error, "reason", ""))
        if "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason):
            return AuthError(
                f"Farm {self.name} wants a client certificate that it trusts. Add &cert=F&key=F."
            )
        if isinstance(error, ssl.SSLError) and not isinstance(error, _CUT_OFF) and "EOF" not in reason:
            return ProtocolError(
                f"The server at {self.name} does not speak TLS ({reason}). Start the farm with --tls, "
                "or use a farm:// URL."
            )
        if isinstance(error, socket.gaierror) and self.address.line:
            return FarmUnavailable(
                f"{self.address.line}: no host has the name {self.address.host!r} ({error.strerror}). "
                "Correct it, or start the line with '#'."
            )
        return FarmUnavailable(
            f"No farm answers at {self.name} ({error.strerror or error}). "
            "Check the address, and that `farm serve` runs there."
        )


def versioned(method: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {"protocol": VERSION} | kwargs if method in pyro.GRANTING else kwargs


def _time_left(deadline: float) -> float:
    return min(max(deadline - time.monotonic(), 0.001), _LONGEST_TIMEOUT)


def read_exactly(sock: socket.socket, size: int, deadline: float | None) -> bytes:
    """The deadline is for all the bytes, so trickling does not extend it."""
    data = bytearray()
    while len(data) < size:
        if deadline is not None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            sock.settimeout(min(left, _LONGEST_TIMEOUT))
        if not (chunk := sock.recv(min(size - len(data), 1 << 16))):
            raise ConnectionResetError("the connection was closed")
        data += chunk
    return bytes(data)
