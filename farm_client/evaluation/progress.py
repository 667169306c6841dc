"""One evaluation's settings, its episodes as jobs, and what has come of them. Any thread may use it."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from farm_client.core import workers
from farm_client.core.lease import Lease
from farm_client.evaluation import results, videos
from farm_client.evaluation.log import Log
from farm_client.evaluation.results import Episode, Evaluation
from farm_client.support import progress

logger = logging.getLogger("farm_client")

STEP_LIMIT = 30_000  # for an env that declares none. Atari ends its own episodes at 27,000
_ATTEMPTS = 3
_FIRST_VIDEOS, _FAILURE_VIDEOS = 3, 2  # for each task


def reported_success(info: Mapping[Any, Any]) -> bool | None:
    values = [value for key in ("is_success", "success") if (value := info.get(key)) is not None]
    return any(map(_is_true, values)) if values else None


def _is_true(value: Any) -> bool:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, Mapping | list | tuple):  # several goals
        return len(value) > 0 and all(map(_is_true, value.values() if isinstance(value, Mapping) else value))
    return bool(value) and value == value and value not in ("False", "false")


@dataclass(frozen=True)
class Settings:
    max_steps: int | None
    success: Callable[[Any], Any]
    video_dir: Path | None
    log: str | os.PathLike[str] | None
    fresh: bool  # each episode has a new env, so it can be played twice


@dataclass(eq=False)
class Job:
    id: int
    task: str
    seed: int
    video_path: Path | None  # where its video would go
    is_early: bool  # among its task's first, which get a video
    video_tries: tuple[int, ...]  # not the last, since it may be the renderer that crashes
    attempts: int = 0  # that were lost
    lost_video: Path | None = None  # of such an attempt
    # The scored play, with the trainer's actions. `render` may change an env, so the video is of a replay.
    replayed: tuple[Episode, list[Any]] | None = None

    @property
    def is_last_try(self) -> bool:
        return self.attempts == _ATTEMPTS - 1

    @property
    def takes_video(self) -> bool:
        return bool(self.video_path and (self.replayed or self.attempts in self.video_tries))


class Progress:
    def __init__(self, settings: Settings, episodes: Sequence[tuple[str, int]]) -> None:
        self.settings, self._episodes = settings, episodes
        self._lock = threading.RLock()
        self._done: dict[int, Episode] = {}
        self._versions: dict[str, dict[str, str]] = {}
        self._outcomes, self._failure_videos = Counter[bool | None](), Counter[str]()
        self._log: Log | None = None
        self._draw: Callable[..., None] | None = None

    @contextlib.contextmanager
    def jobs(self, identity: Callable[[], dict[str, Any]]) -> Iterator[list[Job]]:
        """Those that are left to play. `identity` is what a log must agree with."""
        with contextlib.ExitStack() as stack:
            if (path := self.settings.log) is not None:
                self._log = log = Log(path, settings := identity(), [*self._episodes])
                stack.callback(log.close)
                for episode in {one.id: one for one in log.episodes if one.end != "failed"}.values():
                    self._count(episode)
                    self._versions.setdefault(episode.task, {}).update(episode.versions)
                if self._done and None in settings["policy"]:
                    logger.warning(
                        "%d of the %d episodes are taken from the log %s, which cannot tell whether this "
                        "policy played them. If the policy has changed, name another log.",
                        len(self._done), len(self._episodes), os.fspath(path),
                    )  # fmt: skip
            if folder := self.settings.video_dir:
                folder.mkdir(parents=True, exist_ok=True)
            self._draw = stack.enter_context(progress.bar("Evaluating", len(self._episodes), show=True))
            yield [job for job in self._every_job() if job.id not in self._done]

    def keep_versions(self, task: str, lease: Lease) -> None:
        """Raises if the lease's simulator is not the one that has played the task so far."""
        with self._lock:
            kept = self._versions.get(task, {})
            if error := workers.version_error(lease, lease.build.versions, kept):
                if self._log:
                    error.add_remark("Or name another log, to play all the episodes again.")
                raise error
            self._versions[task] = kept | lease.build.versions

    def finish(self, job: Job, episode: Episode, actions: list[Any] | None) -> bool:
        """False if the job must be played again, as for its video, which takes the `actions`."""
        missed = episode.success is False
        with self._lock:
            wanted = job.is_early or (missed and self._failure_videos[job.task] < _FAILURE_VIDEOS)
            if job.replayed:
                episode = _with_video_of(episode, job.replayed[0])
                self._failure_videos[job.task] -= _shows_failure(episode)  # it was counted ahead
            elif job.takes_video and self.settings.fresh and not episode.error:
                job.video_tries = ()  # the video was for a second crash, and its score does not count
                return False
            elif actions is not None and wanted and not job.takes_video:
                job.replayed = episode, actions
                self._failure_videos[job.task] += missed
                return False
            if job.video_path and not episode.video and (job.replayed or job.lost_video):
                job.video_path.unlink(missing_ok=True)
            episode = dataclasses.replace(episode, versions=self._versions.get(job.task, {}))
            if self._log:
                self._log.add(episode)
            self._count(episode)
            return True

    def lose(self, job: Job, error: Exception, video: Path | None = None, *, for_good: bool = False) -> bool:
        """An attempt has crashed, hung or raised. True if the job is to be played again."""
        job.attempts, job.lost_video = job.attempts + 1, video or job.lost_video
        if job.attempts < _ATTEMPTS and not (job.replayed or for_good):
            logger.warning(
                "Seed %d of %s is played again. %s", job.seed, job.task, getattr(error, "message", "")
            )
            return True
        failed = Episode(
            job.id, job.task, job.seed, math.nan, 0, False, "failed", {}, job.lost_video, str(error)
        )
        self.finish(job, failed, None)
        return False

    def result(self) -> Evaluation:
        episodes = [self._done[id] for id in range(len(self._episodes))]
        if failed := [one for one in episodes if one.end == "failed"]:
            count = f"{len(failed)} of {len(episodes)} episodes failed, and their returns are NaN."
            warnings.warn(f"{count} {results.cause_of(failed[0])}", stacklevel=3)
        if self.settings.max_steps is None and (cut := sum(one.end == "max_steps" for one in episodes)):
            text = (
                f"{cut} episodes were cut at {STEP_LIMIT:,} steps, as their env has no limit. Set max_steps."
            )
            warnings.warn(text, stacklevel=3)
        return results.of(episodes)

    def _every_job(self) -> Iterator[Job]:
        folder, in_task, seen = self.settings.video_dir, Counter[str](), Counter[tuple[str, int]]()
        for id, (task, seed) in enumerate(self._episodes):
            video = folder and folder / videos.name_of(task, seed, id if seen[task, seed] else None)
            is_early = in_task[task] < _FIRST_VIDEOS
            tries = ((1,) if self.settings.fresh else (0, 1)) if is_early else ()
            yield Job(id, task, seed, video, is_early, tries)
            in_task[task] += 1
            seen[task, seed] += 1

    def _count(self, episode: Episode) -> None:
        self._done[episode.id] = episode
        self._outcomes[episode.success] += 1
        self._failure_videos[episode.task] += _shows_failure(episode)
        if self._draw:
            judged = self._outcomes[True] + self._outcomes[False]
            self._draw(len(self._done), f", {self._outcomes[True] / judged:.0%} success" if judged else "")


def _shows_failure(episode: Episode) -> bool:
    return bool(episode.video) and episode.success is False


def _with_video_of(replay: Episode, scored: Episode) -> Episode:
    """A video that differs a little is better than none, but not one with another outcome."""
    video = None if replay.error or replay.success != scored.success else replay.video
    same = replay.length == scored.length and np.array_equal(replay.reward, scored.reward)
    if replay.video and not (video and same):
        logger.warning(
            "Seed %d of %s went another way when it was replayed for its video, which is %s. The score is "
            "that of the first play. Its env is not deterministic, or `render` changes it.",
            scored.seed, scored.task, "kept" if video else "dropped",
        )  # fmt: skip
    return dataclasses.replace(scored, video=video)
