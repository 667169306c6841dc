"""One farm serves five simulators that cannot share a Python."""

import shlex

import pytest

import farm_client
import venvs
from guest_direct import CASES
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
