"""A snapshot that can be closed without blocking the loop."""

from __future__ import annotations

import asyncio

from farm_client import snapshot
from farm_client.aio.procedures import detached, run


class Snapshot(snapshot.Snapshot):
    """A `farm_client.Snapshot` that can be closed without blocking the event loop.

    Use `async with` or `aclose`, since `close` blocks. The blocking client can resume it too.
    """

    async def aclose(self) -> None:
        """Frees the state on the farm. It never raises, and finishes even if its caller is cancelled."""
        if not self._closed:
            self._closed = True
            await asyncio.wait([detached(run(self._free()))])

    async def __aenter__(self) -> Snapshot:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
