"""An env in a runtime, and the same env run directly in that Python."""

import json
import subprocess

import guest_direct
from guest_direct import CASES, SEED, fingerprint


def direct(command, name, steps):
    words = [*command, guest_direct.__file__, name, str(steps)]
    result = subprocess.run(words, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def played(env, name, steps, before_step=lambda step: None):
    results = [env.reset(seed=SEED)[0]]
    for step in range(steps):
        before_step(step)
        observation, reward, terminated, truncated, info = env.step(CASES[name][2](step))
        results.append((observation, reward, terminated or truncated, info))
        if terminated or truncated:
            results.append(env.reset()[0])
    return [fingerprint(one) for one in results]
