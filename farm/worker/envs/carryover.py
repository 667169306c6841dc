"""What an env carries from one episode into the next, and whether a checkpoint holds all of it."""

from __future__ import annotations

from typing import Any

import gymnasium

from farm.worker.envs import checkpoint, forgetful


class Carryover:
    """It lives as long as the env, which under --reuse is longer than a lease."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.exact = forgetful.is_forgetful(env)  # a checkpoint holds all of it
        self.spoiled_by = ""  # what a holder did to end that
        self.assigned: list[str] = []  # attributes that a holder has set, latest last
        self.reached = False  # a holder has called or set a dotted name, which may lead to a module
        self._env = env

    def note_call(self, name: str) -> None:
        if name.removeprefix("unwrapped.") not in forgetful.READERS:
            self._note_change(name)
            self.spoil(f"the call of {name!r}")

    def note_assignment(self, name: str) -> None:
        self._note_change(name)
        self.assigned = [other for other in self.assigned if other != name] + [name]

    def check_assignments(self) -> None:
        """Before each checkpoint, since the env may have put anything under those names by then."""
        if self.exact:
            held = checkpoint.attribute_values(self._env, self.assigned)
            for name in self.assigned:
                if name not in held:
                    self.spoil(f"the assignment to {name!r}")

    def _note_change(self, name: str) -> None:
        self.reached = self.reached or "." in name.removeprefix("unwrapped.")

    def spoil(self, cause: str) -> None:
        if self.exact:
            self.exact, self.spoiled_by = False, cause
