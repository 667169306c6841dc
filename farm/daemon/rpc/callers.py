"""Gives each caller the `Farm` of the token that it shows, on the port and over HTTP alike."""

from __future__ import annotations

import hmac
import secrets
import time
from collections.abc import Callable

from farm.daemon import tokens
from farm.daemon.pool import REMOVED
from farm.daemon.processes.supervisor import Supervisor
from farm.daemon.rpc.farm import Farm, Parts
from farm.daemon.rpc.stock import Stock
from farm.daemon.rpc.tickets import Tickets
from farm.daemon.rpc.view import View
from farm.worker.process.token_files import OWN, Token
from farm_client.protocol.errors import AuthError


class Farms:
    def __init__(
        self, supervisor: Supervisor, name: str, secret: str | None, request_stop: Callable[[bool], None]
    ) -> None:
        """`secret` is the farm's own token, or None under --no-auth."""
        self.tickets = Tickets(supervisor)
        self.stock = Stock(self.of, self.tickets, supervisor, name)
        self._tokens = supervisor.sharing.tokens
        self._digest = None if secret is None else tokens.digest(secret)
        identity = secrets.token_hex(8)
        self._parts = Parts(supervisor, self.tickets, self.stock, request_stop, identity, time.time())

    def for_secret(self, offered: str) -> Farm | None:
        # Comparing digests takes the same time whatever the lengths.
        if self._digest and hmac.compare_digest(tokens.digest(offered), self._digest):
            return self._for(OWN)
        if token := self._tokens.find(offered):
            return self._for(token)
        return None if self._digest else self._for(OWN)

    def of(self, owner: str) -> Farm:
        if (token := self._tokens.by_id.get(owner)) is None:
            raise AuthError(REMOVED)
        return self._for(token)

    def _for(self, token: Token) -> Farm:
        return Farm(self._parts, View(self._parts.supervisor, token))
