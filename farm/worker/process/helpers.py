"""An env's helpers: its processes that outlast a call, such as a game engine. Their death is a crash."""

from __future__ import annotations

import gc
import os
import sys
import time
from dataclasses import dataclass
from typing import Any

from farm.worker.guest import places
from farm.worker.process import command_line, forkable, proc

_BROKEN_LINKS = (ConnectionError, EOFError)
# A process closes its pipes before it can be waited for, and a large one takes a while to get that far.
_LINK_SECONDS, _EXIT_SECONDS = 0.25, 2.0
_PF_EXITING = 4
_HANDLES = {"subprocess": "Popen", "multiprocessing.popen_fork": "Popen"}  # these keep a child's exit code


class Fatal(BaseException):
    """Ends the worker, as a crash. Its text is the cause, and follows the worker's name in a sentence."""


@dataclass
class _Helper:
    pid: int
    command: str
    is_child: bool
    # The env itself has started it. Any other may be a shell's job, whose good end looks like a death.
    is_own: bool
    handle: Any = None  # multiprocessing's, for a child of its fork server
    code: int | None = None  # once it has ended, unless it was reaped before we looked
    reaped: bool = False
    noticed: bool = False  # it has been reaped, and the env has gone on

    @property
    def has_ended(self) -> bool:
        return self.reaped or self.code is not None

    def poll(self) -> None:
        """Quick enough for each step. It leaves the reaping to the env."""
        try:
            if self.handle:
                self.code = self.handle.returncode
                self.reaped = self.code is not None
            elif not self.is_child:
                os.kill(self.pid, 0)
            elif end := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self.code = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
        except OSError as error:
            self.reaped = not isinstance(error, PermissionError)

    def is_exiting(self) -> bool:
        """It also finds the ends that `poll` cannot."""
        if self.has_ended:
            return False
        fields = proc.stat(self.pid)
        if self.handle:
            self.handle.poll()
        elif not self.is_child and fields[:1] == [b"Z"]:
            self.code = os.waitstatus_to_exitcode(int(fields[proc.EXIT_STATUS]))
        return not fields or bool(int(fields[proc.FLAGS]) & _PF_EXITING)


class Helpers:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.watching = False  # whether a step must be followed by a `look`. Any other call is
        self._expecting = False
        self._known: dict[int, _Helper] = {}

    def expect(self) -> None:
        """The env is starting a process."""
        self.watching = self._expecting = True

    def look(self, *, thoroughly: bool) -> None:
        """At the end of a call. Listing processes is slow, so a step does that only if it has a reason."""
        reaped = self._newly_reaped()
        if (thoroughly or reaped or self._expecting) and (new := self._new_ones()):
            known = self._known.values()
            if any(one.is_own for one in new):
                self._known = {one.pid: one for one in known if not one.reaped}  # and replaced
            else:
                self._known = {one.pid: one for one in known if one.is_own or not one.reaped}
            self._known |= {one.pid: one for one in new}
        for one in reaped:
            one.noticed = True
        self._expecting, self.watching = False, bool(self._known)

    def check(self, error: Exception) -> None:
        """A call has raised. Raises `Fatal` if a helper has died.

        One that has finished its work, or that the env has dealt with, counts only if a link has broken.
        """
        if not self._known:
            return
        broken = _tells_of_broken_link(error)
        self._await_exit(_LINK_SECONDS * broken)
        gone, new = (sum(one.is_own for one in some) for some in (self._newly_reaped(), self._new_ones()))
        for one in sorted(self._known.values(), key=lambda one: (one.noticed, one.code == 0, not one.is_own)):
            dealt_with = one.noticed or (one.reaped and gone <= new) or not one.is_own
            if one.has_ended and (broken or not dealt_with):
                handle = _handle_of(one.pid)
                code = getattr(handle, "returncode", None) if one.code is None else one.code
                orders = getattr(handle, "stdin", None)  # while that is open, its work is not finished
                if code != 0 or broken or (orders and not orders.closed):
                    how = "has ended" if code is None else proc.describe_exit(code)
                    raise Fatal(
                        f"lost its helper process {one.pid} (`{one.command}`), which {how}"
                    ) from error

    def _newly_reaped(self) -> list[_Helper]:
        for one in self._known.values():
            if not one.reaped:
                one.poll()
        return [one for one in self._known.values() if one.reaped and not one.noticed]

    def _new_ones(self) -> list[_Helper]:
        children = proc.children(os.getpid()) if places.has_children() else []  # most envs have none
        tops = children + (forkable.detached() if self._expecting else [])
        family = (pid for top in tops for pid in (top, *proc.descendants(top)))
        return [_describe(pid, pid in children) for pid in family if pid not in self._known]

    def _await_exit(self, seconds: float) -> None:
        began, known = time.monotonic(), self._known.values()
        while (waited := time.monotonic() - began) < _EXIT_SECONDS:
            self._newly_reaped()
            if not [one for one in known if one.is_exiting()] and (
                waited >= seconds or any(one.has_ended for one in known)
            ):
                return
            time.sleep(0.002)


def _describe(pid: int, is_child: bool) -> _Helper:
    command = " ".join(proc.arguments(pid)).strip() or os.fsdecode(proc.name(pid))
    handle = _handle_of(pid) if not is_child and "multiprocessing.popen_forkserver" in sys.modules else None
    in_runtime = any(proc.name(int(up)) == command_line.GUEST for up in proc.stat(pid)[proc.PARENT :][:1])
    is_own = is_child or in_runtime or handle is not None
    return _Helper(pid, " ".join(command.split())[:200], is_child, is_own, handle)


def _tells_of_broken_link(error: BaseException | None) -> bool:
    for _ in range(10):  # a chain may be a ring
        if error is None or isinstance(error, _BROKEN_LINKS):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, _BROKEN_LINKS)


def _handle_of(pid: int) -> Any:
    kinds = tuple(getattr(sys.modules[name], kind) for name, kind in _HANDLES.items() if name in sys.modules)
    handles = (one for one in gc.get_objects() if issubclass(type(one), kinds))
    return next((one for one in handles if vars(one).get("pid") == pid), None)


OF_PROCESS = Helpers()
os.register_at_fork(after_in_parent=OF_PROCESS.expect, after_in_child=OF_PROCESS.forget)
