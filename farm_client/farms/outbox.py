"""Tells a farm what it may free once it is back, where it was out of reach. One thread for each farm."""

import contextlib
import os
import threading
import time
from collections import deque
from typing import Any

from farm_client.farms.address import Address
from farm_client.farms.connection import Connection, attempts
from farm_client.protocol.errors import FarmError, FarmUnavailable

_RETRY_SECONDS, _GIVE_UP_SECONDS = 2.0, 3600.0
_unsent: dict[tuple[int, Address], deque[tuple[str, dict[str, Any]]]] = {}
_lock = threading.Lock()


def tell(farm: Connection, method: str, deadline: float, /, **kwargs: Any) -> None:
    """Now if the daemon answers by the deadline, and otherwise later."""
    try:
        farm.insist(method, deadline, **kwargs)
    except FarmUnavailable:
        tell_later(farm, method, **kwargs)


def tell_later(farm: Connection, method: str, /, **kwargs: Any) -> None:
    key = os.getpid(), farm.address  # a forked child lacks its parent's thread
    with _lock, contextlib.suppress(RuntimeError):  # no thread can start while the interpreter shuts down
        is_first = key not in _unsent
        _unsent.setdefault(key, deque()).append((method, kwargs))
        if is_first:
            threading.Thread(target=_keep_trying, args=(key,), name="farm-client", daemon=True).start()


def _keep_trying(key: tuple[int, Address]) -> None:
    farm, calls = Connection(key[1]), _unsent[key]
    for _ in attempts(time.monotonic() + _GIVE_UP_SECONDS, longest_pause=_RETRY_SECONDS):
        while calls:
            try:
                farm.call(calls[0][0], **calls[0][1])
            except FarmUnavailable:
                break
            except FarmError:  # another farm has its address now, or the lease has ended
                pass
            calls.popleft()
        with _lock:
            if not calls:
                del _unsent[key]
                return
    with _lock:
        del _unsent[key]
