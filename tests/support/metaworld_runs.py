"""Meta-World under its scripted experts. It pins its own MuJoCo, so `run` has its venv run this file."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import gymnasium
import numpy as np

import farm
import farm_client
from evaluation_sims import outcomes, play_locally, seed_like_a_farm
from farm_client.farms.address import parse
from farm_client.farms.connection import Connection

ID = "metaworld:Meta-World/MT1"
NAMES = ["push-v3", "pick-place-v3", "reach-v3", "door-open-v3", "drawer-close-v3"]


def run(function, *arguments):
    """What that function of this module returns there."""
    import venvs
    from harness import clean_environment

    command = [venvs.METAWORLD.python(), "-Wignore", __file__, function, json.dumps(arguments)]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def expert(name, observations):
    from metaworld.policies import ENV_POLICY_MAP

    return np.array([ENV_POLICY_MAP[name]().get_action(row.copy()) for row in observations], np.float32)


class Experts:
    def __init__(self, before=lambda episodes: None):
        self.before = before

    def act(self, observations, episodes):
        self.before(episodes)
        return np.concatenate(
            [expert(one.task, row[None]) for one, row in zip(episodes, observations, strict=True)]
        )


def compare(tasks, seeds, steps):
    """The episodes and the table for each size of pool, and the episodes of new local envs."""
    names, pools = NAMES[:tasks], {}
    with farm.local(8, imports=["metaworld"]) as local:

        def kill_once(episodes):
            if not killed and episodes[0].step == 20:
                workers = Connection(parse(local.address)).call("status", 30)["workers"]
                for one in workers:
                    if not killed and one["steps"] and one["state"] == "held":
                        with contextlib.suppress(ProcessLookupError):  # its episode has just ended
                            os.kill(one["pid"], signal.SIGKILL)
                            killed.append(one["pid"])

        for count in (1, 3, 8):
            killed, each = (
                [],
                {name: farm_client.Task(ID, env_name=name, max_episode_steps=steps) for name in names},
            )
            result = farm_client.evaluate(each, Experts(kill_once), range(seeds), local.address, count)
            pools[count] = {"episodes": outcomes(result), "table": str(result), "kills": len(killed)}
    make = partial(gymnasium.make, ID, max_episode_steps=steps)
    here = [
        play_locally(partial(make, env_name=name), partial(expert, name), seed)
        for name in names
        for seed in range(seeds)
    ]
    return {"pools": pools, "local": here, "summary": result.summary()}


def plain_loop(names, seeds):
    """One process, which reuses each task's env."""
    successes = 0
    for name in names:
        seed_like_a_farm(0)
        with gymnasium.make(ID, env_name=name) as env:
            for seed in range(seeds):
                seed_like_a_farm(seed, env)
                (seen, _), ended, success = env.reset(seed=seed), False, False
                while not ended:
                    seen, _, *flags, info = env.step(expert(name, seen[None])[0])
                    ended, success = any(flags), success or bool(info["success"])
                successes += success
    return successes


def race(tasks, seeds, rounds):
    """Each way's episodes a second, in each round."""
    import metaworld.policies  # noqa: F401

    names = NAMES[:tasks]
    with farm.local(imports=["metaworld", "metaworld.policies"]) as local:

        def on_farm(policy):
            each = {name: farm_client.Task(ID, env_name=name) for name in names}
            return sum(
                one.success
                for one in farm_client.evaluate(each, policy, range(seeds), local.address).episodes
            )

        ways = {
            "farm": partial(on_farm, {name: farm_client.Policy(partial(expert, name)) for name in names}),
            "plain": partial(plain_loop, names, seeds),
            "trainer": partial(on_farm, Experts()),
        }
        rates, successes = {way: [] for way in ways}, set()
        for number in range(rounds):
            for way in list(ways)[:: -1 if number % 2 else 1]:
                start = time.perf_counter()
                successes.add(ways[way]())
                rates[way].append(tasks * seeds / (time.perf_counter() - start))
    assert len(successes) == 1, f"the ways differ in their successes: {successes}"
    return rates


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
