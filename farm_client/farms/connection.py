"""One farm, as a client reaches it: Pyro5 calls to its daemon, and sockets to its workers.

Under TLS the farm is verified before anything is sent to it.
"""

import contextlib
import functools
import hashlib
import json
import os
import socket
import ssl
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from farm_client.core.effects import Ask, AskLater, Enqueue, Upload
from farm_client.core.fleet import CALL_SECONDS
from farm_client.farms import address as addressing
from farm_client.farms import uploads, waiting
from farm_client.farms.address import Address
from farm_client.protocol import VERSION, errors, limits, pyro
from farm_client.protocol.errors import AuthError, FarmUnavailable, LimitExceeded, NotAllowed, ProtocolError
from farm_client.protocol.frames import STREAM_PREFIX
from farm_client.transport.wire import Wire, keep_alive

_SILENCE_SECONDS = 15
_LONGEST_TIMEOUT = 1e6  # a socket refuses far longer ones
_CUT_OFF = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
_reached: set[str] = set()


class Connection:
    """Holds no socket between calls, so threads and forks may share it."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.name, self.location = str(address), (address.ip or address.host, address.port)
        self._any_version = False
        self._outage = 0.0, ""  # when a call last found the daemon down, and what it said

    @property
    def key(self) -> Hashable:
        """The same for those that reach one daemon with one token."""
        return self.address, addressing.given_token(self.address)

    @property
    def reached(self) -> bool:
        """Whether the daemon has ever answered this process."""
        return self.name in _reached

    def accept_any_version(self) -> None:
        """For stopping a farm, which an upgrade leaves running."""
        self._any_version = True

    # The core's effects

    def perform(self, effect: Ask | AskLater | Upload) -> Any:
        match effect:
            case Ask(_, method, arguments, seconds, since):
                if (outage := self._outage)[
                    0
                ] > since:  # or those in line for a thread would each wait in turn
                    raise FarmUnavailable(outage[1])
                return self.call(method, seconds, **arguments)
            case AskLater(_, method, arguments):
                return waiting.call_later(self, method, arguments)
            case Upload(_, digest, archive):
                return uploads.find(digest, archive).send(self)

    @contextlib.contextmanager
    def enqueued(self, request: Enqueue, wake: Callable[[], None]) -> Iterator[Callable[[], Any]]:
        """Gives a function for the result, to call after `wake`. Leaving by an exception cancels."""
        waiter = waiting.Waiter(request, wake)
        try:
            waiter.join()
            yield waiter.result
        except BaseException:
            waiter.cancel()
            raise

    # Calls to the daemon

    def call(self, method: str, seconds: float = CALL_SECONDS, /, **kwargs: Any) -> Any:
        """One attempt, which takes at most `seconds`."""
        deadline = time.monotonic() + seconds
        with self.open(min(deadline, time.monotonic() + CALL_SECONDS)) as sock:
            self.send(sock, method, kwargs, deadline)
            return self.receive(sock, deadline)

    @contextlib.contextmanager
    def open(self, deadline: float) -> Iterator[socket.socket]:
        """A socket on which the daemon has taken our token. Within, an OSError becomes one of ours."""
        try:
            with self._dial(_time_left(deadline)) as raw, self.secure(raw, deadline) as sock:
                hello = {"handshake": addressing.choose_token(self.address, sock), "object": "farm"}
                sock.sendall(pyro.pack(pyro.CONNECT, json.dumps(hello).encode()))
                version = pyro.version_in(self.receive(sock, deadline, pyro.CONNECT))
                if version != VERSION and not self._any_version:
                    raise ProtocolError(f"Farm {self.name}: {pyro.mismatch(farm=version)}")
                addressing.remember_token(self.address)
                _reached.add(self.name)
                self._outage = 0.0, ""
                yield sock
        except OSError as error:
            if isinstance(failure := self._explain(error), FarmUnavailable):
                self._outage = time.monotonic(), str(failure)
            raise failure from None

    def send(self, sock: socket.socket, method: str, kwargs: dict[str, Any], deadline: float) -> None:
        # Not a Pyro5 proxy: that one obeys process-wide settings and rebuilds objects from replies.
        request = {"object": "farm", "method": method, "params": [], "kwargs": versioned(method, kwargs)}
        sock.settimeout(_time_left(deadline))
        sock.sendall(pyro.pack(pyro.INVOKE, json.dumps(request).encode()))

    def receive(self, sock: socket.socket, deadline: float, kind: int = pyro.INVOKE) -> Any:
        try:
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

    # Sockets

    def open_wire(self, ticket: str, deadline: float) -> Wire:
        """To the ticket's worker, which must have finished its TLS handshake by the deadline."""
        sock = self.dial_worker(ticket)
        self._shake_hands_by(deadline, sock)
        return Wire(sock)

    def dial_worker(self, ticket: str) -> socket.socket:
        """Does not wait for the worker. Under TLS nothing may be sent until `shake_hands` has returned."""
        sock = self._dial(CALL_SECONDS)
        try:
            sock.sendall(STREAM_PREFIX + bytes.fromhex(ticket))
            return self._wrap(sock)
        except BaseException:
            sock.close()
            raise

    def secure(self, sock: socket.socket, deadline: float) -> socket.socket:
        self._shake_hands_by(deadline, sock := self._wrap(sock))
        return sock

    def shake_hands(self, sock: socket.socket) -> None:
        """On a socket that does not block, call it again whenever it has asked to read or write."""
        if not isinstance(sock, ssl.SSLSocket):
            return
        address = self.address
        try:
            sock.do_handshake()
        except ssl.SSLCertVerificationError as error:
            raise AuthError(
                f"The certificate of farm {address} is not trusted ({error.verify_message}). "
                "Use the URL that `farm serve` printed, which pins it, or add ?ca=FILE."
            ) from None
        if address.pin and hashlib.sha256(sock.getpeercert(True) or b"").hexdigest() != address.pin:
            raise AuthError(
                f"Farm {address} shows another certificate than the URL pins. "
                "If it was replaced on purpose, copy the new URL from `farm serve`."
            )

    def _shake_hands_by(self, deadline: float, sock: socket.socket) -> None:
        try:
            sock.settimeout(_time_left(deadline))
            self.shake_hands(sock)
        except BaseException:
            sock.close()
            raise

    def _wrap(self, sock: socket.socket) -> socket.socket:
        if not self.address.tls:
            return sock
        return self._context.wrap_socket(
            sock, server_hostname=self.address.host, do_handshake_on_connect=False
        )

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        return _tls_context(self.address)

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


def _tls_context(address: Address) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        if address.ca:
            context.load_verify_locations(os.path.expanduser(address.ca))
        elif address.pin:  # `shake_hands` compares the certificate itself
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        else:
            context.load_default_certs()
        if address.cert:
            key = os.path.expanduser(address.key) if address.key else None
            context.load_cert_chain(os.path.expanduser(address.cert), key, password="")
    except OSError as error:
        raise AuthError(f"The ca=, cert= or key= file for farm {address} cannot be used: {error}") from None
    return context
