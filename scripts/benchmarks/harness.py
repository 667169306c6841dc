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
Curves = dict[str, dict[float, float]]  # for each way of stepping: its rate by milliseconds of round trip


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    against: str = ""  # this and the next two are empty for a lone figure
    theirs: str = ""
    ratio: str = ""
    advantage: float = 1.0  # the ratio, turned so that higher is better for us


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
        self.curves: Curves = {}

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

    def ratio(
        self,
        work: str,
        rates: Rates,
        ours: str,
        against: str,
        at_least: float | None = None,
        *,
        steps: int | None = None,
    ) -> None:
        """Higher is better. With `steps`, the row gives the time for that many in place of each rate."""
        ratio = _median_ratio(rates, ours, against)
        medians = (statistics.median(rates[name]) for name in (ours, against))
        mine, theirs = (_amount(steps / rate, "s") if steps else f"{_number(rate)}/s" for rate in medians)
        row = Row(work, mine, against, theirs, _times(ratio), ratio)
        self._add(row, "" if at_least is None else _verdict(f"at least {at_least:g}x", ratio >= at_least))

    def cost(
        self, work: str, costs: Rates, ours: str, against: str, unit: str, at_most: float | None = None
    ) -> None:
        """Like `ratio`, but lower is better."""
        ratio = _median_ratio(costs, ours, against)
        mine, theirs = (_amount(statistics.median(costs[name]), unit) for name in (ours, against))
        row = Row(work, mine, against, theirs, f"{_times(ratio)} the cost", 1 / ratio)
        self._add(row, "" if at_most is None else _verdict(f"at most {at_most:g}x", ratio <= at_most))

    def figure(self, work: str, value: float, unit: str, under: float | None = None) -> None:
        verdict = "" if under is None else _verdict(f"under {under:g} {unit}", value < under)
        self._add(Row(work, _amount(value, unit)), verdict)

    def _add(self, row: Row, verdict: str) -> None:
        """Targets are for whoever runs the benchmarks, so they are printed and not kept."""
        self.rows.append(row)
        comparison = f", against {row.against}: {row.theirs}, {row.ratio}" if row.against else ""
        print(f"{row.work}: {row.ours}{comparison}{verdict}", flush=True)


def _median_ratio(values: Rates, ours: str, against: str) -> float:
    return statistics.median(a / b for a, b in zip(values[ours], values[against], strict=True))


def _amount(value: float, unit: str) -> str:
    return _number(value) + (unit if unit == "x" else f" {unit}")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _times(ratio: float) -> str:
    return f"{ratio:.3g}x" if ratio < 0.1 else f"{ratio:.2f}x"


def _verdict(target: str, met: bool) -> str:
    return f"  [target {target}: {'met' if met else 'MISSED'}]"
