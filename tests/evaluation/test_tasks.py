"""`evaluate` on tasks: the pool, the policy at the trainer, crashes and videos. No farm here allows code."""

import gc
import math
import random
import tempfile
import threading
import tracemalloc
from collections import Counter
from functools import partial
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

import farm
import farm_client
from evaluation_sims import Careless, Fixed, Shy, outcomes, play_locally, rule, zeros
from farm_client import Policy, Task, evaluate
from harness import Relay, run_farm, wait_until

slow = pytest.mark.slow
FLAGS = "--import", "evaluation_sims"
TASKS = {"narrow": "Careless-v0", "wide": Task("Careless-v0", width=3, length=4)}
SEEDS = [5, 0, 7, 3, 1]


@pytest.fixture(scope="module")
def box(serve_session):
    return serve_session(*FLAGS, "--workers", 4)


@pytest.fixture(scope="module")
def expected():
    return [play_locally(make, rule, seed) for make in (Careless, partial(Careless, 3, 4)) for seed in SEEDS]


def tally_of(path):
    return Counter(path.read_text().splitlines())


def frames_of(path):
    _, *frames = imageio_ffmpeg.read_frames(str(path))
    return [round(frame[0] / 30) for frame in frames]


@pytest.mark.parametrize("num_envs", [2, *(pytest.param(count, marks=slow) for count in (None, 1, 7))])
def test_an_episode_depends_on_its_task_and_seed_alone(box, expected, num_envs):
    result = evaluate(TASKS, rule, SEEDS, box.address, num_envs)
    assert outcomes(result) == expected
    assert [(one.id, one.task, one.seed) for one in result.episodes][4:6] == [
        (4, "narrow", 1),
        (5, "wide", 5),
    ]
    assert result.returns.tolist() == [one.reward for one in result.episodes]
    assert all(one.info["steps"] == one.length and one.end == "terminated" for one in result.episodes)
    assert not any(row["same_start"] for row in result.summary())
    wait_until(lambda: not box.held(), 8)  # a request is withdrawn in the background, but before --grace


@slow
@pytest.mark.parametrize(
    "flags", [("--max-snapshots", 0), ("--max-snapshots", 1), ("--reuse",), ("--workers", 1)]
)
def test_a_farms_limits_change_no_score(serve, expected, flags):
    box = serve(*FLAGS, "--recycle-resets", 1, "--workers", 2, *flags)
    assert outcomes(evaluate(TASKS, rule, SEEDS, box.address, 3)) == expected


@slow
@pytest.mark.parametrize("quota", [1, 3])
def test_a_tokens_quota_changes_no_score(serve, expected, quota):
    box = serve(*FLAGS, "--workers", 4)
    added = run_farm("token", "add", "team", "--max-workers", quota, "--state-dir", box.state)
    tasks = {"narrow": Task("Careless-v0", acquire_timeout=0.5), "wide": TASKS["wide"]}
    token = next(word for word in added.stdout.split() if len(word) > 20)
    assert outcomes(evaluate(tasks, rule, SEEDS, box.address, 4, token=token)) == expected


@slow
def test_a_farm_that_others_have_filled_is_an_error_in_time(serve):
    box = serve(*FLAGS, "--workers", 1)
    with farm_client.make("Fixed-v0", box.address), pytest.raises(farm_client.FarmFull):
        evaluate(Task("Fixed-v0", acquire_timeout=0.2), zeros, range(3), box.address, 2)


@slow
def test_a_fleet_shares_the_work_and_survives_the_loss_of_a_farm(serve, expected):
    boxes = [serve(*FLAGS, "--workers", 1) for _ in range(2)]

    def policy(observations):
        if len(boxes) == 2:
            wait_until(lambda: all(one.held() for one in boxes))
            boxes.pop().stop()
        return rule(observations)

    assert outcomes(evaluate(TASKS, policy, SEEDS, [one.address for one in boxes], 2)) == expected


@slow
@pytest.mark.parametrize(
    ("threaded", "fresh", "builds"), [(False, True, 1), (True, True, 4), (True, False, 1)]
)
def test_an_env_is_built_once_if_it_forks_or_need_not_be_fresh(box, tmp_path, threaded, fresh, builds):
    task = Task("Careless-v0", threaded=threaded, tally=str(tmp_path / "tally"))
    result = evaluate(task, rule, range(4), box.address, 1, fresh=fresh)
    assert tally_of(tmp_path / "tally") == {"build": builds} | {f"reset {seed}": 1 for seed in range(4)}
    assert (outcomes(result) == [play_locally(Careless, rule, seed) for seed in range(4)]) == fresh


@slow
def test_an_env_whose_forks_would_share_a_file_is_built_anew(address, tmp_path):
    class Saving(Careless):
        def step(self, action):
            if self.seed:  # so the original, which plays the first seed, shows nothing
                self.place.write_text(str(self.seed))
                assert self.place.read_text() == str(self.seed)
            return super().step(action)

    def make():
        (env := Saving()).place = tmp_path / "state"
        return env

    result = evaluate(make, rule, range(4), address, 1)
    assert outcomes(result) == [play_locally(Careless, rule, seed) for seed in range(4)]


@slow
def test_a_farm_in_threads_leaves_the_trainers_generators_alone(box):
    wanted, state = evaluate("CartPole-v1", zeros, range(3), box.address, 1), random.getstate()
    with farm.local(2, isolation="thread") as local:
        assert outcomes(evaluate("CartPole-v1", zeros, range(3), local.address)) == outcomes(wanted)
    assert random.getstate() == state


@slow
def test_each_episode_has_a_fresh_temporary_folder(address):
    class Scratching(Fixed):
        def __init__(self):
            super().__init__()
            self.folder = Path(tempfile.mkdtemp())

        def reset(self, *, seed=None, options=None):
            (self.folder / str(seed)).touch()
            self.total = len([*self.folder.iterdir()])
            return super().reset()

    assert evaluate(Scratching, zeros, range(5), address, 2).returns.tolist() == [1] * 5


@slow
def test_options_and_arguments_may_depend_on_the_seed(box):
    task = Task(
        "Careless-v0", options=lambda seed: {"shift": seed}, env_kwargs=lambda seed: {"length": 3 + seed}
    )
    wanted = [play_locally(partial(Careless, length=3 + n), rule, n, {"shift": n}) for n in range(3)]
    assert outcomes(evaluate(task, rule, range(3), box.address, 2)) == wanted


@slow
def test_a_policy_on_the_farm_may_differ_by_task(address, expected):
    tasks = {"narrow": Careless, "wide": partial(Careless, 3, 4)}
    assert outcomes(evaluate(tasks, {"narrow": Policy(rule), "wide": rule}, SEEDS, address, 2)) == expected
    with pytest.raises(farm_client.EnvError, match="policy 'lambda' raised ZeroDivisionError"):
        evaluate(tasks, Policy(lambda seen: 1 / 0), SEEDS, address, 1)


@slow
def test_a_torch_policy_runs_without_code_and_its_log_knows_its_weights(box, tmp_path):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(4, 2)
    policy = Policy.from_torch(module, torch.zeros(2, 4), "categorical")
    play = partial(evaluate, "CartPole-v1", seeds=range(4), address=box.address)
    greedy = play(lambda seen: module(torch.from_numpy(seen)).argmax(1).numpy(), num_envs=1)
    assert outcomes(play(policy, num_envs=2, deterministic=True)) == outcomes(greedy)
    assert outcomes(play(policy, num_envs=2, log=tmp_path / "log")) == outcomes(play(policy, num_envs=1))
    for other in (policy.with_weights({"bias": np.ones(2)}), policy.with_epsilon(0.5), policy.with_mask()):
        with pytest.raises(ValueError, match=r"other settings \(policy\)"):
            play(other, log=tmp_path / "log")


class Remembering:
    """Its action is the number of the episode's earlier calls."""

    def __init__(self):
        self.calls, self.sizes, self.threads = {}, [], set()

    def act(self, observations, episodes):
        self.sizes.append(len(episodes))
        self.threads.add(threading.current_thread())
        for one in episodes:
            assert one.info == {"first": True} if one.step == 0 else one.info["steps"] == one.step
            self.calls[one.id] = 0 if one.step == 0 else self.calls[one.id] + 1
        return np.array([self.calls[one.id] % 3 for one in episodes])

    def end_episode(self, episode):
        del self.calls[episode]


@slow
def test_a_policy_with_memory_knows_each_rows_episode(box):
    def locally(seed):
        calls = iter(range(99))
        return play_locally(Careless, lambda _: [next(calls) % 3], seed)

    result = evaluate("Careless-v0", policy := Remembering(), range(9), box.address, 4, batch_size=2)
    assert outcomes(result) == [*map(locally, range(9))]
    assert not policy.calls and max(policy.sizes) <= 2 and policy.threads == {threading.current_thread()}


@slow
def test_a_hung_episode_holds_up_no_other(box):
    seen = set()

    class Watching:
        def act(self, observations, episodes):
            seen.update(one.seed for one in episodes)
            if len(seen) == 6:
                raise KeyboardInterrupt
            return zeros(observations)

    with pytest.raises(KeyboardInterrupt):
        evaluate(
            Task("Careless-v0", faults={0: "hang"}, call_timeout=600), Watching(), range(6), box.address, 2
        )
    wait_until(lambda: not box.held() and not box.processes("snapshots"))


@slow
@pytest.mark.parametrize(("max_steps", "rewards"), [(None, [1, 3, 5] * 2 + [1]), (5, [1, 3, 5, 1, 3])])
def test_a_chunk_runs_in_one_request_and_stops_at_the_end(box, monkeypatch, max_steps, rewards):
    def policy(observations):
        count = len(observations["camera"])
        moves = np.arange(3, dtype=np.float32).repeat(2).reshape(3, 2)
        return {"move": np.tile(moves, (count, 1, 1)), "grip": np.ones((count, 3), int)}

    sent, send = [], farm_client.transport.wire.Wire.send
    monkeypatch.setattr(
        farm_client.transport.wire.Wire, "send", lambda *all: sent.append(all[1]) or send(*all)
    )
    with Relay(box.address, 0.002) as relay:
        result = evaluate("Arm-v0", policy, range(2), relay.address, 2, max_steps=max_steps, chunk=3)
    assert outcomes(result) == [(sum(rewards), len(rewards), False)] * 2
    assert sent.count(farm_client.protocol.messages.Op.ADVANCE) == 2 * math.ceil(len(rewards) / 3)


@slow
def test_a_crashed_hung_or_raising_episode_is_played_again(box, tmp_path):
    faults = {0: "crash", 2: "raise", 3: "hang"}
    task = Task("Careless-v0", faults=faults, once=str(tmp_path), call_timeout=2)
    result = evaluate(task, rule, range(5), box.address, 2)
    assert outcomes(result) == [play_locally(Careless, rule, seed) for seed in range(5)]
    assert len([*tmp_path.iterdir()]) == 3


@slow
@pytest.mark.parametrize(("fault", "cause"), [("crash", "SIGSEGV"), ("raise", "the gripper fell off")])
def test_an_episode_that_keeps_failing_is_reported_and_is_no_success(box, tmp_path, fault, cause):
    with pytest.warns(UserWarning, match=f"1 of 3 episodes failed.*{cause}"):
        task = Task("Careless-v0", faults={2: fault})
        result = evaluate(task, rule, [0, 2, 3], box.address, 2, video_dir=tmp_path)
    failed, (row,) = result.episodes[1], result.summary()
    assert (failed.end, failed.success) == ("failed", False) and cause in failed.error
    assert (row["episodes"], row["failed"], row["success_rate"]) == (3, 1, 2 / 3)
    assert row["mean_return"] == np.nanmean(result.returns) and cause in str(result)
    assert frames_of(failed.video) == [0, 1, 2]
    assert str(result).endswith(". See episodes[1].error.") and "next reset" not in str(result)


@slow
def test_a_policy_hears_of_no_end_of_an_episode_that_it_never_saw(address):
    class Unreachable(Careless):
        def reset(self, *, seed=None, options=None):
            assert seed != 1, "no start was found"
            return super().reset(seed=seed)

    with pytest.warns(UserWarning, match="1 of 3 episodes failed.*no start"):
        evaluate(Unreachable, policy := Remembering(), range(3), address, 1)
    assert not policy.calls


@slow
def test_a_broken_task_costs_three_builds_and_not_three_for_each_seed(address, tmp_path):
    def broken():
        Careless(tally=tmp_path / "tally")
        raise FileNotFoundError("scene.xml")

    with pytest.warns(UserWarning, match="20 of 40 episodes failed.*scene.xml"):
        evaluate({"broken": broken, "fine": Fixed}, zeros, range(20), address, 1)
    assert tally_of(tmp_path / "tally") == {"build": 3}


@slow
def test_builds_that_fail_beside_one_that_works_fail_no_episode(address, tmp_path):
    tally = tmp_path / "tally"

    class Licensed(Careless):
        def __init__(self):
            super().__init__(tally=tally)
            wait_until(lambda: tally.read_text().count("build") >= 4)
            (tmp_path / "licence").mkdir()

        def close(self):
            (tmp_path / "licence").rmdir()

    result = evaluate(Licensed, rule, range(6), address, 4, fresh=False)
    assert [one.end for one in result.episodes] == ["terminated"] * 6


@pytest.mark.parametrize(("chunk", "words"), [(None, "Pass chunk=K"), (4, "chunk=4 asks for")])
def test_actions_of_the_wrong_shape_name_the_task_and_the_chunk(box, chunk, words):
    with pytest.raises(ValueError, match=rf"not \(1, 3\). The task is Fixed-v0. {words}"):
        evaluate("Fixed-v0", lambda seen: np.zeros((1, 3), int), [0], box.address, chunk=chunk)


@slow
def test_a_task_that_cannot_be_built_fails_and_a_mistyped_id_is_refused_first(box):
    broken = Task("Careless-v0", colour="red")
    with pytest.warns(UserWarning, match="2 of 4 episodes failed.*colour"):
        result = evaluate({"broken": broken, "fine": "Fixed-v0"}, zeros, range(2), box.address, 2)
    assert [row["failed"] for row in result.summary()] == [2, 0]
    with pytest.raises(TypeError, match="colour"):
        evaluate(broken, zeros, range(2), box.address)
    with pytest.raises(farm_client.UnknownEnv):
        evaluate(["Fixed-v0", "Fixd-v0"], lambda seen: 1 / 0, range(2), box.address, 1)


@slow
@pytest.mark.parametrize("on_farm", [False, True])
def test_the_first_episodes_are_recorded_and_so_are_later_failures(address, tmp_path, on_farm):
    seeds, policy = [0, 2, 3, 5, 4, 7, 10], Policy(rule) if on_farm else rule
    result = evaluate({"../a b": Careless}, policy, seeds, address, 1, video_dir=tmp_path / "videos")
    assert outcomes(result) == [play_locally(Careless, rule, seed) for seed in seeds]
    recorded = [one for one in result.episodes if one.video]
    assert [(one.seed, one.success) for one in recorded] == [
        (0, True),
        (2, True),
        (3, True),
        (4, False),
        (7, False),
    ]
    assert {one.video for one in recorded} == {*(tmp_path / "videos").iterdir()}
    assert all(frames_of(one.video) == [*range(one.length + 1)] for one in recorded)


@slow
@pytest.mark.parametrize("on_farm", [False, True])
def test_videos_change_no_score_though_drawing_changes_the_env(address, tmp_path, caplog, on_farm):
    task, policy = Task(Shy, faults={1: "raise"}, once=str(tmp_path)), Policy(rule) if on_farm else rule
    result = evaluate(task, policy, range(2), address, 1, video_dir=tmp_path / "videos")
    assert outcomes(result) == [play_locally(Careless, rule, seed) for seed in range(2)]
    assert all(frames_of(one.video) == [*range(one.length + 1)] for one in result.episodes)
    assert caplog.text.count("went another way") == 2


@slow
def test_an_env_that_cannot_draw_is_recorded_by_its_camera_or_gives_a_warning(box, tmp_path):
    policies = {"Arm-v0": lambda seen: {"move": np.ones((1, 2)), "grip": [0]}, "Fixed-v0": zeros}
    with pytest.warns(UserWarning, match="cannot be recorded on video"):
        result = evaluate([*policies], policies, [0], box.address, video_dir=tmp_path)
    assert len(frames_of(result.episodes[0].video)) == 8 and result.episodes[1].video is None


@slow
def test_the_table_tells_of_equal_starts_versions_and_the_users_own_success(box):
    play = partial(evaluate, ["Fixed-v0", "CartPole-v1"], zeros, range(3), box.address, 2)
    fixed, pole = (result := play()).summary()
    assert (fixed["same_start"], pole["same_start"], pole["success_rate"]) == (True, False, None)
    assert str(result).count("every seed starts from the same observation") == 1
    assert pole["versions"] == {"gymnasium": pytest.importorskip("gymnasium").__version__}
    assert [row["success_rate"] for row in play(success=lambda info: not info).summary()] == [1, 1]


@slow
def test_memory_grows_only_by_the_records(box):
    sizes = {}

    class Measuring:
        def act(self, observations, episodes):
            if episodes[0].step == 0 and episodes[0].seed in (10, 40):
                gc.collect()
                sizes[episodes[0].seed] = tracemalloc.get_traced_memory()[0]
            return zeros(observations)

    tracemalloc.start()
    try:
        evaluate(Task("Careless-v0", width=20_000, length=3), Measuring(), range(41), box.address, 1)
    finally:
        tracemalloc.stop()
    assert sizes[40] - sizes[10] < 30 * 16_000  # a tenth of one observation for each episode


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"envs": {}}, ValueError, "Give a dict of tasks"),
        ({"envs": ["A-v0", "A-v0"]}, ValueError, "a name of its own"),
        ({"envs": 3}, TypeError, "not a int"),
        ({"envs": Task("A-v0", options=lambda seed: seed)}, TypeError, "options must be a dict"),
        ({"policy": None}, TypeError, "act"),
        ({"policy": {"other": zeros}}, ValueError, "none for the tasks"),
        ({"policy": Policy(zeros), "chunk": 2}, ValueError, "chunk is for a policy at the trainer"),
        ({"seeds": 5}, ValueError, "whole numbers"),
        ({"seeds": [-1]}, ValueError, "whole numbers"),
        ({"seeds": range(10**15)}, farm_client.LimitExceeded, "number of seeds"),
        ({"max_steps": 0}, ValueError, "max_steps"),
        ({"success": "solved"}, TypeError, "success must be a function"),
    ],
)
def test_bad_arguments_are_refused_before_any_episode(box, arguments, error, words):
    with pytest.raises(error, match=words):
        evaluate(**{"envs": "Fixed-v0", "policy": zeros, "address": box.address} | arguments)
