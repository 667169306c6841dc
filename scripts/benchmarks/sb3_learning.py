"""The final returns of our SB3 algorithms, beside plain SB3's at the same settings and steps.

    PYTHONPATH=scripts python -m benchmarks.sb3_learning RESULTS.jsonl [--table]

Each run is appended to the file as it ends, and the same command continues. It times nothing.
"""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import warnings
from pathlib import Path
from typing import Any, NamedTuple

SEEDS, EPISODES = range(5), 20
SIDES = ("farm", "plain")


class Task(NamedTuple):
    algorithm: str
    env: str
    envs: int
    steps: int
    settings: dict[str, Any]
    normalized: bool = False

    @property
    def name(self) -> str:
        return f"{self.algorithm}, {self.env} x{self.envs}{', `VecNormalize`' * self.normalized}"


_CARTPOLE = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "learning_rate": 1e-3}
_INVERTED = {"n_steps": 128, "batch_size": 128, "learning_rate": 1e-3}
_PENDULUM = {"learning_rate": 2e-3, "gamma": 0.98, "tau": 0.02, "batch_size": 128, "learning_starts": 1000}
_DQN = {"learning_rate": 2.3e-3, "batch_size": 64, "learning_starts": 1000, "target_update_interval": 10}
_DQN |= {"train_freq": 64, "gradient_steps": 64, "exploration_fraction": 0.16, "exploration_final_eps": 0.04}
TASKS = [
    Task("PPO", "CartPole-v1", 8, 40_000, _CARTPOLE),
    Task("PPO", "InvertedPendulum-v5", 8, 40_000, _INVERTED, normalized=True),
    Task("SAC", "Pendulum-v1", 4, 18_000, _PENDULUM | {"policy_kwargs": {"net_arch": [64, 64]}}),
    Task("TD3", "Pendulum-v1", 4, 24_000, _PENDULUM | {"policy_kwargs": {"net_arch": [64, 64]}}),
    Task("DQN", "CartPole-v1", 4, 50_000, _DQN | {"policy_kwargs": {"net_arch": [128, 128]}}),
]


def train(task: Task, side: str, seed: int, address: str) -> dict[str, float]:
    """Plain SB3 scores both sides, on local envs, before and after learning."""
    import numpy as np
    import stable_baselines3
    from stable_baselines3.common import env_util, evaluation, noise, vec_env

    import farm_client

    if side == "farm":
        library, envs = farm_client.sb3, farm_client.sb3.make_vec_env(task.env, task.envs, address)
    else:
        library, envs = stable_baselines3, env_util.make_vec_env(task.env, task.envs)
    judged = env_util.make_vec_env(task.env, EPISODES)
    if task.normalized:
        envs, judged = vec_env.VecNormalize(envs), vec_env.VecNormalize(judged, training=False)
    settings = json.loads(json.dumps(task.settings))  # a model writes into its policy_kwargs
    if task.algorithm == "TD3":
        settings["action_noise"] = noise.NormalActionNoise(np.zeros(1), np.full(1, 0.1))

    def score() -> float:
        vec_env.sync_envs_normalization(envs, judged)
        judged.seed(1000)
        return float(evaluation.evaluate_policy(model, judged, EPISODES)[0])

    with contextlib.closing(envs), contextlib.closing(judged):
        model = getattr(library, task.algorithm)("MlpPolicy", envs, seed=100 * seed, device="cpu", **settings)
        untrained = score()
        model.learn(task.steps)
        return {"untrained": untrained, "final": score()}


def table(runs: list[dict[str, Any]]) -> str:
    def spread(values: list[float]) -> str:
        if len(values) < len(SEEDS):
            return f"only {len(values)} runs: {[round(value) for value in values]}"
        mean, deviation = statistics.mean(values), statistics.stdev(values)
        return f"{mean:,.0f} ± {deviation:,.0f} ({min(values):,.0f} to {max(values):,.0f})"

    lines = ["| Run | Steps | Untrained | On the farm | Plain SB3 |", "|---|--:|--:|--:|--:|"]
    for task in TASKS:
        if own := [run for run in runs if run["task"] == task.name]:
            finals = [spread([run["final"] for run in own if run["side"] == side]) for side in SIDES]
            untrained = statistics.mean(run["untrained"] for run in own)
            lines.append(f"| {task.name} | {task.steps:,} | {untrained:,.0f} | {' | '.join(finals)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--table", action="store_true", help="only print the runs that have ended")
    args = parser.parse_args()
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    # A run at other settings is no part of this comparison.
    runs = [run for run in map(json.loads, lines) if run["setup"] in map(list, TASKS)]
    if not args.table:
        os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
        warnings.filterwarnings("error", ".*not on the farm")
        import farm

        done = {(run["task"], run["side"], run["seed"]) for run in runs}
        with farm.local(workers=2, reuse=True) as local:
            for seed, task, side in itertools.product(SEEDS, TASKS, SIDES):
                if (task.name, side, seed) not in done:
                    run = {"task": task.name, "side": side, "seed": seed}
                    run |= train(task, side, seed, local.address)
                    print(run, flush=True)
                    runs.append(run)
                    with args.results.open("a") as file:
                        print(json.dumps(run | {"setup": task}), file=file)
    print(table(runs))


if __name__ == "__main__":
    main()
