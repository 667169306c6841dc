"""Which token a client shows to which farm."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from pathlib import Path

from farm_client.address import Address, is_loopback

# A spec must not hold a token, yet `spec.make()` needs one: so this process remembers those that worked.
_accepted: dict[tuple[str, int, bool, str | None], str] = {}


def default_state_dir() -> Path:
    if chosen := os.environ.get("FARM_STATE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "envfarm"


def choose(address: Address, sock: socket.socket) -> str:
    return address.token or os.environ.get("FARM_TOKEN", "").strip() or _stored(address, sock)


def remember(address: Address, token: str) -> None:
    _accepted[address.host, address.port, address.tls, address.pin] = token


def recall(address: Address) -> str | None:
    return _accepted.get((address.host, address.port, address.tls, address.pin))


def _stored(address: Address, sock: socket.socket) -> str:
    """The token of this machine's farm, for that farm alone: another port may be a tunnel to elsewhere."""
    peer = sock.getpeername()[0]
    if is_loopback(peer) or peer == sock.getsockname()[0]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RuntimeError):
            state = default_state_dir()
            if json.loads((state / "farm.json").read_text())["port"] == address.port:
                return (state / "token").read_text().strip()
    return ""
