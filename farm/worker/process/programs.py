"""Follows the programs that envs start and the servers that they call. See outside_state.py.

What those do is unseen. A program that runs in the env's temporary folder is taken to keep its state there.
Any other, and any server, is outside state.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from farm.worker.guest import places
from farm.worker.process import proc
from farm.worker.process.judge import REPEATS, REPLAYABLE, Judge, Role

_PATH = re.compile(r"""(?<![\w./])/[^\s'"`;|&<>():,]+""")
_SHELLS = ("sh", "bash", "dash", "zsh")
_MOST_NAMED = 1000


class Programs:
    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self.forget()

    def forget(self) -> None:
        self.named: set[str] = set()  # paths in the commands, which the programs may have written to
        self._has_started = False  # one, even in a constructor
        self._fixed_run: str | None = None  # the first that may have written to a fixed place
        self._servers: dict[str, bool | None] = {}  # and whether each is foreign, once that has been asked
        self._renewed: set[str] = set()  # the servers that a replayed reset has called, and "" for programs

    def start(self, arguments: Sequence[Any], folder: str | None = None) -> None:
        """No `arguments` for a program in a terminal, which chooses them after its fork."""
        judge = self._judge
        if places.is_housekeeping():
            return
        self._has_started = True
        if not judge.built:
            return
        words = [os.fsdecode(one) for one in arguments]
        if len(self.named) < _MOST_NAMED:
            self.named.update(path for path in _paths_in(words) if not judge.is_inside(path))
        if not _acts_elsewhere(words, folder, judge.is_inside):
            return
        act = f"starts a program ({words[0][:200] if words else 'in a terminal'})"
        if judge.role in (Role.FORK, Role.DRAWING) and not judge.is_vouched():
            judge.refuse(act, judge.role.value, folder or "")
        if words and _acts_elsewhere(words, folder, judge.is_own):
            run = _describe(words, folder)
            if self._is_doubtful("") and (judge.role is Role.REBUILT or _names_a_place(words, folder)):
                judge.refuse(run, judge.role.value or REPEATS, word=REPLAYABLE)
            self._fixed_run = self._fixed_run or run
        judge.note("", act, edited=True)

    def connect(self, address: object) -> None:
        judge = self._judge
        if places.is_housekeeping():
            return
        name = places.name_of_server(address)
        if judge.built:
            act = f"connects to {name}"
            if judge.role in (Role.FORK, Role.DRAWING) and not judge.is_vouched():
                judge.refuse(act, judge.role.value)
            if self._is_doubtful(name) and self._is_foreign(name):
                judge.refuse(act, judge.role.value or REPEATS, word=REPLAYABLE)
            judge.note(name, act, edited=True)
        self._servers.setdefault(name, None)

    def fixed_place(self, *, connected: bool) -> str | None:
        """Where a new env with the same history would act too. `connected`: a socket is open."""
        for name in self._servers:
            if (connected or name in self._judge.noted) and is_foreign_server(name):
                return f"connects to {name}"
        return self._fixed_run or next((_describe(*tool) for tool in self._fixed_tools()), None)

    def held_open(self, is_connected: Callable[[], bool]) -> str | None:
        """A server or a shell that the env can give orders to with nothing for the hook to see."""
        if (server := next(filter(self._is_foreign, self._servers), None)) and is_connected():
            return f"stays connected to {server}"
        shells = (tool for tool in self._fixed_tools() if _is_shell(tool[0]) and not _script(tool[0]))
        return next((_describe(*shell) for shell in shells), None)

    def _fixed_tools(self) -> Iterator[tuple[list[str], str | None]]:
        tools = _running_tools() if self._has_started else ()
        return (tool for tool in tools if _acts_elsewhere(*tool, self._judge.is_own))

    def _is_doubtful(self, place: str) -> bool:
        """Whether an act at a fixed place could do harm. A reset that acts there is taken to clear it."""
        judge = self._judge
        if judge.envs.replaying and places.is_in_reset():
            self._renewed.add(place)
        repeats = judge.envs.replaying and place not in self._renewed
        return (judge.role is Role.REBUILT or repeats) and not judge.is_vouched(REPLAYABLE)

    def _is_foreign(self, name: str) -> bool:
        if self._servers.get(name) is None:
            self._servers[name] = is_foreign_server(name)
        return bool(self._servers[name])


def _acts_elsewhere(words: Sequence[str], folder: str | None, is_ours: Callable[[str], bool]) -> bool:
    """False if a program runs in a place that `is_ours` or is given one, and its output goes to no other."""
    if not all(is_ours(path) or places.is_system(path) for path in _redirections(words)):
        return True
    if is_ours(os.path.join(folder or places.working_folder(), "")):
        return False
    paths = [] if folder else _paths_in(words)
    ours = [*filter(is_ours, paths)]
    # A scratch file does not make up for a fixed folder, as in "git -C /repo apply /tmp/tmp1a2b".
    return not ours or (all(map(os.path.isfile, ours)) and any(map(os.path.isdir, paths)))


def _names_a_place(words: Sequence[str], folder: str | None) -> bool:
    """False for a program that only computes, such as a solver that is given numbers and prints more."""
    given = (path for path in _paths_in(words[1:]) if not (places.is_system(path) or path.endswith(".py")))
    return bool(folder or any(given) or ">" in _script(words))


def _paths_in(words: Sequence[str]) -> list[str]:
    return [os.path.normpath(path) for path in _PATH.findall(" ".join(words))]


def _is_shell(words: Sequence[str]) -> bool:
    return bool(words) and os.path.basename(words[0]) in _SHELLS


def _script(words: Sequence[str]) -> str:
    """What a shell is to run, unless it reads that from its input."""
    return next((word for word in words[1:] if not word.startswith("-")), "") if _is_shell(words) else ""


def _redirections(words: Sequence[str]) -> Iterator[str]:
    """The absolute paths that a shell's own command line writes to. Those of a sandbox in it are quoted."""
    if ">" in (script := _script(words)):
        tokens = shlex.shlex(script.partition("<<")[0], posix=True, punctuation_chars=True)
        with contextlib.suppress(ValueError):
            for sign, path in pairwise(tokens):
                if sign in (">", ">>", "&>") and path.startswith("/"):
                    yield os.path.normpath(path)


def _describe(words: Sequence[str], folder: str | None) -> str:
    return f"runs `{' '.join(words).strip()[:200]}` in {folder or places.working_folder()}"


def _running_tools() -> Iterator[tuple[list[str], str | None]]:
    """The arguments of each child that takes commands or has a folder other than ours, and that folder.

    Any other is taken for a simulator that keeps its state in memory.
    """
    for pid in proc.children(os.getpid()):
        with contextlib.suppress(OSError):
            folder, source = (os.readlink(f"/proc/{pid}/{name}") for name in ("cwd", "fd/0"))
            if folder != places.working_folder():
                yield proc.arguments(pid), folder
            elif source.startswith(("pipe:", "/dev/pts/")) and source != os.readlink("/proc/self/fd/0"):
                yield proc.arguments(pid), None


def is_foreign_server(name: str) -> bool:
    """False if this worker has started it, or if nothing on this box listens there."""
    import psutil  # most workers never need it

    host, _, port = name.rpartition(":")
    if host and not host.startswith(places.LOCAL_HOSTS):
        return True
    family = {one.pid for one in psutil.Process(os.getppid()).children(recursive=True)}
    return any(
        one.pid not in family
        for one in psutil.net_connections("inet" if host else "unix")
        if not one.raddr and (str(one.laddr and one.laddr[1]) == port if host else _is_at(one.laddr, name))
    )


def _is_at(listed: object, name: str) -> bool:
    return os.path.basename(str(listed)) == os.path.basename(name.replace("\0", "@"))
