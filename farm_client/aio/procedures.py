"""Runs the core's procedures on the event loop."""

import asyncio
import contextlib
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

from farm_client.aio.control import Control
from farm_client.aio.waiting import until_ready
from farm_client.core.effects import Effect, Exchange, HangUp, Procedure, Sleep
from farm_client.protocol.frames import Frame
from farm_client.transport.wire import Wire

T = TypeVar("T")


async def run(procedure: Procedure[T], control: Control) -> T:
    """A cancellation leaves the procedure half done, so the lease can then only be closed."""
    resume: Callable[[Any], Effect] = procedure.send
    outcome = None
    with contextlib.closing(procedure):
        while True:
            try:
                effect = resume(outcome)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]
            try:
                resume, outcome = procedure.send, await _perform(effect, control)
            except Exception as error:
                resume, outcome = procedure.throw, error


async def _perform(effect: Effect, control: Control) -> Any:
    match effect:
        case Sleep(seconds):
            if seconds:
                await asyncio.sleep(seconds)
            return monotonic()
        case Exchange(wire, request, deadline):
            return await _exchange(wire, request, deadline)
        case HangUp(wire):
            return wire.close()
    return await control.perform(effect)


async def _exchange(wire: Wire, request: Frame | None, deadline: float) -> Frame | None:
    if request:
        wire.send(request.op, request.number, request.message)
    try:
        while not (frame := wire.read()) and monotonic() < deadline:
            await until_ready(wire.fd, deadline, write=bool(wire.unsent))
    except asyncio.CancelledError:
        wire.close()  # before its greeting, no stream has it yet
        raise
    return frame
