"""What the farm adds to a step: the trainer's CPU beside bare sockets, and rollouts beside bare cores."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import farm
import farm_client
from benchmarks import contestants, floor
from benchmarks.harness import Bench, Runner
from farm_client.protocol import frames
from farm_client.protocol.replies import encode_actions

WORKERS = 16
_CAMERA = spaces.Box(0, 255, (224, 224, 3), np.uint8)
_STATE, _GOAL = (spaces.Box(-1, 1, (size,)) for size in (17, 3))
WORK = {
    "17 floats": (_STATE, 2),
    "a `Dict` of two small arrays": (spaces.Dict(state=_STATE, goal=_GOAL), 2.5),
    "two noisy 224x224 cameras and a state": (spaces.Dict(front=_CAMERA, wrist=_CAMERA, state=_STATE), 2.5),
}


class Canned(gymnasium.Env):
    """Shows windows that slide over noise, so that its step costs next to nothing and no two are alike."""

    action_space = spaces.Box(-1, 1, (6,))

    def __init__(self, space: gymnasium.Space) -> None:
        self.observation_space = space
        if isinstance(space, spaces.Dict):
            columns = zip(*map(_windows, space.values()), strict=True)
            self.shown = [dict(zip(space, row, strict=True)) for row in columns]
        else:
            self.shown = _windows(space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.observations = itertools.cycle(self.shown)
        return next(self.observations), {}

    def step(self, action: Any) -> Any:
        return next(self.observations), 1.0, False, False, {"x_position": 0.5, "x_velocity": 0.5}


def _windows(space: spaces.Box, count: int = 4099) -> list[np.ndarray]:
    size = int(np.prod(space.shape))
    noise = np.random.default_rng(0).integers(256, size=size + count).astype(space.dtype)
    return [noise[at : at + size].reshape(space.shape) for at in range(count)]


def nothing() -> Callable[[], object]:
    return int


def cpu_of(step: Callable[[], object]) -> Runner:
    """Gives microseconds for each worker's message, in place of a rate."""

    def run(seconds: float) -> float:
        calls, until, start = 0, time.perf_counter() + seconds, time.thread_time()
        while not calls or time.perf_counter() < until:
            step()
            calls += 1
        return 1e6 * (time.thread_time() - start) / (calls * WORKERS)

    return run


def _step_bytes(make: Callable[..., Any]) -> tuple[int, int]:
    """Of one worker's request and reply, without compression."""
    with make(num_envs=1, compress=False) as envs:
        envs.reset(seed=0)
        before, actions = envs.bytes_moved, envs.action_space.sample()
        envs.step(actions)
        request = frames.HEADER.size + sum(map(len, encode_actions(actions)))
        return request, envs.bytes_moved - before - request


@contextlib.contextmanager
def on_farm(make: Callable[..., Any]) -> Iterator[Runner]:
    with make(num_envs=WORKERS, envs_per_worker=1) as envs:
        envs.reset(seed=0)
        drawn = contestants.actions(envs.single_action_space, WORKERS)
        yield cpu_of(lambda: envs.step(next(drawn)))


def run(bench: Bench) -> None:
    for name, (space, target) in WORK.items():
        with farm.local(workers=WORKERS) as local:
            make = partial(farm_client.make_vec, partial(Canned, space), address=local.address)
            bare = floor.bare_sockets(nothing, WORKERS, 1, *_step_bytes(make), measure=cpu_of)
            costs = bench.race({"farm": on_farm(make), floor.NAME: bare})
        bench.cost(f"Trainer's CPU for a message, {name}", costs, "farm", floor.NAME, "µs", target)
        ceiling = 1e6 / statistics.median(costs["farm"])
        bench.figure(f"One trainer's ceiling, computed from that cost, {name}", ceiling, "messages/s")
    race_rollouts(bench)


def race_rollouts(bench: Bench) -> None:
    from benchmarks import policy_contestants as policies  # or each bare socket's process would import torch

    env_id, count, bare = contestants.NAMES["HalfCheetah"], 64, "every core stepping bare envs"
    with farm.local() as local:
        make, agent = partial(farm_client.make_vec, env_id, count, local.address), policies.Agent(env_id)
        ways = {
            "rollouts": policies.rollouts(make, agent),
            "two in flight": policies.two_in_flight(make, agent),
        }
        rates = bench.race({**ways, bare: contestants.bare_cores(env_id, count)}, 2 * bench.seconds)
    for way in ways:
        bench.ratio(f"HalfCheetah x{count}, {way}", rates, way, bare, 0.8)
