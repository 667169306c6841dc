"""The daemon's log: one line for each event, as text or JSON."""

from __future__ import annotations

import contextlib
import json
import logging
import logging.handlers
import re
import select
import sys
import warnings
from datetime import datetime, timezone
from typing import Any

_log = logging.getLogger("farm")
_log.addHandler(logging.NullHandler())
_held = logging.handlers.MemoryHandler(capacity=1)  # it passes each event on at once, given a target
_BARE = re.compile(r"[\w./:<>@-]+", re.ASCII)


def event(name: str, level: int = logging.INFO, /, **fields: Any) -> None:
    _log.log(
        level, name, extra={"fields": {key: value for key, value in fields.items() if value is not None}}
    )


def warning(name: str, /, **fields: Any) -> None:
    event(name, logging.WARNING, **fields)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        level, fields = record.levelname.lower(), getattr(record, "fields", {})
        if self._as_json:
            return json.dumps({"time": time, "level": level, "event": record.msg, **fields}, default=str)
        # JSON's quoting keeps a client's text on its line and free of escape codes.
        pairs = (f"{k}={v if _BARE.fullmatch(str(v)) else json.dumps(str(v))}" for k, v in fields.items())
        return " ".join((time, level, str(record.msg), *pairs))


class _Stderr(logging.Handler):
    """Drops events while stderr is full: a reader who stalls must not stall the daemon."""

    def __init__(self) -> None:
        super().__init__()
        self._stalled = False

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stalled = not select.select([], [sys.stderr], [], 0 if self._stalled else 0.1)[1]
            if not self._stalled:
                print(self.format(record) + "\n", end="", file=sys.stderr, flush=True)


def hold() -> None:
    """Keeps events until `log_to_stderr`, so that a start that fails prints nothing but its reason."""
    _log.addHandler(_held)
    _log.setLevel(logging.INFO)
    _log.propagate = False
    logging.getLogger("farm_client").addHandler(logging.NullHandler())  # we log each crash ourselves
    # We are the client of each stock proxy's env, so its warnings are ours. Each lease has its own.
    warnings.filterwarnings("always", category=UserWarning, module=r"farm_client\.")
    warnings.showwarning = lambda message, *_, **__: warning("warned", detail=str(message))


def log_to_stderr(log_format: str) -> None:
    handler = _Stderr()
    handler.setFormatter(_Formatter(log_format == "json"))
    _held.setTarget(handler)
    _held.flush()
