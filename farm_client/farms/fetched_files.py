"""Copies one worker's files to the trainer. The farm is not trusted, and nothing of another's is overwritten.

A file that has only grown is continued, also by a worker that a replay or a restore has had write it again.
Any other file whose name is taken gets a number.
"""

from __future__ import annotations

import itertools
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeVar

from farm_client.core.fleet import Farm
from farm_client.protocol import files, limits
from farm_client.protocol.errors import FarmError, LimitExceeded, ProtocolError
from farm_client.protocol.files import Listing, Part
from farm_client.protocol.messages import Grant, parse
from farm_client.protocol.text import printable
from farm_client.transport.procedures import run

T = TypeVar("T")
_CALL_SECONDS, _WAIT_SECONDS = 120.0, 5.0


@dataclass
class _Copy:
    """A file at the trainer."""

    path: Path
    writer: str  # the worker whose file it is a copy of, which alone may replace what it holds
    size: int = 0


Lineage = dict[str, _Copy]  # by the farm's path: the latest copies from workers that continue each other


class Source:
    def __init__(self, farm: Farm, grant: Grant, folders: list[Path], lineage: Lineage) -> None:
        """`folders` has one for each of the worker's envs."""
        self.farm, self.worker, self._lease = farm, grant.worker, grant.lease
        self._folders, self._lineage = {str(index): one for index, one in enumerate(folders)}, lineage
        self._copies: dict[str, _Copy] = {}
        self._stamps: dict[str, tuple[int, int]] = {}  # of the files as they were last fetched
        self._patience = 0.0

    def fetch(self, patience: float, wait: float, *, if_ended: bool = False) -> files.State:
        """`patience` is for a daemon that is down, and `wait` for the worker to end."""
        self._patience, give_up = patience, time.monotonic() + wait
        while True:
            seconds = min(max(give_up - time.monotonic(), 0), _WAIT_SECONDS)
            listing = self._call("list_files", Listing, wait=seconds, if_ended=if_ended)
            if listing.state != "live" or time.monotonic() >= give_up:
                break
        try:
            self._copy(listing)
        except (OSError, ValueError) as error:  # the latter for a name that this system cannot have
            raise FarmError(f"A file could not be written to fetch_to: {printable(str(error))}") from None
        if listing.state == "ended":
            self._call("drop_files", type(None))
        return listing.state

    def _copy(self, listing: Listing) -> None:
        limits.check("The number of files", len(listing.entries), limits.FETCH_FILES, "Write fewer.")
        listed = {path: (size, stamp) for path, size, stamp in listing.entries}
        targets = {path: self._target(path) for path in listed}
        changed = {path: one for path, one in listed.items() if not one[1] or one != self._stamps.get(path)}
        starts = self._starts({path: size for path, (size, _) in changed.items()})
        sizes = {path: changed[path][0] - start for path, start in starts.items()}
        order = sorted(sizes, key=sizes.__getitem__)
        totals = itertools.accumulate(sizes[path] for path in order)
        fitting = [path for path, total in zip(order, totals, strict=True) if total <= limits.FETCH_BYTES]
        unfinished, failure = set(order[len(fitting) :]), None
        parts = (
            part for path in fitting for part in _parts(path, starts[path], sizes[path], files.READ_BYTES)
        )
        for (path, offset, size), data in self._each("read_files", parts, files.READ_BYTES, bytes):
            if len(data or b"") > size:
                raise ProtocolError(f"Farm {self.farm.name} sent more of a file than was asked for.")
            try:
                if data is not None and path not in unfinished:
                    self._write(path, targets[path], offset, data)
            except OSError as error:  # the other files may yet be written
                data, failure = None, error
            if data is None or len(data) < size:
                unfinished.add(path)
        self._stamps |= {path: one for path, one in changed.items() if path not in unfinished}
        if failure:
            raise failure
        if len(fitting) < len(order):
            what = f"The size of the new files, of which {printable(order[-1], 200)} is the largest,"
            remedy = "The smaller ones have come. Fetch more often, or keep such files in TMPDIR."
            limits.check(what, sum(sizes.values()), limits.FETCH_BYTES, remedy)
        if not listing.complete:
            raise LimitExceeded(
                f"A worker has more than {limits.FETCH_FILES:,} files, or their paths are very long, so only "
                "some have come. Remove old ones, or keep them in TMPDIR."
            )

    def _target(self, path: str) -> Path:
        index, *names = files.names_in(path)
        # On Windows a name may hold a separator, a drive or a stream.
        plain = all(PurePath(name).name == name and not (os.name == "nt" and ":" in name) for name in names)
        if not (plain and index in self._folders):
            raise ProtocolError(f"{printable(path, 200)} is not the path of a file in an env's folder.")
        return self._folders[index].joinpath(*names)

    def _starts(self, sizes: dict[str, int]) -> dict[str, int]:
        """For each of these files of which we lack something, where that begins."""
        starts, shared = dict.fromkeys(sizes, 0), {}
        for path, size in sizes.items():
            copy = self._copies.pop(path, None) or self._lineage.get(path)
            if copy and copy.path.is_file() and copy.path.stat().st_size >= copy.size:
                self._copies[path], shared[path] = copy, min(size, copy.size)
        parts = (part for path, size in shared.items() for part in _parts(path, 0, size, files.READ_BYTES))
        differing = {
            path
            for (path, offset, size), checksum in self._each("check_files", parts, files.CHECK_BYTES, int)
            if checksum != _checksum(self._copies[path].path, offset, size)
        }
        for path, size in shared.items():
            if path in differing:
                if self._copies[path].writer != self.worker:
                    del self._copies[path]
            elif size < sizes[path]:
                starts[path] = size
            else:
                del starts[path]
        return starts

    def _write(self, path: str, target: Path, offset: int, data: bytes) -> None:
        if not (copy := self._copies.get(path)):
            folder = self._folders[files.names_in(path)[0]]
            copy = self._copies[path] = self._lineage[path] = _Copy(_claim(target, folder), self.worker)
        copy.size, copy.writer = offset, self.worker
        with open(copy.path, "r+b") as file:
            file.seek(offset)
            file.write(data)
            file.truncate()
        copy.size = offset + len(data)

    def _each(
        self, method: str, parts: Iterable[Part], most: int, kind: type[T]
    ) -> Iterator[tuple[Part, T | None]]:
        """The answer for each part. Small ones share a call."""
        for batch in _batches(parts, most):
            answers = self._call(method, list[kind | None], parts=batch)  # type: ignore[valid-type]
            if len(answers) != len(batch):
                raise ProtocolError(f"Farm {self.farm.name} answered for other files than it was asked for.")
            yield from zip(batch, answers, strict=True)

    def _call(self, method: str, kind: type[T], **arguments: Any) -> T:
        farm, arguments = self.farm, arguments | {"id": self._lease, "worker": self.worker}
        return parse(
            run(farm.retry(self._patience, lambda: farm.ask(method, _CALL_SECONDS, **arguments))), kind
        )


def _parts(path: str, start: int, size: int, most: int) -> Iterator[Part]:
    """An empty file has one too."""
    return ((path, start + at, min(most, size - at)) for at in range(0, size or 1, most))


def _batches(parts: Iterable[Part], most: int) -> Iterator[list[Part]]:
    batch: list[Part] = []
    size = 0
    for part in parts:
        if size + part[2] > most or len(batch) == files.MOST_PARTS:
            yield batch
            batch, size = [], 0
        batch.append(part)
        size += part[2]
    if batch:
        yield batch


def _checksum(path: Path, offset: int, size: int) -> int:
    with open(path, "rb") as file:
        file.seek(offset)
        return zlib.crc32(file.read(size))


def _claim(wanted: Path, folder: Path) -> Path:
    """Makes an empty file: `sim.log`, or else `sim.2.log` and so on. Other envs may be doing the same."""
    if not wanted.parent.resolve().is_relative_to(folder.resolve()):
        raise OSError(f"a link leads from {wanted.parent} out of {folder}")
    wanted.parent.mkdir(parents=True, exist_ok=True)
    path, numbers = wanted, itertools.count(2)
    while True:
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            path = wanted.with_name(f"{wanted.stem}.{next(numbers)}{wanted.suffix}")
