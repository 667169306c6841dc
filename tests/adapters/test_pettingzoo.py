"""The local game is the oracle, and PettingZoo's own tests are the contract."""

import copy
import importlib
import re
from functools import partial

import pytest

import farm_client
from farm_client.support.extras import install_command
from harness import CRASHED, assert_same

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo", "ignore::DeprecationWarning"),
]

TICTACTOE = "pettingzoo.classic.tictactoe_v3"  # has action masks
RPS = "pettingzoo.classic.rps_v2"
ZOMBIES = "pettingzoo.butterfly.knights_archers_zombies_v11"  # agents die one by one
EXAMPLES = "pettingzoo.test.example_envs"
# These make agents and spaces as they go, and draw noise in `observe`. Agents' names are tuples.
GENERATED = {
    "aec": "game_sims",
    "parallel": f"{EXAMPLES}.generated_agents_parallel_cust_agentid_v0",
}


@pytest.fixture(scope="module")
def box(serve_module):
    """It runs no client's code. --reuse only saves starting a process for each game."""
    pytest.importorskip("pettingzoo", "1.28")
    modules = f"{EXAMPLES},game_sims,changing_sims"
    return serve_module("--import", modules, "--reuse", "--workers", 4)


@pytest.fixture
def aec(box):
    return partial(farm_client.pettingzoo.aec_env, address=box.address)


@pytest.fixture
def parallel(box):
    return partial(farm_client.pettingzoo.parallel_env, address=box.address)


def local(name):
    return importlib.import_module(name)


def choose(game, agent, seed, mask=None):
    space = copy.deepcopy(game.action_space(agent))  # the game may draw from its own
    space.seed(seed)
    return space.sample(mask)


def take_turns_alike(ours, theirs, seed, turns=60, before_turn=lambda turn: None):
    for game in (ours, theirs):
        game.reset(seed=seed)
    for turn, agent in enumerate(theirs.agent_iter(turns)):
        before_turn(turn)
        for name in ("agents", "agent_selection", "rewards", "terminations", "truncations", "infos"):
            expected = getattr(theirs, name)
            assert_same(getattr(ours, name), dict(expected) if isinstance(expected, dict) else expected, name)
        observation, _, terminated, truncated, _ = expected = theirs.last()
        assert_same(ours.last(), expected)
        assert ours.observation_space(agent) == theirs.observation_space(agent)
        mask = observation["action_mask"] if isinstance(observation, dict) else None
        action = None if terminated or truncated else choose(theirs, agent, turn, mask)
        ours.step(action)
        theirs.step(action)
    assert ours.agents == theirs.agents


def step_alike(ours, theirs, seed, before_step=lambda step: None):
    assert_same(ours.reset(seed=seed), theirs.reset(seed=seed))
    step = 0
    while theirs.agents and step < 40:
        before_step(step := step + 1)
        for agent in theirs.agents:
            assert ours.action_space(agent) == theirs.action_space(agent)
        actions = {agent: choose(theirs, agent, step + n) for n, agent in enumerate(theirs.agents)}
        assert_same(ours.step(actions), tuple(map(dict, theirs.step(actions))))
        assert_same(ours.agents, theirs.agents)
    assert step > 5


@pytest.mark.parametrize("name", [TICTACTOE, ZOMBIES, GENERATED["aec"]])
def test_a_turn_based_game_equals_the_local_one_and_passes_pettingzoos_tests(aec, name):
    from pettingzoo.test import api_test, seed_test

    with aec(name) as ours:
        theirs = local(name).env()
        for seed in (0, 1):
            take_turns_alike(ours, theirs, seed)
        api_test(ours, num_cycles=20)
    # Other kwargs give fresh games, though the farm reuses: some keep state across a seeded reset.
    seed_test(lambda: aec(name, render_mode=None), num_cycles=10)


@pytest.mark.parametrize("name", [RPS, ZOMBIES, GENERATED["parallel"]])
def test_a_parallel_game_equals_the_local_one_and_passes_pettingzoos_tests(parallel, name):
    from pettingzoo.test import parallel_api_test, parallel_seed_test

    with parallel(name, max_cycles=30) as ours:
        theirs = local(name).parallel_env(max_cycles=30)
        for seed in (0, 1):
            step_alike(ours, theirs, seed)
        parallel_api_test(ours, num_cycles=20)
    parallel_seed_test(lambda: parallel(name, max_cycles=20), num_cycles=10)


def test_a_game_is_named_by_id_module_or_factory_and_converted_to_the_api_asked_for(
    aec, parallel, reusing_box
):
    from pettingzoo.utils import AssertOutOfBoundsWrapper, parallel_to_aec

    module = local(RPS)
    for name in ("classic/rps-v2", "classic/rps_v2", module):
        with parallel(name) as ours:
            step_alike(ours, module.parallel_env(), 0)
    with parallel(module.env, address=reusing_box.address) as ours:
        step_alike(ours, module.parallel_env(), 0)
    with aec(module.parallel_env, address=reusing_box.address, wrappers=[AssertOutOfBoundsWrapper]) as ours:
        take_turns_alike(ours, parallel_to_aec(module.parallel_env()), 0)


def test_wrappers_run_on_the_farm(parallel, reusing_box):
    from pettingzoo.utils.wrappers import MultiEpisodeParallelEnv

    twice = partial(MultiEpisodeParallelEnv, num_episodes=2)
    with parallel(RPS, address=reusing_box.address, wrappers=[twice], max_cycles=4) as ours:
        step_alike(ours, twice(local(RPS).parallel_env(max_cycles=4)), 0)


def test_state_frames_spaces_and_attributes_are_the_games(parallel):
    theirs = local(ZOMBIES).parallel_env(render_mode="rgb_array", max_cycles=7)
    with parallel(ZOMBIES, render_mode="rgb_array") as ours:
        assert (ours.possible_agents, ours.metadata) == (theirs.possible_agents, theirs.metadata)
        assert (str(ours), ours.state_space) == (str(theirs), theirs.state_space)
        assert not hasattr(ours, "nothing")
        ours.max_cycles = 7
        step_alike(ours, theirs, 0)
        assert_same(ours.state(), theirs.state())
        assert_same(ours.render(), theirs.render())
        assert ours.action_spaces["archer_0"] is ours.action_space("archer_0")


@pytest.mark.parametrize("name", [RPS, ZOMBIES])
def test_agents_share_a_space_just_where_they_do_locally_and_keep_it_across_resets(parallel, name):
    def draw(game):
        for number, agent in enumerate(game.possible_agents):
            game.action_space(agent).seed(number)
        game.reset(seed=0)
        return [game.action_space(agent).sample() for agent in game.agents * 10]

    with parallel(name) as ours:
        assert draw(ours) == draw(local(name).parallel_env())


@pytest.mark.parametrize("api", ["parallel", "aec"])
@pytest.mark.parametrize(
    "habit", ["seeds in reset", "rebuilds in reset", "edits in reset", "replaces in step", "edits in step"]
)
def test_spaces_follow_what_the_game_does_to_its_own(aec, parallel, habit, api):
    from pettingzoo.utils import parallel_to_aec

    def look(game):
        return [(space.n, space.sample()) for space in map(game.action_space, "abab")]

    def play(game):
        game.action_space("a").seed(7)
        for _ in range(3):
            game.reset(seed=0)
            yield look(game)
            for action in [0, 0] if api == "aec" else [{"a": 0, "b": 0}]:
                game.step(action)
                yield look(game)

    theirs = local("changing_sims").parallel_env(habit)
    opener, theirs = (aec, parallel_to_aec(theirs)) if api == "aec" else (parallel, theirs)
    with opener("changing_sims", habit=habit) as ours:
        assert list(play(ours)) == list(play(theirs))


def test_an_edit_of_a_games_array_is_refused_rather_than_lost(parallel):
    with parallel("changing_sims") as game, pytest.raises(ValueError, match="read-only"):
        game.board[0] = 5


def test_listed_games_are_served_and_are_no_gymnasium_envs(box, serve):
    box = serve("--env", f"Duel={RPS}:parallel_env", "--env", "classic/tictactoe-v3", "--reuse")
    with farm_client.pettingzoo.parallel_env("Duel", box.address) as ours:
        step_alike(ours, local(RPS).parallel_env(), 0)
    with farm_client.pettingzoo.aec_env("classic/tictactoe-v3", box.address) as ours:
        take_turns_alike(ours, local(TICTACTOE).env(), 0)
    with farm_client.make("Duel", box.address) as env, pytest.raises(farm_client.UnknownEnv, match="aec_env"):
        env.reset()


def test_what_cannot_be_served_is_named(aec, parallel):
    with pytest.raises(farm_client.UnknownEnv, match="Did you mean classic/tictactoe-v3"):
        aec("classic/tictacto-v3")
    with pytest.raises(farm_client.UnknownEnv, match="has no parallel form"):
        parallel("classic/tictactoe-v3")
    with pytest.raises(farm_client.NotAllowed, match=r"to import json\.tool"):
        aec("json.tool")
    with pytest.raises(farm_client.NotAllowed, match="a game's wrapper"):
        aec(RPS, wrappers=[lambda game: game])


def test_a_game_is_replayed_after_a_crash(box, aec, parallel):
    with aec(TICTACTOE, on_crash="replay") as ours:
        take_turns_alike(
            ours, local(TICTACTOE).env(), 0, before_turn=lambda n: n == 3 and box.kill_worker(ours)
        )
    with parallel(RPS, on_crash="replay") as ours:
        step_alike(ours, local(RPS).parallel_env(), 0, before_step=lambda n: n == 3 and box.kill_worker(ours))


def test_a_crash_truncates_every_agent_of_a_parallel_game(box, parallel):
    with parallel(RPS, on_crash="truncate") as game:
        game.reset(seed=0)
        actions = {"player_0": 0, "player_1": 1}
        last = game.step(actions)[0]
        box.kill_worker(game)
        each = partial(dict.fromkeys, actions)
        assert_same(game.step(actions), (last, each(0.0), each(False), each(True), each(CRASHED)))
        assert game.agents == []
        step_alike(game, local(RPS).parallel_env(), 0)


@pytest.mark.parametrize("noticed_in", ["last", "step"])
def test_a_crash_gives_every_agent_of_a_turn_based_game_its_last_turn(box, aec, noticed_in):
    with aec(TICTACTOE, on_crash="truncate") as game:
        take_turns_alike(game, local(TICTACTOE).env(), 0, turns=2)
        box.kill_worker(game)
        if noticed_in == "step":
            game.step(0)
        ends = {}
        for agent in game.agent_iter(5):
            observation, *ends[agent] = game.last()
            assert observation in game.observation_space(agent)
            game.step(None)
        assert ends == {agent: [0, False, True, CRASHED] for agent in game.possible_agents}
        take_turns_alike(game, local(TICTACTOE).env(), 0)


def test_a_farm_without_pettingzoo_names_the_extra(aec, serve, tmp_path):
    (tmp_path / "box0").mkdir()
    (tmp_path / "box0" / "without.py").write_text("import sys\nsys.modules['pettingzoo'] = None\n")
    with pytest.raises(farm_client.UnknownEnv, match=re.escape(f"`{install_command('pettingzoo')}` there")):
        aec(RPS, address=serve("--import", "without").address)
