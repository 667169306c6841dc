"""What a worker says to requests that are malformed, and how it takes its turn to start."""

import fcntl
import itertools

import numpy as np
import pytest

import farm_client
from farm.worker.process import start_turns, status_block
from farm_client import ProtocolError
from farm_client.protocol.messages import Op
from farm_client.protocol.replies import decode_reply
from farm_client.protocol.values import encode
from peers import failure_of, greet, soon

MALFORMED = [
    (Op.RESET, {"seed": 0}, "missing required field `options`"),
    (Op.STEP_MANY, 3, "Expected `array`"),
    (Op.RESET_BATCH, ([0],), "at least length 3"),
    (Op.RESET_BATCH, ([0, 1], None, None), "2 seeds for 1 envs"),
    (Op.RESET_BATCH, ([0], None, np.ones(2, bool)), "mask"),
    (Op.STEP_BATCH, 0, "Expected `array`"),
    (Op.STEP_BATCH, ([0], "all"), "indices"),
    (Op.STEP_BATCH, ([0], np.array([-1])), "names env -1"),
    (Op.CALL, ("render", (), []), r"Expected `object`.*\$\[2\]"),
    (Op.GET, ("gravity", [1]), "names env 1"),
    (Op.HAS, (7,), "Expected `str`"),
    (Op.SET, ("gravity", [], True), "0 values"),
    (Op.SPACE, (0, "sample", ()), "custom space 0"),
    (Op.LOAD_CHECKPOINTS, ({0: 1},), "Expected `bytes`"),
    (Op.REPLAY, ({}, [(0, Op.BUILD, b"", b"")]), "journal"),
    (Op.LOSE, ({0: ()}, "died", True), "length 2"),
    (Op.CONTINUE, (Op.RESET, None, {3: (0, b"x")}, 0), "names env 3"),
    (Op.BUILD, ({"recipes": [b""]},), "built already"),
    (99, (), "does not know request 99"),
]


def test_a_malformed_request_gets_a_protocol_error_and_the_env_lives_on(shared_box):
    with farm_client.make("CartPole-v1", shared_box.address) as env:
        wire, numbers = greet(shared_box, env.lease_id)[0], itertools.count(1)
        for op, value, said in MALFORMED:
            with pytest.raises(ProtocolError, match=said):
                raise failure_of(wire, op, next(numbers), encode(value))
        wire.send(Op.GET, next(numbers), encode(("gravity", None, "one too many")))
        assert decode_reply(wire.receive(soon()).message) == ([(0, False, 9.8)], None)
        shared_box.call("release", id=env.lease_id)


def test_a_turn_to_start_and_a_bare_flock_exclude_each_other(tmp_path):
    folder = tmp_path / "workers" / "w"
    folder.mkdir(parents=True)
    (tmp_path / "turns").mkdir()
    with open(tmp_path / "turns" / "0", "w") as first, open(tmp_path / "turns" / "1", "w") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        turn = start_turns.turn_to_start(str(folder), 0, 2, status_block.open_block(str(folder)))
        with turn, pytest.raises(BlockingIOError):
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
