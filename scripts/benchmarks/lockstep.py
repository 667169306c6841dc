"""Vector envs in lockstep, beside the other ways to get one."""

from functools import partial

import farm
import farm_client
from benchmarks import contestants, floor
from benchmarks.contestants import CORES
from benchmarks.harness import ISOLATED, Bench

WORK = (("CartPole", 64, 10), ("HalfCheetah", 16, 3), ("Pong", 16, None))


def run(bench: Bench) -> None:
    for name, count, target in WORK:
        env_id, work = contestants.NAMES[name], f"{name} x{count}, lockstep"
        share = count // CORES
        bare = partial(contestants.bare_envs, env_id, share)
        with farm.local() as local:
            ours = partial(farm_client.make_vec, env_id, count, local.address)
            rivals = {
                "`AsyncVectorEnv`": contestants.gymnasium_vector(env_id, count, "async"),
                "`SyncVectorEnv`": contestants.gymnasium_vector(env_id, count, "sync"),
                "EnvPool": contestants.envpool_vector(env_id, count),
                floor.NAME: floor.bare_sockets(bare, CORES, share),
            }
            if name == "Pong":  # only here does carrying the observations take a real share
                frames = share * 210 * 160 * 3
                rivals[floor.WITH_FRAMES] = floor.bare_sockets(bare, CORES, share, share, frames)
            rates = bench.race({"farm": contestants.lockstep(ours), **rivals})
            for rival in rivals:
                bench.ratio(work, rates, "farm", rival, target if "Async" in rival else None)
            bench.ratio(f"{work}, by {floor.NAME}", rates, floor.NAME, "`AsyncVectorEnv`")
    if ISOLATED:
        race_ray(bench)
        bench.rows.sort(key=lambda row: row.work)


def race_ray(bench: Bench) -> None:
    """Apart from the rest, since Ray's daemons take some CPU from whoever runs."""
    with contestants.ray_cluster(), farm.local() as local:
        for name, count, _ in WORK:
            env_id = contestants.NAMES[name]
            ours = contestants.lockstep(partial(farm_client.make_vec, env_id, count, local.address))
            rates = bench.race({"farm": ours, "packed Ray actors": contestants.ray_actors(env_id, count)})
            bench.ratio(f"{name} x{count}, lockstep", rates, "farm", "packed Ray actors")
