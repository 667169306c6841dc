"""An env's helpers: child processes that outlast a call, such as a game engine. Their death is a crash."""

from __future__ import annotations

import gc
import os
import sys
import time
from dataclasses import dataclass

from farm.worker.process import proc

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
    code: int | None = None  # once it has ended, unless the env has reaped it before we looked
    reaped: bool = False
    noticed: bool = False  # the env has reaped it, and gone on

    @property
    def has_ended(self) -> bool:
        return self.reaped or self.code is not None

    def poll(self) -> None:
        """It leaves the reaping to the env."""
        try:
            if not self.reaped and (
                end := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            ):
                self.code = end.si_status if end.si_code == os.CLD_EXITED else -end.si_status
        except ChildProcessError:
            self.reaped = True

    def is_exiting(self) -> bool:
        fields = proc.stat(self.pid)
        return not self.has_ended and (not fields or bool(int(fields[proc.FLAGS]) & _PF_EXITING))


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
        """At the end of a call. Listing the children is slow, so a step does that only if it has a reason."""
        reaped = self._newly_reaped()
        if (thoroughly or reaped or self._expecting) and (new := self._new_children()):
            self._known = {pid: one for pid, one in self._known.items() if not one.reaped}  # and replaced
            for pid in new:
                command = " ".join(proc.arguments(pid)).strip() or os.fsdecode(proc.name(pid))
                self._known[pid] = _Helper(pid, " ".join(command.split())[:200])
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
        replaced = len(self._newly_reaped()) <= len(self._new_children())
        for one in sorted(self._known.values(), key=lambda one: (one.noticed, one.code == 0)):
            if one.has_ended and (broken or not (one.noticed or (one.reaped and replaced))):
                code = _code_in_handle(one.pid) if one.code is None else one.code
                if code != 0 or broken:
                    how = "has ended" if code is None else proc.describe_exit(code)
                    raise Fatal(
                        f"lost its helper process {one.pid} (`{one.command}`), which {how}"
                    ) from error

    def _newly_reaped(self) -> list[_Helper]:
        for one in self._known.values():
            one.poll()
        return [one for one in self._known.values() if one.reaped and not one.noticed]

    def _new_children(self) -> list[int]:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # most envs have none
            return []
        return [pid for pid in proc.children(os.getpid()) if pid not in self._known]

    def _await_exit(self, seconds: float) -> None:
        began, known = time.monotonic(), self._known.values()
        while (waited := time.monotonic() - began) < _EXIT_SECONDS:
            self._newly_reaped()
            if not any(one.is_exiting() for one in known) and (
                waited >= seconds or any(one.has_ended for one in known)
            ):
                return
            time.sleep(0.002)


def _tells_of_broken_link(error: BaseException | None) -> bool:
    for _ in range(10):  # a chain may be a ring
        if error is None or isinstance(error, _BROKEN_LINKS):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, _BROKEN_LINKS)


def _code_in_handle(pid: int) -> int | None:
    kinds = tuple(getattr(sys.modules[name], kind) for name, kind in _HANDLES.items() if name in sys.modules)
    handles = (vars(one) for one in gc.get_objects() if issubclass(type(one), kinds))
    return next((one.get("returncode") for one in handles if one.get("pid") == pid), None)


OF_PROCESS = Helpers()
os.register_at_fork(after_in_parent=OF_PROCESS.expect, after_in_child=OF_PROCESS.forget)
