"""Follows the simulator's files, programs and servers, which a copy or a replay would change a second time.

The worker's own watch cannot see into a guest. This one knows less, and so refuses more.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import io
import os
import sys
import tempfile
from typing import Any, Callable

from . import places

_MOST_PLACES = 1000
_LOCAL = (*places.LOCAL_HOSTS, "/", "\0")


class Refused(Exception):
    pass


class Watch:
    def __init__(self) -> None:
        self._is_copy = self._is_replaying = self._is_on = False
        self._env: Any = None  # once it is built
        self._refusal = ""  # the act, since the env may catch the error
        self._given, self._own = b"", ""
        self._read: set[str] = set()
        self._appended: set[str] = set()  # logs, until they are read back
        self._kept: set[str] = set()
        self._renewed: set[str] = set()  # files begun anew, and what a constructor or a reset has called
        self._editable: set[str] = set()  # files that it can edit with nothing more to see
        self._servers: set[str] = set()
        self._run = ""  # the first program that may have written to a fixed place
        os.register_at_fork(after_in_child=self.end)  # a forked helper is never told that a replay is over
        if not hasattr(sys, "addaudithook"):
            _imitate_audit_events(self._hook)  # now, before the simulator imports those functions

    def begin(self, arguments: str) -> None:
        """Once the simulator is imported."""
        self._given = os.fsencode(f"{arguments} {os.getcwd()}")
        self._own, self._is_on = os.path.join(os.path.realpath(tempfile.gettempdir()), ""), True
        if hasattr(sys, "addaudithook"):
            sys.addaudithook(self._hook)

    def built(self, env: Any) -> None:
        self._env = env

    def guard(self, is_copy: bool, is_replaying: bool) -> None:
        self._is_copy, self._is_replaying = is_copy, is_replaying

    def end(self) -> None:
        self._is_on = False

    def take_refusal(self) -> str:
        refusal, self._refusal = self._refusal, ""
        return refusal

    def acts(self) -> tuple[str, list[str]]:
        """What it does at a fixed place, if anything, and the servers that it has called."""
        files = (f"writes to {path}" for path in sorted(self._kept) if os.path.isfile(path))
        return next(files, self._run), sorted(self._servers)

    def before_step(self) -> None:
        if self._is_replaying:
            for path in self._editable - self._renewed:
                self._refuse(f"edits {path}")

    def _hook(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._is_on:
            return
        if event == "open":
            self._open(args[0], args[2])
        elif event == "os.rename":
            self._open(args[1], os.O_WRONLY | os.O_TRUNC)
        elif event == "os.remove" and self._fixed(args[0]) not in self._read:
            _add(self._renewed, self._fixed(args[0]))
        elif event == "sqlite3.connect" and args[0] not in ("", ":memory:"):
            self._open(args[0], os.O_RDWR)
        elif event == "socket.connect":
            self._connect(places.name_of_server(args[1]))
        elif event == "subprocess.Popen":
            self._start(args[1] if isinstance(args[1], (list, tuple)) else [args[1]], args[2])
        elif event == "os.system":
            self._start(args, None)

    def _fixed(self, name: Any) -> str:
        """Its real path, unless a new env would have another."""
        if not isinstance(name, (str, bytes, os.PathLike)):
            return ""
        path = os.path.realpath(os.fsdecode(name))
        is_unique = any(places.is_unique(one, self._given) for one in path.split(os.sep)[-2:])
        is_own = is_unique or f"{path}/".startswith(self._own) or places.is_of_slot(path, self._given)
        return "" if is_own or places.is_system(path) else path

    def _open(self, name: Any, flags: int) -> None:
        path, mode = self._fixed(name), flags & os.O_ACCMODE
        if not path or os.path.isdir(path) or places.is_housekeeping(path):
            return
        exists, clears = os.path.exists(path), flags & os.O_TRUNC
        if mode == os.O_RDONLY and path not in self._appended:
            _add(self._read, path if exists else "")
            return
        if not exists or (clears and path not in self._read):
            _add(self._renewed, path)
        if mode == os.O_WRONLY and flags & os.O_APPEND and path not in self._read:
            _add(self._appended, path)
            return
        if self._is_copy or (self._is_replaying and path not in self._renewed):
            self._refuse(f"edits {path}")
        _add(self._kept, path)
        if mode == os.O_RDWR:
            _add(self._editable, path)

    def _connect(self, name: str) -> None:
        if not places.is_housekeeping():
            may_be_own_helper = name.startswith(_LOCAL) and places.has_children()
            if not may_be_own_helper:
                self._call(name, f"connects to {name}")
            _add(self._servers, name)

    def _start(self, arguments: Any, folder: Any) -> None:
        """A constructor may start a helper, or compile what it needs."""
        command = " ".join(map(os.fsdecode, arguments))
        where = self._fixed(folder or os.curdir)
        if self._env is None or not where or self._own in f"{command}/" or places.is_housekeeping():
            return
        act, given = f"runs `{command[:200]}` in {where}", command.split()[1:]
        if self._is_copy or folder or any(("/" in one or ">" in one) and one[-3:] != ".py" for one in given):
            self._call("a program", act)
        self._run = self._run or act

    def _call(self, place: str, act: str) -> None:
        """A reset that acts there is taken to clear it."""
        if places.is_in_reset():
            _add(self._renewed, place)
        if self._is_copy or (self._is_replaying and place not in self._renewed):
            self._refuse(act)

    def _refuse(self, act: str) -> None:
        if self._env is not None and getattr(self._env, "farm_replayable", None) is not True:
            self._refusal = self._refusal or act
            raise Refused(act)


def _add(found: set[str], place: str) -> None:
    if place and place not in found:
        if len(found) >= _MOST_PLACES:
            found.pop()
        found.add(place)


def _imitate_audit_events(hook: Callable[[str, tuple[Any, ...]], None]) -> None:
    """For Python 3.7, which has none."""

    def report(owner: Any, name: str, event: str, facts: Callable[..., tuple[Any, ...]]) -> None:
        original = getattr(owner, name)

        def reported(*args: Any, **kwargs: Any) -> Any:
            hook(event, facts(*args, **kwargs))
            return original(*args, **kwargs)

        is_method = hasattr(original, "__get__")  # a built-in function is not bound when a class holds it
        stand_in = functools.update_wrapper(reported if is_method else functools.partial(reported), original)
        setattr(owner, name, stand_in)

    def opened(file: Any, mode: str = "r", *_: Any, **__: Any) -> tuple[Any, ...]:
        access = os.O_RDWR if "+" in mode else os.O_RDONLY if "r" in mode else os.O_WRONLY
        return file, mode, access | os.O_TRUNC * ("w" in mode) | os.O_APPEND * ("a" in mode)

    def started(_: Any, args: Any, *__: Any, cwd: Any = None, **___: Any) -> tuple[Any, ...]:
        return None, args, cwd

    module = importlib.import_module
    for owner in (builtins, io):
        report(owner, "open", "open", opened)
    report(os, "open", "open", lambda path, flags, *_, **__: (path, None, flags))
    for owner in (os, module("pathlib")._NormalAccessor):
        for name in ("rename", "replace"):
            report(owner, name, "os.rename", lambda src, dst, **_: (src, dst))
        report(owner, "unlink", "os.remove", lambda path, **_: (path,))
    report(os, "remove", "os.remove", lambda path, **_: (path,))
    report(os, "system", "os.system", lambda command: (command,))
    report(module("subprocess").Popen, "__init__", "subprocess.Popen", started)
    for name in ("connect", "connect_ex"):
        report(module("socket").socket, name, "socket.connect", lambda *args: args)
    with contextlib.suppress(ImportError):
        for owner in (module("sqlite3"), module("sqlite3.dbapi2")):
            report(owner, "connect", "sqlite3.connect", lambda database, *_, **__: (database,))
