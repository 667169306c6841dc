"""Envs as agents' libraries write them: no spaces, `async def`, and dataclasses."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import enum
import random
import threading
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium
import numpy as np
from gymnasium import spaces

if TYPE_CHECKING:
    from nowhere import Outcome


class Riddle:
    """No base class, no spaces and no options. It seeds the global generator."""

    def reset(self, seed=None):
        if seed is not None:
            random.seed(seed)
        self.turn = 0
        return f"riddle {random.random()}", {}

    def step(self, action: str):
        self.turn += 1
        return (
            f"{action}\n→ {random.random()}",
            float(len(action)),
            self.turn == 3,
            False,
            {"turn": self.turn},
        )

    def sample_random_action(self):
        return f"guess {random.randrange(100)}"


class GymRiddle(Riddle, gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed)


class GymRiddleWithoutOptions(Riddle, gymnasium.Env):
    pass


class Mute:
    def reset(self, seed=None):
        return "", {}

    def step(self, action):
        return "only an observation"


class DmStyle(Mute):
    def action_spec(self):
        return None


_TOPIC = contextvars.ContextVar("topic")


class Chat:
    """A task that `reset` starts answers each step, through queues that belong to the loop."""

    def __init__(self, farewell=None):
        self.farewell = farewell

    async def reset(self, *, seed=None, options=None):
        _TOPIC.set(f"topic {seed}")
        self.questions, self.answers = asyncio.Queue(), asyncio.Queue()
        self.partner = asyncio.create_task(self._answer(random.Random(seed)))
        return "hello", {}

    async def _answer(self, generator):
        while True:
            question = await self.questions.get()
            await asyncio.sleep(0.001)
            self.answers.put_nowait(f"{question}: {generator.random()}")

    async def step(self, action):
        if action == "raise":
            raise KeyError("no such topic")
        if action == "cancel":
            doomed = asyncio.create_task(asyncio.Event().wait())
            doomed.cancel()
            await doomed
        if action == "hang":
            if self.farewell:
                Path(f"{self.farewell}.hanging").touch()
            await asyncio.Event().wait()
        self.questions.put_nowait(action)
        return await self.answers.get(), 1.0, False, False, {"topic": _TOPIC.get("none")}

    async def count_threads(self, plus):
        await asyncio.sleep(0)
        return threading.active_count() + plus

    async def close(self):
        await asyncio.sleep(0)
        if self.farewell:
            Path(self.farewell).write_text("closed")
        if hasattr(self, "partner"):
            self.partner.cancel()
            await asyncio.wait([self.partner])


class Untidy(Chat):
    """It leaves its task running."""

    close = staticmethod(lambda: None)

    async def _answer(self, generator):
        try:
            await super()._answer(generator)
        except asyncio.CancelledError:
            Path(self.farewell).write_text("cancelled")


class GymChat(Chat, gymnasium.Env):
    observation_space = action_space = spaces.Text(99, charset="".join(map(chr, range(32, 127))))


class Shouting(gymnasium.Wrapper):
    async def step(self, action):
        observation, *rest = await self.env.step(action)
        return observation.upper(), *rest


async def connected_chat():
    await asyncio.sleep(0)
    return Chat()


class AsyncHelper(gymnasium.Env):
    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    async def look_up(self, word):
        await asyncio.sleep(0)
        return Place(word, len(word))


class Pace(enum.Enum):
    WALK = "walk"
    RUN = "run"


@dataclasses.dataclass
class Place:
    name: str
    floor: int = 0


@dataclasses.dataclass
class Move:
    to: Place
    pace: Pace = Pace.WALK


@dataclasses.dataclass
class View:
    trail: list[Place]
    pace: Pace
    light: np.ndarray


class Maze:
    """It writes into one observation and one info, again and again."""

    def __init__(self):
        self.view, self.here = View([], Pace.WALK, np.zeros(2, np.float32)), Place("gate")

    def reset(self, *, seed=None, options=None):
        self.view.trail.clear()
        self.view.light[:], self.here.name = 0, "gate"
        return self.view, {"here": [self.here]}

    def step(self, action: Move) -> Outcome:
        assert type(action) is Move and type(action.to) is Place and type(action.pace) is Pace
        self.view.trail.append(action.to)
        self.view.light += action.to.floor
        self.view.pace, self.here.name = action.pace, action.to.name
        return self.view, 1.0, len(self.view.trail) == 2, False, {"here": [self.here]}


class GymMaze(Maze, gymnasium.Env):
    pass


class VagueMaze(Maze, gymnasium.Env):
    async def step(self, action):
        return super().step(action)


def named_by_operator():
    env = gymnasium.wrappers.TimeLimit(VagueMaze(), 9)
    env.farm_action_class = Move
    return env


@dataclasses.dataclass
class Position:
    x: np.ndarray


class WithSpaces(gymnasium.Env):
    """Its annotation says less than it takes: a number will do too."""

    observation_space = spaces.Dict({"x": spaces.Box(0, 9, (1,))})
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return Position(np.zeros(1, np.float32)), {}

    def step(self, action: Place):
        return Position(np.float32([getattr(action, "floor", action)])), 0.0, False, False, {}


gymnasium.register("Chat-v0", GymChat, max_episode_steps=2)
gymnasium.register("Riddle-v0", GymRiddle, disable_env_checker=True)
