"""The requests that reset and step envs."""

from __future__ import annotations

import copy
from typing import Any

import gymnasium
import numpy as np

from farm.worker.envs.hosted import Hosted, step_each
from farm.worker.envs.kinds.interface import Step
from farm.worker.serving import arguments, replies
from farm.worker.serving.host import Host
from farm.worker.serving.stacking import Rows, rows_of
from farm_client.protocol import batches
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.values import dumps, loads


def reset(host: Host, request: arguments.Reset) -> list[Step]:
    resets = host.each(lambda env: _reset(host, env, request.seed, request.options), host.present([0]))
    if not host.envs[0].carryover.exact:
        host.note_spaces()
    return [first_step for _, first_step in resets]


def step(host: Host, action: Any) -> Step:
    env = host.envs[0]
    observation, reward, terminated, truncated, info = env.step(action)
    if not env.carryover.exact:  # the sweep shows that exact envs leave their spaces alone
        host.note_spaces(after_step=True)
    host.context.count_steps(host.simulator.size)
    return observation, reward, terminated, truncated, info


def step_many(host: Host, actions: list[Any]) -> list[Step]:
    """If a step raises, those before it are the results, and its failure is in the notes."""
    steps = []
    for action in actions:
        host.context.progress.renew()
        try:
            one = step(host, action)
            steps.append(loads(dumps(replies.travelling_step(host, one))))  # the env may reuse its buffers
        except Exception as error:
            host.fail(error)
            break
        if one[2] or one[3]:
            break
    return steps


def reset_batch(host: Host, request: arguments.ResetBatch) -> Rows:
    seeds, options, mask = request.seeds, request.options, request.mask
    host.check_one_each("seeds", seeds)
    if type(options) is list:
        host.check_one_each("options", options)
    if mask is not None and np.shape(mask) != (len(seeds),):
        raise ProtocolError(f"A reset's mask must have a flag for each of the {len(seeds)} envs.")

    def reset_one(env: Hosted) -> Step:
        if mask is None or mask[env.index]:
            own = options[env.index] if type(options) is list else copy.deepcopy(options)
            return _reset(host, env, seeds[env.index], own)
        if env.last is None:
            raise gymnasium.error.ResetNeeded("It has no episode under way, so reset_mask must include it.")
        return (*env.last[:4], {})

    return rows_of(host, host.each(reset_one, host.present()))


def step_batch(host: Host, request: tuple[Any, Any]) -> Rows:
    actions, indices = request
    if indices is None:
        envs = host.envs
    elif type(indices) is np.ndarray and indices.ndim == 1:
        envs = host.pick(indices.tolist())
    else:
        raise ProtocolError("A step's indices must be None, or an array of them.")
    steps, stepped = step_each(envs, batches.unstack(host.batched_action_space, actions), host.context)
    return steps, indices if stepped is envs else np.array([env.index for env in stepped], np.int64)


def _reset(host: Host, env: Hosted, seed: int | None, options: Any) -> Step:
    if warning := env.simulator.ignored_in_reset(seed, options):
        host.context.warn(warning)
    return env.reset(seed, options)
