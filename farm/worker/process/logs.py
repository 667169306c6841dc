"""Keeps an env's logs whole on a new worker: the constructor erases no line, and a replay repeats none."""

from __future__ import annotations

import builtins
import contextlib
import io
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from farm.worker.process import forkable

_MOST_KEPT = 64 << 20  # bytes of a log that wait in memory


class Logs:
    def __init__(self, is_logged_already: Callable[[str], bool]) -> None:
        """That tells whether a file has all that an earlier worker wrote to it."""
        self._is_logged_already = is_logged_already
        self._keeps, self._is_muted = False, False
        self._earlier: dict[str, bytes] = {}  # what the constructor has erased, by path
        self._stand_ins: dict[str, tuple[int, int]] = {}  # by path: a file in memory, and the real one

    def begin(self, *, keep: bool) -> None:
        """Before the constructors."""
        self._keeps, self._earlier = keep, {}

    def before_truncating(self, path: str) -> None:
        """Whether it is a log shows only later. A binary file cannot be continued, so it is none."""
        if self._keeps and path not in self._earlier and os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if (start := file.read(1024)) and b"\0" not in start:
                    if os.path.getsize(path) > _MOST_KEPT:
                        os.rename(path, _beside(path))
                    else:
                        self._earlier[path] = start + file.read()

    def put_back(self) -> list[str]:
        """After the constructors. A file that they have left open is a log. Returns those."""
        held = {path: fd for fd, path in forkable.logs()} if self._earlier else {}
        if held:
            forkable.flush_files()
        continued = []
        for path, earlier in [*self._earlier.items()]:
            del self._earlier[path]
            with contextlib.suppress(OSError):
                file = Path(f"/proc/self/root{path}")  # by this name the watch does not take it for the env's
                header, fd = file.read_bytes(), held.get(os.path.realpath(path))
                if fd is not None:
                    file.write_bytes(earlier if earlier.startswith(header) else earlier + header)
                    os.lseek(fd, 0, os.SEEK_END)
                    continued.append(path)
                elif earlier != header:
                    self._earlier[path] = earlier
        return continued

    def before_reopening(self, path: str, *, appends: bool) -> None:
        """One that is appended to may be a log after all, or state. So the earlier lines go beside it."""
        if (earlier := self._earlier.pop(path, None)) and appends:
            with contextlib.suppress(OSError):
                Path(_beside(path)).write_bytes(earlier)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """For a replay. Buffers are not flushed, so the lines that the crash lost in them are written now."""
        for fd, path in forkable.logs():
            if self._is_logged_already(path):
                forkable.put(self._stand_in(path, os.dup(fd)), fd)
        plain, self._is_muted = io.open, True

        def open_muted(file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
            if self._is_muted and "a" in mode and "+" not in mode and len(rest) < 6:
                options["opener"] = options.get("opener") or self._open
            return plain(file, mode, *rest, **options)

        before = builtins.open
        vars(io)["open"] = vars(builtins)["open"] = open_muted
        try:
            yield
        finally:
            vars(io)["open"], vars(builtins)["open"], self._is_muted = plain, before, False
            self.unmute()

    def _open(self, name: Any, flags: int) -> int:
        fd, path = os.open(name, flags, 0o666), os.path.abspath(os.fsdecode(name))
        return self._stand_in(path, fd) if self._is_logged_already(path) and os.path.isfile(path) else fd

    def _stand_in(self, path: str, real: int) -> int:
        """It takes over `real`."""
        if path in self._stand_ins:
            os.close(real)
        else:
            self._stand_ins[path] = os.memfd_create("muted"), real
            os.ftruncate(self._stand_ins[path][0], os.fstat(real).st_size)  # for an env that asks for it
        own = os.open(f"/proc/self/fd/{self._stand_ins[path][0]}", os.O_WRONLY)
        os.lseek(own, 0, os.SEEK_END)
        return own

    def unmute(self) -> None:
        reals = {os.fstat(stand_in)[1:3]: real for stand_in, real in self._stand_ins.values()}
        for fd, _ in forkable.logs() if reals else ():
            if (real := reals.get(os.fstat(fd)[1:3])) is not None:
                forkable.put(os.dup(real), fd)
        for fd in itertools.chain(*self._stand_ins.values()):
            os.close(fd)
        self._stand_ins.clear()


def _beside(path: str) -> str:
    return next(name for number in itertools.count(1) if not os.path.lexists(name := f"{path}.{number}"))
