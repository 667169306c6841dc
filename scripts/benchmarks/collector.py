"""The collector against a loop that steps and then learns, where the two take equally long."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench, Runner, timed

ENVS, N_STEPS = 16, 5
IN_TURN = "a loop that steps, then learns"

Make = Callable[[], farm_client.RemoteVectorEnv]
Work = Callable[[], object]


def run(bench: Bench) -> None:
    with farm.local() as local:
        # One worker, which leaves a core to the learner.
        make = partial(farm_client.make_vec, num_envs=ENVS, address=local.address, envs_per_worker=ENVS)
        for name, env, learner in (
            ("Humanoid x16, learner multiplies matrices", "Humanoid-v5", multiplying),
            ("16 envs of 0.5 ms, learner waits as for a GPU", partial(contestants.Sleeper, 0.0005), waiting),
        ):
            with make(env) as envs:
                learn = learner(typical_seconds(rollouts(envs)))
            rates = bench.race({
                "farm": collecting(partial(make, env), learn),
                IN_TURN: in_turn(partial(make, env), learn),
            })  # fmt: skip
            bench.ratio(f"`collect`, {name}", rates, "farm", IN_TURN, 1.5)


def typical_seconds(work: Work) -> float:
    times = []
    for _ in range(31):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def multiplying(seconds: float) -> Work:
    matrix = np.ones((384, 384), np.float32)
    count = max(1, round(seconds / typical_seconds(lambda: matrix @ matrix)))
    return lambda: [(matrix @ matrix)[0, 0] for _ in range(count)]


def waiting(seconds: float) -> Work:
    return partial(time.sleep, seconds)


def rollouts(envs: farm_client.RemoteVectorEnv) -> Work:
    envs.reset(seed=0)
    drawn = contestants.actions(envs.single_action_space, ENVS)
    return lambda: [envs.step(next(drawn)) for _ in range(N_STEPS)]


@contextlib.contextmanager
def in_turn(make: Make, learn: Work) -> Iterator[Runner]:
    """Its count includes the autoresets' filler steps, and so does the collector's."""
    with make() as envs:
        roll_out = rollouts(envs)
        yield timed(lambda: (roll_out(), learn()), ENVS * N_STEPS)


@contextlib.contextmanager
def collecting(make: Make, learn: Work) -> Iterator[Runner]:
    with make() as envs:
        drawn = contestants.actions(envs.single_action_space, ENVS)
        unlearned = 0

        def update() -> None:
            nonlocal unlearned
            while unlearned < ENVS * N_STEPS:
                segment = next(segments)
                unlearned += len(segment) + (segment.terminated or segment.truncated)
            unlearned -= ENVS * N_STEPS
            learn()

        def from_a_running_start(seconds: float) -> float:
            while segments.get(0) is not None:  # what was collected off the clock must not count
                pass
            segments.resume()
            update()  # so the clock starts as it stops: after an update, with the next one's steps under way
            rate = timed(update, ENVS * N_STEPS)(seconds)
            segments.pause()
            return rate

        with farm_client.collect(envs, lambda _: next(drawn), N_STEPS, seed=0) as segments:
            segments.pause()
            yield from_a_running_start
