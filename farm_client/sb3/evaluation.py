"""Stable-Baselines3's `evaluate_policy` and `EvalCallback`, with the episodes played by `evaluate`."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common import callbacks, evaluation
from stable_baselines3.common.vec_env import VecMonitor, is_vecenv_wrapped

from farm_client.evaluation import Episode, evaluate
from farm_client.protocol.errors import FarmError
from farm_client.sb3 import actors
from farm_client.sb3.actors import NotOnFarm
from farm_client.sb3.playback import cannot_load, warn_slow

_warned_of: weakref.WeakSet[Any] = weakref.WeakSet()  # envs


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
) -> Any:
    """Takes the place of Stable-Baselines3's, and has the farm play the episodes. `model` may be a plain one.

    Each episode gets a seed, which follows from that of the envs. Afterwards the envs have been reset.
    """
    # That of `EvalCallback` reads only the last step of an episode.
    logs_success = getattr(callback, "__func__", None) is callbacks.EvalCallback._log_success_callback
    try:
        if render or (callback and not logs_success):
            raise NotOnFarm("`render` and `callback` need each step here. Leave them out.")
        episodes = _play(model, env, n_eval_episodes, deterministic)
    except NotOnFarm as reason:
        if env not in _warned_of:
            _warned_of.add(env)
            warn_slow("evaluate_policy", str(reason))
        options = deterministic, render, callback, reward_threshold, return_episode_rewards, warn
        return evaluation.evaluate_policy(model, env, n_eval_episodes, *options)
    for episode in episodes:
        if callback:
            callback({"info": episode.info, "done": True}, {})
    returns, lengths = [one.reward for one in episodes], [one.length for one in episodes]
    mean = np.mean(returns)
    if reward_threshold is not None and not mean > reward_threshold:
        raise AssertionError(f"Mean reward below threshold: {mean:.2f} < {reward_threshold:.2f}")
    return (returns, lengths) if return_episode_rewards else (mean, np.std(returns))


def _play(model: Any, env: Any, count: int, deterministic: bool) -> Sequence[Episode]:
    base, _ = actors.unwrap(env)
    if is_vecenv_wrapped(env, VecMonitor):
        raise NotOnFarm("VecMonitor counts episodes at the trainer. Leave it out: each env has a Monitor.")
    if any(base._options):
        raise NotOnFarm("set_options is for a reset of the trainer's. Pass those values in env_kwargs.")
    policy = actors.policy_of(model, env, predicting=True, deterministic=deterministic)
    if isinstance(model, DQN):
        policy = policy.with_epsilon(model.exploration_rate)
    seeds = base._episode_seeds(count)
    try:  # SB3 cuts no episode
        played = evaluate(base._inner(), policy, seeds, max_steps=sys.maxsize, deterministic=deterministic)
    except (FarmError, ValueError) as error:  # the latter if the graph differs from the network
        if isinstance(error, FarmError) and not cannot_load(error):
            raise
        raise NotOnFarm(str(error).partition("\n")[0]) from error
    for episode in played.episodes:
        base._write_episode(episode.id % base.num_envs, episode.info.get("episode"))
    base.reset()  # envs that cannot be forked are not put back, and callers expect to step on
    return played.episodes


class EvalCallback(callbacks.EvalCallback):
    """Stable-Baselines3's `EvalCallback`, with its arguments. The farm plays the episodes."""

    # SB3's own method, which has no hook but the global name that it calls.
    _on_step = types.FunctionType(
        callbacks.EvalCallback._on_step.__code__, vars(callbacks) | {"evaluate_policy": evaluate_policy}
    )
