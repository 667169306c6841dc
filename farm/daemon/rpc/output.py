"""Reads one lease's part of a worker's log, from where the last read ended."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from farm.daemon.processes.process import LEASE_END, Process
from farm.daemon.state_dir import WORKER_NAME
from farm.worker.process import files, status_block
from farm_client.protocol.messages import Output

# A worker, a lease's short id, and an offset in all that the worker has printed.
Cursor = tuple[str, str, int]

_REPLY_BYTES = 2 << 20  # of all the workers together. As JSON, a byte may become six
_FLUSH_SECONDS, _POLL_SECONDS = 1.0, 0.05


def read(root: Path, alive: Mapping[str, Process], cursors: Sequence[Cursor], wait: float) -> list[Output]:
    """Waits up to `wait` seconds for a whole line. With 0, gives all that was printed before this call."""
    if not wait:
        _flush([process for worker, _, _ in cursors if (process := alive.get(worker))])
    deadline, most = time.monotonic() + wait, _REPLY_BYTES // max(len(cursors), 1)
    while True:
        outputs = [_read(root, alive.get(one[0]), one, most, whole_lines=bool(wait)) for one in cursors]
        if time.monotonic() >= deadline or any(one.text or one.ended for one in outputs):
            return outputs
        time.sleep(_POLL_SECONDS)


def _flush(processes: list[Process]) -> None:
    """Has each keeper copy what is still in its pipe."""
    started = [one for one in processes if one.status.keeper]
    waiting = [(one, one.status.flushes) for one in started]
    for process, _ in waiting:
        process.order(files.FLUSH)
    deadline = time.monotonic() + _FLUSH_SECONDS
    while time.monotonic() < deadline and any(
        not one.closed and one.status.flushes == before for one, before in waiting
    ):
        time.sleep(0.001)


def _read(root: Path, process: Process | None, cursor: Cursor, most: int, *, whole_lines: bool) -> Output:
    worker, lease, offset = cursor
    if not WORKER_NAME.fullmatch(worker) or not (root / worker).is_dir():
        return Output("", offset, True)
    status = process.status if process else status_block.open_block(str(root / worker))
    while True:
        start, data = status.log_start, b""
        with contextlib.suppress(OSError), open(root / worker / files.LOG, "rb") as file:
            file.seek(max(offset - start, 0))
            data = file.read()
        end = max(offset, start) + len(data)
        if offset < start:
            with contextlib.suppress(OSError):
                data = (root / worker / files.OLD_LOG).read_bytes()[offset - start :] + data
        if start == status.log_start:  # or else the keeper has begun a new file meanwhile
            break
    data, ended, _ = data.partition(files.lease_end(lease))
    data = LEASE_END.split(data)[-1]
    if whole_lines and process and not ended and len(data) < most:
        unfinished = len(data) - data.rfind(b"\n") - 1
        data, end = data[: len(data) - unfinished], end - unfinished
    return Output(data[-most:].decode(errors="replace"), end, bool(ended) or not process)
