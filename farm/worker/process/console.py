"""What an env meets where it expects a person: its prints get its index, and a breakpoint an explanation."""

from __future__ import annotations

import io
import os
import sys
from typing import Any

from farm.worker.process import status_block

_packed_status: status_block.Status | None = None


class _Labelling(io.FileIO):
    """What compiled code prints passes this by, and so has no label."""

    _in_line = False

    def write(self, data: Any, /) -> int:
        index = -1 if _packed_status is None else _packed_status.index
        if index < 0:
            return super().write(data)
        for line in bytes(data).splitlines(keepends=True):
            super().write(line if self._in_line else b"[env %d] %b" % (index, line))
            self._in_line = not line.endswith(b"\n")
        return len(data)


def install() -> None:
    """Before any of the user's modules is imported, since it may keep `sys.stderr`."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Labelling(fd, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
        for fd in (1, 2)
    )
    sys.breakpointhook = _breakpoint


def label_by(status: status_block.Status | None) -> None:
    """With None, as for a worker that has one env, lines get no label."""
    global _packed_status
    _packed_status = status


def _breakpoint(*args: Any, **kwargs: Any) -> Any:
    if os.environ.get("PYTHONBREAKPOINT"):  # 0, or a debugger that needs no terminal
        return sys.__breakpointhook__(*args, **kwargs)
    raise RuntimeError(
        "breakpoint() needs a terminal, and a worker has none. To debug the env, run it in your own "
        'process: farm.local(isolation="thread").'
    )
