"""Ways to wait on the loop: for a socket, a thread, a turn, or work that must not be left half done."""

import asyncio
import contextlib
import socket
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from concurrent import futures
from time import monotonic
from typing import Any, TypeVar

from farm_client.farms.withdrawal import Withdrawal
from farm_client.protocol import limits
from farm_client.protocol.errors import FarmError
from farm_client.support.parallel import in_background

T = TypeVar("T")

SLOTS = 4  # calls of one kind at a time: enough to hide a round trip, and too few to crowd a daemon
_UNDO_SECONDS = 1.0  # how long a cancellation waits for a thread, which then tidies up alone
_LONGEST_WAIT = 3600.0
_tasks: set[asyncio.Task[Any]] = set()  # a loop holds its tasks only weakly


def detached(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Runs to its end, whatever becomes of the task that started it."""
    # Not by the loop's task factory: an eager one would run the work before our caller has stored the task.
    _tasks.add(task := asyncio.Task(work))
    task.add_done_callback(_tasks.discard)
    return task


def check_loop_watches_sockets() -> None:
    """Before any worker is asked for."""
    loop = asyncio.get_running_loop()
    try:
        with socket.socket() as probe:
            loop.add_reader(probe.fileno(), int)
            loop.remove_reader(probe.fileno())
    except OSError as error:
        limits.check_descriptors(error)
        raise
    except NotImplementedError:
        raise FarmError(
            f"farm_client.aio needs a selector event loop, and this is a {type(loop).__name__}, which cannot "
            "watch sockets. On Windows, use asyncio.run(main(), loop_factory=asyncio.SelectorEventLoop). "
            "Before Python 3.12, first call "
            "asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())."
        ) from None


async def until_ready(fd: int, deadline: float, *, write: bool) -> None:
    """Until the socket can be read, or else written if `write` is set, or until the deadline."""
    loop = asyncio.get_running_loop()
    ready = loop.create_future()
    timer = loop.call_later(min(deadline - monotonic(), _LONGEST_WAIT), _wake, ready)
    loop.add_reader(fd, _wake, ready)
    if write:
        loop.add_writer(fd, _wake, ready)
    try:
        await ready
    finally:
        timer.cancel()
        loop.remove_reader(fd)
        if write:
            loop.remove_writer(fd)


async def in_thread(
    function: Callable[[], T],
    undo: Callable[[T], object] | None = None,
    withdrawal: Withdrawal | None = None,
) -> T:
    """If the caller is cancelled, the function's wait is withdrawn, and any result goes to `undo`.

    Not the loop's executor, which the user's own work may fill, and whose threads delay an exit.
    """
    withdrawal = withdrawal or Withdrawal()
    job = in_background(withdrawal.run, function)
    try:
        await _finished(job)
    except asyncio.CancelledError:
        withdrawal.make()
        tidying = in_background(lambda job: (undo or id)(job.result()), job)
        await asyncio.wait([_finished(tidying)], timeout=_UNDO_SECONDS)
        raise
    return job.result()


class Slots:
    """A semaphore that serves in turn, and whose waiters can put off their deadlines."""

    def __init__(self) -> None:
        self._free = SLOTS
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    async def run(self, function: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
        await self.take()
        try:
            return await in_thread(function, undo)
        finally:
            self.release()

    async def take(self, deadline: Callable[[], float] = lambda: monotonic() + _LONGEST_WAIT) -> bool:
        """False at the deadline."""
        if self._free:
            self._free -= 1
            return True
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = None
        try:
            return await until_done(turn, deadline)
        except asyncio.CancelledError:
            if turn.done():
                self.release()
            raise
        finally:
            self._waiting.pop(turn, None)

    def release(self) -> None:
        if self._waiting:
            self._waiting.popitem(last=False)[0].set_result(None)
        else:
            self._free += 1


async def until_done(future: asyncio.Future[Any], deadline: Callable[[], float]) -> bool:
    """False at the deadline, which may move meanwhile. The future is never cancelled."""
    while not future.done() and (left := deadline() - monotonic()) > 0:
        await asyncio.wait([future], timeout=min(left, _LONGEST_WAIT))
    return future.done()


def _finished(job: futures.Future[Any]) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    finished = loop.create_future()

    def report(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(_wake, finished)

    job.add_done_callback(report)
    return finished


def _wake(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
