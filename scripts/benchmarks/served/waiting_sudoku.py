"""GEM's easy Sudoku, where an action that begins with "wait" takes a second, as a call to a tool might."""

import time
from typing import Any

import gem
from gem.envs.game_env.sudoku import SudokuEnv


class WaitingSudoku(SudokuEnv):
    def step(self, action: str) -> Any:
        if action.startswith("wait"):
            time.sleep(1)
        return super().step(action)


gem.register("game:WaitingSudoku-v0", f"{__name__}:WaitingSudoku", clues=10, scale=4, max_turns=10**9)
