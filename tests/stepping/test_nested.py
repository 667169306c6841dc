"""Trees of arrays, as robots observe and act, are exact and cost no parsing and one copy."""

import asyncio
import copy
import os
import signal
from functools import partial

import numpy as np
import pytest
from gymnasium.wrappers import TransformObservation

import farm_client
import farm_client.aio
from farm_client.core import stream
from farm_client.protocol import batches, flat
from farm_client.protocol.frames import FrameReader
from farm_client.protocol.transitions import columns_of
from harness import assert_same, play_alike, sync
from robots import Robot, first_of_each
from sims import fresh

SIDE = 300  # of a camera that is large


def arrays_in(value):
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [array for item in items for array in arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def memory_of(array):
    """The bytes that it keeps alive."""
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return memoryview(array.obj if isinstance(array, memoryview) else array).nbytes


def assert_own_memory(result):
    for array in arrays_in(result):
        assert array.flags.writeable and array.flags.aligned
        assert memory_of(array) <= array.nbytes * (2 if array.dtype == bool else 1)  # the flags are a pair


def spy_on(monkeypatch, owner, name):
    """Gives a list that gets each call's arguments and result."""
    calls, function = [], getattr(owner, name)

    def spy(*args):
        calls.append((*args, result := function(*args)))
        return result

    monkeypatch.setattr(owner, name, spy)
    return calls


def assert_steps_are_flat(monkeypatch, remote, local):
    replies = spy_on(monkeypatch, stream, "decode_reply")
    for _ in range(4):
        action = local.action_space.sample()
        assert_same(step := remote.step(action), local.step(action))
        assert_own_memory(step)
    assert any(message.tree.startswith(flat.MARK) for message, _ in replies)  # one may tell of a snapshot


@pytest.mark.parametrize("on_crash", ["raise", "replay"])
@pytest.mark.parametrize("side", [2, SIDE])
def test_one_envs_trees_are_exact_and_not_parsed(reusing_box, monkeypatch, side, on_crash):
    local = Robot(side)
    with farm_client.make(fresh(Robot, side=side), reusing_box.address, on_crash=on_crash) as env:
        play_alike(env, local, 12)
        if on_crash == "replay":
            os.kill(env.call("pid"), signal.SIGKILL)
        assert_same(env.reset(), local.reset())
        assert_steps_are_flat(monkeypatch, env, local)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(("side", "text"), [(2, False), (80, False), (80, True)])
def test_a_vectors_trees_are_exact_through_a_crash(make_vec, side, text, mode):
    envs = make_vec(
        fresh(Robot, side=side, text=text), 3, envs_per_worker=2, on_crash="replay", autoreset_mode=mode
    )
    # Gymnasium would not copy a final observation before the reset draws over it.
    local = sync(lambda: TransformObservation(Robot(side, text), copy.deepcopy, None), 3, mode)
    pid = envs.call("pid")[0]
    play_alike(envs, local, 20, before_step=lambda step: step == 11 and os.kill(pid, signal.SIGKILL))
    for list_infos in (False, True):
        envs.reset()
        envs.step_async(local.action_space.sample())
        assert_own_memory(envs.step_wait(list_infos=list_infos))


def test_a_vectors_trees_are_not_parsed(make_vec, monkeypatch):
    envs, local = make_vec(fresh(Robot), 3, envs_per_worker=2), sync(Robot, 3)
    play_alike(envs, local, 1)
    assert_steps_are_flat(monkeypatch, envs, local)


def test_first_ready_rows_of_trees_are_exact(make_vec):
    envs = make_vec(fresh(Robot, side=80), 4, envs_per_worker=2, batch_size=3)
    twins = [sync(partial(Robot, 80), 1) for _ in range(4)]
    expected = [twin.reset(seed=index)[0] for index, twin in enumerate(twins)]
    envs.async_reset(seed=0)
    for _ in range(12):
        observations, *_, info = result = envs.recv()
        assert_own_memory(result)
        each = [twins[index].action_space.sample() for index in info["env_id"]]
        for row, (index, action) in enumerate(zip(info["env_id"], each, strict=True)):
            own = batches.take(envs.single_observation_space, observations, slice(row, row + 1))
            assert_same(own, expected[index])
            expected[index] = twins[index].step(action)[0]
        envs.send(batches.join(envs.single_action_space, each), info["env_id"])


def test_a_rollout_of_trees_is_exact(make_vec):
    envs, local = make_vec(fresh(Robot, side=80), 3, envs_per_worker=2), sync(partial(Robot, 80), 3)
    seen, _ = local.reset(seed=0)
    envs.reset(seed=0)
    rollout = envs.rollout(farm_client.Policy(first_of_each), 9)
    for step in range(9):
        assert_same(batches.take(envs.single_observation_space, rollout.observations, step), seen)
        actions = batches.take(envs.single_action_space, rollout.actions, step)
        assert_same(actions, first_of_each(seen))
        seen, *_, info = local.step(actions)
        assert_same(rollout.infos[step], info)
    assert_same(rollout.next_observations, seen)
    assert_own_memory([rollout.observations, rollout.actions, rollout.next_observations])


@pytest.mark.parametrize("way", ["step", "text in the info", "rollout"])
def test_a_vectors_cameras_stay_where_they_were_received_until_they_are_joined(make_vec, monkeypatch, way):
    envs = make_vec(fresh(Robot, side=SIDE, text=way != "step"), 2, envs_per_worker=2, compress=False)
    envs.reset(seed=0)
    replies, rooms = spy_on(monkeypatch, stream, "decode_reply"), spy_on(monkeypatch, FrameReader, "filled")
    if way == "rollout":
        envs.rollout(farm_client.Policy(first_of_each), 2)
    else:
        envs.step(envs.action_space.sample())
    message, ((result, *_), _) = max(replies, key=lambda pair: len(pair[0].blob))
    seen = result["choices"][0]["observations"] if way == "rollout" else columns_of(result)[0]
    assert np.shares_memory(seen["camera"], np.asarray(message.blob))
    assert sum(count for _, count, _ in rooms) > 0.99 * len(message.blob)


def test_large_trees_are_exact_under_tls_and_asyncio(serve):
    async def play(address):
        local = Robot(SIDE)
        async with await farm_client.aio.make(fresh(Robot, side=SIDE), address) as env:
            assert_same(await env.reset(seed=0), local.reset(seed=0))
            for _ in range(3):
                action = local.action_space.sample()
                assert_same(step := await env.step(action), local.step(action))
                assert_own_memory(step)

    asyncio.run(play(serve("--tls", "--allow-code").address))
