"""What lies in `STATE/snapshots`: a folder for each snapshot, and why the latest ones have ended.

Workers make snapshots with no daemon's help, and the pool learns of them from these files. An id is a
secret. Its start is the folder's name: a letter for the kind, the lease's short id, and a random part.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import signal
from pathlib import Path

import msgspec

from farm.worker.config import SnapshotLimit
from farm.worker.process import control_socket, folder_store, token_files
from farm.worker.process.state_paths import StatePaths
from farm_client.protocol import VERSION, limits
from farm_client.protocol.messages import SNAPSHOT_NAME_LENGTH, count_snapshots

FOR_USER, FOR_REPLAY = "s", "r"
ID = re.compile("[sr][0-9a-f]{48}")
ENDED = "ended"
_OLDEST_NAME_LENGTH = 17  # an older farm's snapshots must be found, to be stopped
_RECORD = "record.json"


class Record(msgspec.Struct, frozen=True):
    """Times are `time.monotonic()`."""

    id: str
    pid: int
    fd: int  # under which it keeps this record open. A pid alone may have become a stranger's
    taken: float
    expires: float | None  # None: it lasts as long as its lease
    protocol: int = 1  # a record from protocol 1 has no such field
    room: int = 0  # the bytes that a copy needs for its temporary folder


def new_id(kind: str, lease: str) -> str:
    return f"{kind}{lease[:8]}{secrets.token_hex(20)}"


def name_of(snapshot_id: str) -> str:
    return snapshot_id[:SNAPSHOT_NAME_LENGTH]


def lease_of(name: str) -> str:
    return name[1:9]


def names(root: Path, prefix: str = "") -> list[str]:
    try:
        return [
            name for name in os.listdir(root) if name.startswith(prefix) and len(name) >= _OLDEST_NAME_LENGTH
        ]
    except OSError:
        return []


def check_room(state: StatePaths, owner: str) -> None:
    """For a user's snapshot whose folder exists already, so that two workers cannot both pass a limit."""
    every = msgspec.json.decode(state.snapshot_limits.read_bytes(), type=dict[str, list[SnapshotLimit]])
    taken = names(state.snapshots, FOR_USER)
    own = taken
    if len(every) > 1:
        own = [name for name in taken if token_files.read_owner(state.snapshots / name) == owner]
        state.wake_daemon()  # which has to lower the others' limits
    for limit in every.get(owner, ()):
        count = count_snapshots(own) if limit.is_quota else len(taken if limit.of_all else own)
        limits.check(limit.what, limit.besides + count, limit.most, limit.remedy)


def announce(folder: Path, snapshot_id: str, taken: float, expires: float | None, room: int) -> int:
    """For the snapshot's own process, which must keep the returned descriptor open."""
    fd = os.open(folder / f"{_RECORD}.tmp", os.O_WRONLY | os.O_CREAT, 0o600)
    os.write(fd, msgspec.json.encode(Record(snapshot_id, os.getpid(), fd, taken, expires, VERSION, room)))
    os.replace(folder / f"{_RECORD}.tmp", folder / _RECORD)
    return fd


def read(folder: Path) -> Record | None:
    try:
        return msgspec.json.decode((folder / _RECORD).read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError):
        return None


def is_alive(folder: Path, record: Record) -> bool:
    try:
        return os.path.samefile(f"/proc/{record.pid}/fd/{record.fd}", folder / _RECORD)
    except PermissionError:  # we are a copy, in a user namespace that it is not in
        return control_socket.is_served(str(folder))
    except OSError:
        return False


def end(folder: Path, why: str | None) -> None:
    """Any process may call this, the snapshot's own too. `why` goes after "The snapshot is gone: "."""
    record = read(folder)
    alive = record is not None and is_alive(folder, record)
    if why and folder.name.startswith(FOR_USER):
        with contextlib.suppress(OSError):
            (folder.parent / ENDED / folder.name).write_text(why)
    folder_store.discard(folder)
    shutil.rmtree(folder, ignore_errors=True)
    if record and alive:
        with contextlib.suppress(ProcessLookupError):
            os.kill(record.pid, signal.SIGKILL)


def end_all(root: Path) -> None:
    """Once the workers have ended, so no temporary folder is in use any more either."""
    for name in names(root):
        end(root / name, "its farm was stopped")
    folder_store.remove_all(StatePaths(root.parent))


def why_ended(folder: Path) -> str | None:
    for name in (folder.name, folder.name[:_OLDEST_NAME_LENGTH]):
        with contextlib.suppress(OSError):
            return (folder.parent / ENDED / name).read_text(errors="replace") or None
    return None
