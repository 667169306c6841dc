"""What a trainer does. Each operation is given a `Pair`: a remote env and its twin. `on` says which one."""

import contextlib
import copy
import math
import pickle
import time
from collections import deque
from functools import partial

import numpy as np

import farm_client
from programs import simulators, twins
from programs.language import Vocabulary
from programs.settings import EXPLORED
from programs.sites import GRACE
from programs.striking import Interrupted

operation = OPERATIONS = Vocabulary(on=(0, 0, 1, 2))
MOST_ENVS = 3


def vector(setting):
    return setting.client == "vector"


def explored(setting):
    return setting.env in EXPLORED


def played(setting):
    return vector(setting) and not explored(setting)


def unadapted(setting):
    return setting.offers("assign")


def copyable(setting):
    return setting.copyable


@operation(20, count=(1, 3, 10, 30))
def steps(pair, count):
    with pair.stepping():
        for _ in range(count):
            pair.step()


@operation(4, seed=(None, 1, 2))
def reset(pair, seed):
    pair.reset(seed)


@operation(2, when=vector, every=(2, 3))
def reset_some(pair, every):
    mask = np.arange(pair.setting.envs) % every == 0
    pair.both(lambda env: env.reset(options={"reset_mask": mask.copy()}))


@operation(8, when=vector, count=(1, 4, 20), batch=(1, 2, 3))
def first_ready(pair, count, batch):
    """Each env takes `count` steps, at its own pace."""
    envs, size = pair.remote, pair.setting.envs
    actions, taken = pair.random.integers(2, size=(count, size)), np.zeros(size, int)

    def send(ids):
        own = pair.client.as_actions(actions[taken[ids], ids])
        try:
            pair.attempt(envs.send, own, ids)
        except Interrupted:
            try:
                envs.send(own, ids)
            except ValueError as error:
                assert "under way" in str(error)

    with pair.stepping():
        expected = [pair.twin.step(pair.client.as_actions(row)) for row in actions]
        send(np.arange(size))
        while out := np.count_nonzero(taken < count):
            step = pair.insist(envs.recv, min(batch, out))
            ids = step[4].pop("env_id")
            for row, index in enumerate(ids):
                pair.compare(_row(step, row), _row(expected[taken[index]], index), transitions=1)
            taken[ids] += 1
            send(ids[taken[ids] < count])


def _row(step, index):
    def own(info):
        keys = sorted(key for key in info if f"_{key}" in info and info[f"_{key}"][index])
        return {key: own(info[key]) if isinstance(info[key], dict) else info[key][index] for key in keys}

    return *simulators.row_of(step[:4], index), own(step[4])


@operation(
    24,
    when=played,
    count=(1, 2, 4, 6, 8),
    length=(1, 4, 16, 40),
    in_flight=(1, 2, 2),
    learns=(False, True),
    recurrent=(False, True),
    sampled=(False, True),
    onnx=(False, False, True),
)
def rollouts(pair, count, length, in_flight, learns, recurrent, sampled, onnx):
    if pair.setting.env == "nested":  # a distribution and the graph are for one array
        sampled = onnx = False
    policy = (twins.OnnxPolicy if onnx else twins.Policy)(sampled, recurrent)
    pending, transitions = deque(), length * pair.setting.envs
    with pair.stepping():
        for number in range(1, count + 1):
            policy.weights += pair.random.normal(size=2) * learns
            if in_flight == 1:
                pair.both(lambda env: twins.contents(env.rollout(policy, length)), transitions)
                continue
            pending.append((pair.remote.rollout_async(policy, length), pair.twin.rollout(policy, length)))
            while len(pending) >= (in_flight if number < count else 1):
                rollout, expected = pending.popleft()
                pair.compare(twins.contents(pair.insist(rollout.result)), expected, transitions)


@operation(24, when=explored, count=(1, 2, 6), length=(1, 4, 16, 40), way=(0, 1, 2))
def explore(pair, count, length, way):
    policy = twins.explorer(pair.setting.env, way)
    with pair.stepping():
        for _ in range(count):
            pair.both(lambda env: twins.contents(env.rollout(policy, length)), length * pair.setting.envs)


@operation(3, when=played, segments=(1, 12), on_farm=(False, True))
def collect(pair, segments, on_farm):
    """The collector runs ahead of its reader, so afterwards the envs start afresh."""
    policy, envs = twins.Policy(), copy.deepcopy(pair.twin.envs)
    seen = [env.reset(seed=index)[0] for index, env in enumerate(envs)]

    def act(observations):
        return policy.function(observations)[0]

    with farm_client.collect(pair.remote, policy if on_farm else act, 4, seed=0) as collector:
        for _ in range(segments):
            segment = pair.insist(collector.get)
            index, rows = segment.env_id, []
            for _ in range(len(segment)):
                action = simulators.row_of(act(simulators.stacked([seen[index]])), 0)
                following, reward, *flags, _ = envs[index].step(action)
                rows.append((seen[index], action, np.float64(reward)))
                seen[index] = envs[index].reset()[0] if any(flags) else following
            actual = segment.observations, segment.actions, segment.rewards
            end = [segment.next_observation, segment.terminated, segment.truncated]
            last = simulators.row_of(simulators.stacked([following]), 0)
            pair.compare(
                (actual, end), (simulators.stacked(rows), [last, *flags]), len(segment), restarts=True
            )
    pair.reset(pair.setting.seed)


@operation(4, when=vector, seeds=(1, 5, 12), way=("farm", "trainer", "chunks"))
def evaluate(pair, seeds, way):
    """The vector goes on from where it was, unless it got no snapshot."""
    envs, allowances, landed = (
        copy.deepcopy(pair.twin.envs),
        pair.faults.allowances,
        pair.faults.keyboard.landed,
    )
    pair.was_evaluated = True
    _evaluate(pair, pair.remote, [envs[seed % len(envs)] for seed in range(seeds)], way)
    was_struck = allowances or pair.faults.keyboard.landed > landed or pair.faults.deaths
    if was_struck or pair.setting.quota or not pair.setting.forkable:
        pair.reset(pair.setting.seed)


@operation(3, when=unadapted, seeds=(1, 3), way=("farm", "trainer", "chunks"), num_envs=(1, 2))
def evaluate_tasks(pair, seeds, way, num_envs):
    trainer, client = pair.trainer, pair.client
    if trainer.has_room(1):
        task = farm_client.Task(client.id, **client.kwargs, call_timeout=trainer.options()["call_timeout"])
        envs = [client.local_env() for _ in range(seeds)]
        _evaluate(pair, task, envs, way, address=trainer.address, num_envs=num_envs)


def _evaluate(pair, played, envs, way, **more):
    """`envs` has the twin that plays each seed."""
    policy, chunk, expected = twins.Policy(), 3 if way == "chunks" else None, []

    def act(observations):
        actions = policy.function(observations)[0]
        return simulators.on_leaves(lambda one: one[:, None].repeat(chunk, 1), actions) if chunk else actions

    for seed, env in enumerate(envs):
        (seen, _), total, length, ended = env.reset(seed=seed), 0.0, 0, False
        while not ended:
            if length % (chunk or 1) == 0:
                action = simulators.row_of(policy.function(simulators.stacked([seen]))[0], 0)
            seen, reward, *flags, _ = env.step(action)
            total, length, ended = total + reward, length + 1, any(flags)
        expected.append((total, length))
    since = len(pair.faults.deaths)
    call = partial(
        farm_client.evaluate, played, policy if way == "farm" else act, range(len(envs)), chunk=chunk
    )
    for episode, own in zip(pair.insist(partial(call, **more)).episodes, expected, strict=True):
        if episode.end != "failed" or len(pair.faults.deaths) - since < 2:
            pair.compare((episode.reward, episode.length), own, own[1], restarts=not more)


@operation(5, when=lambda setting: unadapted(setting) and setting.env != "cartpole")
def call(pair):
    pair.both(lambda env: env.call("push", 0.25))


@operation(5, when=lambda setting: unadapted(setting) and setting.env != "guest")
def apply(pair):
    pair.both(lambda env: env.apply(simulators.shove, 0.01))


@operation(4, when=unadapted, value=(5.0, 20.0))
def assign(pair, value):
    pair.insist(pair.client.assign, pair.remote, "force_mag", value, after_crashes=True)
    pair.client.assign(pair.twin, "force_mag", value)


@operation(3, seconds=(0.05, 0.05, 0.6, 0.6, GRACE + 1.5))
def learn(pair, seconds):
    """The trainer makes no call."""
    time.sleep(seconds)


@operation(30, when=lambda setting: setting.env == "logged")
def fetch(pair):
    """Each env's last position must have come, whichever worker or copy wrote it down."""
    try:
        pair.insist(pair.remote.fetch)
    except farm_client.FarmUnavailable:
        if not pair.may_be_lost():
            raise
    for index, part in enumerate(() if pair.may_be_lost() else pair.client.parts(pair.twin)):
        logs = (path for name in (index, f"{index}-*") for path in pair.trainer.fetched.glob(f"{name}/walk*"))
        assert any(part.unwrapped.line in path.read_text() for path in logs), f"env {index} lacks a line"


@operation(3)
def restart(pair):
    """A seeded reset leaves the twin as good as new."""
    pair.insist(pair.remote.restart, after_crashes=True)
    pair.reset(pair.setting.seed)


@operation(3, when=vector, which=(0, 1, 4))
def restart_one(pair, which):
    mask = np.arange(pair.setting.envs) == which % pair.setting.envs
    with contextlib.suppress(farm_client.FarmFull):  # it has too many workers that envs are leaving
        pair.insist(pair.remote.select(np.flatnonzero(mask).tolist()).restart)
    actual = pair.insist(lambda: pair.remote.reset(seed=1, mask=mask))
    pair.compare(actual, pair.twin.reset(seed=1, options={"reset_mask": mask}))


@operation(4, when=lambda setting: setting.copyable and setting.on_crash == "replay")
def portable_snapshot(pair):
    copies = {"restore", "fork", "resume"} & {line.name for line in pair.trainer.program.lines}
    try:
        snapshot = pair.insist(lambda: pair.remote.snapshot(portable=True))
        pair.trainer.snapshots.append(pair.saved_as(snapshot, math.inf))
    except farm_client.CannotSnapshot as error:
        is_restored = pair.was_evaluated and "goes on from a fork" in str(error)
        if not ("has no history" in str(error) and (pair.setting.journal or copies or is_restored)):
            raise


@operation(8, when=copyable, keep=(None, 600))
def snapshot(pair, keep):
    with pair.unless_refused():
        pair.trainer.snapshots.append(pair.saved_as(pair.attempt(pair.remote.snapshot, keep), keep))


@operation(12, when=copyable, which=(0, 1))
def restore(pair, which):
    if saved := _saved(pair, which):
        with pair.unless_gone(saved):
            since = len(pair.faults.deaths)
            pair.insist(pair.remote.restore, saved.snapshot, after_crashes=True)
            pair.become(saved, since)


@operation(6, when=copyable, count=(1, 2))
def fork(pair, count):
    # With no room at all it is refused at once, unless a full disk makes it a copy by history. That would
    # wait for room, as does one with too little.
    trainer = pair.trainer
    is_refused = count == 1 and all(line.name != "fill_disk" for line in trainer.program.lines)
    if len(trainer.pairs) + count <= MOST_ENVS and (is_refused or trainer.has_room(count)):
        with pair.unless_refused():
            since = len(pair.faults.deaths)
            for remote in pair.attempt(pair.remote.fork, count):
                pair.trainer.add(remote).become(pair.saved_as(None, None), since)


@operation(6, when=copyable, which=(0, 1), pickled=(False, True))
def resume(pair, which, pickled):
    trainer = pair.trainer
    if len(trainer.pairs) < MOST_ENVS and (saved := _saved(pair, which)) and trainer.has_room(1):
        with pair.unless_refused(), pair.unless_gone(saved):
            since = len(pair.faults.deaths)
            snapshot = pickle.loads(pickle.dumps(saved.snapshot)) if pickled else saved.snapshot
            trainer.add(pair.attempt(pair.client.resume, snapshot, trainer.address)).become(saved, since)


@operation(2, when=copyable, which=(0, 1))
def close_snapshot(pair, which):
    if snapshots := pair.trainer.snapshots:
        pair.trainer.close_snapshot(snapshots[which % len(snapshots)])


@operation(2, when=copyable)
def close(pair):
    if len(pair.trainer.pairs) > 1:
        pair.trainer.close(pair)


def _saved(pair, which):
    """One of the snapshots, the newest first. If there is none, it is taken now and left behind by a step."""
    snapshots = pair.trainer.snapshots
    if not snapshots:
        snapshot(pair, None)
        steps(pair, 1)
    return snapshots[-1 - which % len(snapshots)] if snapshots else None
