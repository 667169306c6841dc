"""Plays Atari with the preprocessing on the farm, so that only small grey frames cross the network.

pip install ale-py opencv-python-headless      # on the farm
python examples/atari.py [ADDRESS]
"""

import argparse
import time
from functools import partial

from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import farm
import farm_client

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("address", nargs="?", help="default: an embedded farm")
parser.add_argument("--env", default="ALE/Pong-v5")
parser.add_argument("--envs", type=int, default=8)
parser.add_argument("--steps", type=int, default=1000, help="of each env")
args = parser.parse_args()
address = args.address or farm.local().address

# Gymnasium's wrappers travel by name, so the farm needs no --allow-code.
wrappers = [AtariPreprocessing, partial(FrameStackObservation, stack_size=4)]

# frameskip=1 goes to the emulator: AtariPreprocessing does the skipping.
with farm_client.make_vec(args.env, args.envs, address, wrappers=wrappers, frameskip=1) as envs:
    observations, _ = envs.reset(seed=0)
    start = time.perf_counter()
    for _ in range(args.steps):
        observations, rewards, terminated, truncated, info = envs.step(envs.action_space.sample())
    rate = args.envs * args.steps / (time.perf_counter() - start)
print(f"Observations are {observations.dtype} {observations.shape}, at {rate:,.0f} steps a second.")
