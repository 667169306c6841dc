"""Plays CartPole through a stock Pyro5 proxy. Given an address, it needs nothing but Pyro5.

python examples/stock_pyro5.py [farm://TOKEN@HOST:PORT]
"""

import argparse
import os
from urllib.parse import unquote, urlsplit

import Pyro5.api

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("address", nargs="?", help="default: an embedded farm")
parser.add_argument("--episodes", type=int, default=5)
args = parser.parse_args()
if args.address is None:
    import farm

    args.address = farm.local().address
url = urlsplit(args.address if "://" in args.address else f"farm://{args.address}")
host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname

with Pyro5.api.Proxy(f"PYRO:farm@{host}:{url.port or 20099}") as proxy:
    proxy._pyroHandshake = unquote(url.username or "") or os.environ.get("FARM_TOKEN")
    lease = proxy.acquire("CartPole-v1")
    try:
        for episode in range(args.episodes):
            observation, info = proxy.reset(lease, seed=episode)
            total, terminated, truncated = 0.0, False, False
            while not (terminated or truncated):
                action = int(observation[2] + observation[3] > 0)  # towards where the pole is falling
                observation, reward, terminated, truncated, info = proxy.step(lease, action)
                total += reward
            print(f"episode {episode}: return {total:.0f}")
    finally:
        proxy.release(lease)  # a stock proxy's lease outlives its connection
