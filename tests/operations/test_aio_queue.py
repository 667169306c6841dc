"""Tasks of `farm_client.aio` that wait for room. `FULL_SIZE=1` serves all of the ten thousand."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import farm_client
from aio_tools import (
    FULL_SIZE,
    cancel,
    connections_to,
    on_a_loop,
    play_alike,
    step_alike,
    stuck_in_a_step,
    until,
)
from farm_client import aio
from harness import clean_environment, wait_until
from sims import Gate, Gated, Walk

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def box(serve_module):
    """No lease runs out here, so one that leaks stays to be seen."""
    flags = "--allow-code", "--preload", "sims", "--workers", 2, "--grace", 600
    return serve_module(*flags)


def room(box):
    return box.call("offer")["room"]


def start_making(box, **options):
    return asyncio.ensure_future(aio.make("Walk-v0", box.address, **options))


@pytest.mark.timeout(600)
@on_a_loop
async def test_ten_thousand_tasks_share_room_for_a_hundred(serve):
    box = serve("--preload", "sims", "--reuse", "--workers", 100, "--grace", 600)
    wanted = 10_000 if FULL_SIZE else 300
    threads, order, go = threading.active_count(), [], asyncio.Event()

    async def episode(number):
        async with await aio.make("Walk-v0", box.address, remember=False) as env:
            order.append(number)
            await go.wait()
            await play_alike(env, Walk(remember=False), 1, seed=number)

    tasks = [asyncio.ensure_future(episode(number)) for number in range(10_000)]
    await until(lambda: len(order) == 100 and box.status()["waiting"] == 9900, 60)
    assert max(order) == 99
    assert connections_to(box) == 100 + 1
    assert threading.active_count() <= threads + 1
    go.set()
    await asyncio.gather(*tasks[:wanted])
    for task in tasks:
        task.cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [one for one in outcomes if isinstance(one, Exception)]
    # Those that hold room at one time may finish building in any order.
    assert max(number - place for place, number in enumerate(order)) < 100
    await until(lambda: room(box) == 100)


@on_a_loop
async def test_tasks_are_served_in_turn_and_none_times_out_while_the_queue_moves(box):
    order, start = [], time.monotonic()

    async def episode(number):
        async with await aio.make("Walk-v0", box.address, acquire_timeout=4):
            order.append(number)
            await asyncio.sleep(0.3)

    async with await start_making(box):  # two that had room at once could finish building in either order
        await asyncio.gather(*map(episode, range(30)))
    assert time.monotonic() - start > 2 * 4
    assert order == list(range(30))


@on_a_loop
async def test_all_tasks_time_out_when_the_queue_stands_still(box):
    async with await start_making(box), await start_making(box):
        waiting = [start_making(box, acquire_timeout=0.3) for _ in range(50)]
        errors = await asyncio.gather(*waiting, return_exceptions=True)
    assert all(isinstance(one, farm_client.FarmFull) and "acquire_timeout" in str(one) for one in errors)


@on_a_loop
async def test_a_fork_goes_before_the_new_envs_that_wait(box):
    async with await start_making(box) as env, await start_making(box) as other:
        waiting = [start_making(box) for _ in range(10)]
        await until(lambda: box.status()["waiting"] == 10)
        forking = asyncio.ensure_future(env.fork())
        await until(lambda: box.status()["waiting"] == 11)
        await other.close()
        async with (await forking)[0]:
            await cancel(*waiting)
    await until(lambda: room(box) == 2)


@on_a_loop
async def test_a_recovery_waits_behind_no_new_env(box):
    async with await start_making(box, on_crash="replay") as env, await start_making(box):
        await play_alike(env, local := Walk(), 3)
        waiting = [start_making(box) for _ in range(10)]
        await until(lambda: box.status()["waiting"] == 10)
        os.kill(await env.call("pid"), signal.SIGKILL)
        await step_alike(env, local, 3)
        await cancel(*waiting)
    await until(lambda: room(box) == 2)


@on_a_loop
async def test_a_daemons_restart_loses_no_waiter_and_keeps_their_order(serve):
    box, order = serve("--preload", "sims", "--reuse", "--workers", 1), []

    async def episode(number):
        async with await start_making(box):
            order.append(number)

    async with await start_making(box):
        waiting = asyncio.gather(*map(episode, range(20)))
        await until(lambda: box.status()["waiting"] == 20)
        box.kill()
        await asyncio.to_thread(box.start)
        await until(lambda: box.status()["waiting"] == 20)
    await waiting
    assert order == list(range(20))


def test_the_threads_of_a_trainer_share_a_connection_and_leave_the_queue_when_it_is_killed(box):
    code = f"""if True:
        import threading, farm_client
        for _ in range(20):
            threading.Thread(target=farm_client.make, args=("Walk-v0", {box.address!r})).start()
    """
    with farm_client.make_vec("Walk-v0", 2, box.address, envs_per_worker=1):
        trainer = psutil.Popen([sys.executable, "-c", code], env=clean_environment())
        try:
            wait_until(lambda: box.status()["waiting"] == 20)
            assert len(trainer.net_connections("tcp")) == 1
        finally:
            trainer.kill()
            trainer.wait()
        wait_until(lambda: not box.status()["waiting"])
    assert room(box) == 2


def test_a_trainer_exits_though_a_task_of_its_stopped_loop_has_been_granted_a_worker(serve):
    box = serve("--workers", 1)
    holder = farm_client.make("CartPole-v1", box.address)
    code = f"""if True:
        import asyncio, threading, time, farm_client.aio
        loop = asyncio.new_event_loop()
        task = loop.create_task(farm_client.aio.make("CartPole-v1", {box.address!r}))
        loop.run_until_complete(loop.run_in_executor(None, input))
        print("stopped", flush=True)
        while any(thread.name == "farm-client" for thread in threading.enumerate()):
            time.sleep(0.01)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with holder, subprocess.Popen([sys.executable, "-c", code], env=clean_environment(), **pipes) as trainer:
        try:
            wait_until(lambda: box.status()["waiting"] == 1)
            print(file=trainer.stdin, flush=True)
            assert trainer.stdout.readline() == "stopped\n"
            holder.close()
            assert trainer.wait(60) == 0
        finally:
            trainer.kill()


@on_a_loop
async def test_tasks_that_wait_for_a_fleet_are_served_and_then_time_out_together(box, tmp_path):
    (tmp_path / "farms").write_text(box.address)
    tasks = [aio.make("Walk-v0", f"@{tmp_path / 'farms'}", acquire_timeout=0.5) for _ in range(300)]
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    envs = [one for one in outcomes if not isinstance(one, farm_client.FarmFull)]
    await asyncio.gather(*(env.close() for env in envs))
    assert (len(envs), room(box)) == (2, 2)


@on_a_loop
async def test_a_make_that_is_cancelled_in_the_queue_or_in_the_constructor_leaks_no_lease(box, tmp_path):
    (gate := tmp_path / "gate").touch()
    async with await start_making(box):
        building = asyncio.ensure_future(aio.make(Gated, box.address, gate=str(gate)))
        await until(gate.read_text)
        waiting = [start_making(box) for _ in range(10)]
        await until(lambda: box.status()["waiting"] == 10)
        await cancel(*waiting)
        await until(lambda: not box.status()["waiting"])
        await cancel(building)
    assert room(box) == 2
    await until(lambda: not connections_to(box))


@pytest.mark.parametrize("what", ["make", "fork", "restore"])
@on_a_loop
async def test_cancelling_at_random_moments_leaks_no_lease_and_no_snapshot(box, what):
    chance, cancelled, made = random.Random(0), 0, []  # kept, since dropping an env would free it too
    async with await start_making(box) as env:
        await env.reset(seed=0)
        async with await env.snapshot() as snapshot:
            work = {
                "make": lambda: start_making(box),
                "fork": env.fork,
                "restore": lambda: env.restore(snapshot),
            }
            for _ in range(30):
                task = asyncio.ensure_future(work[what]())
                await asyncio.wait([task], timeout=10 ** chance.uniform(-3.5, -1.2))
                task.cancel()
                await asyncio.wait([task])
                cancelled += task.cancelled()
                if not task.cancelled() and (result := task.result()):
                    made.append(result[0] if what == "fork" else result)
                    await made[-1].close()
            await env.step(0)
        await until(lambda: room(box) == 1 and not box.status()["snapshots"])
    assert cancelled and room(box) == 2


@on_a_loop
async def test_leaving_in_mid_step_frees_the_worker_for_the_next_task(box, tmp_path):
    gate, entered = tmp_path / "gate", asyncio.get_running_loop().create_future()

    async def episode():
        async with await aio.make(Gate, box.address, gate=str(gate)) as env:
            await env.reset()
            entered.set_result(step := await stuck_in_a_step(env, gate))
            await step

    async with await start_making(box):
        task = asyncio.ensure_future(episode())
        await entered
        await cancel(task)
        async with await start_making(box, acquire_timeout=0) as env:  # while that step would still wait
            await play_alike(env, Walk(), 3)
