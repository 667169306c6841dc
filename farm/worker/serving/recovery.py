"""The requests that bring envs to a new worker, after a crash or a recycle."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from farm.worker.envs.kinds.interface import Step
from farm.worker.serving import arguments, replies
from farm.worker.serving.host import Host
from farm.worker.serving.stacking import rows_of, stack_rewards
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.frames import Outgoing
from farm_client.protocol.messages import BATCHES, JOURNALLED, Op
from farm_client.protocol.values import Message


def restore(host: Host, request: arguments.Restore) -> list[Any]:
    host.each(lambda env: env.restore(request.checkpoints[env.index]), host.pick(request.checkpoints))
    with host.context.replay():  # the holder has seen what that did to the spaces
        host.note_spaces()
    return []


def replay(host: Host, request: arguments.Replay, run: Callable[[Host, int, Message], Any]) -> list[Any]:
    """Runs old requests again, each on the envs whose checkpoints came before it."""
    if any(op not in JOURNALLED for _, op, _, _ in request.calls):
        raise ProtocolError("A journal holds only steps, resets, calls and assignments.")
    envs = host.pick(request.starts)
    for env in set(host.present()).difference(envs):  # a copy may hold envs that have moved on since
        env.vacate()
    with host.context.replay():
        for number, op, tree, blob in request.calls:
            for env in envs:
                env.join_replay(request.starts[env.index] <= number)
            host.context.progress.renew()
            with contextlib.suppress(Exception):  # it raised the first time too, or the digests will differ
                result = run(host, op, Message(tree, blob))
                if op == Op.STEP_BATCH and not host.context.reward_shape:  # a filler may come next
                    stack_rewards(host.context, [step[1] for step in result[0]])
    for env in envs:
        env.join_replay(True)
    return []


def lose(host: Host, request: arguments.Lose) -> list[Any]:
    host.each(
        lambda env: env.lose(*request.lost[env.index], request.cause, request.used), host.pick(request.lost)
    )
    return []


def continue_envs(host: Host, request: arguments.Continue) -> list[tuple[int, Step]]:
    """Runs the resets of those that were suspended."""
    checkpoints = {index: data for index, (_, data) in sorted(request.unfinished.items()) if data}
    resets = host.each(lambda env: env.continue_from(checkpoints[env.index]), host.pick(checkpoints))
    if request.op not in BATCHES:
        host.note_spaces()
    return resets


def reply_to_continue(host: Host, op: int, resets: list[tuple[int, Step]]) -> Outgoing:
    """The reply that the reset or step would have given, had its envs not been suspended."""
    if op in BATCHES:
        return replies.batch(host, rows_of(host, resets))
    if op == Op.STEP and resets:  # a native vector env's autoreset after a crash
        ((_, (observation, *_, info)),) = resets
        return replies.step(host, host.simulator.filler(observation, info, truncated=False))
    return replies.reset(host, [step for _, step in resets])
