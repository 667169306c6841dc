"""Each reset, call and close has a deadline of its own, and a worker may take its time to exit."""

import gzip
import os
import signal
import threading

import filelock
import pytest
from msgspec.structs import astuple

import farm
import farm_client
from farm_client.protocol.messages import Op
from farm_client.protocol.replies import decode_reply
from farm_client.protocol.values import decode
from farm_client.transport.wire import Wire
from harness import is_alive, wait_until
from peers import soon
from raw_streams import RawHolder
from worker_sims import count_marks

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def box(serve_session):
    return serve_session("--import", "worker_sims", "--workers", 4)


@pytest.fixture
def marks(tmp_path):
    return str(tmp_path / "marks")


def crashes_of(box, worker):
    """Once the daemon has seen it end."""
    wait_until(lambda: worker["name"] not in [one["name"] for one in box.status()["workers"]], 60)
    return [crash for crash in box.status()["crashes"] if crash["worker"] == worker["name"]]


@slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_each_autoreset_has_its_own_deadline(box, mode):
    with RawHolder(box, "Slow-v0", 4, timeout=1.5, autoreset=mode, length=1) as holder:
        holder.ask(Op.RESET_BATCH, ([None] * 4, None, None))
        holder.ask(Op.SET, ("reset_pause", [0.6] * 4, True))
        for _ in range(1 + (mode == "NextStep")):
            assert holder.ask(Op.STEP_BATCH, ([0] * 4, None))[1] is None


@slow
def test_each_packed_envs_call_has_its_own_deadline(box):
    with RawHolder(box, "Slow-v0", 4, timeout=1.5) as holder:
        assert len(holder.ask(Op.CALL, ("nap", (0.6,), {}))[0]) == 4


def test_a_close_is_announced_and_then_says_what_it_raised(box):
    with RawHolder(box, "Slow-v0", 2, fails=True) as holder:
        number = holder.send(Op.CLOSE, ())
        op, echoed, message = astuple(holder.wire.receive(soon()))
        assert (op, echoed, decode(message)) == (Op.WORKING, number, ())
        op, echoed, message = astuple(holder.wire.receive(soon()))
        assert (op, echoed) == (Op.REPLY, number)
        failures = decode_reply(message)[1].failures
        assert [(failure.index, failure.type_name) for failure in failures] == [
            (0, "OSError"),
            (1, "OSError"),
        ]


@slow
@pytest.mark.parametrize("how", ["close", "release", "stop"])
def test_each_packed_envs_close_has_a_whole_deadline(serve, marks, how):
    box = serve("--import", "worker_sims")
    holder = RawHolder(box, "Slow-v0", 4, timeout=5, closing=2.8, marks=marks)
    (worker,) = box.held()
    if how == "close":
        holder.send(Op.CLOSE, ())
    elif how == "release":
        box.call("release", id=holder.lease)
    else:
        box.daemon.terminate()
    wait_until(lambda: not is_alive(worker["pid"]))
    assert count_marks(marks, "closed") == 4


@slow
def test_a_close_that_hangs_is_killed_at_the_holders_deadline(box):
    with RawHolder(box, "Slow-v0", timeout=1.5, closing=1000) as holder:
        (worker,) = box.held()
        holder.send(Op.CLOSE, ())
        (crash,) = crashes_of(box, worker)
        assert "deadline of 1.5 s" in crash["cause"]


@slow
def test_a_worker_that_is_within_a_deadline_is_not_killed_for_not_answering(box, marks):
    with RawHolder(box, "Slow-v0", pause=1000, marks=marks) as holder:
        (worker,) = box.held()
        holder.ask(Op.RESET, {"seed": None, "options": None})
        holder.send(Op.STEP, 0)
        wait_until(lambda: count_marks(marks, "stepping"))
        assert box.call("expire", id=holder.lease, worker=worker["name"])["ticket"]
        assert is_alive(worker["pid"])
        os.kill(worker["pid"], signal.SIGKILL)


@slow
@pytest.mark.parametrize(("kwargs", "mark"), [({"exiting": 4}, "exited"), ({"thread": 5}, "thread")])
def test_a_worker_that_is_slow_to_exit_finishes(box, marks, kwargs, mark):
    with farm_client.make("Slow-v0", box.address, marks=marks, call_timeout=1, **kwargs):
        (worker,) = box.held()
    assert crashes_of(box, worker) == []
    assert count_marks(marks, mark) == 1


@slow
def test_files_that_an_env_leaves_open_are_finished_when_its_worker_exits(box, tmp_path):
    with farm_client.make("LeavingFilesOpen-v0", box.address, folder=str(tmp_path)):
        (worker,) = box.held()
    assert crashes_of(box, worker) == []
    assert (tmp_path / "plain").read_text() == (tmp_path / "compiled").read_text() == "kept"
    assert gzip.decompress((tmp_path / "packed").read_bytes()) == b"kept"


@slow
def test_a_thread_that_never_ends_is_named_and_does_not_hold_the_worker(box, marks):
    with farm_client.make("Slow-v0", box.address, marks=marks, thread=1000, exiting=0.1):
        (worker,) = box.held()
    assert crashes_of(box, worker) == []
    assert "writer" in box.call("logs", worker=worker["name"])
    assert count_marks(marks, "exited") == 1


@slow
def test_a_farm_in_a_thread_waits_for_a_close_when_it_stops(marks):
    with farm.local(1, isolation="thread") as local:
        env = farm_client.make("Slow-v0", local.address, closing=3.5, marks=marks)
    assert count_marks(marks, "closed") == 1
    env.close()


@slow
@pytest.mark.parametrize("before", [Op.BUILD, Op.REPLAY])
@pytest.mark.timeout(120)
def test_a_new_worker_that_freezes_is_replaced_at_the_holders_deadline(serve, monkeypatch, before):
    """The farm's own deadline, or one for each replayed step, is longer than a test may take."""
    box, send, frozen = serve("--workers", 1), Wire.send, []

    def freeze_once(wire, op, *rest):
        if op == before and not frozen:
            frozen.append(box.held()[0]["pid"])
            os.kill(frozen[0], signal.SIGSTOP)
        return send(wire, op, *rest)

    options = {"on_crash": "replay", "call_timeout": 1, "acquire_timeout": 8}
    with farm_client.make("Pendulum-v1", box.address, max_episode_steps=999, **options) as env:
        env.reset()
        for _ in range(250):
            env.step([0.0])
        monkeypatch.setattr(Wire, "send", freeze_once)
        box.kill_worker(env)
        assert env.step([0.0])[3:] == (False, {})
    assert not is_alive(frozen[0])


@slow
def test_a_build_may_wait_for_its_turn_for_longer_than_its_own_deadline(serve):
    box = serve("--start-concurrency", 1, "--workers", 1)
    farm_client.make("CartPole-v1", box.address).close()
    turn = filelock.UnixFileLock(box.state / "turns" / "0", thread_local=False)
    turn.acquire()
    threading.Timer(12, turn.release).start()
    with farm_client.make("CartPole-v1", box.address, call_timeout=1, acquire_timeout=4) as env:
        assert not turn.is_locked and env.reset()
