"""Which token a client shows to which farm."""

import contextlib
import json
import os
import socket
import time
from pathlib import Path

from farm_client.farms.address import Address, is_loopback

# A spec must not hold a token, yet `spec.make()` needs one: so this process remembers those that worked.
_accepted: dict[tuple[str, int, bool, str | None], str] = {}


def default_state_dir() -> Path:
    if chosen := os.environ.get("FARM_STATE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "envfarm"


def choose(address: Address, sock: socket.socket) -> str:
    return _given(address) or _stored(address, sock)


def remember(address: Address) -> None:
    if token := _given(address):  # not the stored one, which must pass its check each time
        _accepted[address.host, address.port, address.tls, address.pin] = token


def recall(address: Address) -> str | None:
    return _accepted.get((address.host, address.port, address.tls, address.pin))


def _given(address: Address) -> str:
    return address.token or os.environ.get("FARM_TOKEN", "").strip()


def _stored(address: Address, sock: socket.socket) -> str:
    """The token of this machine's farm, for that farm alone.

    Another port may be a tunnel to elsewhere. So may its own port on another interface, such as the ::1
    that `localhost` tries first, or while its daemon is not running.
    """
    peer = sock.getpeername()[0]
    if is_loopback(peer) or peer == sock.getsockname()[0]:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RuntimeError, ImportError):
            state = default_state_dir()
            record = json.loads((state / "farm.json").read_text())
            if record["port"] == address.port and _listens(record["interface"], peer) and _has_daemon(state):
                return (state / "token").read_text().strip()
    return ""


def _listens(interface: str, ip: str) -> bool:
    ip = ip.removeprefix("::ffff:") if "." in ip else ip
    return interface in (ip, "::") or (interface == "0.0.0.0" and ":" not in ip)


def _has_daemon(state: Path) -> bool:
    import fcntl  # Unix only, as are daemons

    for _ in range(10):  # a daemon that is starting has its port a moment before its lock
        try:
            with open(state / "lock", "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        time.sleep(0.02)
    return False
