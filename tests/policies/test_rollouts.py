"""A rollout equals stepping local envs with the actions that it returns, whatever happens meanwhile."""

import copy
import os
import pty
import re
import signal
import subprocess
import sys
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import farm_client
from farm_client import Policy, evaluate
from forking_sims import DiesOfLeak
from harness import Relay, assert_same, clean_environment, sync, wait_until
from sims import Walk

slow = pytest.mark.slow
MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


def coin(choices=2, **kwargs):
    def logits(seen):
        rows = seen["position"] if isinstance(seen, dict) else seen
        return np.outer(np.sin(rows[:, 0]), np.arange(choices)), rows[:, 0]

    return Policy(logits, "categorical", **kwargs)


def counting(choices=3):
    """Its state counts the steps of the episode."""
    return Policy(
        lambda seen, n: (np.outer(np.sin(n), np.arange(choices)), n, n + 1), "categorical", state=0.0
    )


class Reusing(Walk):
    """It has Dict observations, writes into the buffers that it has returned, and varies its info."""

    def __init__(self):
        super().__init__(length=7)
        self.observation_space = spaces.Dict(position=Walk.observation_space, odd=spaces.Discrete(2))
        self.shown, self.info = {"position": np.zeros(2)}, {}

    def observe(self):
        self.shown["position"][:], self.shown["odd"] = super().observe(), self.time % 2
        return self.shown

    def step(self, action):
        *step, info = super().step(action)
        self.info.clear()
        self.info.update(info | ({"picked": {"two": np.float32(self.position)}} if action == 2 else {}))
        return *step, self.info


class Copying(gymnasium.Wrapper):
    """SyncVectorEnv itself keeps a final observation that the reset then overwrites."""

    def step(self, action):
        return copy.deepcopy(self.env.step(action))


def at(columns, step):
    return (
        {key: column[step] for key, column in columns.items()} if isinstance(columns, dict) else columns[step]
    )


def check(rollout, local, seen):
    """Returns what the local envs show afterwards."""
    assert rollout.lengths.tolist() == [len(rollout)] * local.num_envs
    for step in range(len(rollout)):
        assert_same(at(rollout.observations, step), seen, f"observations[{step}]")
        seen, *outcome = local.step(rollout.actions[step])
        ours = [rollout.rewards[step], rollout.terminated[step], rollout.truncated[step], rollout.infos[step]]
        assert_same(ours, outcome, f"step {step}")
    assert_same(rollout.next_observations, seen)
    return seen


def whole(rollout):
    return rollout.observations, rollout.actions, rollout.rewards, rollout.extras, rollout.infos


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["CartPole-v1", Reusing, pytest.param("Hopper-v5", marks=slow)])
def test_rollouts_and_steps_alternate_and_equal_local_envs(address, name, mode):
    local = sync(name if isinstance(name, str) else lambda: Copying(name()), 5, mode)
    policy = coin(3 if name is Reusing else 2)
    if name == "Hopper-v5":
        policy = Policy(lambda seen: (np.tanh(seen[:, :3]), np.zeros(3)), "normal")
    with farm_client.make_vec(name, 5, address, envs_per_worker=3, autoreset_mode=mode) as envs:
        envs.reset(seed=1)
        seen, _ = local.reset(seed=1)
        for steps in (40, 1, 25):
            seen = check(rollout := envs.rollout(policy, steps), local, seen)
            assert rollout.extras["log_prob"].shape == (steps, 5)
            assert_same(envs.step(rollout.actions[0]), expected := local.step(rollout.actions[0]))
            seen = expected[0]


@slow
def test_the_same_seed_gives_the_same_draws_however_envs_are_packed_or_rollouts_cut(address):
    def actions(per_worker, cuts, seed=4):
        with farm_client.make_vec("CartPole-v1", 4, address, envs_per_worker=per_worker) as envs:
            envs.reset(seed=seed)
            return np.concatenate([envs.rollout(coin(), steps).actions for steps in cuts]).tolist()

    assert actions(1, [60]) == actions(4, [7, 53]) == actions(3, [30, 30]) != actions(4, [60], seed=9)


@pytest.mark.parametrize("mode", MODES)
def test_a_recurrent_state_is_cleared_with_its_episode(make_vec, mode):
    envs = make_vec(partial(Walk, length=3), 2, autoreset_mode=mode)
    envs.reset(seed=0)
    counts = np.concatenate([envs.rollout(counting(), 4).extras["value"][:, 0] for _ in range(2)])
    assert counts.tolist() == (
        [0, 1, 2, 3] * 2 if mode is AutoresetMode.NEXT_STEP else [0, 1, 2] * 2 + [0, 1]
    )


def test_each_env_may_have_its_own_policy(make_vec):
    always = [Policy(lambda seen, action=action: np.full(len(seen), action)) for action in range(3)]
    envs = make_vec(Walk, 5, envs_per_worker=4)
    envs.reset(seed=0)
    assert envs.rollout([always[one] for one in (2, 0, 2, 1, 1)], 3).actions.tolist() == [[2, 0, 2, 1, 1]] * 3


def test_a_policy_that_the_worker_has_is_not_sent_again(make_vec):
    envs, noise = make_vec("CartPole-v1", 2, envs_per_worker=2), np.random.default_rng(0)
    envs.reset(seed=0)

    def cost(policy, queued=1):
        before = envs.bytes_moved
        for pending in [envs.rollout_async(one, 5) for one in ([coin(), policy] if queued > 1 else [policy])]:
            pending.result()
        return round((envs.bytes_moved - before) / 800_000)

    a, b, c = (Policy(lambda seen, w=w: (seen[:, 0] > w[0]) * 1) for w in noise.random((3, 100_000)))
    assert [cost(a), cost(a), cost(b), cost(a), cost(c, queued=2)] == [1, 0, 1, 0, 1]


@slow
def test_the_next_rollout_runs_while_the_last_one_travels_and_the_learner_works(shared_box, tmp_path):
    marks, local = tmp_path / "marks", sync(Walk, 1)
    with (
        Relay(shared_box.address) as relay,
        farm_client.make_vec(Walk, 1, relay.address, pause=1e-3, marks=str(marks)) as envs,
    ):
        envs.reset(seed=0)
        relay.drop_replies = True
        pending = [envs.rollout_async(coin(3), 30) for _ in range(3)]
        wait_until(lambda: marks.read_text().count("stepping") > 50)  # more than the first has
        relay.drop_replies = False
        relay.cut()
        wait_until(lambda: pending[2].wait())
        seen, _ = local.reset(seed=0)
        for one in pending:
            seen = check(one.result(), local, seen)


def kill_a_worker(box):
    wait_until(lambda: any(worker["pid"] for worker in box.held()))
    victim = next(worker for worker in box.held() if worker["pid"])
    os.kill(victim["pid"], signal.SIGKILL)
    wait_until(lambda: victim["name"] not in [worker["name"] for worker in box.held()])


def undisturbed(address, env, policy, mode, **kwargs):
    with farm_client.make_vec(env, 4, address, autoreset_mode=mode, **kwargs) as envs:
        envs.reset(seed=2)
        return [whole(envs.rollout(policy, 40)) for _ in range(6)]


@slow
@pytest.mark.filterwarnings("ignore:.*moved to a new worker")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault", ["kill", "cut", "recycle", "drain"])
@pytest.mark.parametrize("env", ["CartPole-v1", "sims:Walk-v0"])
def test_faults_in_mid_rollout_change_nothing_under_replay(address, serve, env, fault, mode):
    boxes = [serve("--allow-code", *["--recycle-resets", 2] * (fault == "recycle"))]
    slowly = [partial(gymnasium.wrappers.TransformReward, func=lambda r: time.sleep(1e-3) or r)]
    known = env == "CartPole-v1"
    policy = counting(2 if known else 3)
    kwargs = {} if known else {"remember": fault in ("kill", "cut"), "journal_bytes": 20_000}
    expected = undisturbed(address, env, policy, mode, **kwargs)
    with Relay(boxes[0].address) as relay:
        boxes += [serve("--allow-code")] if fault == "drain" else []
        fleet = [relay.address, *(box.address for box in boxes[1:])]
        options = {"on_crash": "replay", "envs_per_worker": 2, "wrappers": [] if known else slowly, **kwargs}
        with farm_client.make_vec(env, 4, fleet, autoreset_mode=mode, **options) as envs:
            envs.reset(seed=2)
            results, pending = [], envs.rollout_async(policy, 40)
            for number in range(6):
                following = envs.rollout_async(policy, 40) if number < 5 else None
                strike = {
                    "kill": partial(kill_a_worker, boxes[0]),
                    "cut": relay.cut,
                    "drain": partial(boxes[0].call, "drain"),
                }.get(fault)
                if strike and number in (1, 3):
                    time.sleep(0 if known else 0.02)  # into the rollout; any other moment must do too
                    strike()
                results.append(whole(pending.result()))
                pending = following
            assert_same(results, expected)
            status = boxes[0].status()
    signs = {"kill": status["deaths"], "recycle": status["replacements"], "drain": not status["leases"]}
    assert fault == "cut" or signs[fault]


@slow
@pytest.mark.filterwarnings("ignore:.*replayed from the start")
@pytest.mark.parametrize("on_crash", ["raise", "truncate", "replay"])
def test_an_env_that_cannot_outlive_one_rollout_is_handled_as_for_steps(address, on_crash):
    with farm_client.make_vec(DiesOfLeak, 1, address, on_crash=on_crash, every=50) as envs:
        envs.reset(seed=0)
        if on_crash == "raise":
            with pytest.raises(farm_client.EnvCrashed):
                envs.rollout(coin(3), 130)
            return
        rollout, local = envs.rollout(coin(3), 130), sync(DiesOfLeak, 1)
        if on_crash == "replay":
            check(rollout, local, local.reset(seed=0)[0])
        else:
            assert (
                rollout.lengths == [130]
                and rollout.truncated.sum() == sum("env_crashed" in i for i in rollout.infos) > 1
            )


@slow
def test_each_step_has_its_own_deadline(address):
    with farm_client.make_vec(Walk, 1, address, call_timeout=2, pause=0.1) as envs:
        envs.reset(seed=0)
        assert envs.rollout(coin(3), 50).lengths == [50]
        envs.set_attr("pause", 30)
        with pytest.raises(farm_client.EnvTimeout):
            envs.rollout(coin(3), 50)


@slow
def test_an_evaluations_policy_may_take_longer_to_load_than_a_step_may(address, caplog):
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (5,)

    policy = Policy(partial(lambda _, seen: np.zeros(len(seen), int), SlowToLoad()))
    result = evaluate(farm_client.Task("CartPole-v1", call_timeout=3), policy, range(3), address, 1)
    assert [one.end for one in result.episodes] == ["terminated"] * 3
    assert "Raise call_timeout" not in caplog.text


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: np.zeros((9, 3)), "shape"),
        (lambda: np.full((2, 3), np.nan), "NaN"),
    ],
)
def test_a_policy_that_fails_is_named_and_the_finished_steps_are_kept(make_vec, fault, message):
    def fragile(seen):
        return fault() if seen[0, 1] == 6 else np.zeros((2, 3))

    envs, local = (
        make_vec(partial(Walk, length=99, leak=len(message)), 2, envs_per_worker=2),
        sync(partial(Walk, length=99), 2),
    )
    envs.reset(seed=0), local.reset(seed=0)
    with pytest.raises(farm_client.EnvError, match=f"'fragile'.*{message}") as caught:
        envs.rollout(Policy(fragile, "categorical"), 10)
    rollout = caught.value.rollout
    assert rollout.lengths.tolist() == [6, 6]
    for step in range(6):
        seen, rewards, *_ = local.step(rollout.actions[step])
        assert_same(rollout.rewards[step], rewards)
    check(envs.rollout(coin(3), 3), local, seen)


def test_what_cannot_work_is_refused_before_it_starts(make_vec):
    envs = make_vec("CartPole-v1", 2)
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.rollout(coin(), 1)
    seen, _ = envs.reset(seed=0)
    with pytest.raises(farm_client.LimitExceeded, match="Take fewer steps"):
        envs.rollout(coin(), 10**9)
    with pytest.raises(TypeError, match=r"Write Policy\(function\)"):
        envs.rollout(len, 1)
    with pytest.raises(ValueError, match="steps must be"):
        envs.rollout(coin(), 0)
    assert_same(envs.rollout(coin(), 1).observations[0], seen)
    for kwargs in ({"autoreset_mode": AutoresetMode.DISABLED}, {"native": True}):
        with pytest.raises(ValueError, match=r"Use AutoresetMode|Leave native off"):
            make_vec("CartPole-v1", 2, **kwargs).rollout(coin(), 1)


def lean(seen):
    return (seen[:, 2] + 0.02 * seen[:, 3] > 0.02) * 1, {"angle": seen[:, 2]}


@pytest.mark.parametrize("mode", MODES)
def test_collect_yields_the_same_segments_with_a_policy_on_the_farm(make_vec, mode):
    def segments(policy):
        found = {0: [], 1: [], 2: []}
        envs = make_vec("CartPole-v1", 3, autoreset_mode=mode, max_episode_steps=13, envs_per_worker=2)
        with envs, farm_client.collect(envs, policy, 5, seed=0) as collector:
            while min(map(len, found.values())) < 9:
                one = next(collector)
                found[one.env_id].append([getattr(one, name) for name in one.__slots__])
        return [own[:9] for own in found.values()]

    assert_same(segments(Policy(lean)), segments(lean))


@pytest.mark.parametrize("policy", [lean, Policy(lean)], ids=["function", "Policy"])
@pytest.mark.parametrize("mode", [*MODES, AutoresetMode.DISABLED])
def test_evaluate_plays_one_episode_for_each_seed(make_vec, policy, mode):
    seeds, local, expected = [9, 3, 3, 50, 1, 7, 8], gymnasium.make("CartPole-v1", max_episode_steps=230), []
    for seed in seeds:
        (seen, _), rewards, ended = local.reset(seed=seed), [], False
        while not ended:
            seen, reward, *flags, _ = local.step(lean(seen[None])[0][0])
            rewards, ended = [*rewards, reward], any(flags)
        expected.append((sum(rewards), len(rewards)))
    envs = make_vec("CartPole-v1", 3, autoreset_mode=mode, max_episode_steps=230, envs_per_worker=2)
    result = evaluate(envs, policy, seeds)
    assert list(zip(result.returns, result.lengths, strict=True)) == expected and len(set(expected)) > 1
    assert evaluate(envs, policy, seeds[:1]).lengths == [expected[0][1]]


@slow
@pytest.mark.parametrize("on_farm", [False, True])
def test_evaluate_plays_an_episode_again_if_a_crash_truncates_it(address, on_farm):
    def zeros(seen):
        return np.zeros(len(seen), int)

    with farm_client.make_vec(DiesOfLeak, 2, address, on_crash="truncate", every=25) as envs:
        assert evaluate(envs, Policy(zeros) if on_farm else zeros, range(9)).lengths.tolist() == [10] * 9


@slow
def test_evaluate_shows_a_progress_bar_on_a_terminal_alone(address):
    script = """
import farm_client, numpy, sims
with farm_client.make_vec(sims.Walk, 1, length=10, pause=0.1) as envs:
    farm_client.evaluate(envs, lambda seen: numpy.zeros(1, int), range(3), success=lambda info: True)
"""
    environment, (terminal, stderr) = clean_environment(FARM_ADDRESS=address), pty.openpty()
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stderr=subprocess.PIPE) as piped:
        subprocess.run([sys.executable, "-c", script], env=environment, stderr=stderr, check=True)
        assert piped.communicate()[1] == b""
    assert re.search(rb"Evaluating \[#+\] 3/3, 100% success", os.read(terminal, 1 << 16))
    os.close(terminal)
    os.close(stderr)
