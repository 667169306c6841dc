"""What each request does. CLOSE is not here: it ends the stream, which is the server's job.

A new request is a number in `Op`, a handler, and a row in one of the two tables at the end. The handler's
parameters after the first are the request's arguments, which are checked against their annotations. If it
changes an env, its number belongs in `CHANGES` too, so that a replay runs it again.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple, TypeVar, get_type_hints

import msgspec
from msgspec.structs import astuple

from farm.worker.envs.kinds.interface import Step
from farm.worker.serving import attributes, episodes, rollouts
from farm.worker.serving.built_envs import BuiltEnvs
from farm.worker.serving.groups import EnvGroup, Rows
from farm_client.protocol.errors import Failure, ProtocolError
from farm_client.protocol.frames import Outgoing
from farm_client.protocol.messages import (
    BATCHES,
    JOURNALLED,
    Build,
    Notes,
    Op,
    Seconds,
    Surroundings,
    Unfinished,
    fields,
)
from farm_client.protocol.policies import Digest
from farm_client.protocol.replies import decode_action, encode_reply
from farm_client.protocol.rollouts import RolloutRequest
from farm_client.protocol.text import printable
from farm_client.protocol.values import Message, decode, dumps, loads

T = TypeVar("T")
Reply = Callable[[Any, Any], Outgoing]
_NOT_BUILT = "The lease's env has not been built yet."


class Request(NamedTuple):
    read: Callable[[Message], Any]  # decodes and checks the arguments
    run: Callable[[Any, Any], Any]  # takes the group, or the `BuiltEnvs`, and what `read` gave
    reply: Reply  # takes the same, and what `run` gave


def answer(built: BuiltEnvs, op: int, message: Message) -> Outgoing:
    target: EnvGroup | BuiltEnvs | None = built.group
    try:
        if (request := ON_GROUP.get(op)) is None:
            target, request = built, ON_WORKER.get(op)
            if request is None:
                raise ProtocolError(f"This farm does not know request {op}.")
        elif target is None:
            raise ProtocolError(_NOT_BUILT)
        read, run, reply = request
        return reply(target, run(target, read(message)))
    except Exception as error:
        if built.group:
            built.group.fail(error)
            return built.group.reply_with_values([])
        return encode_reply([], Notes([Failure.of(error, built.unbuilt if op == Op.BUILD else None)]))


# Building, and snapshots


def _set_up(built: BuiltEnvs, code: Digest | None, surroundings: Surroundings | None) -> list[Any]:
    if built.group:
        raise ProtocolError("A worker must be set up before its envs are built.")
    return [built.set_up(code, surroundings)]


def _prepare(built: BuiltEnvs, env: str | None) -> list[Any]:
    return [built.prepare(env)]


def _build(built: BuiltEnvs, build: Build) -> list[Any]:
    if built.group:
        raise ProtocolError("The lease's envs have been built already. Acquire another lease for others.")
    built.begin_lease(build)
    return [fields(built.describe())]


def _describe(built: BuiltEnvs) -> list[Any]:
    assigned = {env.index: env.assigned() for env in _group_of(built).present()}
    return [fields(built.describe()), assigned]


def _snapshot(built: BuiltEnvs, keep: Seconds | None, key: str) -> list[Any]:
    """With no key it takes none: the holder saves its history, as it is at this request."""
    group = _group_of(built)
    return [(built.snapshots.take(group, keep, key), [env.index for env in group.present()])] if key else []


def _keep_snapshots(built: BuiltEnvs, ids: list[str]) -> list[Any]:
    built.snapshots.keep_for_replay(ids)
    return []


def _resume(built: BuiltEnvs, describe: bool, snapshot: bool, takes_over: bool = False) -> list[Any]:
    """The first request to a copy. Gives the description now, and the spaces as built if they differ.

    With `snapshot` it takes one at once, for a replay to start from.
    """
    group = _group_of(built)
    built.check_allowed()
    if takes_over:
        built.snapshots.watch.judge.take_over()
    if snapshot and built.schedule:
        built.snapshots.take_for_replay(group)
    if not describe:
        return []
    now, as_built = built.describe(), (group.observation_space, group.action_space)
    same = now.observation_space is as_built[0] and now.action_space is as_built[1]
    return [(fields(now), None if same else as_built)]


# Stepping


def _step_many(group: EnvGroup, actions: list[Any]) -> list[Step]:
    """If a step raises, those before it are the results, and its failure is in the notes."""
    steps = []
    for action in actions:
        group.lease.progress.renew()
        try:
            start = monotonic()
            one = group.step_one(action)
            group.lease.count_step_time(start)
            steps.append(loads(dumps(group.travelling_step(one))))  # the env may reuse its buffers
        except Exception as error:
            group.fail(error)
            break
        if one[2] or one[3]:
            break
    return steps


def _reset_batch(group: EnvGroup, seeds: list[Any], options: Any, mask: Any) -> Rows:
    return group.reset(seeds, options, mask)


class _StepBatch(msgspec.Struct, array_like=True):
    actions: Any
    indices: Any


def _step_batch(group: EnvGroup, request: Any) -> Rows:
    if type(request) is not tuple or len(request) != 2:  # the usual form is spared the check
        request = astuple(_checked(request, _StepBatch))
    actions, indices = request
    return group.step(actions, indices)


def _rollout(built: BuiltEnvs, request: RolloutRequest) -> Outgoing:
    return _rollouts_of(built).run(request)


# Bringing envs to a new worker, after a crash or a recycle


def _load_checkpoints(group: EnvGroup, checkpoints: dict[int, bytes]) -> list[Any]:
    group.each(lambda env: env.load_checkpoint(checkpoints[env.index]), group.pick(checkpoints))
    with group.lease.replay():  # the holder has seen what that did to the spaces
        group.note_spaces()
    return []


def _replay(
    built: BuiltEnvs, starts: dict[int, int], calls: list[tuple[int, int, bytes, bytes]]
) -> list[Any]:
    """Runs old requests again. `starts` has the number of the first call after each env's checkpoint."""
    group = _group_of(built)
    if any(op not in JOURNALLED for _, op, _, _ in calls):
        raise ProtocolError("A journal holds only steps, resets, calls and assignments.")
    envs = group.pick(starts)
    for env in set(group.present()).difference(envs):  # a copy may hold envs that have moved on since
        env.vacate()
    with built.snapshots.replay(group):
        for number, op, tree, blob in calls:
            for env in envs:
                env.join_replay(starts[env.index] <= number)
            group.lease.progress.renew()
            if not built.snapshots.may_repeat(group, op):
                continue
            try:
                read, run, _ = ON_GROUP[op]
                result = run(group, read(Message(tree, blob)))
                if op == Op.STEP_BATCH:
                    group.skip_reply(result)
            except Exception as error:  # it raised the first time too, or the digests will differ
                group.fail(error)
    for env in envs:
        env.join_replay(True)
    return []


def _lose(
    group: EnvGroup, lost: dict[int, tuple[dict[str, Any], tuple[Any, bool] | None]], cause: str, used: bool
) -> list[Any]:
    """`lost` has what `Member.lose` takes. With `used`, the holder had reset or called the envs."""
    group.each(lambda env: env.lose(*lost[env.index], cause, used), group.pick(lost))
    group.lease.take_checkpointed()  # like those of a construction, these must not put off a snapshot
    return []


def _drop(built: BuiltEnvs, indices: list[int]) -> list[Any]:
    built.drop(_group_of(built), indices)
    return []


def _continue(
    built: BuiltEnvs, op: int, rollout: RolloutRequest | None, unfinished: Unfinished, most_steps: int
) -> Outgoing:
    """Runs the resets of suspended envs, and gives the reply that the request `op` has yet to give."""
    group = _group_of(built)
    checkpoints = {index: data for index, (_, data) in sorted(unfinished.items()) if data}
    resets = group.each(lambda env: env.continue_from(checkpoints[env.index]), group.pick(checkpoints))
    if rollout:
        done = {index: steps for index, (steps, _) in unfinished.items()}
        return _rollouts_of(built).run(rollout, done, resets, most_steps)
    if op in BATCHES:
        return group.reply_with_rows(group.rows_of(resets))
    group.note_spaces()
    return group.reply_with_resets([step for _, step in resets])


# The tables


def _group_of(built: BuiltEnvs) -> EnvGroup:
    if not built.group:
        raise ProtocolError(_NOT_BUILT)
    return built.group


def _rollouts_of(built: BuiltEnvs) -> rollouts.Rollouts:
    if not built.rollouts:
        raise ProtocolError(
            "A rollout needs envs that are not a native vector." if built.group else _NOT_BUILT
        )
    return built.rollouts


def _checked(value: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(value, kind)
    except Exception as error:  # msgspec takes an array or a range for a mapping, and lets its errors through
        raise ProtocolError(
            f"A request's arguments are malformed ({kind.__name__}): {printable(str(error))}. "
            "docs/internals/protocol.md has each request's form."
        ) from None


def _reader(kind: type[T]) -> Callable[[Message], T]:
    return lambda message: _checked(decode(message), kind)


def _request(handler: Callable[..., Any], reply: Reply, *, by_name: bool = False) -> Request:
    """Its arguments travel as a tuple, of which further items are ignored, or else `by_name`."""
    hints = get_type_hints(handler, include_extras=True)
    _, *parameters = inspect.signature(handler).parameters.values()
    members = [
        (one.name, hints[one.name], msgspec.NODEFAULT if one.default is one.empty else one.default)
        for one in parameters
    ]
    kind = msgspec.defstruct(handler.__name__.lstrip("_"), members, array_like=not by_name)
    msgspec.json.Decoder(kind)  # what this works out is kept with the class, and so shared by all workers
    return Request(_reader(kind), lambda target, arguments: handler(target, *astuple(arguments)), reply)


def _rows(group: EnvGroup, rows: Rows) -> Outgoing:
    return group.reply_with_rows(rows)


def _results(built: BuiltEnvs, results: list[Any]) -> Outgoing:
    return built.group.reply_with_values(results) if built.group else encode_reply(results)


def _as_it_is(built: BuiltEnvs, reply: Outgoing) -> Outgoing:
    return reply


# Those that need only the lease's envs. A replay can run no others.
ON_GROUP: dict[int, Request] = {
    Op.RESET: _request(EnvGroup.reset_one, EnvGroup.reply_with_resets, by_name=True),
    Op.STEP: Request(decode_action, EnvGroup.step_one, EnvGroup.reply_with_step),
    Op.STEP_MANY: Request(_reader(list), _step_many, EnvGroup.reply_with_steps),
    Op.RESET_BATCH: _request(_reset_batch, _rows),
    Op.STEP_BATCH: Request(decode, _step_batch, _rows),
    Op.PLAY: _request(rollouts.play, EnvGroup.reply_with_values),
    Op.EVALUATE: _request(episodes.evaluate, EnvGroup.reply_with_values),
    Op.BEGIN: _request(episodes.begin, _rows),
    Op.ADVANCE: _request(episodes.advance, episodes.reply_with_played),
    Op.SETTLE: _request(episodes.settle, EnvGroup.reply_with_values),
    Op.CALL: _request(attributes.call, EnvGroup.reply_with_values),
    Op.APPLY: _request(attributes.apply, EnvGroup.reply_with_values),
    Op.GET: _request(attributes.get, EnvGroup.reply_with_values),
    Op.HAS: _request(attributes.has, EnvGroup.reply_with_values),
    Op.SET: _request(attributes.assign, EnvGroup.reply_with_values),
    Op.SPACE: _request(attributes.ask_space, EnvGroup.reply_with_values),
    Op.LOAD_CHECKPOINTS: _request(_load_checkpoints, EnvGroup.reply_with_values),
    Op.LOSE: _request(_lose, EnvGroup.reply_with_values),
}
# Those that take the `BuiltEnvs`, which may have no group yet.
ON_WORKER: dict[int, Request] = {
    Op.SET_UP: _request(_set_up, _results),
    Op.PREPARE: _request(_prepare, _results),
    Op.BUILD: _request(_build, _results),
    Op.DESCRIBE: _request(_describe, _results),
    Op.SNAPSHOT: _request(_snapshot, _results),
    Op.KEEP_SNAPSHOTS: _request(_keep_snapshots, _results),
    Op.RESUME: _request(_resume, _results),
    Op.REPLAY: _request(_replay, _results),
    Op.ROLLOUT: Request(_reader(RolloutRequest), _rollout, _as_it_is),
    Op.DROP: _request(_drop, _results),
    Op.CONTINUE: _request(_continue, _as_it_is),
}
