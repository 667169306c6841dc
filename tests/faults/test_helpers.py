"""A dead helper process, and the exceptions of `crash_on`, are crashes."""

import os
import pickle
import signal
import sys

import numpy as np
import pytest

import farm
import farm_client
from harness import is_alive, wait_until
from helper_sims import Counter, Diverged

ENGINE, COUNTER = "HelpedEngine-v0", "HelpedCounter-v0"


@pytest.fixture(scope="module")
def box(serve_module):
    return serve_module("--preload", "helper_sims", "--workers", 6)


def kill(pid, number=signal.SIGKILL):
    os.kill(int(pid), number)
    wait_until(lambda: not is_alive(int(pid)))


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        (ENGINE, {}),
        (ENGINE, {"start": "reset", "polls": True}),
        (ENGINE, {"start": "step", "polls": True}),
        ("HelpedForkedEngine-v0", {}),
        pytest.param("HelpedForkedEngine-v0", {"method": "spawn"}, marks=pytest.mark.slow),
        pytest.param("HelpedForkedEngine-v0", {"method": "forkserver"}, marks=pytest.mark.slow),
    ],
)
def test_a_dead_helper_is_a_crash_that_names_it_and_its_signal(box, env_id, kwargs):
    with farm_client.make(env_id, box.address, **kwargs) as env:
        env.reset()
        kill(pid := env.step(0)[4]["engine"], signal.SIGTERM)
        with pytest.raises(farm_client.EnvCrashed, match=rf"helper process {pid} \(`.+`\), which .* SIGTERM"):
            env.step(0)
        env.reset()
        assert env.step(0)[0] == 1


@pytest.mark.parametrize("script", ["exit", "wait; sleep 600"], ids=["detached", "behind a launcher"])
def test_a_helper_that_is_no_child_counts_once_its_link_breaks(box, script):
    with farm_client.make("HelpedDistantEngine-v0", box.address, script=script) as env:
        env.reset()
        kill(pid := env.step(0)[4]["engine"])
        with pytest.raises(ValueError, match="a bad action"):  # so far it may have been a job that is done
            env.step(1)
        with pytest.raises(farm_client.EnvCrashed, match=f"helper process {pid} ") as caught:
            env.step(0)
        assert "BrokenPipeError" in str(caught.value) and "helpers.py" not in str(caught.value)


def test_a_helper_that_leaves_with_code_0_while_it_has_orders_to_take_is_a_crash(box):
    command = ["sh", "-c", "read count; echo $count; read count; exit 0"]
    with farm_client.make(ENGINE, box.address, command=command, on_crash="truncate") as env:
        env.reset()
        env.step(0)
        *_, truncated, info = env.step(0)
        assert truncated and "exited with code 0" in info["crash_cause"]


@pytest.mark.slow
@pytest.mark.parametrize("polls", [False, True])
def test_a_helper_of_an_env_in_a_runtime_is_watched_too(serve, polls):
    box = serve("--runtime", f"same={sys.executable}", "--allow-code")
    with farm_client.make("helper_sims:Engine@same", box.address, polls=polls, start="reset") as env:
        for _ in range(2):  # the second replaces it
            env.reset()
            with pytest.raises(ValueError, match="a bad action"):
                env.step(1)
        kill(pid := env.step(0)[4]["engine"])
        how = "has ended" if polls else "was killed by SIGKILL"
        with pytest.raises(farm_client.EnvCrashed, match=rf"helper process {pid} \(`cat`\), which {how}"):
            env.step(0)


def test_a_replay_starts_a_new_helper_even_if_the_last_is_still_dying(box):
    with farm_client.make(ENGINE, box.address, on_crash="replay") as env:
        env.reset()
        for count in range(1, 5):
            observation, _, _, truncated, info = env.step(0)
            assert (observation, truncated) == (count, False)
            os.kill(info["engine"], signal.SIGKILL)


def test_a_dead_helper_truncates_packed_envs_with_its_name(box):
    with farm_client.make_vec(ENGINE, 2, box.address, envs_per_worker=2, on_crash="truncate") as envs:
        envs.reset()
        kill(envs.step(np.zeros(2, int))[4]["engine"][1])
        *_, truncated, infos = envs.step(np.zeros(2, int))
        assert truncated.all() and "(`cat`), which was killed by SIGKILL" in infos["crash_cause"][1]


def test_children_that_end_in_good_order_make_no_error_a_crash(box):
    def raises_and_lives(function, *args, **kwargs):
        with pytest.raises(farm_client.EnvError):
            function(*args, **kwargs)
        assert env.pid == pid

    with farm_client.make(ENGINE, box.address, start="reset") as env:
        pid = env.pid
        env.reset()
        raises_and_lives(env.step, 1)  # its helper is well
        raises_and_lives(env.call, "run_tool", "kill -9 $$")  # started and reaped within the call
        env.reset()
        raises_and_lives(env.step, 1)  # it has replaced its helper
        raises_and_lives(env.reset, options={"bad": True})  # even in the call that raises
        env.call("start_job")
        raises_and_lives(env.step, 1)  # a job has finished
        env.call("stop")
        raises_and_lives(env.step, 1)  # it has stopped its helper


@pytest.mark.parametrize(
    "crash_on", [(Diverged,), Exception, "helper_sims:Diverged", ["helper_sims.Diverged"]]
)
def test_an_exception_of_crash_on_is_a_crash(box, crash_on):
    with farm_client.make(COUNTER, box.address, crash_on=crash_on, on_crash="truncate") as env:
        pid = env.pid
        with pytest.raises(farm_client.EnvError, match="ResetNeeded"):
            env.step(0)
        env.reset()
        *_, truncated, info = env.step(2)
        assert truncated and "Diverged (the physics blew up)" in info["crash_cause"]
        env.reset()
        assert env.pid != pid


def test_crash_on_leaves_other_errors_alone_and_goes_with_a_copy(box):
    with farm_client.make(COUNTER, box.address, crash_on=Diverged) as env:
        env.reset()
        with pytest.raises(ValueError, match="a bad action"):
            env.step(1)
        with farm_client.resume(pickle.loads(pickle.dumps(snapshot := env.snapshot()))) as twin:
            for _ in range(2):
                with pytest.raises(farm_client.EnvCrashed, match="Diverged"):
                    twin.step(2)
                twin.reset()
        with farm_client.make(COUNTER, box.address) as other, pytest.raises(ValueError, match="crash_on"):
            other.restore(snapshot)


def test_crash_on_works_in_a_thread():
    with (
        farm.local(isolation="thread") as local,
        farm_client.make(Counter, local.address, crash_on=Diverged) as env,
    ):
        env.reset()
        env.step(0)
        with pytest.raises(farm_client.EnvCrashed, match="Diverged"):
            env.step(2)
        assert env.reset()[0] == 0


@pytest.mark.parametrize("bad", [int, ValueError("x"), "FatalError", [3], KeyboardInterrupt])
def test_crash_on_takes_only_exception_classes_and_their_names(box, bad):
    with pytest.raises(ValueError, match="crash_on takes exception classes"):
        farm_client.make(COUNTER, box.address, crash_on=bad)
