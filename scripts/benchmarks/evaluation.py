"""`evaluate` on tasks, against one episode after another. `--seconds` below its default makes it smaller."""

import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench
from benchmarks.round_trip import relay

STEPS, STEP_SECONDS, POLICY_SECONDS, CHUNK, ENVS = 100, 0.02, 0.05, 5, 32
IN_TURN = "one episode after another"


def run(bench: Bench) -> None:
    full = bench.seconds >= 0.2
    sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))
    import metaworld_runs

    waiting(bench, 2 if full else 1)
    tasks, seeds = (5, 20) if full else (2, 3)
    rates, cores = metaworld_runs.run("race", tasks, seeds, 1), len(os.sched_getaffinity(0))
    work = f"Meta-World, {tasks} tasks by {seeds} seeds, experts"
    rates["a plain loop"] = rates["plain"]
    bench.ratio(f"{work} on the farm", rates, "farm", "a plain loop", 0.6 * cores, steps=tasks * seeds)
    bench.ratio(f"{work} at the trainer", rates, "trainer", "a plain loop", 0.6 * cores, steps=tasks * seeds)


def slow_policy(observations: np.ndarray) -> np.ndarray:
    time.sleep(POLICY_SECONDS)
    return np.zeros((len(observations), CHUNK), int)


def in_turn() -> float:
    """Its episodes are all alike, so one gives the rate."""
    env, start = contestants.Sleeper(STEP_SECONDS), time.perf_counter()
    observation, _ = env.reset(seed=0)
    for _ in range(STEPS // CHUNK):
        for action in slow_policy(observation[None])[0]:
            observation = env.step(action)[0]
    return 1 / (time.perf_counter() - start)


def pooled(address: str) -> float:
    task = farm_client.Task("Sleeper", usual=STEP_SECONDS, max_episode_steps=STEPS)
    start = time.perf_counter()
    result = farm_client.evaluate(task, slow_policy, range(2 * ENVS), address, ENVS, chunk=CHUNK)
    assert result.lengths.tolist() == [STEPS] * 2 * ENVS
    return 2 * ENVS / (time.perf_counter() - start)


def waiting(bench: Bench, rounds: int) -> None:
    served = {"envs": ["Sleeper=benchmarks.contestants:Sleeper"]}
    with farm.local(ENVS, **served) as local, relay(local.address) as (address, delay):
        delay.value = 0.01
        ways = {IN_TURN: in_turn, "loopback": partial(pooled, local.address), "far": partial(pooled, address)}
        rates: dict[str, list[float]] = {way: [] for way in ways}
        for number in range(rounds):
            for way in list(ways)[:: -1 if number % 2 else 1]:
                rates[way].append(ways[way]())
    work = f"{2 * ENVS} episodes of 20 ms steps, a 50 ms policy, chunks of {CHUNK}, {ENVS} envs"
    bench.ratio(work, rates, "loopback", IN_TURN, 20, steps=2 * ENVS)
    bench.ratio("The same over a 20 ms round trip", rates, "far", "loopback", 0.75, steps=2 * ENVS)
