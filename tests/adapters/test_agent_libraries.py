"""GEM, OpenEnv and TextArena on a farm, against the real packages run here.

None of this reaches the network: the games that download words or data sets are left out.
"""

import asyncio
import os
import re

import pytest
from click.testing import CliRunner

import farm_client
from farm.cli import main
from harness import ROOT, assert_same

pytestmark = pytest.mark.slow

# OpenEnv imports these three where they are installed.
QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_OFFLINE": "1", "FASTMCP_CHECK_FOR_UPDATES": "off"}
os.environ.update(QUIET)

GAMES = ["GuessTheNumber-v0-random", "Game2048-v0-easy", "Sokoban-v0-easy", "Sudoku-v0-easy"]


@pytest.fixture(scope="module")
def gem_box(serve_module):
    return serve_module("--import", "gem", "--reuse", "--workers", 1)


@pytest.fixture(scope="module")
def openenv_box(serve_module):
    return serve_module("--allow-code", "--reuse", "--workers", 1)


@pytest.fixture
def sims():
    import openenv_sims

    return openenv_sims


def play_gem(remote, local, before_step=lambda episode, step: None):
    """The sampler draws from the generator that the game uses, so both sides call it."""
    # Two local Sokobans differ without a seed, since it then takes one from the system.
    for episode, seed in enumerate((7, 8, 9) if "Sokoban" in local.env_id else (7, None, None)):
        assert_same(remote.reset(seed=seed), local.reset(seed))
        for step in range(6):
            before_step(episode, step)
            if "Sudoku" in local.env_id:  # it has no sampler
                action = f"\\boxed{{{step % 4 + 1} {episode + 1} 2}}"
            else:
                action = local.sample_random_action()
                assert remote.call("sample_random_action") == action
            assert_same(remote.step(action), expected := local.step(action))
            if expected[2] or expected[3]:
                break


@pytest.mark.parametrize("game", GAMES)
def test_a_gem_game_plays_as_it_does_here(gem_box, game):
    import gem

    with farm_client.make(f"gem:game:{game}", gem_box.address) as env:
        play_gem(env, gem.make(f"game:{game}"))


def test_a_listed_gem_game_takes_arguments_and_is_replayed_in_an_unseeded_episode(serve):
    import gem

    box, kills = serve("--env", "gem:game:Game2048-v0-easy", "--workers", 1), []
    with farm_client.make(address=box.address, on_crash="replay", max_turns=5) as env:

        def kill(episode, step):
            if (episode, step) == (1, 3):
                kills.append(box.kill_worker(env))

        play_gem(env, gem.make("game:Game2048-v0-easy", max_turns=5), kill)
    assert len(kills) == len(box.status()["crashes"]) == 1


def test_farm_check_passes_on_a_gem_game(gem_box):
    result = CliRunner().invoke(main, ["check", "gem:game:Game2048-v0-easy", gem_box.address, "--steps", "9"])
    assert result.exit_code == 0 and "the same after a replay" in result.output, result.output
    result = CliRunner().invoke(main, ["check", "gem:game:Sudoku-v0-easy", gem_box.address])
    assert result.exit_code == 1 and "no action_space to draw actions from" in result.output


def test_gem_needs_the_operators_word_and_a_slip_in_an_id_gets_a_suggestion(serve, gem_box):
    with pytest.raises(farm_client.NotAllowed, match="to import gem"):
        farm_client.make("gem:game:Sudoku-v0-easy", serve().address)
    with pytest.raises(farm_client.UnknownEnv, match="Did you mean gem:game:Sudoku-v0-easy"):
        farm_client.make("gem:game:Sudoko-v0-easy", gem_box.address)


def as_openenv_sends(observation):
    """What OpenEnv's own server would send, as a Gymnasium step."""
    from openenv.core.env_server import serialize_observation

    sent = serialize_observation(observation)
    return sent["observation"], sent["reward"] or 0.0, sent["done"], False, sent.get("metadata", {})


def play_auction(remote, sims, before_step=lambda episode, step: None):
    local = sims.Auction()
    for episode, (seed, options) in enumerate([(4, None), (None, {"floor": 10.0})]):
        observation, *_, info = as_openenv_sends(local.reset(seed=seed, **options or {}))
        assert_same(remote.reset(seed=seed, options=options), (observation, info))
        for step, bid in enumerate(
            [sims.Bid(amount=0), sims.Bid(amount=3, style="bold"), sims.Bid(amount=5)]
        ):
            before_step(episode, step)
            assert_same(remote.step(bid if episode else bid.model_dump()), as_openenv_sends(local.step(bid)))


@pytest.mark.parametrize("name", ["Auction", "AsyncAuction", "named_by_operator"])
def test_an_openenv_env_gives_what_its_own_server_would(openenv_box, sims, name):
    with farm_client.make(getattr(sims, name), openenv_box.address) as env:
        play_auction(env, sims)


def test_a_listed_openenv_class_is_replayed_after_a_crash(serve, sims):
    box = serve("--env", "Auction=openenv_sims:AsyncAuction", "--workers", 1)
    with farm_client.make("Auction", box.address, on_crash="replay") as env:
        play_auction(env, sims, lambda *when: when == (1, 1) and box.kill_worker(env))
    assert len(box.status()["crashes"]) == 1


def test_a_bad_action_names_its_field_and_does_not_count_in_the_state(openenv_box, sims):
    with farm_client.make(sims.Auction, openenv_box.address, rounds=1) as env:
        env.reset(seed=0, options={"episode_id": "first"})
        with pytest.raises(ValueError, match="not a valid Bid: `amount`: Input should be greater"):
            env.step({"amount": -1})
        assert env.step({"amount": 1})[2]
        assert env.get_wrapper_attr("state") == {"episode_id": "first", "step_count": 1}


def test_an_openenv_env_that_names_no_action_class_or_takes_no_seed_is_reported(openenv_box, sims):
    with (
        farm_client.make(sims.Seedless, openenv_box.address) as env,
        pytest.warns(match="seed has no effect"),
    ):
        env.reset(seed=1)
    with pytest.raises(TypeError, match="farm_action_class = MyAction"):
        farm_client.make(sims.Unnamed, openenv_box.address)


def test_the_tools_of_an_mcp_env_are_called_in_one_session_that_outlives_a_crash(openenv_box, sims):
    from openenv.core.env_server import CallToolAction, ListToolsAction

    actions = [ListToolsAction(), *[CallToolAction(tool_name="add", arguments={"amount": 2})] * 2]

    async def play(local):
        async with local.mcp_session():
            return [as_openenv_sends(await local.step_async(action)) for action in actions]

    with farm_client.make(sims.Calculator, openenv_box.address, on_crash="replay") as env:
        env.reset()
        steps = [env.step(action) for action in actions[:2]]
        openenv_box.kill_worker(env)
        steps.append(env.step(actions[2]))
    assert_same(steps, asyncio.run(play(sims.Calculator())))
    assert steps[-1][0]["result"]["data"] == 4


def test_the_guides_textarena_adapter_plays_as_textarena_does_across_a_crash(serve, tmp_path):
    import textarena

    guide = (ROOT / "docs/guide/agents.md").read_text()
    (tmp_path / "arena.py").write_text(re.search(r"```py\n(# arena.py\n.*?)```", guide, re.DOTALL)[1])
    box = serve("--env", "Arena=arena:Arena", "--workers", 1, environment={"PYTHONPATH": str(tmp_path)})
    with farm_client.make("Arena", box.address, on_crash="replay", game="GuessTheNumber-v0") as env:
        for seed in (1, 2):
            local = textarena.make("GuessTheNumber-v0")
            local.reset(num_players=1, seed=seed)
            assert env.reset(seed=seed)[0] == local.get_observation()[1]
            for guess in (local.game_number % 20 + 1, local.game_number):
                if (seed, guess) == (2, local.game_number):
                    box.kill_worker(env)
                text, reward, terminated, *_ = env.step(f"[{guess}]")
                assert (terminated, text) == (local.step(f"[{guess}]")[0], local.get_observation()[1])
            assert terminated and reward == local.close()[0][0] == 1
