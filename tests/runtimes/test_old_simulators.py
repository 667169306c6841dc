"""One farm serves five simulators that cannot share a Python."""

import shlex

import numpy as np
import pytest

import farm_client
import venvs
from guest_direct import CASES, SEED, fingerprint
from runtime_tools import direct, played

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]  # the first installs them
VENVS = {"py37": venvs.GYM, "games": venvs.GAMES, "safety": venvs.SAFETY, "robo": venvs.ROBOSUITE}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*procgen.*the seed has no effect")
def test_each_equals_its_direct_run_also_through_a_kill(serve, subtests):
    """One test, so that one farm serves them all however the tests are shared out."""
    # The tests' own variable would make robosuite's controllers compute other bits than its users get.
    commands = {name: ["env", "-u", "NUMBA_DISABLE_JIT", *venv.words()] for name, venv in VENVS.items()}
    box = serve(
        *(f"--runtime={name}={shlex.join(words)}" for name, words in commands.items()), "--allow-code"
    )
    runtimes = box.status()["runtimes"]
    assert [one["python"].rpartition(".")[0] for one in runtimes.values()] == ["3.7", "3.8", "3.10", "3.8"]
    assert runtimes["py37"]["packages"]["gym"] == "0.17.3"
    assert runtimes["safety"]["packages"]["gymnasium"] == "0.28.1"

    results_of = {}
    for name, runtime, steps in (
        ("gym", "py37", 100),
        ("procgen", "games", 60),
        ("crafter", "games", 20),
        ("safety", "safety", 60),
        ("robosuite", "robo", 9),
    ):
        target, kwargs, _ = CASES[name]
        with (
            subtests.test(name),
            farm_client.make(f"{target}@{runtime}", box.address, env_kwargs=kwargs, on_crash="replay") as env,
        ):
            first = box.pid_of(env)
            results = played(env, name, steps, lambda at, late=steps - 2: at == late and box.kill_worker(env))
            assert box.pid_of(env) != first
            assert results == direct(commands[runtime], name, steps)
            assert name != "robosuite" or "agentview_image" in dict(results[0][1])
            results_of[name] = results

    with (
        subtests.test("a step with a cost"),
        farm_client.make("safety_gymnasium:SafetyPointGoal1-v0@safety", box.address) as env,
    ):
        assert played(env, "safety", 60) == results_of["safety"]

    target, kwargs, _ = CASES["robosuite"]
    with (
        subtests.test("robosuite's arrays in a rollout"),
        farm_client.make_vec(f"{target}@robo", 1, box.address, env_kwargs=kwargs) as envs,
    ):
        envs.reset(seed=SEED)
        seen = envs.rollout(
            farm_client.Policy(lambda _: np.sin(np.arange(8.0))[None].round(2)), 2
        ).observations
        assert seen["agentview_image"].shape == (2, 1, 48, 48, 3)
        assert [[key, fingerprint(one[1, 0])] for key, one in seen.items()] == results_of["robosuite"][1][1][
            0
        ][1]
