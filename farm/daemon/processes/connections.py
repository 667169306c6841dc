"""Whether the holders of busy workers are still connected. A worker in a call does not read its stream.

The daemon keeps no copy of a stream's socket, which would hide the worker's death. It keeps the socket's
inode, and looks that up in the kernel's table.
"""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path

from farm.daemon.state_dir import write_private

_FILE = "streams"  # in the worker's folder, for the next daemon
_ESTABLISHED, _LISTENING = "01", "0A"
_MOST_RETRANSMITS = 8  # which take about as long as the keepalives of a quiet connection


def established() -> set[int] | None:
    """The inodes of the TCP sockets whose peers are there. None if the kernel does not tell."""
    try:
        tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
        rows = [line.split() for one in tables if one.exists() for line in one.read_text().splitlines()[1:]]
        if not any(row[3] == _LISTENING and int(row[9]) for row in rows):  # not even our own port
            return None
        return {int(row[9]) for row in rows if row[3] == _ESTABLISHED and int(row[6], 16) < _MOST_RETRANSMITS}
    except (OSError, ValueError, IndexError):
        return None


class Connections:
    """Those passed to one worker for its present lease, with any that it has not taken up yet."""

    def __init__(self, folder: Path) -> None:
        self.hung_up: float | None = None  # since when none of them has been established
        self._path = folder / _FILE
        self._lease, self._inodes = "", list[int]()
        self._missed = False
        with contextlib.suppress(OSError, ValueError):
            self._lease, *inodes = self._path.read_text().split()
            self._inodes = list(map(int, inodes))

    def __bool__(self) -> bool:
        return bool(self._lease)

    def add(self, lease: str, sock: socket.socket) -> None:
        earlier = self._inodes if lease == self._lease else []
        self._lease, self._inodes = lease, [*earlier, os.fstat(sock.fileno()).st_ino]
        self.hung_up, self._missed = None, False
        try:
            write_private(self._path, " ".join(map(str, (lease, *self._inodes))).encode())
        except OSError:
            with contextlib.suppress(OSError):  # the next daemon must not go by an earlier list
                self._path.unlink()

    def clear(self) -> None:
        """Its lease has ended."""
        self._lease, self.hung_up, self._missed = "", None, False

    def look(self, lease: str, alive: set[int], now: float) -> None:
        """It takes two misses, since a table that changes while it is read can lack a row."""
        missing = lease == self._lease and alive.isdisjoint(self._inodes)
        self.hung_up = (self.hung_up or now) if missing and self._missed else None
        self._missed = missing
