"""Performs the effects that need a farm's daemon, by running the blocking client's calls in threads.

Each kind of call to each farm has a few slots of its own, so a slow kind or a silent farm delays no other.
A thread makes one attempt. The pauses between attempts are spent on the loop, and waits for room in room.py.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import random
import socket
import ssl
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from time import monotonic
from typing import Any, ClassVar, TypeVar

from msgspec.structs import replace

from farm_client.aio.room import Room, give_all_back
from farm_client.aio.waiting import Slots, until_ready
from farm_client.core import effects
from farm_client.farms import control, tls
from farm_client.farms.connection import CALL_SECONDS
from farm_client.farms.farm import Farm
from farm_client.farms.fleet import Fleet, Granted
from farm_client.protocol.errors import AuthError, FarmError, FarmFull, FarmUnavailable, SnapshotLost
from farm_client.transport.wire import Wire

T = TypeVar("T")

_jitter = random.SystemRandom()  # spares the trainer's seed


class Shared:
    """What the envs of one loop on one fleet have in common."""

    _all: ClassVar[weakref.WeakValueDictionary[Hashable, Shared]] = weakref.WeakValueDictionary()

    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.room = Fleet(list(fleet.key[0]), fleet.key[1]), Room()
        self.slots: defaultdict[Hashable, Slots] = defaultdict(Slots)

    @classmethod
    def of(cls, fleet: Fleet) -> Shared:
        key = asyncio.get_running_loop(), fleet.key
        return cls._all.get(key) or cls._all.setdefault(key, cls(fleet))


class Control:
    """For one env and its copies."""

    def __init__(self, fleet: Fleet) -> None:
        self._shared = Shared.of(fleet)
        self.room, self.fleet = self._shared.room, self._shared.fleet.sibling(fleet.code)

    async def run(self, kind: Hashable, call: Callable[[], T], undo: Callable[[T], None] | None = None) -> T:
        return await self._shared.slots[kind].run(call, undo)

    async def insist(
        self,
        kind: Hashable,
        farm: Farm,
        seconds: float,
        call: Callable[[], T],
        undo: Callable[[T], None] | None = None,
    ) -> T:
        """Calls until the daemon answers, for `seconds` or until it is time to fail over."""
        deadline, pause = monotonic() + seconds, 0.005

        def attempt(queued: float) -> T:
            try:
                farm.check_up_since(queued)
                return call()
            except FarmUnavailable:
                if self.fleet.patience(farm, deadline - monotonic()) > monotonic():
                    raise _NotYet from None
                raise

        while True:
            with contextlib.suppress(_NotYet):
                return await self.run((kind, farm), functools.partial(attempt, monotonic()), undo)
            await asyncio.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(2 * pause, 0.5)

    async def perform(self, effect: Any) -> Any:
        kind, farm = type(effect).__name__, effect.farm
        match effect:
            case effects.Open(_, ticket, deadline):
                sock = await self.run((kind, farm), lambda: farm.dial_worker(ticket), socket.socket.close)
                farm.note_opened(ticket, wire := await _finish_opening(farm, sock, deadline))
                return wire
            case effects.AskTicket(_, _, seconds, kill):
                return await self.insist((kind, kill), farm, seconds, lambda: self._block(effect, 0))
            case effects.Upload(_, _, seconds):
                return await self.insist(kind, farm, seconds, lambda: self._block(effect, CALL_SECONDS))
            case effects.Leave(_, _, seconds):
                with contextlib.suppress(FarmError):  # the farm frees it after its grace time
                    try:
                        await self.insist(kind, farm, seconds, lambda: control.leave_once(effect))
                    except FarmUnavailable:
                        control.leave_later(effect)
                return None
            case effects.Replace() | effects.Fork():
                return await self._replace(effect)
        undo = _give_back if isinstance(effect, effects.AskSuccessor) else None
        return await self.run((kind, farm), lambda: control.perform(self.fleet, effect), undo)

    def _block(self, effect: Any, seconds: float) -> Any:
        return control.perform(self.fleet, replace(effect, seconds=seconds))

    async def _replace(self, effect: effects.Replace | effects.Fork) -> Granted:
        """A lease that still has its reservation never queues behind those that must wait for room."""
        farm, deadline = effect.farm, monotonic() + effect.seconds
        once, seconds = lambda: control.replace_once(effect), max(effect.seconds, control.REPLACE_SECONDS)
        try:
            if granted := await self.insist("Replace", farm, seconds, once, _give_back):
                return granted
        except FarmFull:
            pass
        except (FarmUnavailable, AuthError, SnapshotLost):
            if not farm.dispensable:
                raise
        left = max(deadline - monotonic(), 0)
        return (await self.room.for_recovery(lambda seconds: [self._block(effect, seconds)], left))[0]


class _NotYet(Exception):
    """The daemon does not answer, and there is time to try again."""


def _give_back(granted: Granted | None) -> None:
    give_all_back([granted] if granted else [])


async def _finish_opening(farm: Farm, sock: socket.socket, deadline: float) -> Wire:
    """The TLS handshake is the worker's, which may be busy for long. So it takes no thread."""
    wire = Wire(sock)
    try:
        while isinstance(sock, ssl.SSLSocket):
            try:
                tls.shake_hands(sock, farm.address)
                break
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wish:
                if monotonic() > deadline:
                    raise TimeoutError("timed out") from None
                await until_ready(wire.fd, deadline, write=isinstance(wish, ssl.SSLWantWriteError))
    except BaseException:
        wire.close()
        raise
    return wire
