"""Vector envs in lockstep, beside the other ways to get one."""

from functools import partial

import farm
import farm_client
from benchmarks import contestants
from benchmarks.harness import ISOLATED, Bench


def run(bench: Bench) -> None:
    for name, count, target in (("CartPole", 64, 10), ("HalfCheetah", 16, 3), ("Pong", 16, 1.5)):
        env_id, work = contestants.NAMES[name], f"{name} x{count}, lockstep"
        with farm.local() as local:
            ours = partial(farm_client.make_vec, env_id, count, local.address)
            rivals = {
                "`AsyncVectorEnv`": contestants.gymnasium_vector(env_id, count, "async"),
                "`SyncVectorEnv`": contestants.gymnasium_vector(env_id, count, "sync"),
                "EnvPool": contestants.envpool_vector(env_id, count),
            }
            rates = bench.race({"farm": contestants.lockstep(ours), **rivals})
            for rival in rivals:
                bench.ratio(work, rates, "farm", rival, target if "Async" in rival else None)
            if ISOLATED:  # a race of its own: Ray's daemons take some CPU from whoever runs
                with contestants.ray_cluster():
                    actors = contestants.ray_actors(env_id, count)
                    rates = bench.race({"farm": contestants.lockstep(ours), "packed Ray actors": actors})
                    bench.ratio(work, rates, "farm", "packed Ray actors")
