"""Shows this process, and the programs that it starts, one folder in the place of another."""

from __future__ import annotations

import contextlib
import ctypes
import os
from pathlib import Path

from farm.worker.process import forkable

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE, _DETACH = 1 << 12, 1 << 14, 1 << 19, 2
_CAPABILITIES_V3, _SYS_ADMIN = 0x20080522, 1 << 21
_libc = ctypes.CDLL(None, use_errno=True)


def bind(source: str, target: str) -> None:
    """In a new mount namespace. It replaces what an earlier call has put there. Raises OSError."""
    # User namespaces nest only 32 deep, so a copy of a copy stays in the one that it has.
    if _capabilities()[0] & _SYS_ADMIN:
        _check(_libc.unshare(_NEW_MOUNTS))
    else:
        _enter_user_namespace()
    _check(_libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _SLAVE), None))
    _libc.umount2(os.fsencode(target), _DETACH)
    _check(_libc.mount(os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(_BIND), None))


def why_refused(folder: str) -> str | None:
    """Tries `bind` in a child. Only for a process with one thread."""
    answer, into = os.pipe()  # and not the exit status, which the env's handler of SIGCHLD may take
    with open(answer) as reader, open(into, "w") as writer:
        if not (pid := forkable.fork_bare()):
            try:
                bind(folder, folder)
            except OSError as error:
                print(error.strerror, end="", file=writer, flush=True)
            finally:
                os._exit(0)
        writer.close()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, 0)
        return reader.read() or None


def _enter_user_namespace() -> None:
    """With mounts of its own. Of the rights that this gives, it keeps only the one to mount.

    With the others a copy could write to a read-only file, where its original fails.
    """
    user, group, rights = os.geteuid(), os.getegid(), _capabilities()
    _check(_libc.unshare(_NEW_USERS | _NEW_MOUNTS))
    maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    rights[0] = rights[1] = rights[0] | _SYS_ADMIN
    _check(_libc.capset((ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), rights))


def _capabilities() -> ctypes.Array[ctypes.c_uint32]:
    """The effective, permitted and inheritable ones, and then the upper halves of those."""
    rights = (ctypes.c_uint32 * 6)()
    _check(_libc.capget((ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), rights))
    return rights


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
