"""Runs an env's coroutines: on one lasting loop, in one lasting task, and with no thread.

The loop is made for the first coroutine, and runs only while a call is awaited. It survives `os.fork`:
it waits with poll(2), which keeps no state in the kernel, and the child gets wake-up sockets of its own.
"""

from __future__ import annotations

import inspect
import os
import selectors
import signal
import socket
import threading
import weakref
from collections.abc import Awaitable
from typing import Any

_CANCEL_SECONDS = 5.0
_of_thread = threading.local()  # an embedded farm may run several workers in one process
_runners: weakref.WeakSet[_Runner] = weakref.WeakSet()


def awaited(value: Any) -> Any:
    """The result of `value` if it is awaitable, and else `value` itself."""
    if not inspect.isawaitable(value):
        return value
    if not hasattr(_of_thread, "runner"):
        _of_thread.runner = _Runner()
        _runners.add(_of_thread.runner)
    return _of_thread.runner.run(value)


def cancel_tasks() -> None:
    """Ends the tasks that closed envs have left behind, as `asyncio.run` would."""
    if runner := getattr(_of_thread, "runner", None):
        runner.run(runner.cancel_other_tasks())


def descriptors() -> set[int]:
    """Those of the loop itself. A forked child has its own under the same numbers, and must keep them."""
    return {sock.fileno() for runner in _runners for sock in runner.wake_up_sockets()}


class _Runner:
    """All calls share a task, as in a local program: context variables and cancel scopes belong to one."""

    def __init__(self) -> None:
        import asyncio  # here, since most workers never need it

        self._asyncio = asyncio
        self._loop: Any = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._calls: list[tuple[Awaitable[Any], asyncio.Future[Any]]] = []
        self._called = asyncio.Event()  # a Queue would complain at exit that its loop is closed
        self._start_task()

    def run(self, awaitable: Awaitable[Any]) -> Any:
        self._asyncio.set_event_loop(self._loop)  # each time: a fork or an `asyncio.run` unsets it
        outcome = self._loop.create_future()
        self._calls.append((awaitable, outcome))
        self._called.set()
        try:
            result, error = self._loop.run_until_complete(outcome)
        except BaseException:  # such as the signal to stop. `close` must not wait behind this call
            self._task.cancel()
            raise
        if error is not None:
            raise error
        return result

    async def cancel_other_tasks(self) -> None:
        if tasks := self._asyncio.all_tasks() - {self._task}:
            for task in tasks:
                task.cancel()
            await self._asyncio.wait(tasks, timeout=_CANCEL_SECONDS)

    def wake_up_sockets(self) -> tuple[socket.socket, ...]:
        return () if self._loop.is_closed() else (self._loop._ssock, self._loop._csock)

    def part_from_parent(self) -> None:
        if not (inherited := self.wake_up_sockets()):
            return
        for old, new in zip(inherited, socket.socketpair(), strict=True):
            with new:
                new.setblocking(False)
                os.dup2(new.fileno(), old.fileno(), inheritable=False)
        self._loop._default_executor = None  # its threads stayed in the parent
        if self._loop._signal_handlers:  # from Python 3.12 on, asyncio has just unset this
            signal.set_wakeup_fd(inherited[1].fileno())

    def _start_task(self, ended: object = None) -> None:
        self._task = self._loop.create_task(self._await_calls())
        self._task.add_done_callback(self._start_task)
        self._task._log_destroy_pending = False  # it is meant to last until the process exits

    async def _await_calls(self) -> None:
        while True:
            while not self._calls:
                self._called.clear()
                await self._called.wait()
            awaitable, outcome = self._calls.pop(0)
            try:
                outcome.set_result((await awaitable, None))
            except self._asyncio.CancelledError as cancelled:  # no Exception, so it would end the worker
                error = RuntimeError("The env's coroutine was cancelled.")
                error.__cause__ = cancelled
                outcome.set_result((None, error))
                return
            except GeneratorExit:
                raise
            except BaseException as error:
                outcome.set_result((None, error))


def _after_fork() -> None:
    for runner in _runners:
        runner.part_from_parent()


if hasattr(os, "register_at_fork"):  # `farm check` imports this on any system
    os.register_at_fork(after_in_child=_after_fork)
