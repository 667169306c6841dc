import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from harness import ROOT, clean_environment

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(tmp_path):
    def run(name, *arguments):
        command = [sys.executable, str(EXAMPLES / name), *map(str, arguments)]
        done = subprocess.run(command, env=clean_environment(), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_ppo_example_trains_and_evaluates(run):
    pytest.importorskip("stable_baselines3")
    output = run("sb3_ppo.py", "--steps", 2000)
    assert "ep_rew_mean" in output
    assert float(re.search(r"Return over 8 episodes: ([\d.]+)", output)[1]) >= 8


def test_the_atari_example_gets_stacked_small_frames(run):
    assert "uint8 (2, 4, 84, 84)" in run("atari.py", "--envs", 2, "--steps", 10)


@pytest.mark.parametrize("arguments", [("sb3_ppo.py", "--steps", 1), ("atari.py", "--envs", 1, "--steps", 1)])
def test_an_example_runs_on_the_farm_that_it_is_given(run, serve, arguments):
    if arguments[0] == "sb3_ppo.py":
        pytest.importorskip("stable_baselines3")
    box = serve()
    run(*arguments, box.address)
    assert "acquired" in box.log


def test_the_leaky_simulator_is_reused_for_50_episodes_and_then_replaced(run):
    episodes = re.findall(r"process (\d+), leaked (\d+) kB", run("leaky_simulator.py", "--episodes", 52))
    assert list(Counter(pid for pid, _ in episodes).values()) == [50, 2]
    assert [int(leaked) for _, leaked in episodes[48:]] == [24_500, 25_000, 500, 1000]


def test_the_leaky_simulator_is_served_by_the_command_that_it_shows(run, serve):
    flags = re.search(r"farm serve (.*)", (EXAMPLES / "leaky_simulator.py").read_text())[1].split()
    box = serve(*flags, environment={"PYTHONPATH": f"{EXAMPLES}:{ROOT}"})
    assert "episode 1: return" in run("leaky_simulator.py", box.address, "--episodes", 2)


def test_the_stock_proxy_example_balances_the_pole_with_or_without_an_address(run, address):
    output = run("stock_pyro5.py", "--episodes", 1)
    assert output == run("stock_pyro5.py", address, "--episodes", 1)
    assert int(re.fullmatch(r"episode 0: return (\d+)\n", output)[1]) > 100


def test_the_planner_lands_an_env_that_deepcopy_breaks(run):
    output = run("planner.py")
    assert "local env is broken" in output and "farm's env is the same" in output
    best_at_random = int(re.search(r"(-?\d+) at best", output)[1])
    assert int(re.search(r"The planner: (-?\d+)", output)[1]) > max(200, best_at_random + 200)


def test_the_evaluation_example_ends_with_a_table_and_a_video(run):
    output = run("evaluate_tasks.py", "--seeds", 1)
    assert re.search(r"\ntilted pole +1 ", output)
    assert Path(output.splitlines()[-1].partition(": ")[2]).stat().st_size > 1000
