"""The farm's one port. A connection's first bytes say whether it is Pyro5, TLS or a stream."""

from __future__ import annotations

import contextlib
import queue
import resource
import select
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass

from farm.daemon import clock, events
from farm.daemon.rpc import gate
from farm.daemon.rpc.gate import Gate
from farm.daemon.rpc.tickets import Tickets
from farm.daemon.rpc.view import View
from farm.daemon.settings import CannotServe
from farm.worker.process.tls import TlsFiles
from farm_client.farms.connection import read_exactly
from farm_client.protocol import limits
from farm_client.protocol.errors import AuthError, FarmError, NotAllowed, ProtocolError
from farm_client.protocol.frames import STREAM_PREFIX, TICKET_BYTES
from farm_client.transport.wire import keep_alive

_TLS_RECORD = b"\x16"
_SILENCE_SECONDS = 50
_QUIET_SECONDS = 10.0


def bind(host: str, port: int) -> socket.socket:
    try:
        ipv6 = ":" in host
        family = socket.AF_INET6 if ipv6 else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError) as error:
        reason = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise CannotServe(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host."
        ) from None


@dataclass(frozen=True)
class _Stranger:
    ip: str
    deadline: float


class Listener:
    """A thread for each connection. Strangers are few and short-lived, and the newest always gets in."""

    def __init__(self, sock: socket.socket, entry: Gate, tickets: Tickets, tls: TlsFiles | None) -> None:
        self._socket = sock
        self._gate = entry
        self._tickets = tickets
        self._tls = tls
        self._context = tls and tls.context()
        self._lock = threading.Lock()
        self._strangers: dict[socket.socket, _Stranger] = {}  # oldest first
        self._trusted: dict[socket.socket, View] = {}
        self._quiet_until: dict[str, float] = {}
        self._running = True
        self._threadless: queue.SimpleQueue[tuple[socket.socket, _Stranger] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._accept, name="farm-listener", daemon=True)

    def start(self) -> None:
        self._thread.start()
        threading.Thread(target=self._serve_threadless, name="farm-standby", daemon=True).start()

    def stop(self) -> None:
        self._running = False
        _shut(self._socket, socket.SHUT_RDWR)
        self._thread.join()
        self._threadless.put(None)
        self._socket.close()
        with self._lock:
            for sock in (*self._strangers, *self._trusted):
                _shut(sock, socket.SHUT_RD)  # a reply that is under way still goes out

    def _accept(self) -> None:
        self._socket.setblocking(False)
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while self._running:
            self._evict(keep=limits.STRANGERS)
            if not poller.poll(250 if self._strangers else 1000):
                continue
            sock = None
            try:
                sock, peer = self._socket.accept()
                self._evict(keep=_most_strangers() - 1)
                stranger = _Stranger(peer[0], clock.now() + limits.HANDSHAKE_SECONDS)
                with self._lock:
                    self._strangers[sock] = stranger
                threading.Thread(target=self._serve, args=(sock, stranger), daemon=True).start()
            except (BlockingIOError, ConnectionError):
                pass
            except RuntimeError as error:
                self._note("cannot accept", reason=str(error))
                assert sock
                self._threadless.put((sock, stranger))
            except OSError as error:  # out of descriptors
                if sock:
                    self._forget(sock)
                if self._running:
                    self._note("cannot accept", reason=str(error))
                    self._evict(keep=len(self._strangers) * 3 // 4)
                    time.sleep(0.02)

    def _serve_threadless(self) -> None:
        """On a box that allows no more threads, clients can still hear why, and give workers back."""
        while waiting := self._threadless.get():
            try:
                threading.Thread(target=self._serve, args=waiting, daemon=True).start()
            except RuntimeError:
                self._serve(*waiting)

    def _evict(self, keep: int) -> None:
        """Those past their deadline, then the oldest from the host that has the most."""
        with self._lock:
            strangers, now = self._strangers, clock.now()
            while strangers:
                victim = next(iter(strangers))
                if strangers[victim].deadline > now:
                    if len(strangers) <= keep:
                        return
                    ((crowded, _),) = Counter(one.ip for one in strangers.values()).most_common(1)
                    victim = next(sock for sock, one in strangers.items() if one.ip == crowded)
                del strangers[victim]
                _shut(victim, socket.SHUT_RDWR)

    def _serve(self, raw: socket.socket, stranger: _Stranger) -> None:
        try:
            keep_alive(raw, _SILENCE_SECONDS)
            raw.settimeout(None)  # `_evict` enforces a stranger's deadline
            first = raw.recv(1, socket.MSG_PEEK)
            if first == STREAM_PREFIX[:1]:
                self._pass_on(raw)
                return
            with contextlib.suppress(OSError, FarmError):
                if first == _TLS_RECORD and self._context:
                    with self._context.wrap_socket(raw.dup(), server_side=True) as secured:
                        self._converse(secured, raw, stranger)
                else:
                    self._converse(raw, raw, stranger, tls_hello=first == _TLS_RECORD)
            # Closing with bytes unread would reset the connection, and the peer might miss our last words.
            raw.shutdown(socket.SHUT_WR)
            read_exactly(raw, limits.HANDSHAKE_BYTES, time.monotonic() + 0.5)
        except OSError:
            pass
        finally:
            self._forget(raw)

    def _pass_on(self, raw: socket.socket) -> None:
        prefix = read_exactly(raw, len(STREAM_PREFIX), None)
        if prefix == STREAM_PREFIX:
            ticket = read_exactly(raw, TICKET_BYTES, None)
            with self._lock:  # from here on a shutdown would hit the worker's copy too
                self._strangers.pop(raw, None)
            raw.setblocking(False)  # which holds for the worker's copy too
            self._tickets.redeem(ticket.hex(), raw, self._tls)

    def _converse(
        self, sock: socket.socket, raw: socket.socket, stranger: _Stranger, tls_hello: bool = False
    ) -> None:
        try:
            if tls_hello:
                raise ProtocolError("This farm does not speak TLS.")
            start = read_exactly(sock, 4, None)
            if start != b"PYRO":
                return
            if self._tls and sock is raw:
                raise NotAllowed("This farm speaks only TLS, and refuses plaintext. Use its farms:// URL.")
            handshake, farm = self._gate.check_token(sock, start, None)
            with self._lock:
                if len(self._trusted) >= limits.CONNECTIONS:
                    self._close_removed()
                limits.check(
                    "The number of connections", len(self._trusted) + 1, limits.CONNECTIONS, "Close some."
                )
                self._strangers.pop(raw, None)
                self._trusted[raw] = farm.view
        except FarmError as error:
            if isinstance(error, AuthError):
                self._note("wrong token", peer=stranger.ip)
            gate.refuse(sock, error)
        else:
            self._gate.serve(sock, handshake, farm)

    def _close_removed(self) -> None:
        """The connections of a removed token stay until their room is needed, so that its calls hear why."""
        for sock in [sock for sock, view in self._trusted.items() if not view.in_force]:
            del self._trusted[sock]
            _shut(sock, socket.SHUT_RDWR)

    def _forget(self, sock: socket.socket) -> None:
        with self._lock:
            self._strangers.pop(sock, None)
            self._trusted.pop(sock, None)
            sock.close()

    def _note(self, event: str, **fields: str) -> None:
        """Now and then only: strangers must not be able to fill the log."""
        if clock.now() > self._quiet_until.get(event, 0):
            self._quiet_until[event] = clock.now() + _QUIET_SECONDS
            events.warning(event, **fields)


def _most_strangers() -> int:
    """A stranger takes up to two descriptors, and most must be left for clients and workers."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limits.STRANGERS if descriptors < 0 else max(4, min(limits.STRANGERS, descriptors // 8))


def _shut(sock: socket.socket, how: int) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(how)
