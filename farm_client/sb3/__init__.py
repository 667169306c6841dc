"""Envs on a farm as a Stable-Baselines3 `VecEnv`."""

from farm_client.sb3.vec_env import RemoteVecEnv, make_vec_env  # stored snapshots name the class here

__all__ = ["RemoteVecEnv", "make_vec_env"]
