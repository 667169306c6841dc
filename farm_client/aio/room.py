"""The tasks of one loop that wait for room on one fleet.

Only the first few of a queue ask the farm, each with a thread and a connection. The others have neither.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from time import monotonic

from farm_client.aio.waiting import Slots, in_thread, until_done
from farm_client.farms.connection import CALL_SECONDS
from farm_client.farms.fleet import Granted, give_back
from farm_client.farms.withdrawal import Withdrawal
from farm_client.protocol.errors import FarmError, FarmFull, FarmUnavailable

Ask = Callable[[float], list[Granted]]  # blocks for up to so many seconds


class Room:
    """New envs, copies and recoveries queue apart, since the last two are for tasks that hold envs."""

    def __init__(self) -> None:
        self._new, self._copies, self._recoveries = Slots(), Slots(), Slots()
        self._moved = 0.0  # when a task was last served
        self._asking: set[Withdrawal] = set()  # for new envs
        self._ahead: set[asyncio.Future[None]] = set()  # the copies that those must let pass
        self._outage: FarmUnavailable | None = None  # since a task was last served
        self._wrong_at = 0.0  # when the address last proved to be wrong

    async def for_new_env(self, ask: Ask, seconds: float) -> list[Granted]:
        return await self._queue(self._new, ask, seconds)

    async def for_recovery(self, ask: Ask, seconds: float) -> list[Granted]:
        """The daemon itself serves these first."""
        return await self._queue(self._recoveries, ask, seconds)

    async def for_copies(self, ask: Ask, seconds: float, *, overtake: bool) -> list[Granted]:
        """New envs might take the room and then wait for this very task, so it can `overtake` them."""
        with self._going_first() if overtake else contextlib.nullcontext():
            return await self._queue(self._copies, ask, seconds)

    @contextlib.contextmanager
    def _going_first(self) -> Iterator[None]:
        self._ahead.add(passed := asyncio.get_running_loop().create_future())
        for withdrawal in self._asking:
            withdrawal.make()
        try:
            yield
        finally:
            self._ahead.remove(passed)
            passed.set_result(None)

    async def _queue(self, slots: Slots, ask: Ask, seconds: float) -> list[Granted]:
        arrived = monotonic()

        def deadline(least: float = 0) -> float:
            return max(arrived, self._moved) + max(seconds, least)

        # Those in front may only be waiting for an answer, and not for room.
        if not await slots.take(functools.partial(deadline, CALL_SECONDS)):
            raise self._stalled(seconds)
        try:
            while True:
                while slots is self._new and self._ahead:
                    if not await until_done(next(iter(self._ahead)), deadline):
                        raise self._stalled(seconds)
                if self._outage and self._wrong_at > arrived:
                    raise self._stalled(seconds)
                if granted := await self._ask(ask, deadline, gives_way=slots is self._new):
                    self._moved, self._outage = monotonic(), None
                    return granted
        finally:
            slots.release()

    async def _ask(self, ask: Ask, deadline: Callable[[], float], *, gives_way: bool) -> list[Granted]:
        """Nothing if it is to be tried again."""
        withdrawal, until = Withdrawal(), deadline()
        if gives_way:
            self._asking.add(withdrawal)
        try:
            granted = await in_thread(lambda: ask(max(until - monotonic(), 0)), give_all_back, withdrawal)
        except (FarmFull, FarmUnavailable) as error:
            now = monotonic()
            if withdrawal.made or until <= now < deadline():
                return []
            self._outage = error if isinstance(error, FarmUnavailable) else None
            if self._outage and now < until:
                self._wrong_at = now
            raise
        finally:
            self._asking.discard(withdrawal)
        if withdrawal.made:
            await in_thread(functools.partial(give_all_back, granted))
            return []
        return granted

    def _stalled(self, seconds: float) -> FarmError:
        if self._outage:
            return FarmUnavailable(*self._outage.args)
        return FarmFull(
            f"None of the tasks that wait for room has been served for {seconds:g} s. "
            "Close unused envs, raise acquire_timeout, or give the farm more --workers."
        )


def give_all_back(granted: list[Granted]) -> None:
    for one in granted:
        with contextlib.suppress(FarmError):  # the farm frees it after its grace time
            give_back(one)
