"""Checks that a process can be forked. A copy would share, or lack, any state that lies outside it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import io
import os
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from farm.worker.guest import places
from farm.worker.process import command_line, proc, status_block
from farm.worker.process.state_paths import StatePaths

DELETED = " (deleted)"  # ends the path of a file that has been removed
_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom")
# These hold nothing while they sleep: pygame's timer, and the one that gives back pyarrow's freed memory.
_IDLE_THREADS = (b"SDLTimer", b"jemalloc_bg_thd")
_UEVENTS = "15"  # NETLINK_KOBJECT_UEVENT
_THREAD_EXIT_SECONDS = 0.05  # /proc still lists a thread for a moment after it has been joined
_STARVED_SECONDS = 1.0  # and on a busy box for as long as it waits for a core
_libc_fork = ctypes.PyDLL(None, use_errno=True).fork
_output: tuple[int, ...] = ()  # the inode and device of the log


class Unforkable(Exception):
    """Its text says what the process has, such as "a child process"."""


class Descriptors(NamedTuple):
    """Those that a copy must have of its own."""

    outputs: list[int]  # of the log
    offsets: dict[int, int]  # of files and folders that are being read
    logs: list[str]  # the paths of files that are being written, which the copies share
    inside: list[int]  # those that lead into the env's temporary folder

    def reopen(self) -> None:
        """A forked child shares each file's offset with its parent, until it has opened the file anew."""
        for fd, offset in self.offsets.items():
            own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            os.lseek(own, offset, os.SEEK_SET)
            put(own, fd)


def put(new: int, fd: int) -> None:
    """Moves the descriptor `new` to the place of `fd`."""
    os.dup2(new, fd, os.get_inheritable(fd))
    os.close(new)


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


def inspect(
    own_descriptors: Collection[int],
    state: StatePaths,
    *,
    trusted: bool = False,
    is_copied: Callable[[str], bool] = lambda path: False,
) -> Descriptors:
    """Unless `trusted`, raises `Unforkable` for outside state beyond `own_descriptors` and status blocks."""
    ours = os.path.realpath(state.workers) + os.sep
    if not trusted:
        if places.has_children():
            raise Unforkable("a child process")
        _check_detached()
        _quiet_tqdm()
        _check_mappings(ours, is_copied)
    found = Descriptors([], {}, [], [])
    for fd, path in _descriptors(own_descriptors):
        if is_copied(path) and not stat.S_ISFIFO(os.fstat(fd).st_mode):
            found.inside.append(fd)
        elif not path.startswith(ours):
            with contextlib.suppress(*[Unforkable] * trusted):
                _sort_descriptor(fd, path, found)
    if not trusted:
        _check_threads()
    return found


def has_socket(own_descriptors: Collection[int]) -> bool:
    return any(path.startswith("socket:") for _, path in _descriptors(own_descriptors))


def editable_files() -> set[tuple[int, str]]:
    """The descriptor and path of each that is open for both reading and writing."""
    files = ((fd, path) for fd, path in _descriptors(()) if os.path.isfile(path))
    return {(fd, path) for fd, path in files if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_RDWR}


def logs() -> list[tuple[int, str]]:
    """The descriptor and path of each file that is open only for writing."""
    found = []
    for fd, path in _descriptors(()):
        with contextlib.suppress(OSError):  # another thread has closed it
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_WRONLY and stat.S_ISREG(os.fstat(fd).st_mode):
                found.append((fd, path))
    return found


def flush_files() -> None:
    """What stayed in a buffer would be written once by each copy, or by none."""
    # Finding the objects takes milliseconds, and every worker has its status block open.
    if logs() or any(os.path.basename(path) != status_block.FILE for _, path in editable_files()):
        for file in 2 * open_files():  # twice, since one may write to another
            with contextlib.suppress(Exception):
                if file.writable():
                    file.flush()
        ctypes.CDLL(None).fflush(None)


def open_files() -> list[io.IOBase]:
    """None of the template's."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    return [one for one in objects if type(one) in kinds]


def _descriptors(own: Collection[int]) -> Iterator[tuple[int, str]]:
    for fd in sorted(set(map(int, os.listdir("/proc/self/fd"))) - set(own)):
        try:
            path = os.readlink(f"/proc/self/fd/{fd}")
        except FileNotFoundError:  # the listing's own
            continue
        if not _hears_of_devices(path):
            yield fd, path


def _hears_of_devices(path: str) -> bool:
    """pygame has such a socket, on which the kernel would announce a new keyboard."""
    rows = proc.read("self/net/netlink").decode().splitlines() if path.startswith("socket:") else ()
    return any(row[1] == _UEVENTS and path == f"socket:[{row[-1]}]" for row in map(str.split, rows))


def _quiet_tqdm() -> None:
    """Its thread only refreshes slow bars, and its next bar starts another. Its lock is for children."""
    if not (module := sys.modules.get("tqdm.std")):
        return
    for thread in threading.enumerate():
        if isinstance(thread, module.TMonitor):
            thread.exit()
    shared, module.TqdmDefaultWriteLock.mp_lock = getattr(module.TqdmDefaultWriteLock, "mp_lock", None), None
    kinds = [module.tqdm]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if shared in (locks := getattr(vars(kind).get("_lock"), "locks", [])):
            locks.remove(shared)


def detached() -> list[int]:
    """A server that the env has put in the background is no longer its child, but its keeper's."""
    if command_line.role_of(keeper := os.getppid()) != command_line.KEEPER:
        return []
    return [
        one for one in proc.children(keeper) if not (one == os.getpid() or command_line.outlives_worker(one))
    ]


def _check_detached() -> None:
    for pid in detached():
        with contextlib.suppress(OSError):
            if words := proc.arguments(pid):
                raise Unforkable(f"a process in the background ({words[0]})")


def _check_mappings(ours: str, is_copied: Callable[[str], bool]) -> None:
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if b"w-s " in line or b"wxs " in line:
                path = os.fsdecode(b"".join(line.split(None, 5)[5:]).strip())
                if not (path.startswith(ours) or (is_copied(path) and not path.endswith(DELETED))):
                    raise Unforkable(f"shared memory that it can write to ({path})")


def _check_threads() -> None:
    if not _busy_threads():
        return
    # A library that is made for forking, such as OpenBLAS, ends its threads when a fork comes.
    if not (pid := fork_bare()):
        os._exit(0)
    os.waitpid(pid, 0)
    began = time.monotonic()
    while busy := _busy_threads():
        asleep = any(proc.stat(f"self/task/{tid}")[:1] == [b"S"] for tid in busy)
        if time.monotonic() > began + (_THREAD_EXIT_SECONDS if asleep else _STARVED_SECONDS):
            # Python's own list keeps a compiled library's thread after its end, so it only gives names.
            names = {str(one.native_id): one.name for one in threading.enumerate()}
            tid = busy[0]
            native = f"{os.fsdecode(proc.name(f'self/task/{tid}'))}, which a compiled library has started"
            raise Unforkable(f"another thread ({names.get(tid, native)})")
        time.sleep(0.001)


def _busy_threads() -> list[str]:
    def is_idle(task: str) -> bool:
        return proc.name(task) in _IDLE_THREADS and proc.stat(task)[:1] == [b"S"]

    others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
    return sorted(tid for tid in others if not is_idle(f"self/task/{tid}"))


def _is_locked(fd: int) -> bool:
    return b"\nlock:" in proc.read(f"self/fdinfo/{fd}")


def _sort_descriptor(fd: int, path: str, found: Descriptors) -> None:
    facts = os.fstat(fd)
    if facts[1:3] == _output:
        found.outputs.append(fd)
    elif stat.S_ISREG(facts.st_mode):
        mode = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        if _is_locked(fd):
            raise Unforkable(f"a lock on the file {path}")
        if mode == os.O_RDWR:
            raise Unforkable(f"a file that is open for both reading and writing ({path})")
        if mode == os.O_RDONLY:
            found.offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
        else:  # it stays shared, so no copy overwrites another's part
            found.logs.append(path)
    elif stat.S_ISDIR(facts.st_mode):
        if not (_is_locked(fd) or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH):  # an upload's folder is locked
            found.offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    elif path not in _STATELESS_DEVICES:
        kind = (
            "socket" if stat.S_ISSOCK(facts.st_mode) else "pipe" if stat.S_ISFIFO(facts.st_mode) else "device"
        )
        raise Unforkable(f"an open {kind} ({path})")
