"""OpenEnv `Environment` classes. The package itself comes with none."""

import asyncio
import random
import uuid
from typing import Literal

from fastmcp import Context, FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State
from pydantic import Field


class Bid(Action):
    amount: int = Field(ge=0)
    style: Literal["calm", "bold"] = "calm"


class Table(Observation):
    price: float
    bids: list[int]


class Auction(Environment):
    """It names its action class in an annotation."""

    def __init__(self, rounds=3):
        super().__init__()
        self.rounds = rounds

    def reset(self, seed=None, episode_id=None, floor=0.0, **kwargs):
        if seed is not None:
            self.generator = random.Random(seed)
        self._state, self.bids = State(episode_id=episode_id or str(uuid.uuid4())), []
        return Table(price=floor + self.generator.random(), bids=self.bids)

    def step(self, action: Bid, timeout_s=None, **kwargs):
        self._state.step_count += 1
        self.bids.append(action.amount)
        return Table(
            price=self.generator.random(),
            bids=self.bids,
            reward=action.amount / 2 if action.amount else None,
            done=len(self.bids) == self.rounds,
            metadata={"style": action.style},
        )

    @property
    def state(self):
        return self._state


class Unnamed(Auction):
    def step(self, action: Action, **kwargs):
        return super().step(action)


def named_by_operator():
    env = Unnamed()
    env.farm_action_class = Bid
    return env


class AsyncAuction(Environment[Bid, Table, State]):
    """It names its action class as a type argument, and works only on one lasting loop."""

    def reset(self):
        raise NotImplementedError

    def step(self, action):
        raise NotImplementedError

    async def reset_async(self, **kwargs):
        if not hasattr(self, "loop"):
            self.loop, self.auction = asyncio.get_running_loop(), Auction()
        return self.auction.reset(**kwargs)

    async def step_async(self, action):
        assert asyncio.get_running_loop() is self.loop
        await asyncio.sleep(0.001)
        return self.auction.step(action)

    @property
    def state(self):
        return self.auction.state


class Seedless(Auction):
    def reset(self):
        return super().reset(seed=0)


class Calculator(MCPEnvironment):
    """It keeps its total in the MCP session."""

    def __init__(self):
        tools = FastMCP("calculator")

        @tools.tool
        async def add(amount: int, context: Context) -> int:
            total = (await context.get_state("total") or 0) + amount
            await context.set_state("total", total)
            return total

        super().__init__(tools)

    def reset(self, **kwargs):
        return Observation()

    def _step_impl(self, action, timeout_s=None, **kwargs):
        raise NotImplementedError

    @property
    def state(self):
        return State()
