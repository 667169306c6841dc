"""`send` and `recv`: results in the order that they come."""

import os
import signal
import threading
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import farm_client
from farm_client import EnvError
from harness import assert_same, play_alike, sync, wait_until
from sims import Gated, Walk, fail_on_one, fresh

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("name", "count", "batch_size", "envs_per_worker", "mode"),
    [
        ("CartPole-v1", 8, 4, None, AutoresetMode.NEXT_STEP),
        ("CartPole-v1", 7, 3, 4, AutoresetMode.SAME_STEP),
        ("Taxi-v4", 6, 5, 2, AutoresetMode.NEXT_STEP),
        ("Blackjack-v1", 4, 1, 2, AutoresetMode.SAME_STEP),
    ],
)
def test_first_ready_keeps_each_envs_trajectory_exact_and_starves_none(
    make_vec, name, count, batch_size, envs_per_worker, mode
):
    envs = make_vec(name, count, batch_size=batch_size, envs_per_worker=envs_per_worker, autoreset_mode=mode)
    twins = [sync(name, 1, mode) for _ in range(count)]
    expected, steps = {}, defaultdict(int)
    for index, twin in enumerate(twins):
        observation, info = twin.reset(seed=index)
        expected[index] = observation, np.zeros(1), np.zeros(1, bool), np.zeros(1, bool), info
    random = np.random.default_rng(0)
    envs.async_reset(seed=0)
    while min(steps[index] for index in range(count)) < 40:
        observations, *columns, info = envs.recv()
        ids = info["env_id"]
        assert len(set(ids)) == len(ids) == batch_size
        actions = random.integers(2, size=batch_size)
        for row, index in enumerate(ids):
            own = slice(row, row + 1)
            seen = tuple(part[own] for part in observations) if name == "Blackjack-v1" else observations[own]
            assert_same((seen, *(column[own] for column in columns)), expected[index][:4])
            for key in info.keys() & {"prob", "action_mask", "final_obs"}:
                assert info[f"_{key}"][row] == (key in expected[index][4])
                if info[f"_{key}"][row]:
                    assert_same(info[key][own], expected[index][4][key])
            expected[index] = twins[index].step(actions[own])
            steps[index] += 1
        order = random.permutation(batch_size)
        envs.send(actions[order], ids[order])
        actions[:] = -1  # the caller may reuse its arrays


def test_a_slow_env_holds_up_no_other_worker(make_vec):
    envs = make_vec([fresh(Walk, pause=100), fresh(Walk), fresh(Walk)], batch_size=1)
    envs.reset()
    envs.send([0, 0, 0])
    for _ in range(50):
        ids = envs.recv()[4]["env_id"]
        assert ids[0] != 0
        envs.send([0], ids)


def test_first_ready_refuses_what_could_never_work(make_vec):
    envs = make_vec(fresh(on_step=fail_on_one), 4, envs_per_worker=2, batch_size=2)
    with pytest.raises(ValueError, match="async_reset first"):
        envs.recv()
    envs.reset()
    for ids, complaint in (
        ([1, 1], "twice"),
        ([0, 4], "between 0 and 3"),
        ([0.5, 1], "indices"),
        ([0], "shape"),
    ):
        with pytest.raises(ValueError, match=complaint):
            envs.send([0, 0], ids)
    envs.send([0, 1, 0], [0, 1, 2])
    with pytest.raises(ValueError, match=r"Envs \[2\] have a step under way"):
        envs.send([0], [2])
    with pytest.raises(ValueError, match="recv"):
        envs.step([0] * 4)
    with pytest.raises(EnvError, match="Env 1 "):
        envs.recv()
    assert sorted(envs.recv()[4]["env_id"]) == [0, 2]
    with pytest.raises(ValueError, match="only 0 are out"):
        envs.recv()


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["crash", "renew"])
def test_a_worker_that_is_being_replaced_holds_up_no_other(serve, tmp_path, cause):
    box, gate = serve("--import", "sims"), tmp_path / "gate"
    kwargs = [{"gate": str(gate), "length": 3}, {"gate": None, "length": 10**9}]
    twin = sync(lambda: Walk(length=3, remember=False), 1)
    with farm_client.make_vec(
        "Gated-v0", 2, box.address, env_kwargs=kwargs, remember=False, batch_size=1, on_crash="replay"
    ) as envs:
        envs.reset(seed=0)
        twin.reset(seed=0)
        gate.touch()
        os.kill(envs.call("pid")[0], signal.SIGKILL) if cause == "crash" else box.call("renew")
        envs.send([0, 0])
        while_it_starts = after = 0
        while after < 5:
            *step, info = envs.recv()
            if info["env_id"][0] == 0:
                assert_same(step, list(twin.step([0])[:4]))
                after += not gate.exists()
            elif gate.exists() and gate.read_text() and (while_it_starts := while_it_starts + 1) == 50:
                gate.unlink()
            envs.send([0], info["env_id"])


@pytest.mark.slow
def test_closing_a_collector_does_not_wait_for_a_worker_that_is_being_replaced(address, tmp_path):
    gate = tmp_path / "gate"
    factory = partial(Gated, str(gate), remember=False)
    with farm_client.make_vec(factory, 1, address, on_crash="truncate") as envs:
        (pid,) = envs.call("pid")
        with farm_client.collect(envs, lambda observations: [0], max_queued=10**6):
            gate.touch()
            os.kill(pid, signal.SIGKILL)
            wait_until(gate.read_text)
        wait_until(lambda: "farm-collector" not in [thread.name for thread in threading.enumerate()], 20)
        gate.unlink()
        play_alike(envs, sync(factory, 1), 5)
