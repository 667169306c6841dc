"""OpenEnv's own server, with the same game, on the listening socket whose descriptor is the argument."""

import socket
import sys
from typing import Any

import gem
import uvicorn
import waiting_sudoku  # noqa: F401
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Move(Action):
    text: str


class Board(Observation):
    text: str
    info: dict[str, Any]


class Sudoku(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self.game = gem.make("game:WaitingSudoku-v0")

    def reset(self, seed: int | None = None, **kwargs: Any) -> Board:
        text, info = self.game.reset(seed)
        return Board(text=text, info=info)

    def step(self, action: Move, **kwargs: Any) -> Board:
        text, reward, terminated, truncated, info = self.game.step(action.text)
        return Board(text=text, info=info, reward=reward, done=terminated or truncated)

    @property
    def state(self) -> State:
        return State()


app = create_fastapi_app(Sudoku, Move, Board, max_concurrent_envs=10_000)
# No pings, since the benchmark's loop stands still between two measurements.
config = uvicorn.Config(app, log_level="critical", ws_ping_interval=None)
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
