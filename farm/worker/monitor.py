"""Episode statistics as Stable-Baselines3 reads them, on a box that has neither it nor torch."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import gymnasium


class Monitor(gymnasium.Wrapper[Any, Any, Any, Any]):
    """It runs here and not at the client, because wrappers around it clip rewards and split episodes."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], info_keywords: Sequence[str] = (), allow_early_resets: bool = True
    ) -> None:
        super().__init__(env)
        self._keywords = info_keywords
        self._allow_early_resets = allow_early_resets
        self._start = time.monotonic()
        self._rewards: list[float] = []
        self._episodes: list[tuple[float, int, float]] = []
        self._steps_before = 0
        self._action_seed: int | None = None

    @property
    def monitor_action_seed(self) -> int | None:
        """Seeds the action space. An attribute, so that one request gives each env its own value."""
        return self._action_seed

    @monitor_action_seed.setter
    def monitor_action_seed(self, seed: int) -> None:
        self._action_seed = seed
        self.action_space.seed(seed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if self._rewards and not self._allow_early_resets:
            raise RuntimeError("The episode has not ended, and monitor_kwargs forbids early resets.")
        self._forget_episode()
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        step = self.env.step(action)
        self._rewards.append(float(step[1]))
        if step[2] or step[3]:
            info = step[4]
            total, length, seconds = sum(self._rewards), len(self._rewards), time.monotonic() - self._start
            self._episodes.append((total, length, seconds))
            self._forget_episode()
            episode = {"r": round(total, 6), "l": length, "t": round(seconds, 6)}
            # A copy, since an env that reuses its dict would report this episode at every later step.
            return *step[:4], {**info, "episode": episode | {key: info[key] for key in self._keywords}}
        return step

    def get_total_steps(self) -> int:
        return self._steps_before + len(self._rewards)

    def get_episode_rewards(self) -> list[float]:
        return [total for total, _, _ in self._episodes]

    def get_episode_lengths(self) -> list[int]:
        return [length for _, length, _ in self._episodes]

    def get_episode_times(self) -> list[float]:
        return [seconds for _, _, seconds in self._episodes]

    def _forget_episode(self) -> None:
        self._steps_before += len(self._rewards)
        self._rewards = []
