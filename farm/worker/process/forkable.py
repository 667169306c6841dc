"""Checks that a process can be forked. A copy would share, or lack, any state that lies outside it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import stat
import threading
import time
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from farm.worker.process import command_line, proc

_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
_THREAD_EXIT_SECONDS = 0.05  # /proc still lists a thread for a moment after it has been joined
_libc_fork = ctypes.PyDLL(None, use_errno=True).fork
_output: tuple[int, ...] = ()  # the inode and device of the log


class Unforkable(Exception):
    """Its text says what the process has, such as "a child process"."""


class Descriptors(NamedTuple):
    """Those that a copy must have of its own."""

    outputs: list[int]  # of the log
    offsets: dict[int, int]  # of files that are being read

    def reopen(self) -> None:
        """A forked child shares each file's offset with its parent, until it has opened the file anew."""
        for fd, offset in self.offsets.items():
            own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, fd, os.get_inheritable(fd))
            os.close(own)


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about threads, which `inspect` has seen to
        return os.fork()


def fork_bare() -> int:
    """For a child that will run none of the env's code. It skips the hooks of Python and its libraries,
    which take longer than the fork, and copy hundreds of pages. Only for a process with one thread."""
    if (pid := int(_libc_fork())) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


def note_output() -> None:
    """Stderr is the log now. Later the env may have copied that descriptor, or replaced it."""
    global _output
    _output = os.fstat(2)[1:3]


def inspect(own_descriptors: Collection[int], state_dir: Path) -> Descriptors:
    """Raises `Unforkable` if there is outside state other than `own_descriptors` and status blocks."""
    ours = os.path.realpath(state_dir / "workers") + os.sep
    _check_children()
    _check_detached()
    _check_mappings(ours)
    found = Descriptors([], {})
    for fd in sorted(set(map(int, os.listdir("/proc/self/fd"))) - set(own_descriptors)):
        with contextlib.suppress(FileNotFoundError):  # the listing's own descriptor
            if not (path := os.readlink(f"/proc/self/fd/{fd}")).startswith(ours):
                _sort_descriptor(fd, path, found)
    _check_threads()
    return found


def _check_children() -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        raise Unforkable("a child process")


def _check_detached() -> None:
    """A server that the env has put in the background is no longer its child, but its keeper's."""
    if command_line.role_of(keeper := os.getppid()) != command_line.KEEPER:
        return
    for pid in proc.children(keeper):
        if pid != os.getpid() and not command_line.outlives_worker(pid):
            with contextlib.suppress(OSError):
                if words := proc.arguments(pid):
                    raise Unforkable(f"a process in the background ({words[0]})")


def _check_mappings(ours: str) -> None:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if b"w-s " in line or b"wxs " in line:
                path = os.fsdecode(b"".join(line.split(None, 5)[5:]).strip())
                if not path.startswith(ours):
                    raise Unforkable(f"shared memory that it can write to ({path})")


def _check_threads() -> None:
    if names := [one.name for one in threading.enumerate() if one is not threading.current_thread()]:
        raise Unforkable(f"another thread ({', '.join(names)})")
    if len(os.listdir("/proc/self/task")) > 1:
        # A library that is made for forking, such as OpenBLAS, ends its threads when a fork comes.
        if not (pid := fork_bare()):
            os._exit(0)
        os.waitpid(pid, 0)
        give_up = time.monotonic() + _THREAD_EXIT_SECONDS
        while len(os.listdir("/proc/self/task")) > 1:
            if time.monotonic() > give_up:
                raise Unforkable("another thread, which a compiled library has started")
            time.sleep(0.001)


def _sort_descriptor(fd: int, path: str, found: Descriptors) -> None:
    facts = os.fstat(fd)
    if facts[1:3] == _output:
        found.outputs.append(fd)
    elif stat.S_ISREG(facts.st_mode):
        mode = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        with open(f"/proc/self/fdinfo/{fd}", "rb") as info:
            if b"\nlock:" in info.read():
                raise Unforkable(f"a lock on the file {path}")
        if mode == os.O_RDWR:
            raise Unforkable(f"a file that is open for both reading and writing ({path})")
        if mode == os.O_RDONLY:  # a file that is only written is shared, so no copy overwrites another's part
            found.offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    elif not stat.S_ISDIR(facts.st_mode) and path not in _STATELESS_DEVICES:
        kind = (
            "socket" if stat.S_ISSOCK(facts.st_mode) else "pipe" if stat.S_ISFIFO(facts.st_mode) else "device"
        )
        raise Unforkable(f"an open {kind} ({path})")
