"""Our Stable-Baselines3 `VecEnv` and algorithms, beside that library's own. All keep episode statistics."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import Bench, Runner, timed
from benchmarks.round_trip import delayed, relay

COUNT = 16
N_STEPS = 512
# For each second of `--seconds`, so that the default of 0.2 gives runs of 98,304 and 32,000 steps.
PPO_STEPS, SAC_STEPS = 60 * N_STEPS * COUNT, 160_000
PPO_SETTINGS = {"n_steps": N_STEPS, "batch_size": 512}


@contextlib.contextmanager
def collecting(algorithm: Any, make: Callable[[], Any]) -> Iterator[Runner]:
    """SB3's `learn`, with the update left out. The weights change, so each rollout sends them."""
    from stable_baselines3.common.vec_env import VecNormalize

    with contextlib.closing(VecNormalize(make())) as envs:
        model = algorithm("MlpPolicy", envs, seed=0, device="cpu", **PPO_SETTINGS)
        model.train = lambda: model.policy.log_std.data.add_(-1e-4)
        steps = 2 * N_STEPS * COUNT
        yield timed(lambda: model.learn(steps, reset_num_timesteps=False), steps)


def whole_run(algorithm: Any, make: Callable[[], Any], steps: int, **settings: Any) -> float:
    """Steps a second, from making the envs to closing them. Ours includes the export."""
    from stable_baselines3.common.vec_env import VecNormalize

    start = time.perf_counter()
    with contextlib.closing(VecNormalize(make())) as envs:
        model = algorithm("MlpPolicy", envs, seed=0, device="cpu", **settings).learn(steps)
    return model.num_timesteps / (time.perf_counter() - start)


def race_algorithms(bench: Bench) -> None:
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    warnings.filterwarnings("error", ".*not on the farm")
    name, work = contestants.NAMES["HalfCheetah"], f"HalfCheetah x{COUNT} with `VecNormalize`"
    dummy = partial(make_vec_env, name, COUNT)
    forked = partial(dummy, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    with farm.local() as local, relay(local.address) as (address, delay):
        near, far = (
            partial(farm_client.sb3.make_vec_env, name, COUNT, one) for one in (local.address, address)
        )
        with collecting(farm_client.sb3.PPO, far) as relayed:
            rates = Bench(min(bench.rounds, 5), bench.seconds).race(
                {
                    "plain PPO on `SubprocVecEnv`": collecting(stable_baselines3.PPO, forked),
                    "the same on loopback": collecting(farm_client.sb3.PPO, near),
                    "20 ms": delayed(relayed, delay, 20),
                }
            )
        bench.ratio(
            f"{work}, PPO collecting", rates, "the same on loopback", "plain PPO on `SubprocVecEnv`", 3
        )
        bench.ratio("The same at 20 ms", rates, "20 ms", "the same on loopback", 0.85)

        delay.value = 0.01  # each way
        for algorithm, steps, settings, baselines, target in (
            ("PPO", PPO_STEPS, PPO_SETTINGS, {"SubprocVecEnv": forked, "DummyVecEnv": dummy}, None),
            ("SAC", SAC_STEPS, {"buffer_size": 100_000}, {"DummyVecEnv": dummy}, 0.9),
        ):
            steps, plain = round(steps * bench.seconds), getattr(stable_baselines3, algorithm)
            racers = {f"plain {algorithm} on `{kind}`": (plain, make) for kind, make in baselines.items()}
            racers["ours"] = getattr(farm_client.sb3, algorithm), far
            rates = {name: [] for name in racers}
            for number in range(max(bench.rounds // 15, 1)):  # a run is as long as many rounds
                for racer in list(racers)[:: -1 if number % 2 else 1]:
                    rates[racer].append(whole_run(*racers[racer], steps, **settings))
            whole = f"A whole {algorithm} run of {steps:,} steps there, at 20 ms"
            for against in list(racers)[:-1]:
                bench.ratio(whole, rates, "ours", against, target, steps=steps)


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
                    "`SubprocVecEnv`": contestants.vec_env(forked),
                    "`DummyVecEnv`": contestants.vec_env(theirs),
                    "farm": contestants.vec_env(ours),
                }
            )
        work = f"{name} x{COUNT}, SB3 `VecEnv`"
        bench.ratio(work, rates, "farm", "`SubprocVecEnv`", target)
        bench.ratio(work, rates, "farm", "`DummyVecEnv`")
    race_algorithms(bench)
