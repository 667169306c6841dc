"""Trains Stable-Baselines3's PPO on a farm. Only the import and the address are ours.

pip install '.[sb3,torch]'     # in a clone. A farm on another machine needs only '.[onnx]'
python examples/sb3_ppo.py [ADDRESS]
"""

import argparse

import farm
from farm_client.sb3 import PPO, EvalCallback, evaluate_policy, make_vec_env

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("address", nargs="?", help="default: an embedded farm")
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--steps", type=int, default=50_000)
args = parser.parse_args()
address = args.address or farm.local().address

with make_vec_env(args.env, 8, address, seed=0) as envs, make_vec_env(args.env, 4, address, seed=8) as tests:
    model = PPO("MlpPolicy", envs, n_steps=128, batch_size=256, learning_rate=1e-3, seed=0, verbose=1)
    model.learn(args.steps, EvalCallback(tests, eval_freq=1000))
    mean, deviation = evaluate_policy(model, tests, n_eval_episodes=8)
print(f"Return over 8 episodes: {mean:.1f} +/- {deviation:.1f}")
