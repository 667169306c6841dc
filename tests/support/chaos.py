"""Steps a vector env while daemon and workers are killed, workers frozen and connections cut.

The seed fixes the faults and their victims, but not the very moment at which each lands.
"""

import argparse
import contextlib
import gc
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import psutil

import farm_client
from harness import Box, Relay, assert_same, wait_until

ENV, COUNT = "CartPole-v1", 8
CALL_TIMEOUT = 1.0
WEIGHTS = {"kill worker": 35, "cut connections": 40, "kill daemon": 15, "kill both": 5, "freeze worker": 5}


class Chaos:
    def __init__(self, box, relay, seed):
        self.box, self.relay, self.random = box, relay, random.Random(seed)
        self.steps = 0
        self.over = threading.Event()
        self.recoveries = defaultdict(list)

    def train(self, seed):
        """Any transition that is lost, repeated or changed shows as a difference from the twin."""
        twin = gymnasium.make_vec(ENV, COUNT, "sync")
        twin.action_space.seed(seed)
        options = {"envs_per_worker": 2, "on_crash": "replay", "call_timeout": CALL_TIMEOUT}
        with farm_client.make_vec(ENV, COUNT, self.relay.address, **options) as envs:
            assert_same(envs.reset(seed=seed), twin.reset(seed=seed))
            while not self.over.is_set():
                actions = twin.action_space.sample()
                assert_same(envs.step(actions), twin.step(actions), f"step {self.steps}")
                self.steps += 1

    def torment(self, faults):
        """A fault is over once the daemon answers and the trainer has stepped on. Then comes the next."""
        kinds = [*WEIGHTS, *self.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=faults)]
        self.await_steps()
        for kind in kinds[:faults]:
            victim, pause = self.random.random(), self.random.uniform(0, 0.02)
            pids = [worker["pid"] for worker in self.box.held() if worker["pid"]]
            victim = psutil.Process(pids[int(victim * len(pids))])
            time.sleep(pause)
            start = time.perf_counter()
            self.inflict(kind, victim)
            self.await_steps()
            self.recoveries[kind].append(time.perf_counter() - start)

    def inflict(self, kind, victim):
        if kind in ("kill daemon", "kill both"):
            self.box.kill()
        with contextlib.suppress(psutil.NoSuchProcess):  # it has just been recycled
            if kind in ("kill worker", "kill both"):
                victim.kill()
            if kind == "freeze worker":
                victim.send_signal(signal.SIGSTOP)
        if kind == "cut connections":
            self.relay.cut()
        if kind in ("kill daemon", "kill both"):
            self.box.start()

    def await_steps(self):
        goal, deadline = self.steps + 3, time.monotonic() + 120
        while self.steps < goal:
            assert not self.over.wait(0.001) and time.monotonic() < deadline, "the trainer has stopped"


def descriptors():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


def run(seed, faults):
    before = descriptors()
    with tempfile.TemporaryDirectory() as folder:
        box = Box(folder, "--workers", 6, "--recycle-resets", 100)
        try:
            with Relay(box.address) as relay, ThreadPoolExecutor(1) as pool:
                chaos = Chaos(box, relay, seed)
                trainer = pool.submit(chaos.train, seed)
                trainer.add_done_callback(lambda _: chaos.over.set())
                try:
                    chaos.torment(faults)
                finally:
                    chaos.over.set()
                    trainer.result()
            wait_until(lambda: box.status()["leases"] == 0, what="the leases to end")
        finally:
            box.stop()  # fails if a keeper or a worker is left
    assert not psutil.Process().children(), "processes are left"
    wait_until(lambda: descriptors() <= before, what="our descriptors to close")
    print(f"{faults} faults in {chaos.steps * COUNT:,} transitions: 0 lost, repeated or different.")
    print("0 processes and 0 descriptors left.\n\n| Fault | Count | Median time to recover |\n|---|--:|--:|")
    for kind, seconds in chaos.recoveries.items():
        print(f"| {kind} | {len(seconds)} | {statistics.median(seconds):.2f} s |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--verbose", action="store_true", help="show each crash that the client logs")
    arguments = parser.parse_args()
    logging.basicConfig(stream=sys.stderr, level=logging.WARNING if arguments.verbose else logging.ERROR)
    run(arguments.seed, arguments.faults)
