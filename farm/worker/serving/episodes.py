"""The requests of an evaluation. Each is for some of the envs, and no env resets by itself in them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Annotated, Any

import msgspec

from farm.worker.envs import episodes, videos
from farm.worker.envs.kinds.interface import Step
from farm.worker.envs.member import Member, step_each
from farm.worker.serving import rollouts
from farm.worker.serving.groups import EnvGroup, PackedGroup, Rows
from farm_client.protocol import batches
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.frames import Outgoing
from farm_client.protocol.messages import fields
from farm_client.protocol.rollouts import Played
from farm_client.protocol.values import with_arrays

_Count = Annotated[int, msgspec.Meta(ge=0)]
_put_back: weakref.WeakKeyDictionary[Member, Callable[[], None]] = weakref.WeakKeyDictionary()


def evaluate(group: EnvGroup, begins: bool, remember: bool) -> list[Any]:
    """Before the first episode, and after the last."""
    has_opengl = episodes.has_opengl()

    def one(env: Member) -> Any:
        if remember:
            _put_back[env] = episodes.remember(env.env, with_globals=group.lease.owns_globals)
        if not begins:
            videos.finish(env.env)
            _put_back.pop(env, lambda: None)()
        return fields(episodes.facts(env.env, has_opengl))

    return group.each(one, _packed(group).present())


def begin(group: EnvGroup, starts: dict[int, tuple[_Count, Any]]) -> Rows:
    def reset(env: Member) -> Step:
        seed, options = starts[env.index]
        episodes.seed(env.simulator, seed, with_globals=group.lease.owns_globals)
        return env.reset(seed, options)

    return group.rows_of(group.each(reset, _packed(group).present(starts)))


def advance(
    group: EnvGroup, counts: dict[int, _Count], actions: Any, rendered: list[int]
) -> tuple[Any, Rows]:
    """`actions` is a batch with so many for each env, env by env. With none, it only renders."""
    group, lease = _packed(group), group.lease
    each = [] if actions is None else [*batches.unstack(group.batched_action_space, actions)]
    if len(each) != sum(counts.values()):
        raise ProtocolError("A request's actions differ from its counts.")
    chunks, at, played = {}, 0, Played()
    frames: dict[int, list[Any]] = {index: [] for index in rendered}
    for index, count in counts.items():
        chunks[index], at = each[at : at + count], at + count
    _draw(group, [env for env in group.present(counts) if not counts[env.index]], frames)
    envs = stepped = [env for env in group.present(counts) if counts[env.index]]
    with lease.without_autoreset():
        while envs and not (lease.notes and lease.notes.failures):
            lease.progress.renew()
            done, start = len(played.outcomes), monotonic()
            _, envs = step_each(envs, [chunks[env.index][done] for env in envs], lease)
            lease.count_step_time(start)
            _draw(group, envs, frames)
            if envs := [env for env in envs if counts[env.index] > done + 1 and not env.has_ended]:
                steps = [rollouts.outcome_of(env.last) for env in envs if env.last]
                played.outcomes.append(group.outcomes(envs, steps))
    record = fields(played) | {"frames": frames} if played.outcomes or frames else None
    return record, group.rows_of([(env.index, env.last) for env in stepped if env.last])


def reply_with_played(group: EnvGroup, result: tuple[Any, Rows]) -> Outgoing:
    """Each env's last step is in the batch, and those before it are in the record."""
    record, rows = result
    if record is None:
        return group.reply_with_rows(rows)
    return group.reply([record, *_packed(group).stack(rows)], functools.partial(rollouts.travelling, group))


def settle(group: EnvGroup, may_go_on: dict[int, bool]) -> list[Any]:
    """For episodes that the statistics wrapper has not reported: they were cut, or only a life has ended."""

    def one(env: Member) -> Any:
        before = episodes.totals(env.env)
        if before and may_go_on[env.index]:
            observation, *_, info = env.reset_here()
            if (after := episodes.totals(env.env)) and after[1] >= before[1]:
                return before, (with_arrays(observation), group.lease.travelling(info))
        return before, None

    return group.each(one, _packed(group).present(may_go_on))


def _draw(group: EnvGroup, envs: list[Member], frames: dict[int, list[Any]]) -> None:
    """A video is not worth an episode, so a failure is only a warning."""
    for env in envs if frames else ():
        if env.index in frames and env.last:
            group.lease.progress.renew()
            try:
                frames[env.index].append(episodes.frame(env.env, env.last[0]))
            except Exception as error:
                group.lease.warn(f"cannot be recorded on video ({type(error).__name__}: {error}).")


def _packed(group: EnvGroup) -> PackedGroup:
    if not isinstance(group, PackedGroup):
        raise ProtocolError("An evaluation needs envs that are not a native vector.")
    return group
