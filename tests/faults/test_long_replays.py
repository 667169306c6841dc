"""A replay of any env is bounded, however long the run has been."""

import logging
import warnings

import numpy as np
import pytest

import farm_client
from forking_sims import DiesOfLeak, Global
from harness import CRASHED, Relay, assert_same, play_alike, sync, wait_until
from sims import Walk

pytestmark = pytest.mark.slow

AFRESH = "was replayed from the start of its episode"


@pytest.fixture
def box(serve):
    return serve("--import", "sims,forking_sims")


def journal_length(env):
    return len(env._driver.leases[0].journal.entries)


def test_after_a_million_steps_a_kill_costs_no_bit_and_the_journal_has_not_grown(box):
    local, actions, lengths = sync(lambda: Walk(length=200), 32), np.arange(32) % 3, []
    options = {"envs_per_worker": 32, "on_crash": "replay", "journal_bytes": 8 << 20, "length": 200}
    with farm_client.make_vec("Walk-v0", 32, box.address, **options) as envs:
        envs.reset(seed=0), local.reset(seed=0)
        for _ in range(31_500):
            envs.step(actions), local.step(actions)
            lengths.append(journal_length(envs))
        assert max(lengths) < 4000 and box.status()["replay_snapshots"] <= 2
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            box.kill_worker()
            for _ in range(500):
                assert_same(envs.step(actions), local.step(actions))
    wait_until(lambda: not box.processes("snapshots"))


def test_kills_at_many_points_between_snapshots_cost_no_bit_even_with_the_daemon_down_meanwhile(box):
    def fault(step):
        if step == 300:
            box.kill()
        elif step == 500:
            box.start()
        elif step % 41 == 40 and not 300 < step < 500:
            box.kill_worker()

    with farm_client.make(
        "forking_sims:Global-v0", box.address, on_crash="replay", journal_bytes=50_000
    ) as env:
        play_alike(env, Global(), 800, before_step=fault)
        assert journal_length(env) < 60


@pytest.mark.parametrize(("pipe", "count"), [(False, None), (True, None), (False, 3)])
def test_a_simulator_that_dies_of_its_leak_trains_on_with_no_truncation(box, pipe, count):
    kwargs = {"on_crash": "replay", "every": 1000, "pipe": pipe, "journal_bytes": 400_000, "length": 37}
    if count:
        env, local = (
            farm_client.make_vec("DiesOfLeak-v0", 3, box.address, envs_per_worker=3, **kwargs),
            sync(lambda: DiesOfLeak(length=37), 3),
        )
    else:
        env, local = farm_client.make("DiesOfLeak-v0", box.address, **kwargs), DiesOfLeak(length=37)
    with env, pytest.warns(UserWarning) as caught:
        play_alike(env, local, 3500 // (count or 1))
    assert sum(AFRESH in str(one.message) for one in caught) == 1 and box.status()["deaths"] >= 3


def test_a_network_that_is_down_for_longer_than_the_grace_time_costs_no_bit(serve):
    box = serve("--import", "sims", "--grace", 0.5)

    def fault(step):
        if step == 205:
            env.snapshot()
            relay.refuses = True
            relay.cut()
            wait_until(lambda: not box.status()["snapshots"], what="the farm to take the holder for gone")
            relay.refuses = False

    with (
        Relay(box.address) as relay,
        farm_client.make("Walk-v0", relay.address, on_crash="replay", journal_bytes=50_000) as env,
    ):
        play_alike(env, Walk(), 300, before_step=fault)


def test_a_lost_snapshot_leaves_the_episodes_checkpoint(box):
    def fault(step):
        if step == 205:
            box.kill_processes("snapshots")
            wait_until(lambda: not box.processes("snapshots"))
            box.kill_worker()

    options = {"on_crash": "replay", "journal_bytes": 50_000, "remember": False}
    with farm_client.make("Walk-v0", box.address, **options) as env, pytest.warns(UserWarning, match=AFRESH):
        play_alike(env, Walk(remember=False), 300, before_step=fault)


def test_a_restored_env_that_loses_its_snapshot_too_is_truncated_and_the_log_says_why(box, caplog):
    with farm_client.make("Walk-v0", box.address, on_crash="replay") as env:
        env.reset(seed=0)
        env.restore(env.snapshot())
        box.kill_processes("snapshots")
        wait_until(lambda: not box.processes("snapshots"))
        box.kill_worker()
        assert env.step(0)[4] == CRASHED
    assert "the snapshot for its replay is gone too, so its episodes end" in caplog.text


def test_a_history_that_does_not_fit_the_deadline_is_given_up_for_the_episode(box, tmp_path, caplog):
    marks = tmp_path / "marks"
    options = {"on_crash": "replay", "call_timeout": 1, "remember": False, "pause": 0.01, "marks": str(marks)}
    with (
        farm_client.make("Outside-v0", box.address, **options) as env,
        pytest.warns(UserWarning, match=AFRESH),
    ):
        play_alike(env, Walk(remember=False), 310, before_step=lambda step: step == 305 and box.kill_worker())
    assert marks.read_text().count("stepping") < 310 + 100
    assert "and may take 1, so it starts from each episode's reset" in caplog.text


def test_an_episode_that_does_not_fit_the_deadline_is_truncated(box, caplog):
    options = {
        "on_crash": "replay",
        "call_timeout": 3,
        "acquire_timeout": 3,  # a build has no longer than the replay
        "pause": 0.03,
        "length": 999,
    }
    with farm_client.make("Outside-v0", box.address, **options) as env:
        env.reset(seed=0)
        for _ in range(150):
            env.step(0)
        box.kill_worker()
        assert env.step(0)[3:] == (True, CRASHED)
    assert "Raise call_timeout to wait for it" in caplog.text


def test_slow_steps_get_a_snapshot_before_their_replay_would_pass_the_deadline(box):
    with farm_client.make("Walk-v0", box.address, on_crash="replay", call_timeout=1, pause=0.01) as env:
        play_alike(env, Walk(), 260, before_step=lambda step: step == 255 and box.kill_worker())
        assert journal_length(env) < 100


def test_a_long_replay_logs_its_progress(box, caplog):
    with farm_client.make("Outside-v0", box.address, on_crash="replay", pause=0.01) as env:
        play_alike(env, Walk(), 310, before_step=lambda step: step == 305 and box.kill_worker())
    assert any(
        "replayed" in r.message and "of 336 calls" in r.message
        for r in caplog.records
        if r.levelno >= logging.INFO
    )


def test_a_recycle_never_starts_from_a_snapshot(serve):
    box = serve("--import", "sims,forking_sims", "--recycle-resets", 5)
    with (
        farm_client.make(
            "DiesOfLeak-v0", box.address, on_crash="replay", journal_bytes=20_000, every=60
        ) as env,
        pytest.warns(UserWarning, match="moved to a new worker"),
    ):
        play_alike(env, DiesOfLeak(), 199)  # the next step would end in a move, which frees the snapshots
        assert box.status()["replay_snapshots"] and not box.status()["crashes"]
