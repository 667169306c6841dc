"""A snapshot that can be closed without blocking the loop."""

from __future__ import annotations

import asyncio
import contextlib
from time import monotonic

from farm_client import snapshot
from farm_client.aio.control import Control
from farm_client.aio.waiting import detached
from farm_client.building import copies
from farm_client.farms import outbox, snapshots
from farm_client.farms.farm import Farm
from farm_client.protocol.errors import FarmUnavailable


class Snapshot(snapshot.Snapshot):
    """A `farm_client.Snapshot` that can be closed without blocking the event loop.

    Use `async with` or `aclose`, since `close` blocks. The blocking client can resume it too.
    """

    async def aclose(self) -> None:
        """Frees the state on the farm. It never raises, and finishes even if its caller is cancelled."""
        if not self._closed:
            self._closed = True
            await asyncio.wait([detached(free(Control(self._reach()), copies.ids(self._parts)))])

    async def __aenter__(self) -> Snapshot:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


async def free(control: Control, ids: list[str]) -> None:
    queued = monotonic()

    def close() -> None:
        with contextlib.suppress(ValueError):  # a farm file that cannot be read
            if isinstance(farm := control.fleet.alone(), Farm):
                try:
                    farm.check_up_since(queued)
                except FarmUnavailable:
                    return outbox.tell_later(farm, "close_snapshots", ids=ids)
            return snapshots.close(control.fleet, ids)

    if ids:
        await control.run(free, close)
