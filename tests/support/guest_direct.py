"""The oracle for runtimes: `python guest_direct.py NAME STEPS` plays a simulator with nothing of ours.

It prints a fingerprint of each result, as JSON, after whatever the simulator prints.
"""

import hashlib
import json
import random
import sys

import numpy as np

SEED = 3
LIFT = {
    "env_name": "Lift", "robots": "Panda", "has_renderer": False, "horizon": 6, "reward_shaping": True,
    "camera_heights": 48, "camera_widths": 48,
}  # fmt: skip
# The id, its arguments, and the action for each step.
CASES = {
    "gym": ("gym:CartPole-v0", {}, lambda step: step // 3 % 2),
    "procgen": ("procgen:procgen-coinrun-v0", {"rand_seed": 1}, lambda step: step % 15),
    "crafter": ("crafter:CrafterReward-v1", {"seed": 1, "area": (24, 24), "length": 9}, lambda at: at % 17),
    "safety": (
        "safety_gymnasium:SafetyPointGoal1Gymnasium-v0", {}, lambda step: np.sin([step, 2.0 * step]).round(2)
    ),
    "robosuite": ("robosuite:make", LIFT, lambda step: np.sin(np.arange(8.0) + step).round(2)),
    "arm": ("guest_sims:Arm", {}, lambda step: np.array([step / 8, -0.5])),
}  # fmt: skip


def fingerprint(value):
    """The types and the bits, all the way down."""
    kind = type(value).__name__.rstrip("_")  # numpy 2 has renamed bool_
    if isinstance(value, dict):
        return [kind, [[key, fingerprint(item)] for key, item in value.items()]]
    if isinstance(value, (list, tuple)):
        return [kind, [fingerprint(item) for item in value]]
    if isinstance(value, (np.ndarray, np.generic)):
        return [kind, value.dtype.str, list(value.shape), hashlib.sha256(value.tobytes()).hexdigest()[:16]]
    return [kind, repr(value)]


def make(name):
    target, kwargs, _ = CASES[name]
    module, own = target.split(":")
    if own.isidentifier():
        return getattr(__import__(module), own)(**kwargs)
    __import__(module)
    return __import__("gymnasium" if name == "safety" else "gym").make(own, **kwargs)


def play(name, steps):
    env = make(name)
    if name == "safety":
        yield env.reset(seed=SEED)[0]
    else:
        if name == "gym":
            env.seed(SEED)
        if name in ("robosuite", "arm"):
            random.seed(SEED)
            np.random.seed(SEED)
        yield env.reset()
    for step in range(steps):
        observation, reward, *ends, info = env.step(CASES[name][2](step))
        info.pop("TimeLimit.truncated", None)
        yield observation, reward, bool(any(ends)), info
        if any(ends):
            yield env.reset()[0] if name == "safety" else env.reset()


if __name__ == "__main__":
    print("\n" + json.dumps([fingerprint(one) for one in play(sys.argv[1], int(sys.argv[2]))]))
