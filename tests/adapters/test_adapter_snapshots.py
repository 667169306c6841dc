"""The adapters keep a part of an episode at the client, and a copy must have that too."""

import copy
import importlib
import pickle
import zipfile

import numpy as np
import pytest

import farm_client
import forking_sims
from harness import TOKEN, assert_same

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning:pettingzoo", "ignore::DeprecationWarning"),
]


def assert_copies_go_on_alike(env, make_local, play, address):
    """`play(env, seed)` gives what it saw. With seed 0 it resets, and stops in mid-episode."""

    def future(seed):
        play(local := make_local(), 0)
        return play(local, seed)

    first, second = future(1), future(2)
    play(env, 0)
    snapshot = pickle.loads(pickle.dumps(env.snapshot()))
    copies = [*env.fork(1), copy.deepcopy(env), farm_client.resume(snapshot, address)]
    assert_same(play(env, 1), first)
    for twin in copies:
        assert type(twin) is type(env)
        assert_same(play(twin, 2), second)
        twin.close()
    for seed, expected in [(2, second), (1, first)]:
        env.restore(snapshot)
        assert_same(play(env, seed), expected)


def play_vec_env(envs, seed):
    random, seen = np.random.default_rng(seed), [] if seed else [envs.reset()]
    for _ in range(40):
        seen.append(copy.deepcopy((envs.reset_infos, *envs.step(random.integers(2, size=envs.num_envs)))))
        for info in seen[-1][-1]:
            info.get("episode", {}).pop("t", None)
        seen[-1][-1][:] = [dict(sorted(info.items())) for info in seen[-1][-1]]
    if seed:
        seen.append(envs.reset())
    else:
        envs.seed(5)  # which waits at the client for the next reset
    return seen


def test_a_vec_env_is_copied_with_its_monitors_and_pending_seeds(address):
    make_local = pytest.importorskip("stable_baselines3.common.env_util").make_vec_env
    with farm_client.sb3.make_vec_env("CartPole-v1", 3, address, seed=0, envs_per_worker=2) as envs:
        assert_copies_go_on_alike(envs, lambda: make_local("CartPole-v1", 3, seed=0), play_vec_env, address)


def test_ppo_that_was_saved_with_a_snapshot_ends_with_the_weights_of_an_unbroken_local_run(address, tmp_path):
    sb3, torch = pytest.importorskip("stable_baselines3"), pytest.importorskip("torch")
    make_local = importlib.import_module("stable_baselines3.common.env_util").make_vec_env
    options = {"n_steps": 32, "batch_size": 64, "n_epochs": 2, "seed": 0}
    unbroken = sb3.PPO("MlpPolicy", make_local("Hopper-v5", 2), **options).learn(256)

    with farm_client.sb3.make_vec_env("Hopper-v5", 2, address) as envs:
        model = sb3.PPO("MlpPolicy", envs, **options).learn(128)
        model.snapshot = envs.snapshot(keep=60)
        model.generators = torch.get_rng_state(), np.random.get_state()
        model.save(path := tmp_path / "ppo.zip")
    assert TOKEN.encode() not in zipfile.ZipFile(path).read("data")

    with sb3.PPO.load(path).snapshot as snapshot, farm_client.resume(snapshot, address) as envs:
        model = sb3.PPO.load(path, envs, force_reset=False)
        torch.set_rng_state(model.generators[0])
        np.random.set_state(model.generators[1])
        model.learn(128, reset_num_timesteps=False)
    assert_same(model.policy.parameters_to_vector(), unbroken.policy.parameters_to_vector())


def play_parallel(game, seed):
    random, seen = np.random.default_rng(seed), [] if seed else [game.reset(seed=3)]
    for _ in range(400 if seed else 20):
        if not game.agents:
            break
        actions = {agent: int(random.integers(game.action_space(agent).n)) for agent in game.agents}
        seen.append(copy.deepcopy((list(game.agents), *map(dict, game.step(actions)))))
    assert bool(game.agents) != bool(seed)
    return seen


def play_in_turns(game, seed):
    if not seed:
        game.reset(seed=3)
    random, seen = np.random.default_rng(seed), []
    for agent in game.agent_iter(200 if seed else 3):
        observation, _, terminated, truncated, _ = last = game.last()
        seen.append(copy.deepcopy((agent, last, game.rewards, list(game.agents))))
        legal = np.flatnonzero(observation["action_mask"]) if isinstance(observation, dict) else range(3)
        game.step(None if terminated or truncated else int(random.choice(legal)))
    assert bool(game.agents) != bool(seed)
    return seen


def test_a_parallel_game_is_copied_in_mid_episode(address):
    zombies = pytest.importorskip("pettingzoo.butterfly.knights_archers_zombies_v11")  # agents die one by one
    with farm_client.pettingzoo.parallel_env(zombies, address, max_cycles=200) as game:
        assert_copies_go_on_alike(game, lambda: zombies.parallel_env(max_cycles=200), play_parallel, address)


@pytest.mark.parametrize("name", ["tictactoe_v3", "rps_v2"])  # the second has rewards waiting in mid-episode
def test_a_turn_based_game_is_copied_in_mid_episode(address, name):
    module = pytest.importorskip(f"pettingzoo.classic.{name}")
    with farm_client.pettingzoo.aec_env(module, address) as game:
        assert_copies_go_on_alike(game, module.env, play_in_turns, address)


def test_a_games_own_restore_is_still_the_one_that_is_reached(address):
    pytest.importorskip("pettingzoo.classic.rps_v2")
    play_in_turns(local := forking_sims.rps_with_its_own_restore(), 0)
    expected = play_in_turns(local, 1)
    with farm_client.pettingzoo.aec_env(forking_sims.rps_with_its_own_restore, address) as game:
        play_in_turns(game, 0)
        snapshot = game.snapshot()
        with copy.deepcopy(game) as twin:
            assert game.restore("board") == twin.restore("board") == "the game's own board"
            assert_same(play_in_turns(twin, 1), expected)
        play_in_turns(game, 2)
        type(game).restore(game, snapshot)
        assert_same(play_in_turns(game, 1), expected)
