"""Keeps `RecordVideo` from overwriting the videos of the env's earlier workers, or of its other copies."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gymnasium.wrappers import RecordVideo

from farm.worker.envs import known_envs

_COUNTERS = ("episode_id", "step_id")


def counts(env: Any) -> list[list[int]]:
    return [[getattr(one, name) for name in _COUNTERS] for one in _recorders(env)]


def set_counts(env: Any, counts: list[list[int]]) -> None:
    for recorder, own in zip(_recorders(env), counts, strict=False):
        vars(recorder).update(zip(_COUNTERS, map(int, own), strict=True))


def continue_numbering(env: Any) -> None:
    """From its last video, which is all that is known after a crash that leaves no checkpoint."""
    for recorder in _recorders(env):
        start = os.path.join(recorder.video_folder, recorder.name_prefix)
        for path in glob.glob(glob.escape(start) + "-*.mp4"):
            if match := re.fullmatch(r"-(episode|step)-(\d+)(-\d+)?\.mp4", path[len(start) :]):
                setattr(recorder, name := f"{match[1]}_id", max(getattr(recorder, name), int(match[2])))


def avoid_overwriting(env: Any, is_replaying: Callable[[], bool]) -> None:
    for recorder in _recorders(env):
        vars(recorder)["stop_recording"] = functools.partial(_save, recorder, is_replaying)


def finish(env: Any) -> None:
    """A `RecordVideo` saves its video at the next reset or at `close`, and a restore runs neither."""
    for recorder in _recorders(env):
        if recorder.recording:
            recorder.stop_recording()


def _save(recorder: Any, is_replaying: Callable[[], bool]) -> None:
    """Gives the video a free name."""
    name = recorder._video_name
    if is_replaying() and os.path.exists(os.path.join(recorder.video_folder, f"{name}.mp4")):
        recorder.recorded_frames, recorder.recording, recorder._video_name = [], False, None
        return  # the worker that died has saved it
    for number in itertools.count(1) if recorder.recorded_frames else ():
        recorder._video_name = f"{name}-{number}" if number > 1 else name
        with contextlib.suppress(FileExistsError):  # other copies may be choosing at this moment
            Path(recorder.video_folder, f"{recorder._video_name}.mp4").touch(exist_ok=False)
            break
    type(recorder).stop_recording(recorder)


def _recorders(env: Any) -> list[Any]:
    return [one for one in known_envs.wrappers(env) if isinstance(one, RecordVideo)]
