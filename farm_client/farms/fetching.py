"""Brings the files that envs have written to `fetch_to`. They come by way of the daemon, so no step waits.

This file says when, and fetched_files.py how. One thread fetches from workers that have ended.
"""

import atexit
import contextlib
import logging
import threading
import time
import warnings
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

from farm_client.core.lease import Lease
from farm_client.core.states import State
from farm_client.farms.fetched_files import Lineage, Source
from farm_client.protocol.errors import FarmError, FarmUnavailable
from farm_client.support.parallel import BackgroundLoop, in_parallel

log = logging.getLogger("farm_client")

_LOOK_SECONDS, _REST_SECONDS = 0.25, 5.0
_CLOSING_SECONDS = 15.0  # for a daemon that is down, and for a worker to exit once it has closed its envs
_AT_ONCE = 8  # leases, each with a few copies of one read in memory


class _Fetcher:
    """For one lease. It must not refer to that, or the lease of a dropped env would never be freed."""

    def __init__(self, lease: Lease) -> None:
        first, suffix = lease.first or 0, f"-{lease.workers[0][2]}" * lease.is_copy
        self._folders = [
            Path(lease.options.fetch_to or "", f"{first + i}{suffix}") for i in range(lease.size)
        ]
        self._lock = threading.Lock()
        self._sources: dict[str, Source] = {}  # by worker, the oldest first
        self._lineage: Lineage = {}
        self._rest_until: dict[Source, float] = {}

    def fetch(self, lease: Lease) -> None:
        """Raises the first error, once it has brought all that it can."""
        closed, errors = lease.state is State.CLOSED, []
        with self._lock:
            for source in self._update(lease):
                in_use = _is_in_use(lease, source)
                needed = any(stream.farm is source.farm for stream in lease.streams)
                patience = min(lease.options.acquire_timeout, _CLOSING_SECONDS if closed else float("inf"))
                if since := source.farm.down_since:  # or each worker of a lost box would wait in turn
                    patience = max(since + patience - time.monotonic(), 0)
                try:
                    # One that is on its way out may still be writing.
                    wait = _CLOSING_SECONDS * (closed or not in_use)
                    if source.fetch(patience * needed, wait) != "live" and (closed or not in_use):
                        self._sources.pop(source.worker, None)
                except FarmError as error:
                    if needed or closed or not isinstance(error, FarmUnavailable):
                        errors.append(error)
        if errors:
            errors[0].add_remark(f"Not all files of {lease.where()} have been fetched. Call fetch() again.")
            raise errors[0]

    def fetch_from_ended(self, lease: Lease) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            for source in self._update(lease):
                in_use = _is_in_use(lease, source)
                if in_use and lease.state is not State.REBUILDING:
                    continue
                if time.monotonic() > self._rest_until.get(source, 0):
                    self._try(source, in_use)
        finally:
            self._lock.release()

    def _try(self, source: Source, in_use: bool) -> None:
        try:
            state = source.fetch(0, 0, if_ended=True)
            if state == "ended" or (state == "absent" and not in_use):
                del self._sources[source.worker]
        except FarmUnavailable:
            self._rest_until[source] = time.monotonic() + _REST_SECONDS
        except FarmError as error:  # `fetch` and `close` try again
            self._rest_until[source] = float("inf")
            log.warning("Not all files of worker %s have been fetched. %s", source.worker, error)

    def _update(self, lease: Lease) -> list[Source]:
        while lease.unfetched:
            farm, grant, repeats = lease.unfetched[0]
            self._lineage = self._lineage if repeats else {}
            self._sources.setdefault(grant.worker, Source(farm, grant, self._folders, self._lineage))
            lease.unfetched.popleft()
        return list(self._sources.values())


def _is_in_use(lease: Lease, source: Source) -> bool:
    return any(stream.grant.worker == source.worker for stream in lease.streams)


_fetchers: weakref.WeakKeyDictionary[Lease, _Fetcher] = weakref.WeakKeyDictionary()


def follow(leases: Iterable[Lease]) -> None:
    with _loop.lock:
        for lease in leases:
            if lease.options.fetch_to and lease not in _fetchers:
                _fetchers[lease] = _Fetcher(lease)
        _loop.start()


def fetch(leases: Sequence[Lease]) -> None:
    """It also works after `close`, for as long as the farm keeps the files."""
    if leases and not leases[0].options.fetch_to:
        raise ValueError(
            "This env was made without fetch_to, so its files stay on the farm. Give it a folder."
        )
    if errors := _fetch_each(leases):
        raise errors[0]


def finish(leases: Sequence[Lease]) -> None:
    """For `close`, which never raises."""
    for error in _fetch_each([lease for lease in leases if lease.options.fetch_to]):
        with contextlib.suppress(Warning):
            warnings.warn(str(error), stacklevel=4)


def _fetch_each(leases: Sequence[Lease]) -> list[Exception]:
    follow(leases)
    groups = (leases[at : at + _AT_ONCE] for at in range(0, len(leases), _AT_ONCE))
    outcomes = [one for group in groups for one in in_parallel(lambda x: _fetchers[x].fetch(x), group)]
    return [one for one in outcomes if one]


def _open_ones() -> list[Lease]:
    with _loop.lock:
        return [lease for lease in _fetchers if lease.state is not State.CLOSED]


def _fetch_from_ended(leases: list[Lease]) -> float:
    while leases:
        _fetchers[leases[-1]].fetch_from_ended(leases.pop())
    return _LOOK_SECONDS


_loop: BackgroundLoop[Lease] = BackgroundLoop("farm-fetch", _open_ones, _fetch_from_ended, _fetchers.clear)
atexit.register(lambda: finish(_open_ones()))
