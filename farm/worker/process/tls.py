"""The farm's half of TLS. A session cannot move between processes, so each worker shakes its own hands."""

from __future__ import annotations

import ssl

import msgspec


class TlsFiles(msgspec.Struct, frozen=True):
    cert: str
    key: str
    client_ca: str | None = None

    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0
        context.load_cert_chain(self.cert, self.key, password="")
        if self.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(self.client_ca)
        return context
