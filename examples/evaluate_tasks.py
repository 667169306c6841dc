"""Scores one policy on three tasks with different spaces, and ends with a table and a video.

pip install 'gymnasium[classic-control]' imageio-ffmpeg
python examples/evaluate_tasks.py [ADDRESS]

Press Ctrl-C on the way and run it again: it plays only the episodes that its log lacks.
"""

import argparse
from pathlib import Path

import numpy as np

import farm
import farm_client

TASKS = {
    "car": "MountainCar-v0",
    "pole": farm_client.Task("CartPole-v1", max_episode_steps=200),
    "tilted pole": farm_client.Task("CartPole-v1", max_episode_steps=200, options={"low": -0.2, "high": 0.2}),
}


class Controller:
    """It stands for a large model, which stays in this process and is told each row's task."""

    def act(self, observations, episodes):
        return np.array([self.choose(one.task, row) for one, row in zip(episodes, observations, strict=True)])

    def choose(self, task, row):
        if task == "car":
            return 2 if row[1] > 0 else 0  # push the way that it is rolling
        return int(row[2] + row[3] > 0)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("address", nargs="?", help="default: an embedded farm")
parser.add_argument("--seeds", type=int, default=50)
parser.add_argument(
    "--out", type=Path, default=Path("evaluation"), help="a folder for the log and the videos"
)
args = parser.parse_args()

result = farm_client.evaluate(
    TASKS,
    Controller(),
    range(args.seeds),
    args.address or farm.local().address,
    video_dir=args.out,
    log=args.out / "episodes.jsonl",
)
print(result)
worst = min((one for one in result.episodes if one.video), key=lambda one: one.length)
print(f"A video of {worst.task}, seed {worst.seed}, {worst.length} steps: {worst.video}")
