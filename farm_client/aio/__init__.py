"""Envs on a farm, for asyncio: thousands of episodes on one event loop. See docs/guide/agents.md.

async with await farm_client.aio.make("gem:game:Sudoku-v0-easy", address) as env:
    observation, info = await env.reset(seed=0)
"""

from farm_client.aio.env import RemoteEnv, make, resume
from farm_client.aio.snapshot import Snapshot

__all__ = ["RemoteEnv", "Snapshot", "make", "resume"]
