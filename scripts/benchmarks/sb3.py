"""The Stable-Baselines3 `VecEnv`, beside that library's own two. All keep episode statistics."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench, Runner, timed

COUNT = 16


@contextlib.contextmanager
def stepping(make: Callable[[], Any]) -> Iterator[Runner]:
    with contextlib.closing(make()) as envs:
        envs.reset()
        drawn = contestants.actions(envs.action_space, envs.num_envs)
        yield timed(lambda: envs.step(next(drawn)), envs.num_envs)


def run(bench: Bench) -> None:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    for name, target in (("CartPole", 3), ("HalfCheetah", None)):
        theirs = partial(make_vec_env, contestants.NAMES[name], COUNT, seed=0)
        # Forked, since 16 fresh interpreters would each import torch. They step just as fast.
        forked = partial(theirs, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
        with farm.local() as local:
            ours = partial(farm_client.sb3.make_vec_env, contestants.NAMES[name], COUNT, local.address, 0)
            rates = bench.race(
                {
                    "`SubprocVecEnv`": stepping(forked),
                    "`DummyVecEnv`": stepping(theirs),
                    "farm": stepping(ours),
                }
            )
        work = f"{name} x{COUNT}, SB3 `VecEnv`"
        bench.ratio(work, rates, "farm", "`SubprocVecEnv`", target)
        bench.ratio(work, rates, "farm", "`DummyVecEnv`")
