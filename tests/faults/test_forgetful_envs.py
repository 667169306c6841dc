"""Every env that a worker takes to keep nothing across episodes really keeps nothing.

A *veteran* plays some episodes. Before each reset a *newcomer*, which has seen none of that, gets the
veteran's checkpoint, and from there the two must give the same bits.
"""

from functools import partial

import ale_py
import gymnasium
import minigrid
import numpy as np
import pytest
from gymnasium import wrappers
from minigrid import wrappers as grid

from farm.worker.envs import checkpoint, known_envs
from farm.worker.envs.space_watch import SpaceWatch
from farm.worker.monitor import Monitor
from farm_client.protocol.values import dumps, loads
from harness import assert_same

gymnasium.register_envs(ale_py)
gymnasium.register_envs(minigrid)
pytestmark = pytest.mark.filterwarnings("ignore")
slow = pytest.mark.slow

PARTS = 24
IDS = sorted(known_envs.forgetful_ids())
GRID = "MiniGrid-Dynamic-Obstacles-5x5-v0"
# Each wrapper, with the env and the arguments to try it on.
WRAPPED = [
    ("CartPole-v1", {"render_mode": "rgb_array"}, partial(wrappers.AddRenderObservation, render_only=False)),
    ("ALE/Breakout-v5", {"frameskip": 1}, partial(wrappers.AtariPreprocessing, terminal_on_life_loss=True)),
    ("PongNoFrameskip-v4", {}, wrappers.AtariPreprocessing),
    ("Pendulum-v1", {}, wrappers.ClipAction),
    ("Pendulum-v1", {}, partial(wrappers.ClipReward, min_reward=-1.0)),
    ("Pendulum-v1", {}, partial(wrappers.DelayObservation, delay=3)),
    ("Pendulum-v1", {}, partial(wrappers.DtypeObservation, dtype=np.float64)),
    (GRID, {}, partial(wrappers.FilterObservation, filter_keys=["image"])),
    ("Blackjack-v1", {}, wrappers.FlattenObservation),
    ("Pendulum-v1", {}, partial(wrappers.FrameStackObservation, stack_size=3)),
    ("Pendulum-v1", {}, partial(wrappers.FrameStackObservation, stack_size=3, padding_type="zero")),
    ("ALE/Pong-v5", {}, wrappers.GrayscaleObservation),
    ("CartPole-v1", {}, wrappers.RecordEpisodeStatistics),
    ("Pendulum-v1", {}, partial(wrappers.RescaleAction, min_action=0.0, max_action=1.0)),
    ("Pendulum-v1", {}, partial(wrappers.RescaleObservation, min_obs=0.0, max_obs=1.0)),
    ("Pendulum-v1", {}, partial(wrappers.ReshapeObservation, shape=(3, 1))),
    ("ALE/Pong-v5", {}, partial(wrappers.ResizeObservation, shape=(32, 32))),
    ("Pendulum-v1", {}, partial(wrappers.StickyAction, repeat_action_probability=0.8)),
    (
        "Pendulum-v1",
        {},
        partial(wrappers.StickyAction, repeat_action_probability=0.8, repeat_action_duration=7),
    ),
    ("Pendulum-v1", {}, wrappers.TimeAwareObservation),
    ("CartPole-v1", {}, Monitor),
    (GRID, {}, grid.FlatObsWrapper),
    (GRID, {}, grid.FullyObsWrapper),
    (GRID, {}, grid.ImgObsWrapper),
    (GRID, {}, grid.OneHotPartialObsWrapper),
    (GRID, {}, grid.RGBImgObsWrapper),
    (GRID, {}, grid.RGBImgPartialObsWrapper),
    (GRID, {}, partial(grid.ViewSizeWrapper, agent_view_size=5)),
]
READER_ARGUMENTS = {"action_mask": (0,), "get_body_com": ("world",)}


def without_clock(step):
    step[-1].get("episode", {}).pop("t", None)
    return step


def read_all(env):
    """Calls each method that is said to change nothing. Returns the names of those that the env has."""
    found = set()
    for name in known_envs.READERS:
        if name == "render" and (not env.render_mode or hasattr(env.unwrapped, "mujoco_renderer")):
            continue  # MuJoCo needs OpenGL
        try:
            method = checkpoint.get_attribute(env, name)
        except AttributeError:
            continue
        method(*READER_ARGUMENTS.get(name, ()))
        found.add(name)
    return found


def compare(make, episodes, steps):
    with make() as veteran:
        veteran.unwrapped.np_random = np.random.default_rng(0)  # a seed in `reset` would load a ROM again
        veteran.action_space.seed(0)
        actions, watch = veteran.action_space.sample, SpaceWatch(veteran)
        veteran.reset()
        for _ in range(steps):
            if any(veteran.step(actions())[2:4]):
                break
        for _ in range(episodes):
            with make() as newcomer:
                checkpoint.restore(newcomer, loads(dumps(checkpoint.take(veteran, (), with_globals=False))))
                assert_same(newcomer.reset(), veteran.reset(), "reset")
                read_all(veteran)
                for number in range(steps):
                    expected = without_clock(veteran.step(action := actions()))
                    assert_same(without_clock(newcomer.step(action)), expected, f"step {number}")
                    if expected[2] or expected[3]:
                        break
        assert watch.changes() == {}  # so a worker need not look at every step
        return known_envs.is_forgetful(veteran)


@slow
@pytest.mark.parametrize("part", range(PARTS))
def test_each_listed_id_keeps_nothing_with_the_listed_arguments(part):
    wrong = {}
    for name in IDS[part::PARTS]:
        atari = "ale_py" in gymnasium.spec(name).entry_point  # these take a tenth of a second to build
        variants = [known_envs.forgetful_arguments(name) | {"max_episode_steps": 25}, {}]
        for kwargs in variants[:1] if "NoFrameskip" in name else variants:
            try:
                assert compare(partial(gymnasium.make, name, **kwargs), *((1, 30) if atari else (3, 40)))
            except AssertionError as error:
                wrong[name, repr(kwargs)] = str(error)[:200]
    assert wrong == {}


@slow
@pytest.mark.parametrize(("name", "kwargs", "wrapper"), WRAPPED)
def test_each_listed_wrapper_keeps_nothing(name, kwargs, wrapper):
    assert compare(lambda: wrapper(gymnasium.make(name, **kwargs)), 3, 40)


@slow
def test_the_sweep_covers_every_listed_wrapper_and_method():
    tried = {getattr(wrapper, "func", wrapper).__name__ for *_, wrapper in WRAPPED}
    assert tried | {"OrderEnforcing", "PassiveEnvChecker", "TimeLimit"} == known_envs.FORGETFUL_WRAPPERS
    read = set()
    for name in ("Taxi-v4", "Hopper-v5", "ALE/Pong-v5", GRID):
        with Monitor(gymnasium.make(name, render_mode="rgb_array")) as env:
            env.reset()
            read |= read_all(env)
    assert read == known_envs.READERS


@slow
def test_the_sweep_catches_an_env_that_does_keep_something():
    with pytest.raises(AssertionError):
        compare(partial(gymnasium.make, "BipedalWalker-v3"), 3, 40)


def test_an_env_is_cleared_only_with_its_id_and_the_listed_arguments_and_wrappers():
    make = partial(gymnasium.make, "FrozenLake-v1")
    assert known_envs.is_forgetful(make(max_episode_steps=5, render_mode="rgb_array", map_name="4x4"))
    others = [make(desc=np.array([list("SG")])), wrappers.NormalizeReward(make()), type(make().unwrapped)()]
    assert not any(map(known_envs.is_forgetful, others))
