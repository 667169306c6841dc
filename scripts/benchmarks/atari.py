"""Atari as people train on it: grey 84x84 frames, 4 skipped and 4 stacked."""

from functools import partial

import gymnasium
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import farm
import farm_client
from benchmarks import contestants, floor
from benchmarks.contestants import CORES
from benchmarks.harness import Bench

ENV, COUNT = contestants.NAMES["Pong"], 16
WRAPPERS = [AtariPreprocessing, partial(FrameStackObservation, stack_size=4)]
OWN, ASYNC = "ALE's own vector env, in process", "`AsyncVectorEnv`"


def run(bench: Bench) -> None:
    work, share = f"Pong x{COUNT} at 84x84x4", COUNT // CORES
    wrapped = {"wrappers": WRAPPERS, "frameskip": 1}  # AtariPreprocessing does the skipping
    with farm.local() as local:
        ours = partial(farm_client.make_vec, ENV, COUNT, local.address)
        rates = bench.race(
            {
                "wrappers": contestants.lockstep(partial(ours, **wrapped)),
                ASYNC: contestants.lockstep(partial(gymnasium.make_vec, ENV, COUNT, "async", **wrapped)),
                "EnvPool": contestants.envpool_vector(ENV, COUNT, raw_frames=False),
                "native": contestants.lockstep(partial(ours, native=True)),
                OWN: contestants.gymnasium_vector(ENV, COUNT, "vector_entry_point"),
                "first-ready": contestants.first_ready(partial(ours, native=True, batch_size=COUNT // 2)),
                floor.NAME: floor.bare_sockets(partial(contestants.bare_native, ENV, share), CORES, share),
            }
        )
    for name, label in (("wrappers", "with wrappers"), ("native", "`native=True`")):
        for rival in (OWN, "EnvPool", ASYNC):
            target = 0.9 if (name, rival) == ("native", OWN) else None
            bench.ratio(f"{work}, {label}", rates, name, rival, target)
    bench.ratio(f"{work}, `native=True`, first-ready {COUNT // 2}", rates, "first-ready", OWN)
    bench.ratio(f"{work}, ALE's own behind {floor.NAME}", rates, floor.NAME, OWN)
