"""Stable-Baselines3's own `make_vec_env`, and so `DummyVecEnv`, is the oracle."""

import csv
import importlib
from functools import partial

import gymnasium
import numpy as np
import pytest

import farm_client
import trainer_sims
from harness import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*not in the possible render_modes")]


@pytest.fixture(scope="module")
def sb3():
    """Loaded only now: collecting the plain suite must not cost an import of torch."""
    library = pytest.importorskip("stable_baselines3")
    for name in ("env_util", "evaluation", "atari_wrappers", "vec_env"):
        importlib.import_module(f"stable_baselines3.common.{name}")
    return library


@pytest.fixture(scope="module")
def box(serve_module):
    """It runs no client's code. --reuse only saves starting a process for each test."""
    return serve_module("--import", "trainer_sims", "--reuse", "--workers", 4)


@pytest.fixture
def remote(sb3, box):
    made = []

    def make(env, count, address=box.address, **kwargs):
        kwargs.setdefault("envs_per_worker", 2)
        made.append(farm_client.sb3.make_vec_env(env, count, address, **kwargs))
        return made[-1]

    yield make
    for envs in made:
        envs.close()


@pytest.fixture
def pair(sb3, remote):
    return lambda *args, **kwargs: (
        remote(*args, **kwargs),
        sb3.common.env_util.make_vec_env(*args, **kwargs),
    )


def play_alike(ours, theirs, steps):
    """Returns the number of episodes that were reported."""
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert_same(ours.reset(), theirs.reset(), "reset")
    episodes, space = 0, gymnasium.vector.utils.batch_space(theirs.action_space, theirs.num_envs)
    space.seed(0)
    for step in range(steps):
        assert_same(ours.unwrapped.reset_infos, theirs.unwrapped.reset_infos, f"reset_infos at {step}")
        actions = space.sample()
        actual, expected = ours.step(actions), theirs.step(actions)
        for info in (*actual[3], *expected[3]):
            if "episode" in info:
                assert info["episode"].pop("t") > 0
                episodes += 0.5
        assert_same(actual, expected, f"step {step}")
    return episodes


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("CartPole-v1", {"max_episode_steps": 15}),
        ("HalfCheetah-v5", {"max_episode_steps": 20}),
        ("Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3", {"max_episode_steps": 20}),
        ("Corridor-v0", {"length": 3}),
    ],
)
def test_it_equals_dummy_vec_env_step_for_step(pair, env, kwargs):
    assert play_alike(*pair(env, 3, seed=7, env_kwargs=kwargs), 100) >= 12


def test_atari_reports_whole_games_unclipped_from_under_its_wrapper(sb3, pair, address):
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    wrapper = sb3.common.atari_wrappers.AtariWrapper
    arguments = {"seed": 1, "wrapper_class": wrapper, "wrapper_kwargs": {"noop_max": 5}}
    with farm_client.sb3.make_vec_env("BreakoutNoFrameskip-v4", 1, address, **arguments) as ours:
        theirs = sb3.common.env_util.make_vec_env("BreakoutNoFrameskip-v4", 1, **arguments)
        assert play_alike(ours, theirs, 400) >= 1
        assert ours.env_is_wrapped(sb3.common.atari_wrappers.EpisodicLifeEnv) == [True]


def test_statistics_count_wrappers_but_not_wrapper_class(remote):
    envs = remote(
        "CartPole-v1",
        1,
        wrappers=[trainer_sims.Halved, partial(gymnasium.wrappers.TimeLimit, max_episode_steps=2)],
        wrapper_class="trainer_sims:Halved",
        wrapper_kwargs={"by": 4},
    )
    envs.reset()
    envs.step([0])
    _, rewards, _, (info,) = envs.step([0])
    assert (rewards[0], info["episode"]["r"], info["episode"]["l"]) == (0.125, 1.0, 2)
    envs.step([0])
    names = ("get_episode_rewards", "get_episode_lengths", "get_total_steps")
    assert [envs.env_method(name)[0] for name in names] == [[1.0], [2], 3]


@pytest.mark.filterwarnings("ignore:.*(afresh|new worker)")
def test_the_monitors_history_outlasts_its_workers(sb3, remote, serve):
    box = serve("--recycle-resets", 2)
    ours, theirs = (
        remote("CartPole-v1", 2, box.address, seed=0),
        sb3.common.env_util.make_vec_env("CartPole-v1", 2, 0),
    )
    assert play_alike(ours, theirs, 150) >= 8 and box.status()["replacements"] >= 2
    with ours.fork()[0] as twin:
        for name in ("get_episode_rewards", "get_episode_lengths", "get_total_steps"):
            assert ours.env_method(name) == twin.env_method(name) == theirs.env_method(name)
    (times,), (lengths,) = (
        ours.env_method(f"get_episode_{name}", indices=1) for name in ("times", "lengths")
    )
    assert times == sorted(times) and len(times) == len(lengths)


def test_the_farm_needs_neither_torch_nor_stable_baselines3(remote):
    envs = remote("Corridor-v0", 1)
    envs.reset()
    assert any("episode" in envs.step([2])[3][0] for _ in range(9))
    loaded = [envs.env_method("has_loaded", name)[0] for name in ("gymnasium", "torch", "stable_baselines3")]
    assert loaded == [True, False, False]


def test_monitor_files_are_written_at_the_trainer(sb3, remote, tmp_path):
    arguments = {"seed": 0, "start_index": 5, "monitor_kwargs": {"info_keywords": ("is_success",)}}
    ours = remote("Corridor-v0", 2, monitor_dir=tmp_path / "ours", **arguments)
    theirs = sb3.common.env_util.make_vec_env("Corridor-v0", 2, monitor_dir=tmp_path / "theirs", **arguments)
    assert_same(ours.env_method("draw_action"), theirs.env_method("draw_action"))
    play_alike(ours, theirs, 30)

    def read(path):
        header, *rows = path.read_text().splitlines()
        assert '"env_id": "Corridor-v0"' in header
        return [row | {"t": float(row["t"]) > 0} for row in csv.DictReader(rows)]

    for name in ("5.monitor.csv", "6.monitor.csv"):
        assert read(tmp_path / "ours" / name) == read(tmp_path / "theirs" / name) != []


@pytest.mark.parametrize("moved", [False, True], ids=["the same folder", "another machine"])
def test_a_resumed_run_goes_on_in_its_monitor_files_and_a_fork_does_not(sb3, remote, tmp_path, moved):
    def play(envs):
        return [info["episode"]["l"] for _ in range(60) for info in envs.step([0])[3] if "episode" in info]

    envs = remote("CartPole-v1", 1, seed=0, monitor_dir=tmp_path / "logs")
    envs.reset()
    before = play(envs)
    with envs.fork()[0] as twin:
        play(twin)
    with envs.snapshot(keep=60) as snapshot:
        assert play(envs)  # the resumed run plays these again
        envs.close()
        if moved:
            (tmp_path / "logs").rename(tmp_path / "old")
        with farm_client.resume(snapshot) as resumed:
            after = play(resumed)
    assert sb3.common.monitor.load_results(tmp_path / "logs").l.tolist() == before * (not moved) + after != []


def test_seeds_and_options_apply_to_the_next_explicit_reset_only(pair):
    both = pair("Corridor-v0", 3)
    for options in ([{"start": 1}, {}, {"start": 3}], {"start": 2}):
        for envs in both:
            envs.seed(11)
            envs.set_options(options)
        play_alike(*both, 12)
        play_alike(*both, 1)


def test_attributes_and_methods_go_by_index(remote):
    envs = remote("Corridor-v0", 3, env_kwargs=[{"length": 4}, None, {"length": 8}])
    assert envs.get_attr("length") == [4, 6, 8]
    envs.set_attr("length", 20, indices=[1])
    assert envs.env_method("add", 1, times=2, indices=[2, 1]) == [10, 22]
    assert envs.get_attr("length", -1) == envs.get_attr("length", np.int64(2)) == [8]
    assert envs.get_attr("add", 0)[0](5) == 9
    assert (envs.has_attr("unwrapped"), envs.has_attr("nothing")) == (True, False)
    with pytest.raises(AttributeError, match="nothing"):
        envs.get_attr("nothing")
    with pytest.raises(IndexError, match="only 3 envs"):
        envs.env_method("add", 1, indices=3)


def test_env_is_wrapped_tells_the_truth_about_each_env(sb3, remote):
    envs = remote("CartPole-v1", 3, wrappers=[[], [trainer_sims.Halved], []])
    assert envs.env_is_wrapped(trainer_sims.Halved) == [False, True, False]
    assert envs.env_is_wrapped(gymnasium.RewardWrapper, [1, 2]) == [True, False]
    assert envs.env_is_wrapped(gymnasium.wrappers.TimeLimit) == [True] * 3
    assert envs.env_is_wrapped(sb3.common.monitor.Monitor) == [True] * 3


def test_dict_actions_come_as_one_dict_for_each_env(pair):
    ours, theirs = pair("Echo-v0", 3, seed=0)
    assert_same(ours.reset(), theirs.reset())
    actions = [ours.action_space.sample() for _ in range(3)]
    assert_same(actions[0], theirs.action_space.sample())
    assert_same(ours.step(actions), theirs.step(actions))


def test_vec_normalize_and_frame_stacks_see_what_they_see_locally(sb3, pair):
    wrap = sb3.common.vec_env
    both = pair("Pendulum-v1", 3, seed=2, env_kwargs={"max_episode_steps": 10})
    assert play_alike(*(wrap.VecFrameStack(wrap.VecNormalize(envs), 2) for envs in both), 30) == 9


@pytest.mark.filterwarnings("error:Evaluation environment is not wrapped")
def test_ppo_ends_with_the_same_weights_and_scores_as_locally(sb3, pair):
    def train(envs):
        model = sb3.PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=3, device="cpu")
        before = model.policy.parameters_to_vector()
        after = model.learn(1024).policy.parameters_to_vector()
        assert not np.array_equal(before, after)
        scores = sb3.common.evaluation.evaluate_policy(model, envs, 4, return_episode_rewards=True)
        return after, [episode["r"] for episode in model.ep_info_buffer], scores

    ours, theirs = map(train, pair("CartPole-v1", 4, env_kwargs={"max_episode_steps": 25}))
    assert_same(ours, theirs)
    assert len(ours[1]) > 30


def test_maskable_ppo_uses_the_masks_and_ends_with_the_same_weights(pair):
    contrib = pytest.importorskip("sb3_contrib")

    def train(envs):
        def check(variables, _):
            assert not any(info["masked"] for info in variables["infos"])
            return True

        model = contrib.MaskablePPO("MultiInputPolicy", envs, n_steps=32, batch_size=48, seed=3, device="cpu")
        return model.learn(192, check).policy.parameters_to_vector()

    assert_same(*map(train, pair("Corridor-v0", 3)))


def test_frames_are_the_local_ones_and_can_be_recorded(sb3, pair, tmp_path):
    moviepy = pytest.importorskip("moviepy")
    ours, theirs = pair("CartPole-v1", 2, seed=0)
    ours = sb3.common.vec_env.VecVideoRecorder(ours, str(tmp_path), lambda step: step == 0, video_length=4)
    play_alike(ours, theirs, 5)
    assert_same(ours.render(), theirs.render())
    (video,) = tmp_path.glob("*.mp4")
    with moviepy.VideoFileClip(video) as clip:
        assert (clip.size, clip.fps) == ([600, 800], 50)


def test_human_rendering_opens_its_window_at_the_trainer(remote):
    pygame = pytest.importorskip("pygame")
    remote("CartPole-v1", 2, env_kwargs={"render_mode": "human"}).reset()
    assert pygame.display.get_surface().get_size() == (600, 800)


def test_a_crash_becomes_a_timeout_that_a_trainer_can_bootstrap_from(remote):
    envs = remote("Corridor-v0", 2, envs_per_worker=1, on_crash="truncate", seed=0)
    envs.reset()
    last = envs.step([2, 2])[0]
    envs.env_method("die", indices=1)
    observations, _, dones, (_, info) = envs.step([2, 2])
    assert (dones.tolist(), observations["place"].tolist()) == ([False, True], [[2], [0]])
    assert (info["env_crashed"], info["TimeLimit.truncated"], "episode" in info) == (True, True, False)
    assert_same(info["terminal_observation"]["noise"], last["noise"][1])


def test_recycling_changes_no_step_and_no_statistic(sb3, remote, serve):
    box = serve("--recycle-resets", 5, "--workers", 1)
    ours = remote("CartPole-v1", 2, box.address, seed=4, envs_per_worker=None)
    (first,) = box.held()
    assert play_alike(ours, sb3.common.env_util.make_vec_env("CartPole-v1", 2, seed=4), 130) >= 8
    assert {worker["pid"] for worker in box.held()} - {first["pid"]}


def test_mistakes_are_named_and_hold_no_lease(remote, box, tmp_path):
    with pytest.raises(ValueError, match="write seed=3"):
        remote("CartPole-v1", 2, 3)
    with pytest.raises(ValueError, match="but not reset_keywords"):
        remote("CartPole-v1", 2, monitor_kwargs={"reset_keywords": ("seed",)})
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        remote("CartPole-v1", 2, monitor_dir=tmp_path / "file")
    assert box.held() == []
    envs = remote(None, 2, env_id="CartPole-v1", monitor_kwargs={"allow_early_resets": False})
    envs.reset()
    with pytest.raises(RuntimeError, match="Call step_async"):
        envs.step_wait()
    envs.step([0, 0])
    with pytest.raises(RuntimeError, match="forbids early resets"):
        envs.reset()
