"""The state directory: all that a new daemon needs to take over. See docs/reference/daemon.md."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock
import msgspec

from farm.daemon import events
from farm.daemon.pool.records import Lease
from farm.daemon.settings import CannotServe
from farm.worker.process import snapshot_files
from farm.worker.process.state_paths import StatePaths

FORMAT = 1
_FULL = (errno.ENOSPC, errno.EDQUOT)
_WORKER_BYTES = 32 << 10  # the blocks that a new worker's folder and files take
WORKER_NAME = re.compile("w[0-9a-f]{8}")


def write_private(path: Path, data: bytes) -> None:
    """Whole or not at all, and for our user's eyes only."""
    temporary = path.with_name(path.name + ".tmp")
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            os.fchmod(file.fileno(), 0o600)
            file.write(data)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


class StateDir(StatePaths):
    def __init__(self, path: Path) -> None:
        super().__init__(path.expanduser().absolute())
        self.token_file = self.path / "token"
        self._record = self.path / "farm.json"
        self._lock = filelock.FileLock(self.path / "lock", mode=0o600, thread_local=False)
        self._unsaved: dict[Path, bytes] = {}
        self.full_at_start: CannotServe | None = None  # no reason to leave live workers without a daemon

    def open(self, interface: str, port: int) -> None:
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if self.path.stat().st_uid == os.getuid() and not any(self.path.iterdir()):
                self.path.chmod(0o700)
            self._lock.acquire(timeout=0.5)  # a killed daemon takes a moment to let go
            self._check_format()
            for folder in (self.workers, self.lease_files, self.turns):
                folder.mkdir(0o700, exist_ok=True)
            with contextlib.suppress(OSError):  # the disk may be full
                self.snapshots.mkdir(0o700, exist_ok=True)
                (self.snapshots / snapshot_files.ENDED).mkdir(0o700, exist_ok=True)
            if not self.bell.is_fifo():
                self.bell.unlink(missing_ok=True)
                os.mkfifo(self.bell, 0o600)
            record = json.dumps({"format": FORMAT, "port": port, "interface": interface}).encode()
            if error := self._write(self._record, record):
                if error.errno not in _FULL:
                    raise error
                self.full_at_start = self.unusable(error)
        except filelock.Timeout:
            raise CannotServe(
                f"Another daemon uses the state directory {self.path}. Stop it, or use another --state-dir."
            ) from None
        except OSError as error:
            raise self.unusable(error) from None

    def unusable(self, error: OSError) -> CannotServe:
        remedy = "Make room there" if error.errno in _FULL else "Choose another --state-dir"
        return CannotServe(f"The state directory {self.path} cannot be used ({error.strerror}). {remedy}.")

    def close(self) -> None:
        self._lock.release()

    def token(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            if token := self.token_file.read_text(errors="replace").strip():
                with contextlib.suppress(OSError):  # it may be a mounted secret
                    self.token_file.chmod(0o600)
                return token
        token = secrets.token_hex(24)
        try:
            write_private(self.token_file, f"{token}\n".encode())
        except OSError as error:
            raise self.unusable(error) from None
        return token

    def save(self, lease: Lease) -> None:
        """A lease that cannot be saved works all the same, and `catch_up` tries again."""
        path, data = self.lease_file(lease.short), msgspec.json.encode(lease)
        warned = path in self._unsaved
        if (error := self._write(path, data)) is None:
            return
        with contextlib.suppress(OSError, msgspec.DecodeError):
            # The next daemon must not give this lease a worker that another holds by then.
            if set(msgspec.json.decode(path.read_bytes(), type=Lease).workers) - set(lease.workers):
                path.unlink()
                error = self._write(path, data)
        if error and not warned:
            events.warning("state not saved", lease=lease.short, reason=error.strerror)

    def forget(self, lease: Lease) -> None:
        path = self.lease_file(lease.short)
        self._unsaved.pop(path, None)
        with contextlib.suppress(OSError):
            path.unlink()

    def catch_up(self) -> None:
        """Writes what could not be written earlier."""
        for path, data in list(self._unsaved.items()):
            if self._write(path, data):
                return

    def lack_of_room(self) -> str | None:
        """Why a new worker's files could not be written now."""
        probe = self.path / "probe"
        try:
            write_private(probe, bytes(_WORKER_BYTES))
            probe.unlink()
        except OSError as error:
            return f"{error.strerror} in its state directory"
        return None

    def leases(self) -> Iterator[Lease]:
        for path in self.lease_files.iterdir():
            try:
                lease = msgspec.json.decode(path.read_bytes(), type=Lease)
                if path != self.lease_file(lease.short) or not re.fullmatch("[0-9a-f]{40}", lease.id):
                    raise ValueError("half written")
            except (OSError, ValueError, msgspec.DecodeError):
                with contextlib.suppress(OSError):
                    path.unlink()
            else:
                yield lease

    def worker_folders(self) -> list[Path]:
        return [path for path in self.workers.iterdir() if WORKER_NAME.fullmatch(path.name) and path.is_dir()]

    def _write(self, path: Path, data: bytes) -> OSError | None:
        try:
            write_private(path, data)
        except OSError as error:
            self._unsaved[path] = data
            return error
        self._unsaved.pop(path, None)
        return None

    def _check_format(self) -> None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # absent or half written
            if (found := json.loads(self._record.read_bytes())["format"]) > FORMAT:
                raise CannotServe(
                    f"The state directory {self.path} has format {found}, and this envfarm reads up to "
                    f"{FORMAT}. Upgrade envfarm, or choose another --state-dir."
                )
