"""A signal handler may run between any two lines of the client. These tests try each line in turn."""

import contextlib
import gc
import os
import signal
from functools import partial

import numpy as np
import psutil
import pytest
from gymnasium.error import NoAsyncCallError

import farm
import farm_client
from farm_client import LeaseLost
from harness import Relay, assert_same, play_alike, sync, wait_until
from interrupts import each_line, interrupt, run_with
from sims import Pictures, Walk, fresh

ACTIONS = np.ones(4, int)
ENDLESS = {"length": 10**9}
slow = partial(pytest.param, marks=pytest.mark.slow)
pytestmark = pytest.mark.filterwarnings("ignore")

STEP_PATH = {
    "core/journal.py", "core/lease.py", "core/stream.py", "protocol/flat.py", "protocol/frames.py",
    "protocol/replies.py", "transport/driver.py", "transport/polling.py", "transport/wire.py",
}  # fmt: skip
VECTOR_PATH = STEP_PATH | {
    "vector/__init__.py",
    "vector/lockstep.py",
    "vector/shard.py",
    "protocol/transitions.py",
    "protocol/infos.py",
}


def kill_workers(pids):
    for pid in set(pids):
        os.kill(pid, signal.SIGKILL)


def step_once(envs, line):
    """One step's result, whichever line Ctrl-C lands on. Also the file of that line."""
    results = []
    file = run_with(interrupt, line, lambda: results.append(envs.step(ACTIONS)))
    if not results:
        try:
            results.append(envs.step_wait())
        except NoAsyncCallError:  # it had not begun
            results.append(envs.step(ACTIONS))
    return results[0], file


@pytest.mark.slow
@pytest.mark.parametrize(("sim", "mode"), [(Walk, "NextStep"), (Pictures, "NextStep"), (Walk, "SameStep")])
def test_lockstep_loses_and_repeats_nothing_and_then_replays_exactly(make_vec, sim, mode):
    envs = make_vec(fresh(sim, length=7), 4, envs_per_worker=2, on_crash="replay", autoreset_mode=mode)
    local, pids = sync(partial(sim, length=7), 4, mode), envs.call("pid")
    play_alike(envs, local, 4)

    def attempt(line):
        result, file = step_once(envs, line)
        assert_same(result, local.step(ACTIONS))
        return file

    assert each_line(attempt) >= VECTOR_PATH | ({"protocol/compression.py"} if sim is Pictures else set())
    kill_workers(pids)
    assert_same(envs.step(ACTIONS), local.step(ACTIONS))


@pytest.mark.slow
def test_a_trainer_that_just_steps_on_finds_its_envs_in_step(make_vec):
    envs = make_vec(fresh(Walk, **ENDLESS), 4, envs_per_worker=2)
    envs.reset()
    times = [0]

    def attempt(line):
        file = run_with(interrupt, line, partial(envs.step, ACTIONS))
        (time,) = set(envs.step(ACTIONS)[4]["time"])
        assert time - times[-1] in (1, 2)
        times.append(time)
        return file

    each_line(attempt)


@pytest.mark.slow
def test_one_env_runs_each_step_once_at_most_and_then_replays_exactly(reusing_box):
    local = Walk(**ENDLESS)
    with farm_client.make(fresh(Walk, **ENDLESS), reusing_box.address, on_crash="replay") as env:
        pid = env.call("pid")
        play_alike(env, local, 4)

        def attempt(line):
            file = run_with(interrupt, line, partial(env.step, 1))
            step = env.step(2)
            if step[4]["time"] == local.time + 2:
                local.step(1)
            assert_same(step, local.step(2))
            pending = env.step_async(0)
            run_with(interrupt, line, pending.result)
            assert_same(pending.result(), local.step(0))
            return file

        assert each_line(attempt) >= STEP_PATH | {"env.py", "protocol/values.py"}
        kill_workers([pid])
        assert_same(env.step(1), local.step(1))


@pytest.mark.parametrize("batch_size", [2, slow(3), slow(1)])
def test_first_ready_delivers_each_row_once(make_vec, batch_size):
    envs = make_vec(fresh(Walk, length=7), 4, envs_per_worker=2, batch_size=batch_size, on_crash="replay")
    twins, pids = [sync(partial(Walk, length=7), 1) for _ in range(4)], envs.call("pid")
    expected = [twin.reset(seed=index)[0][0] for index, twin in enumerate(twins)]
    envs.async_reset(seed=0)

    def attempt(line):
        received, sent = [], []
        files = [run_with(interrupt, line, lambda: received.append(envs.recv()))]
        observations, *_, info = received[0] if received else envs.recv()
        for observation, index in zip(observations, info["env_id"], strict=True):
            assert_same(observation, expected[index])
            expected[index] = twins[index].step([1])[0][0]
        send = partial(envs.send, ACTIONS[:batch_size], info["env_id"])
        files.append(run_with(interrupt, line, lambda: sent.append(send())))
        if not sent:
            try:
                send()
            except ValueError as error:  # then all of it had been sent
                assert f"Envs {info['env_id'].tolist()} have a step under way" in str(error)
        return files[line % 2] or files[0] or files[1]

    assert each_line(attempt) >= {"vector/first_ready.py", "transport/driver.py", "core/lease.py"}
    kill_workers(pids)
    for _ in range(10):
        attempt(-1)


@pytest.mark.slow
def test_an_interrupt_while_a_stream_is_reconnected_loses_nothing(reusing_box):
    local = sync(partial(Walk, **ENDLESS), 4)
    with (
        Relay(reusing_box.address) as relay,
        farm_client.make_vec(fresh(Walk, **ENDLESS), 4, relay.address, envs_per_worker=2) as envs,
    ):
        play_alike(envs, local, 4)

        def attempt(line):
            relay.cut()
            result, file = step_once(envs, line)
            assert_same(result, local.step(ACTIONS))
            return file

        assert each_line(attempt) >= {"transport/procedures.py", "support/parallel.py"}


@pytest.mark.slow
def test_an_interrupt_while_envs_move_loses_nothing():
    # Threads stand in for the workers, since hundreds are started here.
    local = sync(lambda: Walk(length=1, remember=False), 4, "SameStep")
    with (
        farm.local(isolation="thread", recycle_resets=1) as box,
        farm_client.make_vec(
            Walk, 4, box.address, envs_per_worker=4, length=1, remember=False, autoreset_mode="SameStep"
        ) as envs,
    ):
        play_alike(envs, local, 2)

        def attempt(line):
            result, file = step_once(envs, line)
            assert_same(result, local.step(ACTIONS))
            return file

        assert "transport/procedures.py" in each_line(attempt)


@pytest.mark.slow
def test_closing_in_a_signal_handler_ends_the_step_or_lets_it_finish(make_vec):
    def attempt(line):
        envs, local = make_vec(fresh(Walk), 2, envs_per_worker=2), sync(Walk, 2)
        play_alike(envs, local, 4)

        def step():
            with contextlib.suppress(LeaseLost):
                assert_same(envs.step(ACTIONS[:2]), local.step(ACTIONS[:2]))

        file = run_with(envs.close, line, step)
        envs.close()
        return file

    each_line(attempt)


def test_the_collector_yields_each_segment_once(make_vec):
    envs, twin = make_vec(fresh(Walk, **ENDLESS), 1), Walk(**ENDLESS)
    twin.reset(seed=0)
    with farm_client.collect(envs, lambda _: [1], 1, seed=0) as segments:

        def attempt(line):
            taken = []
            file = run_with(interrupt, line, lambda: taken.append(next(segments)))
            assert_same((taken or [next(segments)])[0].next_observation, twin.step(1)[0])
            return file

        assert each_line(attempt, at_least=5) == {"collector.py"}


@pytest.mark.slow
def test_a_second_close_finishes_an_interrupted_one(serve):
    box = serve("--reuse")

    def attempt(line):
        env = farm_client.make("CartPole-v1", box.address)
        file = run_with(interrupt, 11 * line, env.close)
        env.close()
        assert not box.held()
        gc.collect()
        wait_until(lambda: not connections())  # a thread has taken over the call that was interrupted
        return file

    def connections():
        return [one for one in psutil.Process().net_connections() if one.raddr[1:] == (box.port,)]

    assert "core/workers.py" in each_line(attempt, at_least=10)


@pytest.mark.slow
def test_the_sb3_adapter_steps_all_envs_once_or_not_at_all(reusing_box):
    factory, local = fresh(Walk, **ENDLESS), sync(partial(Walk, **ENDLESS), 4)
    with farm_client.sb3.make_vec_env(factory, 4, reusing_box.address, 0, envs_per_worker=2) as envs:
        assert_same(envs.reset(), local.reset(seed=0)[0])

        def attempt(line):
            file = run_with(interrupt, line, partial(envs.step, ACTIONS))
            observations, *_, infos = envs.step(ACTIONS * 2)
            if infos[0]["time"] == local.envs[0].time + 2:
                local.step(ACTIONS)
            assert_same(observations, local.step(ACTIONS * 2)[0])
            return file

        assert "sb3/vec_env.py" in each_line(attempt)


@pytest.mark.slow
def test_a_game_takes_each_step_once_at_most(address):
    name = "pettingzoo.classic.rps_v2"
    with farm_client.pettingzoo.parallel_env(name, address, max_cycles=10**4) as game:
        game.reset(seed=0)

        def attempt(line):
            before = game.num_moves
            file = run_with(interrupt, line, partial(game.step, {"player_0": 0, "player_1": 0}))
            assert game.step({"player_0": 1, "player_1": 0})[1] == {"player_0": 1, "player_1": -1}
            assert game.num_moves - before in (1, 2)
            return file

        assert "pettingzoo.py" in each_line(attempt)
