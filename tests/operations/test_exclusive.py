import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import filelock
import pytest

import farm
import farm_client
from daemon_sims import TakesTurns
from harness import clean_environment, wait_until


@pytest.fixture
def name(tmp_path):
    """One that no other test on this box uses."""
    (tmp_path / "total").touch()
    return str(tmp_path)


def is_free(name):
    """To another thread."""

    def try_once():
        with farm.exclusive(name, timeout=0):
            pass

    with ThreadPoolExecutor() as pool:
        error = pool.submit(try_once).exception()
    assert error is None or isinstance(error, TimeoutError)
    return error is None


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(
        command, env=clean_environment(), stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def test_workers_threads_and_a_local_env_all_take_turns(reusing_box, name, tmp_path):
    def play(env, action):
        env.reset()
        for _ in range(20):
            env.step(action)

    with (
        farm_client.make_vec(partial(TakesTurns, name), 2, reusing_box.address) as envs,
        ThreadPoolExecutor() as pool,
    ):
        list(pool.map(play, [envs, TakesTurns(name), TakesTurns(name)], [[0, 0], 0, 0]))
    assert (tmp_path / "total").read_text() == "80"


def test_a_worker_times_out_on_it_and_its_holders_death_frees_it(reusing_box, name):
    with farm_client.make(partial(TakesTurns, name), reusing_box.address) as env:
        with farm.exclusive(name), pytest.raises(TimeoutError, match=r"still in use after 0\.05 s"):
            env.call("seize", 0.05)
        env.call("seize")
        assert not is_free(name)
        reusing_box.kill_worker(env)
        with farm.exclusive(name, timeout=30):
            assert not is_free(name)


def test_a_packed_env_cannot_enter_what_another_holds(reusing_box, name):
    with farm_client.make_vec(partial(TakesTurns, name), 2, reusing_box.address, envs_per_worker=2) as envs:
        envs.reset()
        envs.step([0, 0])
        for _ in range(2):
            envs.select([0]).call("seize")
        with pytest.raises(RuntimeError, match=r"held by another env of this worker.*envs_per_worker=1"):
            envs.select([1]).call("seize")


def test_it_is_reentrant_and_freed_by_the_outermost_exit_even_on_an_error(name):
    screen = farm.exclusive(name, timeout=0)
    with pytest.raises(KeyError), screen:
        with farm.exclusive(name, timeout=0), screen:
            assert not is_free(name)
        assert not is_free(name)
        raise KeyError
    assert is_free(name)


def test_a_holder_that_comes_straight_back_goes_behind_one_that_waited(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_LOCK_DIR", str(tmp_path))
    turns = []

    def take_turn(who):
        with farm.exclusive("screen"):
            turns.append(who)

    def someone_waits():
        with contextlib.suppress(filelock.Timeout), filelock.FileLock(next(tmp_path.glob("*.line")), 0):
            return False
        return True

    with ThreadPoolExecutor() as pool:
        for _ in range(5):
            with farm.exclusive("screen"):
                pool.submit(take_turn, "waiter")
                wait_until(someone_waits)
            take_turn("holder")
    assert turns == ["waiter", "holder"] * 5


def test_any_text_is_a_name_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_LOCK_DIR", str(tmp_path / "locks"))
    names = ["a", "A", "../a", "a/b", "\0", "\udcff", "x" * 5000]
    for held in names:
        with farm.exclusive(held):
            assert [other for other in names if not is_free(other)] == [held]
    assert os.listdir(tmp_path) == ["locks"]


@pytest.mark.parametrize("arguments", [("",), (3,), ("a", -1), ("a", float("nan")), ("a", "soon")])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=r"(name|timeout) must be"):
        farm.exclusive(*arguments)


FORKS = """
import os, sys, farm

def is_free():
    try:
        with farm.exclusive(sys.argv[1], timeout=0):
            return True
    except TimeoutError:
        return False

with farm.exclusive(sys.argv[1]):
    for _ in range(2):  # the first child leaves the block, which must free nothing
        if not os.fork():
            print(is_free())
            sys.exit()
        os.wait()
"""


def test_a_forked_child_neither_holds_nor_frees_it(name):
    assert run_python(FORKS, name).split() == ["False", "False"]


def test_importing_it_loads_nothing_heavy():
    code = "import sys, farm; print(*sys.modules); farm.exclusive('a'); print(*sys.modules)"
    at_first, later = (
        {name.split(".")[0] for name in line.split()} for line in run_python(code).splitlines()
    )
    assert not at_first & {"farm_client", "numpy", "click", "filelock"}
    assert later - at_first <= sys.stdlib_module_names
