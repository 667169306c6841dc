"""`resuming_trainer.py ADDRESS FOLDER [LAST]` learns for 6 updates and prints its weights.

After each update it saves them with a snapshot. It goes on from there if it finds one, and kills itself in
the middle of the update after LAST. With $PORTABLE its snapshots are portable.
"""

import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np

import farm_client

address, saved, last = sys.argv[1], Path(sys.argv[2], "saved.pkl"), int(sys.argv[3]) if sys.argv[3:] else None
portable = "PORTABLE" in os.environ
if saved.exists():
    first, weights, observations, snapshot = pickle.loads(saved.read_bytes())
    envs = farm_client.resume(snapshot, address)
else:
    # The wrapper keeps statistics across episodes, so only the whole history leads to its state.
    more = {"on_crash": "replay", "wrappers": ["gymnasium.wrappers:NormalizeObservation"]} if portable else {}
    envs = farm_client.make_vec("Hopper-v5", 4, address, envs_per_worker=2, **more)
    envs.action_space.seed(0)
    first, weights, (observations, _) = 0, np.zeros((11, 3)), envs.reset(seed=0)
with envs:
    for update in range(first, 6):
        gradient = np.zeros_like(weights)
        for step in range(25):
            if (update - 1, step) == (last, 10):
                os.kill(os.getpid(), signal.SIGKILL)
            noise = envs.action_space.sample()
            seen, (observations, rewards, *_) = (
                observations,
                envs.step(np.tanh(observations @ weights + noise)),
            )
            gradient += seen.T @ (noise * rewards[:, None])
        weights = weights + 1e-3 * gradient
        snapshot = envs.snapshot(portable=True) if portable else envs.snapshot(keep=7200)
        saved.write_bytes(pickle.dumps((update + 1, weights, observations, snapshot)))
print(weights.tobytes().hex())
