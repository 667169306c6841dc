"""Runs the core's procedures on the event loop.

A call that blocks takes a thread for one attempt. Each kind of call to each daemon has a line of its own,
so a slow kind or a silent farm delays no other. All waiting is done on the loop.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
import weakref
from collections.abc import Callable, Coroutine, Hashable
from time import monotonic
from typing import Any, TypeVar

from farm_client.core import effects
from farm_client.core.effects import Cancelled, Effect, Procedure
from farm_client.protocol import limits
from farm_client.protocol.errors import FarmError
from farm_client.support.parallel import in_background
from farm_client.transport.wire import Wire

T = TypeVar("T")

_AT_ONCE = 4  # calls of one kind: enough to hide a round trip, and too few to crowd a daemon
_LONGEST_WAIT = 3600.0
_tasks: set[asyncio.Task[Any]] = set()  # a loop holds its tasks only weakly
_lines: weakref.WeakValueDictionary[Hashable, asyncio.Semaphore] = weakref.WeakValueDictionary()


class InThread(Effect, frozen=True):
    """Gives the result of a function that blocks."""

    line: Hashable
    function: Callable[[], Any]


async def run(procedure: Procedure[T]) -> T:
    """If it is cancelled, the procedure tidies up first, and goes on with that if it is cancelled again."""

    async def tidy_up() -> None:
        with contextlib.suppress(Cancelled, Exception):
            await _drive(procedure, procedure.throw, Cancelled())

    try:
        return await _drive(procedure, procedure.send, None)
    except asyncio.CancelledError:
        await asyncio.wait([detached(tidy_up())])
        raise


async def _drive(procedure: Procedure[T], resume: Callable[[Any], Effect], outcome: Any) -> T:
    while True:
        try:
            effect = resume(outcome)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        try:
            resume, outcome = procedure.send, await _perform(effect)
        except Exception as error:
            resume, outcome = procedure.throw, error


async def _perform(effect: Any) -> Any:
    match effect:
        case effects.Sleep(seconds):
            if seconds:
                await asyncio.sleep(seconds)
            return monotonic()
        case effects.Exchange(wire, request, deadline):
            if request:
                wire.send(request.op, request.number, request.message)
            while not (frame := wire.read()) and monotonic() < deadline:
                await _until_ready(wire, deadline, write=bool(wire.unsent))
            return frame
        case effects.HangUp(wire):
            return wire.close()
        case effects.Open(daemon, ticket, deadline):
            return await _open(daemon, ticket, deadline)
        case effects.Enqueue(daemon):
            answered, wake = _signal()
            with daemon.enqueued(effect, wake) as result:
                await answered
                return result()
        case effects.Together(procedures, shielded):
            return await _together(procedures, shielded=shielded)
        case effects.InTurn(name, procedure, deadline):
            return await _in_turn(line(name), procedure, deadline)
        case effects.ListFarms(listing, since):  # one at a time, so that tasks keep their order
            return await in_thread(listing, functools.partial(listing.read, since), at_once=1)
        case effects.AskLater(daemon):
            return daemon.perform(effect)
        case InThread(name, function):
            return await in_thread(name, function)
    kind: Any = effect.method if isinstance(effect, effects.Ask) else type(effect)
    return await in_thread((effect.daemon, kind), functools.partial(effect.daemon.perform, effect))


async def _open(daemon: Any, ticket: str, deadline: float) -> Wire:
    """The TLS handshake is the worker's, which may be busy for long. So it takes no thread."""
    wire = await in_thread((daemon, effects.Open), lambda: Wire(daemon.dial_worker(ticket)))
    try:
        while True:
            try:
                daemon.shake_hands(wire.socket)
                return wire
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wish:
                if monotonic() > deadline:
                    raise TimeoutError("timed out") from None
                await _until_ready(wire, deadline, write=isinstance(wish, ssl.SSLWantWriteError))
    except Exception:
        wire.close()
        raise


async def _together(procedures: Any, *, shielded: bool) -> list[Any]:
    if not procedures or (len(procedures) == 1 and not shielded):
        return [await run(one) for one in procedures]
    tasks = [detached(run(one)) for one in procedures]
    for task in tasks:  # only one failure is raised, and the loop would log the others
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        return [task.result() for task in tasks if task in done]  # which raises unless that is all
    finally:
        if unfinished := [task for task in tasks if not task.done()]:
            for task in () if shielded else unfinished:
                task.cancel()
            await asyncio.wait(unfinished)


async def _in_turn(
    turns: asyncio.Semaphore, procedure: Procedure[T], deadline: Callable[[], float]
) -> T | None:
    turn = detached(turns.acquire())
    try:
        while not turn.done() and (left := deadline() - monotonic()) > 0:
            await asyncio.wait([turn], timeout=min(left, _LONGEST_WAIT))
        return await run(procedure) if turn.done() else None
    finally:
        if not turn.cancel():
            turns.release()


async def in_thread(name: Hashable, function: Callable[[], T], at_once: int = _AT_ONCE) -> T:
    """Not the loop's executor, which the user's own work may fill, and whose threads delay an exit."""
    async with line(name, at_once):
        finished, wake = _signal()
        job = in_background(lambda _: function(), None)
        job.add_done_callback(lambda _: wake())
        await finished
        return job.result()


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


def line(name: Hashable, at_once: int = _AT_ONCE) -> asyncio.Semaphore:
    """It lasts while some task is in it."""
    return _lines.setdefault((asyncio.get_running_loop(), name), asyncio.Semaphore(at_once))


async def _until_ready(wire: Wire, deadline: float, *, write: bool) -> None:
    """Until the socket can be read, or else written if `write` is set, or until the deadline."""
    loop = asyncio.get_running_loop()
    ready, cancelled = loop.create_future(), True
    timer = loop.call_later(min(deadline - monotonic(), _LONGEST_WAIT), _set, ready)
    loop.add_reader(wire.fd, _set, ready)
    if write:
        loop.add_writer(wire.fd, _set, ready)
    try:
        await ready
        cancelled = False
    finally:
        timer.cancel()
        loop.remove_reader(wire.fd)
        loop.remove_writer(wire.fd)
        if cancelled:
            wire.close()  # before its greeting, no stream has it yet


def _signal() -> tuple[asyncio.Future[None], Callable[[], None]]:
    """A future, and a function with which any thread can finish it."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(_set, future)

    return future, wake


def _set(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
