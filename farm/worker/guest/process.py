"""The guest as a process: its loop, and a small parent that ties its life to the worker's.

A launcher may pass on no signal and no exit status, and may start us outside the keeper's reach, as a
container's engine does. Only the two pipes are sure to get through, so the parent goes by those.
"""

from __future__ import annotations

import contextlib
import faulthandler
import os
import select
import signal
import sys
import threading
import traceback
import warnings
from typing import Any

from . import simulator, wire

NAME = b"farm-guest"  # by which the keeper finds it
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_MOST_WARNINGS = 100  # in one reply


def main() -> None:
    """Whatever the simulator reads or prints, from Python or from C, is kept off the pipes."""
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    pid = os.fork()
    if pid:
        _watch(pid, requests, replies)
    os.setpgid(0, 0)
    signal.signal(signal.SIGUSR2, lambda *_: None)
    faulthandler.enable()
    with contextlib.suppress(ImportError):
        import ctypes

        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        prctl(_PR_SET_NAME, NAME, 0, 0, 0)
    _serve(requests, replies)


def _watch(pid: int, requests: int, replies: int) -> None:
    def kill() -> None:
        for send in (os.killpg, os.kill):
            with contextlib.suppress(OSError):
                send(pid, signal.SIGKILL)

    def kill_at_hangup() -> None:
        poller = select.poll()
        poller.register(requests, select.POLLRDHUP)
        poller.poll()
        kill()

    threading.Thread(target=kill_at_hangup, daemon=True).start()
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # unreaped, so the pid is still its own
    kill()
    status = os.waitpid(pid, 0)[1] if ended else 0
    code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
    with contextlib.suppress(OSError):
        os.write(replies, wire.dumps(("exited", code, [], None), repr))
    os._exit(code if code >= 0 else 128 - code)


def _serve(requests: int, replies: int) -> None:
    """A reply has an outcome, its value, the warnings meanwhile, and the env's spaces if they are new."""
    warned: list[Any] = []

    def keep(message: Any, category: type, file: str, line: int, *_: Any) -> None:
        if len(warned) < _MOST_WARNINGS:
            warned.append((_mro_names(category), str(message), str(file), line))

    warnings.showwarning = keep  # type: ignore[assignment]
    if not sys.warnoptions:  # the holder's filters decide
        for category in (DeprecationWarning, PendingDeprecationWarning):
            warnings.simplefilter("default", category)
    host, request = simulator.Host(), ""
    with open(requests, "rb") as source, open(replies, "wb") as sink:
        reply = wire.dumps(("returned", None, [], None), repr)
        while True:
            sink.write(reply)
            sink.flush()
            if request == "close":
                return
            try:
                request, *arguments = wire.read(source, repr, wire.Described)
            except EOFError:
                return
            faulthandler.register(signal.SIGUSR2)  # only meanwhile: an idle guest's stack would mislead
            try:
                value = getattr(host, request)(*arguments)
                reply = wire.dumps(("returned", value, warned, host.new_spaces(request)), simulator.convert)
            except Exception as error:
                facts = _mro_names(type(error)), simulator.text_of(error, str), traceback.format_exc()
                reply = wire.dumps(("raised", facts, warned, None), repr)
            refusal = host.watch.take_refusal()
            if refusal:
                reply = wire.dumps(("refused", refusal, warned, None), repr)
            faulthandler.unregister(signal.SIGUSR2)
            del warned[:]


def _mro_names(kind: type) -> list[tuple[str, str]]:
    return [(str(base.__module__), base.__qualname__) for base in kind.__mro__]
