"""The fragments under the README's "What a farm adds" run as printed, given the names that they use."""

import ast
import asyncio
import contextlib
import re

import gymnasium
import numpy as np
import pytest

import farm_client
import venvs
from harness import ROOT, assert_same, play_alike, sync, wait_until

SECTION = (ROOT / "README.md").read_text().partition("\n## What a farm adds\n")[2].partition("\n## ")[0]
FRAGMENTS = re.findall(r"^```py\n(.*?)^```", SECTION, re.DOTALL | re.MULTILINE)
# Each test finds its fragment by one of these.
REPLAY, POLICY, SNAPSHOT, OWN_CODE, AGENTS = WORDS = "on_crash", "Policy", "snapshot", "py_modules", "aio"
WORDS += (RUNTIME := "@safety",)
TABLE = "evaluate"
WORDS += (TABLE,)

MINE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Mine(CartPoleEnv):
    def reset(self, **kwargs):
        print("reset by my own code")
        return super().reset(**kwargs)

gymnasium.register("Mine-v0", Mine)
"""


def run(word, **names):
    """Returns the fragment's names. One that awaits gives a coroutine, as `names["awaitable"]`."""
    (fragment,) = [one for one in FRAGMENTS if word in one]
    names["farm_client"] = farm_client
    names["awaitable"] = eval(compile(fragment, "README.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    return names


def test_every_fragment_has_a_test():
    assert sorted([word for word in WORDS if word in one] for one in FRAGMENTS) == sorted([w] for w in WORDS)


@pytest.mark.slow
def test_training_outlives_its_simulator(serve):
    box = serve("--workers", 2)
    with contextlib.closing(run(REPLAY, url=box.address)["envs"]) as envs:
        local = sync("HalfCheetah-v5", 16)
        play_alike(envs, local, 10, before_step=lambda step: step == 5 and box.kill_worker(wait=True))


@pytest.mark.slow
def test_a_policy_runs_next_to_the_envs(make_vec):
    torch = pytest.importorskip("torch")

    class Agent(torch.nn.Linear):
        def forward(self, observations):
            mean = super().forward(observations)
            return mean, torch.zeros_like(mean)

    envs = make_vec("Pendulum-v1", 2)
    observations, _ = envs.reset(seed=0)
    rollout = run(POLICY, agent=Agent(3, 1), observations=observations, envs=envs)["rollout"]
    assert_same(rollout.observations[0], observations)
    assert rollout.actions.shape == (128, 2, 1)
    assert rollout.rewards.shape == rollout.extras["log_prob"].shape == (128, 2)


def test_snapshots_and_copies_go_on_from_mid_episode(address):
    local, action = gymnasium.make("Pendulum-v1"), np.float32([1])
    with farm_client.make("Pendulum-v1", address) as env, contextlib.ExitStack() as stack:
        play_alike(env, local, 3)
        twins = [stack.enter_context(twin) for twin in run(SNAPSHOT, env=env, action=action)["twins"]]
        assert_same([one.step(action) for one in (env, *twins)], [local.step(action)] * 5)


@pytest.mark.slow
def test_own_code_travels_and_its_prints_come_back(address, tmp_path, monkeypatch, capfd):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "__init__.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    with run(OWN_CODE, url=address)["env"] as env:
        play_alike(env, gymnasium.make("CartPole-v1"), 3)
        wait_until(lambda: "reset by my own code" in "".join(capfd.readouterr()))


@pytest.mark.slow
def test_an_agents_episode_forks_on_an_event_loop(serve):
    gem = pytest.importorskip("gem")
    url = serve("--import", "gem", "--workers", 9).address

    async def play():
        names = run(AGENTS, url=url)
        await names["awaitable"]
        async with contextlib.AsyncExitStack() as stack:
            group = [await stack.enter_async_context(env) for env in names["group"]]
            return names["prompt"], [(await env.step("no move"))[:4] for env in group]

    prompt, outcomes = asyncio.run(play())
    local = gem.make("game:Sudoku-v0-easy")
    assert prompt == local.reset(seed=0)[0]
    assert outcomes == [local.step("no move")[:4]] * 8


@pytest.mark.slow
@pytest.mark.timeout(1200)  # it may have to install the simulator
def test_a_simulator_runs_in_its_own_python(serve):
    (command,) = re.findall(r"^farm serve (--runtime .*)", SECTION, re.MULTILINE)
    box = serve(*command.replace("/venvs/safety/bin/python", venvs.SAFETY.python()).split(), "--workers", 16)
    with contextlib.closing(run(RUNTIME, url=box.address)["envs"]) as envs:
        envs.reset(seed=0)
        observations, *_, infos = envs.step(envs.action_space.sample())
        assert observations.shape == (16, 60) and infos["cost"].shape == (16,)


@pytest.mark.slow
def test_an_evaluation_ends_with_a_table(address, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(TABLE, agent=lambda seen: np.zeros(len(seen), int), seeds=[0], url=address)
    assert re.search(r"\ncar +1 .* -150", capsys.readouterr().out)
    assert len([*tmp_path.glob("videos/*.mp4")]) == 2 and (tmp_path / "episodes.jsonl").exists()
