"""`farm_client.aio` when workers, links and daemons fail, and on fleets and TLS."""

import asyncio
import os
import signal
import socket
import sys

import pytest

import farm_client
from aio_tools import cancel, connections_to, on_a_loop, play_alike, step_alike, stuck_in_a_step, until
from farm_client import aio
from farm_client.core.lease import Lease
from harness import Relay, assert_same
from sims import Faulty, Gate, Walk

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def box(serve_module):
    """It speaks TLS, so that every fault here is also met under TLS."""
    flags = "--tls", "--allow-code", "--preload", "sims", "--workers", 4, "--grace", 1
    return serve_module(*flags, no_traceback=True)


async def kill(env):
    os.kill(await env.call("pid"), signal.SIGKILL)


@on_a_loop
async def test_tls_carries_an_episode_and_a_wrong_pin_is_refused(box):
    assert box.address.startswith("farms://")
    async with await aio.make("Walk-v0", box.address) as env:
        await play_alike(env, Walk(), 12)
        assert await env.apply(lambda env, data: data, data := os.urandom(8 << 20)) == data
    with pytest.raises(farm_client.AuthError, match="another certificate"):
        await aio.make("Walk-v0", box.address[:-8] + "0" * 8)


@pytest.mark.parametrize(
    ("fault", "error"), [("segfault", farm_client.EnvCrashed), ("hang", farm_client.EnvTimeout)]
)
@on_a_loop
async def test_by_default_a_crash_raises_and_the_next_reset_gets_a_new_worker(box, fault, error):
    async with await aio.make(Faulty, box.address, call_timeout=2, fault=fault, at=2) as env:
        await play_alike(env, Walk(), 2)
        with pytest.raises(error, match="last words of the simulator"):
            await env.step(0)
        await play_alike(env, Walk(), 2)


@on_a_loop
async def test_under_truncate_a_crash_ends_the_episode(box):
    async with await aio.make(Faulty, box.address, on_crash="truncate", at=0) as env:
        last, _ = await env.reset(seed=0)
        observation, _, terminated, truncated, info = await env.step(0)
        assert_same(observation, last)
        assert (terminated, truncated, "env_crashed" in info) == (False, True, True)


@on_a_loop
async def test_a_replay_takes_the_cores_steps_as_the_blocking_clients_does(box, monkeypatch):
    fire, seen = Lease.fire, []

    def note(lease, event):
        seen.append((event, sys._getframe(1).f_globals["__name__"]))
        fire(lease, event)

    monkeypatch.setattr(Lease, "fire", note)
    async with await aio.make("Walk-v0", box.address, on_crash="replay") as env:
        await play_alike(env, local := Walk(), 3)
        await kill(env)
        await step_alike(env, local, 12)
    ours, seen[:] = list(seen), []
    with farm_client.make("Walk-v0", box.address, on_crash="replay") as blocking:
        blocking.reset(seed=0)
        os.kill(blocking.call("pid"), signal.SIGKILL)
        blocking.step(0)
    assert ours == seen[: len(ours)] and len(ours) >= 5
    assert all(module.startswith("farm_client.core.") for _, module in ours)


@on_a_loop
async def test_a_frozen_worker_is_replaced(box):
    async with await aio.make("Walk-v0", box.address, on_crash="replay", call_timeout=2) as env:
        await play_alike(env, local := Walk(), 3)
        os.kill(await env.call("pid"), signal.SIGSTOP)
        await step_alike(env, local, 3)


@on_a_loop
async def test_a_step_whose_connection_is_cut_runs_once_even_if_it_was_cancelled(box, tmp_path):
    gate = tmp_path / "gate"
    with Relay(box.address) as relay:
        async with await aio.make(Gate, relay.address, gate=str(gate)) as env:
            await play_alike(env, local := Walk(), 1)
            for cancelled in (False, True):
                step, expected = await stuck_in_a_step(env, gate), local.step(0)
                if cancelled:
                    await cancel(step)
                relay.cut()
                gate.unlink()
                if not cancelled:
                    assert_same(await step, expected)
                await step_alike(env, local, 2)


@on_a_loop
async def test_an_idle_env_keeps_its_worker_across_a_cut(box):
    with Relay(box.address) as relay:
        async with await aio.make("Walk-v0", relay.address, on_crash="truncate") as env:
            await play_alike(env, local := Walk(), 3)
            relay.cut()
            await asyncio.sleep(2)  # the agent thinks for longer than --grace
            await step_alike(env, local, 3)


@on_a_loop
async def test_cancelling_the_caller_does_not_cut_a_replay_short(box, tmp_path):
    gate = tmp_path / "gate"
    async with await aio.make(Gate, box.address, on_crash="replay", gate=str(gate)) as env:
        await play_alike(env, local := Walk(), 3)
        await kill(env)
        await cancel(await stuck_in_a_step(env, gate))  # it is the replay that is stuck
        gate.unlink()
        local.step(0)
        await step_alike(env, local, 3)


@on_a_loop
async def test_closing_in_mid_replay_frees_the_new_worker(box, tmp_path):
    async with await aio.make(Gate, box.address, on_crash="replay", gate=str(tmp_path / "gate")) as env:
        await play_alike(env, Walk(), 3)
        await kill(env)
        step = await stuck_in_a_step(env, tmp_path / "gate")
    assert not box.held()
    with pytest.raises(farm_client.LeaseLost, match="closed"):
        await step


@pytest.mark.filterwarnings("ignore:.*moved to a new worker")
@on_a_loop
async def test_an_env_moves_to_a_new_worker_at_a_reset(box):
    async with await aio.make("Walk-v0", box.address, remember=False) as env:
        await play_alike(env, local := Walk(remember=False), 3)
        first = await env.call("pid")
        box.call("recycle", id=env.lease_id)
        while await env.call("pid") == first:
            await step_alike(env, local, 10)
        await step_alike(env, local, 10)


@on_a_loop
async def test_episodes_go_on_while_other_tasks_wait_for_a_frozen_daemon(box):
    env, other = [await aio.make("Walk-v0", box.address) for _ in range(2)]
    async with env, other:
        box.daemon.send_signal(signal.SIGSTOP)
        try:
            made, *rest = map(asyncio.ensure_future, [aio.make("Walk-v0", box.address), other.logs()])
            await play_alike(env, Walk(), 200)
            assert not any(task.done() for task in (made, *rest))
        finally:
            box.daemon.send_signal(signal.SIGCONT)
        await asyncio.gather((await made).close(), *rest)


@on_a_loop
async def test_a_fleet_spreads_envs_and_replays_those_of_a_lost_farm_on_another(serve):
    lost, spare = (serve("--preload", "sims", "--workers", 4) for _ in range(2))
    fleet = [lost.address, spare.address]
    envs = [await aio.make("Walk-v0", fleet, on_crash="replay") for _ in range(4)]
    twins = [Walk() for _ in envs]
    await asyncio.gather(*(play_alike(env, twin, 3) for env, twin in zip(envs, twins, strict=True)))
    assert len(lost.held()) == len(spare.held()) == 2
    (copy,) = await envs[1].fork()
    await copy.close()
    lost.kill()
    lost.stop()
    await asyncio.gather(*(step_alike(env, twin, 12) for env, twin in zip(envs, twins, strict=True)))
    assert len(spare.held()) == 4
    waiting = asyncio.ensure_future(aio.make("Walk-v0", fleet))
    await asyncio.gather(*(env.close() for env in envs))
    await (await waiting).close()
    await until(lambda: not spare.held())


@on_a_loop
async def test_tasks_that_ask_at_once_keep_to_the_limit_in_a_farm_file(box, tmp_path):
    (tmp_path / "farms").write_text(f"{box.address} 2\n")
    playing, held = set(), []

    async def episode():
        async with await aio.make("Walk-v0", f"@{tmp_path / 'farms'}") as env:
            playing.add(env)
            held.append(len(playing))
            await asyncio.sleep(0.2)
            playing.remove(env)

    await asyncio.gather(*(episode() for _ in range(6)))
    assert max(held) <= 2


def test_an_env_that_is_dropped_after_its_loop_has_ended_hangs_up(box):
    env = asyncio.run(aio.make("Walk-v0", box.address))
    lease_id = env.lease_id
    assert connections_to(box) == 1
    del env
    assert connections_to(box) == 0
    box.call("release", id=lease_id)


@on_a_loop
async def test_a_thousand_tasks_with_a_wrong_address_all_learn_so_from_the_first_few():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"farm://token@127.0.0.1:{unused.getsockname()[1]}"
        tasks = [aio.make("Walk-v0", address) for _ in range(1000)]
        errors = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 30)
    assert {type(error) for error in errors} == {farm_client.FarmUnavailable}
    assert "Check the address" in str(errors[-1])
