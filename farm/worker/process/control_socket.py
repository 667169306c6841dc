"""The Unix socket through which the daemon reaches a worker. Sending a command never blocks the daemon."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator, Sequence

import msgspec

from farm.worker.process import files
from farm.worker.process.tls import TlsFiles
from farm.worker.process.token_files import OWN, Token

FORK_SERVER_BACKLOG = 4096  # it may be asked for all of a farm's workers at once


class Command(msgspec.Struct, frozen=True):
    what: str  # "stream", with a socket; "clear"; "picture"; "flush"; or, to a fork server, "start"
    lease: str
    reason: str = ""
    tls: TlsFiles | None = None
    token: Token = OWN  # that the lease of a stream belongs to
    index: int = 0  # of the env to draw
    reply_fd: int | None = None  # where the answer goes, which `receive` fills in
    # Of the worker to start. Its keeper's FIFO and its own control socket come along.
    folder: str = ""
    slot: int = 0
    orphan_timeout: float = 0.0


@contextlib.contextmanager
def _short_path(folder: str) -> Iterator[str]:
    """A socket's path may have about 100 bytes, and a state directory can lie deeper."""
    path = os.path.join(folder, files.CONTROL_SOCKET)
    if len(os.fsencode(path)) < 100:
        yield path
        return
    fd = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{fd}/{files.CONTROL_SOCKET}"
    finally:
        os.close(fd)


def listen(folder: str, backlog: int = 128) -> socket.socket:
    """Called before the worker exists, so that commands can queue while it starts."""
    with contextlib.ExitStack() as on_error, _short_path(folder) as path:
        listener = on_error.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(path)
        listener.listen(backlog)
        on_error.pop_all()
    return listener


def send(folder: str, message: Command, fds: Sequence[int] = ()) -> bool:
    """False if the worker is gone, or too many commands are waiting."""
    try:
        with socket.socket(socket.AF_UNIX) as sock, _short_path(folder) as path:
            sock.setblocking(False)
            sock.connect(path)
            socket.send_fds(sock, [msgspec.json.encode(message)], fds)
    except OSError:
        return False
    return True


def is_served(folder: str) -> bool:
    """Whether a process listens there."""
    try:
        with socket.socket(socket.AF_UNIX) as sock, _short_path(folder) as path:
            sock.setblocking(False)
            sock.connect(path)
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True


def receive_with_descriptors(listener: socket.socket) -> tuple[Command | None, list[int]]:
    """The next command, if a whole one has come. It waits as long as `listener` does."""
    fds: list[int] = []
    try:
        with listener.accept()[0] as caller:
            caller.settimeout(1)
            data, fds, _, _ = socket.recv_fds(caller, 1 << 16, 2)
        for fd in fds:
            os.set_inheritable(fd, False)
        return msgspec.json.decode(data, type=Command), fds
    except (OSError, msgspec.DecodeError):
        for fd in fds:
            os.close(fd)
        return None, []


def receive(listener: socket.socket) -> tuple[Command | None, socket.socket | None]:
    """For a worker: the next command, with the stream that came with it."""
    command, fds = receive_with_descriptors(listener)
    if command and fds and command.what in ("picture", "flush"):
        return msgspec.structs.replace(command, reply_fd=fds[0]), None
    return command, socket.socket(fileno=fds[0]) if fds else None
