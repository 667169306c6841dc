"""Ways to step envs. All draw their actions ahead, and count a reset as a step, as Gymnasium's vectors do."""

import contextlib
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ale_py
import gymnasium
import numpy as np

import farm_client
from benchmarks.harness import Runner, timed

gymnasium.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
CORES = len(os.sched_getaffinity(0))
NAMES = {
    "CartPole": "CartPole-v1",
    "HalfCheetah": "HalfCheetah-v5",
    "Humanoid": "Humanoid-v5",
    "Pong": "ALE/Pong-v5",
}


class Sleeper(gymnasium.Env):
    """Sleeps through its steps: `usual` seconds, but `rare` seconds for one step in `one_in`."""

    observation_space = gymnasium.spaces.Box(0, 1, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, usual: float = 0.001, rare: float = 0.0, one_in: int = 0) -> None:
        self.usual, self.rare, self.one_in = usual, rare, one_in

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action: Any) -> Any:
        time.sleep(self.rare if self.one_in and not self.np_random.integers(self.one_in) else self.usual)
        return np.zeros(4, np.float32), 0.0, False, False, {}


def actions(space: gymnasium.Space, count: int | None = None) -> Iterator[Any]:
    space = space if count is None else gymnasium.vector.utils.batch_space(space, count)
    space.seed(0)
    return itertools.cycle([space.sample() for _ in range(251)])


@contextlib.contextmanager
def single(make: Callable[[], gymnasium.Env]) -> Iterator[Runner]:
    with make() as env:
        env.reset(seed=0)
        drawn = actions(env.action_space)

        ended = False

        def step() -> None:
            nonlocal ended
            ended = any(env.reset()[2:] if ended else env.step(next(drawn))[2:4])

        yield timed(step)


@contextlib.contextmanager
def lockstep(make: Callable[[], Any]) -> Iterator[Runner]:
    with contextlib.closing(make()) as envs:
        envs.reset(seed=0)
        drawn = actions(envs.single_action_space, envs.num_envs)
        yield timed(lambda: envs.step(next(drawn)), envs.num_envs)


@contextlib.contextmanager
def first_ready(make: Callable[[], farm_client.RemoteVectorEnv]) -> Iterator[Runner]:
    with make() as envs:
        envs.async_reset(seed=0)
        drawn = actions(envs.single_action_space, envs.batch_size)
        yield from_a_running_start(
            timed(lambda: envs.send(next(drawn), envs.recv()[4]["env_id"]), envs.batch_size)
        )


@contextlib.contextmanager
def vec_env(make: Callable[[], Any]) -> Iterator[Runner]:
    with contextlib.closing(make()) as envs:
        envs.reset()
        drawn = actions(envs.action_space, envs.num_envs)
        yield timed(lambda: envs.step(next(drawn)), envs.num_envs)


def from_a_running_start(runner: Runner) -> Runner:
    """For a contestant whose envs go on stepping when its turn is over."""

    def run(seconds: float) -> float:
        runner(seconds / 10)  # uses up the steps that finished while others raced
        rate = runner(seconds)
        time.sleep(0.06)  # lets ours finish before the next contestant starts
        return rate

    return run


def gymnasium_vector(env_id: str, count: int, mode: str) -> Any:
    return lockstep(lambda: gymnasium.make_vec(env_id, count, mode))


@contextlib.contextmanager
def envpool_vector(env_id: str, count: int, *, raw_frames: bool = True) -> Iterator[Runner]:
    import envpool

    # EnvPool's Pong shrinks and stacks frames unless it is told to give what ALE gives.
    raw = {"stack_num": 1, "gray_scale": False, "img_height": 210, "img_width": 160, "noop_max": 1}
    envs = envpool.make_gymnasium(
        env_id.removeprefix("ALE/"), num_envs=count, **(raw if raw_frames and "Pong" in env_id else {})
    )
    envs.reset()
    drawn = actions(getattr(envs, "single_action_space", envs.action_space), count)
    yield timed(lambda: envs.step(next(drawn)), count)
    envs.close()


@contextlib.contextmanager
def ray_cluster() -> Iterator[None]:
    """Only for a network namespace with no route out: Ray looks up outside addresses."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        saved = dict(os.environ)
        os.environ.update(HOME=home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        import ray

        ray.init(num_cpus=CORES, include_dashboard=False, log_to_driver=False, logging_level="error")
        try:
            yield
        finally:
            ray.shutdown()
            os.environ.clear()
            os.environ.update(saved)


@contextlib.contextmanager
def ray_actors(env_id: str, count: int) -> Iterator[Runner]:
    """One actor a core, each with a SyncVectorEnv."""
    import ray

    @ray.remote
    class Actor:
        def __init__(self) -> None:
            self.envs = gymnasium.make_vec(f"ale_py:{env_id}", count // CORES, "sync")
            self.envs.reset(seed=0)

        def step(self, batch: Any) -> Any:
            return self.envs.step(batch)

    actors = [Actor.remote() for _ in range(CORES)]
    drawn = actions(gymnasium.make(env_id).action_space, count)

    def step() -> None:
        shares = np.split(next(drawn), CORES)
        results = ray.get([actor.step.remote(share) for actor, share in zip(actors, shares, strict=True)])
        np.concatenate([result[0] for result in results])

    yield timed(step, count)
    for actor in actors:
        ray.kill(actor)


def bare_native(env_id: str, count: int) -> Callable[[], object]:
    envs = gymnasium.make_vec(env_id, count, "vector_entry_point")
    envs.reset(seed=0)
    drawn = actions(envs.single_action_space, count)
    return lambda: envs.step(next(drawn))


def bare_envs(env: str | Callable[[], gymnasium.Env], count: int) -> Callable[[], object]:
    """What steps `count` envs once, and keeps none of their results."""
    envs = [gymnasium.make(env) if isinstance(env, str) else env() for _ in range(count)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    drawn = actions(envs[0].action_space, count)

    ended = set()

    def step() -> None:
        for env, action in zip(envs, next(drawn), strict=True):
            if env in ended:
                ended.remove(env)
                env.reset()
                continue
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                ended.add(env)

    return step


def _step_bare_envs(env: str | Callable[[], gymnasium.Env], count: int, pipe: Any) -> None:
    run = timed(bare_envs(env, count), count)
    while seconds := pipe.recv():
        pipe.send(run(seconds))


@contextlib.contextmanager
def bare_cores(env: str | Callable[[], gymnasium.Env], count: int) -> Iterator[Runner]:
    """The limit: a process on every core, stepping its share of the envs and sending nothing."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = zip(*(context.Pipe() for _ in range(CORES)), strict=True)
    processes = [context.Process(target=_step_bare_envs, args=(env, count // CORES, end)) for end in theirs]
    for process in processes:
        process.start()

    def run(seconds: float) -> float:
        for pipe in ours:
            pipe.send(seconds)
        return sum(pipe.recv() for pipe in ours)

    try:
        yield run
    finally:
        for process in processes:
            process.kill()
            process.join()
