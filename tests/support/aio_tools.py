"""What the tests of `farm_client.aio` share."""

import asyncio
import contextlib
import functools
import os
import socket
import threading
import time
import traceback
from concurrent import futures

import psutil
import pytest

from harness import assert_same

FULL_SIZE = bool(os.environ.get("FULL_SIZE"))  # the sizes that take minutes
BLOCKING = [(socket, "create_connection"), (socket, "getaddrinfo"), (time, "sleep"), (futures, "wait")]


def on_a_loop(test):
    """Runs an `async def` test. It fails if the client blocks the loop, or leaves an error to the loop."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        errors = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
            await test(*args, **kwargs)

        with blocking_calls() as blocked:
            asyncio.run(main())
        assert (blocked, errors) == ([], [])

    return run


@contextlib.contextmanager
def blocking_calls(folder="farm_client/aio"):
    """Those that code in `folder` makes in the main thread, where the tests' loops run."""
    found = []

    def watched(function, *args, **kwargs):
        if threading.current_thread() is threading.main_thread():
            frames = [frame for frame, _ in traceback.walk_stack(None) if folder in frame.f_code.co_filename]
            found.extend(f"{function.__name__} under {frame}" for frame in frames[:1])
        return function(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for module, name in BLOCKING:
            patch.setattr(module, name, functools.partial(watched, getattr(module, name)))
        yield found


async def until(condition, seconds=30):
    """As `wait_until`, while the loop runs."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s for {condition}"
        await asyncio.sleep(0.02)
    return value


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(task.cancelled() for task in tasks)


async def step_alike(remote, local, steps):
    for step in range(steps):
        assert_same(await remote.step(step % 2), expected := local.step(step % 2), f"step {step}")
        if expected[2] or expected[3]:
            assert_same(await remote.reset(), local.reset(), f"reset after step {step}")


async def play_alike(remote, local, steps, seed=0):
    assert_same(await remote.reset(seed=seed), local.reset(seed=seed), "reset")
    await step_alike(remote, local, steps)


def connections_to(box):
    return sum(one.raddr[1:] == (box.port,) for one in psutil.Process().net_connections("tcp"))


async def stuck_in_a_step(env, gate):
    gate.touch()
    step = asyncio.ensure_future(env.step(0))
    await until(gate.read_text)
    return step
