"""Many episodes on one loop, while workers are killed and hung and the daemon is killed.

There are 100 of them, or 1,000 with `FULL_SIZE=1`.
"""

import asyncio
import contextlib
import os
import random
import signal

import pytest

from aio_tools import FULL_SIZE, on_a_loop
from farm_client import aio
from harness import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
EPISODES = 1000 if FULL_SIZE else 100
GAME = "game:Sudoku-v0-easy"
ROUNDS, STEPS = 3, 4  # of faults, and in each round


def moves(seed):
    chance = random.Random(seed)
    return ["\\boxed{{{} {} {}}}".format(*chance.choices("1234", k=3)) for _ in range(ROUNDS * STEPS)]


def local_twin(seed):
    """It is played to its end before the next begins, since all share this process's generator."""
    import gem

    game = gem.make(GAME)
    return [game.reset(seed), *map(game.step, moves(seed)), game.reset()]


@on_a_loop
async def test_every_episode_equals_its_local_twin(serve):
    box, chance = serve("--preload", "gem", "--workers", EPISODES), random.Random(0)
    options = {"on_crash": "replay", "call_timeout": 10 if FULL_SIZE else 2}
    envs = await asyncio.gather(*(aio.make(f"gem:{GAME}", box.address, **options) for _ in range(EPISODES)))
    seen = [[await env.reset(seed=seed)] for seed, env in enumerate(envs)]
    struck = set()

    async def play(seed, number):
        for move in moves(seed)[number * STEPS :][:STEPS]:
            await asyncio.sleep(chance.uniform(0, 0.2))  # the agent thinks
            seen[seed].append(await envs[seed].step(move))

    def strike(pids, count, how):
        for pid in chance.sample(sorted(pids - struck), count):
            with contextlib.suppress(ProcessLookupError):  # on a busy box it may have missed a deadline
                os.kill(pid, how)
            struck.add(pid)

    async def faults(number, pids):
        """First a healthy daemon meets them. Then it dies in mid-recovery, and then before the workers do."""
        if number == 2:
            box.kill()
        strike(pids, EPISODES // 20 if number else 0, signal.SIGSTOP)
        for _ in range(5):
            strike(pids, EPISODES // 25, signal.SIGKILL)
            await asyncio.sleep(0.1)
        if number:
            box.kill()
            await asyncio.to_thread(box.start)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(lambda: asyncio.gather(*(env.close() for env in envs)))
        for number in range(ROUNDS):
            pids = {worker["pid"] for worker in box.held()} - {None}
            await asyncio.gather(faults(number, pids), *(play(seed, number) for seed in range(EPISODES)))
        for steps, last in zip(seen, await asyncio.gather(*(env.reset() for env in envs)), strict=True):
            steps.append(last)  # without a seed, so it shows that the generator was replayed too
        held = box.held()
    for seed, steps in enumerate(seen):
        assert_same(steps, local_twin(seed), f"episode {seed}")
    assert len(held) == EPISODES and len(struck) == EPISODES * 7 // 10
    assert not struck & {worker["pid"] for worker in held}
    assert not box.held() and "Traceback" not in box.log
