"""The log of an evaluation, as JSON Lines. Later releases must open it: see docs/reference/policies.md."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from farm_client.evaluation.results import Episode
from farm_client.protocol.text import printable

VERSION = 1
_FORMAT = "envfarm evaluation"
_OPENING = json.dumps({"format": _FORMAT})[:-1].encode()


class _Header(msgspec.Struct):
    version: int
    settings: dict[str, Any] = {}


def read(lines: Iterable[bytes]) -> tuple[dict[str, Any] | None, list[Episode], int]:
    """The settings, the episodes, and the bytes that hold them. A last line with no end is left out."""
    settings, episodes, size, shapes = None, list[Episode](), 0, dict[str, Any]()
    for number, line in enumerate(lines, 1):
        if number == 1 and not _OPENING.startswith(line[: len(_OPENING)]):
            raise ValueError("it is not the log of an evaluation")
        if not line.endswith(b"\n"):
            break
        try:
            if number > 1:
                episodes.append(_episode(json.loads(line)))
            else:
                header = msgspec.convert(json.loads(line), _Header)
        except (ValueError, TypeError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
            raise ValueError(f"its line {number} is damaged ({printable(str(error), 200)})") from None
        if episodes and episodes[-1].end != "failed":
            shape = np.shape(episodes[-1].reward)
            if shapes.setdefault(episodes[-1].task, shape) != shape:
                raise ValueError(f"its line {number} has a reward of another shape")
        if header.version != VERSION:
            raise ValueError(f"it has the version {header.version}, which needs a newer envfarm")
        settings, size = header.settings, size + len(line)
    return settings, episodes, size


def _episode(record: object) -> Episode:
    episode = msgspec.convert(record, Episode, dec_hook=lambda _, video: Path(video))
    reward = np.array(episode.reward, np.float64) if type(episode.reward) is list else float(episode.reward)
    if not (0 <= episode.length < 2**63 and np.size(reward) and np.ndim(reward) < 8):
        raise ValueError("its length or reward is out of range")
    return dataclasses.replace(episode, reward=reward)


class Log:
    def __init__(self, path: str | os.PathLike[str], settings: dict[str, Any], jobs: list[tuple[str, int]]):
        """`jobs` has each episode's task and seed. A file that is refused stays as it is."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        self._file = file = Path(path).open("a+b")  # noqa: SIM115
        try:
            file.seek(0)
            found, self.episodes, size = read(file)
            if names := [
                name for name, own in settings.items() if found is not None and found.get(name) != own
            ]:
                raise ValueError(f"it is of an evaluation with other settings ({', '.join(names)})")
            if any(
                one.id < 0 or jobs[one.id : one.id + 1] != [(one.task, one.seed)] for one in self.episodes
            ):
                raise ValueError("it has episodes of another evaluation")
        except ValueError as error:
            file.close()
            raise ValueError(
                f"The log {os.fspath(path)} cannot be used: {error}. Name another file."
            ) from None
        file.truncate(size)
        if found is None:
            self._append({"format": _FORMAT, "version": VERSION, "settings": settings})

    def add(self, episode: Episode) -> None:
        self._append(plain(vars(episode)))

    def close(self) -> None:
        self._file.close()

    def _append(self, value: Any) -> None:
        self._file.write(json.dumps(value).encode() + b"\n")
        self._file.flush()


def plain(value: Any) -> Any:
    """As strict JSON has it, in which NaN and the infinities can only be text."""
    if isinstance(value, np.ndarray | np.generic):
        return (
            plain(listed)
            if not isinstance(listed := value.tolist(), np.generic)
            else plain(float(listed.real))
        )
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, str | int | float | None) else str(value)
