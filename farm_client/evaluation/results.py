"""`Evaluation` and `Episode`, with the statistics and the table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np

from farm_client.protocol.errors import FarmError
from farm_client.protocol.infos import Array
from farm_client.protocol.text import printable

End = Literal["terminated", "truncated", "max_steps", "failed"]

_Z = 1.959963984540054  # for 95%
_FIRST_T = 12.706205, 4.302653, 3.182446, 2.776445, 2.570582, 2.446912  # Student's, by degrees of freedom
_T_SERIES = _Z, 2.372271, 2.822499, 2.555850, 1.589534  # in 1 / those (Abramowitz and Stegun, 26.7.5)


@dataclass(frozen=True, eq=False)
class Episode:
    """One episode of an `Evaluation`.

    Attributes:
        id: Its place in `Evaluation.episodes`.
        task: The name of its task.
        seed: Its seed.
        reward: The sum of its rewards, or NaN if it failed.
        length: The number of its steps.
        success: Whether any step succeeded. None if the env reports no success, and False if it failed.
        end: "terminated", "truncated", "max_steps", or "failed" if it crashed, hung or raised at each try.
        info: The info of its last step.
        video: The path of its video, or None.
        error: Why it failed, or None.
        start_checksum: A checksum of its first observation.
        versions: The versions of the packages that simulated it.
    """

    id: int
    task: str
    seed: int
    reward: Any
    length: int
    success: bool | None
    end: End
    info: dict[Any, Any] = field(default_factory=dict, repr=False)
    video: Path | None = None
    error: str | None = None
    start_checksum: str = field(default="", repr=False)
    versions: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of `evaluate`. It prints as a table of its tasks.

    Attributes:
        returns: The sum of each episode's rewards, in the order of `episodes`. It is NaN for one that failed.
        lengths: The number of steps in each episode, in the same order.
        episodes: A list of each `Episode`: task by task, and within a task in the order of the seeds. For a
            vector env they are in the order of the seeds.
    """

    returns: Array
    lengths: Array
    episodes: Sequence[Episode] = ()

    def summary(self) -> list[dict[str, Any]]:
        """Returns a dict for each task, with the figures of the table. See docs/reference/policies.md."""
        by_task: dict[str, list[Episode]] = {}
        for episode in self.episodes:
            by_task.setdefault(episode.task, []).append(episode)
        return [{"task": task, **_figures(own)} for task, own in by_task.items()]

    def to_pandas(self) -> Any:
        """Returns a `pandas.DataFrame` with a row for each episode. It needs pandas."""
        import pandas

        return pandas.DataFrame([*map(vars, self.episodes)], columns=[one.name for one in fields(Episode)])

    def __repr__(self) -> str:
        if not (rows := self.summary()):
            return f"Evaluation(returns={self.returns!r}, lengths={self.lengths!r})"
        lines = [("task", "episodes", "success", "95% CI", "return", "95% CI", "length"), *map(_cells, rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), notes]).rstrip()
            for (name, *rest), notes in zip(lines, ["", *map(_notes, rows)], strict=True)
        ]
        causes = {one.task: one for one in reversed(self.episodes) if one.error}
        return "\n".join([*table, *map(cause_of, reversed(causes.values()))])


def of(episodes: Sequence[Episode]) -> Evaluation:
    rewards = [episode.reward for episode in episodes]
    try:  # they are arrays if an env has several objectives
        returns = np.array(
            np.broadcast_arrays(*rewards) if any(map(np.ndim, rewards)) else rewards, np.float64
        )
    except ValueError:
        returns = np.fromiter(rewards, object, len(rewards))
    return Evaluation(returns, np.array([episode.length for episode in episodes], np.int64), episodes)


def cause_of(episode: Episode) -> str:
    cause = FarmError(episode.error).message.rstrip(" :.")
    where = f"See episodes[{episode.id}].error."
    return printable(f"Seed {episode.seed} of {episode.task} failed: {cause}. {where}")


def _figures(episodes: list[Episode]) -> dict[str, Any]:
    played = [one for one in episodes if one.end != "failed"]
    count, successes = len(episodes), sum(one.success is True for one in played)
    judged = any(one.success is not None for one in played)
    with np.errstate(invalid="ignore", over="ignore"):  # a return may be infinite
        mean, interval = _mean([one.reward for one in played])
    return {
        "episodes": count,
        "success_rate": successes / count if judged else None,
        "success_interval": _wilson(successes, count) if judged else None,
        "mean_return": mean,
        "return_interval": interval,
        "mean_length": _mean([one.length for one in played])[0],
        "failed": count - len(played),
        "at_max_steps": sum(one.end == "max_steps" for one in played),
        "same_start": len({one.seed for one in played}) > 1 == len({one.start_checksum for one in played}),
        "versions": {name: version for one in episodes for name, version in one.versions.items()},
    }


def _wilson(successes: int, count: int) -> tuple[float, float]:
    centre, total = successes + _Z**2 / 2, count + _Z**2
    half = _Z * math.sqrt(successes * (count - successes) / count + _Z**2 / 4)
    low = (centre - half) / total if successes else 0.0
    high = (centre + half) / total if successes < count else 1.0
    return low, high


def _mean(values: list[Any]) -> tuple[Any, tuple[Any, Any] | None]:
    """With Student's interval."""
    if len(values) < 2:
        return (values[0] * 1.0 if values else math.nan), None
    free, mean = len(values) - 1, np.mean(values, 0)
    series = sum(term / free**power for power, term in enumerate(_T_SERIES))
    t = _FIRST_T[free - 1] if free <= len(_FIRST_T) else series
    half = t * np.std(values, 0, ddof=1) / math.sqrt(len(values))
    low, high = mean - half, mean + half
    return (mean, (low, high)) if mean.ndim else (float(mean), (float(low), float(high)))


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    def number(value: Any) -> str:
        return "/".join(f"{one:.1f}" if abs(one) >= 100 else f"{one:.4g}" for one in np.ravel(value))

    rate, rates, returns = row["success_rate"], row["success_interval"], row["return_interval"]
    return (
        printable(row["task"]),
        str(row["episodes"]),
        "-" if rate is None else f"{rate:.1%}",
        "{:.0%} to {:.0%}".format(*rates) if rates else "-",
        number(row["mean_return"]),
        " to ".join(map(number, returns)) if returns else "-",
        f"{row['mean_length']:.1f}",
    )


def _notes(row: dict[str, Any]) -> str:
    notes = {
        f"{row['failed']} failed": row["failed"],
        f"{row['at_max_steps']} reached max_steps": row["at_max_steps"],
        "every seed starts from the same observation": row["same_start"],
    }
    return "; ".join(text for text, applies in notes.items() if applies)
