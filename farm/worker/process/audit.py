"""The audit hook, which tells the watch on outside state what the envs do to files, programs and servers."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

from farm.worker.guest import places
from farm.worker.process import forkable, helpers
from farm.worker.process.judge import Judge
from farm.worker.process.outside_state import Watch
from farm_client.protocol.errors import CannotSnapshot

_SQLITE_DELETE, _SQLITE_EDITS, _SQLITE_ATTACH, _SQLITE_DENY = 9, (9, 18, 23), 24, 1
_thread = threading.local()


def install(watch: Watch) -> None:
    judge, files, programs = watch.judge, watch.files, watch.programs
    settled, databases = judge.settled, _Databases(watch)
    on_path = functools.partial(_on_path, judge)
    remove, replace, choose, make = map(on_path, (files.remove, files.replace, files.choose, files.make))
    look, touch, change_access = map(on_path, (files.list_folder, files.touch, files.change_access))

    def open_file(name: object, mode: str | None, flags: int) -> None:
        if files.open(_outside(judge, name, follow=True), flags) and type(name) is str:
            settled.add((name, mode, flags))

    def start(words: Sequence[Any], folder: object = None) -> None:
        helpers.OF_PROCESS.expect()
        if judge.envs.replaying and places.is_in_reset():  # it may last, and be given a log for its output
            files.logs.unmute()
        programs.start(words, _path(folder))

    def rename(old: object, new: object, old_at: int, new_at: int) -> None:
        remove(old, old_at)  # first, since a fork is most likely refused this
        replace(new, new_at)

    def chmod(name: Any, mode: int, at: int) -> None:
        with contextlib.suppress(OSError):
            if (os.stat(name).st_mode ^ mode) & 0o7777:
                change_access(name, at)

    handlers: dict[str, Callable[..., object]] = {
        "open": open_file,
        "os.chdir": lambda _: settled.clear(),
        "os.mkdir": lambda path, _, at: make(path, at),
        "os.rename": rename,
        "os.truncate": lambda path, _: replace(path),
        "os.chmod": chmod,
        "os.chown": lambda path, *rest: change_access(path, rest[-1]),
        "os.utime": lambda path, *rest: touch(path, rest[-1]),
        "subprocess.Popen": lambda _, words, folder, __: start(words, folder),
        "os.system": lambda command: start(["sh", "-c", command]),
        "os.posix_spawn": lambda _, words, __: start(words),
        "os.forkpty": lambda: start([]),
        "sqlite3.connect": databases.open,
        "sqlite3.connect/handle": databases.follow,
        **dict.fromkeys(("os.setxattr", "os.removexattr"), lambda path, *_: change_access(path)),
        **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), remove),
        **dict.fromkeys(("os.link", "os.symlink"), lambda _, new, *at: replace(new, at[-1])),
        **dict.fromkeys(("os.listdir", "os.scandir"), lambda path: look("." if path is None else path)),
        **dict.fromkeys(("tempfile.mkdtemp", "tempfile.mkstemp"), choose),
        **dict.fromkeys(("socket.connect", "socket.sendto"), lambda _, address: programs.connect(address)),
    }

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in handlers and not (event == "open" and type(args[0]) is str and args in settled):
            _run(handlers[event], *args)

    sys.addaudithook(hook)


@functools.cache
def follow_probes(watch: Watch) -> None:
    """`os.stat` raises no audit event, so it is wrapped. That matters only once there are forks."""

    def probe(name: object) -> None:
        path = _outside(watch.judge, name)
        if path and watch.files.is_changed_by_fork(path) and (sized := places.asks_for_size()) is not None:
            watch.files.probe(path, sized=sized)

    def wrap(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain, assigned=("__name__", "__qualname__", "__doc__"))
        def stat(path: Any, *, dir_fd: int | None = None, **options: Any) -> Any:
            if dir_fd is None:
                _run(probe, path)
            return plain(path, dir_fd=dir_fd, **options)

        stat.__module__ = "os"  # for pickle
        for supporters in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            supporters.update([stat] * (plain in supporters))
        return stat

    vars(os).update(stat=wrap(os.stat), lstat=wrap(os.lstat))


def _run(handler: Callable[..., object], *args: Any) -> None:
    if not vars(_thread):  # the handlers open files too
        _thread.is_busy = True
        try:
            handler(*args)
        finally:
            del _thread.is_busy


def _on_path(judge: Judge, handler: Callable[[str], None]) -> Callable[..., None]:
    def handle(name: object, at: int | None = None) -> None:
        if at in (None, -1) and (path := _outside(judge, name)) and not places.is_housekeeping(path):
            handler(path)

    return handle


def _outside(judge: Judge, name: object, *, follow: bool = False) -> str | None:
    """None also for what lies in the temporary folder. A link may lead out of that."""
    if (path := _path(name)) and judge.is_inside(path):
        folder, last = (path, "") if follow else os.path.split(path)
        path = _path(os.path.join(os.path.realpath(folder), last))
        return None if path and judge.is_inside(path) else path
    return path


def _path(name: object) -> str | None:
    """None for what can hold no env's state."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    path = os.path.abspath(os.fsdecode(name))
    return None if places.is_system(path) or "/__pycache__" in path else path


class _Databases:
    """SQLite opens its files unseen, and only its statements tell an edit from a mere read."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._opening: list[str] | None = None  # the file of the connection, if any; None for a library's

    def open(self, name: Any) -> None:
        text = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""
        if text.startswith("file:"):
            text = "" if "mode=memory" in text else urllib.parse.unquote(urllib.parse.urlparse(text).path)
        path = None if text in ("", ":memory:") else _outside(self._watch.judge, text, follow=True)
        self._opening = None if places.is_housekeeping(path or "") else [path] if path else []
        for one in self._opening or ():
            self._watch.files.open_database(one)

    def follow(self, connection: Any) -> None:
        if (main := self._opening) is None:
            return
        watch = self._watch
        attached: set[str] = set()
        before: set[tuple[int, str]] | None = None

        def note(action: int, table: str, database: str) -> None:
            nonlocal before
            # SQLite does not give the name in "ATTACH ?", but by the next statement it has the file open.
            if before is not None:
                new, before = {path for _, path in forkable.editable_files() - before}, None
                for path in filter(os.path.exists, new):  # SQLite unlinks a temporary one
                    if not watch.judge.is_inside(path):
                        attached.add(path)
                        watch.files.open_database(path)
            if action == _SQLITE_ATTACH:
                before = forkable.editable_files()
            elif action in _SQLITE_EDITS and database != "temp":
                for path in main if database == "main" else attached:
                    watch.files.edit_database(path, action == _SQLITE_DELETE, table == "sqlite_master")

        def authorize(action: int, table: str, column: str, database: str, trigger: str) -> int:
            try:
                if action in _SQLITE_EDITS or action == _SQLITE_ATTACH or before is not None:
                    _run(note, action, table, database)
            except CannotSnapshot:
                return _SQLITE_DENY
            return 0

        def once_connected(*_: object) -> None:  # a connection takes no calls during its own audit event
            sys.setprofile(None)
            with contextlib.suppress(Exception):
                connection.set_authorizer(authorize)

        if sys.getprofile():
            note(_SQLITE_EDITS[-1], "", "main")
        else:
            sys.setprofile(once_connected)
