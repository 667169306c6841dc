"""A rollout: a run of ordinary steps whose actions the worker chooses, and is journalled as those."""

from __future__ import annotations

import itertools
import sys
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

import gymnasium
import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from farm.worker.envs.kinds.interface import Step
from farm.worker.envs.member import Member, Phase, step_each
from farm.worker.policies import Actor, Memory, PolicyError, PolicyStore
from farm.worker.policies.actor import Proposal
from farm.worker.serving.groups import EnvGroup, PackedGroup
from farm_client.protocol import batches, flat
from farm_client.protocol.errors import ProtocolError
from farm_client.protocol.frames import Outgoing
from farm_client.protocol.messages import Op, fields, parse
from farm_client.protocol.rollouts import (
    KEPT_REQUESTS,
    Choices,
    Played,
    RolloutRequest,
    shapes_of,
    unlike_extras,
)
from farm_client.protocol.values import copy_of, dumps, loads

Extras = dict[str, Any] | None
Choice = tuple[Any, Any, Extras]  # for one step: observations, actions and extras
Share = tuple[Actor, list[int], Proposal]  # for those rows


class _Record(Struct, array_like=True):
    blocks: list[tuple[list[int], int, Any]]  # envs, their number of steps, and the actions
    memories: dict[int, Any]
    until_end: bool = False


class Rollouts:
    """Those of one lease."""

    def __init__(self, group: PackedGroup) -> None:
        self._group = group
        self._store = PolicyStore(group.lease.config, owns_globals=group.lease.owns_globals)
        spaces = {"observations": group.observation_space, "actions": group.action_space}
        self._array_trees = [name for name, space in spaces.items() if batches.forms(space) is not None]
        self._used: deque[set[str]] = deque(maxlen=KEPT_REQUESTS)

    def _take_parts(self, request: RolloutRequest) -> bool:
        """Returns whether all that it needs is here."""
        needed = {digest for policy in request.policies for digest in policy.digests}
        if not self._used or needed != self._used[-1]:
            self._used.append(needed)
        self._store.add(request.parts)
        self._store.keep_only(set().union(*self._used))
        return all(digest in self._store for digest in needed)

    def run(
        self,
        request: RolloutRequest,
        done: Mapping[int, int] | None = None,
        resets: Sequence[tuple[int, Step]] = (),
        most_steps: int = sys.maxsize,
    ) -> Outgoing:
        """To go on with one, `done` has the steps that each of its envs has taken before those `resets`."""
        group, lease = self._group, self._group.lease
        envs, played = self._checked(request, done), Played()
        if resets:
            indices, steps = zip(*resets, strict=True)
            played.outcomes.append(group.outcomes(group.pick(indices), list(steps)))

        def taken() -> Counter[int]:
            counts = Counter(done)
            for outcomes in played.outcomes:
                counts.update(dict.fromkeys(outcomes.indices, outcomes.steps))
            return counts

        def left() -> dict[Member, int]:
            counts, stopped = taken(), not most_steps or (lease.notes and lease.notes.failures)
            ended = {env for env in envs if request.until_end and counts[env.index] and env.has_ended}
            steps = {env: request.steps[env.index] - counts[env.index] for env in envs if env not in ended}
            return {env: count for env, count in steps.items() if count > 0 and env.present and not stopped}

        try:
            if (has_parts := self._take_parts(request)) and (counts := left()):
                with lease.without_autoreset(request.until_end):
                    self._take_steps(request, played, {env: min(n, most_steps) for env, n in counts.items()})
            elif has_parts and not any(request.steps):  # so that the copies of a snapshot have it ready
                self._load(request, {0})
        except Exception as error:  # the resets have run all the same
            group.fail(error)
        unfinished, totals = lease.note().unfinished, taken()
        unfinished |= dict.fromkeys((env.index for env in left()), (0, None))
        unfinished |= {index: (totals[index], checkpoint) for index, (_, checkpoint) in unfinished.items()}
        rows = group.rows_of([(env.index, env.last) for env in group.present() if env.last])
        result = fields(played)
        for block, name in itertools.product(result["choices"], self._array_trees):
            block[name] = flat.encode(block[name]) or block[name]
        results = [result, *map(group.writer.from_batch, group.stack(rows))]
        return group.reply(results, lambda one: travelling(group, one))

    def _checked(self, request: RolloutRequest, indices: Mapping[int, int] | None) -> list[Member]:
        group = self._group
        group.check_one_each("step counts", request.steps)
        group.check_one_each("policies", request.assignment)
        if max(request.assignment) >= len(request.policies):
            raise ProtocolError("A rollout needs a policy for each env.")
        return group.present(None if indices is None else sorted(indices))

    def _load(self, request: RolloutRequest, numbers: set[int]) -> dict[int, Actor]:
        """It has the farm's deadline, since a holder's call_timeout may be chosen for quick steps alone."""
        group, lease = self._group, self._group.lease
        lease.progress.renew(max(lease.config.call_timeout, lease.progress.allowed))
        spaces = group.observation_space, group.action_space
        return {number: self._store.actor(request.policies[number], *spaces) for number in numbers}

    def _take_steps(self, request: RolloutRequest, played: Played, steps: dict[Member, int]) -> None:
        group, lease, envs, done = self._group, self._group.lease, list(steps), 0
        if any(env.last is None for env in envs):
            raise gymnasium.error.ResetNeeded("Cannot start a rollout before calling reset().")
        actors = self._load(request, {request.assignment[env.index] for env in envs})
        try:
            for one in actors.values():
                one.begin_rollout()
            while envs and not (lease.notes and lease.notes.failures):
                actor = _JointActor(group, envs, [actors[request.assignment[env.index]] for env in envs])
                last = min(steps[env] for env in envs)
                done, envs = self._play(played, envs, actor, range(done, last), request.until_end)
                envs = [env for env in envs if steps[env] > done]
            for one in () if lease.notes and lease.notes.failures else actors.values():
                lease.progress.renew()
                one.end_rollout()
        finally:
            lease.count_played(None)
            self._record(played, list(steps), request.until_end)

    def _play(
        self, played: Played, envs: list[Member], actor: _JointActor, steps: range, until_end: bool
    ) -> tuple[int, list[Member]]:
        """Until an env drops out. Returns the number of the next step, and the envs that can take it."""
        group, lease = self._group, self._group.lease
        space, action_space, progress = group.observation_space, group.batched_action_space, lease.progress
        reuses_buffers = not all(env.carryover.exact for env in envs)
        stacking_copies = "observations" in self._array_trees
        choices: list[Choice] = []
        outcomes: list[Step] = []
        going, done, status = envs, steps.start, lease.status
        try:
            latest: list[Any] = [env.last for env in envs]
            for done in range(steps.start + 1, steps.stop + 1):
                progress.next_step()
                lease.count_played(done)
                observations = batches.stack(space, [step[0] for step in latest])
                if not stacking_copies:
                    observations = copy_of(observations)
                actions, extras = actor.act(observations)
                choices.append((observations, actions, extras))
                start = monotonic()  # after the policy, whose time is not the env's
                latest, going = step_each(envs, batches.unstack(action_space, copy_of(actions)), lease)
                status.step_seconds += monotonic() - start
                outcomes += map(outcome_of, latest) if reuses_buffers else latest
                if going is not envs or (until_end and any(step[2] or step[3] for step in latest)):
                    break
        except Exception as error:
            lease.fail(error, None)
        if choices:
            played.choices.append(_joined(group, envs, choices, actor.name))
        whole = len(outcomes) - (0 if going is envs else len(going))
        for own, part in ((envs, outcomes[:whole]), (going, outcomes[whole:])):
            if part:
                played.outcomes.append(group.outcomes(own, part))
        return done, [env for env in going if not (until_end and env.has_ended)]

    def _record(self, played: Played, envs: list[Member], until_end: bool) -> None:
        lease = self._group.lease
        if lease.track and played.choices:
            actions = [(one.indices, one.steps, one.actions) for one in played.choices]
            memories = {env.index: env.policy_memory().save() for env in envs}
            lease.offer_entry(Op.PLAY, dumps((actions, memories, until_end)))


class _JointActor:
    """The actors of some envs, as one."""

    def __init__(self, group: PackedGroup, envs: list[Member], actors: list[Actor]) -> None:
        self.name = actors[0].name
        self._group, self._envs = group, envs
        self._memories = [env.policy_memory() for env in envs]
        self._rows: dict[Actor, list[int]] = {}
        for row, actor in enumerate(actors):
            self._rows.setdefault(actor, []).append(row)
        self._alone = actors[0] if len(self._rows) == 1 else None
        self._masked = any(actor.mask is not None for actor in self._rows)

    def act(self, observations: Any) -> tuple[Any, Extras]:
        """If a policy fails, no memory has changed."""
        if self._alone:
            try:
                return self._alone.act(observations, self._memories, self._infos(self._envs))
            except PolicyError as error:
                shares = self._skip_final_observations(
                    error, self._alone, self._rows[self._alone], observations
                )
        else:
            shares = [one for pair in self._rows.items() for one in self._shares(*pair, observations)]
        _check_alike(
            [(actor, proposal.extras) for actor, _, proposal in shares if proposal.extras is not None]
        )
        each = [actor.carry_out(proposal, self._memories_of(rows)) for actor, rows, proposal in shares]
        order = np.argsort([row for _, rows, _ in shares for row in rows])
        space = self._group.action_space
        extras = _joined_extras([own for _, own in each], [len(rows) for _, rows, _ in shares])
        actions = batches.take(space, batches.join(space, [own for own, _ in each]), order)
        return actions, extras and {key: column[order] for key, column in extras.items()}

    def _shares(self, actor: Actor, rows: list[int], observations: Any) -> list[Share]:
        try:
            return [self._propose(actor, rows, observations)]
        except PolicyError as error:
            return self._skip_final_observations(error, actor, rows, observations)

    def _skip_final_observations(
        self, error: PolicyError, actor: Actor, rows: list[int], observations: Any
    ) -> list[Share]:
        """Raises `error`, unless its cause is a final observation, which may well allow no action."""
        shares, explained = [], False
        ended = [row for row in rows if self._envs[row].phase is not Phase.RUNNING]
        for row in ended:
            try:
                shares.append(self._propose(actor, [row], observations))
            except PolicyError:
                own = batches.take(self._group.observation_space, observations, np.array([row]))
                shares.append((actor, [row], actor.propose_anything(own, self._memories[row])))
                explained = True
        if not explained:
            raise error
        if playing := [row for row in rows if row not in ended]:
            shares.append(self._propose(actor, playing, observations))
        return shares

    def _propose(self, actor: Actor, rows: list[int], observations: Any) -> Share:
        own = batches.take(self._group.observation_space, observations, np.array(rows))
        infos = self._infos([self._envs[row] for row in rows])
        return actor, rows, actor.propose(own, self._memories_of(rows), infos)

    def _infos(self, envs: list[Member]) -> Sequence[Any]:
        return [env.last and env.last[4] for env in envs] if self._masked else ()

    def _memories_of(self, rows: list[int]) -> list[Memory]:
        return [self._memories[row] for row in rows]


def _check_alike(each: list[tuple[Actor, dict[str, Any]]]) -> None:
    """With the log-probabilities that are still to come."""
    shapes = [shapes_of(extras) | actor.added_extras for actor, extras in each]
    for (actor, _), own in zip(each, shapes, strict=True):
        if own != shapes[0]:
            raise PolicyError(unlike_extras(each[0][0].name, actor.name))


def _joined_extras(each: Sequence[Extras], counts: Sequence[int]) -> Extras:
    """With zeros for the rows that have none."""
    if (first := next((own for own in each if own is not None), None)) is None:
        return None
    return {
        key: np.concatenate([
            np.zeros_like(column, shape=(count, *column.shape[1:])) if own is None else own[key]
            for own, count in zip(each, counts, strict=True)
        ])
        for key, column in first.items()
    }  # fmt: skip


def travelling(group: EnvGroup, result: Any) -> Any:
    if type(result) is not dict:
        return group.travelling_step(result)
    outcomes = [one | {"infos": group.lease.travelling(one["infos"])} for one in result["outcomes"]]
    return result | {"outcomes": outcomes}


def outcome_of(step: Step) -> Step:
    """A copy without the observation, since the env may reuse its buffers."""
    return None, copy_of(step[1]), step[2], step[3], copy_of(step[4])


def _joined(group: PackedGroup, envs: list[Member], choices: list[Choice], policy: str) -> Choices:
    observations, actions, extras = zip(*choices, strict=True)
    return Choices(
        [env.index for env in envs],
        len(choices),
        batches.join(group.observation_space, observations),
        batches.join(group.action_space, actions),
        _joined_extras(extras, [len(envs)] * len(choices)),
        policy,
    )


def play(group: EnvGroup, records: list[bytes]) -> list[Any]:
    """A recorded rollout. An env whose checkpoint was taken in the middle of it joins in from there."""
    if not isinstance(group, PackedGroup):
        raise ProtocolError("A native vector env plays no rollout.")
    for record in records:
        blocks, memories, until_end = astuple(parse(loads(record), _Record))
        present = group.present(memories)
        first_steps, done = {env: env.take_steps_played() for env in present}, 0
        for indices, steps, actions in blocks:
            envs, each = group.pick(indices), iter(batches.unstack(group.batched_action_space, actions))
            for _ in range(steps):
                group.lease.progress.renew()
                pairs = zip(envs, itertools.islice(each, len(envs)), strict=True)
                taking = {env: action for env, action in pairs if done >= first_steps.get(env, done + 1)}
                with group.lease.without_autoreset(until_end):
                    stepped, _ = step_each(list(taking), taking.values(), group.lease)
                group.skip_reply((stepped, None))
                done += 1
        for env in present:
            env.policy_memory().load(memories[env.index])
    return []
