"""The one loop that plays episodes, for a vector's leases and for each lease of a pool.

Each lease has a routine, which yields a call to wait for, or the episodes that want the trainer's actions.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from farm_client.core.calls import Call
from farm_client.core.effects import Cancelled
from farm_client.core.journal import Saved
from farm_client.core.lease import Lease
from farm_client.evaluation.choosing import ActionRequest, Chooser, EpisodeState
from farm_client.evaluation.progress import STEP_LIMIT, Job, Progress
from farm_client.evaluation.results import End, Episode
from farm_client.evaluation.videos import VideoWriter
from farm_client.policy import Packed, check_rollout
from farm_client.protocol import batches, infos
from farm_client.protocol.episodes import Facts, Settled
from farm_client.protocol.errors import MALFORMED, EnvCrashed, malformed
from farm_client.protocol.infos import Array
from farm_client.protocol.messages import Op, parse
from farm_client.protocol.rollouts import Played
from farm_client.protocol.spaces import sample_bytes
from farm_client.protocol.transitions import Batch, Joiner
from farm_client.protocol.values import copy_of, dumps, encode
from farm_client.transport.driver import Driver
from farm_client.vector.rollouts import PendingRollout, Rollouts
from farm_client.vector.shard import Shard

T = TypeVar("T")
Routine = Generator[Call | list[ActionRequest], None, T]

# Of one rollout. A packed env whose episode ends sooner waits for its next seed that long at most.
_STEPS, _BYTES = 200, 16 << 20
_checking = threading.Lock()  # a torch policy's check keeps recent observations


def run(
    driver: Driver,
    routines: Iterable[Routine[Any]],
    choose: Callable[[list[ActionRequest]], object] = lambda _: None,
    enough: float = math.inf,
    stopped: Callable[[], bool] = lambda: False,
) -> None:
    """Runs the routines to their ends. Calls `choose` once `enough` episodes want actions, or all do."""
    due, calls, asking = [*routines], dict[Routine[Any], Call](), dict[Routine[Any], list[ActionRequest]]()
    while True:
        for routine in due:
            calls.pop(routine, None)
            if isinstance(need := next(routine, None), Call):
                calls[routine] = need
                driver.submit([need])
            elif need:
                asking[routine] = need
        if stopped():
            raise Cancelled
        if not (calls or asking):
            return
        if asking and (not calls or sum(map(len, asking.values())) >= enough):
            choose([*itertools.chain(*asking.values())])
            due, asking = [*asking], {}
        elif not (due := [routine for routine, call in calls.items() if call.done]):
            driver.poll(math.inf)
            due = [routine for routine, call in calls.items() if call.done]


class _Attempt:
    """An episode that is under way."""

    def __init__(self, job: Job, limit: float, video: VideoWriter | None, *, keep_actions: bool) -> None:
        self.job, self.limit, self.video = job, limit, video
        self.observation: Any = None
        self.info: dict[Any, Any] = {}
        self.start_checksum, self.step = "", 0
        self.success: bool | None = None
        self.reward: Any = 0.0
        self.terminated = self.truncated = False
        self.actions: list[Any] | None = [] if keep_actions else None

    def recorded(self, key: str | None) -> tuple[Any, int] | None:
        """The return and length, if a statistics wrapper has reported the episode."""
        own = self.info.get(key or "episode")
        ended = self.terminated or self.truncated
        return (own["r"], own["l"]) if ended and type(own) is dict and own.keys() >= {"r", "l"} else None

    def close_video(self) -> Path | None:
        return self.video.close() if self.video else None

    def episode(self, totals: tuple[Any, int] | None) -> Episode:
        job, (reward, length) = self.job, totals or (self.reward, self.step)
        end: End = "terminated" if self.terminated else "truncated" if self.truncated else "max_steps"
        reward = np.array(reward, np.float64)
        return Episode(
            job.id, job.task, job.seed, reward.item() if reward.size == 1 else reward, int(np.sum(length)),
            self.success, end, copy_of(self.info), self.close_video(), start_checksum=self.start_checksum,
        )  # fmt: skip


_Step = tuple[_Attempt, Any, bool, bool, dict[Any, Any]]  # with the reward, the flags and the info


class Player(Shard):
    """Plays jobs on the envs of one lease, which go by their index in it."""

    def __init__(self, driver: Driver, lease: Lease, policy: Packed | Chooser, progress: Progress) -> None:
        super().__init__(lease, lease.size)
        self.span, self.ids = slice(0, lease.size), np.arange(lease.size)
        self.queues: Sequence[deque[Job]] = [deque() for _ in self.ids]  # for each env
        self.facts: dict[int, Facts] = {}
        self._driver, self._policy, self._progress = driver, policy, progress
        self._spaces = spaces = lease.as_built.observation_space, lease.as_built.action_space
        self._chooser = policy.for_spaces(*spaces) if isinstance(policy, Chooser) else None
        self._joiner, self._rollouts = Joiner(spaces[0]), Rollouts(driver, [self])
        self._steps = min(max(_BYTES // (lease.size * sum(map(sample_bytes, spaces), 16)), 1), _STEPS)
        self._playing: dict[int, _Attempt] = {}

    def prepare(self, *, remember: bool = False) -> Routine[None]:
        """With `remember`, `tidy` puts back the envs' generators and their wrappers' numbers."""
        self.facts = dict(parse((yield from self._ask(Op.EVALUATE, True, remember)), list[tuple[int, Facts]]))

    def tidy(self) -> Routine[Any]:
        return self._ask(Op.EVALUATE, False, False)

    def take_over(self) -> Routine[Any]:
        """Tells restored envs that their originals are gone, so they may use those files and servers."""
        return self._ask(Op.RESUME, False, False, True)

    def load_policy(self) -> Routine[None]:
        """Before a snapshot, so that its copies start with the policy loaded."""
        if not self._chooser:
            yield from self.finish(self._rollouts.call(self, self._policies(), [0], True))

    def restore(self, saved: Saved) -> Routine[Any]:
        return self.finish(Call.restore(self.lease, saved))

    def finish(self, call: Call) -> Routine[list[Any]]:
        yield call
        if call.errors:
            raise call.errors[0]
        return call.results  # type: ignore[no-any-return]

    def play(self, options: Callable[[Job], Any] = lambda _: None, *, replays: bool = False) -> Routine[None]:
        """Until the queues are empty, or with `replays` an episode is to be played again on a fresh env."""
        while self._playing or any(self.queues):
            if starting := self._start(keep_actions=replays):
                yield from self._begin({at: (own.job.seed, options(own.job)) for at, own in starting.items()})
            yield from (self._advance() if self._chooser else self._roll_out())
            if not (yield from self._settle()):
                return

    def give_up(self, error: Exception | None) -> None:
        """Puts back the jobs that were under way. An `error` counts against them."""
        while self._playing:
            index, attempt = self._playing.popitem()
            video = attempt.close_video()
            if error is None or self._progress.lose(attempt.job, error, video):
                self.queues[index].appendleft(attempt.job)
            elif self._chooser:
                self._chooser.note_end(attempt.job.id)

    def _start(self, *, keep_actions: bool) -> dict[int, _Attempt]:
        free = [at for at, queue in enumerate(self.queues) if queue and at not in self._playing]
        # A last try has its worker to itself, so that it does not fail for a packed neighbour's crash.
        if free and any(attempt.job.is_last_try for attempt in self._playing.values()):
            return {}
        if alone := [at for at in free if self.queues[at][0].is_last_try]:
            free = [] if self._playing else alone[:1]
        for at in free:
            job, rate = self.queues[at].popleft(), self.lease.as_built.metadata.get("render_fps")
            limit = self._progress.settings.max_steps or (math.inf if self.facts[at].limited else STEP_LIMIT)
            video = VideoWriter(job.video_path, rate) if job.video_path and job.takes_video else None
            self._playing[at] = _Attempt(
                job, limit, video, keep_actions=keep_actions and bool(job.video_path)
            )
        return {at: self._playing[at] for at in free}

    def _begin(self, starts: dict[int, Any]) -> Routine[None]:
        for attempt, *_, info in self._read((yield from self._ask(Op.BEGIN, starts))):
            attempt.info = info
            attempt.start_checksum = hashlib.sha256(dumps(attempt.observation)).hexdigest()[:16]
        yield from self._draw(starts)

    def _advance(self) -> Routine[None]:
        assert self._chooser
        space, requests, chunks = self._spaces[1], {}, {}
        for at, own in self._playing.items():
            if (job := own.job).replayed:
                if job.replayed[1]:
                    chunks[at] = job.replayed[1].pop(0)
                else:  # it has gone another way this time
                    own.limit, own.terminated, own.reward = 0, False, math.nan
            else:
                state = EpisodeState(job.id, job.task, job.seed, own.step, own.info)
                requests[at] = ActionRequest(
                    self._chooser, own.observation, state, (self.lease.first or 0) + at
                )
        if requests:
            yield [*requests.values()]
        for at, request in requests.items():
            own, size = self._playing[at], self._chooser.size
            left = int(min(size, own.limit - own.step))
            chunk = request.actions if left == size else batches.take(space, request.actions, slice(left))
            chunks[at] = left, chunk
            if own.actions is not None:
                own.actions.append(chunks[at])
        if chunks:
            counts, each = zip(*chunks.values(), strict=True)
            actions = batches.join(space, each) if len(each) > 1 else each[0]
            rendered = [at for at in chunks if self._playing[at].video]
            results = yield from self._ask(
                Op.ADVANCE, dict(zip(chunks, counts, strict=True)), actions, rendered
            )
            self._take(self._read(results))

    def _roll_out(self) -> Routine[None]:
        steps, policies = [0] * self.lease.size, self._policies()
        for at, own in self._playing.items():
            steps[at] = int(min(1 if own.video else self._steps, own.limit - own.step))
        results = yield from self.finish(call := self._rollouts.call(self, policies, steps, True))
        self._take(self._read([one for one in results if type(one) is dict]))  # its batches repeat steps
        if getattr(self._policy, "model", None):
            check = functools.partial(check_rollout, policies)
            with _checking:
                PendingRollout(self._driver, {self: call}, len(steps), max(steps), check).result()
        yield from self._draw(self._playing)

    def _settle(self) -> Routine[bool]:
        """Finishes the episodes that are over. False if one is to be played again."""
        playing = self._playing.items()
        over = {at: own for at, own in playing if own.terminated or own.truncated or own.step >= own.limit}
        totals = {at: own.recorded(self.facts[at].statistics) for at, own in over.items()}
        may_go_on = {
            at: not own.truncated and own.step < own.limit
            for at, own in over.items()
            if self.facts[at].statistics and not totals[at]
        }
        settled = parse((yield from self._ask(Op.SETTLE, may_go_on)), list[Settled]) if may_go_on else []
        for at, (counted, going_on) in settled:
            totals[at] = counted
            if going_on:  # only a life has ended
                own = over.pop(at)
                (own.observation, own.info), own.terminated = going_on, False
            elif not may_go_on[at]:
                over[at].terminated = False
        all_final = True
        for at, own in over.items():
            del self._playing[at]
            if not self._progress.finish(own.job, own.episode(totals[at]), own.actions):
                self.queues[at].appendleft(own.job)
                all_final = False
            elif self._chooser:
                self._chooser.note_end(own.job.id)
        return all_final

    def _draw(self, indices: Collection[int]) -> Routine[None]:
        if rendered := [at for at in indices if self._playing[at].video]:
            self._read((yield from self._ask(Op.ADVANCE, dict.fromkeys(rendered, 0), None, rendered)))

    def _take(self, steps: list[_Step]) -> None:
        judge = self._progress.settings.success
        for own, reward, terminated, truncated, info in steps:
            if truncated and info.get("env_crashed"):
                raise self._crashed()
            own.step, own.reward, own.info = own.step + 1, own.reward + reward, info
            own.terminated, own.truncated = terminated, truncated
            if not own.success and (success := judge(info)) is not None:
                own.success = bool(success)

    def _read(self, results: list[Any]) -> list[_Step]:
        """The steps in a reply. It keeps the observations of its batches, and writes its frames."""
        steps: list[_Step] = []
        try:
            for result in results:
                steps += self._read_record(result) if type(result) is dict else self._read_batch(result)
        except MALFORMED as error:
            raise malformed(self.lease.where(), error) from error
        return steps

    def _read_record(self, record: dict[str, Any]) -> Iterator[_Step]:
        for block in parse(record, Played).outcomes:
            tables = [(slice(None) if rows is None else rows, own) for rows, own in block.infos]
            attempts = [self._playing[at] for at in block.indices]
            each = infos.split(tables, len(block.rewards))
            yield from zip(itertools.cycle(attempts), _listed(block.rewards), *block.flags.tolist(), each)
        for at, frames in record.get("frames", {}).items():
            if video := self._playing[at].video:
                for frame in frames:
                    video.add(frame)

    def _read_batch(self, batch: Batch) -> Iterator[_Step]:
        attempts = [self._playing[at] for at in self.ids_in(batch).tolist()]
        observations, rewards, terminated, truncated, each = self._joiner.join(
            [batch], len(attempts), None, True
        )
        for own, observation in zip(attempts, batches.unstack(self._spaces[0], observations), strict=True):
            own.observation = observation
        return zip(attempts, _listed(rewards), terminated.tolist(), truncated.tolist(), each, strict=True)

    def _ask(self, op: int, *arguments: Any) -> Routine[list[Any]]:
        results = yield from self.finish(call := Call(self.lease, op, encode(arguments, "arguments")))
        if call.crashes and self._playing and self.lease.options.on_crash == "truncate":
            raise self._crashed()  # it ran on envs that were built anew
        return results

    def _crashed(self) -> EnvCrashed:
        return EnvCrashed(f"{self.lease.where()}: its worker {self.lease.cause}.")

    def _policies(self) -> list[Any]:
        return [self._policy] * self.lease.size


def _listed(rewards: Array) -> list[Any]:
    return rewards.tolist() if rewards.ndim == 1 else [*rewards]
