"""The loop that runs an env's coroutines goes on in a forked copy, apart from its parent."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest

from farm.worker.envs import event_loop
from farm.worker.envs.event_loop import awaited
from harness import clean_environment


def in_own_process(scenario):
    """So that pytest is never forked, and is left with no loop."""
    code = f"import test_event_loop; test_event_loop.{scenario.__name__}()"
    result = subprocess.run(
        [sys.executable, "-c", code], env=clean_environment(), capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr) == (0, "")


def open_files():
    paths = {int(name): f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")}
    return {number: os.readlink(path) for number, path in paths.items() if os.path.lexists(path)}


def forked(function):
    """Runs it in a child, and waits for that to succeed."""
    if not (pid := os.fork()):
        signal.alarm(20)
        try:
            function()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


class Adder:
    async def start(self):
        self.terms, self.sums = asyncio.Queue(), asyncio.Queue()
        self.task = asyncio.create_task(self.run())

    async def run(self):
        total = 0
        while True:
            total += await self.terms.get()
            await asyncio.sleep(0.001)
            self.sums.put_nowait(total)

    async def add(self, term):
        self.terms.put_nowait(term)
        return await self.sums.get()


def the_loops_descriptors_are_all_that_it_opens():
    before = open_files()
    assert awaited(3) == 3 and event_loop.descriptors() == set()
    awaited(asyncio.sleep(0))
    assert open_files().keys() - before.keys() == event_loop.descriptors() != set()
    assert threading.active_count() == 1


def tasks_and_queues_go_on_in_parent_child_and_grandchild():
    adder = Adder()
    awaited(adder.start())
    assert awaited(adder.add(1)) == 1

    def grandchild():
        assert awaited(adder.add(100)) == 111

    def child():
        assert awaited(adder.add(10)) == 11
        forked(grandchild)
        assert awaited(adder.add(10)) == 21

    forked(child)
    assert awaited(adder.add(2)) == 3
    event_loop.cancel_tasks()
    assert adder.task.cancelled()


def a_child_is_woken_through_sockets_of_its_own():
    async def woken_by_thread():
        assert await asyncio.to_thread(threading.Event().wait, 0.02) is False

    async def woken_by_signal():
        threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        await signalled.wait()

    async def start():
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, signalled.set)
        await woken_by_thread()  # leaves a pool whose thread the child lacks

    def child():
        assert event_loop.descriptors() == ours.keys()
        assert not set(ours.values()) & set(open_files().values())
        awaited(woken_by_thread())
        awaited(woken_by_signal())

    signalled = asyncio.Event()
    awaited(start())
    ours = {number: open_files()[number] for number in event_loop.descriptors()}
    forked(child)
    awaited(woken_by_thread())
    assert not signalled.is_set()


def what_a_child_stops_watching_its_parent_still_watches():
    async def watch():
        asyncio.get_running_loop().add_reader(ours, readable.set)

    async def stop_watching():
        assert asyncio.get_running_loop().remove_reader(ours)

    readable, (ours, theirs) = asyncio.Event(), socket.socketpair()
    awaited(watch())
    forked(lambda: awaited(stop_watching()))
    theirs.send(b".")
    awaited(asyncio.wait_for(readable.wait(), 20))


def a_call_that_is_interrupted_does_not_hold_up_the_next():
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        awaited(asyncio.Event().wait())
    assert awaited(asyncio.sleep(0, "next")) == "next"


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        the_loops_descriptors_are_all_that_it_opens,
        tasks_and_queues_go_on_in_parent_child_and_grandchild,
        a_child_is_woken_through_sockets_of_its_own,
        what_a_child_stops_watching_its_parent_still_watches,
        a_call_that_is_interrupted_does_not_hold_up_the_next,
    ],
)
def test_that(scenario):
    in_own_process(scenario)
