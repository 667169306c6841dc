import itertools
import threading
import time
from collections import defaultdict
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate

import farm_client
from daemon_sims import Counter
from harness import CRASHED, assert_same, wait_until
from trainer_sims import Nested

MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]


def always(action, **extras):
    def policy(observations):
        count = len(observations)
        return np.full(count, action), {key: np.full(count, value) for key, value in extras.items()}

    return policy


def take(segments, count):
    return list(itertools.islice(segments, count))


def counts(segments):
    """The step numbers that `Counter` showed."""
    return [int(count) for segment in segments for count in segment.observations[:, 0]]


def collector_threads():
    return [thread for thread in threading.enumerate() if thread.name == "farm-collector"]


@pytest.fixture
def counters(reusing_box, tmp_path):
    """Makes vectors of `Counter`, each env in a worker of its own."""
    made = []

    def make(count=1, **options):
        factory = partial(Counter, str(tmp_path))
        made.append(farm_client.make_vec(factory, count, reusing_box.address, **options))
        return made[-1]

    yield make
    (tmp_path / "go").touch()
    for envs in made:
        envs.close()
    wait_until(lambda: not collector_threads(), what="the collector's thread to end")


def assert_replays_locally(segments, envs, make_env, n_steps, seed):
    """Plays each env's recorded actions on a plain local env, which knows of no autoreset."""
    locals_ = [make_env() for _ in range(envs.num_envs)]
    seen = [env.reset(seed=seed + index)[0] for index, env in enumerate(locals_)]
    batched = partial(gymnasium.vector.utils.batch_space, n=1)
    for segment in segments:
        env, index = locals_[segment.env_id], segment.env_id
        observations = list(iterate(batched(env.observation_space), segment.observations))
        actions = list(iterate(batched(env.action_space), segment.actions))
        assert (
            len(observations) == len(actions) == len(segment.infos) == len(segment.versions) == len(segment)
        )
        ended = False
        for step, action in enumerate(actions):
            assert not ended
            np.testing.assert_equal(observations[step], seen[index])
            seen[index], reward, terminated, truncated, info = env.step(action)
            assert (segment.rewards[step], segment.infos[step]) == (reward, info)
            ended = terminated or truncated
        np.testing.assert_equal(segment.next_observation, seen[index])
        assert_same((segment.terminated, segment.truncated), (terminated, truncated))
        assert len(segment) == n_steps or (ended and len(segment) < n_steps)
        if ended:
            seen[index] = env.reset()[0]


def take_from_all(segments, count, each):
    """Until every env has given `each`, however unevenly the workers are scheduled."""
    taken, given = [], np.zeros(count)
    while given.min() < each:
        taken.append(next(segments))
        given[taken[-1].env_id] += 1
    return taken


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("batch_size", "n_steps"), [(None, 5), (3, 4), (2, 1), (1, 50)])
def test_segments_are_each_envs_own_trajectory(reusing_box, mode, batch_size, n_steps):
    rng, sizes = np.random.default_rng(0), set()

    def policy(observations):
        sizes.add(len(observations))
        return rng.integers(2, size=len(observations)), {"seen": observations, "angle": observations[:, 2]}

    options = {
        "autoreset_mode": mode,
        "batch_size": batch_size,
        "envs_per_worker": 2,
        "max_episode_steps": 18,
    }
    with (
        farm_client.make_vec("CartPole-v1", 4, reusing_box.address, **options) as envs,
        farm_client.collect(envs, policy, n_steps, seed=7) as segments,
    ):
        taken = take_from_all(segments, 4, 100 // min(n_steps, 10))
    assert_replays_locally(taken, envs, partial(gymnasium.make, "CartPole-v1", 18), n_steps, 7)
    assert sizes == {batch_size or 4}
    assert {(True, False), (False, True)} <= {(one.terminated, one.truncated) for one in taken}
    for segment in taken:
        assert_same(segment.extras, {"seen": segment.observations, "angle": segment.observations[:, 2]})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("with_extras", [False, True])
def test_dict_tuple_and_text_spaces_and_infos_are_kept(reusing_box, mode, with_extras):
    rng = np.random.default_rng(0)

    def policy(observations):
        actions = rng.integers(3, size=2), {"push": rng.uniform(-1, 1, (2, 2))}
        return (actions, {"push": observations["a"][0]}) if with_extras else actions

    options = {"autoreset_mode": mode, "batch_size": 2, "envs_per_worker": 2}
    with (
        farm_client.make_vec(Nested, 3, reusing_box.address, **options) as envs,
        farm_client.collect(envs, policy, 3, seed=1) as segments,
    ):
        taken = take_from_all(segments, 3, 20)
    assert_replays_locally(taken, envs, Nested, 3, 1)
    for segment in taken:
        assert list(segment.observations) == ["z", "a"]
        assert segment.actions[1]["push"].dtype == np.float64  # as the env got it
        assert type(segment.next_observation["a"][0]) is np.int64
        assert_same(segment.extras, {"push": segment.observations["a"][0]} if with_extras else {})


def test_a_native_vector_env_gives_whole_episodes(reusing_box):
    with (
        farm_client.make_vec("CartPole-v1", 4, reusing_box.address, native=True, batch_size=2) as envs,
        farm_client.collect(envs, always(1), 100, seed=0) as segments,
    ):
        for episode in take_from_all(segments, 4, 3):
            assert episode.terminated and episode.rewards.all()
            assert np.abs(episode.observations[0]).max() <= 0.05
            assert episode.next_observation[2] < -0.2


def test_the_policy_and_the_learner_may_edit_their_arrays(counters):
    actions, values = np.zeros(1, np.int64), np.zeros((1, 2))

    def policy(observations):
        actions[:], values[:] = observations[0, 0], observations
        observations[:] = -1
        return actions, {"value": values}

    with farm_client.collect(counters(), policy, 3, max_queued=1) as segments:
        for start in range(0, 30, 3):
            segment, expected = next(segments), list(range(start, start + 3))
            assert (
                counts([segment]) == list(segment.actions) == list(segment.extras["value"][:, 1]) == expected
            )
            segment.next_observation[:] = -2


def test_a_slow_env_holds_up_no_other(counters, tmp_path):
    envs = counters(2, batch_size=1)
    envs.set_attr("stall_at", [1, None])
    with farm_client.collect(envs, always(0), 2) as segments:
        assert {segment.env_id for segment in take(segments, 20)} == {1}
        (tmp_path / "go").touch()
        assert counts([next(one for one in segments if one.env_id == 0)]) == [0, 1]


def test_it_steps_unasked_until_the_queue_is_full_and_drops_nothing(counters):
    calls = []

    def policy(observations):
        calls.append(observations)
        return [0]

    with farm_client.collect(counters(), policy, 2, max_queued=3) as segments:
        wait_until(lambda: len(calls) >= 8)  # three segments in the queue, and one that waits for room
        time.sleep(0.1)
        assert len(calls) == 8
        assert counts(take(segments, 10)) == list(range(20))


def test_each_step_records_the_version_that_chose_its_action(counters):
    taken = []
    with farm_client.collect(counters(2, batch_size=1), always(0), 7) as segments:
        for version in range(1, 20):
            taken += take(segments, 2)
            assert segments.set_policy(always(version)) == version == segments.version
        while taken[-1].versions[-1] < 19:
            taken.append(next(segments))
    assert taken[0].versions[0] == 0
    for segment in taken:
        assert_same(segment.versions, segment.actions)


def test_a_segment_spans_versions_unless_their_extras_differ(counters):
    started = threading.Event()
    policies = [always(1), always(2, value=0.5), always(3, value=0.25), always(4, value=0.0)]

    def swapping(policy, observations):
        started.wait()
        if policies:
            segments.set_policy(partial(swapping, policies.pop(0)))
        return policy(observations)

    with farm_client.collect(counters(), partial(swapping, always(0)), 4) as segments:
        started.set()
        first, second = take(segments, 2)
    assert (list(first.versions), first.extras, first.next_observation) == ([0, 1], {}, 2)
    assert not first.terminated and not first.truncated
    assert (list(second.versions), list(second.extras["value"])) == ([2, 3, 4, 4], [0.5, 0.25, 0, 0])


def test_pause_waits_for_the_policy_and_resume_loses_nothing(counters):
    inside, calls, envs = threading.Event(), [], counters()

    def policy(observations):
        inside.set()
        time.sleep(0.05 * (not calls))
        calls.append(observations)
        return [0]

    with farm_client.collect(envs, policy, 1) as segments:
        inside.wait()
        segments.pause()
        assert (before := len(calls))
        taken = list(iter(partial(segments.get, 0.1), None))
        assert envs.get_attr("count") == (before,) == (len(calls),)
        segments.resume()
        taken += take(segments, 10)
    assert counts(taken) == list(range(len(taken)))


def test_the_policy_may_pause_and_close_its_own_collector(counters):
    started = threading.Event()

    def policy(observations):
        started.wait()
        (segments.close if observations[0, 0] else segments.pause)()
        return [0]

    with farm_client.collect(counters(), policy) as segments:
        started.set()
        assert segments.get(0.1) is None
        wait_until(lambda: segments.resume() or not collector_threads())
        assert list(segments) == []


def test_several_readers_get_each_segment_once(counters):
    taken = defaultdict(list)
    with farm_client.collect(counters(), always(0), 1, max_queued=1) as segments:
        readers = [threading.Thread(target=lambda n=n: taken[n].extend(take(segments, 50))) for n in range(4)]
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()
    assert sorted(counts(itertools.chain(*taken.values()))) == list(range(200))


@pytest.mark.parametrize(
    ("raised", "expected"), [(KeyError, KeyError), (SystemExit, SystemExit), (StopIteration, RuntimeError)]
)
def test_the_policys_error_follows_the_segments_that_were_complete(counters, raised, expected):
    def policy(observations):
        if observations[0, 0] == 5:
            raise raised
        return [0]

    with farm_client.collect(counters(), policy, 2) as segments:
        assert counts(take(segments, 2)) == [0, 1, 2, 3]
        for _ in range(2):
            with pytest.raises(expected):
                next(segments)


def test_an_envs_error_reaches_the_reader_and_the_envs_can_be_used_again(counters):
    envs = counters(2, batch_size=1)
    envs.set_attr("raise_at", [None, 3])
    with (
        farm_client.collect(envs, always(0)) as segments,
        pytest.raises(farm_client.EnvError, match=r"Env 1 .* the simulator gave up"),
    ):
        list(segments)
    with farm_client.collect(envs, always(0), options={"count": 10}) as segments:
        assert counts(take(segments, 1)) == [10, 11, 12, 13, 14]


def test_an_error_that_nobody_read_is_logged(counters, caplog):
    with farm_client.collect(counters(), lambda observations: 1 / 0):
        wait_until(lambda: not collector_threads())
    assert "ZeroDivisionError" in caplog.text


def test_a_workers_death_reaches_the_reader(counters):
    envs = counters()
    envs.set_attr("die_at", 3)
    with farm_client.collect(envs, always(0)) as segments, pytest.raises(farm_client.EnvCrashed):
        next(segments)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_death_that_truncates_ends_the_segment_and_collecting_goes_on(counters, mode):
    envs = counters(on_crash="truncate", autoreset_mode=mode)
    envs.set_attr("die_at", 13)
    with farm_client.collect(envs, always(0), options={"count": 10}) as segments:
        cut, following = take(segments, 2)
    assert (counts([cut]), cut.next_observation, list(cut.rewards)) == ([10, 11, 12], 12, [1, 1, 0])
    assert (cut.terminated, cut.truncated, cut.infos[-1]) == (False, True, CRASHED)
    assert counts([following]) == [0, 1, 2, 3, 4]


def test_pause_and_close_do_not_wait_for_a_slow_step(counters, tmp_path):
    envs = counters()
    envs.set_attr("stall_at", 1)
    segments = farm_client.collect(envs, always(0))
    reader = threading.Thread(target=list, args=(segments,))
    reader.start()
    wait_until((tmp_path / "stalled").exists)
    segments.pause()
    segments.resume()
    segments.close()
    reader.join()
    wait_until(lambda: not collector_threads(), 20)  # while the env is still stalled
    (tmp_path / "go").touch()
    assert envs.reset(options={"count": 5})[0] == 5
    assert envs.step([0])[0] == 6


def test_close_gives_up_on_a_stuck_policy_which_then_leaves_the_envs_alone(counters):
    inside, go, envs = threading.Event(), threading.Event(), counters()
    with farm_client.collect(envs, lambda observations: (inside.set(), go.wait(), [0])[-1]):
        inside.wait()
    go.set()
    wait_until(lambda: not collector_threads())
    assert envs.get_attr("count") == (0,)


def test_closing_the_envs_first_ends_collecting_with_an_error(counters):
    envs = counters()
    with farm_client.collect(envs, always(0)) as segments, pytest.raises(farm_client.LeaseLost):
        next(segments)
        envs.close()
        list(segments)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return actions"),
        ([0, 0], r"shape \(1,\), not \(2,\)"),
        (([0], [0.5]), "actions and a dict of extras"),
        (([0], {"value": 0.5}), "extra 'value' must have a row for each of the 1 envs"),
    ],
)
def test_a_malformed_result_of_the_policy_is_named(counters, result, message):
    with (
        farm_client.collect(counters(), lambda _: result) as segments,
        pytest.raises(ValueError, match=message),
    ):
        next(segments)


def test_bad_arguments_are_refused_at_once(counters):
    envs, policy = counters(), always(0)
    with pytest.raises(TypeError, match="make_vec, not a SyncVectorEnv"):
        farm_client.collect(gymnasium.make_vec("CartPole-v1", 1, "sync"), policy)
    with pytest.raises(ValueError, match="NEXT_STEP or SAME_STEP"):
        farm_client.collect(counters(autoreset_mode=AutoresetMode.DISABLED), policy)
    with pytest.raises(TypeError, match="policy must be a function"):
        farm_client.collect(envs, None)
    for name in ("n_steps", "max_queued"):
        with pytest.raises(ValueError, match=f"{name} must be a whole number"):
            farm_client.collect(envs, policy, **{name: 0})
    with farm_client.collect(envs, policy) as segments:
        with pytest.raises(ValueError, match="have a collector already"):
            farm_client.collect(envs, policy)
        with pytest.raises(TypeError, match="policy must be a function"):
            segments.set_policy(3)
        assert counts(take(segments, 1)) == [0, 1, 2, 3, 4]
