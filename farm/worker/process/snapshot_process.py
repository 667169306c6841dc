"""Takes a snapshot: a fork of this worker that runs no more, and is forked again for each copy."""

from __future__ import annotations

import contextlib
import json
import os
import random
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from farm.worker.process import (
    command_line,
    control_socket,
    files,
    fork_server,
    forkable,
    snapshot_files,
    status_block,
)
from farm.worker.process.fork_server import Birth
from farm.worker.process.forkable import Descriptors
from farm.worker.process.state_paths import StatePaths
from farm.worker.process.temporary_folder import TemporaryFolder

_READY = b"."
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class Copied(BaseException):
    """Raised from `freeze` in each worker that is forked from the snapshot, to lead it back to its loop."""

    def __init__(self, birth: Birth) -> None:
        self.birth = birth


def freeze(
    folder: Path,
    snapshot_id: str,
    keep: float | None,
    orphan_timeout: float,
    descriptors: Descriptors,
    temporary: TemporaryFolder,
    save: Callable[[], int],
) -> None:
    """Returns once the snapshot exists, or raises OSError. `save` copies `temporary`, and gives its size."""
    generator, on_stop = random.getstate(), signal.getsignal(signal.SIGTERM)  # each fork changes both
    timers = {which: signal.getitimer(which) for which in _TIMERS}  # and clears these
    ours, theirs = socket.socketpair()
    with ours, theirs, control_socket.listen(str(folder), control_socket.FORK_SERVER_BACKLOG) as listener:
        room = save()  # only now, since the daemon ends a snapshot that nobody listens for
        if pid := forkable.fork():
            theirs.close()
            answer = ours.recv(1024)
            with contextlib.suppress(ChildProcessError):  # the env ignores SIGCHLD
                os.waitpid(pid, 0)
            if answer != _READY:
                raise OSError(answer.decode(errors="replace") or "the fork died at once")
            return
        try:
            command_line.set_role(command_line.SNAPSHOT)
            if forkable.fork_bare():  # so that the snapshot is not a child that the env could see
                os._exit(0)
            _detach(folder, descriptors)
            temporary.close_files()
            life = _Life(folder, keep, orphan_timeout)
            record = snapshot_files.announce(folder, snapshot_id, monotonic(), life.expires, room)
            theirs.sendall(_READY)
            ours.close()
            theirs.close()
            birth = fork_server.serve(listener, descriptors, None, life.nap)
        except OSError as error:
            with contextlib.suppress(OSError):  # the worker may have stopped listening
                theirs.sendall((error.strerror or "").encode())
            os._exit(1)
        except BaseException:
            os._exit(1)
    os.close(record)
    _load_folder(temporary, birth.folder)
    random.setstate(generator)
    signal.signal(signal.SIGTERM, on_stop or signal.SIG_DFL)
    for which, (seconds, interval) in timers.items():
        signal.setitimer(which, seconds, interval)
    raise Copied(birth)


def _load_folder(temporary: TemporaryFolder, worker: str) -> None:
    """A copy without its own folder must not even close its env, which would remove the original's files."""
    status_block.open_block(worker).pid = os.getpid()  # so the daemon knows that the snapshot has answered
    try:
        temporary.load(worker)
    except BaseException as error:
        try:
            os.write(2, f"The env cannot be copied: {error}\n".encode(errors="replace"))
            Path(worker, files.CAUSE).write_text(f"could not be started, since {error}", errors="replace")
        finally:
            os._exit(1)


def _detach(folder: Path, descriptors: Descriptors) -> None:
    """Whatever of the worker's stayed open here would hide its death. Each fork closes its sockets."""
    os.setsid()
    command_line.rewrite(command_line.SNAPSHOT, str(folder))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for fd in descriptors.outputs:
        os.dup2(nowhere, fd, os.get_inheritable(fd))
    os.close(nowhere)


class _Life:
    """The daemon ends a snapshot with its lease. This covers its `keep`, and a farm with no daemon."""

    def __init__(self, folder: Path, keep: float | None, orphan_timeout: float) -> None:
        self._folder, self._orphan_timeout = folder, orphan_timeout
        self._wanted_at = monotonic()
        self._look_every = min(max(orphan_timeout / 2, 0.5), 30)
        self._look_at = self._wanted_at + self._look_every
        self.expires = None if keep is None else self._wanted_at + keep
        self._keep = keep

    def nap(self) -> float | None:
        now = monotonic()
        if self.expires is not None and now >= self.expires:
            snapshot_files.end(self._folder, f"its {self._keep:g} s (keep) were up")
            return None
        if now >= self._look_at:
            self._look_at = now + self._look_every
            if not self._folder.exists():
                return None
            if self.expires is not None or self._is_wanted():
                self._wanted_at = now
            elif now > self._wanted_at + self._orphan_timeout:
                snapshot_files.end(self._folder, "its farm had no daemon, and its env no worker")
                return None
        return min(self._look_at, self.expires or self._look_at) - now

    def _is_wanted(self) -> bool:
        state, lease = StatePaths.above(self._folder), snapshot_files.lease_of(self._folder.name)
        if files.is_read(str(state.bell)):
            return True
        try:
            worker = json.loads(state.lease_file(lease).read_bytes())["worker"]
            return files.is_read(str(state.workers / worker / files.ORDERS))
        except (OSError, ValueError, LookupError, TypeError):
            return False
