"""`evaluate` on the user's own vector env."""

import math
import subprocess
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics, RecordVideo

import farm_client
from evaluation_sims import Careless, EpisodicLife, Fixed, Listed, zeros
from farm_client import Policy, evaluate
from harness import assert_same, wait_until

slow = pytest.mark.slow
BREAKOUT = "ale_py:ALE/Breakout-v5"
both = pytest.mark.parametrize(
    "placed", [lambda policy: policy, Policy], ids=["at the trainer", "on the farm"]
)


def swing(observations):
    return np.tanh(observations[:, 2:]).astype(np.float32)


@both
def test_each_env_plays_its_share_of_the_seeds_however_quick_it_is(make_vec, placed):
    envs = make_vec([partial(Fixed, 1, 3), partial(Fixed, 0, 30)], envs_per_worker=1)
    result = evaluate(envs, placed(zeros), range(0, 20, 2))
    assert result.returns.tolist() == [1, 0] * 5 and result.lengths.tolist() == [3, 30] * 5
    assert [(row["episodes"], row["mean_return"]) for row in result.summary()] == [(5, 1), (5, 0)]


def test_a_vector_that_has_lost_its_history_to_an_evaluation_says_so(make_vec):
    envs = make_vec([partial(Fixed, 1, 3)], on_crash="replay")
    envs.reset(seed=0)
    evaluate(envs, zeros, range(2))
    with pytest.raises(farm_client.CannotSnapshot, match="`evaluate` restores"):
        envs.snapshot(portable=True)


@both
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_each_episode_has_one_reset(make_vec, placed, mode):
    envs = make_vec(partial(Listed, total=mode.value), 2, autoreset_mode=mode, envs_per_worker=2)
    first = envs.get_attr("start")[0] + 1
    assert (evaluate(envs, placed(zeros), range(6)).returns - first).tolist() == [0, 0, 1, 1, 2, 2]


@both
def test_returns_are_those_that_the_statistics_wrapper_records(make_vec, placed):
    plain, wrappers = (
        make_vec("Pendulum-v1", 1, max_episode_steps=20),
        [RecordEpisodeStatistics, NormalizeReward],
    )
    envs = make_vec("Pendulum-v1", 2, max_episode_steps=20, wrappers=wrappers, envs_per_worker=2)
    for limit in (None, 7):
        got, wanted = (evaluate(one, placed(swing), range(3), max_steps=limit) for one in (envs, plain))
        assert_same((got.returns, got.lengths), (wanted.returns, wanted.lengths))


@slow
@both
def test_a_game_of_breakout_is_one_episode_and_not_five_lives(address, placed):
    def fire(observations):
        return np.ones(len(observations), int)

    local, games = EpisodicLife(RecordEpisodeStatistics(gymnasium.make(BREAKOUT, obs_type="ram"))), []
    for seed in range(3):
        local.reset(seed=seed)
        while "episode" not in (step := local.step(1))[4]:
            if step[2]:
                local.reset()
        games.append((step[4]["episode"]["r"], step[4]["episode"]["l"]))
    for count in (1, 2):
        wrappers = [RecordEpisodeStatistics, EpisodicLife]
        with farm_client.make_vec(BREAKOUT, count, address, wrappers=wrappers, obs_type="ram") as envs:
            envs.reset(seed=9)
            envs.step(np.ones(count, int))  # so a reset would go on with this game
            result = evaluate(envs, placed(fire), range(3))
        assert [*zip(result.returns, result.lengths, strict=True)] == games


@slow
@both
def test_a_wrapper_that_ends_an_episode_early_is_not_taken_for_a_lost_life(make_vec, placed):
    class Early(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:2], True, False, {}

    envs = make_vec(partial(Fixed, length=5), 1, wrappers=[RecordEpisodeStatistics, Early])
    assert [(one.length, one.end) for one in evaluate(envs, placed(zeros), range(2)).episodes] == [
        (1, "terminated")
    ] * 2


@slow
@both
@pytest.mark.parametrize("flags", [(), ("--max-snapshots", 0)], ids=["forked", "with no snapshots"])
def test_the_training_vector_scores_the_same_twice_and_stays_as_it_was(serve_session, placed, flags):
    box = serve_session("--allow-code", "--workers", 16, *flags)
    make = partial(
        farm_client.make_vec, "Pendulum-v1", 3, box.address, envs_per_worker=2, max_episode_steps=30
    )
    with make(wrappers=[NormalizeObservation]) as envs, make(wrappers=[NormalizeObservation]) as twin:
        actions = np.ones((3, 1), np.float32)
        for one in (envs, twin):
            one.reset(seed=0)
            one.step(actions)
        assert_same(*(evaluate(envs, placed(swing), range(5)).returns for _ in range(2)))
        with pytest.raises(ZeroDivisionError):
            evaluate(envs, lambda seen: swing(seen) if len(seen) == 3 else 1 / 0, range(5))
        if not flags:  # even in mid-episode
            assert_same(envs.step(actions), twin.step(actions))
        assert_same(envs.reset(), twin.reset())
        assert_same(envs.step(actions), twin.step(actions))
        wait_until(lambda: not box.processes("snapshots"))


@slow
def test_an_evaluated_vector_may_still_start_programs_as_its_forks_may_not(address):
    def run_program(env):
        return subprocess.run(["true"], cwd="/").returncode

    with farm_client.make_vec(Fixed, 1, address) as envs:
        evaluate(envs, zeros, range(2))
        with envs.fork()[0] as twin:
            evaluate(twin, zeros, range(2))
            with pytest.raises(farm_client.CannotSnapshot):
                twin.apply(run_program)
        assert envs.apply(run_program) == (0,)


@both
def test_a_stuck_policy_stops_at_max_steps_and_the_result_says_so(make_vec, placed):
    result = evaluate(make_vec("CliffWalking-v1", 1), placed(zeros), range(2), max_steps=9)
    assert [(one.length, one.end, one.success) for one in result.episodes] == [(9, "max_steps", None)] * 2
    assert "2 reached max_steps" in str(result)


@slow
def test_an_env_with_no_time_limit_gets_one(make_vec):
    with pytest.warns(UserWarning, match="cut at 30,000 steps"):
        (episode,) = evaluate(make_vec("CliffWalking-v1", 1), Policy(zeros), [0]).episodes
    assert (episode.length, episode.end) == (30_000, "max_steps")
    envs = make_vec("CliffWalking-v1", 1, max_episode_steps=30_100)
    assert evaluate(envs, Policy(zeros), [0]).lengths == [30_100]


@slow
@both
@pytest.mark.parametrize("on_crash", ["truncate", "replay"])
def test_an_episode_that_keeps_crashing_fails_and_its_packed_neighbour_does_not(address, placed, on_crash):
    envs = farm_client.make_vec(
        Careless, 2, address, envs_per_worker=2, on_crash=on_crash, faults={1: "crash"}
    )
    with envs, pytest.warns(UserWarning, match="1 of 4 episodes failed.*SIGSEGV"):
        result = evaluate(envs, placed(zeros), range(4))
    assert [one.end == "failed" for one in result.episodes] == [False, True, False, False]
    assert math.isnan(result.returns[1])


@slow
@both
def test_recycling_and_replay_change_no_score(serve, address, placed):
    box = serve("--allow-code", "--recycle-resets", 2)
    make = partial(farm_client.make_vec, "CartPole-v1", 3, envs_per_worker=2, autoreset_mode="SameStep")
    with make(address) as plain, make(box.address, on_crash="replay") as envs:
        assert_same(*(evaluate(one, placed(zeros), range(14)).returns for one in (envs, plain)))
        assert_same(envs.reset(seed=0), plain.reset(seed=0))


@slow
def test_a_replay_repeats_an_evaluation_that_no_restore_has_undone(serve):
    box = serve("--allow-code", "--max-snapshots", 0)
    with farm_client.make_vec(Listed, 1, box.address, on_crash="replay", autoreset_mode="SameStep") as envs:
        evaluate(envs, Policy(zeros), range(2))
        evaluate(envs, zeros, range(2))
        envs.reset()
        box.kill_worker(wait=True)
        assert not envs.step([0])[3] and envs.get_attr("start") == (4,)


@slow
def test_a_vector_gives_first_ready_batches_chunks_videos_and_a_log(make_vec, tmp_path):
    class Chunks:
        def __init__(self):
            self.sizes = []

        def act(self, observations, episodes):
            self.sizes.append(len(episodes))
            return np.zeros((len(episodes), 4), int)

    envs, policy = make_vec("CartPole-v1", 4, envs_per_worker=2), Chunks()
    play = partial(
        evaluate, envs, seeds=range(6), batch_size=2, chunk=4, video_dir=tmp_path, log=tmp_path / "log"
    )
    result = play(policy)
    assert_same(result.returns, evaluate(envs, zeros, range(6)).returns)
    assert max(policy.sizes) == 2 and [bool(one.video) for one in result.episodes] == [True] * 3 + [False] * 3
    assert envs.render_mode is None and str(play(lambda seen: 1 / 0)) == str(result)


@slow
def test_record_video_on_the_farm_keeps_its_last_video(address, tmp_path):
    pytest.importorskip("moviepy")
    wrapper = partial(RecordVideo, video_folder=str(tmp_path / "videos"), episode_trigger=lambda _: True)
    with farm_client.make_vec(Careless, 1, address, wrappers=[wrapper], render_mode="rgb_array") as envs:
        evaluate(envs, zeros, range(2))
    assert len([path for path in (tmp_path / "videos").glob("*.mp4") if path.stat().st_size]) == 2


def test_what_does_not_suit_a_vector_is_refused(make_vec):
    with pytest.raises(ValueError, match="for tasks"):
        evaluate(make_vec("CartPole-v1", 1), zeros, num_envs=2)
    with pytest.raises(TypeError, match=r"vector's ClipReward.*wrappers="):
        evaluate(gymnasium.wrappers.vector.ClipReward(make_vec("CartPole-v1", 1), 0, 1), zeros)
    with pytest.raises(ValueError, match="Leave native off"):
        evaluate(make_vec("CartPole-v1", 1, native=True), zeros)
