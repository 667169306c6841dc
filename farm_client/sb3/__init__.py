"""Envs on a farm as a Stable-Baselines3 `VecEnv`, and its algorithms with their actions chosen there."""

from farm_client.support import extras

with extras.needed("sb3"):
    import stable_baselines3  # noqa: F401

from farm_client.sb3.algorithms import A2C, DDPG, DQN, PPO, SAC, TD3
from farm_client.sb3.evaluation import EvalCallback, evaluate_policy
from farm_client.sb3.vec_env import RemoteVecEnv, make_vec_env  # stored snapshots name the class here

__all__ = [
    "A2C",
    "DDPG",
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "EvalCallback",
    "RemoteVecEnv",
    "evaluate_policy",
    "make_vec_env",
]
