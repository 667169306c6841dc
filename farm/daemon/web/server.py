"""The HTTP port: a thread for each request, and few at once."""

from __future__ import annotations

import contextlib
import logging
import socket
import socketserver
import threading
import time
import traceback
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from farm.daemon import events
from farm.daemon.settings import CannotServe
from farm.daemon.web.site import Response, Site, say
from farm.worker.process.tls import TlsFiles
from farm_client.farms.address import Address, is_loopback
from farm_client.protocol import limits

_CONNECTIONS = 64  # the oldest makes way, so silent peers cannot lock a health check out
_HEAD_BYTES = 32 << 10
_TLS_RECORD = b"\x16"
_PROBES = ("/healthz", "/readyz")  # they need no token, so plaintext gives none away


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128
    site: Site

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, ValueError, TypeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise CannotServe(
                f"Cannot listen for HTTP on {host}, port {port}: {reason}. Choose another --http."
            ) from None
        self._host = host
        self._lock = threading.Lock()
        self._open: dict[socket.socket, None] = {}  # oldest first

    def start(self, site: Site, tls: TlsFiles | None) -> str:
        """Returns the page's URL."""
        self.site, self.context = site, tls and tls.context()
        self.demands_tls = tls is not None and not is_loopback(self._host)
        threading.Thread(target=self.serve_forever, args=(1,), name="farm-http", daemon=True).start()
        host = socket.gethostname() if self._host in ("0.0.0.0", "::") else self._host
        return f"http{'s' * self.demands_tls}://{Address(host, self.server_address[1])}/"

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes the loop
        self.shutdown()
        self.site.pictures.close()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            time.sleep(0.02)  # out of descriptors: the peer still waits, so the loop would spin
            raise

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            if len(self._open) >= _CONNECTIONS:
                del self._open[oldest := next(iter(self._open))]
                with contextlib.suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
            self._open[request] = None
        super().process_request(request, client_address)

    def finish_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError):
            request.settimeout(limits.HANDSHAKE_SECONDS)
            if request.recv(1, socket.MSG_PEEK) != _TLS_RECORD:
                _Handler(request, client_address, self)
            elif self.context:
                with self.context.wrap_socket(request.dup(), server_side=True) as secured:
                    _Handler(secured, client_address, self)

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._open.pop(request, None)
            request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        events.event("http failed", logging.ERROR, traceback=traceback.format_exc())


class _Head:
    """Ends a request's head at our limit. The standard library would read megabytes."""

    def __init__(self, file: Any) -> None:
        self._file, self._left, self.close = file, _HEAD_BYTES, file.close

    def readline(self, size: int) -> bytes:
        line: bytes = self._file.readline(min(size, self._left))
        self._left -= len(line)
        if not self._left:
            raise ConnectionAbortedError("the request is too long")
        return line


class _Handler(BaseHTTPRequestHandler):
    server: Server
    rfile: Any

    def setup(self) -> None:
        super().setup()
        self.rfile = _Head(self.rfile)

    def do_GET(self) -> None:
        path, header = self.path.partition("?")[0], self.headers.get
        if self.server.demands_tls and type(self.request) is socket.socket and path not in _PROBES:
            self._send(say(HTTPStatus.FORBIDDEN, "This farm speaks TLS. Use https."))
        else:
            self._send(self.server.site.answer(path, header("Authorization", ""), header("Accept", "")))

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "envfarm"

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged: a scrape is no event, and a stranger must not fill the log."""

    def _send(self, response: Response) -> None:
        self.send_response(response.status)
        self.send_header("Content-Type", response.kind)
        self.send_header("Content-Length", str(len(response.body)))
        self.send_header("Content-Security-Policy", self.server.site.policy)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        if response.age is not None:
            self.send_header("Age", str(int(response.age)))
        if response.status is HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(response.body)
