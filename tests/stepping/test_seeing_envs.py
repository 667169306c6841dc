"""An env's warnings and prints reach the trainer, and `apply` reaches the env."""

import os
import signal
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeObservation

import farm_client
from farm_client.farms import output
from harness import assert_same, play_alike, recorded_warnings, sync, wait_until
from sims import Walk

slow = pytest.mark.slow


class Unstable(RuntimeWarning):
    pass


class Talking(Walk):
    def __init__(self, name=""):
        super().__init__()
        self.name = name
        warnings.warn("an old argument", DeprecationWarning, stacklevel=1)

    def step(self, action):
        print(f"\x1b[31m{self.name} steps\x1b[0m\x07")
        warnings.warn("the solver diverged", Unstable, stacklevel=1)
        warnings.warn("only here", type("Hidden", (FutureWarning,), {}), stacklevel=1)
        return super().step(action)

    def close(self):
        os.write(2, b"closing")


quiet = pytest.mark.filterwarnings("ignore")


def test_warnings_come_once_each_with_their_category_and_place(address):
    with recorded_warnings() as caught, farm_client.make_vec(Talking, 2, address, on_crash="replay") as envs:
        assert [one.category for one in caught] == [DeprecationWarning]
        envs.reset(), envs.step([0, 0]), envs.step([0, 0])
        os.kill(envs.call("pid")[0], signal.SIGKILL)
        envs.step([0, 0])
    _, own, hidden = caught
    assert (own.category, str(own.message), own.filename) == (Unstable, "the solver diverged", __file__)
    assert hidden.category.__name__ == "Hidden" and issubclass(hidden.category, FutureWarning)


@slow
def test_the_trainers_filters_decide_and_each_lease_of_a_reused_env_is_warned(reusing_box):
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.filterwarnings("error", "the solver", module=__name__)
            with farm_client.make(Talking, reusing_box.address) as env, pytest.raises(Unstable):
                env.reset(), env.step(0)


@quiet
def test_logs_has_all_that_was_printed_and_outlasts_a_crash(address):
    with farm_client.make(Walk, address, on_crash="truncate") as env:
        assert env.logs() == ""
        for number in range(30):
            env.apply(lambda _, number: print(number, end=" "), number)
            assert env.logs().endswith(f"{number} \n")
        os.kill(env.call("pid"), signal.SIGKILL)
        env.reset()
        env.apply(lambda _: print("\x1b[1mafter\x1b[0m\x1b]0;title\x07"))
        assert env.logs().endswith("28 29 \nafter\\x1b]0;title\\x07\n")


@slow
@quiet
def test_logs_has_nothing_of_the_workers_other_leases(serve):
    box = serve("--allow-code", "--reuse", "--workers", 1)
    with farm_client.make(Talking, box.address, name="first") as first:
        first.reset(), first.step(0)
    with farm_client.make(Walk, box.address) as second:
        second.apply(lambda _: print("second"))
        assert second.logs() == "second\n"
        assert "first steps" in first.logs() and "second" not in first.logs()


def test_last_words_are_forwarded_though_the_printing_thread_comes_between(address, capsys, monkeypatch):
    def after_the_thread(procedure, run=output.run):
        monkeypatch.setattr(output, "run", run)
        output._await_and_print(list(output._followed))
        return run(procedure)

    monkeypatch.setattr(output._loop, "start", lambda: None)
    with farm_client.make(Walk, address, forward_output=True) as env:
        env.apply(lambda _: os.write(2, b"a whole line\nlast words"))
        assert "last words" in env.logs()
        monkeypatch.setattr(output, "run", after_the_thread)
        output.finish(list(output._followed))
    assert capsys.readouterr().out.splitlines()[-2:] == ["[env 0] a whole line", "[env 0] last words"]


@slow
@quiet
def test_forwarded_output_comes_while_the_env_runs_with_each_envs_index(address, capsys):
    seen = []
    names = [{"name": name} for name in "abc"]
    with farm_client.make_vec(
        Talking, 3, address, env_kwargs=names, envs_per_worker=2, forward_output=True
    ) as envs:
        envs.reset(), envs.step([0] * 3)
        wanted = {f"[env {index}] {name} steps\\x07" for index, name in enumerate("abc")}
        wait_until(lambda: seen.extend(capsys.readouterr().out.splitlines()) or wanted <= set(seen))
        assert wanted <= set(envs.logs().splitlines())
    seen += capsys.readouterr().out.splitlines()
    assert sum("steps" in line for line in seen) == 3
    assert {"[envs 0-1] closingclosing", "[env 2] closing"} <= set(seen)


@slow
def test_forwarding_loses_and_repeats_nothing_across_log_files_and_a_restart(serve, capsys):
    def shout(env, first):
        for number in range(first, first + 3000):
            print(number, "x" * 200)

    box, seen = serve("--allow-code"), []
    with farm_client.make(Walk, box.address, forward_output=True) as env:
        for first in range(0, 12_000, 3000):
            if first == 6000:
                box.kill()
            env.apply(shout, first)
            if first == 6000:
                box.start()
            wait_until(
                lambda end=first + 3000: seen.extend(capsys.readouterr().out.splitlines()) or len(seen) >= end
            )
    assert [int(line.split()[2]) for line in seen] == list(range(12_000))


def test_a_breakpoint_points_to_thread_isolation(address):
    with farm_client.make("CartPole-v1", address) as env:
        with pytest.raises(RuntimeError, match='isolation="thread"'):
            env.apply(lambda _: breakpoint())
        assert env.reset()


def test_apply_runs_beside_each_env(make_vec):
    envs = make_vec("Pendulum-v1", 3, wrappers=[NormalizeObservation], envs_per_worker=2)
    local = sync(lambda: NormalizeObservation(gymnasium.make("Pendulum-v1")), 3)
    play_alike(envs, local, 5)
    means = envs.apply(lambda env: env.get_wrapper_attr("obs_rms").mean)
    assert_same(means, tuple(env.obs_rms.mean for env in local.envs))
    assert envs.apply(lambda env, a, b: a + b, 10, each=np.arange(3)) == (10, 11, 12)
    assert envs.select([2, 0]).apply(lambda env, own: own, each=[None, "x"]) == [None, "x"]
    with pytest.raises(ValueError, match="each has 1 items for 3 envs"):
        envs.apply(print, each=[1])
    with pytest.raises(TypeError, match="For a method, use call"):
        envs.apply("render")
    with pytest.raises(TypeError, match="cannot travel"):
        envs.apply(lambda env: env)
    with pytest.raises(ZeroDivisionError, match="Env 1 "):
        envs.apply(lambda env, n: 1 / n, each=[1, 0, 1])


@slow
def test_what_apply_has_changed_survives_a_replay(shared_box):
    def lighten(env):
        env.unwrapped.model.opt.gravity[2] = -1.0

    def fault(step):
        if step == 70:
            shared_box.kill_worker(env)

    local = gymnasium.make("Hopper-v5", max_episode_steps=30)
    with farm_client.make("Hopper-v5", shared_box.address, on_crash="replay", max_episode_steps=30) as env:
        env.apply(lighten), lighten(local)
        play_alike(env, local, 100, before_step=fault)


@slow
def test_apply_needs_allow_code_and_an_envs_own_logs_is_still_reached(serve):
    with farm_client.make("CartPole-v1", serve().address) as env:
        with pytest.raises(farm_client.NotAllowed, match="--allow-code"):
            env.apply(print)
        env.set_wrapper_attr("logs", ["the env's own"])
        assert env.get_wrapper_attr("logs") == ["the env's own"] and env.logs() == ""
