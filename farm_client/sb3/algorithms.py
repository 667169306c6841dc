"""Stable-Baselines3's algorithms, with their actions chosen on the farm. Learning is theirs, unchanged."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import obs_as_tensor

from farm_client.policy import Policy
from farm_client.rollout import Rollout
from farm_client.sb3 import actors
from farm_client.sb3.playback import Playback, each_array, rows_of

ACTOR_LAG = 64
_BATCH_NUMBERS = 1 << 20  # in the observations of one forward pass


class _OnFarm(BaseAlgorithm):
    _playback: Playback | None = None

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_playback"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_playback"}

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        goes_on = self._last_obs is not None  # as after `load(force_reset=False)`
        prepared = super()._setup_learn(*args, **kwargs)
        self._playback_in(self.env, self.num_timesteps // self.n_envs if goes_on else 0).end()
        return prepared

    def _playback_in(self, env: Any, taken: int = 0) -> Playback:
        if self._playback is None or self._playback.env is not env:
            on_policy = isinstance(self, OnPolicyAlgorithm)
            self._playback = Playback(env, type(self).__name__, taken, on_policy=on_policy)
        return self._playback

    def _begun(self, env: Any, callback: Any) -> Playback:
        """It begins only now, since `_on_training_start` may give a callback the envs."""
        playback = self._playback_in(env)
        if not playback.has_begun and (last := playback.begin(self._check_fit, callback)):
            self._last_obs, _, self._last_episode_starts, _ = last
            if self._vec_normalize_env is not None:
                self._last_original_obs = self._vec_normalize_env.get_original_obs()
        return playback

    def _check_fit(self) -> None:
        raise NotImplementedError


class _OnPolicy(_OnFarm, OnPolicyAlgorithm):
    """Each of its rollouts is played with the present weights.

    Attributes:
        num_timesteps: The steps that it has collected, in all envs together.
    """

    def collect_rollouts(self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Internal. SB3's loop has no hook for the actions. Callbacks read these variables by its names."""
        if (playback := self._begun(env, callback)).is_over:
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        self.policy.set_training_mode(False)
        rollout_buffer.reset()
        callback.on_rollout_start()
        for n_steps in range(n_rollout_steps):
            obs_tensor, actions, clipped_actions, values, log_probs, following = self._choose(
                playback, n_rollout_steps - n_steps
            )
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            if following is not None:
                new_obs = following
            self.num_timesteps += env.num_envs
            callback.update_locals(locals())
            if not playback.show(callback.on_step):
                return False
            self._update_info_buffer(infos, dones)
            if isinstance(self.action_space, spaces.Discrete):
                actions = actions.reshape(-1, 1)
            for idx, done in enumerate(dones):
                final = infos[idx].get("terminal_observation") if done else None
                if final is not None and infos[idx].get("TimeLimit.truncated", False):
                    terminal_obs = self.policy.obs_to_tensor(final)[0]
                    with torch.no_grad():
                        terminal_value = self.policy.predict_values(terminal_obs)[0]
                    rewards[idx] += (self.gamma * terminal_value).item()
            rollout_buffer.add(self._last_obs, actions, rewards, self._last_episode_starts, values, log_probs)
            self._last_obs, self._last_episode_starts = new_obs, dones
        n_steps = n_rollout_steps
        with torch.no_grad():
            values = self.policy.predict_values(obs_as_tensor(new_obs, self.device))
        rollout_buffer.compute_returns_and_advantage(last_values=values, dones=dones)
        callback.update_locals(locals())
        callback.on_rollout_end()
        return True

    def _check_fit(self) -> None:
        actors.distribution_of(self, predicting=False)

    def _choose(self, playback: Playback, left: int) -> tuple[Any, ...]:
        """The last is the next observation as the farm's policy saw it, if it has."""

        def plan(steps: int) -> tuple[Policy, int]:
            return actors.policy_of(self, playback.env, predicting=False), steps

        step = playback.next(left, 0, plan, lambda rollout: self._evaluated(rollout, playback.layers))
        if step:
            self._last_obs, following, actions, values, log_probs = step.notes
        tensor = obs_as_tensor(self._last_obs, self.device)  # type: ignore[arg-type]
        if step:
            return tensor, actions, step.actions, values, log_probs, following
        with torch.no_grad():
            chosen, values, log_probs = self.policy(tensor)
        clipped = actions = chosen.cpu().numpy()
        if isinstance(space := self.action_space, spaces.Box):
            clipped = np.clip(actions, space.low, space.high)
        return tensor, actions, clipped, values, log_probs, None

    def _evaluated(self, rollout: Rollout, layers: list[Any]) -> Iterator[Any]:
        """Values and log-probabilities come from the code that learning uses, so its first ratio is 1.

        No step has passed the wrappers since the rollout began, so they have the statistics that it had.
        """
        shape = rollout.rewards.shape
        raw = each_array(lambda array: array.reshape(-1, *array.shape[2:]), rollout.observations)
        seen, actions = actors.as_seen(raw, layers), rollout.extras.get("unclipped", rollout.actions)
        if isinstance(self.action_space, spaces.Box | spaces.MultiBinary):
            actions = actions.astype(np.float32)
        flat = actions.reshape(-1) if actions.ndim == 2 else actions.reshape(math.prod(shape), -1)
        size, outputs = max(_BATCH_NUMBERS // spaces.flatdim(self.observation_space), self.n_envs), []
        for rows in (slice(start, start + size) for start in range(0, len(flat), size)):
            batch = obs_as_tensor(each_array(lambda array, rows=rows: array[rows], seen), self.device)
            with torch.no_grad():
                taken = torch.as_tensor(flat[rows], device=self.device)
                outputs.append(self.policy.evaluate_actions(batch, taken)[:2])
        values, log_probs = (torch.cat(column) for column in zip(*outputs, strict=True))
        each = list(rows_of(each_array(lambda array: array.reshape(*shape, *array.shape[1:]), seen)))
        following = [*each[1:], None]
        return zip(each, following, actions, values.view(*shape, 1), log_probs.view(shape), strict=True)


class _OffPolicy(_OnFarm, OffPolicyAlgorithm):
    """It learns while the farm takes the next steps.

    Attributes:
        actor_lag: How many steps of each env the farm may take with weights that have since been updated.
    """

    def __init__(self, *args: Any, actor_lag: int = ACTOR_LAG, **kwargs: Any) -> None:
        self.actor_lag = _checked_lag(actor_lag)
        super().__init__(*args, **kwargs)

    def collect_rollouts(self, env: Any, callback: Any, *args: Any, **kwargs: Any) -> Any:
        """Internal. SB3's own loop, in which `_sample_action` finds the farm's actions."""
        collect = functools.partial(super().collect_rollouts, env, callback, *args, **kwargs)
        return self._begun(env, callback).show(collect)

    def _check_fit(self) -> None:
        actors.distribution_of(self, predicting=True)
        actors.check_inherited(self, _OffPolicy, "_sample_action")
        # A class that comes after ours in a subclass's bases would be passed over.
        if super()._sample_action.__func__ is not OffPolicyAlgorithm._sample_action:  # type: ignore[attr-defined]
            raise actors.NotOnFarm("a base class has a `_sample_action` of its own. Keep the usual one.")

    def _sample_action(self, learning_starts: int, action_noise: Any = None, n_envs: int = 1) -> Any:
        playback = self._playback
        if playback is None or playback.is_over:
            return super()._sample_action(learning_starts, action_noise, n_envs)

        def plan(steps: int) -> tuple[Policy, int]:
            policy = actors.policy_of(self, playback.env, predicting=True)
            if warm_up > playback.ahead:
                policy, steps = policy.with_epsilon(1), min(steps, warm_up - playback.ahead)
            else:
                policy = self._exploring(policy, self.num_timesteps + (playback.ahead + steps // 2) * n_envs)
            if action_noise is not None and isinstance(self.action_space, spaces.Box):
                policy = actors.with_action_noise(policy, action_noise, self.action_space)
            return policy, steps

        lag, warm_up = (
            _checked_lag(self.actor_lag),
            math.ceil((learning_starts - self.num_timesteps) / n_envs),
        )
        if not (step := playback.next(self._reach(lag, warm_up), lag // 2, plan)):
            return super()._sample_action(learning_starts, action_noise, n_envs)
        is_box = isinstance(self.action_space, spaces.Box)
        return step.actions, self.policy.scale_action(step.actions) if is_box else step.actions

    def _reach(self, lag: int, warm_up: int) -> int:
        """How many steps the present weights may choose: until the next update and `lag` more."""
        assert isinstance(self.train_freq, TrainFreq)
        if self.train_freq.unit != TrainFrequencyUnit.STEP:
            return max(warm_up, 1) + lag
        period = self.train_freq.frequency
        until_update = period - (self.num_timesteps - self._num_timesteps_at_start) // self.n_envs % period
        later = max((self._total_timesteps - self.num_timesteps) / self.n_envs - until_update, 0)
        until_end = until_update + period * math.ceil(later / period)  # the farm stops where `learn` will
        return min(max(until_update, warm_up) + lag, until_end)

    def _exploring(self, policy: Policy, timesteps: int) -> Policy:
        """For a rollout whose middle is at `timesteps`."""
        return policy


def _checked_lag(lag: Any) -> int:
    if not isinstance(lag, numbers.Integral) or int(lag) < 0:
        raise ValueError(f"actor_lag must be a whole number of steps from 0 up, not {lag!r}.")
    return int(lag)


class PPO(_OnPolicy, sb3.PPO):
    """Stable-Baselines3's `PPO`, with its arguments. It collects by rollouts on the farm."""


class A2C(_OnPolicy, sb3.A2C):
    """Stable-Baselines3's `A2C`, with its arguments. It collects by rollouts on the farm."""


class SAC(_OffPolicy, sb3.SAC):
    """Stable-Baselines3's `SAC`, with its arguments and `actor_lag=64`. It collects on the farm."""


class TD3(_OffPolicy, sb3.TD3):
    """Stable-Baselines3's `TD3`, with its arguments and `actor_lag=64`. It collects on the farm."""


class DDPG(_OffPolicy, sb3.DDPG):
    """Stable-Baselines3's `DDPG`, with its arguments and `actor_lag=64`. It collects on the farm."""


class DQN(_OffPolicy, sb3.DQN):
    """Stable-Baselines3's `DQN`, with its arguments and `actor_lag=64`. It collects on the farm."""

    def _exploring(self, policy: Policy, timesteps: int) -> Policy:
        rate = self.exploration_rate  # as a subclass's own `_on_step` has left it
        if type(self)._on_step is sb3.DQN._on_step:
            rate = self.exploration_schedule(max(1 - timesteps / max(self._total_timesteps, 1), 0))
        return policy.with_epsilon(min(max(float(rate), 0), 1))
