"""The table of requests. CLOSE is not in it: it ends the stream, which is the server's job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from farm.worker.serving import arguments, attributes, recovery, replies, rollouts, stepping
from farm.worker.serving.arguments import reader
from farm.worker.serving.built_envs import BuiltEnvs
from farm.worker.serving.host import Host
from farm_client.protocol.errors import Failure, ProtocolError
from farm_client.protocol.frames import Outgoing
from farm_client.protocol.messages import Notes, Op, fields
from farm_client.protocol.replies import decode_action, encode_reply
from farm_client.protocol.rollouts import RolloutRequest
from farm_client.protocol.values import Message


class Request(NamedTuple):
    read: Callable[[Message], Any]  # decodes and checks the arguments
    run: Callable[[Any, Any], Any]  # takes the `Host` and the arguments
    reply: Callable[[Any, Any], Outgoing]  # takes the `Host` and what `run` returned
    on_host: bool = True  # if not, those two take the `BuiltEnvs`, which may have no host yet


def answer(built: BuiltEnvs, op: int, message: Message) -> Outgoing:
    try:
        read, run, reply, on_host = _REQUESTS.get(op) or _unknown(op)
        target = built.host if on_host else built
        if target is None:
            raise ProtocolError(_NOT_BUILT)
        return reply(target, run(target, read(message)))
    except Exception as error:
        if built.host:
            return replies.failure(built.host, error)
        return encode_reply([], Notes([Failure.of(error, built.unbuilt if op == Op.BUILD else None)]))


def _unknown(op: int) -> Request:
    raise ProtocolError(f"This farm does not know request {op}.")


def _set_up(built: BuiltEnvs, request: arguments.SetUp) -> list[Any]:
    if built.host:
        raise ProtocolError("A worker must be set up before its envs are built.")
    return [built.set_up(request.code, request.surroundings)]


def _prepare(built: BuiltEnvs, request: arguments.Prepare) -> list[Any]:
    return [built.prepare(request.env)]


def _build(built: BuiltEnvs, request: arguments.BuildEnvs) -> list[Any]:
    if built.host:
        raise ProtocolError("The lease's envs have been built already. Acquire another lease for others.")
    built.begin_lease(request.build)
    return [fields(built.describe())]


def _describe(built: BuiltEnvs, request: arguments.Describe) -> list[Any]:
    assigned = {env.index: env.assigned() for env in _host_of(built).present()}
    return [fields(built.describe()), assigned]


def _snapshot(built: BuiltEnvs, request: arguments.TakeSnapshot) -> list[Any]:
    host = _host_of(built)
    return [(built.snapshots.take(host, request.keep, request.key), [env.index for env in host.present()])]


def _keep_snapshots(built: BuiltEnvs, request: arguments.KeepSnapshots) -> list[Any]:
    built.snapshots.keep_for_replay(request.ids)
    return []


def _resume(built: BuiltEnvs, request: arguments.Resume) -> list[Any]:
    """The first request to a copy. Gives the description now, and the spaces as built if they differ."""
    host = _host_of(built)
    built.check_allowed()
    if request.snapshot and built.schedule:
        built.snapshots.take_for_replay(host)
    if not request.describe:
        return []
    now, as_built = built.describe(), (host.observation_space, host.action_space)
    same = now.observation_space is as_built[0] and now.action_space is as_built[1]
    return [(fields(now), None if same else as_built)]


def _rollout(built: BuiltEnvs, request: RolloutRequest) -> Outgoing:
    return built.rollouts(_host_of(built)).run(request)


def _continue(built: BuiltEnvs, request: arguments.Continue) -> Outgoing:
    host = _host_of(built)
    resets = recovery.continue_envs(host, request)
    if not request.rollout:
        return recovery.reply_to_continue(host, request.op, resets)
    done = {index: steps for index, (steps, _) in request.unfinished.items()}
    return built.rollouts(host).run(request.rollout, done, resets, request.most_steps)


def _as_it_is(built: BuiltEnvs, reply: Outgoing) -> Outgoing:
    return reply


def _host_of(built: BuiltEnvs) -> Host:
    if not built.host:
        raise ProtocolError(_NOT_BUILT)
    return built.host


def _reply_for_built(built: BuiltEnvs, results: list[Any]) -> Outgoing:
    return replies.values(built.host, results) if built.host else encode_reply(results)


def _replay(built: BuiltEnvs, request: arguments.Replay) -> list[Any]:
    recovery.replay(host := _host_of(built), request, _run_again)
    built.snapshots.after_replay(host)
    return []


def _run_again(host: Host, op: int, message: Message) -> Any:
    request = _REQUESTS[op]
    return request.run(host, request.read(message))


_NOT_BUILT = "The lease's env has not been built yet."
_REQUESTS: dict[int, Request] = {
    Op.SET_UP: Request(reader(arguments.SetUp), _set_up, _reply_for_built, on_host=False),
    Op.PREPARE: Request(reader(arguments.Prepare), _prepare, _reply_for_built, on_host=False),
    Op.BUILD: Request(reader(arguments.BuildEnvs), _build, _reply_for_built, on_host=False),
    Op.DESCRIBE: Request(reader(arguments.Describe), _describe, _reply_for_built, on_host=False),
    Op.SNAPSHOT: Request(reader(arguments.TakeSnapshot), _snapshot, _reply_for_built, on_host=False),
    Op.KEEP_SNAPSHOTS: Request(
        reader(arguments.KeepSnapshots), _keep_snapshots, _reply_for_built, on_host=False
    ),
    Op.RESUME: Request(reader(arguments.Resume), _resume, _reply_for_built, on_host=False),
    Op.RESET: Request(reader(arguments.Reset), stepping.reset, replies.reset),
    Op.STEP: Request(decode_action, stepping.step, replies.step),
    Op.STEP_MANY: Request(reader(list), stepping.step_many, replies.steps),
    Op.RESET_BATCH: Request(reader(arguments.ResetBatch), stepping.reset_batch, replies.batch),
    Op.STEP_BATCH: Request(arguments.read_step_batch, stepping.step_batch, replies.batch),
    Op.ROLLOUT: Request(reader(RolloutRequest), _rollout, _as_it_is, on_host=False),
    Op.PLAY: Request(reader(arguments.Play), rollouts.play, replies.values),
    Op.CALL: Request(reader(arguments.Call), attributes.call, replies.values),
    Op.APPLY: Request(reader(arguments.Apply), attributes.apply, replies.values),
    Op.GET: Request(reader(arguments.Attribute), attributes.get, replies.values),
    Op.HAS: Request(reader(arguments.Attribute), attributes.has, replies.values),
    Op.SET: Request(reader(arguments.Set), attributes.assign, replies.values),
    Op.SPACE: Request(reader(arguments.AskSpace), attributes.ask_space, replies.values),
    Op.RESTORE: Request(reader(arguments.Restore), recovery.restore, replies.values),
    Op.REPLAY: Request(reader(arguments.Replay), _replay, _reply_for_built, on_host=False),
    Op.LOSE: Request(reader(arguments.Lose), recovery.lose, replies.values),
    Op.CONTINUE: Request(reader(arguments.Continue), _continue, _as_it_is, on_host=False),
}
