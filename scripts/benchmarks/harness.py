"""Interleaves contestants, and reports medians of the ratios within each round."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

ISOLATED = bool(os.environ.get("BENCH_ISOLATED"))  # in a network namespace with no route out

Runner = Callable[[float], float]  # runs for about so many seconds, and returns its steps a second
Contestant = AbstractContextManager[Runner]
Rates = dict[str, list[float]]


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    against: str = ""
    theirs: str = ""
    ratio: str = ""
    target: str = ""

    def __str__(self) -> str:
        return "| " + " | ".join(vars(self).values()) + " |"


def timed(step: Callable[[], object], steps: int = 1) -> Runner:
    """For a `step` that does `steps` env steps at each call."""

    def run(seconds: float) -> float:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            step()
            calls += 1
        return calls * steps / elapsed

    return run


class Bench:
    def __init__(self, rounds: int, seconds: float) -> None:
        self.rounds = rounds
        self.seconds = seconds
        self.rows: list[Row] = []

    def race(self, contestants: Mapping[str, Contestant], seconds: float | None = None) -> Rates:
        """Each contestant's rate in each round. Every other round runs them in reverse."""
        with contextlib.ExitStack() as stack:
            runners = {name: stack.enter_context(contestant) for name, contestant in contestants.items()}
            time.sleep(1)  # spare workers finish starting
            for runner in runners.values():
                runner(self.seconds)
            rates: Rates = {name: [] for name in runners}
            for number in range(self.rounds):
                for name in list(runners)[:: -1 if number % 2 else 1]:
                    rates[name].append(runners[name](seconds or self.seconds))
        return rates

    def ratio(self, work: str, rates: Rates, ours: str, against: str, at_least: float | None = None) -> None:
        ratio = statistics.median(a / b for a, b in zip(rates[ours], rates[against], strict=True))
        target = "" if at_least is None else f"{at_least:g}x" + _verdict(ratio >= at_least)
        mine, theirs = (f"{statistics.median(rates[name]):,.0f}/s" for name in (ours, against))
        self._add(
            Row(work, mine, against, theirs, f"{ratio:.3g}x" if ratio < 0.1 else f"{ratio:.2f}x", target)
        )

    def figure(self, work: str, value: float, unit: str, under: float | None = None) -> None:
        target = "" if under is None else f"under {under:g} {unit}" + _verdict(value < under)
        self._add(Row(work, f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}", target=target))

    def _add(self, row: Row) -> None:
        self.rows.append(row)
        print(row, flush=True)


def _verdict(met: bool) -> str:
    return "" if met else " **missed**"
