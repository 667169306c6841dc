"""`farm_client.aio` on a healthy farm: it equals a local env, and any call can be cancelled."""

import asyncio
import copy
import pickle
import random
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest

import farm_client
from agent_sims import Riddle
from aio_tools import blocking_calls, cancel, on_a_loop, play_alike, step_alike, stuck_in_a_step, until
from farm_client import aio
from forking_sims import Outside
from harness import assert_same, clean_environment
from sims import AddOne, Gate, Scripted, Walk, count_and_echo, fail_on_one


def is_held(box, lease_id):
    return any(lease_id.startswith(worker["lease"]) for worker in box.held())


@on_a_loop
async def test_an_env_equals_a_local_one(address):
    local = AddOne(gymnasium.make("CartPole-v1", max_episode_steps=7))
    async with await aio.make("CartPole-v1", address, wrappers=[AddOne], max_episode_steps=7) as env:
        assert (env.observation_space, env.action_space) == (local.observation_space, local.action_space)
        assert env.spec.id == "CartPole-v1"
        await play_alike(env, local, 30)
    with pytest.raises(farm_client.LeaseLost, match="closed"):
        await env.step(0)
    await env.close()


@on_a_loop
async def test_text_larger_than_a_sockets_buffer_travels_both_ways(address):
    local, text = Riddle(), random.Random(0).randbytes(6 << 20).hex()
    async with await aio.make(Riddle, address) as env:
        assert await env.reset(seed=1) == local.reset(seed=1)
        assert await env.step(text) == local.step(text)


@on_a_loop
async def test_calls_attributes_frames_and_logs_reach_the_env(address):
    async with await aio.make(Walk, address, render_mode="rgb_array") as env:
        await env.reset(seed=0)
        assert await env.set_wrapper_attr("length", 1)
        assert (await env.step(0))[2] and await env.get_wrapper_attr("length") == 1
        assert [await env.has_wrapper_attr(name) for name in ("drift", "draft")] == [True, False]
        assert await (await env.get_wrapper_attr("pid"))() == await env.call("pid")
        assert_same(await env.render(), np.full((32, 32, 3), 1, np.uint8))
        assert await env.apply(lambda env, word: print(word, flush=True) or env.unwrapped.time, "hello") == 1
        assert "hello" in await env.logs()
        with pytest.raises(AttributeError, match="draft"):
            await env.get_wrapper_attr("draft")


@on_a_loop
async def test_py_modules_are_sent_and_output_is_forwarded(address, tmp_path, capsys):
    code = "from sims import Walk\nclass Loud(Walk):\n    def close(self): print('goodbye')\n"
    (tmp_path / "loud.py").write_text(code + "import gymnasium\ngymnasium.register('Loud-v0', Loud)\n")
    options = {"py_modules": [tmp_path / "loud.py"], "forward_output": True}
    async with await aio.make("loud:Loud-v0", address, disable_env_checker=True, **options) as env:
        await play_alike(env, Walk(), 3)
    assert "goodbye" in capsys.readouterr().out


@on_a_loop
async def test_an_envs_errors_and_warnings_reach_the_caller(address):
    async with await aio.make(Scripted, address, on_step=fail_on_one) as env:
        await env.reset()
        with pytest.raises(ZeroDivisionError):
            await env.step(1)
        with pytest.warns(UserWarning, match="mind the gap"):
            await env.apply(lambda env: warnings.warn("mind the gap", stacklevel=1))


@on_a_loop
async def test_bad_arguments_get_clear_errors(address):
    with pytest.raises(farm_client.UnknownEnv, match="CartPole"):
        await aio.make("CartPol-v1", address)
    with pytest.raises(farm_client.AuthError):
        await aio.make("CartPole-v1", address, token="wrong")
    with pytest.raises(ValueError, match="on_crash must be"):
        await aio.make("CartPole-v1", address, on_crash="retry")
    with pytest.raises(ValueError, match="rgb_array"):
        await aio.make("CartPole-v1", address, render_mode="human")
    with pytest.raises(TypeError, match="A Snapshot"):
        await aio.resume("snapshot")
    async with await aio.make("CartPole-v1", address) as env:
        with pytest.raises(farm_client.FarmFull, match="never fit"):
            await env.fork(17)
        with pytest.raises(TypeError, match="Use `fork`"):
            copy.deepcopy(env)
        with pytest.raises(farm_client.FarmError, match="event loop that made it"):
            await asyncio.to_thread(asyncio.run, env.reset())
        await play_alike(env, gymnasium.make("CartPole-v1"), 3)


@on_a_loop
async def test_the_calls_of_several_tasks_run_in_turn(address):
    local = Walk(length=99)
    async with await aio.make(Walk, address, length=99) as env:
        results = await asyncio.gather(env.reset(seed=0), *(env.step(step % 3) for step in range(50)))
    assert_same(results, [local.reset(seed=0), *(local.step(step % 3) for step in range(50))])


@on_a_loop
async def test_a_group_of_eight_rollouts_starts_from_one_mid_episode_state(address):
    async def rollout(twin):
        async with twin:
            await step_alike(twin, copy.deepcopy(local), 12)
            return await twin.call("pid")

    async with await aio.make(Walk, address) as env:
        await play_alike(env, local := Walk(), 4)
        pids = await asyncio.gather(*map(rollout, await env.fork(8)))
        assert len({*pids, await rollout(env)}) == 9


@pytest.mark.parametrize("kind", [Walk, Outside])
@on_a_loop
async def test_a_snapshot_is_restored_and_resumed_by_a_fork_or_from_its_history(address, kind):
    async with await aio.make(kind, address, on_crash="replay") as env:
        await play_alike(env, local := Walk(), 4)
        async with await env.snapshot() as snapshot:
            for _ in range(2):
                await step_alike(env, copy.deepcopy(local), 8)
                await env.restore(snapshot)
            async with await aio.resume(pickle.loads(pickle.dumps(snapshot)), address) as twin:
                await step_alike(twin, copy.deepcopy(local), 8)
        with pytest.raises(farm_client.SnapshotLost):
            await env.restore(snapshot)
        await step_alike(env, local, 8)


@on_a_loop
async def test_either_client_resumes_the_others_snapshot(address):
    async with await aio.make(Walk, address) as env:
        await play_alike(env, local := Walk(), 4)
        snapshot = await env.snapshot(keep=30)
    with farm_client.resume(snapshot) as blocking:
        assert_same(blocking.step(1), local.step(1))
        async with await aio.resume(blocking.snapshot()) as twin:
            await step_alike(twin, local, 8)
    travelled = pickle.loads(pickle.dumps(snapshot))
    await snapshot.aclose()
    with pytest.raises(farm_client.SnapshotLost):
        await aio.resume(travelled, address)


@on_a_loop
async def test_a_cancelled_call_runs_at_most_once_and_its_reply_answers_no_other(address, tmp_path):
    gate, local = tmp_path / "gate", Walk()
    async with await aio.make(Gate, address, gate=str(gate)) as env:
        await play_alike(env, local, 1)
        sent = await stuck_in_a_step(env, gate)
        unsent, kept = asyncio.ensure_future(env.step(1)), asyncio.ensure_future(env.step(2))
        await asyncio.sleep(0)
        await cancel(sent, unsent)
        gate.unlink()
        local.step(0)
        assert_same(await kept, local.step(2))


@on_a_loop
async def test_steps_that_are_cancelled_at_random_moments_run_once_or_never(address):
    chance, answered = random.Random(0), {}
    async with await aio.make(Scripted, address, on_step=count_and_echo) as env:
        await env.reset()
        for number in range(1000):
            step = asyncio.ensure_future(env.step(number))
            for _ in range(chance.randrange(30)):
                await asyncio.sleep(0)
            if number % 10 == 0 or not step.cancel():
                answered[number] = (await step)[4]["echo"]
        ran = await env.get_wrapper_attr("ran")
    assert all(number == echo for number, echo in answered.items())
    assert ran == sorted(set(ran)) and set(answered) < set(ran)


@on_a_loop
async def test_closing_in_mid_step_ends_the_call_and_the_lease(shared_box, tmp_path):
    async with await aio.make(Gate, shared_box.address, gate=str(tmp_path / "gate")) as env:
        await env.reset()
        step = await stuck_in_a_step(env, tmp_path / "gate")
        assert is_held(shared_box, env.lease_id)
    assert not is_held(shared_box, env.lease_id)
    with pytest.raises(farm_client.LeaseLost, match="closed"):
        await step


@on_a_loop
async def test_an_env_that_is_dropped_is_freed(shared_box):
    lease_id = (await aio.make("CartPole-v1", shared_box.address)).lease_id
    await until(lambda: not is_held(shared_box, lease_id), 5)


@pytest.mark.slow
def test_a_program_that_leaves_envs_open_exits_quietly(address):
    code = f"""if True:
        import asyncio, farm_client
        async def main():
            env = await farm_client.aio.make("CartPole-v1", {address!r})
            await env.reset()
            return await env.fork(2)
        twins = asyncio.run(main())
        asyncio.run(twins[0].close())
    """
    command = [sys.executable, "-X", "dev", "-W", "ignore::ResourceWarning", "-c", code]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, text=True, timeout=60)
    assert (done.returncode, [line for line in done.stderr.splitlines() if " took " not in line]) == (0, [])


def test_the_check_for_blocking_calls_finds_those_of_the_blocking_client(address):
    with blocking_calls("farm_client") as found:
        farm_client.make("CartPole-v1", address).close()
    assert any("create_connection" in call for call in found)
